//! The lists that a policy holds, or names by a URL: of addresses, and of the keys that sign tokens.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Validation};
use serde_json::Value;

use crate::fence;
use crate::v1::{Jwt, List};

pub const MAX_SIZE: usize = 2 << 20;
const MAX_KEYS: usize = 32;
/// For the clocks of an issuer and a node to differ, in seconds.
const LEEWAY: u64 = 30;

pub enum Content {
    Ranges(Ranges),
    Keys(Keys),
}

/// Sorted and apart. IPv4 stands in its mapped form.
#[derive(Default)]
pub struct Ranges(Vec<RangeInclusive<IpAddr>>);

pub struct Keys(Vec<(Option<String>, DecodingKey)>);

pub fn is_url(text: &str) -> bool {
    text.starts_with("https://") || text.starts_with("http://")
}

/// Without the bits past its prefix.
pub fn parse_range(text: &str) -> Option<IpNet> {
    fence::parse_range(text).ok().as_ref().map(IpNet::trunc)
}

impl List {
    /// An error never quotes the content, which may be anything that the leader can reach.
    pub fn parse(&self) -> Result<Content, String> {
        if self.holds_keys {
            Keys::parse(&self.content).map(Content::Keys)
        } else {
            Ranges::parse(&self.content).map(Content::Ranges)
        }
    }
}

impl Ranges {
    /// One a line, with comments after `#` or `;`. Of JSON, every string that is one.
    fn parse(text: &str) -> Result<Self, String> {
        let (text, mut found) = (text.trim_start_matches('\u{feff}'), Vec::new());
        if let Ok(document @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(text) {
            collect(&document, &mut found);
        } else {
            let lines = text.lines().map(|line| line.split(['#', ';']).next().unwrap_or_default().trim()).zip(1..);
            for (line, number) in lines.filter(|(line, _)| !line.is_empty()) {
                found.push(parse_range(line).ok_or_else(|| format!("its line {number} is no address or range"))?);
            }
        }
        if found.is_empty() { Err("it holds no address".to_owned()) } else { Ok(found.into_iter().collect()) }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.0.get(self.0.partition_point(|range| *range.end() < address)).is_some_and(|range| range.contains(&address))
    }
}

fn collect(value: &Value, found: &mut Vec<IpNet>) {
    match value {
        Value::String(text) => found.extend(parse_range(text)),
        Value::Array(items) => items.iter().for_each(|item| collect(item, found)),
        Value::Object(fields) => fields.values().for_each(|field| collect(field, found)),
        _ => {}
    }
}

impl FromIterator<IpNet> for Ranges {
    fn from_iter<T: IntoIterator<Item = IpNet>>(ranges: T) -> Self {
        let mut all: Vec<_> = ranges.into_iter().map(|range| range.network()..=range.broadcast()).collect();
        all.sort_unstable_by_key(|range| (*range.start(), std::cmp::Reverse(*range.end())));
        // Two ranges are either apart, or one holds the other.
        all.dedup_by(|inner, outer| outer.contains(inner.start()));
        Self(all)
    }
}

impl Keys {
    /// Only public keys for signatures count.
    pub fn parse(text: &str) -> Result<Self, String> {
        let document: Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|_| "it is not JSON")?;
        let all = document["keys"].as_array().ok_or("it is no JSON Web Key Set, as it has no `keys`")?;
        if all.iter().any(|key| key.get("d").or(key.get("k")).is_some()) {
            return Err("it holds a secret key: give only the public ones".to_owned());
        }
        let usable = all.iter().filter_map(|key| {
            let key: Jwk = serde_json::from_value(key.clone()).ok()?;
            let signs = key.common.public_key_use.as_ref().is_none_or(|used| *used == PublicKeyUse::Signature);
            let is_public = !matches!(key.algorithm, AlgorithmParameters::OctetKey(_));
            Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok().filter(|_| signs && is_public)?))
        });
        match usable.collect::<Vec<_>>() {
            keys if keys.is_empty() => Err("it has no RSA, EC or Ed25519 key for signatures".to_owned()),
            keys if keys.len() > MAX_KEYS => Err(format!("it has more than {MAX_KEYS} keys")),
            keys => Ok(Self(keys)),
        }
    }

    /// The claims of a token that one of them has signed, and that is valid now and meant for `wanted`.
    pub fn verify(&self, token: &[u8], wanted: &Jwt) -> Option<Value> {
        let header = jsonwebtoken::decode_header(token).ok()?;
        let mut rules = Validation::new(header.alg);
        (rules.leeway, rules.validate_nbf, rules.validate_aud) = (LEEWAY, true, !wanted.audiences.is_empty());
        for (claim, values, place) in
            [("iss", &wanted.issuers, &mut rules.iss), ("aud", &wanted.audiences, &mut rules.aud)]
        {
            if !values.is_empty() {
                *place = Some(values.iter().cloned().collect());
                rules.required_spec_claims.insert(claim.to_owned());
            }
        }
        let mut named = self.0.iter().filter(|(id, _)| header.kid.is_none() || id.is_none() || *id == header.kid);
        named.find_map(|(_, key)| jsonwebtoken::decode(token, key, &rules).ok()).map(|token| token.claims)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_read_from_lines_and_from_json_and_may_hold_one_another() {
        for text in [
            "# x\r\n10.1.0.0/16 ; y\r\n10.0.0.0/8\r\n2001:db8::1",
            r#"{"a":[{"b":"10.0.0.0/8"},"10.1.0.0/16","2001:db8::1","x"]}"#,
        ] {
            let ranges = Ranges::parse(text).unwrap();
            let found = ["10.2.0.0", "::ffff:10.1.0.1", "2001:db8::1", "11.0.0.0", "2001:db8::2"];
            assert_eq!(found.map(|ip| ranges.contains(ip.parse().unwrap())), [true, true, true, false, false]);
        }
        assert_eq!(Ranges::parse("10.0.0.0/8\n<html>").err().unwrap(), "its line 2 is no address or range");
        assert!(Ranges::parse("{}").is_err());
    }
}
