//! Each app's name under the cluster domain. These routes follow from the others, in the same revision.

use std::collections::{BTreeSet, HashMap};

use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::name::{CLUSTER_DOMAIN, MAX_NAME};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{App, Cluster, Like, Problem, Route};

use super::Draft;
use super::guard::guards;
use crate::state::State;

/// What is left of a host's 253 characters after a whole label and its dot.
const MAX_DOMAIN: usize = 189;
const SUFFIX_BYTES: usize = 3;

pub(super) fn set_domain(draft: &mut Draft<'_>, text: &str) -> Result<(), Problem> {
    let refuse = |message: &dyn std::fmt::Display| Problem::new("domain", message);
    let domain =
        if text.is_empty() { String::new() } else { host::parse_exact(text).map_err(|error| refuse(&error))? };
    // Some scripts allow no label with a digit in front beside them.
    let takes_any_label = domain.is_empty() || host::parse_exact(&format!("0.{domain}")).is_ok();
    if !takes_any_label || !host::is_certifiable(&domain) || domain.len() > MAX_DOMAIN {
        return Err(refuse(&format!(
            "{domain} can't have certified names under it: give one such as apps.example.com"
        )));
    }
    if let Some(route) = draft.before.routes_of(&format!("*.{domain}")).next() {
        return Err(refuse(&format!(
            "{} reserves its names for project {:?}: choose another domain",
            route.host, route.project
        )));
    }
    draft.put(Kind::Cluster(Cluster { domain, ..draft.before.cluster().clone() }));
    let apps = draft.before.under(Key::APPS, "").filter_map(crate::state::Owner::of);
    apps.map(|owner| owner.project).collect::<BTreeSet<_>>().iter().for_each(|project| refresh(draft, project));
    Ok(())
}

/// An app keeps the name that it has.
pub(super) fn refresh(draft: &mut Draft<'_>, project: &str) {
    let state = draft.after.clone();
    let (domain, mut guards) = (&state.cluster().domain, guards(&state, project));
    let derived = state.owners_in(project).filter(|(owner, _)| owner.name == CLUSTER_DOMAIN).flat_map(|(_, keys)| keys);
    let mut old: HashMap<_, _> =
        derived.filter_map(|key| state.route(key)).filter_map(|route| Some((app_of(route)?, route))).collect();
    for object in state.under(&format!("{}{project}/", Key::APPS), "").filter(|_| !domain.is_empty()) {
        let Kind::App(app @ App { private: false, .. }) = object else { continue };
        if !app.protocol().is_http() {
            continue;
        }
        // Losing the routes that guarded it must not open it up.
        let orphaned = old.get(&app.key()).filter(|route| route.follows().is_some() && !state.is_needed(&app.key()));
        let unguarded =
            orphaned.and_then(|route| route.action.clone()).unwrap_or_else(|| Action::App(app.name.clone()));
        let kept =
            old.get(&app.key()).map(|route| route.host.clone()).filter(|host| host::parent(host) == Some(domain));
        if kept.is_some() {
            old.remove(&app.key());
        }
        let action = match guards.remove(&app.key()) {
            Some(guard) => Action::Like(Like { host: guard.host, app: app.name.clone() }),
            None => unguarded,
        };
        draft.put(Kind::Route(Route {
            project: app.project.clone(),
            environment: app.environment.clone(),
            owner: CLUSTER_DOMAIN.to_owned(),
            host: kept.unwrap_or_else(|| free_name(&draft.after, app, domain)),
            path: "/".to_owned(),
            action: Some(action),
            ..Route::default()
        }));
    }
    old.values().for_each(|route| draft.remove(&route.key()));
}

fn app_of(route: &Route) -> Option<Key> {
    match route.action.as_ref()? {
        Action::App(app) | Action::Like(Like { app, .. }) => Some(route.app_key(app)),
        _ => None,
    }
}

/// `APP-ENVIRONMENT-PROJECT`, with a suffix where that is taken or too long.
fn free_name(state: &State, app: &App, domain: &str) -> String {
    let plain = format!("{}-{}-{}", app.name, app.environment, app.project).replace('_', "-");
    let (mut label, mut hash) = (plain.clone(), sha256(app.key().as_str().as_bytes()));
    loop {
        let host = format!("{label}.{domain}");
        if host::parse_exact(&host).is_ok()
            && !label.ends_with('-')
            && label.get(2..4) != Some("--")
            && state.routes_of(&host).next().is_none()
        {
            return host;
        }
        let words: Vec<_> = plain[..plain.len().min(MAX_NAME - 1 - 2 * SUFFIX_BYTES)]
            .split('-')
            .filter(|word| !word.is_empty())
            .collect();
        (label, hash) = (format!("{}-{}", words.join("-"), hex(&hash[..SUFFIX_BYTES])), sha256(&hash));
    }
}
