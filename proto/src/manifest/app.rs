//! Reads an `[apps.NAME]` table.

use super::reader::{Node, Table};
use crate::v1::{App, Health, Protocol, UpstreamTls};
use crate::{certificate, upstream};

pub(super) const KEYS: &[&str] = &["upstreams", "node", "protocol", "health", "tls", "owner"];
const HEALTH_KEYS: &[&str] = &["path", "interval", "timeout", "host", "status", "fails"];
const TLS_KEYS: &[&str] = &["ca", "server_name"];

pub(super) fn read(name: String, table: &Table<'_>) -> App {
    App {
        name,
        owner: table.or_default("owner", Node::string),
        upstreams: table.get("upstreams").map(Node::items).unwrap_or_default().iter().filter_map(upstream).collect(),
        node: table.or_default("node", Node::string),
        protocol: table.or_default("protocol", |node| node.word(Protocol::from_word, "http, h2c or https")).into(),
        health: table.get("health").map(health).map(Box::new),
        tls: table.get("tls").map(tls).map(Box::new),
        ..App::default()
    }
}

fn upstream(node: &Node<'_>) -> Option<String> {
    let text = node.value().as_str().or_else(|| node.expected("addresses in quotes, such as \"127.0.0.1:3000\""))?;
    match upstream::socket_path(text) {
        Some(path) if !path.is_empty() => Some(format!("unix:{}", node.path(path)?.display())),
        _ => Some(text.to_owned()),
    }
}

fn health(node: &Node<'_>) -> Health {
    if let Some(path) = node.value().as_str() {
        return Health { path: path.to_owned(), ..Health::default() };
    }
    let table = node.table(HEALTH_KEYS);
    Health {
        path: table.or_default("path", Node::string),
        interval_ms: table.or_default("interval", Node::milliseconds),
        timeout_ms: table.or_default("timeout", Node::milliseconds),
        host: table.or_default("host", Node::string),
        status: table.or_default("status", Node::number),
        fails: table.or_default("fails", Node::number),
    }
}

fn tls(node: &Node<'_>) -> UpstreamTls {
    let table = node.table(TLS_KEYS);
    UpstreamTls { ca_pem: table.or_default("ca", ca), server_name: table.or_default("server_name", Node::string) }
}

/// A file's name, or the PEM itself, which is how `export` writes it.
fn ca(node: &Node<'_>) -> Option<String> {
    let text = node.string()?;
    if text.contains("-----BEGIN") {
        return Some(text);
    }
    let path = node.path(&text)?;
    let pem = certificate::read_pem(&path).inspect_err(|error| node.report(error)).ok()?;
    // An empty CA would mean the system's roots.
    if pem.is_empty() {
        node.report(format!("{} is empty", path.display()));
    }
    Some(pem)
}
