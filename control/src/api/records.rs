//! Listings of events and of the audit log: from the state, and what is older from the archive.

use std::time::Duration;

use tonic::Status;
use zarpa_proto::v1::{AuditEntry, Event, ListAuditReply, ListAuditRequest, ListEventsReply, ListEventsRequest};

use super::call::{Call, page, passes};
use crate::Control;
use crate::raft::NO_QUORUM;

const MAX_WAIT: Duration = Duration::from_secs(30);
/// It sorts after the name of every file in the archive.
const NEWEST_FILE: &str = "z";

pub(super) async fn events(control: &Control, call: Call<ListEventsRequest>) -> Result<ListEventsReply, Status> {
    let Call { rights, message: request, .. } = call;
    let mut states = control.core.as_ref().ok_or_else(|| Status::unavailable(NO_QUORUM))?.applied.latest.subscribe();
    let (after, wait) = (request.after_id.unwrap_or(0), Duration::from_millis(request.wait_ms).min(MAX_WAIT));
    let _ = tokio::time::timeout(wait, states.wait_for(|state| state.last_event_id() > after)).await;
    let (state, revision) = (states.borrow().clone(), request.after_revision.filter(|_| request.after_id.is_none()));
    let is_wanted =
        |event: &Event| Some(event.revision) > revision && rights.reaches(&event.project, &event.environment);
    let oldest = state.events(0).next().filter(|oldest| match (request.after_id, revision) {
        (Some(id), _) => oldest.id - 1 > id,
        (None, revision) => oldest.id > 1 && revision.is_some_and(|revision| oldest.revision > revision),
    });
    let mut pruned = oldest.is_some();
    if let (Some(oldest), Ok(leader)) = (oldest, control.leading()) {
        let (archived, first) = leader.archived_events((after, oldest.id), is_wanted).await?;
        let (events, _) = page(archived.into_iter(), request.page_size);
        pruned = first.is_none_or(|first| first - 1 > after);
        if let Some(last_id) = events.last().map(|event| event.id) {
            return Ok(ListEventsReply { events, last_id, pruned });
        }
    }
    let (events, more) = page(state.events(after).filter(|event| is_wanted(event)).cloned(), request.page_size);
    let last_id = events.last().filter(|_| more).map_or(state.last_event_id().max(after), |event| event.id);
    Ok(ListEventsReply { events, last_id, pruned })
}

/// A page's token is the id that it comes before, and in the archive also the name of a file.
pub(super) async fn audit(control: &Control, call: Call<ListAuditRequest>) -> Result<ListAuditReply, Status> {
    let (Call { rights, message: asked, .. }, state) = (call, control.whole_state()?);
    let (search, until_ms) = (asked.search.to_lowercase(), if asked.until_ms == 0 { u64::MAX } else { asked.until_ms });
    let is_wanted = |it: &AuditEntry| {
        let texts = [&it.actor, &it.action, &it.object, &it.outcome, &it.reason, &it.correlation_id];
        rights.reaches(&it.project, &it.environment)
            && passes(&asked.project, &it.project)
            && passes(&asked.environment, &it.environment)
            && (passes(&asked.actor, &it.actor)
                || it.actor.split_once(':').is_some_and(|(_, name)| passes(&asked.actor, name)))
            && (asked.since_ms..=until_ms).contains(&it.time_ms)
            && texts.iter().any(|text| text.to_lowercase().contains(&search))
    };
    let (before, file) = asked.page_token.split_once(' ').unwrap_or((&asked.page_token, ""));
    let (before, leader) = (before.parse().unwrap_or(u64::MAX), control.leading().ok());
    let (file, (entries, more), next_file) = if file.is_empty() {
        let found =
            crate::blocking(|| page(state.audit_before(before).filter(|it| is_wanted(it)).cloned(), asked.page_size))
                .await;
        (String::new(), found, state.archive().and(leader).map(|_| NEWEST_FILE.to_owned()))
    } else {
        let archived = control.leading()?.archived_audit(file, (asked.since_ms, until_ms)).await?;
        let (file, entries, next_file) = archived.unwrap_or_default();
        // After a restore, the archive has other entries under the same ids.
        let is_kept = |it: &AuditEntry| state.audit(it.id.saturating_sub(1)).next() == Some(it);
        (
            file,
            page(entries.into_iter().filter(|it| it.id < before && !is_kept(it) && is_wanted(it)), asked.page_size),
            next_file,
        )
    };
    let next_page_token = match entries.last().filter(|_| more) {
        Some(last) => format!("{} {file}", last.id),
        None => next_file.map(|file| format!("{} {file}", u64::MAX)).unwrap_or_default(),
    };
    Ok(ListAuditReply { entries, next_page_token })
}
