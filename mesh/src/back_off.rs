//! Pauses that double between tries.

use std::time::{Duration, Instant};

pub(crate) struct BackOff {
    first: Duration,
    most: Duration,
    pause: Duration,
    due: Option<Instant>,
}

impl BackOff {
    pub(crate) fn new(first: Duration, most: Duration) -> Self {
        Self { first, most, pause: first, due: None }
    }

    /// The next try is due at once.
    pub(crate) fn reset(&mut self) {
        (self.pause, self.due) = (self.first, None);
    }

    pub(crate) fn put_off(&mut self, until: Instant) {
        self.due = Some(until);
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        let doubled = self.most.min(2 * self.pause);
        std::mem::replace(&mut self.pause, doubled)
    }

    /// If it is, that counts as a try.
    pub(crate) fn is_due(&mut self, now: Instant) -> bool {
        let is_due = self.due.is_none_or(|due| now >= due);
        if is_due {
            self.due = Some(now + self.next_pause());
        }
        is_due
    }
}
