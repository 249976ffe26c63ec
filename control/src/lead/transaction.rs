//! One commit: objects and the events that tell of them, all or nothing.

use prost::Message;
use tokio::sync::MutexGuard;
use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::parts;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Checkpoint, Commit, Delta, Event, Staged, command};

use super::Leader;
use crate::state::State;
use crate::{now_ms, pki};

/// Room that a write leaves on the disk, beyond the several copies of it that are made.
const DISK_RESERVE: u64 = 8 << 20;
const COPIES: u64 = 6;
const MAX_PRUNED: usize = 512;

/// Who set something off, and what it follows from.
#[derive(Clone)]
pub(crate) struct Cause {
    pub(super) actor: String,
    pub(super) correlation: String,
    /// The id of an event, or zero.
    pub(super) event: u64,
}

impl Cause {
    /// The same actor and idempotency key give the same correlation id.
    pub(crate) fn new(actor: &str, idempotency_key: &str) -> Self {
        let id = if idempotency_key.is_empty() {
            pki::random()
        } else {
            sha256(format!("{actor}\n{idempotency_key}").as_bytes())
        };
        Self { actor: actor.to_owned(), correlation: hex(&id[..12]), event: 0 }
    }
}

pub(super) struct Transaction<'a> {
    leader: &'a Leader,
    _turn: MutexGuard<'a, ()>,
    /// Has every acknowledged write, and nothing of this one.
    pub(super) state: State,
    pub(super) cause: Cause,
    pub(super) now: u64,
    delta: Delta,
    events: Vec<Event>,
    is_served: bool,
}

impl Leader {
    pub(super) async fn begin(&self, cause: Cause) -> Result<Transaction<'_>, Status> {
        let turn = self.turn.lock().await;
        self.core().confirm().await?;
        let state = self.core().applied.state();
        Ok(Transaction {
            leader: self,
            _turn: turn,
            state,
            cause,
            now: now_ms(),
            delta: Delta::default(),
            events: Vec::new(),
            is_served: false,
        })
    }

    /// Commits one event in the background.
    pub(super) fn note(self: &std::sync::Arc<Self>, cause: Cause, event: Event) {
        let leader = self.clone();
        self.spawn(async move {
            if let Ok(mut transaction) = leader.begin(cause).await {
                transaction.record(&event.r#type, &event.subject, event.message).revision = event.revision;
                let _ = transaction.commit().await;
            }
        });
    }
}

impl Transaction<'_> {
    pub(super) fn put(&mut self, mut object: Kind) {
        self.leader.core().seal.close(&mut object);
        self.is_served |= object.key().is_served();
        self.delta.put.push(object.into());
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.is_served |= key.is_served();
        self.delta.removed.push(key.as_str().to_owned());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.delta.put.is_empty() && self.delta.removed.is_empty() && self.events.is_empty()
    }

    /// As it will be after the commit.
    pub(super) fn revision(&self) -> u64 {
        self.state.revision() + u64::from(self.is_served)
    }

    /// Each event is the cause of the next.
    pub(super) fn record(&mut self, kind: &str, subject: &str, message: impl Into<String>) -> &mut Event {
        let id = self.state.last_event_id() + self.events.len() as u64 + 1;
        self.events.push_mut(Event {
            id,
            revision: 0,
            time_ms: self.now,
            r#type: kind.to_owned(),
            actor: self.cause.actor.clone(),
            correlation_id: self.cause.correlation.clone(),
            causation_id: std::mem::replace(&mut self.cause.event, id),
            subject: subject.to_owned(),
            message: message.into(),
        })
    }

    /// Drops the oldest events past either bound, but never the last, which holds the count.
    pub(super) fn prune_events(&mut self) {
        let (config, state) = (&self.leader.control.config, self.state.clone());
        let last = state.last_event_id() + self.events.len() as u64;
        let oldest_time = self.now.saturating_sub(config.max_event_age.as_millis() as u64);
        let is_due =
            |event: &&Event| event.id < last && (event.id + config.max_events <= last || event.time_ms < oldest_time);
        for event in state.events(0).take_while(is_due).take(MAX_PRUNED) {
            self.remove(&Key::numbered(Key::EVENTS, event.id));
            let receipt = Key::receipt(&event.correlation_id);
            if state.get(&receipt).is_some() {
                self.remove(&receipt);
            }
        }
    }

    /// Returns the cause of whatever follows from it.
    pub(super) async fn commit(self) -> Result<Cause, Status> {
        let control = &self.leader.control;
        let free = rustix::fs::statvfs(&control.config.directory)
            .map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        if free < DISK_RESERVE + COPIES * self.delta.encoded_len() as u64 {
            let name = &control.node().name;
            return Err(Status::resource_exhausted(format!(
                "the disk of the leader, {name}, is full, so nothing was stored: free some space"
            )));
        }
        self.commit_even_when_short_of_disk().await
    }

    /// The reserve is there for this: a leader must be able to begin its term.
    pub(super) async fn commit_even_when_short_of_disk(mut self) -> Result<Cause, Status> {
        self.prune_events();
        let revision = self.revision();
        for event in std::mem::take(&mut self.events) {
            self.put(Kind::Event(Event {
                revision: if event.revision == 0 { revision } else { event.revision },
                ..event
            }));
        }
        let checkpoints = std::mem::take(&mut *self.leader.checkpoints.lock());
        for (controller, event) in checkpoints {
            self.put(Kind::Checkpoint(Checkpoint { controller: controller.to_owned(), event }));
        }

        // A large change goes into the log in pieces, and takes effect with the last.
        let mut parts = parts::split_delta(Delta { revision, ..std::mem::take(&mut self.delta) });
        let (delta, change, staged) = (parts.pop(), fastrand::u64(..), parts.len() as u32);
        let stages = parts
            .into_iter()
            .zip(0..)
            .map(|(part, index)| command::Kind::Stage(Staged { change, index, part: Some(part) }));
        let activation = command::Kind::Commit(Commit { base: self.state.version, change, staged, delta });
        for command in stages.chain([activation]).collect::<Vec<_>>() {
            match self.leader.ended.run_until_cancelled(self.leader.core().write(command)).await.flatten() {
                Some(true) => {}
                Some(false) => {
                    return Err(Status::unavailable("another change came first, so this one was not stored"));
                }
                None => {
                    return Err(Status::unavailable(
                        "the leader lost its quorum while storing this, so the outcome is unknown",
                    ));
                }
            }
        }
        if staged > 0 {
            // So that the pieces do not stay in the log for long.
            let _ = self.leader.core().raft.trigger().snapshot().await;
        }
        Ok(self.cause)
    }
}
