//! Moves bytes both ways between two connections. Each way ends by itself, and a break in either resets both.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use crate::deadline::Deadline;
use crate::observe::Record;
use crate::wire::Wire;

/// Less is cheaper to copy than to splice, which takes one more system call.
const SPLICE_FROM: usize = 8 << 10;
/// A write may fail before the runtime has seen what there is to read.
const LAST_LOOK: Duration = Duration::from_millis(10);
const LAST_WORDS: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Way {
    /// The last piece was large.
    is_bulk: bool,
    has_ended: bool,
    is_done: bool,
    bytes: u64,
}

/// Ends also once nothing has moved for `patience`.
pub(super) async fn relay(mut client: Wire, mut upstream: Wire, patience: Duration, record: &mut Record) {
    let (mut up, mut down, mut deadline) = (Way::default(), Way::default(), Deadline::default());
    let mut last = (0, Instant::now());
    let ended = poll_fn(|cx| {
        let ways = [up.poll(&mut client, &mut upstream, cx)?, down.poll(&mut upstream, &mut client, cx)?];
        if ways.iter().all(Poll::is_ready) {
            return Poll::Ready(Ok(()));
        }
        if last.0 != up.bytes + down.bytes {
            last = (up.bytes + down.bytes, Instant::now());
        }
        deadline.poll(cx, last.1 + patience).map(|()| Err(io::Error::from(io::ErrorKind::TimedOut)))
    });
    record.aborted = ended.await.is_err();
    if record.aborted {
        // A server may say why it refuses, and close while the client still sends. Its words go first, and no clean end.
        (up.is_done, down.is_done) = (true, true);
        let rest = poll_fn(|cx| {
            let ways = [up.poll(&mut client, &mut upstream, cx), down.poll(&mut upstream, &mut client, cx)];
            if ways.iter().all(Poll::is_ready) { Poll::Ready(()) } else { Poll::Pending }
        });
        deadline.run(Instant::now() + LAST_LOOK, rest).await;
        // A reset drops whatever the kernel has not sent yet.
        tokio::time::sleep_until(if last.0 == up.bytes + down.bytes { last.1 } else { Instant::now() } + LAST_WORDS)
            .await;
        [client, upstream].into_iter().for_each(Wire::reset);
    }
    (record.progress.upload.received, record.progress.sent) = (up.bytes, down.bytes);
}

impl Way {
    fn poll(&mut self, from: &mut Wire, to: &mut Wire, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.has_ended {
            self.bytes += from.input.len() as u64;
            to.queue(from.input.split().freeze());
            ready!(to.poll_flush(cx))?;
            let spliced = if self.is_bulk { ready!(to.poll_splice(cx, from, u64::MAX))? } else { None };
            self.bytes += spliced.unwrap_or(0) as u64;
            let moved = match spliced {
                Some(moved) => moved,
                None => ready!(from.poll_fill(cx))?,
            };
            if from.cut {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            (self.is_bulk, self.has_ended) = (moved >= SPLICE_FROM, moved == 0);
        }
        if !self.is_done {
            ready!(to.poll_shutdown(cx))?;
            self.is_done = true;
        }
        Poll::Ready(Ok(()))
    }
}
