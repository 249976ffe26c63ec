//! The state as a proposal would leave it, and the rules that hold for every kind of proposal.

use std::collections::{BTreeSet, HashSet};

use zarpa_proto::check;
use zarpa_proto::key::{Key, Named};
use zarpa_proto::name::{CLUSTER_DOMAIN, DOMAINS_ADD, LABELS, ROUTES_ADD};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Delta, Manifest, Pending, Problem};

use super::{Author, Plan, app_names, deployments, fence, fit, hosts, volumes};
use crate::state::{Owner, State};

pub(super) struct Draft<'a> {
    pub(super) before: &'a State,
    pub(super) after: State,
    touched: BTreeSet<Key>,
    subjects: HashSet<Key>,
    pub(super) problems: Vec<Problem>,
    pub(super) warnings: Vec<String>,
    pub(super) pending: Vec<Pending>,
    pub(super) author: Author,
    pub(super) allows_empty_volumes: bool,
}

impl<'a> Draft<'a> {
    pub(super) fn new(before: &'a State) -> Self {
        Self {
            before,
            after: before.clone(),
            touched: BTreeSet::new(),
            subjects: HashSet::new(),
            problems: Vec::new(),
            warnings: Vec::new(),
            pending: Vec::new(),
            author: Author::default(),
            allows_empty_volumes: false,
        }
    }

    pub(super) fn put(&mut self, object: Kind) {
        let key = object.key();
        self.subjects.insert(key.clone());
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
            for secret in app.workload.iter().flat_map(|it| it.secrets.values()) {
                if self.before.get(&Key::secret(&app.project, &app.environment, secret)).is_none() {
                    let message = format!(
                        "there is no secret {secret} in {}/{}: `zctl secrets set {secret}` makes it",
                        app.project, app.environment
                    );
                    self.problems.push(Problem::new(format!("apps[{index}].env"), message));
                }
            }
            let mut app = fence::app(self, app, index);
            fence::build(self, &mut app, index);
            if let Err(message) = self.claim(Kind::App(app)) {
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
                self.subjects.insert(whole.key());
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
            if route.certificate_id().is_some_and(|id| !self.may_use(route, id)) {
                let message = "this project has no such certificate: give its `cert` and `key` files";
                self.problems.push(Problem::new(format!("routes[{index}].tls"), message));
            }
        }
        for (index, port) in manifest.ports.iter().enumerate() {
            if let Err(message) = self.claim(Kind::Port(port.clone())) {
                self.problems.push(Problem::new(format!("ports[{index}].listen"), message));
            }
        }
        self.problems.extend(fit::problems(self.before, &self.after, manifest));
        let exists = |app: &Key| self.after.get(app).is_some();
        self.problems.extend(check::missing_apps(manifest, exists, "declare it under [apps] in a manifest"));
        claimed.retain(|(_, route)| self.touched.contains(&route.key()));
        self.problems.extend(hosts::conflicts(self.before, &self.after, &claimed));
    }

    /// A certificate's id is no secret, so it takes the key, or a route of the project that has it already.
    fn may_use(&self, route: &zarpa_proto::v1::Route, id: &str) -> bool {
        let (key, has_it) =
            (route.key(), |key: &Key| self.before.route(key).is_some_and(|it| it.certificate_id() == Some(id)));
        let mut own = self.before.owners_in(&route.project).flat_map(|(_, keys)| keys);
        self.subjects.contains(&Key::certificate(id)) || has_it(&key) || own.any(has_it)
    }

    /// Puts `object`, unless another owner has its key.
    fn claim(&mut self, object: Kind) -> Result<(), String> {
        let key = object.key();
        // A manifest may take over what labels have made, to give it more than labels can.
        let takes_over = |owner: &Owner| {
            let is_same_place = Owner::of(&object)
                .is_some_and(|it| (&it.project, &it.environment) == (&owner.project, &owner.environment));
            owner.name == LABELS && is_same_place && !matches!(&object, Kind::App(app) if !app.discovered)
        };
        match self.before.get(&key).and_then(Owner::of) {
            Some(owner) if Some(&owner) != Owner::of(&object).as_ref() && !takes_over(&owner) => {
                Err(owned_elsewhere(&key, &owner))
            }
            _ => {
                fence::lists(self, &object);
                self.put(object);
                Ok(())
            }
        }
    }

    /// Leaves out a customer domain that is its host's only route, which bears on nothing else.
    fn touched_projects(&self) -> BTreeSet<String> {
        let objects = self.touched.iter().filter_map(|key| self.after.get(key).or_else(|| self.before.get(key)));
        let is_alone =
            |route: &zarpa_proto::v1::Route| self.after.routes_of(&route.host).all(|it| it.owner == DOMAINS_ADD);
        let others = objects
            .filter(|object| !matches!(object, Kind::Route(route) if route.owner == DOMAINS_ADD && is_alone(route)));
        others.filter_map(Owner::of).map(|owner| owner.project).collect()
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
        let gone = self.touched.iter().filter_map(|key| self.before.route(key)).map(|route| &route.host);
        self.problems
            .extend(gone.collect::<BTreeSet<_>>().into_iter().filter_map(|host| hosts::abandoned(&self.after, host)));
        let apps = self.subjects.iter().chain(&self.touched).filter(|key| key.as_str().starts_with(Key::APPS));
        let apps: BTreeSet<_> = apps.cloned().collect();
        volumes::follow(&mut self, &apps);
        apps.iter().for_each(|app| deployments::follow(&mut self, app));
        if !self.problems.is_empty() {
            return Err(self.problems);
        }
        if !self.after.cluster().domain.is_empty() {
            self.touched_projects().iter().for_each(|project| app_names::refresh(&mut self, project));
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
                Named::Port { listen, app } => ("port", format!("{listen} to {app}")),
                Named::Deployment if !self.touched.contains(&key.as_kind(Key::APPS)) => {
                    ("deployment", key.as_str().rsplit('/').next().unwrap_or_default().to_owned())
                }
                _ if let Some(volume) = self.after.volume(key) => ("volume", volume.name.clone()),
                _ if key.as_str() == Key::CLUSTER => ("setting", CLUSTER_DOMAIN.to_owned()),
                _ => continue,
            };
            changes.push(Change::new(action, kind, &name));
        }
        Ok(Plan { delta, changes, subjects: self.subjects, warnings: self.warnings, pending: self.pending })
    }
}

pub(super) fn owned_elsewhere(key: &Key, owner: &Owner) -> String {
    let Owner { project, environment, name } = owner;
    match name.as_str() {
        ROUTES_ADD | DOMAINS_ADD => {
            format!(
                "{key} belongs to `{name}` in {project}/{environment}: remove it first, with `zctl {}`",
                name.replace("add", "rm")
            )
        }
        LABELS => format!("{key} comes from a container's labels, in {project}/{environment}: change it there"),
        CLUSTER_DOMAIN => format!("{key} is the name of an app in {project}/{environment}, under the cluster domain"),
        _ => format!("{key} belongs to the manifest {name:?} in {project}/{environment}: change it there"),
    }
}
