//! Everything that the edge serves at one revision.
//!
//! A snapshot never changes once requests can see it. The next one shares all that the change
//! leaves alone, so building it costs what it changes.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use imbl::OrdSet;
use rustls::sign::CertifiedKey;
use zarpa_proto::host;
use zarpa_proto::key::{Key, Named};
use zarpa_proto::trust::NodeCertificate;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, Issuer};

use super::site::{Route, Site, Tls};
use crate::balance::{App, Nodes, Upkeep};
use crate::tls::Mint;

type Map<K, V> = imbl::GenericHashMap<K, V, foldhash::fast::RandomState, imbl::shared_ptr::DefaultSharedPtr>;

#[derive(Clone, Default)]
pub struct Snapshot {
    revision: u64,
    exact: Map<Arc<str>, Arc<Site>>,
    /// By the domain under the `*`. The catch-all is the one under the empty domain.
    wildcard: Map<Arc<str>, Arc<Site>>,
    /// The exact hosts that are IP addresses.
    addresses: OrdSet<Arc<str>>,
    routes: usize,
    apps: Map<Key, Arc<App>>,
    /// The apps that the last change to remove any has removed. Another edge may be a moment behind,
    /// and still send their requests to this node's gateway.
    departed: Map<Key, Arc<App>>,
    certificates: Map<Key, Arc<CertifiedKey>>,
    mint: Option<Arc<Mint>>,
    nodes: Nodes,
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

    /// The key of the route for a host and a path that are in match form.
    pub fn lookup(&self, host: &str, path: &[u8]) -> Option<&Key> {
        self.find(host, path).map(|route| &route.key)
    }

    pub(super) fn find(&self, host: &str, path: &[u8]) -> Option<&Route> {
        self.sites(host).find_map(|site| site.find(path))
    }

    /// The sites that cover `host`, the most specific first. Each is looked up only when asked for.
    fn sites(&self, host: &str) -> impl Iterator<Item = &Site> {
        (0..3)
            .filter_map(move |precedence| match precedence {
                0 => self.exact.get(host),
                1 => self.wildcard.get(host::parent(host)?),
                _ => self.wildcard.get(""),
            })
            .map(Arc::as_ref)
    }

    pub(crate) fn app(&self, key: &str) -> Option<&Arc<App>> {
        self.apps.get(key).or_else(|| self.departed.get(key))
    }

    /// A node without ingress has no requests to forward.
    pub(crate) fn may_forward(&self, node: &NodeCertificate) -> bool {
        self.nodes.by_name.get(&node.name).is_some_and(|member| member.id == node.id && member.ingress)
    }

    pub(crate) fn apps(&self) -> impl Iterator<Item = &App> {
        self.apps.values().map(Arc::as_ref)
    }

    pub(crate) fn route_count(&self) -> usize {
        self.routes
    }

    /// Where the certificate for `host` comes from: `Internal` or `Own`, or else `Off`.
    /// `None` if no route covers the host.
    pub(super) fn tls(&self, host: &str) -> Option<&Tls> {
        // A path that the host's own plain routes leave over may still be a wildcard's.
        let mut settings = self.sites(host).map(|site| &site.tls).peekable();
        let first = *settings.peek()?;
        let tls = settings.find(|tls| **tls != Tls::Off).unwrap_or(first);
        if *tls != Tls::Auto {
            return Some(tls);
        }
        let covering = host::parent(host).and_then(|parent| self.wildcard.get(parent)).map(|site| &site.tls);
        Some(covering.filter(|tls| matches!(tls, Tls::Own(_))).unwrap_or(&Tls::Internal))
    }

    /// The certificate for a handshake that names `name` and reached the address `local`.
    ///
    /// Where the name is absent or has no route, it is the one for the address. So a load balancer
    /// that sends no name still gets through, and no certificate is made for a stranger's name.
    pub(crate) fn certificate(&self, name: Option<&str>, local: IpAddr) -> Option<Arc<CertifiedKey>> {
        let of = |host: &str| match self.tls(host)? {
            Tls::Own(key) => self.certificates.get(key).cloned(),
            Tls::Off => None,
            Tls::Auto | Tls::Internal => self.mint.as_ref()?.certificate(host),
        };
        name.and_then(of).or_else(|| {
            // Behind NAT, the address in a route is not the one that the socket has.
            let local = host::from_ip(local);
            let routed = self.addresses.get_min().filter(|_| !self.addresses.contains(local.as_str()));
            of(routed.map_or(&local, |address| address)).or_else(|| self.mint.as_ref()?.certificate(&local))
        })
    }

    pub(crate) fn apply(&mut self, delta: &Delta, upkeep: &Upkeep) -> Vec<Refused> {
        let (mut touched, mut departed) = (HashSet::new(), Map::default());
        let removed: Vec<Key> = delta.removed.iter().map(|key| key.as_str().into()).collect();
        for key in removed.iter().rev() {
            match key.named() {
                Named::Route { host, path } => {
                    self.edit(host, |site| site.remove(path));
                    touched.insert(host);
                }
                Named::App { .. } => {
                    departed.extend(self.apps.remove(key).map(|app| (key.clone(), app)));
                    upkeep.forget(key.clone());
                }
                Named::Certificate { .. } => drop(self.certificates.remove(key)),
                Named::Node { .. } | Named::Other => {}
            }
        }
        let mut refused = self.follow_nodes(delta, &removed, upkeep);
        for object in delta.put.iter().filter_map(|object| object.kind.as_ref()) {
            match (self.put(object, upkeep), object) {
                (Err(reason), _) => refused.push(Refused { key: object.key(), reason: reason.to_string() }),
                (Ok(()), Kind::Route(route)) => drop(touched.insert(&route.host)),
                (Ok(()), _) => {}
            }
        }
        for host in touched {
            self.edit(host, Site::settle);
        }
        if !departed.is_empty() {
            self.departed = departed;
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
                Kind::Cluster(cluster) => self.nodes.first.clone_from(&cluster.first_node),
                Kind::Node(node) => {
                    let old = self.nodes.by_name.insert(node.name.clone(), node.clone());
                    moved.extend(
                        old.is_none_or(|old| (old.id, &old.address) != (node.id, &node.address)).then_some(&*node.name),
                    );
                }
                _ => {}
            }
        }
        if moved.is_empty() {
            return Vec::new();
        }
        let affected: Vec<_> =
            self.apps().filter(|app| app.depends_on(&moved)).map(|app| Kind::App(app.spec.clone())).collect();
        let rebuild = |app: Kind| Some(Refused { reason: self.put(&app, upkeep).err()?.to_string(), key: app.key() });
        affected.into_iter().filter_map(rebuild).collect()
    }

    fn put(&mut self, object: &Kind, upkeep: &Upkeep) -> Result<(), Box<dyn std::error::Error>> {
        match object {
            Kind::App(spec) => {
                let key = spec.key();
                let app = upkeep.build(spec, self.apps.get(&key).map(Arc::as_ref), &self.nodes)?;
                self.apps.insert(key, app);
            }
            Kind::Route(spec) => {
                let route = Route::new(spec)?;
                self.edit(&spec.host, |site| site.put(route));
            }
            Kind::Certificate(certificate) => drop(self.certificates.insert(object.key(), certificate.load()?)),
            Kind::Issuer(issuer) if issuer.name == Issuer::ROUTES => self.mint = Some(Arc::new(Mint::new(issuer)?)),
            _ => {}
        }
        Ok(())
    }

    /// Changes the site of a route's host. A site exists for as long as it has a route.
    fn edit(&mut self, pattern: &str, change: impl FnOnce(&mut Site)) {
        let (sites, name) = match pattern.strip_prefix('*') {
            Some(domain) => (&mut self.wildcard, domain.trim_start_matches('.')),
            None => (&mut self.exact, pattern),
        };
        let site = Arc::make_mut(sites.entry(name.into()).or_default());
        self.routes -= site.len();
        change(site);
        self.routes += site.len();
        if site.len() == 0 {
            sites.remove(name);
            self.addresses.remove(pattern);
        } else if host::ip_address(pattern).is_some() {
            self.addresses.insert(pattern.into());
        }
    }
}
