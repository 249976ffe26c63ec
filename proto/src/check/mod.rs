//! Checks a manifest on its own, and rewrites it in stored form.
//!
//! The client runs this to refuse a file offline, and the node runs it again on whatever arrives
//! through the API. Checking a checked manifest changes nothing.

mod app;
mod build;
mod fit;
mod job;
mod policy;
mod route;
mod volume;
mod workload;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

pub use self::build::{git_ref, git_url, inner_path};
pub use self::fit::misfits;
pub use self::job::job;
pub use self::workload::MAX_REPLICAS;
use crate::key::Key;
use crate::name::{self, DEFAULT_ENVIRONMENT, DEFAULT_PROJECT, NameError};
use crate::port::Listen;
use crate::v1::route::Action;
use crate::v1::{Manifest, Problem};

/// Each is compared with all the others.
const MAX_PORTS: usize = 4096;

/// Every problem that shows without looking at the cluster.
pub fn manifest(manifest: &mut Manifest) -> Vec<Problem> {
    let mut problems = Vec::new();
    let Manifest { project, environment, name, apps, routes, ports } = manifest;

    let mut top = Findings { problems: &mut problems, object: String::new() };
    top.rewrite("project", project, |text| name_or(text, DEFAULT_PROJECT));
    top.rewrite("environment", environment, |text| name_or(text, DEFAULT_ENVIRONMENT));
    top.rewrite("name", name, name::parse_owner);

    let (mut seen, mut leaves) = (HashSet::new(), HashMap::new());
    for (index, app) in apps.iter_mut().enumerate() {
        let mut findings = Findings { problems: &mut problems, object: format!("apps[{index}].") };
        (app.project, app.environment) = (project.clone(), environment.clone());
        findings.owner(&mut app.owner, name);
        app::check(app, &mut findings);
        if !seen.insert(app.key()) {
            findings.add("name", format!("app {:?} is declared twice", app.name));
        }
    }
    for (index, route) in routes.iter_mut().enumerate() {
        let before = problems.len();
        let mut findings = Findings { problems: &mut problems, object: format!("routes[{index}].") };
        (route.project, route.environment) = (project.clone(), environment.clone());
        findings.owner(&mut route.owner, name);
        route::check(route, &mut findings);
        if findings.problems.len() == before {
            route::check_leaf(route, &mut leaves, &mut findings);
        }
        if !seen.insert(route.key()) && findings.problems.len() == before {
            findings.add("host", format!("{} is declared twice: keep one, or use `split`", route.key()));
        }
    }

    if ports.len() > MAX_PORTS {
        problems.push(Problem::new(format!("ports[{MAX_PORTS}]"), format!("a manifest has at most {MAX_PORTS} ports")));
    }
    for (index, port) in ports.iter_mut().enumerate().take(MAX_PORTS) {
        let mut findings = Findings { problems: &mut problems, object: format!("ports[{index}].") };
        (port.project, port.environment) = (project.clone(), environment.clone());
        findings.owner(&mut port.owner, name);
        findings.rewrite("listen", &mut port.listen, |text| Listen::parse(text).map(|it| it.to_string()));
        if port.app.is_empty() {
            findings.add("app", "a port needs an `app`");
        } else {
            findings.rewrite("app", &mut port.app, name::parse);
        }
    }
    if problems.is_empty() {
        let apps: HashMap<_, _> = manifest.apps.iter().map(|app| (app.key(), app)).collect();
        problems = misfits(manifest, &[], |key| apps.get(key).copied());
    }
    problems
}

/// A problem for each app that the manifest names and `exists` denies.
pub fn missing_apps(manifest: &Manifest, exists: impl Fn(&Key) -> bool, hint: &str) -> Vec<Problem> {
    /// Looking for a near name reads every app, so only the first few problems get one.
    const SUGGESTIONS: usize = 20;
    let mut problems = Vec::new();
    let mut look_for = |place: (&str, usize, &str), project: &str, environment: &str, app: &str| {
        if !exists(&Key::app(project, environment, app)) {
            let declared = manifest.apps.iter().map(|app| app.name.as_str());
            let near = (problems.len() < SUGGESTIONS).then(|| name::nearest(app, declared)).flatten();
            let hint = near.map_or(hint.to_owned(), |near| format!("did you mean {near:?}?"));
            let message = format!("there is no app {app:?} in {project}/{environment}: {hint}");
            problems.push(Problem::new(format!("{}[{}].{}", place.0, place.1, place.2), message));
        }
    };
    for (index, route) in manifest.routes.iter().enumerate() {
        let field = if matches!(route.action, Some(Action::Split(_))) { "split" } else { "app" };
        let forwarded = route.apps().into_iter().map(|(app, _)| (field, app));
        for (field, app) in forwarded.chain(route.policy.iter().flat_map(|it| it.apps())) {
            look_for(("routes", index, field), &route.project, &route.environment, app);
        }
    }
    for (index, port) in manifest.ports.iter().enumerate() {
        look_for(("ports", index, "app"), &port.project, &port.environment, &port.app);
    }
    for (index, app) in manifest.apps.iter().enumerate() {
        for (field, other) in app.policy.iter().flat_map(|it| it.apps()) {
            look_for(("apps", index, field), &app.project, &app.environment, other);
        }
    }
    problems
}

pub fn name_or(text: &str, default: &str) -> Result<String, NameError> {
    name::parse(if text.is_empty() { default } else { text })
}

/// Collects the problems of one object.
struct Findings<'a> {
    problems: &'a mut Vec<Problem>,
    object: String,
}

impl Findings<'_> {
    fn add(&mut self, field: &str, message: impl Display) {
        self.problems.push(Problem::new(format!("{}{field}", self.object), message));
    }

    /// Replaces `text` with its parsed spelling, or reports why it has none.
    fn rewrite<T: Into<String>, E: Display>(
        &mut self,
        field: &str,
        text: &mut String,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) {
        match parse(text) {
            Ok(parsed) => *text = parsed.into(),
            Err(error) => self.add(field, error),
        }
    }

    /// Likewise for each of a list, without the spaces around it.
    fn rewrite_each(&mut self, field: &str, texts: &mut [String], parse: impl Fn(&str) -> Result<String, String>) {
        for (index, text) in texts.iter_mut().enumerate() {
            self.rewrite(&format!("{field}[{index}]"), text, |text| parse(text.trim()));
        }
    }

    fn owner(&mut self, owner: &mut String, manifest: &str) {
        if owner.is_empty() {
            manifest.clone_into(owner);
        } else {
            self.rewrite("owner", owner, name::parse_owner);
        }
    }
}

fn default_to<T: Default + PartialEq>(value: &mut T, default: T) {
    if *value == T::default() {
        *value = default;
    }
}
