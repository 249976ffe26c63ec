//! Each stored object's key, digest and needs, and the words for its enums.

use std::fmt;

use crate::certificate::sha256;
use crate::key::Key;
use crate::name::CLUSTER_DOMAIN;
use crate::upstream::Upstream;
use crate::v1::object::Kind;
use crate::v1::route::Action;
use crate::v1::{
    App, Certificate, Change, Diagnosis, Hidden, Identity, Issuer, Method, Object, Problem, Protocol, Role, Route,
    TlsMode, Track, TrackState,
};

impl App {
    pub fn key(&self) -> Key {
        Key::app(&self.project, &self.environment, &self.name)
    }

    /// The keys of the objects that must exist as long as this app does.
    pub fn needs(&self) -> Vec<Key> {
        self.policy.iter().flat_map(|it| it.needs(&self.project, &self.environment)).collect()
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
        match &self.conditions {
            Some(conditions) => Key::route(&self.host, &format!("{} {conditions}", self.path)),
            None => Key::route(&self.host, &self.path),
        }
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
        if self.owner == CLUSTER_DOMAIN {
            return Vec::new();
        }
        let apps = self.apps().into_iter().map(|(app, _)| self.app_key(app));
        let followed = self.follows().map(|host| Key::of(Key::HOSTS, host));
        let for_policy = self.policy.iter().flat_map(|it| it.needs(&self.project, &self.environment));
        apps.chain(self.certificate_id().map(Key::certificate)).chain(followed).chain(for_policy).collect()
    }

    /// The host whose routes stand in for this one.
    pub fn follows(&self) -> Option<&str> {
        match &self.action {
            Some(Action::Like(like)) => Some(&like.host),
            _ => None,
        }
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
    /// Leaves out private keys, which each node holds in another form or not at all.
    pub fn digest(&self) -> [u8; 16] {
        let hash = match self {
            Self::Certificate(certificate) => sha256(certificate.id.as_bytes()),
            Self::Issuer(issuer) => sha256(issuer.cert_pem.as_bytes()),
            Self::Held(held) => sha256(&[held.host.as_bytes(), b" ", held.project.as_bytes(), &held.leaf].concat()),
            Self::TicketKey(key) => sha256(&key.from_ms.to_le_bytes()),
            _ => {
                let mut bytes = Vec::with_capacity(self.encoded_len());
                self.encode(&mut bytes);
                sha256(&bytes)
            }
        };
        std::array::from_fn(|index| hash[index])
    }

    pub fn key(&self) -> Key {
        match self {
            Self::App(app) => app.key(),
            Self::Route(route) => route.key(),
            Self::Port(port) => port.key(),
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
            Self::Held(held) => Key::of(Key::HELD, &held.host),
            Self::Chain(chain) => Key::of(Key::CHAINS, &chain.id),
            Self::Challenge(challenge) => Key::of(Key::CHALLENGES, &challenge.host),
            Self::TicketKey(key) => Key::numbered(Key::TICKET_KEYS, key.from_ms),
            Self::Deployment(deployment) => deployment.app_key().as_kind(Key::DEPLOYMENTS),
            Self::Release(it) => Key::app(&it.project, &it.environment, &it.app).release(it.number),
            Self::Registry(registry) => Key::registry(&registry.project, &registry.host),
            Self::List(list) => Key::list(&list.url, list.holds_keys),
            Self::Acme(_) => Key::ACME.into(),
            Self::Account(account) => Key::of(Key::ACCOUNTS, &account.directory),
            Self::Issuance(issuance) => Key::of(Key::ISSUANCES, &issuance.host),
            Self::Demand(demand) => Key::of(Key::DEMANDS, &demand.host),
            Self::User(user) => Key::of(Key::USERS, &user.name),
            Self::Project(project) => Key::of(Key::PROJECTS, &project.name),
            Self::FencedList(it) => Key::of(Key::FENCED_LISTS, &it.list),
            Self::AuditEntry(entry) => Key::numbered(Key::AUDIT, entry.id),
            Self::Secret(it) => Key::secret(&it.project, &it.environment, &it.name),
            Self::Recovery(_) => Key::RECOVERY.into(),
            Self::AlertChannel(it) => Key::in_project(Key::ALERT_CHANNELS, &it.project, &it.name),
            Self::AlertRule(it) => Key::in_project(Key::ALERT_RULES, &it.project, &it.name),
            Self::Alert(it) => Key::in_project(Key::ALERTS, &it.owner, &format!("{}/{}", it.rule, it.subject)),
            Self::BackupPlan(_) => Key::BACKUP_PLAN.into(),
            Self::Archive(_) => Key::ARCHIVE.into(),
            Self::Run(run) => run.key(),
            Self::Volume(volume) => volume.key(),
            Self::Artifact(it) => Key::in_project(Key::ARTIFACTS, &it.project, &it.id),
            Self::Repository(it) => Key::in_project(Key::REPOSITORIES, &it.project, &it.name),
            Self::Track(track) => track.key(),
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
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }

    pub fn from_word(word: &str) -> Option<Self> {
        [Self::Http, Self::H2c, Self::Https, Self::Tcp, Self::Udp]
            .into_iter()
            .find(|it| it.word().eq_ignore_ascii_case(word.trim()))
    }

    pub fn is_http(self) -> bool {
        !matches!(self, Self::Tcp | Self::Udp)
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
            Self::Passthrough => "passthrough",
        }
    }

    /// `Own` has no word of its own to type: it is chosen by giving a certificate.
    pub fn from_word(word: &str) -> Option<Self> {
        [Self::Auto, Self::Internal, Self::Off, Self::Passthrough]
            .into_iter()
            .find(|it| it.word().eq_ignore_ascii_case(word.trim()))
    }
}

impl Method {
    pub fn word(self) -> &'static str {
        match self {
            Self::Unspecified | Self::TlsAlpn => "TLS-ALPN-01",
            Self::Http => "HTTP-01",
            Self::Dns => "DNS-01",
        }
    }
}

impl Track {
    pub fn key(&self) -> Key {
        Key::app(&self.project, &self.environment, &self.repository).as_kind(Key::TRACKS)
    }
}

impl TrackState {
    pub fn word(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Deployed => "deployed",
            Self::Failed => "failed",
            Self::Unapproved => "unapproved",
            Self::Closing => "closing",
        }
    }
}

impl Diagnosis {
    pub fn ok(check: &str, detail: impl Into<String>) -> Self {
        Self { check: check.to_owned(), level: "ok".to_owned(), detail: detail.into(), ..Self::default() }
    }

    pub fn warning(check: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: "warning".to_owned(), fix: fix.into(), ..Self::ok(check, detail) }
    }

    pub fn error(check: &str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level: "error".to_owned(), ..Self::warning(check, detail, fix) }
    }
}

impl Hidden {
    pub fn of(text: impl Into<String>) -> Option<Self> {
        Some(Self { text: text.into(), sealed: Vec::new() })
    }

    /// Empty while it is sealed.
    pub fn text(hidden: &Option<Self>) -> &str {
        hidden.as_ref().map_or("", |hidden| &hidden.text)
    }
}

// Written by hand so that a private key can't reach a log.
impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate").field("id", &self.id).finish_non_exhaustive()
    }
}

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hidden").finish_non_exhaustive()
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
