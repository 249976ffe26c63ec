//! Opens a node's sockets, and says what to do when one can't be opened.

use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result, anyhow};
use socket2::{Domain, SockAddr, Socket, Type};

use zarpa_kernel::estate::Estate;
use zarpa_proto::host;

use crate::data_dir::DataDir;

/// A node's listeners: it takes those that it has inherited, and keeps copies for its own successor.
#[derive(Default)]
pub(super) struct Sockets {
    pub(super) inherited: Estate,
    pub(super) copies: Estate,
}

impl Sockets {
    pub(super) fn get<T: From<OwnedFd> + AsFd>(
        &self,
        name: &str,
        open: impl FnOnce() -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let inherited = self.inherited.take(name);
        let sockets = if inherited.is_empty() { open()? } else { inherited };
        self.copies.put_copies(name, &sockets)?;
        Ok(sockets)
    }
}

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

/// A node does without HTTP/3 if it must.
pub(super) fn quic(address: SocketAddr, copies: usize) -> Vec<UdpSocket> {
    let warn = |error: &io::Error| {
        tracing::warn!(
            "there is no HTTP/3, since UDP can't be had on {address} ({error}): free it, or pass --http3 off"
        );
    };
    zarpa_edge::bind_quic(address, copies).inspect_err(warn).unwrap_or_default()
}

/// Where other nodes are to reach the API port; empty if it is off.
pub(super) fn advertised(api: Option<SocketAddr>, flag: Option<&str>) -> Result<String> {
    let Some(api) = api else { return Ok(String::new()) };
    let (name, port) = match flag.map(str::trim) {
        Some(flag) if host::ip_address(flag).is_some() => (host::parse_exact(flag)?, ""),
        Some(flag) => {
            let (name, port) = host::split_port(flag);
            (host::parse_exact(name).context("--advertise is not valid")?, port)
        }
        None if !api.ip().is_unspecified() => (host::from_ip(api.ip()), ""),
        // Connecting a UDP socket sends nothing: it only asks the kernel for the route.
        None => {
            let source = |(any, far)| {
                UdpSocket::bind(any).and_then(|socket| socket.connect(far).and_then(|()| socket.local_addr())).ok()
            };
            let routed = [("0.0.0.0:0", "198.51.100.1:9"), ("[::]:0", "[2001:db8::1]:9")].into_iter().find_map(source);
            (host::from_ip(routed.map_or(Ipv4Addr::LOCALHOST.into(), |source| source.ip())), "")
        }
    };
    Ok(if port.is_empty() { format!("{name}:{}", api.port()) } else { format!("{name}{port}") })
}

/// Whoever can connect has full rights, so the mode is set before anyone can.
pub(super) fn socket(directory: &DataDir) -> Result<UnixListener> {
    let open = || {
        let (socket, address) = (Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?, directory.socket()?);
        socket.bind(&SockAddr::unix(&address.path)?)?;
        fs::set_permissions(&address.path, Permissions::from_mode(0o600))?;
        socket.listen(1024).map(|()| OwnedFd::from(socket).into())
    };
    open().with_context(|| format!("can't open the node's socket in {directory}"))
}
