//! A client's HTTP/1 connection, from one request to the next.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::{HeaderValue, StatusCode, Version};
use tokio::time::Instant;

use super::body::{Bodies, Reading, Writing, is_persistent};
use super::engine::{self, Parsed};
use super::plain;
use super::scan::Scan;
use crate::answer::Refusal;
use crate::connection::Client;
use crate::deadline::Deadline;
use crate::message::{Downstream, Fault, Kind, Presence, RequestHead, ResponseHead, Sink, Source};
use crate::wire::Wire;
use crate::worker::Worker;
use crate::{linger, request};

/// Reading goes on during a request, to notice a client that leaves, until this much is waiting.
const MAX_READ_AHEAD: usize = 4 << 10;

struct Connection<'a> {
    worker: &'a Worker,
    http3_offer: Option<&'a HeaderValue>,
    bodies: Bodies,
    version: Version,
    is_head: bool,
    half_closed: bool,
    aborted: bool,
}

/// The first request's head is due by `due`. An `async fn` would hold each of its arguments twice.
pub(crate) fn serve(worker: &Worker, client: Client, wire: Wire, mut due: Instant) -> impl Future<Output = ()> {
    let mut connection = Connection { http3_offer: worker.http3_offer(&client), ..Connection::new(worker, wire) };
    async move {
        let (mut deadline, mut idle) = (Deadline::default(), false);
        let unread = loop {
            let Some(head) = connection.read_head(&client, &mut deadline, due, idle).await else { break false };
            // Boxed, so that an idle connection does not carry the state of a request.
            match Box::pin(connection.answer(&client, head, &mut deadline)).await {
                ControlFlow::Continue(ended) => (due, idle) = (ended + worker.limits().idle_timeout, true),
                ControlFlow::Break(unread) => break unread,
            }
        };
        Box::pin(connection.close(&mut deadline, unread)).await;
    }
}

/// Tells a client that speaks plain HTTP to the HTTPS port what it has done.
pub(crate) async fn refuse_plain_http(worker: &Worker, client: &Client, wire: Wire) {
    let mut connection = Connection::new(worker, wire);
    let mut deadline = Deadline::default();
    connection.distrust();
    let refusal = Refusal::BadRequest("plain HTTP was sent to the HTTPS port");
    request::refuse(worker, client, refusal, &mut connection, &mut deadline).await;
    connection.close(&mut deadline, true).await;
}

impl<'a> Connection<'a> {
    fn new(worker: &'a Worker, wire: Wire) -> Self {
        Self {
            worker,
            http3_offer: None,
            bodies: Bodies::new(wire),
            version: Version::HTTP_11,
            is_head: false,
            half_closed: false,
            aborted: false,
        }
    }

    /// Waits for a whole head, and returns its length; `None` when no request is coming.
    /// While `idle`, `due` is for the first byte alone.
    async fn read_head(
        &mut self,
        client: &Client,
        deadline: &mut Deadline,
        mut due: Instant,
        mut idle: bool,
    ) -> Option<Result<usize, Refusal>> {
        let limits = self.worker.limits_for(client);
        let wire = &mut self.bodies.wire;
        let mut scan = Scan::default();
        poll_fn(|cx| {
            loop {
                // RFC 9112, 2.2: empty lines may precede a request.
                wire.input.advance(wire.input.iter().take_while(|b| matches!(b, b'\r' | b'\n')).count());
                if !wire.input.is_empty() {
                    let had_line = scan.lines() > 0;
                    match scan.advance(&wire.input, limits.head_size, limits.head_fields) {
                        Ok(Some(length)) => return Poll::Ready(Some(Ok(length))),
                        Err(_) => return Poll::Ready(Some(Err(Refusal::HeadTooLarge))),
                        Ok(None) if !had_line && !may_become_request(&wire.input, scan.lines() > 0) => {
                            return Poll::Ready(Some(Err(Refusal::BadRequest("this is not HTTP"))));
                        }
                        Ok(None) if idle => (due, idle) = (Instant::now() + limits.head_timeout, false),
                        Ok(None) => {}
                    }
                }
                match wire.poll_fill(cx) {
                    Poll::Ready(Ok(1..)) => {}
                    Poll::Ready(_) => return Poll::Ready(None),
                    Poll::Pending if wire.input.is_empty() => {
                        let usual = if idle { limits.idle_timeout } else { limits.head_timeout };
                        return deadline.poll(cx, self.worker.cut_short(client, due, usual)).map(|()| None);
                    }
                    Poll::Pending => return deadline.poll(cx, due).map(|()| Some(Err(Refusal::ClientTimeout))),
                }
            }
        })
        .await
    }

    /// Goes on with the time at which the request has ended, or breaks off with whether the client may still be sending.
    async fn answer(
        &mut self,
        client: &Client,
        head: Result<usize, Refusal>,
        deadline: &mut Deadline,
    ) -> ControlFlow<bool, Instant> {
        let mut head = match head.and_then(|length| self.begin_request(length)) {
            Ok(head) => head,
            Err(refusal) => {
                self.distrust();
                Box::pin(request::refuse(self.worker, client, refusal, self, deadline)).await;
                return ControlFlow::Break(true);
            }
        };
        let ended = request::handle(self.worker, client, &mut head, self, deadline).await;
        if self.aborted || !self.bodies.keep_alive || !self.bodies.is_read() {
            return ControlFlow::Break(!self.bodies.is_read() || !self.bodies.wire.input.is_empty());
        }
        ControlFlow::Continue(ended)
    }

    fn begin_request(&mut self, length: usize) -> Result<RequestHead, Refusal> {
        let raw = &self.bodies.wire.input[..length];
        let parsed = plain::parse_request(raw).map_or_else(|| engine::parse_request(raw), Ok);
        self.bodies.wire.input.advance(length);
        let Parsed { mut head, version, chunks } = parsed.map_err(Refusal::BadRequest)?;
        (self.version, self.is_head) = (version, head.method == http::Method::HEAD);
        self.bodies.keep_alive = is_persistent(version, &head.fields);
        self.bodies.reading = Reading::new(head.framing, chunks);
        if version == Version::HTTP_10 {
            head.fields.remove(&[Kind::Expect]);
        } else if !head.fields.has(Kind::Host) {
            return Err(Refusal::BadRequest("missing Host"));
        }
        if head.method != http::Method::CONNECT {
            to_origin_form(&mut head).ok_or(Refusal::BadRequest("malformed request target"))?;
        }
        // A tunnel to an upstream's HTTP/2 would get round every route.
        head.upgrade = version == Version::HTTP_11
            && head.fields.has(Kind::Upgrade)
            && head.fields.has_token(Kind::Connection, "upgrade")
            && !head.fields.tokens(Kind::Upgrade).any(|name| name.to_ascii_lowercase().starts_with(b"h2"))
            && !head.framing.has_body;
        head.accepts_trailers = head.fields.has_token(Kind::Te, "trailers");
        head.fields.remove_hop_by_hop(head.upgrade);
        Ok(head)
    }

    async fn close(self, deadline: &mut Deadline, unread: bool) {
        let Bodies { mut wire, writing, .. } = self.bodies;
        if !self.aborted {
            return linger::close(wire, deadline, unread).await;
        }
        let sent = poll_fn(|cx| ready!(wire.poll_flush(cx)).map_or(Poll::Ready(Ok(())), |()| wire.poll_sent(cx)));
        deadline.run(Instant::now() + linger::PAUSE, sent).await;
        // Any other framing shows the cut by itself.
        if writing == Writing::UntilClose {
            wire.reset();
        }
    }
}

/// Whether an unfinished head is worth waiting for. Other protocols never send the empty line.
fn may_become_request(input: &[u8], has_line: bool) -> bool {
    let is_request_line = || {
        let line = input.split(|&b| b == b'\n').next().unwrap_or_default().trim_ascii_end();
        line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0")
    };
    input[0].is_ascii_graphic() && (!has_line || is_request_line())
}

/// Leaves path and query in the target. An absolute target's host replaces `Host` (RFC 9112, 3.2.2).
fn to_origin_form(head: &mut RequestHead) -> Option<()> {
    if let Some(fragment) = memchr::memchr(b'#', &head.target) {
        head.target.truncate(fragment);
    }
    if head.target.starts_with(b"/") || head.target == "*" {
        return Some(());
    }
    let scheme = ["http://", "https://"].into_iter().find(|scheme| {
        head.target.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme.as_bytes()))
    })?;
    let mut rest = head.target.slice(scheme.len()..);
    let authority = rest.split_to(rest.iter().take_while(|b| !matches!(b, b'/' | b'?')).count());
    head.fields.remove(&[Kind::Host]);
    head.fields.push("Host", authority);
    head.target = if rest.starts_with(b"/") { rest } else { Bytes::from([b"/", &rest[..]].concat()) };
    Some(())
}

impl Downstream for Connection<'_> {
    fn bodies(&mut self) -> &mut (impl Source + Sink) {
        &mut self.bodies
    }

    fn send_head(&mut self, head: &ResponseHead) -> Result<(), Fault> {
        let modern = self.version == Version::HTTP_11;
        if head.is_interim() && !modern {
            return Ok(());
        }
        // The rest of an unfinished upload may never be read, and this head is the last chance to say so.
        let keep_alive = self.bodies.keep_alive
            && self.bodies.is_read()
            && (modern || head.framing.length.is_some() || !head.framing.has_body)
            && !self.worker.is_draining();

        let out = self.bodies.wire.output();
        let reason = head.reason.as_deref().or(head.status.canonical_reason()).unwrap_or_default();
        out.extend_from_slice(b"HTTP/1.1 ");
        out.extend_from_slice(head.status.as_str().as_bytes());
        out.push(b' ');
        out.extend_from_slice(reason.as_bytes());
        out.extend_from_slice(b"\r\n");
        head.fields.write_lines(out);
        if head.is_interim() {
            out.extend_from_slice(b"\r\n");
        } else if head.status == StatusCode::SWITCHING_PROTOCOLS {
            out.extend_from_slice(b"Connection: Upgrade\r\n\r\n");
            self.bodies.become_tunnel();
        } else {
            if let Some(offer) = self.http3_offer {
                [b"Alt-Svc: ", offer.as_bytes(), b"\r\n"].into_iter().for_each(|part| out.extend_from_slice(part));
            }
            match (keep_alive, modern) {
                (true, true) => {}
                (true, false) => out.extend_from_slice(b"Connection: keep-alive\r\n"),
                (false, _) => out.extend_from_slice(b"Connection: close\r\n"),
            }
            self.bodies.keep_alive = keep_alive;
            let mut framing = head.framing;
            // HTTP/1 has no other way to say that a body is empty.
            if !framing.has_body && ResponseHead::may_have_body(head.status, self.is_head) {
                framing.length = Some(0);
            }
            self.bodies.end_head(framing, modern);
        }
        Ok(())
    }

    fn presence(&mut self, cx: &mut Context<'_>) -> Presence {
        // Reading the body shows a departure by itself.
        if self.bodies.is_read() || self.half_closed { self.presence_while_unread(cx) } else { Presence::Present }
    }

    fn presence_while_unread(&mut self, cx: &mut Context<'_>) -> Presence {
        while !self.half_closed && self.bodies.wire.input.len() < MAX_READ_AHEAD {
            match self.bodies.wire.poll_fill(cx) {
                Poll::Ready(Ok(0)) => self.half_closed = true,
                Poll::Ready(Err(_)) => return Presence::Gone,
                Poll::Ready(Ok(_)) => {}
                Poll::Pending => break,
            }
        }
        if self.half_closed { Presence::HalfClosed } else { Presence::Present }
    }

    fn distrust(&mut self) {
        self.bodies.keep_alive = false;
    }

    fn abort(&mut self, _: h2::Reason) {
        self.aborted = true;
    }
}
