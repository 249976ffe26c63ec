//! IPv4 packets on their way between the device and the tunnels: their fields, and their checksums.
//!
//! `split` and `merge` work in place. The helpers of tun-rs copy each packet, sum it again on arrival,
//! and can't cut to a size other than the kernel's.

mod merge;
mod split;

use std::net::Ipv4Addr;

pub(crate) use self::merge::Frames;
pub(crate) use self::split::split;

pub(crate) const IP_HEADER: usize = 20;
pub(crate) const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
/// Both headers with all their options.
const MAX_HEADERS: usize = 120;

const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const CWR: u8 = 0x80;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;

/// The `virtio_net_hdr` before each packet of a device with offloads.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offload {
    /// Where the sum starts and how far behind that it belongs, if it has yet to be made.
    checksum: Option<(u16, u16)>,
    /// The payload of each segment; zero for a packet that is one.
    segment: u16,
}

impl Offload {
    pub(crate) const SIZE: usize = 10;

    pub(crate) fn parse(bytes: &[u8; Self::SIZE]) -> Self {
        let field = |at: usize| u16::from_ne_bytes([bytes[at], bytes[at + 1]]);
        Self {
            checksum: (bytes[0] & 1 != 0).then(|| (field(6), field(8))),
            segment: if bytes[1] == 0 { 0 } else { field(4) },
        }
    }

    /// For TCP segments that have been merged.
    fn write_merged(bytes: &mut [u8], headers: usize, segment: usize) {
        bytes[..2].fill(1);
        for (field, value) in bytes[2..Self::SIZE].chunks_mut(2).zip([headers, segment, IP_HEADER, 16]) {
            field.copy_from_slice(&(value as u16).to_ne_bytes());
        }
    }
}

/// Its source and its destination, if it is IPv4.
pub(crate) fn addresses(packet: &[u8]) -> Option<(Ipv4Addr, Ipv4Addr)> {
    let header = packet.first_chunk::<IP_HEADER>().filter(|header| header[0] >> 4 == 4)?;
    Some((Ipv4Addr::from(get32(header, 12)), Ipv4Addr::from(get32(header, 16))))
}

fn is_fragment(packet: &[u8]) -> bool {
    get16(packet, 6) & (MORE_FRAGMENTS | FRAGMENT_OFFSET) != 0
}

fn get16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

fn get32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn put16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The sum of RFC 1071, unfolded and in this machine's byte order.
fn sum(bytes: &[u8]) -> u64 {
    // In halves of whole lanes, which the compiler turns into vector instructions that need no shuffling.
    let ((blocks, rest), mut lanes) = (bytes.as_chunks::<64>(), [0; 8]);
    let halves = |word: &[u8; 8]| (u64::from_ne_bytes(*word) & u64::from(u32::MAX)) + (u64::from_ne_bytes(*word) >> 32);
    for block in blocks {
        lanes.iter_mut().zip(block.as_chunks().0).for_each(|(lane, word)| *lane += halves(word));
    }
    let ((words, rest), mut last) = (rest.as_chunks(), [0; 8]);
    last.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
    lanes.into_iter().chain(words.iter().chain([&last]).map(halves)).sum()
}

fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

fn pseudo_header(packet: &[u8], ip_header: usize) -> u64 {
    let [high, low] = ((packet.len() - ip_header) as u16).to_be_bytes();
    sum(&packet[12..20]) + sum(&[0, packet[9], high, low])
}

/// Puts the checksum of `bytes` at `at`, where the sum of any pseudo header stands.
pub(crate) fn finish_checksum(bytes: &mut [u8], at: usize) {
    // To UDP, zero would mean that there is none.
    let checksum = Some(!fold(sum(bytes))).filter(|checksum| *checksum != 0).unwrap_or(0xffff);
    bytes[at..at + 2].copy_from_slice(&checksum.to_ne_bytes());
}

/// Sets the length and the checksum in the IP header.
pub(crate) fn finish_header(packet: &mut [u8], ip_header: usize) {
    put16(packet, 2, packet.len() as u16);
    put16(packet, 10, 0);
    let checksum = !fold(sum(&packet[..ip_header]));
    packet[10..12].copy_from_slice(&checksum.to_ne_bytes());
}

#[cfg(test)]
mod tests;
