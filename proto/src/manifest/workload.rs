//! Reads the keys of an app that the cluster runs.

use std::collections::BTreeMap;

use toml::de::DeValue;

use super::reader::{Node, Table};
use super::{build, routines};
use crate::v1::{Monitor, Replicas, RolloutRules, Sleep, Workload};
use crate::{name, units};

const WORKLOAD_KEYS: &[&str] = &[
    "image",
    "build",
    "command",
    "args",
    "port",
    "env",
    "cpu",
    "memory",
    "directory",
    "init",
    "volumes",
    "mounts",
    "release_command",
];
const REPLICAS_KEYS: &[&str] = &["min", "max", "concurrency", "rps", "cpu", "memory", "down_after"];
const SLEEP_KEYS: &[&str] = &["after", "stop_after", "reclaim_after", "waiting_page", "monitors"];
const MONITOR_KEYS: &[&str] = &["path", "user_agent", "status", "body"];
const ROLLOUT_KEYS: &[&str] = &["timeout", "drain", "keep"];

pub(super) fn workload(table: &Table<'_>) -> Option<Workload> {
    WORKLOAD_KEYS.iter().find_map(|key| table.get(key))?;
    let directory = match (table.string("directory"), table.get("command")) {
        (None, None) => None,
        (directory, _) => table.node().path(directory.as_deref().unwrap_or(".")),
    };
    let (env, secrets) = table.or_default("env", variables);
    Some(Workload {
        image: table.or_default("image", Node::string),
        command: table.or_default("command", words),
        args: table.or_default("args", words),
        port: table
            .get("port")
            .and_then(|node| if node.value().as_bool() == Some(false) { Some(0) } else { node.number() }),
        env,
        secrets,
        cpu_millis: table.or_default("cpu", cores),
        memory_bytes: table.or_default("memory", size),
        directory: directory.map(|path| path.display().to_string()).unwrap_or_default(),
        no_init: table.get("init").and_then(Node::boolean) == Some(false),
        build: table.get("build").map(build::read).map(Box::new),
        volumes: routines::volumes(table).map(|(name, path, _)| (name, path)).collect(),
        mounts: table.get("mounts").map(Node::items).unwrap_or_default().iter().filter_map(mount).collect(),
        release_command: table.or_default("release_command", words),
        ..Workload::default()
    })
}

fn mount(node: &Node<'_>) -> Option<String> {
    let text = node.string()?;
    match text.trim().split_once(':').filter(|(source, _)| source.starts_with('.')) {
        Some((source, rest)) => Some(format!("{}:{rest}", node.path(source)?.display())),
        None => Some(text),
    }
}

/// No shell splits it, so a lone string with spaces is most likely a slip.
pub(super) fn words(node: &Node<'_>) -> Option<Vec<String>> {
    if node.value().as_str().is_some_and(|text| text.trim().contains(' ')) {
        return node.expected("a list with each word in quotes of its own");
    }
    Some(node.items().iter().filter_map(Node::scalar).collect())
}

/// Those with a value, and those with the name of a secret.
fn variables(node: &Node<'_>) -> Option<(BTreeMap<String, String>, BTreeMap<String, String>)> {
    let secret = |node: &Node<'_>| match node.table(&["secret"]).get("secret") {
        Some(named) => named.parse_text(&named.string()?, name::parse_secret),
        None => node.expected("a string, or { secret = \"NAME\" }"),
    };
    let (secrets, plain): (Vec<_>, Vec<_>) =
        node.entries_as_spelled().into_iter().partition(|(_, node)| node.value().as_table().is_some());
    Some((
        plain.into_iter().filter_map(|(name, node)| Some((name, node.scalar()?))).collect(),
        secrets.into_iter().filter_map(|(name, node)| Some((name, secret(&node)?))).collect(),
    ))
}

pub(super) fn labels(node: &Node<'_>) -> Option<BTreeMap<String, String>> {
    Some(node.entries().into_iter().filter_map(|(label, node)| Some((label, node.scalar()?))).collect())
}

fn cores(node: &Node<'_>) -> Option<u32> {
    node.parse_text(&node.scalar()?, |text| {
        let (number, scale) = text.trim().strip_suffix('m').map_or((text.trim(), 1000.0), |millis| (millis, 1.0));
        let millis =
            number.parse::<f64>().ok().map(|number| (number * scale).round()).filter(|it| (1.0..1e7).contains(it));
        millis.map(|millis| millis as u32).ok_or("`cpu` is a number of cores, such as 0.5")
    })
}

fn size(node: &Node<'_>) -> Option<u64> {
    let text = node.value().as_str().or_else(|| node.expected("a size with its unit, such as \"256MiB\""))?;
    node.parse_text(text, units::parse_size).map(|size| size as u64)
}

pub(super) fn replicas(node: &Node<'_>) -> Option<Replicas> {
    if node.value().as_table().is_none() {
        return node.number().map(|count| Replicas { min: count, max: count, ..Replicas::default() });
    }
    let table = node.table(REPLICAS_KEYS);
    let min = table.get("min").and_then(Node::number).unwrap_or(1);
    Some(Replicas {
        min,
        max: table.get("max").and_then(Node::number).unwrap_or(min),
        concurrency: table.or_default("concurrency", Node::number),
        rps: table.or_default("rps", Node::number),
        cpu: table.or_default("cpu", Node::number),
        memory: table.or_default("memory", Node::number),
        down_after_ms: table.or_default("down_after", Node::milliseconds),
    })
}

pub(super) fn sleep(node: &Node<'_>) -> Option<Sleep> {
    let table = match node.value() {
        DeValue::Boolean(sleeps) => return sleeps.then(Sleep::default),
        DeValue::Table(_) => node.table(SLEEP_KEYS),
        _ => return Some(Sleep { after_ms: node.milliseconds()?, ..Sleep::default() }),
    };
    Some(Sleep {
        after_ms: table.or_default("after", Node::milliseconds),
        stop_after_ms: table.or_default("stop_after", Node::milliseconds),
        reclaim_after_ms: table.or_default("reclaim_after", Node::milliseconds),
        waiting_page: table.or_default("waiting_page", Node::boolean),
        monitors: table.get("monitors").map(Node::items).unwrap_or_default().iter().map(monitor).collect(),
    })
}

fn monitor(node: &Node<'_>) -> Monitor {
    if let Some(path) = node.value().as_str() {
        return Monitor { path: path.to_owned(), ..Monitor::default() };
    }
    let table = node.table(MONITOR_KEYS);
    Monitor {
        path: table.or_default("path", Node::string),
        user_agent: table.or_default("user_agent", Node::string),
        status: table.or_default("status", Node::number),
        body: table.or_default("body", Node::string),
    }
}

pub(super) fn rollout(node: &Node<'_>) -> RolloutRules {
    let table = node.table(ROLLOUT_KEYS);
    let [timeout_ms, drain_ms, keep_ms] =
        ["timeout", "drain", "keep"].map(|key| table.or_default(key, Node::milliseconds));
    RolloutRules { timeout_ms, drain_ms, keep_ms }
}
