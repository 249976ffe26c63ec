//! This machine's IPv4 routes.

use std::io;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use crate::netlink::{self, attribute, message};

const ADD: u16 = 24;
const DELETE: u16 = 25;
/// Marks a fence, and lets any other route to its range go first.
const FENCE_METRIC: u32 = 51_820;

/// Each with its device. Left out are fences, and the very wide ones of a default route or a VPN.
pub fn local() -> Vec<(Ipv4Net, String)> {
    read(false)
}

fn read(fences: bool) -> Vec<(Ipv4Net, String)> {
    let parse = |line: &str| {
        let column = |index| line.split_whitespace().nth(index);
        let address = |index| Some(Ipv4Addr::from(u32::from_str_radix(column(index)?, 16).ok()?.to_ne_bytes()));
        let route = Ipv4Net::with_netmask(address(1)?, address(7)?).ok().filter(|route| route.prefix_len() > 8)?;
        (fences == (column(6)?.parse() == Ok(FENCE_METRIC))).then_some((route, column(0)?.to_owned()))
    };
    std::fs::read_to_string("/proc/net/route").unwrap_or_default().lines().filter_map(parse).collect()
}

pub fn overlap(one: &Ipv4Net, other: &Ipv4Net) -> bool {
    one.contains(other) || other.contains(one)
}

/// Makes `range` unreachable while it has no route of its own, so that nothing for it takes the default route.
/// That outlasts the process. It replaces any earlier fence.
pub fn fence(range: Option<Ipv4Net>) -> io::Result<()> {
    let standing: Vec<_> = read(true).into_iter().map(|(fenced, _)| fenced).collect();
    range.iter().filter(|range| !standing.contains(range)).try_for_each(|new| change(ADD, netlink::CREATE, *new))?;
    standing.iter().filter(|old| Some(**old) != range).try_for_each(|old| change(DELETE, netlink::ACKNOWLEDGED, *old))
}

fn change(kind: u16, flags: u16, range: Ipv4Net) -> io::Result<()> {
    let (ipv4, main_table, is_static, unreachable) = (2, 254, 4, 7);
    let route = vec![ipv4, range.prefix_len(), 0, 0, main_table, is_static, 0, unreachable, 0, 0, 0, 0];
    let body = [route, attribute(1, &range.network().octets()), attribute(6, &FENCE_METRIC.to_ne_bytes())];
    netlink::ask(None, &message(kind, flags, body.concat()), 1).map(drop)
}
