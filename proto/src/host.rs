//! Host names in the one spelling that routes, certificates and requests are compared in.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

const MAX_HOST: usize = 253;
const MAX_LABEL: usize = 63;

/// The host of a route: a lower-case ASCII name, an IP address, `*.NAME` or `*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern(String);

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum HostError {
    #[error("the host is empty")]
    Empty,
    #[error("host {0:?} has a port, but a route matches on every port: drop the port")]
    Port(String),
    #[error("host {0:?} has a scheme or a path: give the name alone, and the rest as `tls` and `path`")]
    Url(String),
    #[error("host {0:?} is not a valid wildcard: `*` stands for the whole first label, as in *.example.com")]
    Wildcard(String),
    #[error("{0:?} is not a valid host name")]
    Invalid(String),
    #[error("the host is too long: at most {MAX_HOST} characters, and {MAX_LABEL} between dots")]
    TooLong,
}

impl HostPattern {
    pub fn parse(text: &str) -> Result<Self, HostError> {
        let text = text.trim();
        if text == "*" {
            return Ok(Self(text.to_owned()));
        }
        match text.strip_prefix("*.") {
            Some(parent) if !parent.contains('*') => match parse_exact(parent)? {
                name if ip_address(&name).is_none() => Ok(Self(format!("*.{name}"))),
                _ => Err(HostError::Wildcard(text.to_owned())),
            },
            None if !text.contains('*') => parse_exact(text).map(Self),
            _ => Err(HostError::Wildcard(text.to_owned())),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<HostPattern> for String {
    fn from(host: HostPattern) -> Self {
        host.0
    }
}

/// A name or address as a person types it, with international names turned into punycode.
pub fn parse_exact(text: &str) -> Result<String, HostError> {
    let text = text.trim();
    if text.len() > 4 * MAX_HOST {
        return Err(HostError::TooLong);
    }
    if let Some(ip) = ip_address(text) {
        return Ok(from_ip(ip));
    }
    if text.contains('/') {
        return Err(HostError::Url(text.to_owned()));
    }
    if !split_port(text).1.is_empty() {
        return Err(HostError::Port(text.to_owned()));
    }
    let invalid = || HostError::Invalid(text.to_owned());
    let ascii = idna::domain_to_ascii(text).map_err(|_| invalid())?;
    let name = ascii.strip_suffix('.').unwrap_or(&ascii);
    if name.is_empty() {
        return Err(HostError::Empty);
    }
    if name.len() > MAX_HOST || name.split('.').any(|label| label.len() > MAX_LABEL) {
        return Err(HostError::TooLong);
    }
    // An all-digit last label is a mistyped IPv4 address, never a name.
    let numeric = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|b| b.is_ascii_digit()));
    if numeric || !is_name(name.as_bytes()) {
        return Err(invalid());
    }
    Ok(name.to_owned())
}

/// The host in a request's `Host`, `:authority` or server name; `None` if it is malformed.
pub fn from_authority(authority: &[u8]) -> Option<Cow<'_, str>> {
    let text = str::from_utf8(authority).ok()?;
    let is_port = |port: &str| port.is_empty() || (!port.starts_with('+') && port.parse::<u16>().is_ok());
    if let Some(rest) = text.strip_prefix('[') {
        let (address, after) = rest.split_once(']')?;
        let address: Ipv6Addr = address.parse().ok()?;
        return (after.is_empty() || after.strip_prefix(':').is_some_and(is_port))
            .then(|| from_ip(address.into()).into());
    }
    let (name, port) = match authority.iter().position(|&b| b == b':') {
        Some(colon) => (&text[..colon], &text[colon + 1..]),
        None => (text, ""),
    };
    let name = name.strip_suffix('.').unwrap_or(name);
    if name.len() > MAX_HOST || !is_name(name.as_bytes()) || !is_port(port) {
        return None;
    }
    let shouts = name.bytes().any(|b| b.is_ascii_uppercase());
    Some(if shouts { name.to_ascii_lowercase().into() } else { name.into() })
}

/// The host, and the port with its colon if there is one.
pub fn split_port(authority: &str) -> (&str, &str) {
    let colon = authority.rfind(':').filter(|&colon| authority[colon + 1..].parse::<u16>().is_ok());
    authority.split_at(colon.unwrap_or(authority.len()))
}

/// The domain whose wildcard covers `host`.
pub fn parent(host: &str) -> Option<&str> {
    host.split_once('.').map(|(_, parent)| parent)
}

/// Whether `host`, or a wildcard, is one that no public CA certifies: an address, or a name for private use.
pub fn is_private(host: &str) -> bool {
    ip_address(host).is_some() || matches!(host.rsplit('.').next(), Some("localhost" | "test" | "internal"))
}

/// Whether a CA takes this spelling: hosts may hold more than certificates may.
pub fn is_certifiable(host: &str) -> bool {
    is_private(host)
        || !host.split('.').any(|label| label.contains('_') || label.starts_with('-') || label.ends_with('-'))
}

/// The wildcard that covers `host`.
pub fn wildcard_over(host: &str) -> Option<String> {
    parent(host).filter(|_| !host.starts_with('*')).map(|parent| format!("*.{parent}"))
}

/// An address as a host: IPv6 in brackets.
pub fn from_ip(ip: IpAddr) -> String {
    match ip.to_canonical() {
        IpAddr::V4(ip) => ip.to_string(),
        IpAddr::V6(ip) => format!("[{ip}]"),
    }
}

/// The address that `host` spells, with or without brackets.
pub fn ip_address(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host).parse().ok()
}

fn is_name(name: &[u8]) -> bool {
    let mut previous = b'.';
    for &byte in name {
        let fits = byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_') || (byte == b'.' && previous != b'.');
        if !fits {
            return false;
        }
        previous = byte;
    }
    previous != b'.'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_and_a_request_reach_the_same_spelling() {
        for (route, request) in [
            (" Shop.Example.COM. ", "SHOP.example.com.:443"),
            ("MÜNCHEN.example", "xn--mnchen-3ya.example"),
            ("0:0::1", "[::0001]:8080"),
            ("127.0.0.1", "127.0.0.1:"),
            ("my_app.test", "my_app.test"),
        ] {
            let route = HostPattern::parse(route).unwrap().to_string();
            assert_eq!(from_authority(request.as_bytes()).as_deref(), Some(route.as_str()));
        }
    }

    #[test]
    fn malformed_authorities_have_no_host() {
        for bad in ["", ".", "a..b", ".a", "a b", "a/b", "u@a", "a:x", "a:+1", "a:99999", "[::1", "[::1]x", "*", "é"] {
            assert_eq!(from_authority(bad.as_bytes()), None, "{bad:?}");
        }
    }

    #[test]
    fn a_wrong_route_host_names_its_cause() {
        let error = |text| HostPattern::parse(text).unwrap_err();
        assert!(matches!(error("a.test:80"), HostError::Port(_)));
        assert!(matches!(error("https://a.test"), HostError::Url(_)));
        assert!(matches!(error("a*.test"), HostError::Wildcard(_)));
        assert!(matches!(error("*.*.test"), HostError::Wildcard(_)));
        assert!(matches!(error("10.0.0.256"), HostError::Invalid(_)));
        assert!(matches!(error("a b.test"), HostError::Invalid(_)));
        assert_eq!(error(&"a".repeat(64)), HostError::TooLong);
    }
}
