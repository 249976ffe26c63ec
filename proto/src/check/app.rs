//! The rules for one app.

use std::collections::HashSet;

use super::{Findings, default_to};
use crate::units::MAX_DURATION;
use crate::upstream::Upstream;
use crate::v1::{App, Files, Health, Protocol, UpstreamTls};
use crate::{certificate, host, name};

const MAX_UPSTREAMS: usize = 1024;
const MIN_INTERVAL_MS: u64 = 10;

pub(super) fn check(app: &mut App, findings: &mut Findings<'_>) {
    findings.rewrite("name", &mut app.name, name::parse);
    app.node = app.node.trim().to_owned();
    if !matches!(app.node.as_str(), "" | "*") {
        findings.rewrite("node", &mut app.node, name::parse_node);
    }
    super::workload::check(app, findings);
    super::policy::check(&mut app.policy, findings);
    if let Some((key, _)) = app.policy.iter().flat_map(|it| it.apps()).find(|(_, other)| *other == app.name) {
        findings.add(key, format!("`{key}` of an app names another app"));
    }
    if !app.upstreams.is_empty() {
        upstreams(app, findings);
    }
    let protocol = app.protocol();
    if let Some(health) = &mut app.health {
        check_health(health, protocol, findings);
    }
    if let Some(key) = app.policy.as_ref().and_then(|it| it.only_for_http()).filter(|_| !protocol.is_http()) {
        findings.add(key, format!("`{key}` needs to see HTTP requests, and this app speaks {}", protocol.word()));
    }
    // An agent's checks send no header.
    let is_asked = app.health.as_ref().is_some_and(|health| !health.path.is_empty());
    let can_be_told =
        if app.upstreams.is_empty() { protocol == Protocol::Tcp && !is_asked } else { protocol != Protocol::Udp };
    if app.proxy_protocol > 2 || (app.proxy_protocol > 0 && !can_be_told) {
        findings.add(
            "proxy_protocol",
            "`proxy_protocol` is v1 or v2, for a tcp app without `health.path` or for `upstreams` that are not udp",
        );
    }
    if let Some(files) = &mut app.files {
        check_files(files, findings);
        default_to(&mut app.protocol, Protocol::Http.into());
        if app.protocol() != Protocol::Http || app.health.is_some() {
            findings.add("files", "an app with `files` takes no `protocol` and no `health`");
        }
    }
    app.tls.take_if(|tls| **tls == UpstreamTls::default());
    if app.tls.is_some() && app.protocol() != Protocol::Https {
        findings.add("tls", "an app's `tls` says how its upstreams are verified, so it needs protocol = \"https\"");
    }
    if let Some(tls) = &mut app.tls {
        check_tls(tls, findings);
    }
}

fn upstreams(app: &mut App, findings: &mut Findings<'_>) {
    if app.upstreams.len() > MAX_UPSTREAMS {
        return findings.add("upstreams", format!("an app has at most {MAX_UPSTREAMS} upstreams"));
    }
    let Ok(declared) = Protocol::try_from(app.protocol) else {
        return findings.add("protocol", "unknown protocol: use http, h2c, https, tcp or udp");
    };
    let mut protocol = declared;
    let (mut seen, mut bare, mut unix) = (HashSet::new(), false, false);
    for (index, text) in app.upstreams.iter_mut().enumerate() {
        let field = format!("upstreams[{index}]");
        let (upstream, scheme) = match Upstream::parse(text) {
            Ok(parsed) => parsed,
            Err(error) => {
                findings.add(&field, error);
                continue;
            }
        };
        match (protocol, scheme) {
            (_, None) => bare = true,
            (Protocol::Unspecified, Some(scheme)) => protocol = scheme,
            // `http://` is also the scheme of cleartext HTTP/2.
            (_, Some(Protocol::Http)) if declared == Protocol::H2c => {}
            (_, Some(scheme)) if scheme == protocol => {}
            _ => findings.add(
                &field,
                format!("upstream {text:?} contradicts the app's protocol, {}: an app has one", protocol.word()),
            ),
        }
        unix |= matches!(upstream, Upstream::Unix(_));
        *text = upstream.to_string();
        if !seen.insert(upstream) {
            findings.add(&field, format!("upstream {text} is listed twice"));
        }
    }
    if bare && declared == Protocol::Unspecified && !matches!(protocol, Protocol::Unspecified | Protocol::Http) {
        let word = protocol.word();
        findings.add("upstreams", format!("only some upstreams say {word}://: set `protocol` for all of them"));
    }
    if unix && matches!(protocol, Protocol::Https | Protocol::Udp) {
        findings.add("upstreams", "a Unix socket is reached as a stream, without TLS: use protocol http, h2c or tcp");
    }
    default_to(&mut protocol, Protocol::Http);
    app.set_protocol(protocol);
}

fn check_files(files: &mut Files, findings: &mut Findings<'_>) {
    const MAX_PATH: usize = 4095;
    if !files.root.starts_with('/') || files.root.len() > MAX_PATH || files.root.contains(char::is_control) {
        findings.add("files", "`files` needs the path of a directory: as itself, or as `root` in a table");
    }
    default_to(&mut files.index, "index.html".to_owned());
    for (key, name) in [("index", &mut files.index), ("fallback", &mut files.fallback)] {
        *name = name.trim().trim_start_matches("./").trim_start_matches('/').to_owned();
        let is_plain = name.split('/').all(|part| !part.is_empty() && !part.starts_with('.'));
        if (!is_plain && (key == "index" || !name.is_empty()))
            || name.len() > MAX_PATH
            || name.contains(char::is_control)
        {
            findings.add(
                &format!("files.{key}"),
                format!("`{key}` names a file inside the directory, such as \"index.html\""),
            );
        }
    }
}

fn check_health(health: &mut Health, protocol: Protocol, findings: &mut Findings<'_>) {
    health.path = health.path.trim().to_owned();
    match [!health.path.is_empty(), health.tcp, !health.exec.is_empty()].into_iter().filter(|given| *given).count() {
        0 if protocol.is_http() => health.path.push('/'),
        0 => health.tcp = protocol == Protocol::Tcp,
        1 => {}
        _ => findings.add("health", "a health check has one of `path`, `tcp` and `exec`"),
    }
    default_to(&mut health.interval_ms, 5000);
    default_to(&mut health.timeout_ms, 2000);
    default_to(&mut health.fails, 2);
    if !(health.path.is_empty() || health.path.starts_with('/')) || !health.path.bytes().all(|b| b.is_ascii_graphic()) {
        findings.add("health.path", format!("health path {:?} must start with '/' and be URL-encoded", health.path));
    }
    let longest = MAX_DURATION.as_millis() as u64;
    if !(MIN_INTERVAL_MS..=longest).contains(&health.interval_ms) {
        findings.add("health.interval", format!("a health interval is from {MIN_INTERVAL_MS}ms to 3650d"));
    }
    if health.timeout_ms > longest {
        findings.add("health.timeout", "a health timeout is at most 3650d");
    }
    if health.status != 0 && !(200..600).contains(&health.status) {
        findings.add("health.status", format!("status {} is not from 200 to 599", health.status));
    }
    if !health.host.is_empty() {
        findings.rewrite("health.host", &mut health.host, host::parse_exact);
    }
}

fn check_tls(tls: &mut UpstreamTls, findings: &mut Findings<'_>) {
    if !tls.server_name.is_empty() {
        findings.rewrite("tls.server_name", &mut tls.server_name, host::parse_exact);
    }
    if tls.ca_pem.len() > certificate::MAX_PEM {
        findings.add("tls.ca", "the CA is larger than 1 MiB");
    } else if !tls.ca_pem.is_empty() {
        findings.rewrite("tls.ca", &mut tls.ca_pem, ca);
    }
}

pub(super) fn ca(pem: &str) -> Result<String, String> {
    let pem = certificate::blocks(pem, "CERTIFICATE");
    certificate::roots(&pem).map(|_| pem).map_err(|cause| format!("the CA {cause}"))
}
