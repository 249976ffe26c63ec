//! The state as a proposal would leave it, and the rules that hold for every kind of proposal.

use std::collections::BTreeSet;

use zarpa_proto::check;
use zarpa_proto::key::{Key, Named};
use zarpa_proto::name::ROUTES_ADD;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Delta, Manifest, Problem};

use super::{Plan, hosts};
use crate::state::{Owner, State};

pub(super) struct Draft<'a> {
    pub(super) before: &'a State,
    pub(super) after: State,
    touched: BTreeSet<Key>,
    pub(super) problems: Vec<Problem>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(before: &'a State) -> Self {
        Self { before, after: before.clone(), touched: BTreeSet::new(), problems: Vec::new() }
    }

    pub(super) fn put(&mut self, object: Kind) {
        let key = object.key();
        if self.after.get(&key) != Some(&object) {
            self.after.put(object);
            self.touched.insert(key);
        }
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.after.remove(key);
        self.touched.insert(key.clone());
    }

    /// Adds or updates the objects of a checked manifest.
    pub(super) fn declare(&mut self, manifest: &Manifest) {
        for (index, app) in manifest.apps.iter().enumerate() {
            let is_new = !matches!(self.before.get(&app.key()), Some(Kind::App(old)) if old.node == app.node);
            if is_new && !["", "*"].contains(&app.node.as_str()) && self.before.node(&app.node).is_none() {
                let message = format!("there is no node {:?}: `zctl nodes` lists them", app.node);
                self.problems.push(Problem::new(format!("apps[{index}].node"), message));
            }
            if let Err(message) = self.claim(Kind::App(app.clone())) {
                self.problems.push(Problem::new(format!("apps[{index}]"), message));
            }
        }
        let mut claimed = Vec::new();
        for (index, route) in manifest.routes.iter().enumerate() {
            let mut stored = route.clone();
            if let Some(certificate) = stored.certificate.as_mut().filter(|certificate| !certificate.key_pem.is_empty())
            {
                let reference = certificate.reference();
                let whole = Kind::Certificate(std::mem::replace(certificate, reference));
                // A stored one is the same but for its seal.
                if self.after.get(&whole.key()).is_none() {
                    self.put(whole);
                }
            }
            match self.claim(Kind::Route(stored)) {
                Ok(()) => claimed.push((index, route)),
                Err(message) => self.problems.push(Problem::new(format!("routes[{index}].host"), message)),
            }
        }

        for (index, route) in &claimed {
            if route.certificate_id().is_some_and(|id| self.after.get(&Key::certificate(id)).is_none()) {
                let message = "this cluster holds no such certificate: give its `cert` and `key` files";
                self.problems.push(Problem::new(format!("routes[{index}].tls"), message));
            }
        }
        let exists = |route: &zarpa_proto::v1::Route, app: &str| self.after.get(&route.app_key(app)).is_some();
        self.problems.extend(check::missing_apps(manifest, exists, "declare it under [apps] in a manifest"));
        claimed.retain(|(_, route)| self.touched.contains(&route.key()));
        self.problems.extend(hosts::conflicts(&self.after, &claimed));
    }

    /// Puts `object`, unless another owner has its key.
    fn claim(&mut self, object: Kind) -> Result<(), String> {
        let key = object.key();
        match self.before.get(&key).and_then(Owner::of) {
            Some(owner) if Some(&owner) != Owner::of(&object).as_ref() => Err(owned_elsewhere(&key, &owner)),
            _ => {
                self.put(object);
                Ok(())
            }
        }
    }

    pub(super) fn finish(mut self) -> Result<Plan, Vec<Problem>> {
        // What exists only for the sake of routes goes with the last of them.
        let replaced = self.touched.iter().filter_map(|key| self.before.route(key));
        for key in replaced.flat_map(zarpa_proto::v1::Route::needs).collect::<BTreeSet<_>>() {
            let incidental = match self.after.get(&key) {
                Some(Kind::App(app)) => app.owner == ROUTES_ADD,
                Some(Kind::Certificate(_)) => true,
                _ => false,
            };
            if incidental && !self.after.is_needed(&key) {
                self.remove(&key);
            }
        }
        if !self.problems.is_empty() {
            return Err(self.problems);
        }

        let (mut delta, mut changes) = (Delta::default(), Vec::new());
        for key in &self.touched {
            let (before, after) = (self.before.get(key), self.after.get(key));
            let action = match (before, after) {
                _ if before == after => continue,
                (None, _) => "add",
                (_, None) => "remove",
                _ => "update",
            };
            match after {
                Some(object) => delta.put.push(object.clone().into()),
                None => delta.removed.push(key.as_str().to_owned()),
            }
            let (kind, name) = match key.named() {
                Named::App { name } => ("app", name.to_owned()),
                Named::Route { host, path } => ("route", format!("{host}{path}")),
                _ => continue,
            };
            changes.push(Change::new(action, kind, &name));
        }
        Ok(Plan { delta, changes })
    }
}

pub(super) fn owned_elsewhere(key: &Key, owner: &Owner) -> String {
    let Owner { project, environment, name } = owner;
    if name == ROUTES_ADD {
        format!("{key} belongs to `{ROUTES_ADD}` in {project}/{environment}: remove it first, with `zctl routes rm`")
    } else {
        format!("{key} belongs to the manifest {name:?} in {project}/{environment}: change it there")
    }
}
