//! Reads a `[[routes]]` table.

use std::collections::HashMap;
use std::path::PathBuf;

use toml::de::DeValue;

use super::policy;
use super::reader::{Node, Table};
use crate::v1::route::Action;
use crate::v1::{Certificate, Conditions, Like, Redirect, Respond, Rewrite, Route, Split, TlsMode};

pub(super) const KEYS: &[&str] = &[
    "host",
    "path",
    "app",
    "split",
    "redirect",
    "respond",
    "like",
    "match",
    "strip_prefix",
    "rewrite",
    "tls",
    "shared",
    "owner",
];
const ACTIONS: [&str; 5] = ["app", "split", "redirect", "respond", "like"];
const REDIRECT_KEYS: &[&str] = &["to", "status", "keep_path"];
const RESPOND_KEYS: &[&str] = &["status", "body", "headers"];
const TLS_KEYS: &[&str] = &["cert", "key", "stored", "ask"];

/// The certificates read so far, by their files. Only the first route to use one carries its PEM.
#[derive(Default)]
pub(super) struct Certificates(HashMap<(PathBuf, PathBuf), Certificate>);

/// What the key `tls` says.
#[derive(Default)]
struct Tls {
    mode: TlsMode,
    certificate: Option<Certificate>,
    ask: String,
}

pub(super) fn read(table: &Table<'_>, certificates: &mut Certificates) -> Route {
    let Tls { mode, certificate, ask } = table.or_default("tls", |node| tls(node, certificates));
    Route {
        owner: table.or_default("owner", Node::string),
        host: table.or_default("host", Node::string),
        path: table.or_default("path", Node::string),
        action: action(table),
        strip_prefix: table.or_default("strip_prefix", Node::boolean),
        tls: mode.into(),
        ask,
        certificate: certificate.map(Box::new),
        shared: table.or_default("shared", Node::boolean),
        conditions: table.get("match").map(conditions).map(Box::new),
        rewrite: table.get("rewrite").map(rewrite).map(Box::new),
        policy: policy::read(table),
        ..Route::default()
    }
}

fn conditions(node: &Node<'_>) -> Conditions {
    let table = node.table(&["method", "header", "query", "cookie"]);
    let [headers, query, cookies] = ["header", "query", "cookie"].map(|key| table.or_default(key, policy::pairs));
    Conditions { methods: table.get("method").map(policy::strings).unwrap_or_default(), headers, query, cookies }
}

fn rewrite(node: &Node<'_>) -> Rewrite {
    if let Some(to) = node.value().as_str() {
        return Rewrite { from: String::new(), to: to.to_owned() };
    }
    let table = node.table(&["from", "to"]);
    Rewrite { from: table.or_default("from", Node::string), to: table.or_default("to", Node::string) }
}

fn action(table: &Table<'_>) -> Option<Action> {
    let mut given = ACTIONS.into_iter().filter_map(|key| Some((key, table.get(key)?)));
    let (key, node) = given.next()?;
    if let Some((other, node)) = given.next() {
        node.report(format!("the route has both `{key}` and `{other}`: keep one"));
    }
    Some(match key {
        "app" => Action::App(node.string()?),
        "split" => Action::Split(Split {
            weights: node.entries().into_iter().filter_map(|(app, node)| Some((app, node.number()?))).collect(),
        }),
        "redirect" => Action::Redirect(redirect(node)),
        "like" => Action::Like(Like { host: node.string()?, app: String::new() }),
        _ => Action::Respond(respond(node)),
    })
}

fn redirect(node: &Node<'_>) -> Redirect {
    if let Some(to) = node.value().as_str() {
        return Redirect { to: to.to_owned(), ..Redirect::default() };
    }
    let table = node.table(REDIRECT_KEYS);
    Redirect {
        to: table.or_default("to", Node::string),
        status: table.or_default("status", Node::number),
        keep_path: table.get("keep_path").and_then(Node::boolean),
    }
}

fn respond(node: &Node<'_>) -> Respond {
    match node.value() {
        DeValue::String(body) => Respond { body: body.to_string(), ..Respond::default() },
        DeValue::Integer(_) => Respond { status: node.number().unwrap_or_default(), ..Respond::default() },
        _ => {
            let table = node.table(RESPOND_KEYS);
            let headers = table.get("headers").map(Node::entries).unwrap_or_default();
            Respond {
                status: table.or_default("status", Node::number),
                body: table.or_default("body", Node::string),
                headers: headers.into_iter().filter_map(|(name, node)| Some((name, node.string()?))).collect(),
            }
        }
    }
}

fn tls(node: &Node<'_>, certificates: &mut Certificates) -> Option<Tls> {
    const CHOICES: &str = "\"auto\", \"internal\", \"off\", \"passthrough\" or { cert = \"c.pem\", key = \"k.pem\" }";
    let only = |mode| Some(Tls { mode, ..Tls::default() });
    let table = match node.value() {
        DeValue::Boolean(on) => return only(if *on { TlsMode::Auto } else { TlsMode::Off }),
        DeValue::String(_) => return only(node.word(TlsMode::from_word, CHOICES)?),
        DeValue::Table(_) => node.table(TLS_KEYS),
        _ => return node.expected(CHOICES),
    };
    let ask = table.or_default("ask", Node::string);
    if !ask.is_empty() && ["cert", "key", "stored"].iter().all(|key| table.get(key).is_none()) {
        return Some(Tls { ask, ..Tls::default() });
    }
    Some(Tls { mode: TlsMode::Own, certificate: Some(own_certificate(&table, certificates)?), ask })
}

fn own_certificate(table: &Table<'_>, certificates: &mut Certificates) -> Option<Certificate> {
    let node = table.node();
    let files = match (table.string("cert"), table.string("key"), table.string("stored")) {
        (None, None, Some(id)) => return Some(Certificate { id: id.trim().to_lowercase(), ..Certificate::default() }),
        (Some(chain), key, None) => (node.file(&chain)?, node.file(key.as_ref().unwrap_or(&chain))?),
        _ => {
            node.report("`tls` needs `cert` and `key`, or else `stored` or `ask` alone");
            return None;
        }
    };
    if let Some(known) = certificates.0.get(&files) {
        return Some(known.clone());
    }
    let certificate = Certificate::read(&files.0, &files.1).inspect_err(|error| node.report(error)).ok()?;
    certificates.0.insert(files, certificate.reference());
    Some(certificate)
}
