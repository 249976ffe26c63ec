//! Customer domains: whole hosts that are added, moved and removed in batches, without a manifest.

use std::collections::BTreeSet;

use zarpa_proto::check;
use zarpa_proto::host::{self, HostPattern};
use zarpa_proto::key::Key;
use zarpa_proto::name::{self, DEFAULT_ENVIRONMENT, DEFAULT_PROJECT, DOMAINS_ADD};
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{AddDomainsRequest, Like, Manifest, MoveDomainsRequest, Problem, RemoveDomainsRequest, Route};

use super::Draft;
use super::draft::owned_elsewhere;
use super::guard::guards;
use crate::state::Owner;

pub(crate) const MAX_BATCH: usize = 10_000;

type Planned = Result<(), Vec<Problem>>;

/// Points anew a host that `domains add` made.
pub(super) fn add(draft: &mut Draft<'_>, request: &AddDomainsRequest) -> Planned {
    let owner = owner(&request.project, &request.environment)?;
    point(draft, &owner, parse_hosts(&request.hosts)?, &action(&request.app, &request.like)?)
}

pub(super) fn move_to(draft: &mut Draft<'_>, request: &MoveDomainsRequest) -> Planned {
    let (owner, state) = (owner(&request.project, &request.environment)?, draft.before);
    let hosts = match (&request.hosts[..], request.from_app.is_empty() && request.from_like.is_empty()) {
        ([], false) => {
            let from = Some(action(&request.from_app, &request.from_like)?);
            let routes = state.owned_by(&owner).filter_map(|key| state.route(key));
            routes.filter(|route| route.action == from).map(|route| route.host.clone()).collect()
        }
        ([_, ..], true) => owned_hosts(draft, &owner, &request.hosts)?,
        _ => return Err(one("hosts", "say which domains to move: by their hosts, or by where they go now")),
    };
    if hosts.is_empty() {
        return Err(one(
            "",
            format!("no domain in {}/{} goes there: `zctl domains` lists them", owner.project, owner.environment),
        ));
    }
    point(draft, &owner, hosts, &action(&request.app, &request.like)?)
}

pub(super) fn remove(draft: &mut Draft<'_>, request: &RemoveDomainsRequest) -> Planned {
    let hosts = owned_hosts(draft, &owner(&request.project, &request.environment)?, &request.hosts)?;
    hosts.iter().for_each(|host| draft.remove(&Key::route(host, "/")));
    Ok(())
}

/// In stored spelling, each once.
pub(crate) fn parse_hosts(hosts: &[String]) -> Result<Vec<String>, Vec<Problem>> {
    if !(1..=MAX_BATCH).contains(&hosts.len()) {
        return Err(one("hosts", format!("a batch has from 1 to {MAX_BATCH} hosts, not {}", hosts.len())));
    }
    let (mut seen, mut parsed, mut problems) = (BTreeSet::new(), Vec::new(), Vec::new());
    for (index, text) in hosts.iter().enumerate() {
        match HostPattern::parse(text).map(String::from) {
            Ok(host) => parsed.extend(seen.insert(host.clone()).then_some(host)),
            Err(error) => problems.push(Problem::new(format!("hosts[{index}]"), error)),
        }
    }
    if problems.is_empty() { Ok(parsed) } else { Err(problems) }
}

fn one(place: &str, message: impl std::fmt::Display) -> Vec<Problem> {
    vec![Problem::new(place, message)]
}

fn owner(project: &str, environment: &str) -> Result<Owner, Vec<Problem>> {
    Ok(Owner {
        project: check::name_or(project, DEFAULT_PROJECT).map_err(|error| one("project", error))?,
        environment: check::name_or(environment, DEFAULT_ENVIRONMENT).map_err(|error| one("environment", error))?,
        name: DOMAINS_ADD.to_owned(),
    })
}

fn action(app: &str, like: &str) -> Result<Action, Vec<Problem>> {
    match (app, like) {
        _ if app.is_empty() == like.is_empty() => Err(one("app", "give one of `app` and `like`")),
        (app, "") => name::parse(app).map(Action::App).map_err(|error| one("app", error)),
        (_, like) => {
            let host = HostPattern::parse(like).map_err(|error| one("like", error))?.into();
            Ok(Action::Like(Like { host, app: String::new() }))
        }
    }
}

fn owned_hosts(draft: &Draft<'_>, owner: &Owner, hosts: &[String]) -> Result<Vec<String>, Vec<Problem>> {
    let hosts = parse_hosts(hosts)?;
    let fault = |host: &String| {
        let key = Key::route(host, "/");
        Some(Problem::new(
            "hosts",
            match draft.before.get(&key).and_then(Owner::of) {
                Some(found) if found == *owner => return None,
                Some(Owner { project, environment, name }) if name == DOMAINS_ADD => {
                    format!(
                        "{host} is in {project}/{environment}: pass --project {project} --environment {environment}"
                    )
                }
                Some(other) => owned_elsewhere(&key, &other),
                None => format!("there is no domain {host}: `zctl domains` lists them"),
            },
        ))
    };
    let problems: Vec<_> = hosts.iter().filter_map(fault).collect();
    if problems.is_empty() { Ok(hosts) } else { Err(problems) }
}

fn point(draft: &mut Draft<'_>, owner: &Owner, hosts: Vec<String>, action: &Action) -> Planned {
    let Owner { project, environment, name } = owner.clone();
    if let Action::App(app) = action {
        let key = Key::app(&project, &environment, app);
        if draft.before.get(&key).is_none() {
            return Err(one(
                "app",
                format!("there is no app {app:?} in {project}/{environment}: declare it in a manifest"),
            ));
        }
        draft.warnings.extend(guards(draft.before, &project).get(&key).map(|guard| {
            format!(
                "this leads to all of app {app}, whereas {}: `--like {}` would keep that rule",
                guard.rule, guard.host
            )
        }));
    }
    if let Some(host) = hosts.iter().find(|host| *host == "*" || !host::is_certifiable(host)) {
        return Err(one(
            "hosts",
            format!("{host:?} is not a name that a CA certifies: use letters, digits and inner hyphens"),
        ));
    }
    let route = |host| Route { host, action: Some(action.clone()), ..Route::default() };
    let mut manifest =
        Manifest { project, environment, name, routes: hosts.into_iter().map(route).collect(), ..Manifest::default() };
    draft.problems.extend(check::manifest(&mut manifest));
    draft.declare(&manifest);
    // A fault of the host that they all follow is said once.
    draft.problems.dedup_by(|later, first| later.message == first.message);
    draft.problems.iter_mut().for_each(|problem| problem.place = "hosts".to_owned());
    Ok(())
}
