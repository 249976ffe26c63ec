//! Closes a client's connection without destroying what is still on its way to the client.
//!
//! A socket that is closed with input unread, or that gets more afterwards, sends a reset and
//! drops its unsent output. So input is read and dropped until the client closes too.

use std::future::poll_fn;
use std::time::Duration;

use tokio::time::Instant;

use crate::deadline::Deadline;
use crate::wire::Wire;

/// The wait ends when the client pauses for this long, and after a bounded time in all.
pub(crate) const PAUSE: Duration = Duration::from_secs(2);
const TOTAL: Duration = Duration::from_secs(30);
/// For a slow client to make room for the end of its response.
const LAST_WRITE: Duration = Duration::from_secs(60);

/// `expects_input` is whether the client may still be sending.
pub(crate) async fn close(mut wire: Wire, deadline: &mut Deadline, expects_input: bool) {
    deadline.run(Instant::now() + LAST_WRITE, poll_fn(|cx| wire.poll_sent(cx))).await;
    let started = Instant::now();
    deadline.run(started + PAUSE, poll_fn(|cx| wire.poll_shutdown(cx))).await;
    while expects_input && started.elapsed() < TOTAL {
        wire.input.clear();
        let read = deadline.run(Instant::now() + PAUSE, poll_fn(|cx| wire.poll_fill(cx))).await;
        if !matches!(read, Some(Ok(1..))) {
            break;
        }
    }
}
