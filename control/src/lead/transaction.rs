//! One commit: objects and the events that tell of them, all or nothing.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::sync::MutexGuard;
use tonic::Status;
use zarpa_kernel::files;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::parts;
use zarpa_proto::protocol::OUTCOME_UNKNOWN;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{AuditEntry, Checkpoint, Commit, Delta, Event, Staged, command};

use super::{Leader, archive, levels};
use crate::access::{Place, Rights};
use crate::plan::serving_route;
use crate::raft::NO_QUORUM;
use crate::state::State;
use crate::{now_ms, pki};

/// A write is on the disk several times over: in the log, in the state, and in what is served.
const COPIES: u64 = 6;
/// The checkpoint that holds the last revision that a user made.
pub(super) const COMMANDS: &str = "commands";
pub(super) const MAX_PRUNED: usize = 512;
const NOTES_PAUSE: Duration = Duration::from_millis(100);

/// Who set something off, and what it follows from.
#[derive(Clone)]
pub(crate) struct Cause {
    pub(super) actor: String,
    pub(super) correlation: String,
    /// The id of an event, or zero.
    pub(super) event: u64,
    /// Whose members may know of it.
    pub(crate) place: Place,
}

impl Cause {
    /// The same actor and idempotency key give the same correlation id.
    pub(crate) fn new(actor: &str, idempotency_key: &str) -> Self {
        let id = if idempotency_key.is_empty() {
            pki::random()
        } else {
            sha256(format!("{actor}\n{idempotency_key}").as_bytes())
        };
        Self { actor: actor.to_owned(), correlation: hex(&id[..12]), event: 0, place: Place::default() }
    }

    pub(crate) fn by(rights: &Rights, place: Place) -> Self {
        Self { place, ..Self::new(&rights.caller.name, "") }
    }
}

pub(super) struct Transaction<'a> {
    pub(super) leader: &'a Leader,
    _turn: MutexGuard<'a, ()>,
    /// Has every acknowledged write, and nothing of this one.
    pub(super) state: State,
    pub(super) cause: Cause,
    pub(super) now: u64,
    /// The objects that a node must serve for this to count as served.
    pub(super) subjects: HashSet<Key>,
    /// Whether it may use the disk's reserve, which is there to begin a term and to take access away.
    pub(super) is_urgent: bool,
    delta: Delta,
    events: Vec<Event>,
    pub(super) entries: Vec<AuditEntry>,
    is_served: bool,
    /// Whether it changes more than what the cluster keeps up by itself.
    is_commanded: bool,
    pub(super) warnings: Vec<String>,
}

impl Leader {
    pub(super) async fn begin(&self, cause: Cause) -> Result<Transaction<'_>, Status> {
        let confirmed = async {
            let turn = self.turn.lock().await;
            self.core().confirm().await.map(|()| turn)
        };
        let turn = self.ended.run_until_cancelled(confirmed).await.ok_or_else(|| Status::unavailable(NO_QUORUM))??;
        let state = self.state();
        Ok(Transaction {
            leader: self,
            _turn: turn,
            state,
            cause,
            now: now_ms(),
            subjects: HashSet::new(),
            is_urgent: false,
            delta: Delta::default(),
            events: Vec::new(),
            entries: Vec::new(),
            is_served: false,
            is_commanded: false,
            warnings: Vec::new(),
        })
    }

    /// Commits one event in the background.
    pub(super) fn note(&self, cause: Cause, event: Event) {
        self.notes.lock().push((cause, event));
        self.noted.notify_one();
    }

    /// Those that come in quick succession share a commit, so that a stream of changes does not cost two each.
    pub(super) async fn keep_notes(self: Arc<Self>) {
        loop {
            self.noted.notified().await;
            if let Ok(mut transaction) = self.begin(self.own_cause()).await {
                let notes = std::mem::take(&mut *self.notes.lock());
                for (cause, event) in notes {
                    transaction.cause = cause;
                    transaction.record(&event.r#type, &event.subject, event.message).revision = event.revision;
                }
                transaction.entries = self.unrecorded.lock().take();
                if !transaction.is_empty() {
                    let _ = transaction.commit().await;
                }
            }
            tokio::time::sleep(NOTES_PAUSE).await;
        }
    }
}

impl Transaction<'_> {
    pub(super) fn put(&mut self, mut object: Kind) {
        self.leader.seal.close(&mut object);
        self.touch(&object.key());
        self.delta.put.push(object.into());
    }

    /// For a change that no user has made, to an object that users also change. `--if-revision` overlooks it.
    pub(super) fn put_upkeep(&mut self, object: Kind) {
        let was_commanded = self.is_commanded;
        self.put(object);
        self.is_commanded = was_commanded;
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.touch(key);
        self.delta.removed.push(key.as_str().to_owned());
    }

    pub(super) fn take_in(&mut self, delta: Delta) {
        delta.removed.iter().for_each(|key| self.remove(&key.as_str().into()));
        delta.put.into_iter().filter_map(|object| object.kind).for_each(|object| self.put(object));
    }

    pub(super) fn set_checkpoint(&mut self, name: &str, event: u64) {
        self.put(Kind::Checkpoint(Checkpoint { controller: name.to_owned(), event }));
    }

    fn touch(&mut self, key: &Key) {
        self.is_served |= key.is_served();
        self.is_commanded |= key.is_served() && !key.is_upkeep();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.delta.put.is_empty() && self.delta.removed.is_empty() && self.events.is_empty() && self.entries.is_empty()
    }

    /// As it will be after the commit.
    pub(super) fn revision(&self) -> u64 {
        self.state.revision() + u64::from(self.is_served)
    }

    /// Each event is the cause of the next.
    pub(super) fn record(&mut self, kind: &str, subject: &str, message: impl Into<String>) -> &mut Event {
        let id = self.state.last_event_id() + self.events.len() as u64 + 1;
        let route = kind.starts_with("certificate.").then(|| serving_route(&self.state, subject)).flatten();
        let Place { project, environment } =
            route.map_or_else(|| self.cause.place.clone(), |it| Place::new(&it.project, &it.environment));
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
            project,
            environment,
        })
    }

    /// Drops the oldest events past either bound, but never the last, which holds the count.
    pub(super) fn prune_events(&mut self) {
        let (config, state) = (&self.leader.control.config, self.state.clone());
        let last = state.last_event_id() + self.events.len() as u64;
        let oldest_time = self.now.saturating_sub(config.max_event_age.as_millis() as u64);
        let is_due = |event: &&Event| {
            let is_over = event.id + config.max_events <= last || event.time_ms < oldest_time;
            event.id < last && is_over && !archive::awaits(&state, archive::EVENTS, event.id, last, config.max_events)
        };
        for event in state.events(0).take_while(is_due).take(MAX_PRUNED) {
            self.remove(&Key::numbered(Key::EVENTS, event.id));
            let receipt = Key::receipt(&event.correlation_id);
            if state.get(&receipt).is_some() {
                self.remove(&receipt);
            }
        }
    }

    /// Returns the cause of whatever follows from it.
    pub(super) async fn commit(mut self) -> Result<Cause, Status> {
        let size = COPIES * self.delta.encoded_len() as u64;
        if !self.is_urgent && !files::has_room(&self.leader.control.config.directory, size) {
            return Err(self.leader.make_way());
        }
        levels::check(&self.state, &self.delta)?;
        self.settle_audit();
        self.prune_events();
        let revision = self.revision();
        for event in std::mem::take(&mut self.events) {
            self.put(Kind::Event(Event {
                revision: if event.revision == 0 { revision } else { event.revision },
                ..event
            }));
        }
        let mut checkpoints = std::mem::take(&mut *self.leader.checkpoints.lock());
        checkpoints.extend(self.is_commanded.then_some((COMMANDS, revision)));
        for (controller, event) in checkpoints {
            self.set_checkpoint(controller, event);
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
                    return Err(Status::unavailable(format!(
                        "the leader lost its quorum while storing this, so {OUTCOME_UNKNOWN}"
                    )));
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
