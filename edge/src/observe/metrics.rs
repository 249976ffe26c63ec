//! Counters that each thread keeps for itself. They are summed only when they are scraped.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Record;

/// The upper bounds of the latency histogram, in microseconds.
pub(super) const BUCKETS: [u64; 16] = [
    250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000, 5_000_000,
    10_000_000, 60_000_000,
];

/// Written by one thread, so adding needs no locked instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(crate) struct Metrics {
    pub(super) threads: Box<[ThreadMetrics]>,
    /// The requests that reached no app.
    pub(super) own: Traffic,
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct ThreadMetrics {
    pub(crate) opened: Counter,
    pub(crate) closed: Counter,
    pub(crate) failed_handshakes: Counter,
}

/// The requests of one app. A thread's counters appear with its first request, so an app that
/// nobody visits costs next to nothing.
pub(crate) struct Traffic(Box<[OnceLock<Box<Counts>>]>);

#[derive(Default)]
pub(super) struct Counts {
    /// 1xx to 5xx.
    pub(super) classes: [Counter; 5],
    /// Not cumulative; the last is for all that took longer than any bound.
    pub(super) buckets: [Counter; BUCKETS.len() + 1],
    pub(super) micros: Counter,
    pub(super) received: Counter,
    pub(super) sent: Counter,
    pub(super) retries: Counter,
    pub(super) aborted: Counter,
}

impl Metrics {
    pub(crate) fn new(threads: usize) -> Self {
        Self { threads: (0..threads).map(|_| ThreadMetrics::default()).collect(), own: Traffic::new(threads) }
    }

    pub(crate) fn thread(&self, index: usize) -> &ThreadMetrics {
        &self.threads[index]
    }
}

impl Traffic {
    pub(crate) fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| OnceLock::new()).collect())
    }

    pub(super) fn count(&self, thread: usize, record: &Record, took: Duration) {
        let counts = self.0[thread].get_or_init(Box::default);
        let micros = took.as_micros() as u64;
        counts.classes[usize::from(record.status() / 100).clamp(1, 5) - 1].add(1);
        counts.buckets[BUCKETS.partition_point(|&bound| bound < micros)].add(1);
        counts.micros.add(micros);
        counts.received.add(record.progress.upload.received);
        counts.sent.add(record.progress.sent);
        counts.retries.add(record.retries);
        counts.aborted.add(record.aborted.into());
    }

    pub(super) fn is_unused(&self) -> bool {
        self.0.iter().all(|counts| counts.get().is_none())
    }

    pub(super) fn sum(&self, counter: impl Fn(&Counts) -> &Counter) -> u64 {
        self.0.iter().filter_map(OnceLock::get).map(|counts| counter(counts).get()).sum()
    }
}
