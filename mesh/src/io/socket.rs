//! The mesh's UDP port: several sockets, between which the kernel sorts the datagrams.
//!
//! Data goes to its peer's shard. So handshakes, garbage and the relay can't fill a tunnel's queue.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET, c_int, sock_filter};
use socket2::{Domain, Socket, Type};
use zarpa_kernel::socket::{set, sort_by};

use crate::peer::DATA;

/// Begins each connection id of the relay.
pub(crate) const QUIC_MARK: [u8; 4] = *b"zrpa";
/// A few milliseconds at full speed.
const QUEUE: c_int = 4 << 20;

pub(crate) struct Sockets {
    /// Also gets whatever is neither data nor QUIC.
    pub(crate) handshakes: UdpSocket,
    pub(crate) quic: UdpSocket,
    pub(crate) shards: Vec<UdpSocket>,
    pub(crate) has_gso: bool,
    pub(crate) has_gro: bool,
}

impl Sockets {
    /// `[::]` takes IPv4 too, and only IPv4 on a host without IPv6.
    /// Those that are `inherited` are in the order of [`Sockets::all`].
    pub(crate) fn bind(
        address: SocketAddr,
        shards: usize,
        try_offloads: bool,
        inherited: Vec<UdpSocket>,
    ) -> io::Result<Self> {
        let mut inherited = inherited.into_iter();
        let handshakes = match inherited.next().map_or_else(|| bind(address, false), Ok) {
            Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), false)?
            }
            first => first?,
        };
        let address = handshakes.local_addr()?;
        let mut next = || inherited.next().map_or_else(|| bind(address, true), Ok);
        let quic = next()?;
        let shards = (0..shards).map(|_| next()).collect::<io::Result<Vec<_>>>()?;
        sort_by(&handshakes, &sorting(shards.len() as u32))?;
        // To decide on merging a flow, the kernel asks whichever of them its hash picks.
        let has = |option, value: c_int| {
            try_offloads && shards.iter().chain([&handshakes]).all(|it| set(it, IPPROTO_UDP, option, &value).is_ok())
        };
        Ok(Self { has_gso: has(libc::UDP_SEGMENT, 0), has_gro: has(libc::UDP_GRO, 1), handshakes, quic, shards })
    }

    /// In the order of binding.
    pub(crate) fn all(&self) -> impl Iterator<Item = &UdpSocket> {
        [&self.handshakes, &self.quic].into_iter().chain(&self.shards)
    }
}

fn bind(address: SocketAddr, join: bool) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    // Nothing is fragmented, and no ICMP is believed: probes find what a path carries.
    set(&socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_PROBE)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
        set(&socket, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, &libc::IPV6_PMTUDISC_PROBE)?;
        set(&socket, IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, &1)?;
    } else {
        set(&socket, IPPROTO_IP, libc::IP_PKTINFO, &1)?;
    }
    for (forced, plain) in [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)] {
        set(&socket, SOL_SOCKET, forced, &QUEUE).or_else(|_| set(&socket, SOL_SOCKET, plain, &QUEUE))?;
    }
    // The first opts in to sharing only once it is bound, or it would join another process on the port.
    socket.set_reuse_port(join)?;
    socket.bind(&address.into())?;
    socket.set_reuse_port(true)?;
    Ok(socket.into())
}

/// Classic BPF that returns a socket's place in the order of binding. A load past the end returns 0.
fn sorting(shards: u32) -> [sock_filter; 11] {
    use libc::{BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MOD, BPF_RET, BPF_W};
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let skip_if = |k, jt, jf| sock_filter { jt, jf, ..step(BPF_JMP | BPF_JEQ, k) };
    [
        step(BPF_LD | BPF_B | BPF_ABS, 0),
        skip_if(DATA.into(), 0, 4),
        // The low byte of the peer's index.
        step(BPF_LD | BPF_B | BPF_ABS, 5),
        step(BPF_ALU | BPF_MOD, shards),
        step(BPF_ALU | BPF_ADD, 2),
        step(BPF_RET | BPF_A, 0),
        // The version in QUIC's long header, or the connection id in its short one.
        step(BPF_LD | BPF_W | BPF_ABS, 1),
        skip_if(1, 1, 0),
        skip_if(u32::from_be_bytes(QUIC_MARK), 0, 1),
        step(BPF_RET, 1),
        step(BPF_RET, 0),
    ]
}
