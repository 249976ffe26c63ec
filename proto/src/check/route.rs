//! The rules for one route.

use std::collections::{BTreeMap, HashMap};

use http::{HeaderName, HeaderValue};
use prost::Message;

use super::{Findings, default_to, policy};
use crate::host::{self, HostPattern};
use crate::leaf::Leaf;
use crate::policy::{is_parameter, is_token, pattern};
use crate::units::now_ms;
use crate::v1::route::Action;
use crate::v1::{Certificate, Conditions, Redirect, Respond, Rewrite, Route, Split, TlsMode};
use crate::{name, path};

const MAX_CONDITIONS: usize = 1 << 10;
const MAX_SPLIT: usize = 64;
const MAX_WEIGHT: u32 = 1_000_000;
const MAX_LOCATION: usize = 8 << 10;
const MAX_RESPOND_BODY: usize = 1 << 20;
const MAX_RESPOND_HEADERS: usize = 16 << 10;

/// The edge frames its own answers, and marks them.
pub(super) const RESERVED_FIELDS: [&str; 9] = [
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
        Some(Action::Redirect(redirect)) => {
            check_redirect(redirect, route.strip_prefix || route.rewrite.is_some(), findings);
        }
        Some(Action::Respond(respond)) => check_respond(respond, findings),
        Some(Action::Like(like)) => {
            findings.rewrite("like", &mut like.host, HostPattern::parse);
            if route.path != "/" || route.strip_prefix || route.tls == TlsMode::Off as i32 || !like.app.is_empty() {
                findings
                    .add("like", "`like` follows a whole host, so it takes no `path`, `strip_prefix` or tls = \"off\"");
            }
        }
        None => findings.add("app", "a route needs one of `app`, `split`, `redirect`, `respond` and `like`"),
    }
    if route.owner == name::CLUSTER_DOMAIN {
        findings.add("owner", "that owner is reserved for the names under the cluster domain");
    }
    route.conditions.take_if(|it| it.count() == 0);
    route.conditions.iter_mut().for_each(|conditions| check_conditions(conditions, findings));
    route.rewrite.iter_mut().for_each(|rewrite| check_rewrite(rewrite, route.strip_prefix, findings));
    policy::check(&mut route.policy, findings);
    if route.follows().is_some() && (route.conditions.is_some() || route.rewrite.is_some() || route.policy.is_some()) {
        findings.add(
            "like",
            "`like` takes the conditions, rewrites and policies of the host that it follows, and none of its own",
        );
    }
    if route.tls == TlsMode::Off as i32 && route.policy.as_ref().is_some_and(|it| !it.client_ca_pem.is_empty()) {
        findings.add("client_certs", "client certificates need TLS");
    }
    check_tls(route, findings);
    if route.tls() == TlsMode::Passthrough {
        check_passthrough(route, findings);
    }
    if !route.ask.is_empty() {
        check_ask(route, findings);
    }
}

fn check_passthrough(route: &Route, findings: &mut Findings<'_>) {
    let needing_requests = [
        ("path", route.path != "/"),
        ("match", route.conditions.is_some()),
        ("rewrite", route.rewrite.is_some()),
        ("strip_prefix", route.strip_prefix),
    ];
    let key = needing_requests.into_iter().find(|(_, is_set)| *is_set).map(|(key, _)| key);
    if let Some(key) = key.or_else(|| route.policy.as_ref()?.only_for_http()) {
        findings.add(key, format!("`{key}` needs to see requests, and with tls = \"passthrough\" only the app does"));
    } else if route.action.is_some() && route.apps().is_empty() {
        findings.add("tls", "tls = \"passthrough\" needs an `app` or a `split`");
    }
}

fn check_conditions(conditions: &mut Conditions, findings: &mut Findings<'_>) {
    if conditions.encoded_len() > MAX_CONDITIONS {
        return findings.add("match", "the conditions are over 1 KiB");
    }
    findings.rewrite_each("match.method", &mut conditions.methods, |text| policy::token(&text.to_ascii_uppercase()));
    conditions.methods.sort_unstable();
    conditions.methods.dedup();
    let Conditions { headers, query, cookies, .. } = conditions;
    for (key, pairs) in [("header", headers), ("query", query), ("cookie", cookies)] {
        for (name, mut value) in std::mem::take(pairs) {
            let (field, name) =
                (format!("match.{key}"), if key == "header" { name.to_ascii_lowercase() } else { name });
            findings.rewrite(&field, &mut value, |text| policy::value(text.trim()));
            let is_valid = if key == "query" { is_parameter(&name) } else { is_token(&name) };
            if !is_valid || pairs.insert(name.clone(), value).is_some() {
                findings.add(&field, format!("{key} {name:?} is not a valid name, or is given twice"));
            }
        }
    }
}

fn check_rewrite(rewrite: &mut Rewrite, strip_prefix: bool, findings: &mut Findings<'_>) {
    findings.rewrite("rewrite", &mut rewrite.to, own_path);
    if rewrite.from.is_empty() && (strip_prefix || rewrite.to.contains('?')) {
        findings.add(
            "rewrite",
            "a `rewrite` without `from` replaces the prefix, so it takes no query and no `strip_prefix`",
        );
    }
    match pattern(&rewrite.from) {
        Err(why) => findings.add("rewrite.from", why),
        Ok(from) if !rewrite.from.is_empty() => {
            let is_known = |name: &str| {
                name.parse().is_ok_and(|it: usize| it < from.captures_len())
                    || from.capture_names().any(|it| it == Some(name))
            };
            let text = rewrite.to.replace("$$", "");
            let mut named = text.split('$').skip(1).filter_map(|rest| {
                rest.trim_start_matches('{').split(|c: char| !c.is_alphanumeric() && c != '_').next()
            });
            if let Some(name) = named.find(|name| !is_known(name)) {
                findings.add(
                    "rewrite.to",
                    format!("`from` has no group {name:?}: before a letter or a digit, write a group as ${{1}}"),
                );
            }
        }
        Ok(_) => {}
    }
}

/// A path that the edge sends, with any query.
pub(super) fn own_path(text: &str) -> Result<String, String> {
    let text = text.trim();
    let is_valid =
        text.starts_with('/') && text.len() <= MAX_LOCATION && text.bytes().all(|b| b.is_ascii_graphic() && b != b'#');
    is_valid
        .then(|| text.to_owned())
        .ok_or_else(|| format!("{text:?} must be a path that starts with '/' and is URL-encoded"))
}

fn check_ask(route: &mut Route, findings: &mut Findings<'_>) {
    route.ask = route.ask.trim().to_owned();
    let fault = if !route.host.starts_with('*') {
        "`ask` is for a wildcard host or \"*\": an exact host gets its certificate unasked"
    } else if route.tls() != TlsMode::Auto {
        "`ask` is for certificates from ACME"
    } else if route.apps().is_empty() {
        "`ask` needs a route to an app, which is what is asked"
    } else if !route.ask.starts_with('/')
        || route.ask.len() > MAX_LOCATION
        || route.ask.contains(|c: char| !c.is_ascii_graphic() || c == '#')
    {
        "`ask` is a path of the route's app, such as \"/domains/allowed\""
    } else {
        return;
    };
    findings.add("tls", fault);
}

/// Checks a route's own certificate for its name and dates. Only the first route to use one carries it.
pub(super) fn check_leaf(route: &Route, leaves: &mut HashMap<String, Leaf>, findings: &mut Findings<'_>) {
    let Some(certificate) = &route.certificate else { return };
    let mut faults = Vec::new();
    if let Ok(leaf) = Leaf::from_pem(&certificate.chain_pem) {
        faults.extend(leaf.wrong_dates(now_ms()));
        leaves.insert(certificate.id.clone(), leaf);
    }
    faults.extend(leaves.get(&certificate.id).and_then(|leaf| leaf.wrong_name(&route.host)));
    faults.into_iter().for_each(|fault| findings.add("tls", fault));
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

fn check_redirect(redirect: &mut Redirect, changes_path: bool, findings: &mut Findings<'_>) {
    default_to(&mut redirect.status, 302);
    if ![301, 302, 303, 307, 308].contains(&redirect.status) {
        findings.add("redirect.status", "a redirect's status is 301, 302, 303, 307 or 308");
    }
    findings.rewrite("redirect.to", &mut redirect.to, location);
    let is_site = redirect.to.split_once("://").is_some_and(|(_, rest)| !rest.trim_end_matches('/').contains('/'));
    let has_query = redirect.to.contains(['?', '#']);
    let keep_path = *redirect.keep_path.get_or_insert(changes_path || (is_site && !has_query));
    if keep_path && has_query {
        findings.add("redirect.to", "a path can't be appended after a query or fragment: set keep_path = false");
    }
}

/// An absolute URL or path, in a form that can stand in a `Location` field.
pub(super) fn location(text: &str) -> Result<String, String> {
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
