//! A token bucket as one number, which can be stored: the time at which it will be full again.

use zarpa_proto::v1::Rate;

#[derive(Clone, Copy)]
pub(super) struct Bucket {
    pub(super) full_ms: u64,
    period_ms: u64,
    /// What one token takes to come back.
    refill_ms: u64,
}

impl Bucket {
    pub(super) fn new(rate: Option<Rate>, full_ms: u64) -> Self {
        let Rate { count, period_ms } = rate.unwrap_or_default();
        Self { full_ms, period_ms, refill_ms: period_ms / u64::from(count.max(1)) }
    }

    /// When it will have given `count` more tokens, if each is taken as soon as it is there.
    pub(super) fn gives(self, count: u64, now: u64) -> u64 {
        (self.full_ms.max(now) + count * self.refill_ms).saturating_sub(self.period_ms).max(now)
    }

    pub(super) fn taken_from(self, now: u64) -> Self {
        Self { full_ms: self.full_ms.max(now) + self.refill_ms, ..self }
    }

    pub(super) fn given_back(self) -> Self {
        Self { full_ms: self.full_ms.saturating_sub(self.refill_ms), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_full_and_then_gives_one_token_at_a_time() {
        let (mut bucket, now) = (Bucket::new(Some(Rate { count: 300, period_ms: 3 * 3_600_000 }), 0), 1 << 40);
        assert_eq!(bucket.gives(302, now), now + 72_000);
        for _ in 0..300 {
            assert_eq!(bucket.gives(1, now), now);
            bucket = bucket.taken_from(now);
        }
        assert_eq!(bucket.gives(1, now), now + 36_000);
        assert_eq!(bucket.given_back().gives(1, now), now);
    }
}
