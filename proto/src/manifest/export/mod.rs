//! Writes stored objects as a manifest that applies again without a change.

mod policy;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::Duration;

use toml::{Table, Value};

use crate::name::RESERVED_OWNERS;
use crate::units::format_duration;
use crate::v1::route::Action;
use crate::v1::{App, Manifest, Protocol, Route, TlsMode};

/// Where one manifest owns everything, the result takes its name; otherwise each object names its owner.
pub fn export(manifest: &Manifest) -> String {
    let apps = manifest.apps.iter().map(|app| app.owner.as_str());
    let ports = manifest.ports.iter().map(|port| port.owner.as_str());
    let mut owners: BTreeSet<_> =
        apps.chain(ports).chain(manifest.routes.iter().map(|route| route.owner.as_str())).collect();
    let name = owners.pop_first().filter(|owner| owners.is_empty() && !RESERVED_OWNERS.contains(owner));

    let mut text = String::new();
    let top = Fields::default().text("project", &manifest.project).text("environment", &manifest.environment);
    top.text("name", name.unwrap_or_default()).write(&mut text);
    for app in &manifest.apps {
        let _ = write!(text, "\n[apps.{}]\n", app.name);
        app_fields(app).policy(app.policy.as_deref()).when(name.is_none(), "owner", &*app.owner).write(&mut text);
    }
    for route in &manifest.routes {
        text.push_str("\n[[routes]]\n");
        route_fields(route)
            .policy(route.policy.as_deref())
            .when(name.is_none(), "owner", &*route.owner)
            .write(&mut text);
    }
    for port in &manifest.ports {
        text.push_str("\n[[ports]]\n");
        let fields = Fields::default().text("listen", &port.listen).text("app", &port.app);
        fields.when(port.keep_port, "keep_port", true).when(name.is_none(), "owner", &*port.owner).write(&mut text);
    }
    text
}

fn duration(ms: u64) -> String {
    format_duration(Duration::from_millis(ms))
}

fn exact_size(bytes: u64) -> String {
    let (size, unit) = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1_000_000, "MB")]
        .into_iter()
        .find(|(size, _)| bytes.is_multiple_of(*size))
        .unwrap_or((1, "B"));
    format!("{}{unit}", bytes / size)
}

fn app_fields(app: &App) -> Fields {
    let health = app.health.as_ref().map(|health| {
        Fields::default()
            .text("path", &health.path)
            .when(health.tcp, "tcp", true)
            .list("exec", &health.exec)
            .with("interval", duration(health.interval_ms))
            .with("timeout", duration(health.timeout_ms))
            .text("host", &health.host)
            .when(health.status != 0, "status", health.status)
            .with("fails", health.fails)
    });
    let tls =
        app.tls.as_ref().map(|tls| Fields::default().text("server_name", &tls.server_name).text("ca", &tls.ca_pem));
    let files = app
        .files
        .as_ref()
        .map(|it| Fields::default().text("root", &it.root).text("index", &it.index).text("fallback", &it.fallback));
    workload::fields(app)
        .table("files", files)
        .list("upstreams", &app.upstreams)
        .text("node", &app.node)
        .when(app.protocol() != Protocol::Http, "protocol", app.protocol().word())
        .when(app.proxy_protocol > 0, "proxy_protocol", format!("v{}", app.proxy_protocol))
        .table("health", health)
        .table("tls", tls)
        .when(app.private, "private", true)
}

fn route_fields(route: &Route) -> Fields {
    let fields = Fields::default().text("host", &route.host).when(route.path != "/", "path", &*route.path);
    let fields = match &route.action {
        Some(Action::App(app)) => fields.text("app", app),
        Some(Action::Split(split)) => fields.with("split", split.weights.clone()),
        Some(Action::Redirect(redirect)) => {
            let table = Fields::default().text("to", &redirect.to).with("status", redirect.status);
            fields.table("redirect", Some(table.with("keep_path", redirect.keep_path())))
        }
        Some(Action::Respond(respond)) => {
            let table = Fields::default().with("status", respond.status).text("body", &respond.body);
            fields.table("respond", Some(table.when(!respond.headers.is_empty(), "headers", respond.headers.clone())))
        }
        Some(Action::Like(like)) => fields.text("like", &like.host),
        None => fields,
    };
    fields
        .table(
            "match",
            route.conditions.as_ref().map(|it| {
                Fields::default()
                    .list("method", &it.methods)
                    .pairs("header", &it.headers)
                    .pairs("query", &it.query)
                    .pairs("cookie", &it.cookies)
            }),
        )
        .when(route.strip_prefix, "strip_prefix", true)
        .table("rewrite", route.rewrite.as_ref().map(|it| Fields::default().text("from", &it.from).text("to", &it.to)))
        .when(matches!(route.tls(), TlsMode::Internal | TlsMode::Off | TlsMode::Passthrough), "tls", route.tls().word())
        .table("tls", route.certificate_id().map(|id| Fields::default().text("stored", id)))
        .table("tls", (!route.ask.is_empty()).then(|| Fields::default().text("ask", &route.ask)))
        .when(route.shared, "shared", true)
}

/// The keys of one table, in the order of the manual.
#[derive(Default)]
struct Fields(Table);

impl Fields {
    fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0.insert(key.to_owned(), value.into());
        self
    }

    fn when(self, wanted: bool, key: &str, value: impl Into<Value>) -> Self {
        if wanted { self.with(key, value) } else { self }
    }

    fn text(self, key: &str, text: &str) -> Self {
        self.when(!text.is_empty(), key, text)
    }

    fn list(self, key: &str, items: &[String]) -> Self {
        self.when(!items.is_empty(), key, items.to_vec())
    }

    fn pairs(self, key: &str, pairs: &BTreeMap<String, String>) -> Self {
        self.when(!pairs.is_empty(), key, pairs.clone())
    }

    fn time(self, key: &str, ms: u64) -> Self {
        self.when(ms > 0, key, duration(ms))
    }

    fn table(self, key: &str, table: Option<Self>) -> Self {
        match table {
            Some(table) => self.with(key, table.0),
            None => self,
        }
    }

    fn write(self, text: &mut String) {
        for (key, value) in self.0 {
            let _ = writeln!(text, "{key} = {value}");
        }
    }
}
