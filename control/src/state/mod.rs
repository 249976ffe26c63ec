//! The desired state at one revision, with the indexes that keep judging a change cheap.

mod lookup;

use std::ops::Bound;
use std::sync::Arc;

use imbl::ordmap::DiffItem;
use imbl::{OrdMap, OrdSet};
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::v1::Delta;
use zarpa_proto::v1::object::Kind;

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
    /// How many objects need each app, certificate, chain, list and host.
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
            Kind::Port(port) => (&port.project, &port.environment, &port.owner),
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

    /// The keys of all objects that differ from those in `earlier`.
    pub(crate) fn changed_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a Key> {
        earlier.objects.diff(&self.objects).map(|difference| match difference {
            DiffItem::Add(key, _) | DiffItem::Update { new: (key, _), .. } | DiffItem::Remove(key, _) => key,
        })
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

    /// Takes `other`'s copy of each of these objects where that is the same, so that it is in memory once.
    pub(crate) fn share(&mut self, other: &Self, keys: impl Iterator<Item = Key>) {
        for (key, theirs) in keys.filter_map(|key| other.objects.get_key_value(&key)) {
            if let Some(own) = self.objects.get_mut(key).filter(|own| *own == theirs) {
                *own = theirs.clone();
            }
        }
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
            self.digest ^= u128::from_le_bytes(object.digest());
        }
        match object {
            Kind::Port(port) => tally(&mut self.needed, port.app_key(), step),
            Kind::Held(held) => tally(&mut self.needed, Key::of(Key::CHAINS, &held.chain), step),
            Kind::App(app) => {
                self.apps = self.apps.saturating_add_signed(step);
                app.needs().into_iter().for_each(|key| tally(&mut self.needed, key, step));
            }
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

    /// The objects whose keys start with `prefix` and come after `after`, in order.
    pub(crate) fn under<'a>(&'a self, prefix: &str, after: &str) -> impl Iterator<Item = &'a Kind> + use<'a> {
        let (start, prefix) = (Key::from(after.max(prefix)), prefix.to_owned());
        let range = self.objects.range::<_, Key>((Bound::Excluded(start), Bound::Unbounded));
        range.take_while(move |(key, _)| key.as_str().starts_with(&prefix)).map(|(_, object)| object.as_ref())
    }

    pub(crate) fn owned_by<'a>(&'a self, owner: &Owner) -> impl Iterator<Item = &'a Key> + use<'a> {
        self.owned.get(owner).into_iter().flatten()
    }

    /// The objects of every owner that has this name.
    pub(crate) fn owned_under<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Key> {
        self.owned.iter().filter(move |(owner, _)| owner.name == name).flat_map(|(_, keys)| keys)
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = (&Owner, &OrdSet<Key>)> {
        self.owned.iter()
    }

    /// Each owner in `project`, with its objects.
    pub(crate) fn owners_in<'a>(&'a self, project: &'a str) -> impl Iterator<Item = (&'a Owner, &'a OrdSet<Key>)> {
        let first = Owner { project: project.to_owned(), environment: String::new(), name: String::new() };
        self.owned.range(first..).take_while(move |(owner, _)| owner.project == project)
    }

    pub(crate) fn is_needed(&self, key: &Key) -> bool {
        self.needed.contains_key(key)
    }

    /// The keys that something needs, and that start with `prefix`.
    pub(crate) fn needed_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Key> {
        self.needed
            .range(Key::from(prefix)..)
            .map(|(key, _)| key)
            .take_while(move |key| key.as_str().starts_with(prefix))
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

/// Keeps only the counts above zero.
fn tally<K: Ord + Clone>(counts: &mut OrdMap<K, usize>, key: K, step: isize) {
    match counts.get(&key).unwrap_or(&0).saturating_add_signed(step) {
        0 => counts.remove(&key),
        count => counts.insert(key, count),
    };
}
