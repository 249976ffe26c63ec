//! The rules for an app that the cluster runs or discovers.

use super::{Findings, default_to};
use crate::units::MAX_DURATION;
use crate::v1::{App, Protocol, Replicas, Sleep, Workload};
use crate::{image, name};

pub const MAX_REPLICAS: u32 = 1000;
/// Of a command, its arguments and its environment together.
const MAX_TEXT: usize = 128 << 10;
const MAX_LABELS: usize = 64;
const MAX_MONITORS: usize = 32;
const MAX_MONITOR_BODY: usize = 16 << 10;
/// The least that an engine takes.
const MIN_MEMORY: u64 = 6 << 20;
const MIN_CPU_MILLIS: u32 = 10;

pub(super) fn check(app: &mut App, findings: &mut Findings<'_>) {
    let sources = app.workload.iter().flat_map(|it| [!it.image.is_empty(), it.build.is_some(), it.is_command()]);
    if sources.chain([app.discovered, app.files.is_some(), !app.upstreams.is_empty()]).filter(|given| *given).count()
        != 1
    {
        let has = if app.upstreams.is_empty() && !app.is_managed() { "has no upstreams: it " } else { "" };
        let message = format!(
            "app {:?} {has}needs exactly one of `upstreams`, `image`, `build`, `command`, `files` and `discovered`",
            app.name
        );
        return findings.add("upstreams", message);
    }
    let for_own = [
        (
            "image",
            app.workload.as_ref().is_some_and(|it| it.image.is_empty() && it.build.is_none() && !it.is_command()),
        ),
        ("jobs", app.workload.is_none() && app.routines.is_some()),
        ("placement", app.workload.is_none() && !app.placement.is_empty()),
        ("replicas", app.workload.is_none() && app.replicas.is_some()),
        ("rollout", app.workload.is_none() && app.rollout.is_some()),
    ];
    if let Some((key, _)) = for_own.into_iter().find(|(_, is_misplaced)| *is_misplaced) {
        let keys = if key == "image" {
            "`port`, `args`, `env`, `volumes` and the like are".to_owned()
        } else {
            format!("`{key}` is")
        };
        return findings.add(key, format!("{keys} for an app with an `image`, a `build` or a `command`"));
    }
    if !app.is_managed() {
        if app.sleep.is_some() || app.health.as_ref().is_some_and(|health| !health.exec.is_empty()) {
            let key = if app.sleep.is_some() { "sleep" } else { "health" };
            findings.add(key, "`sleep` and `health.exec` are for an app with an `image`, a `command` or `discovered`");
        }
        return;
    }

    default_to(&mut app.protocol, Protocol::Http.into());
    if !matches!(Protocol::try_from(app.protocol), Ok(Protocol::Http | Protocol::H2c | Protocol::Tcp | Protocol::Udp)) {
        findings.add("protocol", "only its own node reaches such an app, so its protocol is http, h2c, tcp or udp");
    }
    if app.node == "*" || (app.discovered && !app.node.is_empty()) {
        findings.add("node", "`node` names the one node that runs an `image` or a `command`: see `placement`");
    }
    if app.discovered && app.health.as_ref().is_some_and(|health| !health.exec.is_empty()) {
        findings.add("health", "nothing is run in somebody else's container: check it by `path` or `tcp`");
    }
    if app.placement.len() > MAX_LABELS {
        findings.add("placement", format!("a placement has at most {MAX_LABELS} labels"));
    }
    for (mut label, mut value) in std::mem::take(&mut app.placement).into_iter().take(MAX_LABELS) {
        [&mut label, &mut value].into_iter().for_each(|text| findings.rewrite("placement", text, name::parse_node));
        app.placement.insert(label, value);
    }
    app.sleep.iter_mut().for_each(|sleep| check_sleep(sleep, findings));
    if let Some(workload) = &mut app.workload {
        check_workload(workload, findings);
        app.replicas.iter_mut().for_each(|replicas| check_replicas(replicas, workload, app.sleep.is_some(), findings));
        if workload.port == Some(0) && (app.sleep.is_some() || app.health.as_ref().is_some_and(|it| it.exec.is_empty()))
        {
            findings.add(
                "port",
                "an app without a port gets no requests, so it can't sleep, and is checked only by `health.exec`",
            );
        }
    }
    super::volume::check(app, findings);
    super::job::check(app, findings);
    if let Some(rules) = &mut app.rollout {
        [&mut rules.timeout_ms, &mut rules.drain_ms, &mut rules.keep_ms].into_iter().for_each(bound);
    }
}

/// The API can give what a manifest can't.
pub(super) fn bound(ms: &mut u64) {
    *ms = (*ms).min(MAX_DURATION.as_millis() as u64);
}

fn check_workload(it: &mut Workload, findings: &mut Findings<'_>) {
    (it.health, it.protocol) = (None, 0);
    if !it.is_command() {
        match &mut it.build {
            Some(build) => super::build::check(build, findings),
            None => findings.rewrite("image", &mut it.image, image::parse),
        }
        if !it.directory.is_empty() {
            findings.add("directory", "`directory` is where a `command` runs");
        }
    } else if it.command[0].trim().is_empty() {
        findings.add("command", "a command starts with its program");
    }
    if let Some(fault) =
        Some(&it.release_command).filter(|it| !it.is_empty()).and_then(|it| super::job::command_fault(it))
    {
        findings.add("release_command", fault);
    }
    if it.port.is_some_and(|port| port > u16::MAX.into()) {
        findings.add("port", "a port is from 1 to 65535");
    }
    it.secrets.values_mut().for_each(|secret| findings.rewrite("env", secret, name::parse_secret));
    if let Some(name) = it.secrets.keys().find(|name| *name == "PORT" || it.env.contains_key(*name)) {
        findings.add("env", format!("${name} has a value already, so it can't be a secret"));
    }
    let names = || it.env.keys().chain(it.secrets.keys());
    let texts = || it.command.iter().chain(&it.args).chain(names()).chain(it.env.values()).chain([&it.directory]);
    if texts().map(String::len).sum::<usize>() > MAX_TEXT || texts().any(|text| text.contains('\0')) {
        findings.add("env", "the command, `args` and `env` together are at most 128 KiB, and hold no NUL");
    }
    for name in names().filter(|name| name.is_empty() || name.contains(|c: char| c == '=' || !c.is_ascii_graphic())) {
        findings.add("env", format!("{name:?} is not the name of a variable"));
    }
    if it.env.get("PORT").is_some_and(|given| it.port.is_none_or(|port| port.to_string() != *given)) {
        findings.add("env", "$PORT is set from the key `port`: give it there");
    }
    if (1..MIN_MEMORY).contains(&it.memory_bytes) || it.memory_bytes > 1 << 50 {
        findings.add("memory", "a memory limit is from 6MiB to 1PiB");
    }
    if (1..MIN_CPU_MILLIS).contains(&it.cpu_millis) {
        findings.add("cpu", "a CPU limit is at least 0.01 cores");
    }
}

fn check_replicas(it: &mut Replicas, workload: &Workload, sleeps: bool, findings: &mut Findings<'_>) {
    let has_target = [it.concurrency, it.rps, it.cpu, it.memory] != [0; 4];
    if it.is_automatic() {
        default_to(&mut it.down_after_ms, 300_000);
        bound(&mut it.down_after_ms);
        // A sleeping replica is as good as none.
        it.min = it.min.max(sleeps.into());
    }
    let fault = if it.min > it.max || it.max > MAX_REPLICAS {
        format!("replicas need min <= max <= {MAX_REPLICAS}")
    } else if it.is_automatic() && !has_target {
        "a range of replicas needs a target: `concurrency`, `rps`, `cpu` or `memory`".to_owned()
    } else if it.is_automatic() && it.min == 0 {
        "an app scales to zero by `sleep`: set that, or min = 1".to_owned()
    } else if it.memory > 0 && workload.memory_bytes == 0 {
        "`replicas.memory` is a percentage of the app's `memory`, which is not set".to_owned()
    } else {
        return;
    };
    findings.add("replicas", fault);
}

fn check_sleep(it: &mut Sleep, findings: &mut Findings<'_>) {
    default_to(
        &mut it.after_ms,
        Some(it.stop_after_ms).filter(|ms| *ms > 0).unwrap_or(u64::MAX).min(Sleep::DEFAULT_AFTER_MS),
    );
    default_to(&mut it.stop_after_ms, it.after_ms.saturating_mul(2).max(Sleep::DEFAULT_STOP_MS));
    default_to(&mut it.reclaim_after_ms, Sleep::DEFAULT_RECLAIM_MS);
    [&mut it.after_ms, &mut it.stop_after_ms, &mut it.reclaim_after_ms].into_iter().for_each(bound);
    if (1..it.after_ms).contains(&it.stop_after_ms) {
        findings.add("sleep.stop_after", "`stop_after` counts from the last activity too, so it is at least `after`");
    }
    if it.monitors.len() > MAX_MONITORS {
        return findings.add("sleep.monitors", format!("an app has at most {MAX_MONITORS} monitors"));
    }
    for monitor in &mut it.monitors {
        default_to(&mut monitor.status, 200);
        (monitor.path, monitor.user_agent) =
            (monitor.path.trim().to_owned(), monitor.user_agent.trim().to_ascii_lowercase());
        let fault = if monitor.path.is_empty() && monitor.user_agent.is_empty() {
            "a monitor needs a `path`, a `user_agent` or both"
        } else if !monitor.path.is_empty() && !monitor.path.starts_with('/') {
            "a monitor's path starts with '/'"
        } else if !(200..600).contains(&monitor.status)
            || (matches!(monitor.status, 204 | 205 | 304) && !monitor.body.is_empty())
        {
            "a monitor's status is from 200 to 599, and one that can have its body"
        } else if monitor.body.len() > MAX_MONITOR_BODY {
            "a monitor's body is at most 16 KiB"
        } else {
            continue;
        };
        findings.add("sleep.monitors", fault);
    }
}
