//! The rules that routes put in front of apps, which a host that led straight to an app would get round.

use std::collections::BTreeMap;

use zarpa_proto::key::Key;
use zarpa_proto::name::{CLUSTER_DOMAIN, DOMAINS_ADD};
use zarpa_proto::v1::{Route, TlsMode};

use crate::state::State;

pub(super) struct Guard {
    pub(super) host: String,
    /// Such as "shop.example.com keeps /admin from it".
    pub(super) rule: String,
}

/// For each app of `project` that has one, the first such rule.
pub(super) fn guards(state: &State, project: &str) -> BTreeMap<Key, Guard> {
    // Customer domains may be very many, and one has a rule only if another owner has a path on it.
    let owners =
        state.owners_in(project).filter(|(owner, _)| ![DOMAINS_ADD, CLUSTER_DOMAIN].contains(&owner.name.as_str()));
    let routes = owners.flat_map(|(_, keys)| keys).filter_map(|key| state.route(key));
    let mut guards = BTreeMap::new();
    for route in
        routes.flat_map(|route| [Some(route), root(state, route).filter(|root| root.owner == DOMAINS_ADD)]).flatten()
    {
        for (app, _) in route.apps() {
            if let Some(rule) = rule(state, route, app) {
                guards.entry(route.app_key(app)).or_insert(Guard { host: route.host.clone(), rule });
            }
        }
    }
    guards
}

fn root<'a>(state: &'a State, route: &Route) -> Option<&'a Route> {
    state.route(&Key::route(&route.host, "/"))
}

fn rule(state: &State, route: &Route, app: &str) -> Option<String> {
    let Route { host, path, .. } = route;
    let leads_there =
        |other: &Route| other.environment == route.environment && other.apps().iter().any(|(it, _)| *it == app);
    if route.tls() == TlsMode::Passthrough {
        return Some(format!("{host} leaves TLS to it"));
    }
    if let Some(key) = route.policy.as_ref().and_then(|policy| policy.guard()) {
        return Some(format!("{host} guards it with `{key}`"));
    }
    let mut beside = state.routes_at(host, path);
    if beside.any(|it| !leads_there(it)) || !state.route(&Key::route(host, path)).is_some_and(leads_there) {
        return Some(format!("{host} lets only some requests for {path} reach it"));
    }
    if path != "/" && !route.strip_prefix && !root(state, route).is_some_and(leads_there) {
        return Some(format!("{host} lets only {path} reach it"));
    }
    let below = Key::route(host, &format!("{}/", path.trim_end_matches('/')));
    let other = state
        .routes(below.as_str())
        .take_while(|it| it.key().as_str().starts_with(below.as_str()))
        .find(|it| !leads_there(it))?;
    Some(format!("{host} keeps {} from it", other.path))
}
