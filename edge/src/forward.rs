//! The forwarding loop: one request up and its response down, both at once, for any pair of
//! protocols. Neither side is read faster than the other is written.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;
use tokio::time::Instant;

use crate::deadline::Deadline;
use crate::message::{Downstream, Fault, Frame, Presence, RequestHead, ResponseHead, Sink, Source};
use crate::pump::{Broke, Flow, Pump};
use crate::settings::Limits;
use crate::upstream::Call;

/// An upstream that says nothing to `Expect: 100-continue` for this long is taken to ignore it.
const CONTINUE_AFTER: Duration = Duration::from_millis(250);
/// A client that has closed its sending side is taken to have left once the upstream is this slow.
const HALF_CLOSE_GRACE: Duration = Duration::from_secs(1);
/// Further interim responses are dropped: nothing else holds them back.
const MAX_INTERIM: u8 = 64;
/// How much of a body is kept in case an HTTP/2 upstream turns the request away unprocessed.
const MAX_KEPT_BYTES: u64 = 64 << 10;
const MAX_KEPT_FRAMES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    Client(Fault),
    Upstream(Fault),
    ClientStalled,
    UpstreamStalled,
}

/// Whether the upstream's connection may carry another request.
pub(crate) enum Reuse {
    No,
    /// With a time if it may have been idle for a while already.
    Yes {
        idle_since: Option<Instant>,
    },
}

/// What has passed between the client and the edge, over all attempts at a request.
#[derive(Default)]
pub(crate) struct Progress {
    /// The final status, once it is on its way to the client.
    pub(crate) status: Option<StatusCode>,
    pub(crate) sent: u64,
    pub(crate) upload: Upload,
    interim: u8,
    continued: bool,
}

/// The request's body, as far as it has been read.
#[derive(Default)]
pub(crate) struct Upload {
    pub(crate) received: u64,
    kept: Vec<Frame>,
    /// A frame was read and not kept.
    spent: bool,
}

impl Upload {
    pub(crate) fn can_be_sent_again(&self) -> bool {
        !self.spent
    }
}

/// One attempt at a request.
pub(crate) struct Exchange<'a, D> {
    down: &'a mut D,
    up: &'a mut Call,
    progress: &'a mut Progress,
    limits: &'a Limits,
    upload: Pump,
    /// Absent until the final head.
    download: Option<Pump>,
    /// The next of the kept frames to send.
    cursor: usize,
    /// The client waits for a 100, and we send it ourselves at this time.
    continue_due: Option<Instant>,
    streaming: bool,
    last_moved: Instant,
    /// The upstream had all of the request before it answered.
    in_step: bool,
    /// When the client first held the response up. The upstream may have been idle ever since.
    held_since: Option<Instant>,
}

impl<'a, D: Downstream> Exchange<'a, D> {
    /// `up` has the request's head queued.
    pub(crate) fn new(
        request: &RequestHead,
        down: &'a mut D,
        up: &'a mut Call,
        progress: &'a mut Progress,
        limits: &'a Limits,
        now: Instant,
    ) -> Self {
        Self {
            upload: Pump::new(request.framing.has_body),
            download: None,
            cursor: 0,
            continue_due: (request.expects_continue() && !progress.continued).then(|| now + CONTINUE_AFTER),
            streaming: request.is_grpc(),
            last_moved: now,
            in_step: false,
            held_since: None,
            down,
            up,
            progress,
            limits,
        }
    }

    /// Succeeds once the client has the whole response.
    pub(crate) async fn run(&mut self, deadline: &mut Deadline) -> Result<Reuse, Failure> {
        match poll_fn(|cx| self.poll(cx, deadline)).await {
            Ok(()) if self.in_step => Ok(Reuse::Yes { idle_since: self.held_since }),
            Ok(()) => Ok(Reuse::No),
            Err(_) if self.is_answered() => Ok(Reuse::No),
            Err(failure) => Err(failure),
        }
    }

    fn is_answered(&self) -> bool {
        self.download.as_ref().is_some_and(Pump::is_done)
    }

    fn is_uploaded(&self, cx: &mut Context<'_>) -> bool {
        self.upload.is_done() && self.up.has_sent_all(cx)
    }

    fn poll(&mut self, cx: &mut Context<'_>, deadline: &mut Deadline) -> Poll<Result<(), Failure>> {
        loop {
            let mut moved = self.send_up(cx)?;
            while self.download.is_none()
                && let Poll::Ready(head) = self.up.poll_head(cx)
            {
                self.relay(head.map_err(Failure::Upstream)?)?;
                moved = true;
                // A tunnel's first bytes may have come with the request.
                if self.progress.status == Some(StatusCode::SWITCHING_PROTOCOLS) {
                    self.send_up(cx)?;
                }
            }
            moved |= self.send_down(cx)?;
            if self.is_answered() && (self.is_uploaded(cx) || !self.wants_rest_of_upload(cx)) {
                return Poll::Ready(Ok(()));
            }

            if moved {
                self.last_moved = Instant::now();
            }
            if let Some(due) = self.continue_due.filter(|_| self.progress.upload.received == 0) {
                if self.down.presence(cx) == Presence::Gone {
                    return Poll::Ready(Err(Failure::Client(Fault::Closed)));
                }
                ready!(deadline.poll(cx, due));
                self.send_continue()?;
                continue;
            }
            let (patience, failure) = self.patience(cx)?;
            return deadline.poll(cx, self.last_moved + patience).map(|()| Err(failure));
        }
    }

    /// Returns whether anything moved, as `send_down` does.
    fn send_up(&mut self, cx: &mut Context<'_>) -> Result<bool, Failure> {
        let keep = self.download.is_none() && self.up.may_turn_away();
        let mut body =
            Replay { source: self.down.bodies(), upload: &mut self.progress.upload, cursor: &mut self.cursor, keep };
        match self.upload.turn(&mut body, self.up, cx, &mut 0) {
            Ok(moved) => Ok(moved),
            Err(Broke::Source(fault) | Broke::Sink(fault @ Fault::Malformed(_))) => Err(Failure::Client(fault)),
            // An upstream may refuse a request and close without reading it. Its answer, or the
            // lack of one, shows on the other side.
            Err(Broke::Sink(_)) => {
                self.upload.flow = Flow::Cut;
                Ok(false)
            }
        }
    }

    fn send_down(&mut self, cx: &mut Context<'_>) -> Result<bool, Failure> {
        let Some(download) = &mut self.download else {
            if self.progress.interim > 0 {
                let _ = self.down.bodies().poll_flush(cx).map_err(Failure::Client)?;
            }
            return Ok(false);
        };
        download.turn(self.up, self.down.bodies(), cx, &mut self.progress.sent).map_err(|broke| match broke {
            Broke::Source(fault) => Failure::Upstream(fault),
            Broke::Sink(fault) => blame_for_sending(fault),
        })
    }

    fn relay(&mut self, mut head: ResponseHead) -> Result<(), Failure> {
        if head.status == StatusCode::CONTINUE {
            return self.send_continue();
        }
        if head.is_interim() {
            return self.send_interim(&head);
        }
        // An upstream that accepts a request may answer while it reads, as an echo does.
        if head.status.as_u16() < 300 && self.progress.upload.received == 0 {
            self.send_continue()?;
        }
        self.continue_due = None;
        self.in_step = self.upload.flow == Flow::Done;
        self.streaming |= head.framing.has_body && head.framing.length.is_none();
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            self.upload = Pump::new(true);
        } else {
            head.fields.ensure_date();
        }
        self.down.send_head(&head).map_err(blame_for_sending)?;
        self.progress.status = Some(head.status);
        self.download = Some(Pump::new(head.framing.has_body));
        Ok(())
    }

    /// Sends the one 100 that a client which asked for it gets.
    fn send_continue(&mut self) -> Result<(), Failure> {
        if self.continue_due.take().is_none() {
            return Ok(());
        }
        self.progress.continued = true;
        self.send_interim(&ResponseHead::new(StatusCode::CONTINUE))
    }

    fn send_interim(&mut self, head: &ResponseHead) -> Result<(), Failure> {
        if self.progress.interim >= MAX_INTERIM {
            return Ok(());
        }
        self.progress.interim += 1;
        self.down.send_head(head).map_err(blame_for_sending)
    }

    /// An upstream that has refused a request wants no more of it.
    fn wants_rest_of_upload(&mut self, cx: &mut Context<'_>) -> bool {
        self.progress.status.is_some_and(|status| status.as_u16() < 300) && !self.up.is_reset(cx)
    }

    /// How long nothing may move, and whose failure it is if nothing does.
    fn patience(&mut self, cx: &mut Context<'_>) -> Result<(Duration, Failure), Failure> {
        let client_reads_slowly = self.download.as_ref().is_some_and(|download| download.blocked);
        if client_reads_slowly {
            self.held_since.get_or_insert(self.last_moved);
        }
        let client_owes_body = self.download.is_none() && self.upload.flow == Flow::Open && !self.upload.blocked;
        let is_tunnel = self.progress.status == Some(StatusCode::SWITCHING_PROTOCOLS);
        match self.down.presence(cx) {
            Presence::Gone => return Err(Failure::Client(Fault::Closed)),
            Presence::HalfClosed if !client_reads_slowly && !is_tunnel => {
                return Ok((HALF_CLOSE_GRACE.min(self.limits.upstream_timeout), Failure::Client(Fault::Closed)));
            }
            Presence::HalfClosed | Presence::Present => {}
        }
        // A tunnel that one side has closed is on its way out.
        let winding_down = self.is_answered() || (is_tunnel && self.upload.is_done());
        let limit =
            if self.streaming && !winding_down { self.limits.stream_timeout } else { self.limits.upstream_timeout };
        Ok((
            limit,
            if client_reads_slowly || client_owes_body { Failure::ClientStalled } else { Failure::UpstreamStalled },
        ))
    }
}

/// What the client's protocol can't carry was the upstream's doing.
fn blame_for_sending(fault: Fault) -> Failure {
    if matches!(fault, Fault::Malformed(_)) { Failure::Upstream(fault) } else { Failure::Client(fault) }
}

/// The request's body from its start: first what an earlier attempt kept, then the rest.
struct Replay<'a, S> {
    source: &'a mut S,
    upload: &'a mut Upload,
    cursor: &'a mut usize,
    keep: bool,
}

impl<S: Source> Source for Replay<'_, S> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        let upload = &mut *self.upload;
        if let Some(frame) = upload.kept.get(*self.cursor) {
            *self.cursor += 1;
            return Poll::Ready(Ok(frame.clone()));
        }
        let frame = ready!(self.source.poll_frame(cx))?;
        upload.received += frame.len() as u64;
        upload.spent |= !self.keep || upload.received > MAX_KEPT_BYTES || upload.kept.len() >= MAX_KEPT_FRAMES;
        if upload.spent {
            upload.kept.clear();
        } else {
            upload.kept.push(frame.clone());
            *self.cursor += 1;
        }
        Poll::Ready(Ok(frame))
    }
}
