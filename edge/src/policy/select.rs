//! The parts of a request that routes match on, and that limits and hashes tell requests apart by.

use std::borrow::Cow;
use std::net::IpAddr;

use zarpa_proto::certificate::sha256;
use zarpa_proto::path;
use zarpa_proto::policy::Selector;
use zarpa_proto::v1::Conditions;

use crate::message::{Kind, RequestHead};

pub(super) fn cookies<'a>(head: &'a RequestHead, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let pairs = head.fields.all(Kind::Cookie).flat_map(|field| field.split(|byte| *byte == b';'));
    pairs.filter_map(move |pair| pair.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

fn parameters<'a>(head: &'a RequestHead, name: &'a str) -> impl Iterator<Item = Cow<'a, str>> {
    let query = head.target.splitn(2, |byte| *byte == b'?').nth(1).unwrap_or_default();
    form_urlencoded::parse(query).filter(move |(key, _)| key == name).map(|(_, value)| value)
}

/// What follows this scheme in `Authorization`. With two such fields, the app might believe the other.
pub(super) fn credentials<'a>(head: &'a RequestHead, scheme: &str) -> Option<&'a [u8]> {
    let mut fields = head.fields.all_named("authorization");
    let (given, rest) = fields.next().filter(|_| fields.next().is_none())?.split_at_checked(scheme.len())?;
    rest.strip_prefix(b" ").filter(|_| given.eq_ignore_ascii_case(scheme.as_bytes())).map(<[u8]>::trim_ascii)
}

pub(crate) fn meets(head: &RequestHead, conditions: &Conditions) -> bool {
    let is = |given: &[u8], wanted: &str| wanted == "*" || given == wanted.as_bytes();
    let Conditions { methods, headers, query, cookies: wanted_cookies } = conditions;
    (methods.is_empty() || methods.iter().any(|method| head.method == **method))
        && headers.iter().all(|(name, wanted)| head.fields.all_named(name).any(|given| is(given, wanted)))
        && query.iter().all(|(name, wanted)| parameters(head, name).any(|given| is(given.as_bytes(), wanted)))
        && wanted_cookies.iter().all(|(name, wanted)| cookies(head, name).any(|given| is(given, wanted)))
}

/// The same on every node, and not to be forged.
pub(crate) fn digest(bytes: &[u8]) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = sha256(bytes);
    u64::from_le_bytes([a, b, c, d, e, f, g, h])
}

/// A request that lacks the part counts by its address.
pub(super) fn key(by: &Selector, head: &RequestHead, address: IpAddr) -> u64 {
    let found = match by {
        Selector::Route => Some(0),
        Selector::Address => None,
        Selector::Path => head.target.split(|byte| *byte == b'?').next().map(|it| digest(&path::match_form(it))),
        Selector::Header(name) => head.fields.named(name).map(digest),
        Selector::Cookie(name) => cookies(head, name).next().map(digest),
        Selector::Query(name) => parameters(head, name).next().map(|value| digest(value.as_bytes())),
    };
    found.unwrap_or(network(address))
}

/// Whoever has one IPv6 address has its whole /64.
pub(crate) fn network(address: IpAddr) -> u64 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => (address.to_bits() >> 64) as u64,
    }
}
