//! What the operator asks of a node by signal.

use std::io;
use std::task::Poll;

use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wish {
    Stop,
    ReopenLog,
    HandOver,
}

pub(crate) struct Signals(Vec<(Signal, Wish)>);

impl Signals {
    /// From here on these signals wait to be looked at, instead of killing the process.
    pub(crate) fn catch() -> io::Result<Self> {
        let meanings = [
            (SignalKind::terminate(), Wish::Stop),
            (SignalKind::interrupt(), Wish::Stop),
            (SignalKind::hangup(), Wish::ReopenLog),
            // What logrotate sends to nginx.
            (SignalKind::user_defined1(), Wish::ReopenLog),
            (SignalKind::user_defined2(), Wish::HandOver),
        ];
        meanings.into_iter().map(|(kind, wish)| Ok((signal(kind)?, wish))).collect::<io::Result<_>>().map(Self)
    }

    pub(super) async fn stop(&mut self) {
        while !matches!(self.next().await, Wish::Stop) {}
    }

    pub(super) async fn next(&mut self) -> Wish {
        std::future::poll_fn(|cx| {
            let received =
                self.0.iter_mut().find_map(|(signal, wish)| signal.poll_recv(cx).is_ready().then_some(*wish));
            received.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
