//! Limits on connections, and shedding in stages as the process nears its limit of descriptors or of memory.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zarpa_kernel::process;

use crate::policy::network;
use crate::settings::Limits;

/// The percentage of a limit at which each stage begins. It ends `EASE` below that.
const STAGES: [(u64, &str); 3] =
    [(80, "idle connections are being closed"), (90, "new requests get 503"), (96, "new connections are reset")];
const EASE: u64 = 5;
/// This much work is never shed: shedding it would free nothing, and the shortage may have another cause.
const FLOOR: usize = 8;
/// Connections past a limit that may be open at once, to be told 503. Further ones are reset.
const MAX_EXCESS: usize = 64;
/// Once the node is short of anything, a client gets no more if it has this many connections, and an eighth of all.
const GREEDY: usize = 64;
pub(crate) const MEASURE_EVERY: Duration = Duration::from_millis(250);
/// In measurements. The allocator gives memory back only while it is being called, so an idle node would keep its peak.
const TRIM_EVERY: u32 = 8;
const SHARDS: usize = 16;

#[derive(Default)]
pub(crate) struct Overload {
    /// How many of `STAGES` have begun.
    stage: AtomicU8,
    connections: AtomicUsize,
    excess: AtomicUsize,
    /// Connections that may be let in before descriptors are counted again.
    credit: AtomicIsize,
    by_client: [Mutex<HashMap<u64, usize>>; SHARDS],
}

/// One connection's part in the counts.
pub(crate) struct Ticket {
    overload: Arc<Overload>,
    client: Option<u64>,
    pub(crate) is_excess: bool,
}

fn next_stage(stage: u8, percent: u64) -> u8 {
    let has_begun = |(index, (from, _)): &(u8, (u64, &str))| percent + if *index < stage { EASE } else { 0 } >= *from;
    (0..).zip(STAGES).filter(has_begun).count() as u8
}

impl Overload {
    pub(crate) fn stage(&self) -> u8 {
        self.stage.load(Relaxed)
    }

    pub(crate) fn is_tight(&self) -> bool {
        self.stage() >= 1
    }

    /// Whether to refuse a request while `others` are in flight.
    pub(crate) fn sheds(&self, others: usize) -> bool {
        others >= FLOOR && self.stage() >= 2
    }

    pub(crate) fn sheds_streams(&self) -> bool {
        self.sheds(self.connections.load(Relaxed))
    }

    /// On a thread of its own, for as long as the edge exists.
    pub(crate) fn start(limits: Limits, trim_memory: fn()) -> io::Result<Arc<Self>> {
        let overload = Arc::<Self>::default();
        let watched = Arc::downgrade(&overload);
        std::thread::Builder::new().name("overload".to_owned()).spawn(move || {
            for round in (0..TRIM_EVERY).cycle() {
                if round == 0 {
                    trim_memory();
                }
                let started = Instant::now();
                let Some(()) = watched.upgrade().map(|it| it.measure(&limits)) else { return };
                std::thread::sleep(MEASURE_EVERY.max(20 * started.elapsed()).min(10 * MEASURE_EVERY));
            }
        })?;
        Ok(overload)
    }

    fn measure(&self, limits: &Limits) {
        let ((files, most_files), memory) = (process::files(), process::memory().unwrap_or(0));
        // A connection soon needs a second descriptor, and this must not let a burst jump a stage.
        let room = (most_files / 100 * STAGES[0].0).saturating_sub(files) / 2;
        self.credit.store(room.max(most_files / 256).min(isize::MAX as u64) as isize, Relaxed);
        let connections = (100 * self.connections.load(Relaxed) / limits.connections) as u64;
        let shares = [
            (100 * files / most_files.max(1), "file descriptors (ulimit -n)"),
            (100 * memory / limits.memory.max(1), "memory (--max-memory)"),
            // This one has a limit of its own, so it only makes room.
            (connections.min(STAGES[0].0), "connections (--max-connections)"),
        ];
        let (percent, what) = shares.into_iter().max().unwrap_or_default();
        let before = self.stage.update(Relaxed, Relaxed, |stage| next_stage(stage, percent));
        match next_stage(before, percent) {
            0 if before > 0 => tracing::info!("the node is no longer short of anything"),
            stage if stage > before => {
                tracing::warn!(
                    "the node is at {percent}% of its limit of {what}: {}",
                    STAGES[usize::from(stage) - 1].1
                );
            }
            _ => {}
        }
    }

    /// `None` if the connection is to be closed at once. Without a `client`, only the total counts.
    pub(crate) fn admit(self: &Arc<Self>, client: Option<IpAddr>, limits: &Limits) -> Option<Ticket> {
        if self.credit.fetch_sub(1, Relaxed) <= 0 && process::counts_files_quickly() {
            self.measure(limits);
        }
        let (client, others) = (client.map(network), self.connections.fetch_add(1, Relaxed));
        let own = client.map_or(0, |client| {
            let mut counts = self.shard(client).lock();
            let count = counts.entry(client).or_default();
            std::mem::replace(count, *count + 1)
        });
        let is_excess = others >= limits.connections || own >= limits.client_connections;
        let ticket = Ticket { overload: self.clone(), client, is_excess };
        let is_refused = (is_excess && self.excess.fetch_add(1, Relaxed) >= MAX_EXCESS)
            || (own >= GREEDY.max(others / 8) && self.is_tight())
            || (others >= FLOOR && self.stage() >= 3);
        (!is_refused).then_some(ticket)
    }

    fn shard(&self, client: u64) -> &Mutex<HashMap<u64, usize>> {
        &self.by_client[client as usize % SHARDS]
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.overload.connections.fetch_sub(1, Relaxed);
        self.overload.excess.fetch_sub(self.is_excess.into(), Relaxed);
        if let Some(client) = self.client {
            let mut counts = self.overload.shard(client).lock();
            if let Some(left) = counts.remove(&client).map(|count| count - 1).filter(|left| *left > 0) {
                counts.insert(client, left);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_ends_only_well_below_where_it_began() {
        let stages = [79, 80, 76, 97, 91, 90, 84, 74].into_iter().scan(0, |stage, percent| {
            *stage = next_stage(*stage, percent);
            Some(*stage)
        });
        assert_eq!(stages.collect::<Vec<_>>(), [0, 1, 1, 3, 3, 2, 1, 0]);
    }
}
