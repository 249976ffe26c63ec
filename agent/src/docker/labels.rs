//! Labels: those that mark what this node has made, and those by which others' containers ask for routes.

use std::collections::HashMap;

use bollard::models::{ContainerSummary, ContainerSummaryStateEnum, PortSummaryTypeEnum};
use zarpa_proto::host::HostPattern;
use zarpa_proto::name::{self, DEFAULT_ENVIRONMENT, DEFAULT_PROJECT};
use zarpa_proto::units::parse_duration;
use zarpa_proto::v1::{Found, TlsMode};
use zarpa_proto::{check, path};

use super::built::BUILDS;
use crate::Config;
use crate::runtime::Rights;

const MADE_BY: &str = "zarpa.made-by";
const KNOWN: [&str; 9] = ["host", "port", "path", "tls", "sleep", "app", "project", "environment", "node"];
const MAX_FOUND: usize = 2000;
const MAX_HOSTS: usize = 100;

pub(super) type Labels = HashMap<String, String>;

/// With `more`, each under `zarpa.`.
pub(super) fn of_own(config: &Config, more: &[(&str, &str)]) -> Labels {
    let node = format!("{:016x}", config.node_id);
    let marks = [("cluster", config.cluster_id.as_str()), (MADE_BY.trim_start_matches("zarpa."), &node)];
    marks.iter().chain(more).map(|(label, value)| (format!("zarpa.{label}"), (*value).to_owned())).collect()
}

pub(super) fn is_made_by(labels: &Labels, config: &Config) -> bool {
    of_own(config, &[]).iter().all(|(label, value)| labels.get(label) == Some(value))
}

fn get<'a>(labels: &'a Labels, label: &str) -> Option<&'a str> {
    labels.get(&format!("zarpa.{label}")).map(|value| value.trim()).filter(|value| !value.is_empty())
}

pub(super) fn ask_for_routes(labels: &Labels) -> bool {
    !labels.contains_key(MADE_BY) && labels.keys().any(|label| label.starts_with("zarpa."))
}

pub(super) fn rights(labels: &Labels) -> Result<Rights, String> {
    match get(labels, "sleep").map(str::to_ascii_lowercase).as_deref() {
        None | Some("false" | "off") => Ok(Rights::None),
        Some("true" | "on") => Ok(Rights::Pause(None)),
        Some(after) => parse_duration(after)
            .map(|it| Rights::Pause(Some(it.as_millis() as u64)))
            .map_err(|it| format!("zarpa.sleep: {it}")),
    }
}

/// The label's, or else the only one that it exposes.
pub(super) fn port(labels: &Labels, mut exposed: Vec<u16>) -> Result<u16, String> {
    exposed.sort_unstable();
    exposed.dedup();
    match (get(labels, "port"), &exposed[..]) {
        (Some(port), _) => {
            port.parse().ok().filter(|port| *port > 0).ok_or_else(|| format!("zarpa.port: {port:?} is not a port"))
        }
        (None, [only]) => Ok(*only),
        (None, _) => Err(format!("it exposes {} ports: say which to use with zarpa.port", exposed.len())),
    }
}

/// Oldest first, so that a newcomer never takes a route from another.
pub(super) fn found(containers: &[ContainerSummary], node: &str) -> Vec<Found> {
    use ContainerSummaryStateEnum::{PAUSED, RUNNING};
    // The steps of a build have whatever labels its Dockerfile says.
    let is_step = |it: &ContainerSummary| {
        it.host_config.iter().flat_map(|it| &it.network_mode).any(|name| name.contains(&format!("-{BUILDS}-")))
    };
    let mut up: Vec<_> =
        containers.iter().filter(|it| matches!(it.state, Some(RUNNING | PAUSED)) && !is_step(it)).collect();
    up.sort_by_key(|it| (it.created, &it.id));
    let describe = |container: &ContainerSummary| {
        let is_for_here = |labels: &&Labels| {
            ask_for_routes(labels) && get(labels, "node").is_none_or(|it| it.eq_ignore_ascii_case(node))
        };
        let labels = container.labels.as_ref().filter(is_for_here)?;
        let name = container.names.iter().flatten().next()?.trim_start_matches('/').to_owned();
        let read = read(labels, &name, container)
            .unwrap_or_else(|fault| Found { fault: fault.chars().take(300).collect(), ..Found::default() });
        Some(Found { container: container.id.clone()?, name, ..read })
    };
    up.into_iter().filter_map(describe).take(MAX_FOUND).collect()
}

fn read(labels: &Labels, container_name: &str, container: &ContainerSummary) -> Result<Found, String> {
    fn at<E: std::fmt::Display>(label: &str) -> impl Fn(E) -> String {
        move |error| format!("zarpa.{label}: {error}")
    }
    if let Some(unknown) =
        labels.keys().filter_map(|label| label.strip_prefix("zarpa.")).filter(|it| !KNOWN.contains(it)).min()
    {
        let near = name::nearest(unknown, KNOWN).map(|near| format!(": did you mean zarpa.{near}?"));
        return Err(format!("unknown label zarpa.{unknown}{}", near.unwrap_or_default()));
    }
    let hosts: Vec<_> =
        get(labels, "host").unwrap_or_default().split([',', ' ', '\n']).filter(|host| !host.is_empty()).collect();
    if hosts.len() > MAX_HOSTS || (hosts.is_empty() && get(labels, "app").is_none()) {
        return Err(format!("it needs zarpa.host, with up to {MAX_HOSTS} hosts, or zarpa.app"));
    }
    let exposed = container.ports.iter().flatten().filter(|it| it.typ == Some(PortSummaryTypeEnum::TCP));
    port(labels, exposed.map(|it| it.private_port).collect())?;
    rights(labels)?;
    let tls = match get(labels, "tls").unwrap_or("auto") {
        "true" => TlsMode::Auto,
        "false" => TlsMode::Off,
        word => TlsMode::from_word(word)
            .filter(|mode| *mode != TlsMode::Passthrough)
            .ok_or_else(|| format!("zarpa.tls: {word:?} is not auto, internal or off"))?,
    };
    // Compose's replicas of one service are one app, and another project's service of that name is another.
    let service =
        ["project", "service"].map(|label| labels.get(&format!("com.docker.compose.{label}")).map(String::as_str));
    let unnamed = service[0]
        .zip(service[1])
        .map_or_else(|| container_name.to_owned(), |(project, service)| format!("{project}-{service}"));
    Ok(Found {
        project: check::name_or(get(labels, "project").unwrap_or_default(), DEFAULT_PROJECT).map_err(at("project"))?,
        environment: check::name_or(get(labels, "environment").unwrap_or_default(), DEFAULT_ENVIRONMENT)
            .map_err(at("environment"))?,
        app: name::parse(get(labels, "app").unwrap_or(&unnamed.replace('.', "-"))).map_err(at("app"))?,
        hosts: hosts
            .into_iter()
            .map(|host| HostPattern::parse(host).map(String::from))
            .collect::<Result<_, _>>()
            .map_err(at("host"))?,
        path: path::parse_prefix(get(labels, "path").unwrap_or_default()).map_err(at("path"))?,
        tls: tls.word().to_owned(),
        ..Found::default()
    })
}

/// Each line is a label, as `NAME=VALUE`. A container is served with names that can be stored, or is told why not.
#[cfg(feature = "fuzzing")]
pub fn fuzz_labels(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let labels = text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into()));
    let container = ContainerSummary {
        id: Some("id".into()),
        names: Some(vec!["/name".into()]),
        labels: Some(labels.collect()),
        state: Some(ContainerSummaryStateEnum::RUNNING),
        ..ContainerSummary::default()
    };
    for it in found(&[container], "n1").into_iter().filter(|it| it.fault.is_empty()) {
        assert!([it.project, it.environment, it.app].iter().all(|it| name::parse(it).is_ok_and(|own| own == *it)));
        assert!(it.hosts.iter().all(|host| HostPattern::parse(host).is_ok()) && path::parse_prefix(&it.path).is_ok());
    }
}
