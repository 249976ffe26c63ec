//! A node's data directory: where it is, and the socket in it.

#[cfg(feature = "node")]
mod claim;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::{env, fmt, io};

use anyhow::{Context, Result};

#[cfg(feature = "node")]
pub(crate) use self::claim::Claim;

const SOCKET: &str = "zctl.sock";
const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone)]
pub(crate) struct DataDir(PathBuf);

/// A path that the socket can be reached by for as long as this lives.
pub(crate) struct SocketPath {
    pub(crate) path: PathBuf,
    _directory: Option<File>,
}

impl DataDir {
    pub(crate) fn new(flag: Option<PathBuf>) -> Result<Self> {
        let set = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let path = match flag {
            Some(path) => path,
            None if rustix::process::geteuid().is_root() => "/var/lib/zarpa".into(),
            None => set("XDG_STATE_HOME")
                .or_else(|| Some(set("HOME")?.join(".local/state")))
                .context("there is no default data directory without HOME: pass --data-dir")?
                .join("zarpa"),
        };
        Ok(Self(path))
    }

    pub(crate) fn has_socket(&self) -> bool {
        self.0.join(SOCKET).exists()
    }

    /// A socket's address is short, so a deep directory is named through a descriptor.
    pub(crate) fn socket(&self) -> io::Result<SocketPath> {
        let path = self.0.join(SOCKET);
        if path.as_os_str().len() <= MAX_SOCKET_PATH {
            return Ok(SocketPath { path, _directory: None });
        }
        let directory = File::open(&self.0)?;
        Ok(SocketPath {
            path: format!("/proc/self/fd/{}/{SOCKET}", directory.as_raw_fd()).into(),
            _directory: Some(directory),
        })
    }
}

impl fmt::Display for DataDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
