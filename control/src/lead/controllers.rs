//! Controllers: each follows the event log from its checkpoint, and brings one thing into line.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tonic::Status;
use zarpa_proto::v1::Event;

use super::Leader;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// Repairs whatever events have missed.
const RESYNC_EVERY: Duration = Duration::from_secs(300);
/// The item that stands for all of a controller's work.
const EVERYTHING: &str = "";

#[derive(Clone, Copy)]
enum Controller {
    Voters,
    Expiry,
    TicketKeys,
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::Voters => "voters",
            Self::Expiry => "expiry",
            Self::TicketKeys => "tickets",
        }
    }

    /// The item that has to be looked at because of `event`, if any.
    fn depends_on(self, event: &Event) -> Option<&str> {
        match (self, event.r#type.as_str()) {
            (Self::Voters, "node.joined" | "node.removed" | "node.up") => Some(EVERYTHING),
            _ => None,
        }
    }

    /// Succeeds with when to look again, if at all.
    async fn reconcile(self, leader: &Arc<Leader>) -> Result<Option<Duration>, Status> {
        match self {
            Self::Voters => leader.settle_voters().await,
            Self::Expiry => leader.expire().await,
            Self::TicketKeys => leader.rotate_ticket_keys().await.map(Some),
        }
    }
}

/// Items to look at, each once however often it is added, and later each time that it fails.
#[derive(Default)]
struct Queue {
    due: BTreeMap<String, Instant>,
    failures: BTreeMap<String, u32>,
}

impl Queue {
    fn add(&mut self, item: &str, at: Instant) {
        let due = self.due.entry(item.to_owned()).or_insert(at);
        if !self.failures.contains_key(item) {
            *due = at.min(*due);
        }
    }

    fn next_due(&self) -> Option<Instant> {
        self.due.values().min().copied()
    }

    fn take(&mut self, now: Instant) -> Option<String> {
        let item = self.due.iter().filter(|(_, due)| **due <= now).min_by_key(|(_, due)| **due)?.0.clone();
        self.due.remove(&item);
        Some(item)
    }

    fn failed(&mut self, item: String, now: Instant) {
        let failures = self.failures.entry(item.clone()).or_default();
        self.due.insert(item, now + MAX_BACKOFF.min(FIRST_BACKOFF * (1 << (*failures).min(16))));
        *failures += 1;
    }
}

pub(super) fn start(leader: &Arc<Leader>) {
    leader.spawn(leader.clone().keep_lists());
    for controller in [Controller::Voters, Controller::Expiry, Controller::TicketKeys] {
        leader.readiness.lock().insert(controller.name().to_owned(), "starting".to_owned());
        leader.spawn(run(leader.clone(), controller));
    }
}

async fn run(leader: Arc<Leader>, controller: Controller) {
    let (name, mut states) = (controller.name(), leader.core().applied.latest.subscribe());
    let mut seen = states.borrow().checkpoint(name);
    let mut queue = Queue::default();
    queue.add(EVERYTHING, Instant::now());
    loop {
        let state = states.borrow_and_update().clone();
        state
            .events(seen)
            .filter_map(|event| controller.depends_on(event))
            .for_each(|item| queue.add(item, Instant::now()));
        seen = state.last_event_id();
        while let Some(item) = queue.take(Instant::now()) {
            let readiness = match controller.reconcile(&leader).await {
                Ok(again) => {
                    queue.failures.remove(&item);
                    queue.add(&item, Instant::now() + again.unwrap_or(RESYNC_EVERY));
                    "ready".to_owned()
                }
                Err(status) => {
                    queue.failed(item, Instant::now());
                    format!("retrying: {}", status.message())
                }
            };
            leader.readiness.lock().insert(name.to_owned(), readiness);
            if queue.failures.is_empty() {
                leader.checkpoints.lock().insert(name, seen);
            }
        }
        let _ = timeout_at(queue.next_due().unwrap_or_else(|| Instant::now() + RESYNC_EVERY), states.changed()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_is_queued_once_and_new_events_do_not_cut_its_back_off_short() {
        let (mut queue, mut now) = (Queue::default(), Instant::now());
        queue.add("a", now + RESYNC_EVERY);
        queue.add("a", now);
        for wait in [100, 200, 400] {
            let item = queue.take(now).unwrap();
            assert_eq!(queue.take(now + RESYNC_EVERY), None);
            queue.failed(item, now);
            queue.add("a", now);
            now += Duration::from_millis(wait);
            assert_eq!(queue.next_due(), Some(now));
        }
    }
}
