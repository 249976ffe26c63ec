//! Where a `[[ports]]` entry listens.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use crate::host;
use crate::key::Key;
use crate::v1::Port;

/// Each is a socket on every node.
const MAX_RANGE: usize = 4096;
const ANY: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listen {
    pub ip: IpAddr,
    pub ports: RangeInclusive<u16>,
}

impl Listen {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (name, ports) = text.rsplit_once(':').unwrap_or(("", text));
        let ip = match name.trim().to_ascii_lowercase().as_str() {
            "" | "*" => Some(ANY),
            "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            name => host::ip_address(name).filter(|ip| ip.is_ipv4() || name.starts_with('[')),
        };
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let number = |text: &str| text.trim().parse().ok().filter(|port| *port > 0);
        let parsed = (|| Some(Self { ip: ip?.to_canonical(), ports: number(first)?..=number(last)? }))();
        match parsed.filter(|it| !it.ports.is_empty()) {
            Some(it) if it.ports.len() > MAX_RANGE => Err(format!("a range has at most {MAX_RANGE} ports")),
            Some(it) => Ok(it),
            None => {
                Err(format!("can't listen on {text:?}: write PORT, FIRST-LAST or IP:PORT, with ports from 1 to 65535"))
            }
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.ports.clone().map(|port| SocketAddr::new(self.ip, port))
    }

    /// Whether what is sent to `ip` arrives here, if this machine has that address.
    pub fn takes(&self, ip: IpAddr) -> bool {
        self.ip == ip || self.ip == ANY || (self.ip.is_unspecified() && ip.is_ipv4())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.ports.start() <= other.ports.end()
            && other.ports.start() <= self.ports.end()
            && (self.takes(other.ip) || other.takes(self.ip))
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = (*self.ports.start(), *self.ports.end());
        if self.ip == ANY { write!(f, "{first}") } else { SocketAddr::new(self.ip, first).fmt(f) }?;
        if first == last { Ok(()) } else { write!(f, "-{last}") }
    }
}

impl Port {
    /// With its app, since one address may lead to one app by TCP and to another by UDP.
    pub fn key(&self) -> Key {
        format!("{}{} {}/{}/{}", Key::PORTS, self.listen, self.project, self.environment, self.app).into()
    }

    pub fn app_key(&self) -> Key {
        Key::app(&self.project, &self.environment, &self.app)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_have_one_stored_form_and_the_ambiguous_are_refused() {
        let stored = |text| Listen::parse(text).map(|it| it.to_string()).ok();
        for (text, plain) in
            [("[::]:53", "53"), (" :7 - 9 ", "7-9"), ("LocalHost:5-5", "127.0.0.1:5"), ("[::1]:1-2", "[::1]:1-2")]
        {
            assert_eq!(stored(text).as_deref(), Some(plain));
        }
        for text in ["", "0", "9-7", "65536", "::1:53", "db:5432", "1-5000", "80:5432", "53/udp"] {
            assert_eq!(stored(text), None, "{text}");
        }
    }
}
