//! The desired state at one revision, with the indexes that keep judging a change cheap.

use std::ops::Bound;
use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use zarpa_proto::certificate::sha256;
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Delta, Event, Node, Route, Token};

/// Cloning it is free, and a clone shares all that neither copy has changed.
#[derive(Clone, Default)]
pub(crate) struct State {
    revision: u64,
    /// Counts every commit, those that make no new revision too.
    pub(crate) version: u64,
    /// The XOR of the digests of the served objects, so that a change costs what it changes.
    digest: u128,
    objects: OrdMap<Key, Arc<Kind>>,
    owned: OrdMap<Owner, OrdSet<Key>>,
    /// How many routes need each app and certificate.
    needed: OrdMap<Key, usize>,
    /// How many routes each project has directly under each domain, by domain and project.
    below: OrdMap<(String, String), usize>,
    routes: usize,
    apps: usize,
}

/// A manifest, or `routes add`, in one environment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Owner {
    pub(crate) project: String,
    pub(crate) environment: String,
    pub(crate) name: String,
}

impl Owner {
    pub(crate) fn of(object: &Kind) -> Option<Self> {
        let (project, environment, name) = match object {
            Kind::App(app) => (&app.project, &app.environment, &app.owner),
            Kind::Route(route) => (&route.project, &route.environment, &route.owner),
            _ => return None,
        };
        Some(Self { project: project.clone(), environment: environment.clone(), name: name.clone() })
    }
}

impl State {
    pub(crate) fn revision(&self) -> u64 {
        self.revision
    }

    pub(crate) fn digest(&self) -> [u8; 16] {
        self.digest.to_le_bytes()
    }

    /// All objects, as a step from nothing.
    pub(crate) fn everything(&self) -> Delta {
        let put = self.objects.values().map(|object| Kind::clone(object).into()).collect();
        Delta { revision: self.revision, put, removed: Vec::new() }
    }

    /// The step from `earlier` to this, for the served objects. What the two share is not looked at.
    pub(crate) fn served_since(&self, earlier: &Self) -> Delta {
        let mut delta = Delta { revision: self.revision, ..Delta::default() };
        for difference in earlier.objects.diff(&self.objects) {
            match difference {
                DiffItem::Add(key, object) | DiffItem::Update { new: (key, object), .. } if key.is_served() => {
                    delta.put.push(Kind::clone(object).into());
                }
                DiffItem::Remove(key, _) if key.is_served() => delta.removed.push(key.as_str().to_owned()),
                _ => {}
            }
        }
        delta
    }

    pub(crate) fn apply(&mut self, delta: &Delta) {
        for key in &delta.removed {
            self.remove(&key.as_str().into());
        }
        for object in delta.put.iter().filter_map(|object| object.kind.clone()) {
            self.put(object);
        }
        self.revision = delta.revision;
    }

    pub(crate) fn put(&mut self, object: Kind) {
        let key = object.key();
        self.remove(&key);
        if let Some(owner) = Owner::of(&object) {
            self.owned.entry(owner).or_default().insert(key.clone());
        }
        self.count(&key, &object, 1);
        self.objects.insert(key, Arc::new(object));
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        let Some(object) = self.objects.remove(key) else { return };
        if let Some(owner) = Owner::of(&object)
            && let Some(keys) = self.owned.get_mut(&owner)
        {
            keys.remove(key);
            if keys.is_empty() {
                self.owned.remove(&owner);
            }
        }
        self.count(key, &object, -1);
    }

    fn count(&mut self, key: &Key, object: &Kind, step: isize) {
        if key.is_served() {
            self.digest ^= u128::from_le_bytes(digest_of(object));
        }
        match object {
            Kind::App(_) => self.apps = self.apps.saturating_add_signed(step),
            Kind::Route(route) => {
                self.routes = self.routes.saturating_add_signed(step);
                route.needs().into_iter().for_each(|key| tally(&mut self.needed, key, step));
                if let Some(parent) = host::parent(&route.host).filter(|_| !route.host.starts_with('*')) {
                    tally(&mut self.below, (parent.to_owned(), route.project.clone()), step);
                }
            }
            _ => {}
        }
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Kind> {
        self.objects.get(key).map(Arc::as_ref)
    }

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
        self.under(Key::TOKENS, "").filter_map(|object| match object {
            Kind::Token(token) => Some(token),
            _ => None,
        })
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
        match self.get(&Key::CLUSTER.into()) {
            Some(Kind::Cluster(cluster)) => cluster.name.clone(),
            _ => String::new(),
        }
    }

    /// The objects whose keys start with `prefix` and come after `after`, in order.
    pub(crate) fn under<'a>(&'a self, prefix: &str, after: &str) -> impl Iterator<Item = &'a Kind> + use<'a> {
        let (start, prefix) = (Key::from(after.max(prefix)), prefix.to_owned());
        let range = self.objects.range::<_, Key>((Bound::Excluded(start), Bound::Unbounded));
        range.take_while(move |(key, _)| key.as_str().starts_with(&prefix)).map(|(_, object)| object.as_ref())
    }

    /// In order of their keys, from the one after `after`.
    pub(crate) fn routes<'a>(&'a self, after: &str) -> impl Iterator<Item = &'a Route> + use<'a> {
        self.under(Key::ROUTES, after).filter_map(as_route)
    }

    pub(crate) fn routes_of<'a>(&'a self, host: &str) -> impl Iterator<Item = &'a Route> + use<'a> {
        let root = Key::route(host, "/");
        self.route(&root).into_iter().chain(self.under(root.as_str(), "").filter_map(as_route))
    }

    pub(crate) fn apps_of<'a>(&'a self, project: &str, environment: &str) -> impl Iterator<Item = &'a App> + use<'a> {
        self.under(Key::app(project, environment, "").as_str(), "").filter_map(|object| match object {
            Kind::App(app) => Some(app),
            _ => None,
        })
    }

    pub(crate) fn owned_by<'a>(&'a self, owner: &Owner) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.owned.get(owner).into_iter().flatten()
    }

    pub(crate) fn is_needed(&self, key: &Key) -> bool {
        self.needed.contains_key(key)
    }

    /// The projects that have a host directly under `domain`.
    pub(crate) fn projects_below<'a>(&'a self, domain: &'a str) -> impl Iterator<Item = &'a str> {
        let range = self.below.range((domain.to_owned(), String::new())..);
        range.take_while(move |((parent, _), _)| parent == domain).map(|((_, project), _)| project.as_str())
    }

    pub(crate) fn route_count(&self) -> usize {
        self.routes
    }

    pub(crate) fn app_count(&self) -> usize {
        self.apps
    }
}

/// Leaves out private keys, which each node holds in another form or not at all.
pub(crate) fn digest_of(object: &Kind) -> [u8; 16] {
    let hash = match object {
        Kind::Certificate(certificate) => sha256(certificate.id.as_bytes()),
        Kind::Issuer(issuer) => sha256(issuer.cert_pem.as_bytes()),
        _ => {
            let mut bytes = Vec::with_capacity(object.encoded_len());
            object.encode(&mut bytes);
            sha256(&bytes)
        }
    };
    std::array::from_fn(|index| hash[index])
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

/// Keeps only the counts above zero.
fn tally<K: Ord + Clone>(counts: &mut OrdMap<K, usize>, key: K, step: isize) {
    match counts.get(&key).unwrap_or(&0).saturating_add_signed(step) {
        0 => counts.remove(&key),
        count => counts.insert(key, count),
    };
}
