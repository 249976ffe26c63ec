//! A volume's directory while it is being filled. It gets its name only once it is whole, and is otherwise removed.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, syncfs, utimensat};
use rustix::process::geteuid;
use tempfile::TempDir;
use zarpa_kernel::files;
use zarpa_proto::archive;

use crate::stock;

pub(crate) struct Draft {
    root: TempDir,
    name: PathBuf,
    /// They get their attributes last, as those may forbid writing.
    directories: Vec<(PathBuf, Attributes)>,
}

#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub(crate) mode: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// Seconds since 1970, and nanoseconds.
    pub(crate) modified: (i64, i64),
}

impl Attributes {
    /// Only root can give files away.
    fn give(self, path: &Path) -> io::Result<()> {
        if geteuid().is_root() {
            lchown(path, Some(self.uid), Some(self.gid))?;
        }
        if !path.is_symlink() {
            fs::set_permissions(path, Permissions::from_mode(self.mode & 0o7777))?;
        }
        let time = Timespec { tv_sec: self.modified.0, tv_nsec: self.modified.1.max(0) };
        Ok(utimensat(CWD, path, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

impl Draft {
    /// `name` is the path that it is to have.
    pub(crate) fn new(name: PathBuf) -> io::Result<Self> {
        let root = tempfile::Builder::new().prefix(stock::DRAFT).tempdir_in(name.with_file_name(""))?;
        fs::set_permissions(&root, Permissions::from_mode(0o755))?;
        Ok(Self { root, name, directories: Vec::new() })
    }

    /// Makes a directory and those above it. None may be a link.
    fn descend(&self, path: &Path) -> io::Result<PathBuf> {
        let mut whole = self.root.path().to_owned();
        for name in &archive::relative(path)? {
            whole.push(name);
            match whole.symlink_metadata() {
                Ok(about) if about.is_dir() => {}
                Ok(_) => {
                    return Err(io::Error::other(format!("{path:?} is needed as a directory, and is something else")));
                }
                Err(_) => fs::create_dir(&whole)?,
            }
        }
        Ok(whole)
    }

    fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(|| archive::outside(path))?;
        Ok(self.descend(parent)?.join(name))
    }

    /// A later entry of an archive takes the place of an earlier one.
    fn make_room(&self, path: &Path) -> io::Result<PathBuf> {
        self.locate(path).inspect(|whole| drop(fs::remove_file(whole)))
    }

    pub(crate) fn directory(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.directories.push((self.descend(path)?, attributes));
        Ok(())
    }

    pub(crate) fn file(
        &self,
        path: &Path,
        attributes: Attributes,
        size: u64,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        stock::ensure_room(self.root.path(), size)?;
        let whole = self.make_room(path)?;
        fill(&mut File::create_new(&whole)?).and_then(|()| attributes.give(&whole))
    }

    pub(crate) fn link(&self, path: &Path, attributes: Attributes, target: &Path) -> io::Result<()> {
        let whole = self.make_room(path)?;
        symlink(target, &whole).and_then(|()| attributes.give(&whole))
    }

    pub(crate) fn hard_link(&self, path: &Path, original: &Path) -> io::Result<()> {
        fs::hard_link(self.locate(original)?, self.make_room(path)?)
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        let root = File::open(self.root.path())?;
        self.directories.iter().rev().try_for_each(|(path, attributes)| attributes.give(path))?;
        syncfs(root)?;
        fs::rename(self.root.path(), &self.name)?;
        self.root.disable_cleanup(true);
        files::sync_directory_of(&self.name)
    }
}
