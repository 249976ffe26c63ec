//! The addresses that only an admin of the cluster may point things at.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use crate::v1::Fence;

/// The ranges that belong to the cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grounds {
    pub mesh: Option<Ipv4Net>,
    pub containers: Option<Ipv4Net>,
}

/// An address or a range.
pub fn parse_range(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| "write an address, or a range such as 10.0.0.0/8")
}

/// Whether it can't be reached from the internet, so that only whoever runs it can have a claim to it.
pub fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => ip.is_private() || matches!(ip.octets(), [100, 64..128, ..]),
        IpAddr::V6(ip) => ip.is_unique_local(),
    }
}

impl Fence {
    /// `is_taken` says whether the address is another project's.
    pub fn admit(&self, ip: IpAddr, grounds: Grounds, is_taken: impl FnOnce() -> bool) -> Result<(), String> {
        /// Where AWS serves an instance's credentials over IPv6.
        const METADATA: [u16; 2] = [0xfd00, 0x0ec2];
        let ip = ip.to_canonical();
        if self.allowed.iter().filter_map(|range| parse_range(range).ok()).any(|range| range.contains(&ip)) {
            return Ok(());
        }
        let is_in = |range: Option<Ipv4Net>| range.is_some_and(|range| IpNet::from(range).contains(&ip));
        let what = match ip {
            _ if ip.is_loopback() || ip.is_unspecified() => "a loopback address",
            IpAddr::V4(ip) if ip.octets()[0] == 0 => "a loopback address",
            IpAddr::V4(ip) if ip.is_link_local() || ip.is_broadcast() || ip.is_multicast() => "a link-local address",
            IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast() || ip.segments()[..2] == METADATA => {
                "a link-local address"
            }
            _ if is_in(grounds.mesh) => "on the mesh",
            _ if is_in(grounds.containers) => "the address of a container",
            _ if is_private(ip) && is_taken() => "another project's address",
            _ => return Ok(()),
        };
        Err(format!("{ip} is {what}, which takes an admin of the cluster, or a range from `zctl projects allow`"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_gets_past_the_fence_but_an_allowed_range_does() {
        let grounds = Grounds { mesh: "10.207.0.0/16".parse().ok(), containers: "10.208.0.0/13".parse().ok() };
        let fence = Fence { allowed: vec!["127.9.0.0/16".into()] };
        let admits = |ip: &str, is_taken| fence.admit(ip.parse().unwrap(), grounds, || is_taken).is_ok();
        for ip in "127.0.0.1 ::1 ::ffff:127.0.0.1 0.0.0.0 :: 169.254.0.9 fe80::1 10.207.0.2 10.209.1.1".split(' ') {
            assert!(!admits(ip, false), "{ip}");
        }
        assert!(admits("127.9.1.1", true) && admits("10.1.1.1", false) && admits("192.0.2.1", true));
        assert!(!admits("10.1.1.1", true));
    }
}
