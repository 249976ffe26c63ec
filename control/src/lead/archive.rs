//! Copies audit entries and events to a shelf, as JSON lines, and reads them back.
//!
//! A file is named for the time and the id of its first record, so one that is written again replaces itself.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use prost_reflect::DynamicMessage;
use tokio::time::{Instant, sleep};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Archive, AuditEntry, Change, Event, Outcome};

use super::{Leader, Order};
use crate::api::{DESCRIPTORS, to_json};
use crate::backup::Shelf;
use crate::state::State;

/// A folder, and the message that its files hold.
#[derive(Clone, Copy)]
pub(super) struct Series(&'static str, &'static str);

pub(super) const AUDIT: Series = Series("audit", "zarpa.v1.AuditEntry");
pub(super) const EVENTS: Series = Series("events", "zarpa.v1.Event");
const NAME: &str = "archive";
const DEFAULT_EVERY_MS: u64 = 300_000;
const MAX_IN_FILE: usize = 2000;
/// While the archive can't be written, the state keeps up to this many times its bound.
const OVERDRAFT: u64 = 10;
const LOOK_EVERY: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(10);

impl Series {
    fn checkpoint(self) -> String {
        format!("{NAME} {}", self.0)
    }

    fn folder(self, state: &State) -> String {
        format!("{}/{}", state.cluster().name, self.0)
    }
}

/// Whether a record must stay in the state for the archive's sake.
pub(super) fn awaits(state: &State, series: Series, id: u64, last: u64, bound: u64) -> bool {
    state.archive().is_some() && id > state.checkpoint(&series.checkpoint()) && id + OVERDRAFT * bound > last
}

/// The time and the id of a file's first record.
fn start_of(name: &str) -> Option<(u64, u64)> {
    let (time_ms, id) = name.strip_suffix(".jsonl")?.split_once('-')?;
    time_ms.parse().ok().zip(id.parse().ok())
}

impl Leader {
    pub(crate) async fn set_archive(self: &Arc<Self>, order: &Order, mut archive: Archive) -> Result<Outcome, Status> {
        archive.every_ms = if archive.every_ms == 0 {
            DEFAULT_EVERY_MS
        } else {
            archive.every_ms.min(MAX_DURATION.as_millis() as u64)
        };
        if let Some(destination) = archive.destination.as_ref().filter(|_| !order.options.dry_run) {
            Shelf::make(destination)?.probe().await?;
        }
        self.change(order, |transaction| {
            let place =
                |archive: &Archive| archive.destination.as_ref().map(|it| (it.url.clone(), it.endpoint.clone()));
            if transaction.state.archive().and_then(place) != place(&archive) {
                [AUDIT, EVENTS].into_iter().for_each(|series| transaction.set_checkpoint(&series.checkpoint(), 0));
            }
            match archive.destination {
                Some(_) => transaction.put(Kind::Archive(archive)),
                None => transaction.remove(&Key::ARCHIVE.into()),
            }
            transaction.record("settings.changed", NAME, "");
            Ok(vec![Change::new("update", "setting", NAME)])
        })
        .await
    }

    fn archive_shelf(&self, state: &State) -> Result<Option<Shelf>, Status> {
        let Some(Kind::Archive(archive)) = self.open(state, &Key::ARCHIVE.into())? else { return Ok(None) };
        Ok(archive.destination.map(|it| Shelf::make(&it)).transpose()?)
    }

    pub(super) async fn keep_archive(self: Arc<Self>) {
        let (mut states, mut last, config) =
            (self.core().applied.latest.subscribe(), Instant::now(), &self.control.config);
        loop {
            if states.borrow().archive().is_none() {
                self.readiness.lock().remove(NAME);
            }
            let Ok(state) = states.wait_for(|state| state.archive().is_some()).await.map(|state| state.clone()) else {
                return;
            };
            let waiting = |series: Series, last: u64| last.saturating_sub(state.checkpoint(&series.checkpoint()));
            let is_urgent = waiting(AUDIT, state.last_audit_id()) >= config.max_audit_entries.min(MAX_IN_FILE as u64)
                || waiting(EVENTS, state.last_event_id()) >= config.max_events.min(MAX_IN_FILE as u64);
            if is_urgent || last.elapsed() >= Duration::from_millis(state.archive().map_or(0, |it| it.every_ms)) {
                let copied = self.copy_out(&state).await;
                let readiness = copied
                    .as_ref()
                    .map_or_else(|status| format!("retrying: {}", status.message()), |()| "ready".into());
                self.readiness.lock().insert(NAME.to_owned(), readiness);
                match copied {
                    Ok(()) => last = Instant::now(),
                    Err(_) => sleep(RETRY_AFTER).await,
                }
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn copy_out(&self, state: &State) -> Result<(), Status> {
        let entries = state.audit(state.checkpoint(&AUDIT.checkpoint())).take(MAX_IN_FILE);
        self.write(state, AUDIT, entries.map(|it| (it.time_ms, it.id, it.encode_to_vec())).collect()).await?;
        let events = state.events(state.checkpoint(&EVENTS.checkpoint())).take(MAX_IN_FILE);
        self.write(state, EVENTS, events.map(|it| (it.time_ms, it.id, it.encode_to_vec())).collect()).await
    }

    /// Each record comes after its time and its id.
    async fn write(&self, state: &State, series: Series, records: Vec<(u64, u64, Vec<u8>)>) -> Result<(), Status> {
        let (Some((time_ms, first, _)), Some((_, last, _))) = (records.first(), records.last()) else { return Ok(()) };
        let Some(shelf) = self.archive_shelf(state)? else { return Ok(()) };
        let line = |(.., bytes): &(u64, u64, Vec<u8>)| {
            let message = DynamicMessage::decode(DESCRIPTORS.get_message_by_name(series.1)?, &bytes[..]).ok()?;
            Some(format!("{}\n", to_json(&message).ok()?))
        };
        let lines = crate::blocking(|| records.iter().map(line).collect::<Option<String>>()).await;
        let lines = lines.ok_or_else(|| Status::internal("a record can't be written as JSON"))?;
        shelf.put(&format!("{}/{time_ms:013}-{first:020}.jsonl", series.folder(state)), lines.into()).await?;
        let mut transaction = self.begin(self.own_cause()).await?;
        if transaction.state.archive() == state.archive() {
            transaction.set_checkpoint(&series.checkpoint(), *last);
            transaction.commit().await?;
        }
        Ok(())
    }

    /// Its files, oldest first, each with the time and the id of its first record.
    async fn archived(&self, series: Series) -> Result<Option<(Reader, Vec<(String, (u64, u64))>)>, Status> {
        let state = self.state();
        let Some(shelf) = self.archive_shelf(&state)? else { return Ok(None) };
        let (folder, message) = (series.folder(&state), series.1);
        let files =
            shelf.list(&folder).await?.into_iter().filter_map(|(name, _)| start_of(&name).map(|start| (name, start)));
        Ok(Some((Reader { shelf, folder, message }, files.collect())))
    }

    /// The last file up to `name` that may have entries from those times: its name, its entries from the last, and the name before.
    pub(crate) async fn archived_audit(
        &self,
        name: &str,
        (since_ms, until_ms): (u64, u64),
    ) -> Result<Option<(String, Vec<AuditEntry>, Option<String>)>, Status> {
        let Some((reader, files)) = self.archived(AUDIT).await? else { return Ok(None) };
        let mut files =
            files.into_iter().rev().filter(|(it, (time_ms, _))| it.as_str() <= name && *time_ms <= until_ms);
        let Some((name, (time_ms, _))) = files.next() else { return Ok(None) };
        let mut entries = reader.read::<AuditEntry>(&name).await?;
        entries.reverse();
        Ok(Some((name, entries, files.next().filter(|_| time_ms >= since_ms).map(|(name, _)| name))))
    }

    /// The wanted events between two ids, from the first file that has any; and the oldest id in the archive.
    pub(crate) async fn archived_events(
        &self,
        (after, before): (u64, u64),
        is_wanted: impl Fn(&Event) -> bool,
    ) -> Result<(Vec<Event>, Option<u64>), Status> {
        let Some((reader, files)) = self.archived(EVENTS).await? else { return Ok((Vec::new(), None)) };
        let first = files.iter().rposition(|(_, (_, id))| *id <= after.saturating_add(1)).unwrap_or(0);
        let oldest = files.first().map(|(_, (_, id))| *id);
        for (name, _) in files[first..].iter().filter(|(_, (_, id))| *id < before) {
            let mut events = reader.read::<Event>(name).await?;
            events.retain(|event| event.id > after && event.id < before && is_wanted(event));
            if !events.is_empty() {
                return Ok((events, oldest));
            }
        }
        Ok((Vec::new(), oldest))
    }
}

struct Reader {
    shelf: Shelf,
    folder: String,
    message: &'static str,
}

impl Reader {
    async fn read<T: Message + Default>(&self, name: &str) -> Result<Vec<T>, Status> {
        let bytes = self.shelf.get(&format!("{}/{name}", self.folder)).await?;
        let record = |line: &[u8]| {
            let (descriptor, mut json) =
                (DESCRIPTORS.get_message_by_name(self.message)?, serde_json::Deserializer::from_slice(line));
            let options = prost_reflect::DeserializeOptions::new().deny_unknown_fields(false);
            DynamicMessage::deserialize_with_options(descriptor, &mut json, &options).ok()?.transcode_to().ok()
        };
        let lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let records = crate::blocking(|| lines.map(record).collect::<Option<_>>()).await;
        records.ok_or_else(|| Status::failed_precondition(format!("the archive's file {name} is damaged")))
    }
}
