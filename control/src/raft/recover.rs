//! The way back from a lost majority: one stopped control node is made the only voter.

use std::path::Path;

use zarpa_proto::v1::log_entry::Payload;
use zarpa_proto::v1::{Ballot, LogEntry, LogPosition, Membership, Recover, Role, Voters, command};

use super::Encoded;
use super::store::{Store, Write};
use crate::pki::Credentials;
use crate::{STORE_FILE, StartError};

/// Past any term that the lost voters can have reached, since nodes follow only the highest.
const TERMS_SKIPPED: u64 = 1 << 16;

/// Appends the entries that a quorum can no longer agree on. The next start commits them, with
/// everything else in this node's log.
pub async fn recover(directory: &Path) -> Result<(), StartError> {
    let node = Credentials::load(directory)?.map(|credentials| credentials.node);
    let id = node.filter(|node| node.role() == Role::Control).ok_or(StartError::NotControl)?.id;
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
