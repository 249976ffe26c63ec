//! Reads what is done for an app by the clock: its jobs, and the snapshots of its volumes.

use super::reader::{Node, Table};
use super::workload::words;
use crate::v1::{Job, Overlap, Routines, SnapshotRules};

const JOB_KEYS: &[&str] = &["command", "schedule", "timezone", "overlap", "timeout", "retries", "volumes"];
const SNAPSHOT_KEYS: &[&str] = &["every", "keep", "before", "pause"];

pub(super) fn read(app: &Table<'_>) -> Option<Routines> {
    let jobs = app.get("jobs").into_iter().flat_map(Node::named).map(|(name, node)| (name, job(&node)));
    let snapshots = volumes(app).filter_map(|(name, _, rules)| Some((name, rules?)));
    Some(Routines { jobs: jobs.collect(), snapshots: snapshots.collect() }).filter(|it| *it != Routines::default())
}

/// Each with its name and its path.
pub(super) fn volumes(app: &Table<'_>) -> impl Iterator<Item = (String, String, Option<SnapshotRules>)> {
    app.get("volumes").into_iter().flat_map(Node::named).map(|(name, node)| {
        if !node.value().is_table() {
            return (name, node.string().unwrap_or_default(), None);
        }
        let table = node.table(&["path", "snapshots"]);
        (name, table.or_default("path", Node::string), table.get("snapshots").map(snapshots))
    })
}

fn snapshots(node: &Node<'_>) -> SnapshotRules {
    if !node.value().is_table() {
        return SnapshotRules { every_ms: node.milliseconds().unwrap_or_default(), ..SnapshotRules::default() };
    }
    let table = node.table(SNAPSHOT_KEYS);
    let keep = |node: &Node<'_>| {
        let keep = node.number();
        if keep == Some(0) {
            node.report("`keep` is at least 1");
        }
        keep
    };
    SnapshotRules {
        every_ms: table.or_default("every", Node::milliseconds),
        keep: table.or_default("keep", keep),
        before: table.or_default("before", words),
        live: table.get("pause").and_then(Node::boolean) == Some(false),
    }
}

fn job(node: &Node<'_>) -> Job {
    let table = node.table(JOB_KEYS);
    Job {
        command: table.or_default("command", words),
        schedule: table.or_default("schedule", Node::string),
        timezone: table.or_default("timezone", Node::string),
        overlap: table.or_default("overlap", |node| node.word(Overlap::from_word, "forbid, replace or allow")).into(),
        timeout_ms: table.or_default("timeout", Node::milliseconds),
        retries: table.or_default("retries", Node::number),
        volumes: table.or_default("volumes", Node::boolean),
    }
}
