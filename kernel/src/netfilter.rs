//! Tables of nftables rules, written over netlink. The crates for this need the `nft` program or a C library.
//!
//! A table belongs to the socket that made it. So it goes with the last process that has that, however it ends, and
//! a firewall's `flush ruleset` leaves it alone. That takes Linux 5.12. The numbers are those of `nf_tables.h`.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;

use ipnet::Ipv4Net;
use rustix::net::netlink::NETFILTER;

use crate::netlink::{self, attribute, message};

const NFTABLES: u16 = 10;
const IPV4: u8 = 2;
const CHAIN: &str = "zarpa";
const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;

/// One chain of IPv4 rules, for as long as this lives.
pub struct Table(pub OwnedFd);

#[derive(Clone, Copy)]
pub enum Hook {
    /// Packets that pass through this machine.
    Forward,
    /// The first packet of each flow that arrives, before Docker's rules see it.
    Redirect,
}

#[derive(Clone, Copy)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

/// A rule is a list of these. It ends at the first that does not match.
#[derive(Clone, Copy)]
pub enum Step {
    From(Ipv4Net),
    To(Ipv4Net),
    LeavesBy(u32),
    Is(Protocol),
    ToPort(u16),
    /// A TCP segment that opens no connection.
    IsNoSyn,
    Accept,
    Drop,
    RedirectTo(SocketAddrV4),
}

impl Table {
    pub fn new(name: &str, hook: Hook, rules: &[&[Step]]) -> io::Result<Self> {
        let (kind, number, priority) = match hook {
            Hook::Forward => ("filter", 2, 0_i32),
            Hook::Redirect => ("nat", 0, -101),
        };
        let hook = nested(4, [word(1, number), word(2, priority.cast_unsigned())]);
        let mut changes = vec![
            change(0, [text(1, name), word(2, 2)]),
            change(3, [text(1, name), text(3, CHAIN), hook, text(7, kind)]),
        ];
        for rule in rules {
            let expressions = nested(4, rule.iter().flat_map(|step| step.expressions()));
            changes.push(change(6, [text(1, name), text(2, CHAIN), expressions]));
        }
        let bracket = |kind| message(kind, 1, [[0, 0], NFTABLES.to_be_bytes()].concat());

        let batch = [bracket(16), changes.concat(), bracket(17)].concat();
        netlink::ask(Some(NETFILTER), &batch, changes.len()).map(Self)
    }
}

impl Step {
    fn expressions(self) -> Vec<Vec<u8>> {
        let meta = |key| expression("meta", [word(1, 1), word(2, key)]);
        let load =
            |base, offset, length| expression("payload", [word(1, 1), word(2, base), word(3, offset), word(4, length)]);
        let mask = |mask: &[u8]| {
            let length = word(3, mask.len() as u32);
            expression("bitwise", [word(1, 1), word(2, 1), length, value(4, mask), value(5, &[0; 4][..mask.len()])])
        };
        let compare = |how, with: &[u8]| expression("cmp", [word(1, 1), word(2, how), value(3, with)]);
        let within = |offset, range: Ipv4Net| {
            vec![load(1, offset, 4), mask(&range.netmask().octets()), compare(EQUAL, &range.network().octets())]
        };
        let set = |register, to| expression("immediate", [word(1, register), to]);
        let verdict = |code| vec![set(0, nested(2, [nested(2, [word(1, code)])]))];
        match self {
            Self::From(range) => within(12, range),
            Self::To(range) => within(16, range),
            Self::LeavesBy(device) => vec![meta(5), compare(EQUAL, &device.to_ne_bytes())],
            Self::Is(protocol) => vec![meta(16), compare(EQUAL, &[protocol as u8])],
            Self::ToPort(port) => vec![load(2, 2, 2), compare(EQUAL, &port.to_be_bytes())],
            Self::IsNoSyn => vec![load(2, 13, 1), mask(&[0x12]), compare(UNEQUAL, &[0x02])],
            Self::Accept => verdict(1),
            Self::Drop => verdict(0),
            Self::RedirectTo(address) => vec![
                set(1, value(2, &address.ip().octets())),
                set(2, value(2, &address.port().to_be_bytes())),
                expression("nat", [word(1, 1), word(2, IPV4.into()), word(3, 1), word(5, 2)]),
            ],
        }
    }
}

fn change(kind: u16, attributes: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    let body = [IPV4, 0, 0, 0].into_iter().chain(attributes.into_iter().flatten());
    message(NFTABLES << 8 | kind, netlink::CREATE, body.collect())
}

fn nested(kind: u16, parts: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    attribute(kind | 1 << 15, &parts.into_iter().flatten().collect::<Vec<_>>())
}

fn word(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, format!("{text}\0").as_bytes())
}

fn value(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, [attribute(1, bytes)])
}

fn expression(name: &str, attributes: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    nested(1, [text(1, name), nested(2, attributes)])
}
