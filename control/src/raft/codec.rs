//! Between openraft's types and our protobuf messages, so that no library's layout is stored or sent.

use std::collections::BTreeSet;

use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, StoredMembershipOf, VoteOf};
use openraft::{EmptyNode, EntryPayload};
use zarpa_proto::v1::log_entry::Payload;
use zarpa_proto::v1::{Applied, Ballot, LogEntry, LogPosition, Membership, Voters};

use super::{Encoded, Types};

pub(super) type LogId = LogIdOf<Types>;
pub(super) type Vote = VoteOf<Types>;
pub(super) type Entry = EntryOf<Types>;

pub(super) fn position(id: LogId) -> LogPosition {
    LogPosition { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub(super) fn log_id(position: LogPosition) -> LogId {
    LogId::new(LeaderId { term: position.term, node_id: position.leader }, position.index)
}

pub(super) fn ballot(vote: Vote) -> Ballot {
    Ballot { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
}

pub(super) fn vote(ballot: Option<Ballot>) -> Vote {
    let Ballot { term, leader, committed } = ballot.unwrap_or_default();
    Vote { leader_id: LeaderId { term, node_id: leader }, committed }
}

pub(super) fn stored_membership(membership: &openraft::Membership<u64, EmptyNode>) -> Membership {
    Membership {
        configs: membership
            .get_joint_config()
            .iter()
            .map(|ids| Voters { ids: ids.iter().copied().collect() })
            .collect(),
        nodes: membership.nodes().map(|(id, _)| *id).collect(),
    }
}

fn membership(stored: &Membership) -> openraft::Membership<u64, EmptyNode> {
    let configs = stored.configs.iter().map(|voters| voters.ids.iter().copied().collect::<BTreeSet<_>>());
    openraft::Membership::new_with_defaults(configs.collect(), stored.nodes.iter().copied())
}

pub(super) fn last_membership(applied: &Applied) -> StoredMembershipOf<Types> {
    let known = applied.membership.as_ref().map(membership).unwrap_or_default();
    StoredMembershipOf::<Types>::new(applied.membership_position.map(log_id), known)
}

pub(super) fn stored_entry(entry: &Entry) -> LogEntry {
    let payload = match &entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(command) => Some(Payload::Command(command.0.to_vec())),
        EntryPayload::Membership(membership) => Some(Payload::Membership(stored_membership(membership))),
    };
    LogEntry { position: Some(position(entry.log_id)), payload }
}

pub(super) fn entry(stored: LogEntry) -> Entry {
    let payload = match stored.payload {
        None => EntryPayload::Blank,
        Some(Payload::Command(bytes)) => EntryPayload::Normal(Encoded(bytes.into())),
        Some(Payload::Membership(stored)) => EntryPayload::Membership(membership(&stored)),
    };
    Entry { log_id: log_id(stored.position.unwrap_or_default()), payload }
}
