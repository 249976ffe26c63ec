//! How one node takes a data directory for itself, and knows that it can read it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use zarpa_kernel::files::write_whole;

use super::{DataDir, SOCKET};

const FORMAT: u64 = 1;
const FORMAT_FILE: &str = "format";

/// Proof that this process is the directory's one node. It tidies up when dropped.
pub(crate) struct Claim {
    directory: DataDir,
    pub(crate) lock: File,
    /// Not while it is shared with the process before this one, nor once it has passed to the next.
    pub(crate) is_owner: bool,
}

impl DataDir {
    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// A node that has failed to start may have left its lock.
    pub(crate) fn is_empty(&self) -> bool {
        fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .all(|entry| ["lock", "lost+found"].map(Some).contains(&entry.file_name().to_str()))
    }

    fn pid_file(&self) -> PathBuf {
        self.0.join("zctl.pid")
    }

    /// Creates the directory if it is missing.
    pub(crate) fn claim(&self) -> Result<Claim> {
        let unusable = |error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                anyhow::anyhow!(
                    "permission denied for the data directory {self}: run as its owner, or pass another --data-dir"
                )
            }
            _ => anyhow::Error::new(error).context(format!("can't use {self} as the data directory")),
        };
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(unusable)?;
        let lock = File::options().create(true).append(true).open(self.0.join("lock")).map_err(unusable)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(unusable(error)),
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(self.pid_file()).unwrap_or_default();
                bail!(
                    "the data directory {self} is in use by process {}: stop that node, or pass another --data-dir",
                    pid.trim()
                );
            }
        }
        // Left by a node that was killed.
        let _ = fs::remove_file(self.0.join(SOCKET));
        let mut claim = self.share(lock);
        claim.own();
        Ok(claim)
    }

    /// With the `lock` of the process that has it now.
    pub(crate) fn share(&self, lock: File) -> Claim {
        Claim { directory: self.clone(), lock, is_owner: false }
    }

    /// Refuses a directory that a newer version has written.
    pub(crate) fn check_format(&self) -> Result<()> {
        let directory = self;
        match fs::read_to_string(directory.0.join(FORMAT_FILE)) {
            Ok(format) if format.trim().parse::<u64>().is_ok_and(|format| format <= FORMAT) => Ok(()),
            Ok(_) => {
                bail!("the data directory {directory} is in a newer format than this version reads: run a newer zctl")
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error).with_context(|| format!("can't read the format of {directory}")),
        }
    }
}

impl Claim {
    pub(crate) fn own(&mut self) {
        self.is_owner = true;
        // A full disk must not keep a node from serving what it has.
        let (file, draft) = (self.directory.pid_file(), self.directory.pid_file().with_added_extension("new"));
        let _ = fs::write(&draft, format!("{}\n", std::process::id())).and_then(|()| fs::rename(draft, file));
    }

    pub(crate) fn mark_format(&self) -> Result<()> {
        let path = self.directory.0.join(FORMAT_FILE);
        if !path.exists() {
            write_whole(&path, format!("{FORMAT}\n").as_bytes())
                .with_context(|| format!("can't write {}", path.display()))?;
        }
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.is_owner {
            let _ = fs::remove_file(self.directory.0.join(SOCKET));
            let _ = fs::remove_file(self.directory.pid_file());
        }
    }
}
