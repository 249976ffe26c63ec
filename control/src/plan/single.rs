//! Adding and removing one route, without a manifest.

use zarpa_proto::host::HostPattern;
use zarpa_proto::key::Key;
use zarpa_proto::name::{DEFAULT_ENVIRONMENT, DEFAULT_PROJECT, MAX_NAME, ROUTES_ADD};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{App, Manifest, Problem, RemoveRouteRequest, Route};
use zarpa_proto::{check, path};

use super::Draft;
use super::draft::owned_elsewhere;
use crate::state::{Owner, State};

/// Replaces the route if `routes add` made it.
pub(super) fn add(draft: &mut Draft<'_>, mut route: Route, app: Option<App>) -> Result<(), Vec<Problem>> {
    // The app's name follows from the checked route, so it has a stand-in until then.
    const UNNAMED: &str = "new";
    if app.is_some() {
        route.action = Some(Action::App(UNNAMED.to_owned()));
    }
    let mut manifest = Manifest {
        project: route.project.clone(),
        environment: route.environment.clone(),
        name: ROUTES_ADD.to_owned(),
        apps: app.map(|app| App { name: UNNAMED.to_owned(), owner: String::new(), ..app }).into_iter().collect(),
        routes: vec![Route { owner: String::new(), ..route }],
        ports: Vec::new(),
    };
    let problems = check::manifest(&mut manifest);
    if !problems.is_empty() {
        return Err(problems);
    }
    if let ([app], [route]) = (&mut manifest.apps[..], &mut manifest.routes[..]) {
        app.name = app_name(draft.before, route);
        route.action = Some(Action::App(app.name.clone()));
    }
    draft.declare(&manifest);
    Ok(())
}

/// `shop-example-com-api` for `shop.example.com/api`, numbered if another route's app has that name.
fn app_name(state: &State, route: &Route) -> String {
    let spelled = format!("{}{}", route.host.replace('*', "any"), route.path).to_ascii_lowercase();
    let mut stem = spelled
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("-");
    stem.truncate(MAX_NAME - 8);
    if stem.is_empty() {
        stem.push_str("app");
    }
    let current = state.route(&route.key()).map(Route::apps).unwrap_or_default();
    let (mut name, mut number) = (stem.clone(), 1);
    loop {
        match state.get(&route.app_key(&name)) {
            Some(Kind::App(app)) if app.owner != ROUTES_ADD || current != [(name.as_str(), 1)] => number += 1,
            _ => return name,
        }
        name = format!("{stem}-{number}");
    }
}

pub(super) fn remove(draft: &mut Draft<'_>, request: &RemoveRouteRequest) -> Result<(), Problem> {
    let host = HostPattern::parse(&request.host).map_err(|error| Problem::new("host", error))?.to_string();
    let key = Key::route(&host, &path::parse_prefix(&request.path).map_err(|error| Problem::new("path", error))?);
    let caller = Owner {
        project: check::name_or(&request.project, DEFAULT_PROJECT).map_err(|error| Problem::new("project", error))?,
        environment: check::name_or(&request.environment, DEFAULT_ENVIRONMENT)
            .map_err(|error| Problem::new("environment", error))?,
        name: ROUTES_ADD.to_owned(),
    };
    let message = match draft.before.get(&key).and_then(Owner::of) {
        Some(owner) if owner == caller => {
            draft.remove(&key);
            return Ok(());
        }
        Some(Owner { project, environment, name }) if name == ROUTES_ADD => {
            format!("{key} is in {project}/{environment}: pass --project {project} --environment {environment}")
        }
        Some(owner) => owned_elsewhere(&key, &owner),
        None => format!("there is no {key}: `zctl routes` lists them"),
    };
    Err(Problem::new("", message))
}
