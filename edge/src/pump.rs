//! Moves one body from a source to a sink, never faster than the sink takes it.

use std::task::{Context, Poll, ready};

use crate::message::{Bare, Fault, Sink, Source};

/// Less is cheaper to copy than to splice.
const SPLICE_FROM: u64 = 32 << 10;

pub(crate) struct Pump {
    pub(crate) flow: Flow,
    /// The sink is what it waits for.
    pub(crate) blocked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    Open,
    Flushing,
    Done,
    /// The sink broke first.
    Cut,
}

pub(crate) enum Broke {
    Source(Fault),
    Sink(Fault),
}

impl Pump {
    pub(crate) fn new(has_body: bool) -> Self {
        Self { flow: if has_body { Flow::Open } else { Flow::Flushing }, blocked: false }
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.flow, Flow::Done | Flow::Cut)
    }

    /// Moves all that can move now, then flushes: frames that came together leave together, and
    /// none waits for a later one. Returns whether anything moved.
    pub(crate) fn turn(
        &mut self,
        source: &mut impl Source,
        sink: &mut impl Sink,
        cx: &mut Context<'_>,
        bytes: &mut u64,
    ) -> Result<bool, Broke> {
        // A spliced piece is large, so a slow reader's progress within it counts.
        let backlog = if self.blocked { sink.backlog() } else { 0 };
        let before = *bytes;
        let has_ended = self.move_frames(source, sink, cx, bytes)?;
        Ok(has_ended || *bytes > before || (backlog > 0 && sink.backlog() < backlog))
    }

    /// Returns whether it has met the end.
    fn move_frames(
        &mut self,
        source: &mut impl Source,
        sink: &mut impl Sink,
        cx: &mut Context<'_>,
        bytes: &mut u64,
    ) -> Result<bool, Broke> {
        let was_open = self.flow == Flow::Open;
        while self.flow == Flow::Open {
            self.blocked = sink.poll_room(cx).map_err(Broke::Sink)?.is_pending();
            if self.blocked {
                return Ok(false);
            }
            if let Some(mut from) = source.bare_input().filter(|from| *from.left >= SPLICE_FROM)
                && let Some(mut to) = sink.bare_output()
            {
                let Poll::Ready(spliced) = splice(&mut from, &mut to, cx)? else { break };
                if let Some(spliced) = spliced {
                    *bytes += spliced;
                    continue;
                }
            }
            let Poll::Ready(frame) = source.poll_frame(cx).map_err(Broke::Source)? else { break };
            if frame.ends_body() {
                self.flow = Flow::Flushing;
            }
            *bytes += frame.len() as u64;
            sink.put(frame).map_err(Broke::Sink)?;
        }
        let has_ended = was_open && self.flow != Flow::Open;
        if !self.is_done() {
            self.blocked = sink.poll_flush(cx).map_err(Broke::Sink)?.is_pending();
            if self.flow == Flow::Flushing && !self.blocked {
                self.flow = Flow::Done;
            }
        }
        Ok(has_ended)
    }
}

/// Queues one piece by way of the kernel, and returns its size. `None` if it has to be read.
fn splice(from: &mut Bare<'_>, to: &mut Bare<'_>, cx: &mut Context<'_>) -> Poll<Result<Option<u64>, Broke>> {
    ready!(to.wire.poll_flush(cx)).map_err(|error| Broke::Sink(error.into()))?;
    let spliced = ready!(to.wire.poll_splice(cx, from.wire, u64::min(*from.left, *to.left)));
    Poll::Ready(match spliced {
        Ok(None) => Ok(None),
        Ok(Some(0)) | Err(_) => Err(Broke::Source(Fault::Closed)),
        Ok(Some(spliced)) => {
            *from.left -= spliced as u64;
            *to.left -= spliced as u64;
            Ok(Some(spliced as u64))
        }
    })
}
