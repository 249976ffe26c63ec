//! The rules for what an app mounts.

use std::collections::HashSet;

use super::workload::bound;
use super::{Findings, default_to, inner_path, job};
use crate::name;
use crate::v1::{App, SnapshotRules};

const MAX_MOUNTS: usize = 16;
const MIN_EVERY_MS: u64 = 1000;

pub(super) fn check(app: &mut App, findings: &mut Findings<'_>) {
    let Some(workload) = &mut app.workload else { return };
    let (count, key) = (
        workload.volumes.len() + workload.mounts.len(),
        if workload.volumes.is_empty() { "mounts" } else { "volumes" },
    );
    if count > MAX_MOUNTS {
        return findings.add(key, format!("an app has at most {MAX_MOUNTS} volumes and mounts"));
    } else if count > 0 && workload.is_command() {
        return findings.add(key, format!("`{key}` is for a container: a command has its node's files"));
    } else if !workload.volumes.is_empty() && app.replicas.as_ref().is_some_and(|it| it.max > 1) {
        findings
            .add("replicas", "only one instance writes to a volume, so an app with `volumes` has at most one replica");
    }
    for (mut name, mut path) in std::mem::take(&mut workload.volumes) {
        let place = format!("volumes.{name}");
        findings.rewrite(&place, &mut name, name::parse);
        findings.rewrite(&place, &mut path, target);
        workload.volumes.insert(name, path);
    }
    findings.rewrite_each("mounts", &mut workload.mounts, mount);
    let (mut seen, bound_at) = (HashSet::new(), workload.mounts.iter().filter_map(|it| it.split(':').nth(1)));
    if let Some(path) = workload.volumes.values().map(String::as_str).chain(bound_at).find(|it| !seen.insert(*it)) {
        findings.add(key, format!("two things are mounted at {path}"));
    }
    for (name, rules) in app.routines.iter_mut().flat_map(|it| &mut it.snapshots) {
        default_to(&mut rules.keep, SnapshotRules::DEFAULT_KEEP);
        bound(&mut rules.every_ms);
        let fault = if !workload.volumes.contains_key(name) {
            Some("the app has no such volume")
        } else if (1..MIN_EVERY_MS).contains(&rules.every_ms) {
            Some("snapshots are at least 1s apart")
        } else {
            Some(&rules.before).filter(|it| !it.is_empty()).and_then(|it| job::command_fault(it))
        };
        fault.into_iter().for_each(|fault| findings.add(&format!("volumes.{name}.snapshots"), fault));
    }
}

fn absolute(text: &str) -> Result<String, String> {
    let refuse = || format!("{text:?} is not an absolute path without `..`");
    let inner = text.trim().strip_prefix('/').ok_or_else(refuse)?.trim_start_matches('/');
    inner_path(inner).map(|path| format!("/{path}")).map_err(|_| refuse())
}

fn target(text: &str) -> Result<String, String> {
    Some(absolute(text)?).filter(|path| path != "/").ok_or_else(|| "nothing can be mounted at /".to_owned())
}

fn mount(text: &str) -> Result<String, String> {
    match text.split(':').collect::<Vec<_>>()[..] {
        [source, at] | [source, at, "rw"] => Ok(format!("{}:{}", absolute(source)?, target(at)?)),
        [source, at, "ro"] => Ok(format!("{}:{}:ro", absolute(source)?, target(at)?)),
        _ => Err(format!("{text:?} is not a mount: write it as in \"/srv/media:/media\", with \":ro\" if need be")),
    }
}
