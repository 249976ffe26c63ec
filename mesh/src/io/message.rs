//! The `msghdr` of a UDP send or receive, with its address and its control messages.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, c_int};

use crate::path::Endpoints;

/// These two fit the address and the control messages of either family.
pub(super) const NAME: usize = 32;
pub(super) const CONTROL: usize = 96;
const WORD: usize = size_of::<usize>();
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();

/// It points into itself once it is filled, and must not move until the kernel is done with it.
#[repr(C)]
pub(super) struct Message {
    header: libc::msghdr,
    payload: libc::iovec,
    name: [u8; NAME],
    control: [u8; CONTROL],
}

impl Message {
    pub(super) fn new() -> Self {
        // SAFETY: it holds only numbers and raw pointers, for which zero is valid.
        unsafe { std::mem::zeroed() }
    }

    pub(super) fn for_receiving(&mut self, buffer: &mut [u8]) -> &mut libc::msghdr {
        self.point_at(buffer.as_mut_ptr(), buffer.len(), NAME, CONTROL)
    }

    pub(super) fn received(&self) -> Option<(Endpoints, Option<usize>)> {
        origin(&self.name, self.control.get(..self.header.msg_controllen as _)?)
    }

    /// A socket of IPv6 takes IPv4 addresses in their mapped form.
    pub(super) fn for_sending(&mut self, is_v6: bool, to: Endpoints, bytes: &[u8], stride: usize) -> &mut libc::msghdr {
        let mapped = |ip| match ip {
            IpAddr::V4(ip) if is_v6 => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        let (port, scope) =
            (to.remote.port().to_be_bytes(), if let SocketAddr::V6(it) = to.remote { it.scope_id() } else { 0 });
        let family = |family: c_int| (family as u16).to_ne_bytes();
        let name = match mapped(to.remote.ip()) {
            IpAddr::V4(ip) => join(&mut self.name, &[&family(libc::AF_INET), &port, &ip.octets(), &[0; 8]]),
            IpAddr::V6(ip) => {
                join(&mut self.name, &[&family(libc::AF_INET6), &port, &[0; 4], &ip.octets(), &scope.to_ne_bytes()])
            }
        };
        let mut control = 0;
        let mut add = |level: c_int, kind: c_int, parts: &[&[u8]]| {
            let length = CONTROL_HEADER + join(&mut self.control[control + CONTROL_HEADER..], parts);
            join(&mut self.control[control..], &[&length.to_ne_bytes(), &level.to_ne_bytes(), &kind.to_ne_bytes()]);
            control += length.next_multiple_of(WORD);
        };
        match to.local.map(mapped) {
            Some(IpAddr::V4(ip)) => add(IPPROTO_IP, libc::IP_PKTINFO, &[&[0; 4], &ip.octets(), &[0; 4]]),
            Some(IpAddr::V6(ip)) => add(IPPROTO_IPV6, libc::IPV6_PKTINFO, &[&ip.octets(), &[0; 4]]),
            None => {}
        }
        if bytes.len() > stride {
            add(IPPROTO_UDP, libc::UDP_SEGMENT, &[&(stride as u16).to_ne_bytes()]);
        }
        self.point_at(bytes.as_ptr().cast_mut(), bytes.len(), name, control)
    }

    fn point_at(&mut self, bytes: *mut u8, length: usize, name: usize, control: usize) -> &mut libc::msghdr {
        self.payload = libc::iovec { iov_base: bytes.cast(), iov_len: length };
        (self.header.msg_iov, self.header.msg_iovlen) = (&raw mut self.payload, 1);
        (self.header.msg_name, self.header.msg_namelen) = (self.name.as_mut_ptr().cast(), name as _);
        (self.header.msg_control, self.header.msg_controllen) = (self.control.as_mut_ptr().cast(), control as _);
        &mut self.header
    }
}

/// Returns how many bytes that made.
fn join(into: &mut [u8], parts: &[&[u8]]) -> usize {
    parts.iter().fold(0, |at, part| {
        into[at..at + part.len()].copy_from_slice(part);
        at + part.len()
    })
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

/// Where a receive came from and went to, and the size of its datagrams if it holds several.
pub(super) fn origin(name: &[u8], mut control: &[u8]) -> Option<(Endpoints, Option<usize>)> {
    let port = u16::from_be_bytes(field(name, 2)?);
    let remote = if c_int::from(u16::from_ne_bytes(field(name, 0)?)) == libc::AF_INET {
        (field::<4>(name, 4)?, port).into()
    } else {
        let (ip, scope) = (Ipv6Addr::from(field::<16>(name, 8)?), u32::from_ne_bytes(field(name, 24)?));
        ip.to_ipv4_mapped().map_or(SocketAddrV6::new(ip, port, 0, scope).into(), |ip| SocketAddr::from((ip, port)))
    };
    let (mut local, mut stride) = (None, None);
    while let Some(length) = field(control, 0).map(usize::from_ne_bytes) {
        let (number, data) = (|at| field(control, at).map(c_int::from_ne_bytes), control.get(CONTROL_HEADER..length)?);
        match (number(WORD)?, number(WORD + 4)?) {
            (IPPROTO_IP, libc::IP_PKTINFO) => local = Some(Ipv4Addr::from(field::<4>(data, 8)?).into()),
            (IPPROTO_IPV6, libc::IPV6_PKTINFO) => local = Some(Ipv6Addr::from(field::<16>(data, 0)?).to_canonical()),
            (IPPROTO_UDP, libc::UDP_GRO) => stride = usize::try_from(number(CONTROL_HEADER)?).ok(),
            _ => {}
        }
        control = control.get(length.next_multiple_of(WORD)..).unwrap_or_default();
    }
    Some((Endpoints { remote, local }, stride))
}
