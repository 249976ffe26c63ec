//! Rate limits and counts of requests. They belong to their route or app, on all threads, and outlive snapshots.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use prost::Message;
use quick_cache::sync::Cache;
use tokio::sync::Notify;
use tokio::time::Instant;
use zarpa_proto::key::Key;
use zarpa_proto::policy::Selector;
use zarpa_proto::v1::{RateLimit, Spending, Spent};

use super::select::digest;
use crate::answer::{Answer, Refusal};

/// On a node, over all limits. Those that are used least are forgotten first.
const MAX_BUCKETS: usize = 1 << 18;
/// That other nodes have yet to be told of.
const MAX_UNSHARED: usize = 4096;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Default)]
pub struct Meters {
    meters: Registry<Meter>,
    tallies: Registry<Tally>,
    ledger: Arc<Ledger>,
}

struct Ledger {
    /// By limit and key: the time in nanoseconds at which the bucket is full again.
    buckets: Cache<(u64, u64), Arc<AtomicU64>>,
    unshared: Mutex<HashMap<(u64, u64), u32>>,
    has_spent: Notify,
}

pub(super) struct Meter {
    /// The same on every node.
    id: u64,
    pub(super) by: Selector,
    /// In nanoseconds: what one request costs, and what a full bucket holds.
    cost: u64,
    capacity: u64,
    is_shared: bool,
    ledger: Arc<Ledger>,
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) in_flight: AtomicUsize,
    pub(super) held: AtomicUsize,
}

/// By id, for as long as something else holds them.
struct Registry<T>(Mutex<HashMap<u64, Weak<T>>>);

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Registry<T> {
    fn get(&self, id: u64) -> Option<Arc<T>> {
        self.0.lock().get(&id)?.upgrade()
    }

    fn get_or(&self, id: u64, new: T) -> Arc<T> {
        self.get(id).unwrap_or_else(|| {
            let (new, mut all) = (Arc::new(new), self.0.lock());
            if all.len() == all.capacity() {
                all.retain(|_, known| known.strong_count() > 0);
                let left = all.len();
                all.reserve(left);
            }
            all.insert(id, Arc::downgrade(&new));
            new
        })
    }
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            buckets: Cache::with_weighter(64, MAX_BUCKETS as u64, quick_cache::UnitWeighter),
            unshared: Mutex::default(),
            has_spent: Notify::new(),
        }
    }
}

impl Meters {
    pub(super) fn meter(&self, owner: &Key, limit: &RateLimit) -> Result<Arc<Meter>, String> {
        let id = digest(&[owner.as_str().as_bytes(), &limit.encode_to_vec()].concat());
        let cost = (limit.per_ms.saturating_mul(1_000_000) / u64::from(limit.requests.max(1))).max(1);
        let (by, capacity) = (Selector::parse(&limit.by)?, cost.saturating_mul(limit.burst.into()));
        Ok(self
            .meters
            .get_or(id, Meter { id, by, cost, capacity, is_shared: limit.shared, ledger: self.ledger.clone() }))
    }

    pub(super) fn tally(&self, owner: &Key) -> Arc<Tally> {
        self.tallies.get_or(digest(owner.as_str().as_bytes()), Tally::default())
    }

    /// Told when there is something for `take_spending`.
    pub fn has_spent(&self) -> &Notify {
        &self.ledger.has_spent
    }

    pub fn take_spending(&self) -> Spending {
        let unshared = std::mem::take(&mut *self.ledger.unshared.lock()).into_iter();
        Spending { spent: unshared.map(|((limit, key), requests)| Spent { node: 0, limit, key, requests }).collect() }
    }

    /// Counts what other nodes have let through. A bucket can so come to owe as much again as it holds.
    pub fn debit(&self, spending: &Spending) {
        let now = nanoseconds(Instant::now());
        for (meter, spent) in spending.spent.iter().filter_map(|it| Some((self.meters.get(it.limit)?, it))) {
            let (cost, most) = (meter.cost.saturating_mul(spent.requests.into()), now + 2 * meter.capacity);
            meter.bucket(spent.key).update(Relaxed, Relaxed, |full_at| full_at.max(now).saturating_add(cost).min(most));
        }
    }
}

fn nanoseconds(time: Instant) -> u64 {
    time.duration_since(*EPOCH).as_nanos() as u64
}

impl Meter {
    fn bucket(&self, key: u64) -> Arc<AtomicU64> {
        let Ok(bucket) = self
            .ledger
            .buckets
            .get_or_insert_with(&(self.id, key), || Ok::<_, std::convert::Infallible>(Arc::default()));
        bucket
    }

    /// The generic cell rate algorithm: a token bucket in one number.
    pub(super) fn admit(&self, key: u64, now: Instant) -> Result<(), Box<Answer>> {
        let now = nanoseconds(now);
        let after = |full_at: u64| full_at.max(now) + self.cost;
        let spend = |full_at| Some(after(full_at)).filter(|full_at| full_at - now <= self.capacity);
        if let Err(full_at) = self.bucket(key).try_update(Relaxed, Relaxed, spend) {
            let seconds = (after(full_at) - now - self.capacity).div_ceil(1_000_000_000);
            return Err(Answer::from(Refusal::RateLimited).with("Retry-After", seconds.to_string()));
        }
        if self.is_shared {
            let mut unshared = self.ledger.unshared.lock();
            if unshared.is_empty() {
                self.ledger.has_spent.notify_one();
            }
            if unshared.len() < MAX_UNSHARED || unshared.contains_key(&(self.id, key)) {
                *unshared.entry((self.id, key)).or_default() += 1;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_burst_passes_then_the_rate_and_memory_stays_bounded() {
        let (meters, limit) = (
            Meters::default(),
            RateLimit { requests: 2, per_ms: 10_000, burst: 3, by: "address".into(), shared: false },
        );
        let (meter, now) = (meters.meter(&"a".into(), &limit).unwrap(), *EPOCH);
        let wait = |seconds| {
            let refusal = meter.admit(1, now + Duration::from_secs(seconds)).err()?;
            Some(String::from_utf8_lossy(refusal.head.fields.named("retry-after").unwrap()).parse::<u32>().unwrap())
        };
        assert_eq!([0, 0, 0, 0, 4, 5, 5].map(wait), [None, None, None, Some(5), Some(1), None, Some(5)]);
        assert!((2..MAX_BUCKETS as u64 + 10_000).all(|key| meter.admit(key, now).is_ok()));
        assert!(meters.ledger.buckets.len() <= MAX_BUCKETS);
    }
}
