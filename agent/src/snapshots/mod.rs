//! Snapshots of volumes and of built images, by rustic: deduplicated, compressed and encrypted here, and stored through the leader.
//!
//! A snapshot is a draft, with no label, until it is known to be whole. Drafts are never listed or loaded.

mod files;
mod shelf;

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;

use bytesize::ByteSize;
use parking_lot::Mutex;
use rustic_core::jiff::Zoned;
use rustic_core::repofile::{MasterKey, SnapshotFile};
use rustic_core::{
    ConfigOptions, Credentials, KeyOptions, OpenStatus, PruneOptions, RepositoryBackends, RepositoryOptions,
    RusticError,
};
use tokio::sync::{mpsc, oneshot};
use tokio_util::io::{ReaderStream, StreamReader};
use zarpa_proto::v1::shelving::{Kind, Load, Save, Tidy};
use zarpa_proto::v1::{Done, Shelving, Snapshot, Sort};
use zarpa_proto::visit::End;

use self::shelf::Shelf;
use crate::assignments::Assignments;
use crate::chores::blocking;
use crate::docker::built;
use crate::keeper::Plea;
use crate::volumes::{self, Tree};
use crate::{Shared, stock};

const IMAGE_FILE: &str = "image.tar";

/// The library uses up what it has opened to read an index, so this opens it for each step.
#[derive(Clone)]
struct Repository {
    backends: RepositoryBackends,
    credentials: Credentials,
}

#[allow(clippy::boxed_local, clippy::needless_pass_by_value, reason = "it is the library's error")]
fn failed(error: Box<RusticError>) -> io::Error {
    io::Error::other(error.display_log().replace('\n', " "))
}

pub(crate) async fn run(
    shared: Arc<Shared>,
    assignments: Arc<Mutex<Assignments>>,
    order: Shelving,
    end: End,
) -> io::Result<Done> {
    let (repository, config) = (blocking(move || Repository::new(&order.key, end)).await?, &shared.config);
    // An image passes through a file, as the library reads and writes no streams.
    let scratch = || tempfile::Builder::new().prefix(stock::DRAFT).tempdir_in(stock::sources(config)?);
    let own = repository.clone();
    match order.kind {
        Some(Kind::Save(Save { item: Some(item), .. })) if item.sort() == Sort::Image => {
            let (scratch, archive) = (scratch()?, built::save(&shared, stock::check_id(&item.id)?).await?);
            let mut file = tokio::fs::File::create(scratch.path().join(IMAGE_FILE)).await?;
            tokio::io::copy(&mut StreamReader::new(pin!(archive)), &mut file).await?;
            file.into_std().await.flush()?;
            blocking(move || {
                publish(&own, files::save(&own, Tree::open(scratch.path())?, None)?.whole()?, item.id, "")
            })
            .await?;
        }
        Some(Kind::Save(order)) => {
            let data = order.item.clone().unwrap_or_default().id;
            let directory = volumes::open(config, &data).and_then(|_| volumes::directory(config, &data))?;
            blocking(move || save_volume(&own, &directory, &order, || assignments.lock().writers(&data))).await?;
        }
        Some(Kind::Load(Load { item: Some(item), label })) if item.sort() == Sort::Image => {
            let scratch = scratch()?;
            let directory = scratch.path().join("loaded");
            let file = directory.join(IMAGE_FILE);
            blocking(move || load(&own, &label, directory)).await?;
            built::load(&shared, ReaderStream::new(tokio::fs::File::open(file).await?)).await?;
        }
        Some(Kind::Load(Load { item, label })) => {
            let directory = volumes::directory(config, &item.unwrap_or_default().id)?;
            blocking(move || load(&own, &label, directory)).await?;
        }
        Some(Kind::Tidy(order)) => blocking(move || tidy(&own, &order)).await?,
        None => {}
    }
    let snapshots = blocking(move || published(&repository)).await?.iter().map(describe).collect();
    Ok(Done { snapshots, ..Done::default() })
}

impl Repository {
    /// It is made if there is none.
    fn new(secret: &[u8], end: End) -> io::Result<Self> {
        let (secret, mut key) = (<[u8; 64]>::try_from(secret).map_err(io::Error::other)?, MasterKey::new());
        (key.encrypt, key.mac.k, key.mac.r) = (secret[..32].into(), secret[32..48].into(), secret[48..].into());
        let own = Self {
            backends: RepositoryBackends::new(Arc::new(Shelf::new(end)), None),
            credentials: Credentials::Masterkey(key),
        };
        // A quarter of the usual, since a database changes a page here and a page there.
        let chunks = ConfigOptions::default()
            .set_chunk_min_size(ByteSize::kib(128))
            .set_chunk_size(ByteSize::kib(256))
            .set_chunk_max_size(ByteSize::mib(2));
        if own.closed()?.config_id().map_err(failed)?.is_none() {
            own.closed()?.init(&own.credentials, &KeyOptions::default(), &chunks).map_err(failed)?;
        }
        Ok(own)
    }

    fn closed(&self) -> io::Result<rustic_core::Repository<()>> {
        rustic_core::Repository::new(&RepositoryOptions::default().no_cache(true), &self.backends).map_err(failed)
    }

    fn open(&self) -> io::Result<rustic_core::Repository<OpenStatus>> {
        self.closed()?.open(&self.credentials).map_err(failed)
    }
}

/// Oldest first, drafts included.
fn all(repository: &Repository) -> io::Result<Vec<SnapshotFile>> {
    let mut all = repository.open()?.get_all_snapshots().map_err(failed)?;
    all.sort_by_cached_key(|it| (it.label.parse::<u64>().ok(), it.time.timestamp()));
    Ok(all)
}

fn published(repository: &Repository) -> io::Result<Vec<SnapshotFile>> {
    Ok(all(repository)?.into_iter().filter(|it| !it.label.is_empty()).collect())
}

fn describe(snapshot: &SnapshotFile) -> Snapshot {
    let summary = snapshot.summary.clone().unwrap_or_default();
    Snapshot {
        label: snapshot.label.clone(),
        time_ms: snapshot.time.timestamp().as_millisecond().cast_unsigned(),
        cause: snapshot.description.clone().unwrap_or_default(),
        files: summary.total_files_processed,
        size: summary.total_bytes_processed,
        uploaded: summary.data_added_packed,
    }
}

fn publish(repository: &Repository, draft: SnapshotFile, label: String, cause: &str) -> io::Result<()> {
    repository
        .open()?
        .save_snapshots(vec![SnapshotFile { label, description: Some(cause.to_owned()), ..draft }])
        .map_err(failed)
}

/// A first pass takes the bulk while the app runs. The app then holds still for a second, which reads only what has
/// changed since. So the snapshot is of one instant, as after a power cut.
fn save_volume(
    repository: &Repository,
    directory: &Path,
    order: &Save,
    writers: impl Fn() -> HashMap<u64, mpsc::Sender<Plea>>,
) -> io::Result<()> {
    let earlier = published(repository)?;
    let mut pass = files::save(repository, Tree::open(directory)?, earlier.last())?;
    if let Some(paused) = Some(writers()).filter(|all| !order.live && !all.is_empty()) {
        let holds = paused.values().filter_map(pause).collect::<io::Result<Vec<_>>>()?;
        pass = files::save(repository, Tree::open(directory)?, Some(&pass.draft))?.after(&pass);
        if holds.iter().any(oneshot::Sender::is_closed) {
            let why = "the app had to go on after 2 minutes, before its latest changes were saved";
            return Err(io::Error::other(format!("{why}: consider a dump by `before`, with `pause = false`")));
        } else if writers().keys().any(|id| !paused.contains_key(id)) {
            return Err(io::Error::other("an instance or a job has mounted it meanwhile: try again"));
        }
    }
    let number = earlier.last().and_then(|it| it.label.parse::<u64>().ok()).unwrap_or(0) + 1;
    publish(repository, pass.whole()?, number.to_string(), &order.cause)?;
    let alike = earlier.iter().rev().filter(|it| order.keep > 0 && it.description.as_ref() == Some(&order.cause));
    forget(repository, &alike.skip((order.keep as usize).saturating_sub(1)).collect::<Vec<_>>())
}

/// It holds still until the result is dropped. `None` if it has ended.
fn pause(writer: &mpsc::Sender<Plea>) -> Option<io::Result<oneshot::Sender<()>>> {
    let (answer, answered) = oneshot::channel();
    let _ = writer.blocking_send(Plea::Freeze(answer));
    Some(answered.blocking_recv().ok()?.map_err(|why| io::Error::other(format!("the app can't be paused: {why}"))))
}

/// Drafts go too. What only `snapshots` have needed is deleted at once: the leader lets one node at a repository.
fn forget(repository: &Repository, snapshots: &[&SnapshotFile]) -> io::Result<()> {
    let drafts = all(repository)?.into_iter().filter(|it| it.label.is_empty()).map(|it| it.id);
    repository
        .open()?
        .delete_snapshots(&drafts.chain(snapshots.iter().map(|it| it.id)).collect::<Vec<_>>())
        .map_err(failed)?;
    if snapshots.is_empty() {
        return Ok(());
    }
    let (repository, options) = (repository.open()?, PruneOptions::default().instant_delete(true));
    repository.prune(&options, repository.prune_plan(&options).map_err(failed)?).map_err(failed)
}

fn tidy(repository: &Repository, Tidy { wanted, before_ms }: &Tidy) -> io::Result<()> {
    let (kept, mut others): (Vec<_>, Vec<_>) =
        published(repository)?.into_iter().partition(|it| wanted.contains(&it.label));
    let replaced: Vec<_> = kept.iter().map(|it| it.id).collect();
    repository
        .open()?
        .save_snapshots(kept.into_iter().map(|it| SnapshotFile { time: Zoned::now(), ..it }).collect())
        .map_err(failed)?;
    repository.open()?.delete_snapshots(&replaced).map_err(failed)?;
    others.retain(|it| describe(it).time_ms < *before_ms);
    forget(repository, &others.iter().collect::<Vec<_>>())
}

fn load(repository: &Repository, label: &str, directory: PathBuf) -> io::Result<()> {
    let found = published(repository)?.into_iter().rfind(|it| label.is_empty() || it.label == label);
    let missing = || io::Error::other(format!("there is no {}", format!("snapshot {label}").trim_end()));
    files::load(repository, &found.ok_or_else(missing)?, directory)
}
