//! Sums of what nodes have measured.

use crate::v1::{Sample, Tick};

/// The upper bounds of the latency histogram, in microseconds. History files depend on them.
pub const BUCKETS: [u64; 16] = [
    250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000, 5_000_000,
    10_000_000, 60_000_000,
];

impl Sample {
    pub fn requests(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Adds what was measured elsewhere at the same time.
    pub fn add(&mut self, other: &Self) {
        self.buckets.resize(self.buckets.len().max(other.buckets.len()), 0);
        self.buckets.iter_mut().zip(&other.buckets).for_each(|(own, other)| *own += other);
        self.errors += other.errors;
        self.cpu_ms += other.cpu_ms;
        self.memory_bytes += other.memory_bytes;
    }

    /// Adds what was measured here at another time.
    pub fn extend(&mut self, other: &Self) {
        let memory_bytes = self.memory_bytes.max(other.memory_bytes);
        self.add(other);
        self.memory_bytes = memory_bytes;
    }

    /// What has been counted since `earlier`. Counters that have started anew count in full.
    pub fn since(&self, earlier: &Self) -> Self {
        if self.requests() < earlier.requests() {
            return self.clone();
        }
        let before = earlier.buckets.iter().chain(std::iter::repeat(&0));
        let mut buckets: Vec<_> =
            self.buckets.iter().zip(before).map(|(now, then)| now.saturating_sub(*then)).collect();
        while buckets.pop_if(|count| *count == 0).is_some() {}
        Self {
            buckets,
            errors: self.errors.saturating_sub(earlier.errors),
            cpu_ms: self.cpu_ms.saturating_sub(earlier.cpu_ms),
            memory_bytes: self.memory_bytes,
        }
    }

    /// In milliseconds, supposing that a bucket's requests are spread evenly over it.
    pub fn quantile(&self, share: f64) -> f64 {
        let mut rank = share * self.requests() as f64;
        for (index, &count) in self.buckets.iter().enumerate().filter(|(_, count)| **count > 0) {
            if rank <= count as f64 {
                let bound = |index: usize| BUCKETS[index.min(BUCKETS.len() - 1)] as f64 / 1e3;
                let lower = index.checked_sub(1).map_or(0.0, bound);
                return lower + (bound(index) - lower) * rank / count as f64;
            }
            rank -= count as f64;
        }
        0.0
    }
}

impl Tick {
    pub fn at(time_ms: u64) -> Self {
        Self { time_ms, ..Self::default() }
    }

    /// Adds what was measured at another time.
    pub fn extend(&mut self, other: &Self) {
        other.samples.iter().for_each(|(key, sample)| self.samples.entry(key.clone()).or_default().extend(sample));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_lies_within_its_bucket() {
        let sample = Sample { buckets: vec![0, 0, 90, 0, 10], ..Sample::default() };
        assert_eq!([0.45, 0.95].map(|share| sample.quantile(share)), [0.75, 3.75]);
        assert_eq!(Sample::default().quantile(0.99), 0.0);
    }
}
