//! Passive ejection: what real requests have shown about an upstream.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Failures in a row that eject. One failure to connect does it alone, and an error status never:
/// any client can cause those.
const STRIKES: u32 = 3;
const FIRST_EJECTION: Duration = Duration::from_secs(1);
/// Each ejection in a row is twice as long as the last, up to this many doublings.
const MAX_DOUBLINGS: u32 = 4;

#[derive(Default)]
pub(crate) struct Standing {
    /// Spares requests the lock for as long as the record is clean.
    blemished: AtomicBool,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    strikes: u32,
    ejections: u32,
    ejected_until: Option<Instant>,
    last_failure: Option<String>,
}

impl Standing {
    pub(crate) fn is_ejected(&self, now: Instant) -> bool {
        self.blemished.load(Relaxed) && self.record.lock().ejected_until.is_some_and(|until| now < until)
    }

    /// Why it was last ejected, unless it has answered since.
    pub(crate) fn complaint(&self) -> Option<String> {
        self.record.lock().last_failure.clone()
    }

    pub(crate) fn answered(&self) {
        if self.blemished.load(Relaxed) {
            let mut record = self.record.lock();
            *record = Record::default();
            self.blemished.store(false, Relaxed);
        }
    }

    pub(crate) fn could_not_connect(&self, upstream: impl Display, why: &str, now: Instant) {
        self.strike(STRIKES, upstream, why, now);
    }

    pub(crate) fn failed(&self, upstream: impl Display, why: &str, now: Instant) {
        self.strike(1, upstream, why, now);
    }

    fn strike(&self, strikes: u32, upstream: impl Display, why: &str, now: Instant) {
        let mut record = self.record.lock();
        self.blemished.store(true, Relaxed);
        record.strikes = (record.strikes + strikes).min(STRIKES);
        // Requests that fail together are one event.
        if record.strikes < STRIKES || record.ejected_until.is_some_and(|until| now < until) {
            return;
        }
        record.ejected_until = Some(now + FIRST_EJECTION * (1 << record.ejections.min(MAX_DOUBLINGS)));
        record.ejections = record.ejections.saturating_add(1);
        record.last_failure = Some(why.to_owned());
        let is_news = record.ejections == 1;
        drop(record);
        if is_news {
            tracing::warn!("upstream {upstream} is failing: {why}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ejections_double_until_an_answer_clears_them() {
        let (standing, mut now) = (Standing::default(), Instant::now());
        for _ in 0..2 {
            standing.failed("a", "reset", now);
        }
        assert!(!standing.is_ejected(now));
        for seconds in [1, 2, 4, 8, 16, 16] {
            standing.failed("a", "reset", now);
            standing.failed("a", "reset", now);
            now += Duration::from_secs(seconds);
            assert!(standing.is_ejected(now - Duration::from_millis(1)) && !standing.is_ejected(now));
        }
        assert_eq!(standing.complaint().as_deref(), Some("reset"));
        standing.answered();
        standing.failed("a", "reset", now);
        assert!(!standing.is_ejected(now));
        assert_eq!(standing.complaint(), None);
    }
}
