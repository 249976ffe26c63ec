//! The PROXY protocol: a header before all else on a connection, which says whose connection it really is.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};

use ppp::{v1, v2};

use crate::wire::Wire;

/// No header of either version is shorter.
const MIN_LENGTH: usize = 15;
const BINARY_START: usize = 16;
const MAX_TEXT: usize = 107;

/// Of a client's connection.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
}

impl Ends {
    pub(crate) fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        let [source, destination] = [source, destination].map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
        Self { source, destination }
    }

    /// A header has room for one family.
    fn alike(self) -> (SocketAddr, SocketAddr) {
        let is_mixed = self.source.is_ipv4() != self.destination.is_ipv4();
        let widen = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) if is_mixed => (ip.to_ipv6_mapped(), address.port()).into(),
            _ => address,
        };
        (widen(self.source), widen(self.destination))
    }
}

/// Takes the header, and not a byte more. One that names nobody, as a health check's does, leaves the `own` ends.
pub(crate) async fn read(wire: &mut Wire, own: Ends) -> Option<Ends> {
    let header = loop {
        match length(&wire.input)? {
            length if length <= wire.input.len() => break wire.input.split_to(length),
            _ => poll_fn(|cx| wire.poll_fill(cx)).await.ok().filter(|read| *read > 0)?,
        };
    };
    if header.starts_with(v2::PROTOCOL_PREFIX) {
        let header = v2::Header::try_from(&header[..]).ok()?;
        return Some(match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(it)) => Ends::new(
                (it.source_address, it.source_port).into(),
                (it.destination_address, it.destination_port).into(),
            ),
            (v2::Command::Proxy, v2::Addresses::IPv6(it)) => Ends::new(
                (it.source_address, it.source_port).into(),
                (it.destination_address, it.destination_port).into(),
            ),
            _ => own,
        });
    }

    Some(match v1::Header::try_from(&header[..]).ok().filter(|_| header.ends_with(b"\r\n"))?.addresses {
        v1::Addresses::Tcp4(it) => {
            Ends::new((it.source_address, it.source_port).into(), (it.destination_address, it.destination_port).into())
        }
        v1::Addresses::Tcp6(it) => {
            Ends::new((it.source_address, it.source_port).into(), (it.destination_address, it.destination_port).into())
        }
        v1::Addresses::Unknown => own,
    })
}

/// Of the header that `input` begins, or at least more than has come. `None` if it begins none.
fn length(input: &[u8]) -> Option<usize> {
    if input.len() < MIN_LENGTH {
        Some(MIN_LENGTH)
    } else if input.starts_with(v2::PROTOCOL_PREFIX) {
        let rest = input.get(..BINARY_START).and_then(<[u8]>::last_chunk).map_or(0, |it| u16::from_be_bytes(*it));
        Some(BINARY_START + usize::from(rest))
    } else {
        let end = memchr::memchr(b'\n', input).unwrap_or(input.len());
        (input.starts_with(b"PROXY ") && end < MAX_TEXT).then_some(end + 1)
    }
}

/// Empty for version 0. Without `ends`, it says that the connection is the edge's own.
pub(crate) fn header(version: u32, ends: Option<Ends>) -> Vec<u8> {
    match (version, ends.map(Ends::alike)) {
        (0, _) => Vec::new(),
        (1, ends) => ends.map_or(v1::Addresses::Unknown, Into::into).to_string().into_bytes(),
        (_, Some(ends)) => {
            v2::Builder::with_addresses(v2::Version::Two | v2::Command::Proxy, v2::Protocol::Stream, ends)
                .build()
                .unwrap_or_default()
        }
        (_, None) => v2::Builder::new(v2::Version::Two | v2::Command::Local, 0).build().unwrap_or_default(),
    }
}
