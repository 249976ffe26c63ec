//! The state's objects, by their kinds.

use std::sync::LazyLock;

use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    Account, Acme, Alert, AlertChannel, AlertRule, App, Archive, Artifact, AuditEntry, BackupPlan, Cluster, Demand,
    Deployment, Event, Fence, Held, Issuance, Node, Port, Project, PullLoginRequest, Recovery, Release, Repository,
    Route, Run, StoredSecret, Token, Track, User, Volume,
};

use super::State;

/// The object under a key, as its own type.
macro_rules! typed {
    ($state:expr, $key:expr, $kind:ident) => {
        match $state.get(&$key) {
            Some(Kind::$kind(object)) => Some(object),
            _ => None,
        }
    };
}

/// Likewise for those under a prefix, in order.
macro_rules! each {
    ($objects:expr, $kind:ident) => {
        $objects.filter_map(|object| if let Kind::$kind(it) = object { Some(it) } else { None })
    };
}

impl State {
    pub(crate) fn route(&self, key: &Key) -> Option<&Route> {
        self.get(key).and_then(as_route)
    }

    pub(crate) fn issuer_pem(&self, name: &str) -> String {
        match self.get(&Key::issuer(name)) {
            Some(Kind::Issuer(issuer)) => issuer.cert_pem.clone(),
            _ => String::new(),
        }
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.under(Key::NODES, "").filter_map(as_node)
    }

    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.get(&Key::of(Key::NODES, name)).and_then(as_node)
    }

    /// The node of this name, unless the name has since gone to another.
    pub(crate) fn member(&self, id: u64, name: &str) -> Option<&Node> {
        self.node(name).filter(|node| node.id == id)
    }

    pub(crate) fn is_removed(&self, node: u64) -> bool {
        self.get(&Key::tombstone(node)).is_some()
    }

    pub(crate) fn tokens(&self) -> impl Iterator<Item = &Token> {
        each!(self.under(Key::TOKENS, ""), Token)
    }

    /// Oldest first, from the one after the id `after`.
    pub(crate) fn events(&self, after: u64) -> impl Iterator<Item = &Event> {
        self.under(Key::EVENTS, Key::numbered(Key::EVENTS, after).as_str()).filter_map(as_event)
    }

    pub(crate) fn last_event_id(&self) -> u64 {
        let last = self.objects.get_prev(&Key::numbered(Key::EVENTS, u64::MAX));
        last.and_then(|(_, object)| as_event(object)).map_or(0, |event| event.id)
    }

    pub(crate) fn cluster_name(&self) -> String {
        self.cluster().name.clone()
    }

    /// In order of their keys, from the one after `after`.
    pub(crate) fn routes<'a>(&'a self, after: &str) -> impl Iterator<Item = &'a Route> + use<'a> {
        self.under(Key::ROUTES, after).filter_map(as_route)
    }

    pub(crate) fn routes_of<'a>(&'a self, host: &str) -> impl Iterator<Item = &'a Route> + use<'a> {
        let root = Key::route(host, "/");
        self.route(&root).into_iter().chain(self.under(root.as_str(), "").filter_map(as_route))
    }

    /// Those for one host and path: the one without conditions, and those with.
    pub(crate) fn routes_at<'a>(&'a self, host: &str, path: &str) -> impl Iterator<Item = &'a Route> + use<'a> {
        let plain = Key::route(host, path);
        self.route(&plain).into_iter().chain(self.under(&format!("{} ", plain.as_str()), "").filter_map(as_route))
    }

    /// In order of their keys, from the one after `after`.
    pub(crate) fn ports<'a>(&'a self, after: &str) -> impl Iterator<Item = &'a Port> + use<'a> {
        each!(self.under(Key::PORTS, after), Port)
    }

    /// The routes, apps and ports that need an object. It reads them all.
    pub(crate) fn users_of<'a>(&'a self, needed: &'a Key) -> impl Iterator<Item = Key> {
        let needs = move |object: &&Kind| match object {
            Kind::Route(route) => route.needs().contains(needed),
            Kind::App(app) => app.needs().contains(needed),
            Kind::Port(port) => port.app_key() == *needed,
            _ => false,
        };
        [Key::ROUTES, Key::APPS, Key::PORTS]
            .into_iter()
            .flat_map(|kind| self.under(kind, ""))
            .filter(needs)
            .map(Kind::key)
    }

    pub(crate) fn apps_of<'a>(&'a self, project: &str, environment: &str) -> impl Iterator<Item = &'a App> + use<'a> {
        each!(self.under(Key::app(project, environment, "").as_str(), ""), App)
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        static UNFOUNDED: LazyLock<Cluster> = LazyLock::new(Cluster::default);
        typed!(self, Key::CLUSTER.into(), Cluster).unwrap_or(&UNFOUNDED)
    }

    /// The settings stay while ACME is off.
    pub(crate) fn acme(&self) -> Option<&Acme> {
        typed!(self, Key::ACME.into(), Acme)
    }

    pub(crate) fn account(&self, directory: &str) -> Option<&Account> {
        typed!(self, Key::of(Key::ACCOUNTS, directory), Account)
    }

    pub(crate) fn held(&self, host: &str) -> Option<&Held> {
        typed!(self, Key::of(Key::HELD, host), Held)
    }

    pub(crate) fn issuance(&self, host: &str) -> Option<&Issuance> {
        typed!(self, Key::of(Key::ISSUANCES, host), Issuance)
    }

    pub(crate) fn demand(&self, host: &str) -> Option<&Demand> {
        typed!(self, Key::of(Key::DEMANDS, host), Demand)
    }

    pub(crate) fn app(&self, key: &Key) -> Option<&App> {
        typed!(self, *key, App)
    }

    pub(crate) fn deployment(&self, app: &Key) -> Option<&Deployment> {
        typed!(self, app.as_kind(Key::DEPLOYMENTS), Deployment)
    }

    pub(crate) fn deployments(&self) -> impl Iterator<Item = &Deployment> {
        each!(self.under(Key::DEPLOYMENTS, ""), Deployment)
    }

    pub(crate) fn release(&self, app: &Key, number: u64) -> Option<&Release> {
        typed!(self, app.release(number), Release)
    }

    /// That of the instance which a node asks about, if it is that node's.
    pub(crate) fn release_on(&self, node: &str, request: &PullLoginRequest) -> Result<&Release, Status> {
        let app = Key::from(request.app.as_str());
        let mut instances = self.deployment(&app).into_iter().flat_map(Deployment::placed);
        let release = instances
            .find(|it| it.id == request.instance && it.node == node)
            .and_then(|it| self.release(&app, it.release));
        release.ok_or_else(|| Status::permission_denied("this node has no such instance"))
    }

    /// Oldest first.
    pub(crate) fn releases<'a>(&'a self, app: &Key) -> impl Iterator<Item = &'a Release> + use<'a> {
        each!(self.under(&app.releases(), ""), Release)
    }

    /// Those of an app that have ended, oldest first.
    pub(crate) fn runs<'a>(&'a self, app: &Key) -> impl Iterator<Item = &'a Run> + use<'a> {
        each!(self.under(&app.runs(), ""), Run).map(Box::as_ref)
    }

    pub(crate) fn volume(&self, key: &Key) -> Option<&Volume> {
        typed!(self, *key, Volume)
    }

    pub(crate) fn volumes(&self) -> impl Iterator<Item = &Volume> {
        each!(self.under(Key::VOLUMES, ""), Volume)
    }

    /// The app whose manifest names it.
    pub(crate) fn app_with(&self, volume: &Volume) -> Option<&App> {
        self.apps_of(&volume.project, &volume.environment).find(|app| app.volumes().any(|name| *name == volume.name))
    }

    /// The deployment whose instance or run has its data mounted, or may have.
    pub(crate) fn mounter(&self, volume: &Volume) -> Option<&Deployment> {
        let place = Key::app(&volume.project, &volume.environment, "").as_kind(Key::DEPLOYMENTS);
        each!(self.under(place.as_str(), ""), Deployment).find(|it| it.placed().any(|it| it.mounts(volume)))
    }

    pub(crate) fn artifacts(&self) -> impl Iterator<Item = &Artifact> {
        each!(self.under(Key::ARTIFACTS, ""), Artifact)
    }

    /// The latest with this digest.
    pub(crate) fn artifact(&self, project: &str, digest: &str) -> Option<&Artifact> {
        let own = each!(self.under(Key::in_project(Key::ARTIFACTS, project, "").as_str(), ""), Artifact);
        own.filter(|it| it.digest == digest).max_by_key(|it| it.made_ms)
    }

    pub(crate) fn repository(&self, project: &str, name: &str) -> Option<&Repository> {
        typed!(self, Key::in_project(Key::REPOSITORIES, project, name), Repository).map(Box::as_ref)
    }

    pub(crate) fn repositories(&self) -> impl Iterator<Item = &Repository> {
        each!(self.under(Key::REPOSITORIES, ""), Repository).map(Box::as_ref)
    }

    pub(crate) fn track(&self, key: &Key) -> Option<&Track> {
        typed!(self, *key, Track).map(Box::as_ref)
    }

    pub(crate) fn tracks(&self) -> impl Iterator<Item = &Track> {
        each!(self.under(Key::TRACKS, ""), Track).map(Box::as_ref)
    }

    pub(crate) fn is_preview(&self, project: &str, environment: &str) -> bool {
        let own = self.under(Key::app(project, environment, "").as_kind(Key::TRACKS).as_str(), "");
        each!(own, Track).any(|it| it.pull > 0 && it.has_room)
    }

    pub(crate) fn apps(&self) -> impl Iterator<Item = &App> {
        each!(self.under(Key::APPS, ""), App)
    }

    pub(crate) fn user(&self, name: &str) -> Option<&User> {
        typed!(self, Key::of(Key::USERS, name), User)
    }

    pub(crate) fn users(&self) -> impl Iterator<Item = &User> {
        each!(self.under(Key::USERS, ""), User)
    }

    pub(crate) fn project(&self, name: &str) -> Option<&Project> {
        typed!(self, Key::of(Key::PROJECTS, name), Project)
    }

    pub(crate) fn fence(&self, project: &str) -> Fence {
        Fence { allowed: self.project(project).map(|it| it.allowed.clone()).unwrap_or_default() }
    }

    /// In order of their keys, from the one after `after`.
    pub(crate) fn secrets<'a>(&'a self, after: &str) -> impl Iterator<Item = &'a StoredSecret> + use<'a> {
        each!(self.under(Key::SECRETS, after), Secret)
    }

    pub(crate) fn recovery(&self) -> Option<&Recovery> {
        typed!(self, Key::RECOVERY.into(), Recovery)
    }

    /// Oldest first, from the one after the id `after`.
    pub(crate) fn audit(&self, after: u64) -> impl Iterator<Item = &AuditEntry> {
        each!(self.under(Key::AUDIT, Key::numbered(Key::AUDIT, after).as_str()), AuditEntry)
    }

    /// Newest first, from the one before the id `before`.
    pub(crate) fn audit_before(&self, before: u64) -> impl Iterator<Item = &AuditEntry> {
        let range = self.objects.range(Key::from(Key::AUDIT)..Key::numbered(Key::AUDIT, before));
        each!(range.rev().map(|(_, object)| object.as_ref()), AuditEntry)
    }

    pub(crate) fn last_audit_id(&self) -> u64 {
        self.audit_before(u64::MAX).next().map_or(0, |entry| entry.id)
    }

    pub(crate) fn archive(&self) -> Option<&Archive> {
        typed!(self, Key::ARCHIVE.into(), Archive)
    }

    pub(crate) fn backup_plan(&self) -> Option<&BackupPlan> {
        typed!(self, Key::BACKUP_PLAN.into(), BackupPlan)
    }

    pub(crate) fn alerts(&self) -> impl Iterator<Item = &Alert> {
        each!(self.under(Key::ALERTS, ""), Alert)
    }

    pub(crate) fn alert_rules(&self) -> impl Iterator<Item = &AlertRule> {
        each!(self.under(Key::ALERT_RULES, ""), AlertRule)
    }

    pub(crate) fn alert_rule(&self, project: &str, name: &str) -> Option<&AlertRule> {
        typed!(self, Key::in_project(Key::ALERT_RULES, project, name), AlertRule)
    }

    pub(crate) fn alert_channels(&self) -> impl Iterator<Item = &AlertChannel> {
        each!(self.under(Key::ALERT_CHANNELS, ""), AlertChannel)
    }

    /// Zero if there is none.
    pub(crate) fn checkpoint(&self, name: &str) -> u64 {
        typed!(self, Key::checkpoint(name), Checkpoint).map_or(0, |checkpoint| checkpoint.event)
    }
}

fn as_event(object: &Kind) -> Option<&Event> {
    match object {
        Kind::Event(event) => Some(event),
        _ => None,
    }
}

fn as_node(object: &Kind) -> Option<&Node> {
    match object {
        Kind::Node(node) => Some(node),
        _ => None,
    }
}

fn as_route(object: &Kind) -> Option<&Route> {
    match object {
        Kind::Route(route) => Some(route),
        _ => None,
    }
}
