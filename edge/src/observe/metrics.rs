//! Counters that each thread keeps for itself. They are summed only when they are scraped.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use zarpa_proto::stats::BUCKETS;
use zarpa_proto::v1::Sample;

use super::Record;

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
    pub(crate) own: Traffic,
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct ThreadMetrics {
    pub(crate) opened: Counter,
    pub(crate) closed: Counter,
    pub(crate) failed_handshakes: Counter,
    pub(crate) bad_proxy_headers: Counter,
    /// Connections past a limit.
    pub(crate) turned_away: Counter,
    pub(crate) dropped_spans: Counter,
}

/// The requests of one app. A thread's counters appear with its first request, so an app that
/// nobody visits costs next to nothing. The second half are for what came through the gateway.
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
    /// TCP connections and UDP flows: those that were served, and those that were not.
    pub(super) streams: [Counter; 2],
    pub(super) stream_received: Counter,
    pub(super) stream_sent: Counter,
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
        Self((0..2 * threads).map(|_| OnceLock::new()).collect())
    }

    pub(super) fn count(&self, thread: usize, record: &Record, took: Duration) {
        let counts = self.0[thread + if record.is_from_node { self.0.len() / 2 } else { 0 }].get_or_init(Box::default);
        let micros = took.as_micros() as u64;
        counts.classes[usize::from(record.status() / 100).clamp(1, 5) - 1].add(1);
        counts.buckets[BUCKETS.partition_point(|&bound| bound < micros)].add(1);
        counts.micros.add(micros);
        counts.received.add(record.progress.upload.received);
        counts.sent.add(record.progress.sent);
        counts.retries.add(record.retries);
        counts.aborted.add(record.aborted.into());
    }

    pub(super) fn count_stream(&self, thread: usize, record: &Record) {
        let counts = self.0[thread].get_or_init(Box::default);
        counts.streams[usize::from(record.refusal.is_some())].add(1);
        counts.stream_received.add(record.progress.upload.received);
        counts.stream_sent.add(record.progress.sent);
    }

    /// Of the requests that entered the cluster here, so that those of all nodes add up.
    pub(crate) fn sample(&self) -> Option<Sample> {
        let samples = self.0[..self.0.len() / 2].iter().filter_map(OnceLock::get).map(|counts| Sample {
            buckets: counts.buckets.iter().map(Counter::get).collect(),
            errors: counts.classes[4].get(),
            ..Sample::default()
        });
        samples.reduce(|mut sum, sample| {
            sum.add(&sample);
            sum
        })
    }

    pub(super) fn is_unused(&self) -> bool {
        self.0.iter().all(|counts| counts.get().is_none())
    }

    pub(super) fn sum(&self, counter: impl Fn(&Counts) -> &Counter) -> u64 {
        self.0.iter().filter_map(OnceLock::get).map(|counts| counter(counts).get()).sum()
    }
}
