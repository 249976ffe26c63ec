//! Writes stored objects as a manifest that applies again without a change.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use toml::{Table, Value};

use crate::name::ROUTES_ADD;
use crate::units::format_duration;
use crate::v1::route::Action;
use crate::v1::{App, Manifest, Protocol, Route, TlsMode};

/// Where one manifest owns everything, the result takes its name; otherwise each object names its owner.
pub fn export(manifest: &Manifest) -> String {
    let apps = manifest.apps.iter().map(|app| app.owner.as_str());
    let mut owners: BTreeSet<_> = apps.chain(manifest.routes.iter().map(|route| route.owner.as_str())).collect();
    let name = owners.pop_first().filter(|owner| owners.is_empty() && *owner != ROUTES_ADD);

    let mut text = String::new();
    let top = Fields::default().text("project", &manifest.project).text("environment", &manifest.environment);
    top.text("name", name.unwrap_or_default()).write(&mut text);
    for app in &manifest.apps {
        let _ = write!(text, "\n[apps.{}]\n", app.name);
        app_fields(app).when(name.is_none(), "owner", &*app.owner).write(&mut text);
    }
    for route in &manifest.routes {
        text.push_str("\n[[routes]]\n");
        route_fields(route).when(name.is_none(), "owner", &*route.owner).write(&mut text);
    }
    text
}

fn app_fields(app: &App) -> Fields {
    let duration = |ms| format_duration(Duration::from_millis(ms));
    let health = app.health.as_ref().map(|health| {
        Fields::default()
            .text("path", &health.path)
            .with("interval", duration(health.interval_ms))
            .with("timeout", duration(health.timeout_ms))
            .text("host", &health.host)
            .when(health.status != 0, "status", health.status)
            .with("fails", health.fails)
    });
    let tls =
        app.tls.as_ref().map(|tls| Fields::default().text("server_name", &tls.server_name).text("ca", &tls.ca_pem));
    Fields::default()
        .with("upstreams", app.upstreams.clone())
        .text("node", &app.node)
        .when(app.protocol() != Protocol::Http, "protocol", app.protocol().word())
        .table("health", health)
        .table("tls", tls)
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
        None => fields,
    };
    fields
        .when(route.strip_prefix, "strip_prefix", true)
        .when(matches!(route.tls(), TlsMode::Internal | TlsMode::Off), "tls", route.tls().word())
        .table("tls", route.certificate_id().map(|id| Fields::default().text("stored", id)))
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
