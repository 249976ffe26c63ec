//! The identity of a stored object, in memory, on disk and on the wire.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

/// `KIND/…`, so that the objects of a kind, and the routes of a host, sort together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<str>);

/// What a [`Key`] names.
#[derive(Debug, PartialEq, Eq)]
pub enum Named<'a> {
    App {
        name: &'a str,
    },
    /// The path is followed by the route's conditions, if it has any.
    Route {
        host: &'a str,
        path: &'a str,
    },
    Port {
        listen: &'a str,
        app: &'a str,
    },
    Certificate {
        id: &'a str,
    },
    Node {
        name: &'a str,
    },
    Held {
        host: &'a str,
    },
    Chain {
        id: &'a str,
    },
    Challenge {
        host: &'a str,
    },
    TicketKey,
    Deployment,
    Release,
    List,
    Other,
}

impl Key {
    pub const APPS: &str = "app/";
    pub const ROUTES: &str = "route/";
    pub const PORTS: &str = "port/";
    pub const NODES: &str = "node/";
    pub const JOIN_TOKENS: &str = "join-token/";
    pub const TOKENS: &str = "token/";
    pub const EVENTS: &str = "event/";
    pub const HISTORY: &str = "history/";
    pub const STAGED: &str = "staged/";
    pub const CLUSTER: &str = "cluster";
    pub const HELD: &str = "held/";
    pub const CHAINS: &str = "chain/";
    pub const CHALLENGES: &str = "challenge/";
    pub const TICKET_KEYS: &str = "ticket-key/";
    pub const ACME: &str = "acme";
    pub const ACCOUNTS: &str = "account/";
    pub const ISSUANCES: &str = "issuance/";
    pub const DEMANDS: &str = "demand/";
    pub const DEPLOYMENTS: &str = "deployment/";
    pub const RELEASES: &str = "release/";
    pub const REGISTRIES: &str = "registry/";
    pub const LISTS: &str = "list/";
    pub const USERS: &str = "user/";
    pub const PROJECTS: &str = "project/";
    pub const FENCED_LISTS: &str = "fenced-list/";
    pub const AUDIT: &str = "audit/";
    pub const SECRETS: &str = "secret/";
    pub const RECOVERY: &str = "recovery";
    pub const ALERT_CHANNELS: &str = "alert-channel/";
    pub const ALERT_RULES: &str = "alert-rule/";
    pub const ALERTS: &str = "alert/";
    pub const BACKUP_PLAN: &str = "backup-plan";
    pub const ARCHIVE: &str = "archive";
    pub const RUNS: &str = "run/";
    pub const VOLUMES: &str = "volume/";
    pub const ARTIFACTS: &str = "artifact/";
    pub const REPOSITORIES: &str = "repository/";
    pub const TRACKS: &str = "track/";
    /// Names no object: it is what a route that follows a host needs.
    pub const HOSTS: &str = "host/";

    pub fn app(project: &str, environment: &str, name: &str) -> Self {
        format!("app/{project}/{environment}/{name}").into()
    }

    pub fn route(host: &str, path: &str) -> Self {
        format!("route/{host}{path}").into()
    }

    pub fn certificate(id: &str) -> Self {
        format!("certificate/{id}").into()
    }

    pub fn issuer(name: &str) -> Self {
        format!("issuer/{name}").into()
    }

    /// `kind` is one of the prefixes above.
    pub fn of(kind: &str, name: &str) -> Self {
        format!("{kind}{name}").into()
    }

    /// These sort by number.
    pub fn numbered(kind: &str, number: u64) -> Self {
        format!("{kind}{number:020}").into()
    }

    /// The key of the same app under another of the prefixes for apps.
    pub fn as_kind(&self, kind: &str) -> Self {
        Self::of(kind, self.0.split_once('/').map_or("", |(_, rest)| rest))
    }

    /// What the keys of this app's releases start with.
    pub fn releases(&self) -> String {
        format!("{}/", self.as_kind(Self::RELEASES).0)
    }

    pub fn release(&self, number: u64) -> Self {
        Self::numbered(&self.releases(), number)
    }

    /// What the keys of this app's ended runs start with.
    pub fn runs(&self) -> String {
        format!("{}/", self.as_kind(Self::RUNS).0)
    }

    pub fn volume(project: &str, environment: &str, name: &str) -> Self {
        Self::app(project, environment, name).as_kind(Self::VOLUMES)
    }

    pub fn registry(project: &str, host: &str) -> Self {
        format!("{}{project}/{host}", Self::REGISTRIES).into()
    }

    pub fn secret(project: &str, environment: &str, name: &str) -> Self {
        Self::app(project, environment, name).as_kind(Self::SECRETS)
    }

    /// Of what a project has outside its environments. The project is empty for the cluster's own.
    pub fn in_project(kind: &str, project: &str, name: &str) -> Self {
        format!("{kind}{project}/{name}").into()
    }

    pub fn list(url: &str, holds_keys: bool) -> Self {
        format!("{}{}/{url}", Self::LISTS, if holds_keys { "keys" } else { "ranges" }).into()
    }

    pub fn tombstone(node: u64) -> Self {
        Self::numbered("tombstone/", node)
    }

    pub fn receipt(correlation_id: &str) -> Self {
        Self::of("receipt/", correlation_id)
    }

    pub fn checkpoint(controller: &str) -> Self {
        Self::of("checkpoint/", controller)
    }

    /// Whether every node gets this object. A change to any of these makes a new revision.
    pub fn is_served(&self) -> bool {
        matches!(
            self.0.split('/').next(),
            Some("app" | "route" | "port" | "certificate" | "issuer" | "cluster" | "node")
        ) || self.is_upkeep()
    }

    /// Whether this is a served object that the cluster changes by itself.
    pub fn is_upkeep(&self) -> bool {
        matches!(
            self.0.split('/').next(),
            Some("held" | "chain" | "challenge" | "ticket-key" | "deployment" | "release" | "list")
        )
    }

    pub fn named(&self) -> Named<'_> {
        match self.0.split_once('/') {
            Some(("app", rest)) => Named::App { name: rest.rsplit('/').next().unwrap_or(rest) },
            Some(("route", rest)) => {
                let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                Named::Route { host, path }
            }
            Some(("port", rest)) => Named::Port {
                listen: rest.split(' ').next().unwrap_or(rest),
                app: rest.rsplit('/').next().unwrap_or(rest),
            },
            Some(("certificate", id)) => Named::Certificate { id },
            Some(("node", name)) => Named::Node { name },
            Some(("held", host)) => Named::Held { host },
            Some(("chain", id)) => Named::Chain { id },
            Some(("challenge", host)) => Named::Challenge { host },
            Some(("ticket-key", _)) => Named::TicketKey,
            Some(("deployment", _)) => Named::Deployment,
            Some(("release", _)) => Named::Release,
            Some(("list", _)) => Named::List,
            _ => Named::Other,
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for Key {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// As people say it: `app web`, `route shop.example.com/api`.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.named() {
            Named::App { name } => write!(f, "app {name}"),
            Named::Port { listen, app } => write!(f, "port {listen} to {app}"),
            _ => f.write_str(&self.0.replacen('/', " ", 1)),
        }
    }
}
