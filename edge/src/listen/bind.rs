//! Binds the sockets that threads share an address by.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, Socket, TcpKeepalive, Type};

/// The kernel lowers these to `net.core.somaxconn`, and to `rmem_max` and `wmem_max`.
const BACKLOG: i32 = 65_535;
const QUEUE: usize = 4 << 20;

/// Finds peers that vanished from an open stream, and keeps NAT mappings alive.
pub(crate) const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15)).with_retries(4);

/// Binds `copies` sockets to one address, over which the kernel spreads new connections.
pub fn bind_shared(address: SocketAddr, copies: usize) -> io::Result<Vec<TcpListener>> {
    Ok(bind(address, Type::STREAM, copies, false)?.into_iter().map(Into::into).collect())
}

/// `[::]` takes IPv4 too, and only IPv4 on a host without IPv6. An address that `may_be_absent` is bound all the same.
pub(crate) fn bind(address: SocketAddr, kind: Type, copies: usize, may_be_absent: bool) -> io::Result<Vec<Socket>> {
    let open = |address: SocketAddr, joins: bool| {
        let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_freebind_v4(may_be_absent)?;
        socket.set_reuse_address(kind == Type::STREAM)?;
        // The first socket opts in to sharing only once it is bound. Otherwise it would quietly join
        // another process on the same port, and take a share of its traffic.
        socket.set_reuse_port(joins)?;
        socket.bind(&address.into())?;
        socket.set_reuse_port(true)?;
        if kind == Type::STREAM {
            // Accepted sockets inherit these.
            socket.set_tcp_nodelay(true).and(socket.set_tcp_keepalive(&KEEPALIVE))?;
            socket.listen(BACKLOG)?;
        } else {
            socket.set_recv_buffer_size(QUEUE).and(socket.set_send_buffer_size(QUEUE))?;
        }
        Ok::<_, io::Error>(socket)
    };
    let first = match open(address, false) {
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
        {
            open((Ipv4Addr::UNSPECIFIED, address.port()).into(), false)?
        }
        first => first?,
    };
    let address = first.local_addr()?.as_socket().unwrap_or(address);
    [Ok(first)].into_iter().chain((1..copies).map(|_| open(address, true))).collect()
}
