//! `serve --file`: applies a manifest at start, and again whenever it or a certificate that it names
//! has changed and settled.
//!
//! The file is polled, which works however it is replaced: written in place, renamed over, or
//! behind a swapped link. Half of a manifest can be valid, so it must also be closed by its writer.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use zarpa_control::Control;
use zarpa_proto::manifest::{Limits, Loaded, Scope, Source};
use zarpa_proto::v1::{ApplyRequest, Verdict};

use crate::client::{self, Client, Destination};
use crate::data_dir::DataDir;
use crate::output::count;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const SETTLED_AFTER: Duration = Duration::from_millis(400);
/// Some changes are never followed by a close, so the wait for one ends.
const WRITER_PATIENCE: Duration = Duration::from_secs(60);
/// The cause of a refusal may lie outside the file: a missing key, or a host that another owner has.
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub(crate) struct WatchedFile {
    pub(crate) path: PathBuf,
    pub(crate) scope: Scope,
    pub(crate) limits: Limits,
    pub(crate) prune: bool,
}

/// Differs whenever a file's content may.
type Stamp = Option<(u64, u64, i64, i64)>;

/// The manifest and the certificates that it names, each as it was when last looked at.
type Stamps = BTreeMap<PathBuf, Stamp>;

fn stamp(path: &Path) -> Stamp {
    std::fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

impl WatchedFile {
    /// A wrong file stops the start only if the node has nothing else to serve. A successor is the node already, so it
    /// does not wait for a leader here, and takes the file as changed.
    pub(super) async fn follow(self, control: Arc<Control>, directory: DataDir, is_successor: bool) -> Result<()> {
        let mut client = Client::new(Destination::Socket(directory));
        let mut writers = Writers::new();
        writers.is_open(&self.path);
        let (mut seen, mut refusal) =
            (Stamps::from([(self.path.clone(), stamp(&self.path).filter(|_| !is_successor))]), None);
        if !is_successor {
            match self.apply(&control, &mut client, &mut seen, true).await {
                Err(error) if !control.has_routes() => return Err(error),
                applied => self.report(applied, &mut refusal),
            }
        }
        // On a thread of its own, since reading a large manifest takes a while.
        let runtime = tokio::runtime::Handle::current();
        let watch = move || runtime.block_on(self.watch(&control, client, writers, seen, refusal));
        std::thread::Builder::new().name("watch".to_owned()).spawn(watch)?;
        Ok(())
    }

    async fn watch(
        &self,
        control: &Control,
        mut client: Client,
        mut writers: Writers,
        mut seen: Stamps,
        mut refusal: Option<String>,
    ) {
        let (mut since, mut changed) = (Instant::now(), false);
        while !control.is_closing() {
            std::thread::sleep(LOOK_EVERY);
            let (stamps, is_open) =
                (seen.keys().map(|path| (path.clone(), stamp(path))).collect::<Stamps>(), writers.is_open(&self.path));
            if stamps != seen {
                (seen, since, changed) = (stamps, Instant::now(), true);
                continue;
            }
            let wait = match (changed, &refusal) {
                _ if is_open => WRITER_PATIENCE,
                (true, _) => SETTLED_AFTER,
                (false, Some(_)) => RETRY_AFTER,
                (false, None) => continue,
            };
            if since.elapsed() >= wait {
                writers.open = false;
                self.report(self.apply(control, &mut client, &mut seen, false).await, &mut refusal);
                (since, changed) = (Instant::now(), false);
            }
        }
    }

    async fn apply(&self, control: &Control, client: &mut Client, seen: &mut Stamps, starting: bool) -> Result<()> {
        let before = stamp(&self.path);
        let source = Source::read(&self.path, self.limits)?;
        if stamp(&self.path) != before && !starting {
            return Ok(());
        }
        let Loaded { manifest, places, files, .. } = source.load(&self.scope)?;
        seen.retain(|path, _| *path == self.path || files.contains(path));
        for path in files {
            seen.entry(path).or_insert_with_key(|path| stamp(path));
        }
        if manifest.apps.is_empty() && manifest.routes.is_empty() && manifest.ports.is_empty() && control.has_routes() {
            bail!("{} declares nothing: to remove everything, use `zctl apply --prune`", self.path.display());
        }
        let outcome = client
            .apply(ApplyRequest {
                manifest: Some(manifest),
                options: Some(client::once()),
                prune: self.prune,
                ..ApplyRequest::default()
            })
            .await?;
        if outcome.verdict() != Verdict::Valid {
            bail!(source.explain(&places, &outcome.problems));
        }
        let changes = count(outcome.changes.len(), "change");
        tracing::info!("applied {}: {changes}, revision {}", self.path.display(), outcome.revision);
        Ok(())
    }

    /// Says each refusal once.
    fn report(&self, applied: Result<()>, last: &mut Option<String>) {
        let refusal = applied.err().map(|error| format!("{error:#}"));
        if let Some(refusal) = refusal.as_ref().filter(|&refusal| Some(refusal) != last.as_ref()) {
            refusal.lines().for_each(|line| tracing::error!("{line}"));
            tracing::warn!("{} was not applied, and the old routes keep serving", self.path.display());
        }
        *last = refusal;
    }
}

/// Knows whether a process has written to the file and not yet closed it, where inotify works.
struct Writers {
    events: Option<OwnedFd>,
    name: OsString,
    open: bool,
}

impl Writers {
    fn new() -> Self {
        Self {
            events: inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok(),
            name: OsString::new(),
            open: false,
        }
    }

    fn is_open(&mut self, path: &Path) -> bool {
        let Some(events) = &self.events else { return false };
        if let Ok(real) = path.canonicalize()
            && let (Some(directory), Some(name)) = (real.parent(), real.file_name())
        {
            let kinds = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_TO | WatchFlags::DELETE;
            let _ = inotify::add_watch(events, directory, kinds);
            name.clone_into(&mut self.name);
        }
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        while let Ok(event) = reader.next() {
            if event.file_name().is_some_and(|name| name.to_bytes() == self.name.as_bytes()) {
                self.open = event.events().contains(ReadFlags::MODIFY);
            }
        }
        self.open
    }
}
