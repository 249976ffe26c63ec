//! The state machine. A snapshot is a clone of the state, which is free.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine, Snapshot, SnapshotMeta};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;
use zarpa_proto::key::Key;
use zarpa_proto::parts;
use zarpa_proto::v1::command::Kind as Order;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{self, Command, Commit, Delta, Role, Tombstone};

use super::Types;
use super::codec::{self, LogId};
use super::store::{Store, Write};
use crate::state::State;

/// A node that comes back within this many revisions gets a delta, and not everything.
const REVISIONS_KEPT: usize = 32;
const SMALL_COMMAND: usize = 16 << 10;

/// The state as far as this node has applied it.
pub(crate) struct Applied {
    pub(crate) latest: watch::Sender<State>,
    recent: Mutex<VecDeque<State>>,
}

pub(crate) struct Machine {
    store: Store,
    image: Image,
    applied: Arc<Applied>,
    snapshot: Arc<Mutex<Option<Image>>>,
}

/// A state with its place in the log.
#[derive(Clone, Default)]
pub(crate) struct Image {
    pub(super) mark: v1::Applied,
    pub(super) state: State,
}

pub(crate) struct Builder(Image, Arc<Mutex<Option<Image>>>);

impl Applied {
    pub(crate) fn state(&self) -> State {
        self.latest.borrow().clone()
    }

    pub(crate) fn at(&self, revision: u64) -> Option<State> {
        self.recent.lock().iter().find(|state| state.revision() == revision).cloned()
    }

    fn publish(&self, state: &State) {
        let mut recent = self.recent.lock();
        if recent.back().is_none_or(|last| last.revision() != state.revision()) {
            let excess = (recent.len() + 1).saturating_sub(REVISIONS_KEPT);
            recent.drain(..excess);
            recent.push_back(state.clone());
        }
        self.latest.send_replace(state.clone());
    }
}

impl Image {
    pub(super) fn new(mark: v1::Applied, mut objects: Delta) -> Self {
        objects.revision = mark.revision;
        let mut state = State::default();
        state.apply(&objects);
        state.version = mark.version;
        Self { mark, state }
    }

    pub(super) fn into_snapshot(self) -> SnapshotOf<Types, Self> {
        let last_log_id = self.mark.position.map(codec::log_id);
        Snapshot {
            meta: SnapshotMeta { last_log_id, last_membership: codec::last_membership(&self.mark) },
            snapshot: self,
        }
    }

    fn is_quick(&self, command: &[u8]) -> bool {
        command.len() < SMALL_COMMAND && self.state.under(Key::STAGED, "").next().is_none()
    }

    /// What the command changes; `None` if it has been overtaken.
    fn execute(&mut self, command: &[u8]) -> io::Result<Option<Delta>> {
        let state = &mut self.state;
        let Some(order) = Command::decode(command).ok().and_then(|command| command.kind) else { return Err(unknown()) };
        let counts = !matches!(order, Order::Stage(_));
        let delta = match order {
            Order::Stage(staged) => {
                Some(Delta { revision: state.revision(), put: vec![Kind::Staged(staged).into()], removed: Vec::new() })
            }
            Order::Commit(commit) => activate(state, commit),
            Order::Recover(recover) => Some(without_other_controls(state, recover.survivor)),
        };
        if let Some(delta) = &delta {
            if delta.put.iter().any(|object| object.kind.is_none()) {
                return Err(unknown());
            }
            state.apply(delta);
            state.version += u64::from(counts);
            (self.mark.version, self.mark.revision) = (state.version, state.revision());
        }
        Ok(delta)
    }
}

fn unknown() -> io::Error {
    const SAID: &str =
        "the cluster made a change that this version does not know, so this node has stopped applying: upgrade it";
    tracing::error!("{SAID}");
    io::Error::other(SAID)
}

/// Also drops whatever is staged, which may be left from a leader that died.
fn activate(state: &State, commit: Commit) -> Option<Delta> {
    let (mut delta, mut found) = (Delta::default(), 0);
    for object in state.under(Key::STAGED, "") {
        delta.removed.push(object.key().as_str().to_owned());
        if let Kind::Staged(staged) = object
            && staged.change == commit.change
        {
            parts::join_delta(&mut delta, staged.part.clone()?);
            found += 1;
        }
    }
    parts::join_delta(&mut delta, commit.delta?);
    (commit.base == state.version && found == commit.staged).then_some(delta)
}

fn without_other_controls(state: &State, survivor: u64) -> Delta {
    let mut delta = Delta { revision: state.revision() + 1, ..Delta::default() };
    for node in state.nodes().filter(|node| node.role() == Role::Control && node.id != survivor) {
        delta.removed.push(Key::of(Key::NODES, &node.name).as_str().to_owned());
        delta.put.push(Kind::Tombstone(Tombstone { id: node.id, name: node.name.clone() }).into());
    }
    delta
}

impl Machine {
    pub(super) fn new(store: Store, mark: &v1::Applied, objects: Delta) -> Self {
        let image = Image::new(mark.clone(), objects);
        let applied = Arc::new(Applied { latest: watch::Sender::default(), recent: Mutex::default() });
        applied.publish(&image.state);
        let snapshot = Arc::new(Mutex::new(mark.position.map(|_| image.clone())));
        Self { store, image, applied, snapshot }
    }

    pub(super) fn applied(&self) -> Arc<Applied> {
        self.applied.clone()
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Image;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        Ok((self.image.mark.position.map(codec::log_id), codec::last_membership(&self.image.mark)))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let position = Some(codec::position(entry.log_id));
            let delta = match &entry.payload {
                EntryPayload::Blank => None,
                EntryPayload::Normal(command) if self.image.is_quick(&command.0) => self.image.execute(&command.0)?,
                // A large change takes long enough to hold up heartbeats.
                EntryPayload::Normal(command) => crate::blocking(|| self.image.execute(&command.0)).await?,
                EntryPayload::Membership(membership) => {
                    self.image.mark.membership = Some(codec::stored_membership(membership));
                    self.image.mark.membership_position = position;
                    None
                }
            };
            self.image.mark.position = position;
            let took_effect = delta.is_some();
            self.store.queue(
                Write::Apply { applied: self.image.mark.clone(), deltas: delta.into_iter().collect(), replace: false },
                None,
            );
            if took_effect {
                self.applied.publish(&self.image.state);
            }
            if let Some(responder) = responder {
                responder.send(took_effect);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder(self.image.clone(), self.snapshot.clone())
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, image: Image) -> io::Result<()> {
        let deltas = vec![image.state.everything()];
        self.store.flush(Write::Apply { applied: image.mark.clone(), deltas, replace: true }).await?;
        self.applied.publish(&image.state);
        *self.snapshot.lock() = Some(image.clone());
        self.image = image;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Image>>> {
        Ok(self.snapshot.lock().clone().map(Image::into_snapshot))
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Image;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Image>> {
        let index = |image: &Image| image.mark.position.map(|position| position.index);
        let mut current = self.1.lock();
        // One that was installed meanwhile is newer.
        if current.as_ref().is_none_or(|current| index(current) <= index(&self.0)) {
            *current = Some(self.0.clone());
        }
        Ok(self.0.clone().into_snapshot())
    }
}
