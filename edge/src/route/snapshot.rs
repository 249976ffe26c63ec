//! Everything that the edge serves at one revision.
//!
//! A snapshot never changes once requests can see it. The next one shares all that the change
//! leaves alone, so building it costs what it changes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use imbl::OrdSet;
use prost::Message;
use zarpa_proto::host;
use zarpa_proto::key::{Key, Named};
use zarpa_proto::list::Content;
use zarpa_proto::trust::NodeCertificate;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{self, Cluster, Delta, Deployment};

use super::hosts::Hosts;
use super::site::{Action, Route, Site};
use crate::balance::{App, CANARY, Nodes, Upkeep};
use crate::message::RequestHead;
use crate::tls::Keyring;

/// How long the gateway goes on serving an app that has left this node.
const DEPARTURE: Duration = Duration::from_secs(10);

pub(crate) type Map<K, V> = imbl::GenericHashMap<K, V, foldhash::fast::RandomState, imbl::shared_ptr::DefaultSharedPtr>;

#[derive(Clone, Default)]
pub struct Snapshot {
    revision: u64,
    pub(super) exact: Hosts,
    /// By the domain under the `*`. The catch-all is the one under the empty domain.
    wildcard: Hosts,
    /// The exact hosts that are IP addresses.
    pub(super) addresses: OrdSet<Arc<str>>,
    routes: usize,
    apps: Map<Key, Arc<App>>,
    /// The apps that have instances, each with its deployment once that has come, by the app's key.
    managed: Map<Key, Managed>,
    /// The apps that have left this node, and when. Another edge may be a moment behind, and still
    /// send their requests to this node's gateway.
    departed: Map<Key, (Arc<App>, Instant)>,
    swept: Option<Instant>,
    pub(crate) keyring: Keyring,
    lists: Map<Key, Arc<Content>>,
    /// Until any policy has, no handshake need look.
    pub(super) may_want_certificates: bool,
    pub(super) may_pass_through: bool,
    ports: imbl::OrdMap<Key, Arc<v1::Port>>,
    pub(super) cluster: Arc<Cluster>,
    nodes: Nodes,
    /// Whether this node's mesh is up.
    pub(crate) is_on_mesh: bool,
    /// The number of instances of each environment on each node.
    residents: Map<String, usize>,
}

fn residence(node: &str, project: &str, environment: &str) -> String {
    format!("{node}/{project}/{environment}")
}

#[derive(Clone, Default)]
struct Managed {
    spec: Option<Arc<v1::App>>,
    deployment: Arc<Deployment>,
}

/// An object that this edge can't serve. It goes on with that object's last good form, if any.
#[derive(Debug, thiserror::Error)]
#[error("{key} is refused: {reason}")]
pub struct Refused {
    pub key: Key,
    pub reason: String,
}

impl Snapshot {
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The prefix of the route for a host and a path that are in match form.
    pub fn lookup(&self, host: &str, path: &[u8]) -> Option<&str> {
        self.find(host, path, None).map(|route| &*route.path)
    }

    /// The key of the route that a request ends at, which may be that of a host that its own follows.
    pub(super) fn key_of(&self, host: &str, path: &[u8], head: &RequestHead) -> Option<Key> {
        let keyed = |host: &str| {
            let wildcards = host::parent(host).map(|domain| (format!("*.{domain}"), self.wildcard.get(domain)));
            let sites = [(host.to_owned(), self.exact.get(host))].into_iter().chain(wildcards);
            sites.chain([("*".to_owned(), self.wildcard.get(""))]).find_map(|(pattern, site)| {
                site?.find(path, Some(head)).map(|route| (Key::route(&pattern, &route.place), route))
            })
        };
        let (key, route) = keyed(host)?;
        if let Action::Like { host, .. } = &route.action { keyed(host).map(|(key, _)| key) } else { Some(key) }
    }

    pub(super) fn find(&self, host: &str, path: &[u8], head: Option<&RequestHead>) -> Option<&Route> {
        self.sites(host).find_map(|site| site.find(path, head))
    }

    /// The sites that cover `host`, the most specific first. Each is looked up only when asked for.
    pub(super) fn sites(&self, host: &str) -> impl Iterator<Item = &Site> {
        (0..3).filter_map(move |precedence| match precedence {
            0 => self.exact.get(host),
            1 => self.wildcard_over(host),
            _ => self.wildcard.get(""),
        })
    }

    pub(super) fn wildcard_over(&self, host: &str) -> Option<&Site> {
        self.wildcard.get(host::parent(host)?)
    }

    /// As routes spell them.
    pub(super) fn hosts(&self) -> impl Iterator<Item = String> {
        let wildcards =
            self.wildcard.names().map(|domain| if domain.is_empty() { "*".to_owned() } else { format!("*.{domain}") });
        self.exact.names().map(ToString::to_string).chain(wildcards)
    }

    pub(crate) fn app(&self, key: &str) -> Option<&Arc<App>> {
        self.apps.get(key)
    }

    pub(crate) fn list(&self, key: &Key) -> Option<&Content> {
        self.lists.get(key).map(Arc::as_ref)
    }

    /// The app as this node's gateway serves it.
    pub(crate) fn local_app(&self, key: &str) -> Option<&Arc<App>> {
        let departed = || self.departed.get(key).filter(|(_, left)| left.elapsed() < DEPARTURE).map(|(app, _)| app);
        let (plain, is_canary) = key.strip_suffix(CANARY).map_or((key, false), |plain| (plain, true));
        let app = self.apps.get(plain);
        // A canary that has been promoted or given up leaves the app itself.
        let canary = app.and_then(|app| app.canary.as_ref()).map(|(_, canary)| canary).filter(|_| is_canary);
        canary
            .into_iter()
            .chain(app.filter(|_| !is_canary))
            .find(|app| app.is_local())
            .or_else(departed)
            .or(app.filter(|app| app.is_local()))
    }

    /// Of `old` and its canary, keeps what ran on this node and no longer does.
    fn depart(&mut self, old: Option<Arc<App>>, new: Option<&App>) {
        let canary = |app: &App| app.canary.as_ref().map(|(_, canary)| canary.clone());
        let pairs = [
            (old.as_deref().and_then(canary), new.and_then(canary).is_some_and(|it| it.is_local())),
            (old, new.is_some_and(App::is_local)),
        ];
        let left = pairs.into_iter().filter_map(|(old, stays)| old.filter(|old| old.is_local() && !stays));
        self.departed.extend(left.map(|app| (Key::from(&*app.name), (app, Instant::now()))));
    }

    /// A node without ingress has only the requests of its own instances to forward, which stay in their environment.
    pub(crate) fn may_forward(&self, node: &NodeCertificate, app: &v1::App) -> bool {
        let is_resident = || self.residents.contains_key(&residence(&node.name, &app.project, &app.environment));
        self.nodes.by_name.get(&node.name).is_some_and(|it| it.id == node.id && (it.ingress || is_resident()))
    }

    fn count_residents(&mut self, deployment: &Deployment, step: isize) {
        for instance in &deployment.instances {
            let place = residence(&instance.node, &deployment.project, &deployment.environment);
            let count = self.residents.remove(&place).unwrap_or(0).saturating_add_signed(step);
            self.residents.extend((count > 0).then_some((place, count)));
        }
    }

    pub(crate) fn apps(&self) -> impl Iterator<Item = &App> {
        self.apps.values().map(Arc::as_ref)
    }

    /// Each with whether it is one of UDP.
    pub(crate) fn ports(&self) -> impl Iterator<Item = (&Arc<v1::Port>, bool)> {
        self.ports
            .values()
            .filter_map(|port| Some((port, self.apps.get(&port.app_key())?.spec.protocol() == v1::Protocol::Udp)))
    }

    pub(crate) fn has_other_nodes(&self) -> bool {
        self.nodes.by_name.len() > 1
    }

    pub(crate) fn route_count(&self) -> usize {
        self.routes
    }

    pub(crate) fn apply(&mut self, delta: &Delta, upkeep: &Upkeep) -> Vec<Refused> {
        if self.swept.is_none_or(|swept| swept.elapsed() > DEPARTURE) {
            self.departed.retain(|_, (_, left)| left.elapsed() < DEPARTURE);
            self.swept = Some(Instant::now());
        }
        let mut touched = HashSet::new();
        let removed: Vec<Key> = delta.removed.iter().map(|key| key.as_str().into()).collect();
        for key in removed.iter().rev() {
            match key.named() {
                Named::Route { host, path } => {
                    self.edit(host, |site| Arc::make_mut(site).remove(path));
                    touched.insert(host);
                }
                Named::App { .. } => {
                    let app = self.apps.remove(key);
                    self.depart(app, None);
                    self.managed.entry(key.clone()).and_modify(|managed| managed.spec = None);
                    upkeep.forget(key.clone());
                }
                Named::Deployment => {
                    let gone = self.managed.remove(&key.as_kind(Key::APPS)).unwrap_or_default();
                    self.count_residents(&gone.deployment, -1);
                }
                Named::List => drop(self.lists.remove(key)),
                Named::Port { .. } => drop(self.ports.remove(key)),
                _ => self.keyring.remove(key),
            }
        }
        let mut refused = self.follow_nodes(delta, &removed, upkeep);
        // Deployments go first, so that an app is never built without what stands in for it.
        let objects = |deployments| {
            delta
                .put
                .iter()
                .filter_map(|object| object.kind.as_ref())
                .filter(move |it| matches!(it, Kind::Deployment(_)) == deployments)
        };
        for object in objects(true).chain(objects(false)) {
            match (self.put(object, upkeep), object) {
                (Err(reason), _) => refused.push(Refused { key: object.key(), reason: reason.to_string() }),
                (Ok(()), Kind::Route(route)) => drop(touched.insert(&route.host)),
                (Ok(()), _) => {}
            }
        }
        for host in touched {
            self.edit(host, |site| {
                Arc::make_mut(site).settle();
                upkeep.alike.borrow_mut().share(site);
            });
        }
        self.revision = delta.revision;
        refused
    }

    /// Takes in the nodes that a change brings, before its apps, and rebuilds the apps behind those
    /// that have come, gone or moved.
    fn follow_nodes(&mut self, delta: &Delta, removed: &[Key], upkeep: &Upkeep) -> Vec<Refused> {
        let mut moved = Vec::new();
        for key in removed {
            if let Named::Node { name } = key.named() {
                moved.extend(self.nodes.by_name.remove(name).map(|_| name));
            }
        }
        for object in delta.put.iter().filter_map(|object| object.kind.as_ref()) {
            match object {
                Kind::Cluster(cluster) => {
                    self.nodes.first.clone_from(&cluster.first_node);
                    self.cluster = Arc::new(cluster.clone());
                    upkeep.peers.survey.grounds.lock().mesh = Some(cluster.mesh_net());
                }
                Kind::Node(node) => {
                    let old = self.nodes.by_name.insert(node.name.clone(), node.clone());
                    let has_moved =
                        |old: v1::Node| (old.id, &old.address, &old.mesh) != (node.id, &node.address, &node.mesh);
                    moved.extend(old.is_none_or(has_moved).then_some(&*node.name));
                }
                _ => {}
            }
        }
        let (all, mesh) = (self.nodes.by_name.clone(), self.is_on_mesh.then(|| self.cluster.mesh_net()));
        if std::mem::replace(&mut self.nodes.mesh, mesh) != mesh {
            moved.extend(all.keys().map(String::as_str));
        }
        if moved.is_empty() {
            return Vec::new();
        }
        let affected: Vec<_> = self
            .apps()
            .filter(|app| app.depends_on(&moved))
            .map(|app| self.managed.get(&*app.name).and_then(|it| it.spec.as_deref()).unwrap_or(&app.spec))
            .map(|spec| Kind::App(spec.clone()))
            .collect();
        let rebuild = |app: Kind| Some(Refused { reason: self.put(&app, upkeep).err()?.to_string(), key: app.key() });
        affected.into_iter().filter_map(rebuild).collect()
    }

    fn put(&mut self, object: &Kind, upkeep: &Upkeep) -> Result<(), Box<dyn std::error::Error>> {
        match object {
            Kind::App(spec) => {
                let key = spec.key();
                if spec.is_managed() || self.managed.contains_key(&key) {
                    self.managed.entry(key.clone()).or_default().spec =
                        spec.is_managed().then(|| Arc::new(spec.clone()));
                }
                self.rebuild(&key, spec, upkeep)?;
            }
            Kind::Deployment(deployment) => {
                let key = deployment.app_key();
                let managed = self.managed.entry(key.clone()).or_default();
                let (before, spec) =
                    (std::mem::replace(&mut managed.deployment, Arc::new(deployment.clone())), managed.spec.clone());
                self.count_residents(&before, -1);
                self.count_residents(deployment, 1);
                if let Some(spec) = spec {
                    self.rebuild(&key, &spec, upkeep)?;
                }
            }
            Kind::Route(spec) => {
                let route = Route::new(spec, &upkeep.meters)?;
                self.may_want_certificates |= route.policy.as_ref().is_some_and(|it| it.wants_certificate());
                self.may_pass_through |= spec.tls() == v1::TlsMode::Passthrough;
                self.edit(&spec.host, |site| Arc::make_mut(site).put(route));
            }
            Kind::List(list) if list.content.len() > upkeep.list_size => Err("it is larger than --max-list-size")?,
            Kind::List(list) => drop(self.lists.insert(object.key(), list.parse()?.into())),
            Kind::Port(port) => drop(self.ports.insert(port.key(), port.clone().into())),
            Kind::Cluster(_) => {}
            _ => self.keyring.put(object)?,
        }
        Ok(())
    }

    /// From the app as it is declared, or as a deployment has it run.
    fn rebuild(&mut self, key: &Key, spec: &v1::App, upkeep: &Upkeep) -> Result<(), Box<dyn std::error::Error>> {
        let previous = self.apps.get(key).map(Arc::as_ref);
        let app = match self.managed.get(key).map(|it| &it.deployment).filter(|_| spec.is_managed()) {
            None => upkeep.build(spec, previous, &self.nodes)?,
            Some(it) if it.stand_in.is_empty() => upkeep.build_managed(spec, it, previous, &self.nodes)?,
            Some(it) => upkeep.build(
                &v1::App { policy: spec.policy.clone(), ..v1::App::decode(&it.stand_in[..])? },
                previous,
                &self.nodes,
            )?,
        };
        self.may_want_certificates |= app.policy.as_ref().is_some_and(|it| it.wants_certificate());
        let old = self.apps.insert(key.clone(), app.clone());
        self.depart(old, Some(&app));
        Ok(())
    }

    /// Changes the site of a route's host.
    fn edit(&mut self, pattern: &str, change: impl FnOnce(&mut Arc<Site>)) {
        let (sites, name) = match pattern.strip_prefix('*') {
            Some(domain) => (&mut self.wildcard, domain.trim_start_matches('.')),
            None => (&mut self.exact, pattern),
        };
        let (before, after) = sites.edit(name, change);
        self.routes = self.routes + after - before;
        if after == 0 {
            self.addresses.remove(pattern);
        } else if host::ip_address(pattern).is_some() {
            self.addresses.insert(pattern.into());
        }
    }
}
