//! The ways back from a lost majority: one stopped control node, or one made from a backup, becomes the only voter.

use std::path::Path;

use zarpa_proto::v1::log_entry::Payload;
use zarpa_proto::v1::{Applied, Ballot, Delta, LogEntry, LogPosition, Membership, Recover, Role, Voters, command};

use super::Encoded;
use super::store::{Store, Write};
use crate::pki::Credentials;
use crate::{STORE_FILE, StartError, now_ms};

/// Past any term that the lost voters can have reached, since nodes follow only the highest.
const TERMS_SKIPPED: u64 = 1 << 16;

/// Appends the entries that a quorum can no longer agree on. The next start commits them, with
/// everything else in this node's log.
pub async fn recover(directory: &Path) -> Result<(), StartError> {
    let node = Credentials::load(directory)?.map(|credentials| credentials.node);
    let id = node
        .filter(|node| node.role() == Role::Control && super::has_store(directory))
        .ok_or(StartError::NotControl)?
        .id;
    let (store, contents) = Store::open(&directory.join(STORE_FILE))?;
    let log = contents.log;
    let last = log.entries.last().and_then(|entry| entry.position).or(log.purged).ok_or(StartError::NotControl)?;
    let term = log.vote.unwrap_or_default().term.max(last.term) + TERMS_SKIPPED;

    let alone = Membership { configs: vec![Voters { ids: vec![id] }], nodes: vec![id] };
    let forget = Encoded::from(command::Kind::Recover(Recover { survivor: id }));
    let entries = [Payload::Membership(alone), Payload::Command(forget.0.into())].into_iter().zip(last.index + 1..);
    let entries = entries.map(|(payload, index)| LogEntry {
        position: Some(LogPosition { term, leader: id, index }),
        payload: Some(payload),
    });
    store.queue(Write::Vote(Ballot { term, leader: id, committed: false }), None);
    store.flush(Write::Append(entries.collect())).await.map_err(|error| StartError::Raft(error.to_string()))
}

/// A store that holds `objects` as a snapshot, with the node `id` as its only voter.
pub(crate) async fn found_store(directory: &Path, id: u64, last_term: u64, objects: Delta) -> Result<(), StartError> {
    // The clock puts it past an earlier restore of the same backup, too.
    let term = (last_term + TERMS_SKIPPED).max(now_ms() / 1000);
    let position = LogPosition { term, leader: id, index: 1 };
    let applied = Applied {
        position: Some(position),
        membership_position: Some(position),
        membership: Some(Membership { configs: vec![Voters { ids: vec![id] }], nodes: vec![id] }),
        version: 1,
        revision: objects.revision,
    };
    let (store, _) = Store::open(&directory.join(STORE_FILE))?;
    store.queue(Write::Vote(Ballot { term, leader: id, committed: false }), None);
    store.queue(Write::Purge(position), None);
    store.queue(Write::Apply { applied, deltas: vec![objects], replace: true }, None);
    store.flush(Write::Close).await.map_err(|error| StartError::Raft(error.to_string()))
}
