//! A probe on the wire: an ICMP echo inside the tunnel, sent by one route and answered by the same.
//!
//! So it is as authentic as any packet, and the kernel of a stock WireGuard peer answers it too. It
//! carries all that its sender wants to know again, and our own answer adds where it came from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::packet::{self, ICMP, IP_HEADER};
use crate::path::MTU;

const REQUEST: u8 = 8;
const REPLY: u8 = 0;
const MARK: &[u8; 8] = b"zarpa\0p1";
const MARK_AT: usize = IP_HEADER + 8;
const SIZE: usize = MARK_AT + MARK.len() + 32;

#[derive(Clone, Copy)]
pub(crate) struct Echo {
    pub(crate) is_answer: bool,
    pub(crate) path: u32,
    pub(crate) size: u16,
    /// On its sender's clock.
    pub(crate) sent_us: u64,
    pub(crate) seen_from: Option<SocketAddr>,
}

impl Echo {
    pub(crate) fn parse(packet: &[u8]) -> Option<Self> {
        let packet = packet.first_chunk::<SIZE>().filter(|it| (it[0], it[9]) == (0x45, ICMP))?;
        let (path, rest) = packet[MARK_AT..].strip_prefix(MARK)?.split_first_chunk()?;
        let (size, rest) = rest.split_first_chunk()?;
        let (sent_us, rest) = rest.split_first_chunk()?;
        let (ip, port) = rest.split_first_chunk::<16>()?;
        let seen_from = SocketAddr::new(IpAddr::from(*ip).to_canonical(), u16::from_be_bytes(*port.first_chunk()?));
        [REQUEST, REPLY].contains(&packet[IP_HEADER]).then(|| Self {
            is_answer: packet[IP_HEADER] == REPLY,
            path: u32::from_be_bytes(*path),
            size: u16::from_be_bytes(*size),
            sent_us: u64::from_be_bytes(*sent_us),
            seen_from: Some(seen_from).filter(|address| address.port() > 0),
        })
    }

    /// Only a request is padded to its size, as each direction is measured by itself.
    pub(crate) fn write(self, from: Ipv4Addr, to: Ipv4Addr, room: &mut [u8; MTU as usize]) -> &[u8] {
        let seen_from = self.seen_from.unwrap_or((Ipv6Addr::UNSPECIFIED, 0).into());
        let ip = match seen_from.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let fields: [&[u8]; _] = [
            &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, ICMP, 0, 0],
            &from.octets(),
            &to.octets(),
            &[if self.is_answer { REPLY } else { REQUEST }, 0, 0, 0, 0, 0, 0, 0],
            MARK,
            &self.path.to_be_bytes(),
            &self.size.to_be_bytes(),
            &self.sent_us.to_be_bytes(),
            &ip.octets(),
            &seen_from.port().to_be_bytes(),
        ];
        let packet = &mut room[..if self.is_answer { SIZE } else { SIZE.max(self.size.into()) }];
        let bytes = fields.into_iter().flatten().chain(std::iter::repeat(&0));
        packet.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        packet::finish_header(packet, IP_HEADER);
        packet::finish_checksum(&mut packet[IP_HEADER..], 2);
        packet
    }
}
