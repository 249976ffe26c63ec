//! The rules for a policy.

use std::collections::{BTreeMap, HashSet};

use http::{HeaderValue, Uri};
use prost::Message;

use super::route::{RESERVED_FIELDS, location};
use super::{Findings, default_to};
use crate::list::{Keys, is_url, parse_range};
use crate::policy::{Selector, check_hash, is_token};
use crate::units::MAX_DURATION;
use crate::v1::{BasicAuth, Cors, ForwardAuth, HeaderEdit, Jwt, Policy, RateLimit};
use crate::{host, name};

const MAX_SIZE: usize = 1 << 20;
const MAX_RATE_LIMITS: usize = 8;
const MAX_EDITS: usize = 16 << 10;
const MAX_URL: usize = 2048;
const A_YEAR_MS: u64 = 365 * 86_400_000;

pub(super) fn check(policy: &mut Option<Box<Policy>>, findings: &mut Findings<'_>) {
    policy.take_if(|it| **it == Policy::default());
    let Some(it) = policy else { return };
    if it.encoded_len() > MAX_SIZE {
        return findings
            .add("", "its policies are over 1 MiB: name long lists by a URL, and serve large pages from an app");
    }
    for (key, ranges) in [("deny", &mut it.deny), ("allow", &mut it.allow)] {
        findings.rewrite_each(key, ranges, |text| if text.contains("://") { url(text) } else { range(text) });
    }
    if !it.client_ca_pem.is_empty() {
        findings.rewrite("client_certs", &mut it.client_ca_pem, super::app::ca);
    }
    it.cors.iter_mut().for_each(|cors| check_cors(cors, findings));
    if let Some(maintenance) = &mut it.maintenance {
        default_to(&mut maintenance.retry_after_ms, 60_000);
        maintenance.hold_ms = maintenance.hold_ms.min(MAX_DURATION.as_millis() as u64);
        findings.rewrite_each("maintenance.except", &mut maintenance.except, range);
    }
    if it.rate_limits.len() > MAX_RATE_LIMITS {
        findings.add("rate_limit", format!("there are at most {MAX_RATE_LIMITS} rate limits"));
    }
    it.rate_limits.iter_mut().for_each(|limit| check_rate(limit, findings));
    it.basic_auth.iter_mut().for_each(|auth| check_users(auth, findings));
    it.jwt.iter_mut().for_each(|jwt| check_jwt(jwt, findings));
    if it.basic_auth.is_some() && it.jwt.is_some() {
        findings.add("jwt", "`basic_auth` and `jwt` both need the Authorization header: keep one");
    }
    it.forward_auth.iter_mut().for_each(|auth| check_forward_auth(auth, findings));
    check_edits("request_headers", &mut it.request_headers, findings);
    check_edits("response_headers", &mut it.response_headers, findings);
    check_balance(it, findings);
    check_response(it, findings);
}

fn range(text: &str) -> Result<String, String> {
    let range =
        parse_range(text).ok_or_else(|| format!("{text:?} is not an address, or a range such as 10.0.0.0/8"))?;
    Ok(if range.prefix_len() == range.max_prefix_len() { range.addr().to_string() } else { range.to_string() })
}

fn url(text: &str) -> Result<String, String> {
    let spelled = text.split_once("://").map(|(scheme, rest)| format!("{}://{rest}", scheme.to_ascii_lowercase()));
    let is_plain = |url: &String| url.len() <= MAX_URL && is_url(url) && !url.contains('#');
    let has_host =
        |url: &String| url.parse::<Uri>().is_ok_and(|it| it.authority().is_some_and(|it| !it.as_str().contains('@')));
    spelled
        .filter(is_plain)
        .filter(has_host)
        .ok_or_else(|| format!("{text:?} is not an http or https URL without a login"))
}

pub(super) fn token(text: &str) -> Result<String, String> {
    is_token(text).then(|| text.to_owned()).ok_or_else(|| format!("{text:?} is not a valid name"))
}

/// One that the edge may be told to set.
fn own_header(text: &str) -> Result<String, String> {
    let folded = token(text)?.to_ascii_lowercase();
    if RESERVED_FIELDS.contains(&folded.as_str()) || ["host", "expect", "zarpa-app"].contains(&folded.as_str()) {
        return Err(format!("header {text:?} is set by the edge itself"));
    }
    Ok(text.to_owned())
}

pub(super) fn value(text: &str) -> Result<String, String> {
    let is_valid = HeaderValue::try_from(text).is_ok();
    is_valid.then(|| text.to_owned()).ok_or_else(|| format!("{text:?} has a line break or a control character"))
}

fn check_cors(cors: &mut Cors, findings: &mut Findings<'_>) {
    let origin = |text: &str| {
        let spell = |(scheme, rest): (&str, &str)| {
            let ((name, port), scheme) = (host::split_port(rest), scheme.to_ascii_lowercase());
            let name: String = host::HostPattern::parse(name).ok().filter(|_| is_token(&scheme) && name != "*")?.into();
            let is_usual = matches!((scheme.as_str(), port), ("http", ":80") | ("https", ":443"));
            Some(format!("{scheme}://{name}{}", if is_usual { "" } else { port }))
        };
        let spelled = if text == "*" {
            Some(text.to_owned())
        } else {
            text.trim_end_matches('/').split_once("://").and_then(spell)
        };
        spelled.ok_or_else(|| format!("{text:?} is not an origin such as https://example.com, or \"*\""))
    };
    findings.rewrite_each("cors.origins", &mut cors.origins, origin);
    findings.rewrite_each("cors.methods", &mut cors.methods, |text| token(&text.to_ascii_uppercase()));
    findings.rewrite_each("cors.headers", &mut cors.headers, token);
    findings.rewrite_each("cors.expose", &mut cors.expose, token);
    if cors.origins.is_empty() {
        findings.add("cors", "`cors` needs `origins`");
    } else if cors.credentials && cors.origins.iter().any(|origin| origin == "*") {
        findings.add(
            "cors.credentials",
            "with `credentials`, \"*\" would let every site act as your users: name the origins",
        );
    }
}

fn check_rate(limit: &mut RateLimit, findings: &mut Findings<'_>) {
    default_to(&mut limit.burst, limit.requests);
    default_to(&mut limit.by, "address".to_owned());
    findings.rewrite("rate_limit", &mut limit.by, Selector::parse);
    let refill_ms = u128::from(limit.per_ms) * u128::from(limit.burst.max(1)) / u128::from(limit.requests.max(1));
    if limit.requests == 0 || limit.per_ms == 0 || refill_ms.max(limit.per_ms.into()) > MAX_DURATION.as_millis() {
        findings.add(
            "rate_limit",
            "a rate limit needs a `rate` above 0, such as \"100/s\", that refills its `burst` within 3650d",
        );
    }
}

fn check_users(auth: &mut BasicAuth, findings: &mut Findings<'_>) {
    default_to(&mut auth.realm, "Restricted".to_owned());
    if auth.realm.contains(|c: char| c.is_control() || c == '"' || c == '\\') {
        findings.add("basic_auth.realm", "a realm has no quote, backslash or control character");
    }
    if auth.users.is_empty() {
        findings.add("basic_auth", "`basic_auth` needs `users`");
    }
    for (user, hash) in &mut auth.users {
        *hash = hash.trim().to_owned();
        if user.is_empty() || user.contains(|c: char| c.is_control() || c == ':') {
            findings.add("basic_auth.users", format!("user {user:?} is empty, or has a colon or a control character"));
        } else if let Err(why) = check_hash(hash) {
            findings.add("basic_auth.users", format!("the password of user {user:?} {why}"));
        }
    }
}

fn check_jwt(jwt: &mut Jwt, findings: &mut Findings<'_>) {
    findings.rewrite("jwt.jwks", &mut jwt.jwks, |text| match text.trim() {
        "" => Err("`jwt` needs `jwks`: a URL, or a file".to_owned()),
        text if !text.starts_with('{') && text.contains("://") => url(text),
        text => Keys::parse(text).map(|_| text.to_owned()).map_err(|why| format!("the key set can't be used: {why}")),
    });
    for values in [&mut jwt.issuers, &mut jwt.audiences] {
        findings.rewrite_each("jwt", values, value);
    }
    jwt.claims.values_mut().for_each(|header| findings.rewrite("jwt.claims", header, |text| own_header(text.trim())));
}

fn check_forward_auth(auth: &mut ForwardAuth, findings: &mut Findings<'_>) {
    findings.rewrite("forward_auth.app", &mut auth.app, name::parse);
    default_to(&mut auth.path, "/".to_owned());
    findings.rewrite("forward_auth.path", &mut auth.path, super::route::own_path);
    findings.rewrite_each("forward_auth.copy_headers", &mut auth.copy_headers, own_header);
    if !auth.sign_in.is_empty() {
        findings.rewrite("forward_auth.sign_in", &mut auth.sign_in, location);
    }
}

fn check_edits(key: &str, edits: &mut [HeaderEdit], findings: &mut Findings<'_>) {
    if edits.iter().map(Message::encoded_len).sum::<usize>() > MAX_EDITS {
        return findings.add(key, "the headers are over 16 KiB");
    }
    let mut seen = HashSet::new();
    for edit in edits {
        let sets_host =
            key == "request_headers" && edit.name.eq_ignore_ascii_case("host") && !edit.add && edit.values.len() == 1;
        if sets_host && host::from_authority(edit.values[0].trim().as_bytes()).is_none() {
            findings.add(key, format!("{:?} is not a host", edit.values[0]));
        } else if !sets_host {
            findings.rewrite(key, &mut edit.name, |text| own_header(text.trim()));
        }
        findings.rewrite_each(key, &mut edit.values, value);
        if !seen.insert(edit.name.to_ascii_lowercase()) || (edit.add && edit.values.is_empty()) {
            findings.add(key, format!("header {:?} is given twice, or is added without a value", edit.name));
        }
    }
}

fn check_balance(it: &mut Policy, findings: &mut Findings<'_>) {
    if let Some(mirror) = &mut it.mirror {
        findings.rewrite("mirror", &mut mirror.app, name::parse);
        default_to(&mut mirror.percent, 100);
        if mirror.percent > 100 {
            findings.add("mirror.percent", "a percentage is from 1 to 100");
        }
    }
    match (it.sticky.is_empty(), it.hash.is_empty()) {
        (false, false) => findings.add("hash", "`sticky` and `hash` both choose the upstream: keep one"),
        (false, _) => findings.rewrite("sticky", &mut it.sticky, |text| token(text.trim())),
        (_, false) => findings.rewrite("hash", &mut it.hash, Selector::parse),
        _ => {}
    }
    for ms in it.timeouts.iter_mut().flat_map(|it| [&mut it.connect_ms, &mut it.upstream_ms, &mut it.stream_ms]) {
        *ms = (*ms).min(MAX_DURATION.as_millis() as u64);
    }
}

fn check_response(it: &mut Policy, findings: &mut Findings<'_>) {
    let pages =
        std::mem::take(&mut it.error_pages).into_iter().map(|(status, html)| (status.to_ascii_lowercase(), html));
    it.error_pages = pages.collect::<BTreeMap<_, _>>();
    for (status, html) in &it.error_pages {
        let is_error = matches!(status.as_bytes(), [b'4' | b'5', b'x', b'x'] | [b'4' | b'5', b'0'..=b'9', b'0'..=b'9']);
        if !is_error || html.is_empty() {
            findings
                .add("error_pages", format!("{status:?} must be a status from 400 to 599, 4xx or 5xx, with a page"));
        }
    }
    findings.rewrite_each("compress", &mut it.compress, |text| match text.to_ascii_lowercase().as_str() {
        "brotli" => Ok("br".to_owned()),
        known @ ("zstd" | "br" | "gzip") => Ok(known.to_owned()),
        _ => Err(format!("{text:?} is none of zstd, br and gzip")),
    });
    if let Some(hsts) = &mut it.hsts {
        default_to(&mut hsts.max_age_ms, A_YEAR_MS);
        if hsts.preload && (!hsts.subdomains || hsts.max_age_ms < A_YEAR_MS) {
            findings.add("hsts.preload", "browsers preload only with `subdomains`, and a `max_age` of 365d or more");
        }
    }
}
