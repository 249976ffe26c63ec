//! Who may have a host: one project, with one certificate, outside other projects' wildcards.

use std::collections::HashSet;

use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::leaf::Leaf;
use zarpa_proto::name::CLUSTER_DOMAIN;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Problem, Route, TlsMode};

use super::{Want, serving_route, want};
use crate::state::State;

/// The rules that the changed `routes`, each with its index in the manifest, break in `state`.
/// They are all of one project.
pub(super) fn conflicts(before: &State, state: &State, routes: &[(usize, &Route)]) -> Vec<Problem> {
    let (mut hosts, mut certified) = (HashSet::new(), HashSet::new());
    let mut problems = Vec::new();
    for (index, route) in routes {
        if let Some(message) = misled(state, route) {
            problems.push(Problem::new(format!("routes[{index}].like"), message));
        }
        if let Some(other) = state.routes_at(&route.host, &route.path).find(|it| it.environment != route.environment) {
            let message =
                format!("{} belongs to environment {:?}, and so does all of that path", other.key(), other.environment);
            problems.push(Problem::new(format!("routes[{index}].path"), message));
        }
        if hosts.insert(&route.host)
            && let Some(message) = trespass(state, route)
                .or_else(|| demanded_elsewhere(before, route))
                .or_else(|| uncertifiable(state, &route.host))
                .or_else(|| half_passed_through(state, &route.host))
        {
            problems.push(Problem::new(format!("routes[{index}].host"), message));
        }
        if let Some(id) = route.certificate_id().filter(|_| certified.insert(&route.host))
            && let Some(other) =
                state.routes_of(&route.host).find(|other| other.certificate_id().is_some_and(|it| it != id))
        {
            let message = format!("{} has another certificate, and a host has only one", other.key());
            problems.push(Problem::new(format!("routes[{index}].tls"), message));
        }
    }
    problems
}

/// The problem with a host whose last route has gone, if others follow it.
pub(super) fn abandoned(state: &State, host: &str) -> Option<Problem> {
    if !state.is_needed(&Key::of(Key::HOSTS, host)) || state.routes_of(host).next().is_some() {
        return None;
    }
    let follower = &state.routes("").find(|route| route.follows() == Some(host) && route.owner != CLUSTER_DOMAIN)?.host;
    Some(Problem::new(
        "",
        format!("{host} can't be removed: {follower} still follows it, and `zctl domains move` moves that"),
    ))
}

/// A host follows one of its own project, and that one follows none.
fn misled(state: &State, route: &Route) -> Option<String> {
    let followed = route.follows()?;
    match state.routes_of(followed).next().filter(|first| first.project == route.project) {
        None => Some(format!("project {} has no routes for {followed}: `zctl routes` lists them", route.project)),
        Some(first) if first.follows().is_some() || first.owner == CLUSTER_DOMAIN => {
            Some(format!("{followed} has no routes of its own to follow: name the host or the app that it goes to"))
        }
        Some(first) if first.tls() == TlsMode::Passthrough => {
            Some(format!("{followed} passes TLS through, so it has no routes to follow"))
        }
        Some(_) => {
            let is_followed = state.is_needed(&Key::of(Key::HOSTS, &route.host));
            is_followed.then(|| format!("other hosts follow {}, so it can't follow one itself", route.host))
        }
    }
}

fn half_passed_through(state: &State, host: &str) -> Option<String> {
    state.route(&Key::route(host, "/")).filter(|root| root.tls() == TlsMode::Passthrough)?;
    let has_more = state.routes_of(host).nth(1).is_some() || state.is_needed(&Key::of(Key::HOSTS, host));
    has_more.then(|| format!("{host} passes TLS through, so it has that one route, and no host follows it"))
}

fn demanded_elsewhere(before: &State, route: &Route) -> Option<String> {
    let holder =
        serving_route(before, &route.host).filter(|it| it.host != route.host && it.project != route.project)?;
    Some(format!("host {} belongs to project {:?}, which serves it on demand", route.host, holder.project))
}

/// The catch-all is of use without certificates, and so is let through.
fn uncertifiable(state: &State, host: &str) -> Option<String> {
    match want(state, host) {
        Want::Impossible(why) if host != "*" => Some(format!("{host}: {why}")),
        Want::Own(id) => match state.get(&Key::certificate(id))? {
            Kind::Certificate(certificate) => Leaf::from_pem(&certificate.chain_pem).ok()?.wrong_name(host),
            _ => None,
        },
        _ => None,
    }
}

fn trespass(state: &State, route: &Route) -> Option<String> {
    let Route { host, project, .. } = route;
    if let Some(other) = state.routes_of(host).find(|other| other.project != *project) {
        return Some(format!("host {host} belongs to project {:?}", other.project));
    }
    if host.strip_prefix("*.") == Some(&state.cluster().domain) {
        return Some(format!("{host} is the cluster domain's"));
    }
    let is_shared = |wildcard: &str| state.routes_of(wildcard).any(|route| route.shared);
    if let Some(domain) = host.strip_prefix("*.") {
        let other = state.projects_below(domain).find(|other| other != project).filter(|_| !is_shared(host))?;
        return Some(format!(
            "project {other:?} has a host under {host}: set shared = true on the wildcard to allow that"
        ));
    }
    let wildcard = format!("*.{}", host::parent(host)?);
    let holder =
        state.routes_of(&wildcard).next().filter(|holder| holder.project != *project && !is_shared(&wildcard))?;
    Some(format!("{wildcard} reserves {host} for project {:?}, unless that route sets shared = true", holder.project))
}
