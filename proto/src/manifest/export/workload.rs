//! Writes the keys of an app that the cluster runs.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::{Fields, exact_size};
use crate::v1::{App, Build, Job, Monitor, Overlap, SnapshotRules};

pub(super) fn fields(app: &App) -> Fields {
    let it = app.workload.as_deref().cloned().unwrap_or_default();
    let routines = app.routines.as_deref().cloned().unwrap_or_default();
    let mut env: Table = it.env.into_iter().map(|(name, value)| (name, value.into())).collect();
    env.extend(it.secrets.into_iter().map(|(name, secret)| (name, Fields::default().with("secret", secret).0.into())));
    let replicas = app.replicas.as_ref().map(|it| {
        let bounds = Fields::default().with("min", it.min).with("max", it.max);
        let targets = [("concurrency", it.concurrency), ("rps", it.rps), ("cpu", it.cpu), ("memory", it.memory)];
        targets
            .into_iter()
            .fold(bounds, |fields, (key, target)| fields.when(target > 0, key, target))
            .time("down_after", it.down_after_ms)
    });
    let sleep = app.sleep.as_ref().map(|it| {
        let monitor = |it: &Monitor| {
            Fields::default()
                .text("path", &it.path)
                .text("user_agent", &it.user_agent)
                .with("status", it.status)
                .text("body", &it.body)
                .0
        };
        Fields::default()
            .time("after", it.after_ms)
            .time("stop_after", it.stop_after_ms)
            .time("reclaim_after", it.reclaim_after_ms)
            .when(it.waiting_page, "waiting_page", true)
            .when(!it.monitors.is_empty(), "monitors", it.monitors.iter().map(monitor).collect::<Vec<_>>())
    });
    let rollout = app
        .rollout
        .as_ref()
        .map(|it| Fields::default().time("timeout", it.timeout_ms).time("drain", it.drain_ms).time("keep", it.keep_ms));
    Fields::default()
        .text("image", &it.image)
        .table("build", it.build.as_deref().map(build))
        .list("command", &it.command)
        .when(app.discovered, "discovered", true)
        .list("args", &it.args)
        .text("directory", &it.directory)
        .when(it.port.is_some(), "port", it.port.filter(|port| *port > 0).map_or(Value::from(false), Value::from))
        .when(!env.is_empty(), "env", env)
        .when(it.cpu_millis > 0, "cpu", f64::from(it.cpu_millis) / 1000.0)
        .when(it.memory_bytes > 0, "memory", exact_size(it.memory_bytes))
        .when(it.no_init, "init", false)
        .when(!app.placement.is_empty(), "placement", app.placement.clone())
        .table("replicas", replicas)
        .table("sleep", sleep)
        .table("rollout", rollout)
        .list("release_command", &it.release_command)
        .table("volumes", named(&it.volumes, |name, path| volume(path, routines.snapshots.get(name))))
        .list("mounts", &it.mounts)
        .table("jobs", named(&routines.jobs, |_, it| job(it).0.into()))
}

fn named<T>(items: &BTreeMap<String, T>, value: impl Fn(&String, &T) -> Value) -> Option<Fields> {
    (!items.is_empty()).then(|| Fields(items.iter().map(|(name, it)| (name.clone(), value(name, it))).collect()))
}

fn build(it: &Build) -> Fields {
    Fields::default()
        .text("source", &it.source)
        .text("git", &it.git)
        .text("ref", &it.r#ref)
        .text("context", &it.context)
        .when(it.dockerfile != Build::DOCKERFILE, "dockerfile", &*it.dockerfile)
        .text("target", &it.target)
        .pairs("args", &it.args)
}

fn volume(path: &str, rules: Option<&SnapshotRules>) -> Value {
    let Some(SnapshotRules { every_ms, keep, before, live }) = rules else { return path.into() };
    let rules = Fields::default().time("every", *every_ms).with("keep", *keep).list("before", before);
    Fields::default().text("path", path).table("snapshots", Some(rules.when(*live, "pause", false))).0.into()
}

fn job(it: &Job) -> Fields {
    Fields::default()
        .list("command", &it.command)
        .text("schedule", &it.schedule)
        .text("timezone", &it.timezone)
        .when(it.overlap() != Overlap::Forbid, "overlap", it.overlap().word())
        .time("timeout", it.timeout_ms)
        .when(it.retries > 0, "retries", it.retries)
        .when(it.volumes, "volumes", true)
}
