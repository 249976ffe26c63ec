//! The apps, routes and instances that the labels of other people's containers ask for.

use std::collections::{BTreeMap, HashMap, HashSet};

use zarpa_proto::check;
use zarpa_proto::key::Key;
use zarpa_proto::name::LABELS;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::route::Action;
use zarpa_proto::v1::{App, Complaint, Deployment, Duty, Found, Instance, Manifest, Problem, Route, TlsMode};

use super::{Draft, Plan};
use crate::state::State;

/// What the nodes' engines show.
pub(crate) struct Sighting<'a> {
    pub(crate) found: Vec<(&'a str, &'a Found)>,
    /// The nodes whose engines can't be listed now. What they had stays as it is.
    pub(crate) silent: HashSet<&'a str>,
    pub(crate) now: u64,
    pub(crate) stale_ms: u64,
}

/// `unclaimed` remembers since when no container has asked for each object.
pub(crate) fn discover(
    state: &State,
    sighting: &Sighting<'_>,
    unclaimed: &mut HashMap<Key, u64>,
) -> (Result<Plan, Vec<Problem>>, Vec<Complaint>) {
    let (mut draft, mut claimed, mut complaints) = (Draft::new(state), HashSet::new(), Vec::new());
    let known: HashMap<_, _> =
        state.deployments().flat_map(|it| &it.instances).map(|it| (it.container.as_str(), it)).collect();
    // Nodes that share an engine all see its containers, and each stays with the node that has it.
    let mut found = sighting.found.clone();
    found.sort_by_key(|(node, found)| known.get(found.container.as_str()).is_none_or(|it| it.node != *node));
    let (mut seen, mut members) = (HashSet::new(), BTreeMap::<Key, Vec<Instance>>::new());
    for (node, found) in found.into_iter().filter(|(_, found)| seen.insert(found.container.as_str())) {
        let mut faults = Vec::new();
        match admit_app(&mut draft, found) {
            Err(why) => faults.push(why),
            Ok(app) => {
                faults.extend(
                    found
                        .hosts
                        .iter()
                        .filter_map(|host| admit_route(&mut draft, found, host, &mut claimed, unclaimed).err()),
                );
                let new = || Instance {
                    id: fastrand::u64(1..),
                    duty: Duty::Serving.into(),
                    revision: state.revision() + 1,
                    ..Instance::default()
                };
                let kept =
                    known.get(found.container.as_str()).filter(|it| it.node == node && it.duty() == Duty::Serving);
                let instance = kept.map_or_else(new, |it| Instance::clone(it));
                let (node, container) = (node.to_owned(), found.container.clone());
                members.entry(app.key()).or_default().push(Instance {
                    node,
                    container,
                    protocol: app.protocol,
                    ..instance
                });
            }
        }
        let Found { name, project, environment, app, .. } = found.clone();
        let blank =
            Complaint { node: node.to_owned(), container: name, project, environment, app, reason: String::new() };
        complaints.extend(faults.into_iter().map(|reason| Complaint { reason, ..blank.clone() }));
    }

    let mut is_unsure = HashSet::new();
    for key in state.deployments().map(Deployment::app_key).chain(members.keys().cloned()).collect::<HashSet<_>>() {
        let Some(app) = draft.after.app(&key).filter(|app| app.discovered).cloned() else { continue };
        let blank = || Deployment {
            project: app.project,
            environment: app.environment,
            app: app.name,
            ..Deployment::default()
        };
        let mut deployment = state.deployment(&key).cloned().unwrap_or_else(blank);
        let is_unheard = |it: &Instance| {
            !it.container.is_empty() && sighting.silent.contains(&*it.node) && !seen.contains(&*it.container)
        };
        is_unsure.extend(deployment.instances.iter().any(is_unheard).then(|| key.clone()));
        deployment.instances.retain(|it| it.container.is_empty() || is_unheard(it));
        deployment.instances.extend(members.get(&key).into_iter().flatten().cloned());
        deployment.instances.sort_by_key(|it| it.id);
        draft.put(Kind::Deployment(deployment));
    }
    claimed.extend(members.into_keys());

    // A route answers 503 for a while first, as its container may only be restarting.
    let is_claimed = |key: &Key| {
        let apps = draft.after.route(key).map_or_else(|| vec![key.clone()], Route::needs);
        claimed.contains(key) || apps.iter().any(|app| is_unsure.contains(app))
    };
    let idle = state.owned_under(LABELS).filter(|key| !is_claimed(key));
    *unclaimed = idle.map(|key| (key.clone(), unclaimed.get(key).copied().unwrap_or(sighting.now))).collect();
    for (key, _) in unclaimed.iter().filter(|(_, since)| sighting.now >= **since + sighting.stale_ms) {
        let needed = state.route(key).map_or_else(|| key.clone(), |route| Key::of(Key::HOSTS, &route.host));
        if !draft.after.is_needed(&needed) {
            draft.remove(key);
        }
    }
    (draft.finish(), complaints)
}

/// A manifest of one object, judged by the same rules as any. Nothing of it is kept unless it passes.
fn try_declare(
    draft: &mut Draft<'_>,
    base: &State,
    found: &Found,
    apps: Vec<App>,
    routes: Vec<Route>,
) -> Result<(), String> {
    let (project, environment) = (found.project.clone(), found.environment.clone());
    let (mut manifest, mut trial) =
        (Manifest { project, environment, name: LABELS.to_owned(), apps, routes, ports: Vec::new() }, Draft::new(base));
    trial.problems = check::manifest(&mut manifest);
    trial.declare(&manifest);
    trial.problems.extend(super::needing_admin(base, &trial.after.served_since(base), trial.author.trust));
    if let Some(problem) = trial.problems.into_iter().next() {
        return Err(problem.message);
    }
    manifest
        .apps
        .into_iter()
        .map(Kind::App)
        .chain(manifest.routes.into_iter().map(Kind::Route))
        .for_each(|it| draft.put(it));
    Ok(())
}

fn admit_app(draft: &mut Draft<'_>, found: &Found) -> Result<App, String> {
    let key = Key::app(&found.project, &found.environment, &found.app);
    if !found.fault.is_empty() {
        return Err(found.fault.clone());
    } else if draft.after.app(&key).is_none() {
        try_declare(
            draft,
            &draft.after.clone(),
            found,
            vec![App { name: found.app.clone(), discovered: true, ..App::default() }],
            Vec::new(),
        )?;
    }
    let other = || format!("{key} does not say `discovered = true`: give the container another zarpa.app");
    draft.after.app(&key).filter(|app| app.discovered).cloned().ok_or_else(other)
}

fn admit_route(
    draft: &mut Draft<'_>,
    found: &Found,
    host: &str,
    claimed: &mut HashSet<Key>,
    unclaimed: &HashMap<Key, u64>,
) -> Result<(), String> {
    let (key, app, mut base) =
        (Key::route(host, &found.path), Key::app(&found.project, &found.environment, &found.app), draft.after.clone());
    match draft.after.route(&key) {
        Some(route) if route.needs().contains(&app) && (route.owner != LABELS || claimed.contains(&key)) => {
            return Ok(());
        }
        Some(route) if route.needs().contains(&app) => {}
        Some(_) if unclaimed.contains_key(&key) && !claimed.contains(&key) => base.remove(&key),
        Some(route) => {
            let goes = route
                .apps()
                .first()
                .map_or_else(|| "is taken".to_owned(), |(app, _)| format!("already goes to app {app}"));
            return Err(format!(
                "conflict: {key} {goes}, by {:?} in {}/{}",
                route.owner, route.project, route.environment
            ));
        }
        None => {}
    }
    let tls = TlsMode::from_word(&found.tls).unwrap_or_default().into();
    let route = Route {
        host: host.to_owned(),
        path: found.path.clone(),
        action: Some(Action::App(found.app.clone())),
        tls,
        ..Route::default()
    };
    try_declare(draft, &base, found, Vec::new(), vec![route])?;
    claimed.insert(key);
    Ok(())
}
