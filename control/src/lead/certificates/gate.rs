//! Whether a CA may be sent an order now, and which CA a name goes to.

use std::collections::HashMap;

use zarpa_proto::v1::Authority;

use super::bucket::Bucket;
use super::step::authorities;
use crate::state::State;

const FIRST_PAUSE_MS: u64 = 1000;
const LONGEST_PAUSE_MS: u64 = 300_000;
/// Pauses in a row after which the other CA stands in.
const DOWN_AFTER: u32 = 3;
/// Failed rounds of one name after which it changes CA.
pub(super) const ROUNDS_A_CA: u32 = 2;

/// By directory.
#[derive(Default)]
pub(super) struct Gates(HashMap<String, Gate>);

#[derive(Default)]
struct Gate {
    /// Of its bucket of orders. The stored account has it too, for the next leader.
    full_ms: Option<u64>,
    paused_until: u64,
    strikes: u32,
    trouble: String,
}

impl Gates {
    pub(super) fn bucket(&self, state: &State, ca: &Authority) -> Bucket {
        let stored = || state.account(&ca.directory).map_or(0, |account| account.full_ms);
        Bucket::new(ca.orders, self.0.get(&ca.directory).and_then(|gate| gate.full_ms).unwrap_or_else(stored))
    }

    pub(super) fn set_bucket(&mut self, ca: &Authority, bucket: Bucket) {
        self.0.entry(ca.directory.clone()).or_default().full_ms = Some(bucket.full_ms);
    }

    pub(super) fn paused_until(&self, ca: &Authority) -> u64 {
        self.0.get(&ca.directory).map_or(0, |gate| gate.paused_until)
    }

    /// What is wrong with a CA that has not worked since.
    pub(super) fn trouble(&self) -> Option<&str> {
        self.0.values().filter(|gate| gate.strikes > 0).map(|gate| gate.trouble.as_str()).min()
    }

    /// Orders that fail together count once. `until` is the CA's own word.
    pub(super) fn failed(&mut self, directory: &str, trouble: &str, until: Option<u64>, now: u64) {
        let gate = self.0.entry(directory.to_owned()).or_default();
        if now >= gate.paused_until {
            gate.paused_until = now + LONGEST_PAUSE_MS.min(FIRST_PAUSE_MS << gate.strikes.min(16));
            gate.strikes += 1;
        }
        if let Some(until) = until {
            (gate.paused_until, gate.strikes) = (gate.paused_until.max(until), gate.strikes.max(DOWN_AFTER));
        }
        trouble.clone_into(&mut gate.trouble);
    }

    /// A pause runs to its end: an order that was already under way says little of new ones.
    pub(super) fn worked(&mut self, directory: &str, now: u64) {
        if let Some(gate) = self.0.get_mut(directory).filter(|gate| now >= gate.paused_until) {
            gate.strikes = 0;
        }
    }

    pub(super) fn forgive(&mut self) {
        self.0.values_mut().for_each(|gate| (gate.paused_until, gate.strikes) = (0, 0));
    }

    /// Among those that CAA allows: the one that has the order, or whose turn it is, unless that is down.
    pub(super) fn choose<'a>(
        &self,
        state: &'a State,
        host: &str,
        allowed: &[String],
        now: u64,
    ) -> Option<&'a Authority> {
        let issuance = state.issuance(host);
        let turn = issuance.map_or(0, |it| it.rounds / ROUNDS_A_CA % 2) as usize;
        let has_order =
            |ca: &Authority| issuance.and_then(|it| it.order.as_ref()).is_some_and(|it| it.directory == ca.directory);
        let down_until = |ca: &Authority| {
            let gate = self.0.get(&ca.directory).filter(|gate| gate.strikes >= DOWN_AFTER && gate.paused_until > now);
            gate.map_or(0, |gate| gate.paused_until)
        };
        let candidates = authorities(state).enumerate().filter(|(_, ca)| allowed.contains(&ca.directory));
        candidates.min_by_key(|(index, ca)| (down_until(ca), !has_order(ca), *index != turn)).map(|(_, ca)| ca)
    }
}
