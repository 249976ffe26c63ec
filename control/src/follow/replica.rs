//! What this node serves: in its edge, in its files, and as the digest that it reports.

use std::collections::BTreeMap;
use std::path::Path;

use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, Report};

use super::journal::Journal;
use crate::state::State;
use crate::{LocalEdge, StartError};

/// More than these are counted by nobody: they would only swell each heartbeat.
const MAX_REFUSALS: usize = 32;
/// Stands among the refusals while the files are behind.
const UNSAVED: &str = "files";

pub(crate) struct Replica {
    pub(super) state: State,
    journal: Journal,
    refusals: BTreeMap<String, String>,
    ingress: bool,
}

impl Replica {
    pub(super) fn load(directory: &Path, edge: &dyn LocalEdge, ingress: bool) -> Result<Self, StartError> {
        let (journal, state) = Journal::open(directory)?;
        let mut replica = Self { state, journal, refusals: BTreeMap::new(), ingress };
        replica.serve(edge, replica.state.everything());
        Ok(replica)
    }

    pub(super) fn report(&self) -> Report {
        let refusals = self.refusals.iter().take(MAX_REFUSALS).map(|(key, reason)| (key.clone(), reason.clone()));
        Report {
            revision: self.state.revision(),
            digest: self.state.digest().into(),
            refusals: refusals.collect(),
            ..Report::default()
        }
    }

    /// Without a `base`, `delta` holds everything. After a gap nothing is done: the next report
    /// shows it, and the leader then sends everything.
    pub(super) fn update(&mut self, edge: &dyn LocalEdge, delta: &Delta, base: Option<u64>) {
        let mut next = match base {
            None => State::default(),
            Some(base) if base == self.state.revision() => self.state.clone(),
            Some(_) => return,
        };
        next.apply(delta);
        let behind = self.refusals.remove(UNSAVED).is_some();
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
        self.serve(edge, change);
    }

    fn serve(&mut self, edge: &dyn LocalEdge, mut change: Delta) {
        if !self.refusals.is_empty() {
            let put = change.put.iter().filter_map(|object| Some(object.kind.as_ref()?.key().as_str().to_owned()));
            put.chain(change.removed.iter().cloned()).for_each(|key| drop(self.refusals.remove(&key)));
        }
        // These come without their keys.
        change
            .put
            .retain(|object| self.ingress || !matches!(object.kind, Some(Kind::Certificate(_) | Kind::Issuer(_))));
        for (key, reason) in edge.apply(&change) {
            tracing::error!("{key} is refused: {reason}");
            self.refusals.insert(key.as_str().to_owned(), format!("{key}: {reason}"));
        }
    }
}
