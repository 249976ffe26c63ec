//! The address of an upstream, in any of the ways that people write one.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use crate::host;
use crate::v1::Protocol;

/// The room in `sockaddr_un`, less the closing NUL.
const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Upstream {
    Ip(SocketAddr),
    Name(String, u16),
    Unix(PathBuf),
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("upstream {text:?} {fault}")]
pub struct UpstreamError {
    text: String,
    fault: Fault,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
enum Fault {
    #[error("has no port: write HOST:PORT, as in 127.0.0.1:3000")]
    NoPort,
    #[error("has an invalid port: use 1 to 65535")]
    Port,
    #[error("has an invalid host: write a name, an IPv4 address, or an IPv6 address in brackets")]
    Host,
    #[error("has an unknown scheme: use http, https, h2c, tcp, udp or unix")]
    Scheme,
    #[error("has a path or a query, but requests keep their own: give the address alone")]
    Path,
    #[error("needs an absolute socket path of at most {MAX_SOCKET_PATH} bytes")]
    SocketPath,
}

impl Upstream {
    /// Whether it means something else on each machine.
    pub fn is_local(&self) -> bool {
        match self {
            Self::Ip(address) => address.ip().to_canonical().is_loopback() || address.ip().is_unspecified(),
            Self::Name(name, _) => name == "localhost" || name.ends_with(".localhost"),
            Self::Unix(_) => true,
        }
    }

    /// Also returns the protocol, where `text` is a URL that names one.
    pub fn parse(text: &str) -> Result<(Self, Option<Protocol>), UpstreamError> {
        let text = text.trim();
        parse(text).map_err(|fault| UpstreamError { text: text.to_owned(), fault })
    }
}

/// The path in `unix:PATH` or `unix://PATH`.
pub fn socket_path(text: &str) -> Option<&str> {
    let (scheme, path) = text.trim().split_once(':')?;
    // `unix:3000` is a host named unix.
    (scheme.eq_ignore_ascii_case("unix") && path.parse::<u16>().is_err())
        .then(|| path.strip_prefix("//").unwrap_or(path).trim())
}

fn parse(text: &str) -> Result<(Upstream, Option<Protocol>), Fault> {
    if let Some(path) = socket_path(text) {
        if !path.starts_with('/') || path.len() > MAX_SOCKET_PATH || path.contains(char::is_control) {
            return Err(Fault::SocketPath);
        }
        return Ok((Upstream::Unix(path.into()), None));
    }
    let (protocol, rest) = match text.split_once("://") {
        Some((scheme, rest)) => (Some(Protocol::from_word(scheme).ok_or(Fault::Scheme)?), rest),
        None => (None, text),
    };
    let address = rest.trim_end_matches('/');
    if address.contains(['/', '?', '#']) {
        return Err(Fault::Path);
    }
    let (name, port) = match (address.rsplit_once(':'), protocol) {
        (Some((name, port)), _) if !address.ends_with(']') => {
            (name.trim(), port.trim().parse().ok().filter(|&port| port != 0).ok_or(Fault::Port)?)
        }
        (_, Some(Protocol::Https)) => (address, 443),
        (_, Some(Protocol::Http | Protocol::H2c)) => (address, 80),
        _ => return Err(Fault::NoPort),
    };
    let upstream = match host::ip_address(name) {
        // `::1:80` could be an address with a port or without one.
        Some(ip) if ip.is_ipv6() && !name.starts_with('[') => return Err(Fault::Host),
        Some(ip) => Upstream::Ip(SocketAddr::new(ip, port)),
        None if name.is_empty() && protocol.is_none() => Upstream::Ip((Ipv4Addr::LOCALHOST, port).into()),
        None => Upstream::Name(host::parse_exact(name).map_err(|_| Fault::Host)?, port),
    };
    Ok((upstream, protocol))
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Name(name, port) => write!(f, "{name}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_spellings_mean_the_plain_one() {
        for (text, plain, protocol) in [
            (" 127.0.0.1:3000 ", "127.0.0.1:3000", None),
            (":3000", "127.0.0.1:3000", None),
            ("HTTP://Web.LAN:3000/", "web.lan:3000", Some(Protocol::Http)),
            ("https://web.lan", "web.lan:443", Some(Protocol::Https)),
            ("h2c://[::1]", "[::1]:80", Some(Protocol::H2c)),
            ("unix:///run/Web.sock", "unix:/run/Web.sock", None),
        ] {
            let (upstream, scheme) = Upstream::parse(text).unwrap();
            assert_eq!((upstream.to_string().as_str(), scheme), (plain, protocol));
        }
    }

    #[test]
    fn ambiguous_spellings_are_refused_with_their_cause() {
        for (text, fault) in [
            ("web.lan", Fault::NoPort),
            ("3000", Fault::NoPort),
            ("web.lan:70000", Fault::Port),
            ("::1:80", Fault::Host),
            ("http://user@web.lan", Fault::Host),
            ("http://web.lan/api", Fault::Path),
            ("ftp://web.lan", Fault::Scheme),
            ("unix:web.sock", Fault::SocketPath),
        ] {
            assert_eq!(Upstream::parse(text).unwrap_err().fault, fault, "{text}");
        }
    }
}
