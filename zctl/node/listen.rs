//! Opens a node's sockets, and says what to do when one can't be opened.

use std::fs::{self, Permissions};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, anyhow};
use tokio::net::{UnixListener, UnixSocket};

use crate::data_dir::DataDir;

/// `copies` sockets on one address, or none where the flag is off.
pub(super) fn tcp(flag: &str, address: Option<SocketAddr>, copies: usize) -> Result<Vec<TcpListener>> {
    let Some(address) = address else { return Ok(Vec::new()) };
    zarpa_edge::bind_shared(address, copies).map_err(|error| {
        let cause = match error.kind() {
            io::ErrorKind::AddrInUse => "the address is already in use; stop what holds it".to_owned(),
            io::ErrorKind::PermissionDenied => "permission denied; run as root or with CAP_NET_BIND_SERVICE".to_owned(),
            io::ErrorKind::AddrNotAvailable => "this machine has no such address; add it".to_owned(),
            _ => format!("{error}; mend that"),
        };
        anyhow!("can't listen on {address}: {cause}, or pass another --{flag}")
    })
}

/// Whoever can connect has full rights, so the mode is set before anyone can.
pub(super) fn socket(directory: &DataDir) -> Result<UnixListener> {
    let open = || {
        let (socket, address) = (UnixSocket::new_stream()?, directory.socket()?);
        socket.bind(&address.path)?;
        fs::set_permissions(&address.path, Permissions::from_mode(0o600))?;
        socket.listen(1024)
    };
    open().with_context(|| format!("can't open the node's socket in {directory}"))
}
