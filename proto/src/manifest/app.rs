//! Reads an `[apps.NAME]` table.

use super::reader::{Node, Table};
use super::{policy, routines, workload};
use crate::v1::{App, Files, Health, Protocol, UpstreamTls};
use crate::{certificate, upstream};

pub(super) const KEYS: &[&str] = &[
    "upstreams",
    "image",
    "build",
    "command",
    "discovered",
    "files",
    "node",
    "protocol",
    "proxy_protocol",
    "health",
    "tls",
    "private",
    "owner",
    "args",
    "port",
    "env",
    "cpu",
    "memory",
    "directory",
    "init",
    "placement",
    "replicas",
    "sleep",
    "rollout",
    "volumes",
    "mounts",
    "jobs",
    "release_command",
];
const HEALTH_KEYS: &[&str] = &["path", "interval", "timeout", "host", "status", "fails", "tcp", "exec"];
const TLS_KEYS: &[&str] = &["ca", "server_name"];

pub(super) fn read(name: String, table: &Table<'_>) -> App {
    App {
        name,
        owner: table.or_default("owner", Node::string),
        upstreams: table.get("upstreams").map(Node::items).unwrap_or_default().iter().filter_map(upstream).collect(),
        node: table.or_default("node", Node::string),
        protocol: table
            .or_default("protocol", |node| node.word(Protocol::from_word, "http, h2c, https, tcp or udp"))
            .into(),
        health: table.get("health").map(health).map(Box::new),
        tls: table.get("tls").map(tls).map(Box::new),
        private: table.or_default("private", Node::boolean),
        workload: workload::workload(table).map(Box::new),
        discovered: table.or_default("discovered", Node::boolean),
        placement: table.or_default("placement", workload::labels),
        replicas: table.get("replicas").and_then(workload::replicas).map(Box::new),
        sleep: table.get("sleep").and_then(workload::sleep).map(Box::new),
        rollout: table.get("rollout").map(workload::rollout).map(Box::new),
        routines: routines::read(table).map(Box::new),
        policy: policy::read(table),
        files: table.get("files").map(files).map(Box::new),
        proxy_protocol: table.or_default("proxy_protocol", proxy_protocol),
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

fn files(node: &Node<'_>) -> Files {
    let root =
        |node: &Node<'_>| Some(node.path(&node.string().filter(|it| !it.trim().is_empty())?)?.display().to_string());
    if !node.value().is_table() {
        return Files { root: root(node).unwrap_or_default(), ..Files::default() };
    }
    let table = node.table(&["root", "index", "fallback"]);
    Files {
        root: table.or_default("root", root),
        index: table.or_default("index", Node::string),
        fallback: table.or_default("fallback", Node::string),
    }
}

fn proxy_protocol(node: &Node<'_>) -> Option<u32> {
    node.parse_text(&node.scalar()?, |word| match word.trim().to_ascii_lowercase().as_str() {
        "false" => Ok(0),
        "v1" | "1" => Ok(1),
        "v2" | "2" | "true" => Ok(2),
        _ => Err(format!("`proxy_protocol` can't be {word:?}: use \"v1\" or \"v2\"")),
    })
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
        tcp: table.or_default("tcp", Node::boolean),
        exec: table.or_default("exec", workload::words),
    }
}

fn tls(node: &Node<'_>) -> UpstreamTls {
    let table = node.table(TLS_KEYS);
    UpstreamTls { ca_pem: table.or_default("ca", ca), server_name: table.or_default("server_name", Node::string) }
}

/// A file's name, or the PEM itself, which is how `export` writes it.
pub(super) fn ca(node: &Node<'_>) -> Option<String> {
    let text = node.string()?;
    if text.contains("-----BEGIN") {
        return Some(text);
    }
    let path = node.file(&text)?;
    let pem = certificate::read_pem(&path).inspect_err(|error| node.report(error)).ok()?;
    // An empty CA would mean the system's roots.
    if pem.is_empty() {
        node.report(format!("{} is empty", path.display()));
    }
    Some(pem)
}
