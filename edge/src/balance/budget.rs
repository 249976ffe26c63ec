//! Bounds retries, so that a failing app is not also made to bear several times its load.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Each request earns one credit, so retries add at most a fifth to an app's load in the long run.
const RETRY_COST: u32 = 5;
/// Retries saved up for the moment when an upstream dies with its requests in flight.
const MAX_SAVED: u32 = 2048;

/// Counts the credits that are missing. That is nearly always none, so a request only reads it.
#[derive(Default)]
pub(crate) struct Budget(AtomicU32);

impl Budget {
    pub(crate) fn earn(&self) {
        let _ = self.0.try_update(Relaxed, Relaxed, |owed| owed.checked_sub(1));
    }

    pub(crate) fn spend(&self) -> bool {
        let owe = |owed| Some(owed + RETRY_COST).filter(|&owed| owed <= MAX_SAVED * RETRY_COST);
        self.0.try_update(Relaxed, Relaxed, owe).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn once_the_savings_are_spent_one_request_in_five_is_retried() {
        let budget = Budget::default();
        assert_eq!(std::iter::repeat_with(|| budget.spend()).take_while(|&spent| spent).count(), 2048);
        let retried = (0..1000).inspect(|_| budget.earn()).filter(|_| budget.spend());
        assert_eq!(retried.count(), 200);
    }
}
