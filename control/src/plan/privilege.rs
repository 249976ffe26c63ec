//! The changes to apps, routes and ports that reach beyond a project or an environment, and so take more rights.

use std::collections::BTreeSet;

use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::port::Listen;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, Problem, Route, Workload};

use crate::access::Trust;
use crate::state::State;

const FIRST_FREE_PORT: u16 = 1024;

fn on_node(app: &Key, workload: Option<&Workload>) -> Option<String> {
    let what =
        if workload.filter(|it| it.reaches_node())?.is_command() { "runs a command on" } else { "mounts a path of" };
    Some(format!("add or change {app}, which {what} a node"))
}

fn serving<'a>(state: &'a State, app: &Key) -> Option<&'a Workload> {
    state.release(app, state.deployment(app)?.current)?.workload.as_deref()
}

/// One problem for each such change in `delta`.
pub(crate) fn needing_admin(before: &State, delta: &Delta, trust: Trust) -> Vec<Problem> {
    let deed = |object: &Kind| match object {
        _ if trust == Trust::Admin => None,
        Kind::Route(route) if trust == Trust::Member && route.host == "*" => {
            Some("claim or change the catch-all host".to_owned())
        }
        Kind::Port(port) if trust == Trust::Member => Some(format!("open or change port {}", port.listen)),
        Kind::Route(route) if route.shared && before.route(&route.key()).is_none_or(|old| !old.shared) => {
            Some(format!("share {}", route.host))
        }
        Kind::Route(route) if route.host == before.cluster().api_name => {
            Some(format!("route {}, the API's name", route.host))
        }
        Kind::App(app) if let Some(deed) = on_node(&app.key(), app.workload.as_deref()) => Some(deed),
        // Its jobs run in the release that is serving, whatever the manifest says by now.
        Kind::App(app)
            if app.routines.is_some()
                && let Some(deed) = on_node(&app.key(), serving(before, &app.key())) =>
        {
            Some(deed)
        }
        Kind::App(app) if app.files.is_some() => {
            Some(format!("add or change {}, which serves a directory of a node", app.key()))
        }
        Kind::Port(port) if Listen::parse(&port.listen).is_ok_and(|it| *it.ports.start() < FIRST_FREE_PORT) => {
            Some(format!("open port {}, which is below {FIRST_FREE_PORT}", port.listen))
        }
        Kind::App(app) if before.ports("").any(|port| port.keep_port && port.app_key() == app.key()) => {
            Some(format!("change {}, which a port with keep_port leads to", app.key()))
        }
        Kind::Port(port) if port.keep_port => Some(format!("set keep_port on port {}", port.listen)),
        Kind::Deployment(it) if !it.deleting => {
            on_node(&it.app_key(), before.app(&it.app_key()).and_then(|app| app.workload.as_deref()))
        }
        _ => None,
    };
    let deeds: BTreeSet<_> = delta.put.iter().filter_map(|object| deed(object.kind.as_ref()?)).collect();
    deeds.into_iter().map(|deed| Problem::new("", format!("only an admin of the cluster may {deed}"))).collect()
}

/// One problem for each route in `delta` by which a caller that is confined to `environment` would take or pass on another's traffic.
pub(crate) fn leaving_environment(before: &State, delta: &Delta, environment: &str) -> Vec<Problem> {
    let others = |host: &str| before.routes_of(host).find(|it| it.environment != environment);
    let wildcard = |route: &Route| {
        let parent = host::parent(&route.host).filter(|_| before.routes_of(&route.host).next().is_none())?;
        others(&format!("*.{parent}")).filter(|it| !it.shared)
    };
    let problem = |object: &Kind| {
        let Kind::Route(route) = object else { return None };
        let old = before.route(&route.key());
        let taken = old.is_none().then(|| others(&route.host).or_else(|| wildcard(route))).flatten();
        let followed = route.follows().filter(|host| old.and_then(Route::follows) != Some(host));
        let other = taken.or_else(|| others(followed?))?;
        let message = format!(
            "{} would share the traffic of {} in environment {}, and this token is confined to {environment}",
            route.key(),
            other.key(),
            other.environment
        );
        Some(Problem::new("", message))
    };
    let objects = delta.put.iter().filter(|_| !environment.is_empty());
    objects.filter_map(|object| problem(object.kind.as_ref()?)).collect()
}
