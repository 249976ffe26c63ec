//! Small conveniences on the generated messages.

use std::fmt;

use crate::key::Key;
use crate::upstream::Upstream;
use crate::v1::object::Kind;
use crate::v1::route::Action;
use crate::v1::{App, Certificate, Change, Identity, Issuer, Object, Problem, Protocol, Role, Route, TlsMode};

impl App {
    pub fn key(&self) -> Key {
        Key::app(&self.project, &self.environment, &self.name)
    }

    /// The one node that dials `upstream`; `None` if each node does so itself.
    pub fn dialler<'a>(&'a self, upstream: &Upstream, first_node: &'a str) -> Option<&'a str> {
        match self.node.as_str() {
            "*" => None,
            "" => upstream.is_local().then_some(first_node),
            node => Some(node),
        }
    }
}

impl Route {
    pub fn key(&self) -> Key {
        Key::route(&self.host, &self.path)
    }

    /// The apps that it forwards to, with their weights.
    pub fn apps(&self) -> Vec<(&str, u32)> {
        match &self.action {
            Some(Action::App(app)) => vec![(app, 1)],
            Some(Action::Split(split)) => split.weights.iter().map(|(app, &weight)| (app.as_str(), weight)).collect(),
            _ => Vec::new(),
        }
    }

    pub fn app_key(&self, name: &str) -> Key {
        Key::app(&self.project, &self.environment, name)
    }

    pub fn certificate_id(&self) -> Option<&str> {
        self.certificate.as_ref().map(|certificate| certificate.id.as_str())
    }

    /// The keys of the objects that must exist as long as this route does.
    pub fn needs(&self) -> Vec<Key> {
        let apps = self.apps().into_iter().map(|(app, _)| self.app_key(app));
        apps.chain(self.certificate_id().map(Key::certificate)).collect()
    }
}

impl Issuer {
    /// The cluster CA, which signs only the other issuers.
    pub const ROOT: &str = "root";
    /// Signs the certificates of routes. Edges hold its key.
    pub const ROUTES: &str = "routes";
    /// Signs the identities that nodes show each other.
    pub const NODES: &str = "nodes";
    /// Signs the certificates that the API shows to users.
    pub const API: &str = "api";
}

impl Kind {
    pub fn key(&self) -> Key {
        match self {
            Self::App(app) => app.key(),
            Self::Route(route) => route.key(),
            Self::Certificate(certificate) => Key::certificate(&certificate.id),
            Self::Issuer(issuer) => Key::issuer(&issuer.name),
            Self::Cluster(_) => Key::CLUSTER.into(),
            Self::Node(node) => Key::of(Key::NODES, &node.name),
            Self::Tombstone(tombstone) => Key::tombstone(tombstone.id),
            Self::JoinToken(token) => Key::of(Key::JOIN_TOKENS, &token.hash),
            Self::Token(token) => Key::of(Key::TOKENS, &token.hash),
            Self::Event(event) => Key::numbered(Key::EVENTS, event.id),
            Self::Revision(revision) => Key::numbered(Key::HISTORY, revision.revision),
            Self::Receipt(receipt) => Key::receipt(&receipt.correlation_id),
            Self::Checkpoint(checkpoint) => Key::checkpoint(&checkpoint.controller),
            Self::Staged(staged) => Key::numbered(Key::STAGED, staged.index.into()),
        }
    }
}

impl From<Kind> for Object {
    fn from(kind: Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl Problem {
    pub fn new(place: impl Into<String>, message: impl fmt::Display) -> Self {
        Self { place: place.into(), message: message.to_string() }
    }
}

impl Protocol {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified | Self::Http => "http",
            Self::H2c => "h2c",
            Self::Https => "https",
        }
    }

    pub fn from_word(word: &str) -> Option<Self> {
        [Self::Http, Self::H2c, Self::Https].into_iter().find(|it| it.word().eq_ignore_ascii_case(word.trim()))
    }
}

impl Role {
    pub fn word(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Control => "control",
        }
    }
}

impl Change {
    pub fn new(action: &str, kind: &str, name: &str) -> Self {
        Self { action: action.to_owned(), kind: kind.to_owned(), name: name.to_owned() }
    }
}

impl TlsMode {
    pub fn word(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Internal => "internal",
            Self::Off => "off",
            Self::Own => "own",
        }
    }

    /// `Own` has no word of its own to type: it is chosen by giving a certificate.
    pub fn from_word(word: &str) -> Option<Self> {
        [Self::Auto, Self::Internal, Self::Off].into_iter().find(|it| it.word().eq_ignore_ascii_case(word.trim()))
    }
}

// Written by hand so that a private key can't reach a log.
impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate").field("id", &self.id).finish_non_exhaustive()
    }
}

impl fmt::Debug for Issuer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Issuer").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("node", &self.node).finish_non_exhaustive()
    }
}
