//! Tells an upstream where a request came from, and keeps a client from telling it otherwise.

use crate::connection::Client;
use crate::message::{Fields, Kind};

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

/// Unique, and not secret.
fn request_id() -> [u8; 32] {
    let bits = fastrand::u128(..).to_le_bytes();
    std::array::from_fn(|digit| b"0123456789abcdef"[usize::from(bits[digit / 2] >> (digit % 2 * 4) & 15)])
}
