//! The audit log. What is done is recorded in the same commit; what is turned down, a moment later.

use std::collections::HashMap;

use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{AuditEntry, Change};
use zarpa_proto::words::first_few;

use super::transaction::{MAX_PRUNED, Transaction};
use super::{Cause, Leader, archive, levels};
use crate::now_ms;

const MAX_TEXT: usize = 1000;
const CHANGES_NAMED: usize = 10;
/// So that nobody can push the rest out of the log by being turned down.
const MAX_A_MINUTE: usize = 60;

/// Entries that wait for a commit.
#[derive(Default)]
pub(super) struct Unrecorded {
    entries: Vec<AuditEntry>,
    /// How many each actor has had in this minute.
    counts: (u64, HashMap<String, usize>),
}

impl Unrecorded {
    pub(super) fn take(&mut self) -> Vec<AuditEntry> {
        std::mem::take(&mut self.entries)
    }
}

/// Such as `add route a.test/, remove app web and 3 more`.
pub(super) fn summary(changes: &[Change]) -> String {
    first_few(changes, changes.len(), CHANGES_NAMED)
}

fn entry(cause: &Cause, action: &str, object: &str, (outcome, reason): (&str, &str)) -> AuditEntry {
    let cut = |text: &str| text[..text.floor_char_boundary(MAX_TEXT)].to_owned();
    AuditEntry {
        id: 0,
        time_ms: now_ms(),
        actor: cause.actor.clone(),
        action: action.to_owned(),
        project: cause.place.project.clone(),
        environment: cause.place.environment.clone(),
        object: cut(object),
        outcome: outcome.to_owned(),
        reason: cut(reason),
        correlation_id: cause.correlation.clone(),
    }
}

impl Transaction<'_> {
    pub(super) fn audit(&mut self, action: &str, object: &str) {
        self.entries.push(entry(&self.cause, action, object, ("done", "")));
    }

    /// Numbers the new entries, and drops the oldest past the bound.
    pub(super) fn settle_audit(&mut self) {
        let (state, bound) = (self.state.clone(), self.leader.control.config.max_audit_entries);
        let mut last = state.last_audit_id();
        if self.entries.is_empty()
            || levels::behind(&state, Kind::AuditEntry(AuditEntry::default()).level(), false).is_some()
        {
            return;
        }
        for entry in std::mem::take(&mut self.entries) {
            last += 1;
            self.put(Kind::AuditEntry(AuditEntry { id: last, ..entry }));
        }
        let is_due = |id: u64| id + bound <= last && !archive::awaits(&state, archive::AUDIT, id, last, bound);
        for old in state.audit(0).take_while(|entry| is_due(entry.id)).take(MAX_PRUNED) {
            self.remove(&Key::numbered(Key::AUDIT, old.id));
        }
    }
}

impl Leader {
    /// For a deed that changes nothing, and may begin only once it is on record.
    pub(crate) async fn audit(&self, cause: Cause, action: &str, object: &str) -> Result<(), Status> {
        let mut transaction = self.begin(cause).await?;
        transaction.audit(action, object);
        // A full disk is a reason to look inside.
        transaction.is_urgent = true;
        transaction.commit().await.map(drop)
    }

    /// `outcome` is a word and its reason.
    pub(crate) fn audit_later(&self, cause: &Cause, action: &str, object: &str, outcome: (&str, &str)) {
        let (entry, mut unrecorded) = (entry(cause, action, object, outcome), self.unrecorded.lock());
        let minute = entry.time_ms / 60_000;
        if unrecorded.counts.0 != minute {
            unrecorded.counts = (minute, HashMap::new());
        }
        let count = unrecorded.counts.1.entry(entry.actor.clone()).or_default();
        *count += 1;
        if *count <= MAX_A_MINUTE {
            unrecorded.entries.push(entry);
            self.noted.notify_one();
        }
    }
}
