//! Tells an upstream where a request came from, and keeps a client from telling it otherwise.

use std::net::{IpAddr, SocketAddr};

use crate::connection::{Client, is_trusted};
use crate::message::{Fields, Kind, RequestHead};
use crate::worker::Worker;

pub(crate) fn stamp(fields: &mut Fields, client: &Client) {
    if !client.trusted {
        fields.remove(Kind::PROVENANCE);
    }
    if fields.has(Kind::ForwardedFor) {
        fields.join(Kind::ForwardedFor, "X-Forwarded-For", ", ", Some(client.address.as_bytes()));
    } else {
        fields.push("X-Forwarded-For", &*client.address);
    }
    if !fields.has(Kind::ForwardedProto) {
        fields.push("X-Forwarded-Proto", if client.secure { "https" } else { "http" });
    }
    if !fields.has(Kind::ForwardedHost) {
        fields.push_copy("X-Forwarded-Host", Kind::Host);
    }
    if !fields.has(Kind::RequestId) {
        fields.push("X-Request-Id", request_id());
    }
}

/// Whom a stamped request is from: the nearest in `X-Forwarded-For` that is no trusted proxy. All before it is hearsay.
pub(crate) fn address(worker: &Worker, client: &Client, head: &RequestHead) -> IpAddr {
    let mut nearest = client.ip();
    let hops =
        head.fields.get(Kind::ForwardedFor).filter(|_| client.trusted).unwrap_or_default().rsplit(|&b| b == b',');
    for hop in hops.map(|hop| str::from_utf8(hop.trim_ascii()).unwrap_or_default()) {
        let Ok(address) = hop.parse::<IpAddr>().or_else(|_| hop.parse().map(|it: SocketAddr| it.ip())) else { break };
        nearest = address.to_canonical();
        if !is_trusted(worker, nearest) {
            break;
        }
    }
    nearest
}

/// Unique, and not secret.
fn request_id() -> [u8; 32] {
    let bits = fastrand::u128(..).to_le_bytes();
    std::array::from_fn(|digit| b"0123456789abcdef"[usize::from(bits[digit / 2] >> (digit % 2 * 4) & 15)])
}
