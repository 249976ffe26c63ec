//! From a directory to a snapshot, and back.
//!
//! The library's own ways are not used for either. Its walk follows paths that an app could swap for links, and
//! passes over a file that it can't read; its restore panics if the connection is lost.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustic_core::jiff::Timestamp;
use rustic_core::repofile::{BlobType, Metadata, Node, NodeType, SnapshotFile};
use rustic_core::{
    BackupOptions, ErrorKind, LsOptions, ReadSource, ReadSourceEntry, ReadSourceOpen, RusticError, RusticResult,
};

use super::{Repository, failed};
use crate::volumes::{Attributes, Content, Draft, Found, Tree};

/// The one directory at the top of a snapshot, which carries the attributes of the root.
const TOP: &str = "data";
/// A file that has changed this lately could change again with no new time.
const UNSETTLED_SECONDS: i64 = 2;

pub(super) struct Pass {
    pub(super) draft: SnapshotFile,
    /// Why it is not whole.
    fault: Option<String>,
}

#[derive(Default)]
struct Tally {
    /// Of all but directories.
    count: u64,
    fault: Option<String>,
}

struct Source {
    tree: Mutex<Option<Tree>>,
    tally: Arc<Mutex<Tally>>,
}

struct Opened(File);

impl ReadSourceOpen for Opened {
    type Reader = File;

    /// Once a mapped page has been written out, the next write to it gives the file a new time.
    fn open(self) -> RusticResult<File> {
        self.0.sync_data().map(|()| self.0).map_err(|error| RusticError::with_source(ErrorKind::InputOutput, "", error))
    }
}

fn entry(Found { path, about, content }: Found) -> io::Result<Option<ReadSourceEntry<Opened>>> {
    let unreadable = |error| io::Error::other(format!("{path:?}: {error}"));
    let (kind, open) = match content {
        Content::Directory => (NodeType::Dir, None),
        Content::File(file) => (NodeType::File, Some(Opened(file.read().map_err(unreadable)?))),
        Content::Link(target) => (NodeType::from_link(&target), None),
        Content::Other => return Ok(None),
    };
    let (now, time) = (Timestamp::now(), |seconds, nanoseconds| Timestamp::new(seconds, nanoseconds as i32).ok());
    let is_settled = about.ctime() + UNSETTLED_SECONDS < now.as_second();
    let meta = Metadata {
        mode: Some(about.mode() & 0o7777),
        mtime: time(about.mtime(), about.mtime_nsec()),
        ctime: if is_settled { time(about.ctime(), about.ctime_nsec()) } else { Some(now) },
        uid: Some(about.uid()),
        gid: Some(about.gid()),
        size: if about.is_file() { about.len() } else { 0 },
        ..Metadata::default()
    };
    let path: PathBuf = Path::new(TOP).join(path).components().collect();
    Ok(Some(ReadSourceEntry { node: Node::new_node(path.file_name().unwrap_or_default(), kind, meta), path, open }))
}

impl ReadSource for Source {
    type Open = Opened;
    type Iter = Box<dyn Iterator<Item = RusticResult<ReadSourceEntry<Opened>>> + Send>;

    fn size(&self) -> RusticResult<Option<u64>> {
        Ok(None)
    }

    fn entries(&self) -> Self::Iter {
        let (all, tally) = (self.tree.lock().take().into_iter().flat_map(Tree::walk), self.tally.clone());
        Box::new(all.filter_map(move |found| {
            let entry =
                found.and_then(entry).inspect_err(|error| tally.lock().fault = Some(error.to_string())).ok()??;
            tally.lock().count += u64::from(!entry.node.is_dir());
            Some(Ok(entry))
        }))
    }
}

/// Of the files that are as `parent` has them, only the attributes are read.
pub(super) fn save(repository: &Repository, tree: Tree, parent: Option<&SnapshotFile>) -> io::Result<Pass> {
    let (source, mut options) = (Source { tree: Some(tree).into(), tally: Arc::default() }, BackupOptions::default());
    options.parent_opts.parents.extend(parent.map(|it| it.id.to_hex().to_string()));
    options.parent_opts.force = parent.is_none();
    let indexed = repository.open()?.to_indexed_ids().map_err(failed)?;
    let draft = indexed.archive(&options, &source, SnapshotFile::default(), &[TOP.into()]).map_err(failed)?;
    let (Tally { count, fault }, saved) =
        (std::mem::take(&mut *source.tally.lock()), draft.summary.as_ref().map_or(0, |it| it.total_files_processed));
    let fault = fault.or_else(|| (saved != count).then(|| format!("only {saved} of its {count} files could be read")));
    Ok(Pass { draft, fault })
}

impl Pass {
    /// With what `first` has uploaded counted in.
    pub(super) fn after(mut self, first: &Self) -> Self {
        if let Some((own, first)) = self.draft.summary.as_mut().zip(first.draft.summary.as_ref()) {
            own.data_added_packed += first.data_added_packed;
        }
        self
    }

    pub(super) fn whole(self) -> io::Result<SnapshotFile> {
        self.fault.map_or(Ok(self.draft), |fault| Err(io::Error::other(fault)))
    }
}

/// Makes `directory`: whole, or not at all.
pub(super) fn load(repository: &Repository, snapshot: &SnapshotFile, directory: PathBuf) -> io::Result<()> {
    let (repository, mut draft) = (repository.open()?.to_indexed().map_err(failed)?, Draft::new(directory)?);
    let top = repository.node_from_snapshot_and_path(snapshot, TOP).map_err(failed)?;
    let below = repository.ls(&top, &LsOptions::default()).map_err(failed)?;
    for entry in [Ok((PathBuf::new(), top.clone()))].into_iter().chain(below) {
        let (path, Node { node_type, meta, content, .. }) = entry.map_err(failed)?;
        let [mode, uid, gid] = [meta.mode, meta.uid, meta.gid].map(Option::unwrap_or_default);
        let modified = meta.mtime.map_or((0, 0), |time| (time.as_second(), time.subsec_nanosecond().into()));
        let attributes = Attributes { mode, uid, gid, modified };
        let fill = |file: &mut File| {
            let blob = |id| repository.get_blob_cached(&id, BlobType::Data).map_err(failed);
            content.into_iter().flatten().try_for_each(|id| file.write_all(&blob(id.into())?))
        };
        match node_type {
            NodeType::Dir => draft.directory(&path, attributes)?,
            NodeType::Symlink { .. } => draft.link(&path, attributes, node_type.to_link())?,
            _ => draft.file(&path, attributes, meta.size, fill)?,
        }
    }
    draft.finish()
}
