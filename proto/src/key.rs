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
    App { name: &'a str },
    Route { host: &'a str, path: &'a str },
    Certificate { id: &'a str },
    Node { name: &'a str },
    Other,
}

impl Key {
    pub const APPS: &str = "app/";
    pub const ROUTES: &str = "route/";
    pub const NODES: &str = "node/";
    pub const JOIN_TOKENS: &str = "join-token/";
    pub const TOKENS: &str = "token/";
    pub const EVENTS: &str = "event/";
    pub const HISTORY: &str = "history/";
    pub const STAGED: &str = "staged/";
    pub const CLUSTER: &str = "cluster";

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
        matches!(self.0.split('/').next(), Some("app" | "route" | "certificate" | "issuer" | "cluster" | "node"))
    }

    pub fn named(&self) -> Named<'_> {
        match self.0.split_once('/') {
            Some(("app", rest)) => Named::App { name: rest.rsplit('/').next().unwrap_or(rest) },
            Some(("route", rest)) => {
                let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                Named::Route { host, path }
            }
            Some(("certificate", id)) => Named::Certificate { id },
            Some(("node", name)) => Named::Node { name },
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
            _ => f.write_str(&self.0.replacen('/', " ", 1)),
        }
    }
}
