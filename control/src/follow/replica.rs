//! What this node serves: in its edge, in its files, and as the digest that it reports.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, Node, Report};

use super::journal::{self, Journal};
use super::survivor;
use crate::pki::Seal;
use crate::state::State;
use crate::{Config, Credentials, LocalNode, StartError};

/// More than these would only swell each heartbeat, and are counted under `UNLISTED`.
const MAX_REFUSALS: usize = 32;
pub(crate) const UNLISTED: &str = "unlisted";
/// Stands among the refusals while the files are behind.
pub(crate) const UNSAVED: &str = "files";
/// And while the node keeps what a restored cluster has lost.
pub(crate) const UNACCEPTED: &str = "restore";
const RETRY_EVERY: Duration = Duration::from_secs(2);

pub(crate) struct Replica {
    pub(super) state: State,
    pub(super) journal: Journal,
    refusals: BTreeMap<String, String>,
    retried: Instant,
    node: Node,
    key_on_disk: bool,
    pub(super) has_seal: bool,
    /// What the leader has sent, while the node keeps to what it had.
    declined: Option<State>,
}

fn needs_key(object: &Kind) -> bool {
    matches!(object, Kind::Certificate(_) | Kind::Issuer(_) | Kind::Held(_) | Kind::TicketKey(_))
}

/// A node without ingress gets some objects without their keys, and a sealed one can't read those.
fn usable(mut change: Delta, ingress: bool) -> Delta {
    change
        .put
        .retain_mut(|object| object.kind.as_mut().is_none_or(|it| !needs_key(it) || (ingress && !Seal::is_closed(it))));
    change
}

/// Returns those that were sealed, and whether any other key was in the clear.
fn open(state: &mut State, seal: &Seal) -> (Delta, bool) {
    let (mut opened, mut was_any_open) = (Delta { revision: state.revision(), ..Delta::default() }, false);
    let kinds = ["certificate/", "issuer/", Key::HELD, Key::TICKET_KEYS];
    for mut object in kinds.into_iter().flat_map(|kind| state.under(kind, "")).cloned() {
        was_any_open |= Seal::is_open(&mut object);
        if Seal::is_closed(&mut object) && seal.open(&mut object).is_ok() {
            opened.put.push(object.into());
        }
    }
    state.apply(&opened);
    (opened, was_any_open)
}

/// All that a node's files say it serves. It changes none of them, so another process may still own them.
pub fn read_served(directory: &Path, credentials: &Credentials) -> Result<Delta, StartError> {
    let (mut state, _) = journal::read(directory)?.unwrap_or_default();
    credentials.seal().inspect(|seal| drop(open(&mut state, seal)));
    Ok(usable(state.everything(), credentials.node.ingress))
}

impl Replica {
    pub(super) fn load(config: &Config, credentials: &Credentials, local: &dyn LocalNode) -> Result<Self, StartError> {
        let ((journal, state), node) = (Journal::open(&config.directory)?, credentials.node.clone());
        let (refusals, key_on_disk) = (BTreeMap::new(), config.key_on_disk);
        let mut replica = Self {
            state,
            journal,
            refusals,
            retried: Instant::now(),
            node,
            key_on_disk,
            has_seal: false,
            declined: None,
        };
        if let Some(seal) = credentials.seal() {
            replica.take_seal(seal);
        }
        replica.serve(local, replica.state.everything());
        Ok(replica)
    }

    /// Returns the objects that could not be read until now.
    pub(super) fn take_seal(&mut self, seal: Arc<Seal>) -> Delta {
        let (opened, was_any_open) = open(&mut self.state, &seal);
        self.has_seal = true;
        self.journal.seal = (!self.key_on_disk).then_some(seal);
        if was_any_open
            && !self.key_on_disk
            && let Err(error) = self.journal.replace(&self.state)
        {
            self.refusals.insert(UNSAVED.to_owned(), format!("its keys can't be taken off the disk: {error}"));
        }
        opened
    }

    pub(super) fn report(&self) -> Report {
        let known = self.declined.as_ref().unwrap_or(&self.state);
        let listed = self
            .refusals
            .iter()
            .take(MAX_REFUSALS)
            .chain([UNSAVED, UNACCEPTED].into_iter().filter_map(|key| self.refusals.get_key_value(key)));
        let more = Some(self.refusals.len().saturating_sub(MAX_REFUSALS)).filter(|&more| more > 0);
        let refusals = listed.map(|(key, reason)| (key.clone(), reason.clone())).chain(
            more.map(|more| (UNLISTED.to_owned(), format!("{more} more objects are refused: see the node's log"))),
        );
        Report {
            revision: known.revision(),
            digest: known.digest().into(),
            refusals: refusals.collect(),
            ..Report::default()
        }
    }

    /// Without a `base`, `delta` holds everything. After a gap nothing is done: the next report
    /// shows it, and the leader then sends everything. `raft` is the fullest state that this node has.
    pub(super) fn update(&mut self, local: &dyn LocalNode, delta: &Delta, base: Option<u64>, raft: &State) {
        let known = self.declined.as_ref().unwrap_or(&self.state);
        let mut next = match base {
            None => State::default(),
            Some(base) if base == known.revision() => known.clone(),
            Some(_) => return,
        };
        next.apply(delta);
        next.share(raft, delta.put.iter().filter_map(|object| object.kind.as_ref()).map(Kind::key));
        if let Some(losses) = survivor::losses(self.node.id, &self.state, &next) {
            if self.declined.replace(next).is_none() {
                tracing::warn!("the cluster has been restored, and {losses}");
            }
            return drop(self.refusals.insert(UNACCEPTED.to_owned(), losses));
        }
        self.declined = None;
        let behind = [UNSAVED, UNACCEPTED].map(|key| self.refusals.remove(key).is_some()).contains(&true);
        let saved = if base.is_none_or(|base| base == 0) || behind {
            self.journal.replace(&next)
        } else {
            self.journal.append(delta, &next)
        };
        // Serving the change matters more than being able to restart with it.
        if let Err(error) = saved {
            tracing::error!("can't save revision {}: {error}", next.revision());
            self.refusals
                .insert(UNSAVED.to_owned(), format!("revision {} is served but not saved: {error}", next.revision()));
        }
        let change = next.served_since(&self.state);
        self.state = next;
        self.serve(local, change);
    }

    pub(super) fn has_retry_due(&self) -> bool {
        !self.refusals.is_empty() && self.retried.elapsed() >= RETRY_EVERY
    }

    /// Tries again what could not be saved or served: its cause lies on this node, and may have gone.
    pub(super) fn retry(&mut self, local: &dyn LocalNode) {
        if self.refusals.contains_key(UNSAVED) && self.journal.replace(&self.state).is_ok() {
            self.refusals.remove(UNSAVED);
        }
        let refused = self.refusals.keys().filter_map(|key| self.state.get(&key.as_str().into()));
        let put = refused.map(|object| object.clone().into()).collect();
        self.serve(local, Delta { revision: self.state.revision(), put, removed: Vec::new() });
        self.retried = Instant::now();
    }

    pub(super) fn serve(&mut self, local: &dyn LocalNode, change: Delta) {
        let known = self.refusals.clone();
        if !known.is_empty() {
            let put = change.put.iter().filter_map(|object| Some(object.kind.as_ref()?.key().as_str().to_owned()));
            put.chain(change.removed.iter().cloned()).for_each(|key| drop(self.refusals.remove(&key)));
        }
        for (key, reason) in local.apply(&usable(change, self.node.ingress)) {
            if !known.contains_key(key.as_str()) {
                tracing::error!("{key} is refused: {reason}");
            }
            self.refusals.insert(key.as_str().to_owned(), format!("{key}: {reason}"));
        }
    }
}
