//! Who may have a host: one project, with one certificate, outside other projects' wildcards.

use std::collections::HashSet;

use zarpa_proto::host;
use zarpa_proto::v1::{Problem, Route};

use crate::state::State;

/// The rules that the changed `routes`, each with its index in the manifest, break in `state`.
/// They are all of one project.
pub(super) fn conflicts(state: &State, routes: &[(usize, &Route)]) -> Vec<Problem> {
    let (mut hosts, mut certified) = (HashSet::new(), HashSet::new());
    let mut problems = Vec::new();
    for (index, route) in routes {
        if hosts.insert(&route.host)
            && let Some(message) = trespass(state, route)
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

fn trespass(state: &State, route: &Route) -> Option<String> {
    let Route { host, project, .. } = route;
    if let Some(other) = state.routes_of(host).find(|other| other.project != *project) {
        return Some(format!("host {host} belongs to project {:?}", other.project));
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
