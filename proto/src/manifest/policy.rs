//! Reads the keys of policies, which a route and an app both take.

use std::collections::BTreeMap;
use std::io::Read;

use toml::de::DeValue;

use super::reader::{Node, Table};
use super::text;
use crate::list::{self, is_url};
use crate::units;
use crate::v1::{
    BasicAuth, Cors, ForwardAuth, HeaderEdit, Hsts, Jwt, Maintenance, Mirror, Policy, RateLimit, Timeouts,
};

pub(super) const STICKY_COOKIE: &str = "zarpa-sticky";
const CODINGS: [&str; 3] = ["zstd", "br", "gzip"];

/// `keys`, and those of policies.
pub(super) fn with_keys(keys: &[&'static str]) -> Vec<&'static str> {
    keys.iter().copied().chain(Policy::default().steps().map(|(key, ..)| key)).collect()
}

/// `false` turns any of them off, which lets an environment override one away.
pub(super) fn read(table: &Table<'_>) -> Option<Box<Policy>> {
    let on = |key| table.get(key).filter(|node| switch(node) != Some(false));
    let policy = Policy {
        deny: on("deny").map(some_strings).unwrap_or_default(),
        allow: on("allow").map(some_strings).unwrap_or_default(),
        client_ca_pem: on("client_certs").and_then(super::app::ca).unwrap_or_default(),
        cors: on("cors").map(cors),
        maintenance: on("maintenance").map(maintenance),
        rate_limits: on("rate_limit").map(Node::items).unwrap_or_default().iter().filter_map(rate_limit).collect(),
        max_requests: on("max_requests").and_then(above_zero).unwrap_or_default(),
        max_body: on("max_body").and_then(|it| it.parse_text(&it.scalar()?, units::parse_size)).unwrap_or_default()
            as u64,
        basic_auth: on("basic_auth").map(basic_auth),
        jwt: on("jwt").map(jwt),
        forward_auth: on("forward_auth").map(forward_auth),
        request_headers: on("request_headers").map(edits).unwrap_or_default(),
        mirror: on("mirror").map(mirror),
        sticky: on("sticky")
            .and_then(|it| switch(it).map(|_| STICKY_COOKIE.to_owned()).or_else(|| it.string()))
            .unwrap_or_default(),
        hash: on("hash").and_then(Node::string).unwrap_or_default(),
        timeouts: on("timeouts").map(timeouts),
        error_pages: on("error_pages").map(error_pages).unwrap_or_default(),
        compress: on("compress")
            .map(|it| switch(it).map_or_else(|| strings(it), |_| CODINGS.map(String::from).into()))
            .unwrap_or_default(),
        hsts: on("hsts").map(hsts),
        response_headers: on("response_headers").map(edits).unwrap_or_default(),
    };
    (policy != Policy::default()).then(|| policy.into())
}

/// Its truth value, if it is one, in quotes or not.
fn switch(node: &Node<'_>) -> Option<bool> {
    node.value().as_bool().or_else(|| node.value().as_str()?.trim().to_ascii_lowercase().parse().ok())
}

pub(super) fn strings(node: &Node<'_>) -> Vec<String> {
    node.items().iter().filter_map(Node::string).collect()
}

/// An empty list would read as no rule at all.
fn some_strings(node: &Node<'_>) -> Vec<String> {
    if node.items().is_empty() {
        node.report("the list is empty: name an address, or remove the key");
    }
    strings(node)
}

fn above_zero(node: &Node<'_>) -> Option<u32> {
    node.parse_text(&node.number()?.to_string(), |text| {
        text.parse().ok().filter(|it| *it > 0).ok_or("it must be above 0")
    })
}

fn list(table: &Table<'_>, key: &str) -> Vec<String> {
    table.get(key).map(strings).unwrap_or_default()
}

pub(super) fn pairs(node: &Node<'_>) -> Option<BTreeMap<String, String>> {
    Some(node.entries_as_spelled().into_iter().filter_map(|(name, node)| Some((name, node.scalar()?))).collect())
}

/// The content of the file that `name` names.
fn content(node: &Node<'_>, name: &str) -> Option<String> {
    let (path, mut bytes) = (node.file(name)?, Vec::new());
    let read = std::fs::File::open(&path).and_then(|file| file.take(list::MAX_SIZE as u64 + 1).read_to_end(&mut bytes));
    let why = match (read, text::decode(bytes)) {
        (Ok(..=list::MAX_SIZE), Ok(text)) => return Some(text),
        (Ok(..=list::MAX_SIZE), Err(_)) => "it is not text".to_owned(),
        (Ok(_), _) => "it is larger than 2 MiB".to_owned(),
        (Err(error), _) => error.to_string(),
    };
    node.report(format!("can't read {}: {why}", path.display()));
    None
}

fn cors(node: &Node<'_>) -> Cors {
    if !node.value().is_table() {
        return Cors {
            origins: switch(node).map_or_else(|| strings(node), |_| vec!["*".to_owned()]),
            ..Cors::default()
        };
    }
    let table = node.table(&["origins", "methods", "headers", "expose", "credentials", "max_age"]);
    Cors {
        origins: list(&table, "origins"),
        methods: list(&table, "methods"),
        headers: list(&table, "headers"),
        expose: list(&table, "expose"),
        credentials: table.or_default("credentials", Node::boolean),
        max_age_ms: table.or_default("max_age", Node::milliseconds),
    }
}

fn maintenance(node: &Node<'_>) -> Maintenance {
    if switch(node).is_some() {
        return Maintenance::default();
    }
    let table = node.table(&["hold", "retry_after", "except"]);
    Maintenance {
        hold_ms: table.or_default("hold", Node::milliseconds),
        retry_after_ms: table.or_default("retry_after", Node::milliseconds),
        except: list(&table, "except"),
    }
}

fn rate_limit(node: &Node<'_>) -> Option<RateLimit> {
    let rate = |node: &Node<'_>| {
        node.parse_text(&node.scalar()?, |text| {
            let parse = |(requests, per): (&str, &str)| {
                let per = units::parse_duration(per).or_else(|_| units::parse_duration(&format!("1{}", per.trim())));
                Some(RateLimit {
                    requests: requests.trim().parse().ok()?,
                    per_ms: per.ok()?.as_millis() as u64,
                    ..RateLimit::default()
                })
            };
            text.split_once('/').and_then(parse).ok_or(format!("{text:?} is not a rate such as \"100/s\" or \"20/5m\""))
        })
    };
    if !node.value().is_table() {
        return rate(node);
    }
    let table = node.table(&["rate", "burst", "by", "shared"]);
    Some(RateLimit {
        burst: table.or_default("burst", above_zero),
        by: table.or_default("by", Node::string),
        shared: table.or_default("shared", Node::boolean),
        ..table.get("rate").map_or(Some(RateLimit::default()), rate)?
    })
}

/// Users come as a table, or in a file of `NAME:HASH` lines.
fn basic_auth(node: &Node<'_>) -> BasicAuth {
    let users = |node: &Node<'_>| {
        let Some(name) = node.value().as_str() else { return pairs(node) };
        let (text, mut users) = (content(node, name)?, BTreeMap::new());
        let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        for (user, hash) in lines.map(|line| line.split_once(':').unwrap_or(("", ""))) {
            if users.insert(user.trim().to_owned(), hash.trim().to_owned()).is_some() || user.is_empty() {
                node.report(format!("each line of {name} must be NAME:HASH, with each name once"));
                return None;
            }
        }
        Some(users)
    };
    if !node.value().is_table() {
        return BasicAuth { users: users(node).unwrap_or_default(), ..BasicAuth::default() };
    }
    let table = node.table(&["users", "realm"]);
    BasicAuth { users: table.or_default("users", users), realm: table.or_default("realm", Node::string) }
}

fn jwt(node: &Node<'_>) -> Jwt {
    let table = node.table(&["jwks", "issuer", "audience", "claims"]);
    let jwks = |node: &Node<'_>| match node.string()?.trim() {
        given if is_url(&given.to_ascii_lowercase()) || given.starts_with('{') => Some(given.to_owned()),
        name => content(node, name),
    };
    Jwt {
        jwks: table.or_default("jwks", jwks),
        issuers: list(&table, "issuer"),
        audiences: list(&table, "audience"),
        claims: table.or_default("claims", pairs),
    }
}

fn forward_auth(node: &Node<'_>) -> ForwardAuth {
    let table = node.table(&["app", "path", "copy_headers", "sign_in"]);
    ForwardAuth {
        app: table.or_default("app", Node::string),
        path: table.or_default("path", Node::string),
        copy_headers: list(&table, "copy_headers"),
        sign_in: table.or_default("sign_in", Node::string),
    }
}

fn edits(node: &Node<'_>) -> Vec<HeaderEdit> {
    let edit = |(name, node): (String, Node<'_>)| HeaderEdit {
        add: name.starts_with('+'),
        name: name.trim_start_matches('+').to_owned(),
        values: match node.value() {
            DeValue::Boolean(false) => Vec::new(),
            _ => node.items().iter().filter_map(Node::scalar).collect(),
        },
    };
    node.entries_as_spelled().into_iter().map(edit).collect()
}

fn mirror(node: &Node<'_>) -> Mirror {
    if !node.value().is_table() {
        return Mirror { app: node.string().unwrap_or_default(), percent: 0 };
    }
    let table = node.table(&["app", "percent"]);
    Mirror { app: table.or_default("app", Node::string), percent: table.or_default("percent", above_zero) }
}

fn timeouts(node: &Node<'_>) -> Timeouts {
    let table = node.table(&["connect", "upstream", "stream"]);
    let [connect_ms, upstream_ms, stream_ms] =
        ["connect", "upstream", "stream"].map(|key| table.or_default(key, Node::milliseconds));
    Timeouts { connect_ms, upstream_ms, stream_ms }
}

/// A file's name, or `{ html = "…" }`, which is how `export` writes it.
fn error_pages(node: &Node<'_>) -> BTreeMap<String, String> {
    let page = |node: &Node<'_>| match node.value().as_str() {
        Some(name) => content(node, name),
        None => Some(node.table(&["html"]).or_default("html", Node::string)),
    };
    node.entries().into_iter().filter_map(|(status, node)| Some((status, page(&node)?))).collect()
}

fn hsts(node: &Node<'_>) -> Hsts {
    if !node.value().is_table() {
        let max_age_ms = if switch(node).is_some() { 0 } else { node.milliseconds().unwrap_or_default() };
        return Hsts { max_age_ms, ..Hsts::default() };
    }
    let table = node.table(&["max_age", "subdomains", "preload"]);
    Hsts {
        max_age_ms: table.or_default("max_age", Node::milliseconds),
        subdomains: table.or_default("subdomains", Node::boolean),
        preload: table.or_default("preload", Node::boolean),
    }
}
