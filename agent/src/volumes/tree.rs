//! Reads a directory that somebody else writes to. The kernel keeps every path beneath it, whatever is renamed or linked meanwhile.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2, readlinkat};
use rustix::io::Errno;
use zarpa_proto::archive;

pub(crate) struct Tree(Handle);

/// Stands for a file that has not been opened: it might be a device, or a pipe that blocks.
pub(crate) struct Handle(File);

pub(crate) struct Found {
    /// Empty for the root.
    pub(crate) path: PathBuf,
    pub(crate) about: Metadata,
    pub(crate) content: Content,
}

pub(crate) enum Content {
    Directory,
    File(Handle),
    Link(PathBuf),
    Other,
}

impl Handle {
    fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub(crate) fn read(&self) -> io::Result<File> {
        File::open(self.path())
    }

    fn names(&self) -> io::Result<Vec<OsString>> {
        let mut names =
            fs::read_dir(self.path())?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    fn below(&self, path: &Path, flags: OFlags, rules: ResolveFlags) -> Result<Self, Errno> {
        let (flags, rules) = (OFlags::PATH | OFlags::CLOEXEC | flags, ResolveFlags::BENEATH | rules);
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        openat2(&self.0, path, flags, Mode::empty(), rules).map(|it| Self(it.into()))
    }

    /// `None` if it has gone. For a directory, its handle comes along.
    fn find(&self, path: PathBuf) -> io::Result<Option<(Found, Option<Self>)>> {
        let handle = match self.below(&path, OFlags::NOFOLLOW, ResolveFlags::NO_SYMLINKS) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            handle => handle.map_err(|error| at(&path, error))?,
        };
        let about = handle.0.metadata()?;
        let (content, directory) = match about.file_type() {
            kind if kind.is_dir() => (Content::Directory, Some(handle)),
            kind if kind.is_file() => (Content::File(handle), None),
            kind if kind.is_symlink() => {
                (Content::Link(OsString::from_vec(readlinkat(&handle.0, "", Vec::new())?.into_bytes()).into()), None)
            }
            _ => (Content::Other, None),
        };
        Ok(Some((Found { path, about, content }, directory)))
    }
}

fn at(path: &Path, error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{path:?}: {error}"))
}

impl Tree {
    pub(crate) fn open(root: &Path) -> io::Result<Self> {
        File::open(root).map(Handle).map(Self)
    }

    /// A path that a user has given, with or without a slash in front. Links are followed while they stay inside.
    fn reach(&self, path: &Path) -> io::Result<Handle> {
        let inner = archive::relative(path.strip_prefix("/").unwrap_or(path))?;
        let reached = self.0.below(&inner, OFlags::empty(), ResolveFlags::NO_MAGICLINKS);
        reached.map_err(|error| if error == Errno::XDEV { archive::outside(path) } else { at(path, error) })
    }

    pub(crate) fn file(&self, path: &Path) -> io::Result<File> {
        let handle = self.reach(path)?;
        if handle.0.metadata()?.is_file() {
            handle.read()
        } else {
            Err(io::Error::other(format!("{path:?} is not a file")))
        }
    }

    /// What a directory has after the name `after`, or else the one thing that `path` is.
    pub(crate) fn list(&self, path: &Path, after: &OsStr) -> io::Result<Box<dyn Iterator<Item = io::Result<Found>>>> {
        let handle = self.reach(path)?;
        let about = handle.0.metadata()?;
        if !about.is_dir() {
            let content = if about.is_file() { Content::File(handle) } else { Content::Other };
            return Ok(Box::new([Ok(Found { path: path.into(), about, content })].into_iter()));
        }
        let mut names = handle.names()?;
        names.retain(|name| name.to_string_lossy() > after.to_string_lossy());
        Ok(Box::new(
            names.into_iter().filter_map(move |name| Some(handle.find(name.into()).transpose()?.map(|it| it.0))),
        ))
    }

    /// All of it by name, with each directory just before what is in it. No link is followed.
    pub(crate) fn walk(self) -> impl Iterator<Item = io::Result<Found>> + Send {
        let mut ahead = vec![PathBuf::new()];
        let mut step = move || {
            while let Some(path) = ahead.pop() {
                let Some((found, directory)) = self.0.find(path)? else { continue };
                let names = match directory.map(|it| it.names()).transpose() {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    names => names.map_err(|error| at(&found.path, error))?,
                };
                ahead.extend(names.into_iter().flatten().rev().map(|name| found.path.join(name)));
                return Ok(Some(found));
            }
            Ok(None)
        };
        std::iter::from_fn(move || step().transpose())
    }
}
