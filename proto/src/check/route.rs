//! The rules for one route.

use std::collections::BTreeMap;

use http::{HeaderName, HeaderValue};

use super::{Findings, default_to};
use crate::host::{self, HostPattern};
use crate::v1::route::Action;
use crate::v1::{Certificate, Redirect, Respond, Route, Split, TlsMode};
use crate::{name, path};

const MAX_SPLIT: usize = 64;
const MAX_WEIGHT: u32 = 1_000_000;
const MAX_LOCATION: usize = 8 << 10;
const MAX_RESPOND_BODY: usize = 1 << 20;
const MAX_RESPOND_HEADERS: usize = 16 << 10;

/// The edge frames its own answers, and marks them.
const RESERVED_FIELDS: [&str; 9] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "proxy-status",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub(super) fn check(route: &mut Route, findings: &mut Findings<'_>) {
    if route.host.is_empty() {
        findings.add("host", "a route needs a `host`: a name, \"*.example.com\" or \"*\"");
    } else {
        findings.rewrite("host", &mut route.host, HostPattern::parse);
    }
    findings.rewrite("path", &mut route.path, path::parse_prefix);
    if route.shared && !route.host.starts_with("*.") {
        findings.add("shared", "only a wildcard host such as *.example.com can be shared");
    }
    match &mut route.action {
        Some(Action::App(app)) => findings.rewrite("app", app, name::parse),
        Some(Action::Split(split)) => check_split(split, findings),
        Some(Action::Redirect(redirect)) => check_redirect(redirect, route.strip_prefix, findings),
        Some(Action::Respond(respond)) => check_respond(respond, findings),
        None => findings.add("app", "a route needs one of `app`, `split`, `redirect` and `respond`"),
    }
    check_tls(route, findings);
}

fn check_split(split: &mut Split, findings: &mut Findings<'_>) {
    if split.weights.len() > MAX_SPLIT {
        return findings.add("split", format!("a split has at most {MAX_SPLIT} apps"));
    }
    let mut weights = BTreeMap::new();
    for (mut app, weight) in std::mem::take(&mut split.weights) {
        findings.rewrite("split", &mut app, name::parse);
        if weight > MAX_WEIGHT {
            findings.add("split", format!("the weight of {app:?} is over {MAX_WEIGHT}"));
        }
        if weights.insert(app.clone(), weight).is_some() {
            findings.add("split", format!("app {app:?} is in the split twice"));
        }
    }
    if weights.values().all(|&weight| weight == 0) {
        findings.add("split", "a split needs an app with a weight above 0");
    }
    split.weights = weights;
}

fn check_redirect(redirect: &mut Redirect, strip_prefix: bool, findings: &mut Findings<'_>) {
    default_to(&mut redirect.status, 302);
    if ![301, 302, 303, 307, 308].contains(&redirect.status) {
        findings.add("redirect.status", "a redirect's status is 301, 302, 303, 307 or 308");
    }
    findings.rewrite("redirect.to", &mut redirect.to, location);
    let is_site = redirect.to.split_once("://").is_some_and(|(_, rest)| !rest.trim_end_matches('/').contains('/'));
    let has_query = redirect.to.contains(['?', '#']);
    let keep_path = *redirect.keep_path.get_or_insert(strip_prefix || (is_site && !has_query));
    if keep_path && has_query {
        findings.add("redirect.to", "a path can't be appended after a query or fragment: set keep_path = false");
    }
}

/// An absolute URL or path, in a form that can stand in a `Location` field.
fn location(text: &str) -> Result<String, String> {
    let text = text.trim();
    if text.len() > MAX_LOCATION {
        return Err(format!("a redirect's target is at most {MAX_LOCATION} bytes"));
    }
    let invalid = || format!("redirect target {text:?} must be a URL (https://example.com) or a path (/new)");
    if text.contains(char::is_control) {
        return Err(invalid());
    }
    let (origin, rest) = match text.split_once("://") {
        _ if text.starts_with('/') => (String::new(), text),
        Some((scheme, rest)) if ["http", "https"].contains(&scheme.to_ascii_lowercase().as_str()) => {
            let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            let (name, port) = host::split_port(authority);
            let name = host::parse_exact(name).map_err(|_| invalid())?;
            (format!("{}://{name}{port}", scheme.to_ascii_lowercase()), rest)
        }
        _ => return Err(invalid()),
    };
    Ok(origin + &String::from_utf8_lossy(&path::escape_illegal(rest.as_bytes())))
}

fn check_respond(respond: &mut Respond, findings: &mut Findings<'_>) {
    default_to(&mut respond.status, 200);
    if !(200..600).contains(&respond.status) {
        findings.add("respond.status", format!("status {} is not from 200 to 599", respond.status));
    }
    if matches!(respond.status, 204 | 205 | 304) && !respond.body.is_empty() {
        findings.add("respond.body", format!("a {} response can't have a body", respond.status));
    }
    if respond.body.len() > MAX_RESPOND_BODY {
        findings.add("respond.body", "the body is over 1 MiB: serve it from an app");
    }
    if respond.headers.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_RESPOND_HEADERS {
        return findings.add("respond.headers", "the headers are over 16 KiB");
    }
    for (name, value) in std::mem::take(&mut respond.headers) {
        let (name, value) = (name.trim().to_ascii_lowercase(), value.trim().to_owned());
        let fault = if HeaderName::try_from(&name).is_err() {
            "is not a valid name"
        } else if HeaderValue::try_from(&value).is_err() {
            "has a line break or a control character in its value"
        } else if RESERVED_FIELDS.contains(&name.as_str()) {
            "is set by the edge itself"
        } else if respond.headers.insert(name.clone(), value).is_some() {
            "is given twice"
        } else {
            continue;
        };
        findings.add("respond.headers", format!("header {name:?} {fault}"));
    }
}

fn check_tls(route: &mut Route, findings: &mut Findings<'_>) {
    match (TlsMode::try_from(route.tls), &mut route.certificate) {
        (Err(_), _) => findings.add("tls", "unknown TLS mode"),
        (Ok(TlsMode::Own), None) => findings.add("tls", "the route's own certificate is missing"),
        (Ok(_), None) => {}
        (Ok(TlsMode::Own | TlsMode::Auto), Some(certificate)) => {
            if !certificate.chain_pem.is_empty() || !certificate.key_pem.is_empty() {
                match Certificate::new(&certificate.chain_pem, &certificate.key_pem) {
                    Ok(checked) => **certificate = checked,
                    Err(cause) => findings.add("tls", format!("the PEM {cause}")),
                }
            }
            route.set_tls(TlsMode::Own);
        }
        (Ok(mode), Some(_)) => findings.add("tls", format!("tls = \"{}\" takes no certificate", mode.word())),
    }
}
