//! Checks a manifest on its own, and rewrites it in stored form.
//!
//! The client runs this to refuse a file offline, and the node runs it again on whatever arrives
//! through the API. Checking a checked manifest changes nothing.

mod app;
mod route;

use std::collections::HashSet;
use std::fmt::Display;

use crate::name::{self, DEFAULT_ENVIRONMENT, DEFAULT_PROJECT, NameError};
use crate::v1::route::Action;
use crate::v1::{Manifest, Problem, Route};

/// Every problem that shows without looking at the cluster.
pub fn manifest(manifest: &mut Manifest) -> Vec<Problem> {
    let mut problems = Vec::new();
    let Manifest { project, environment, name, apps, routes } = manifest;

    let mut top = Findings { problems: &mut problems, object: String::new() };
    top.rewrite("project", project, |text| name_or(text, DEFAULT_PROJECT));
    top.rewrite("environment", environment, |text| name_or(text, DEFAULT_ENVIRONMENT));
    top.rewrite("name", name, name::parse_owner);

    let mut seen = HashSet::new();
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
        if !seen.insert(route.key()) && findings.problems.len() == before {
            findings.add("host", format!("{} is declared twice: keep one, or use `split`", route.key()));
        }
    }
    problems
}

/// A problem for each app that a route names and `exists` denies.
pub fn missing_apps(manifest: &Manifest, exists: impl Fn(&Route, &str) -> bool, hint: &str) -> Vec<Problem> {
    /// Looking for a near name reads every app, so only the first few problems get one.
    const SUGGESTIONS: usize = 20;
    let mut problems = Vec::new();
    for (index, route) in manifest.routes.iter().enumerate() {
        for (app, _) in route.apps().into_iter().filter(|(app, _)| !exists(route, app)) {
            let declared = manifest.apps.iter().map(|app| app.name.as_str());
            let hint = match (problems.len() < SUGGESTIONS).then(|| name::nearest(app, declared)).flatten() {
                Some(near) => format!("did you mean {near:?}?"),
                None => hint.to_owned(),
            };
            let field = if matches!(route.action, Some(Action::Split(_))) { "split" } else { "app" };
            let scope = format!("{}/{}", route.project, route.environment);
            problems.push(Problem::new(
                format!("routes[{index}].{field}"),
                format!("there is no app {app:?} in {scope}: {hint}"),
            ));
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
