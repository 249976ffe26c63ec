//! A node's data directory: where it is, what is in it, and who may use it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

const FORMAT: u64 = 1;
const SOCKET: &str = "zctl.sock";
const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone)]
pub(crate) struct DataDir(PathBuf);

/// Proof that this process is the directory's one node. It tidies up when dropped.
pub(crate) struct Claim {
    directory: DataDir,
    _lock: File,
}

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

    pub(crate) fn store(&self) -> PathBuf {
        self.0.join("control.redb")
    }

    fn pid_file(&self) -> PathBuf {
        self.0.join("zctl.pid")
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
        write_whole(&self.pid_file(), format!("{}\n", std::process::id()).as_bytes()).map_err(unusable)?;
        // Left by a node that was killed.
        let _ = fs::remove_file(self.0.join(SOCKET));
        Ok(Claim { directory: self.clone(), _lock: lock })
    }
}

impl Claim {
    /// The name that the node was first started under. Only that first start uses `flag`.
    pub(crate) fn node_name(&self, flag: Option<&str>) -> Result<String> {
        let path = self.directory.0.join("node.json");
        let unreadable = || format!("can't read {}", path.display());
        let identity: Value = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).with_context(unreadable)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
                let name =
                    zarpa_proto::name::parse_node(flag.unwrap_or(&host)).context("can't name the node: pass --name")?;
                let identity = json!({ "format": FORMAT, "name": name });
                write_whole(&path, format!("{identity}\n").as_bytes())
                    .with_context(|| format!("can't write {}", path.display()))?;
                identity
            }
            Err(error) => return Err(error).with_context(unreadable),
        };
        if identity["format"].as_u64().with_context(unreadable)? > FORMAT {
            bail!("the data directory {} was written by a newer version: run that one", self.directory);
        }
        let name = identity["name"].as_str().with_context(unreadable)?;
        if let Some(flag) = flag.filter(|flag| *flag != name) {
            bail!(
                "the data directory {} belongs to node {name:?}, not {flag:?}: drop --name, or pass another --data-dir",
                self.directory
            );
        }
        Ok(name.to_owned())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.directory.0.join(SOCKET));
        let _ = fs::remove_file(self.directory.pid_file());
    }
}

impl fmt::Display for DataDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

/// After a crash the file is either as it was or whole.
fn write_whole(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(draft, path)
}
