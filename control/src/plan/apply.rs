//! Applying a manifest: it gets what it lists, and loses what it owned and no longer lists.

use std::collections::HashSet;

use zarpa_proto::check;
use zarpa_proto::key::Key;
use zarpa_proto::name::RESERVED_OWNERS;
use zarpa_proto::v1::{App, Manifest, Port, Problem, Route};
use zarpa_proto::words::first_few;

use super::Draft;
use crate::state::Owner;

/// How many objects a message names before it counts the rest.
const NAMED: usize = 5;

pub(super) fn manifest(draft: &mut Draft<'_>, mut manifest: Manifest, prune: bool) -> Result<(), Vec<Problem>> {
    let mut problems = check::manifest(&mut manifest);
    if RESERVED_OWNERS.contains(&manifest.name.as_str()) {
        problems.push(Problem::new("name", format!("the name {:?} is reserved", manifest.name)));
    }
    if !problems.is_empty() {
        return Err(problems);
    }

    let listed: HashSet<Key> = manifest
        .apps
        .iter()
        .map(App::key)
        .chain(manifest.routes.iter().map(Route::key))
        .chain(manifest.ports.iter().map(Port::key))
        .collect();
    let owner = Owner {
        project: manifest.project.clone(),
        environment: manifest.environment.clone(),
        name: manifest.name.clone(),
    };
    let is_route = |key: &&Key| key.as_str().starts_with(Key::ROUTES);
    let owned_routes = draft.before.owned_by(&owner).filter(is_route).count();
    let (routes, mut apps): (Vec<_>, Vec<_>) =
        draft.before.owned_by(&owner).filter(|key| !listed.contains(*key)).partition(is_route);
    routes.iter().chain(&apps).for_each(|key| draft.remove(key));
    apps.retain(|key| key.as_str().starts_with(Key::APPS));
    draft.declare(&manifest);

    if !prune && !apps.is_empty() {
        draft
            .problems
            .push(Problem::new("", format!("this would remove {}: add --prune if that is meant", name(&apps))));
    }
    if !prune && 2 * routes.len() > owned_routes {
        let message = format!(
            "this would remove {} of the manifest's {owned_routes} routes ({}): add --prune if that is meant",
            routes.len(),
            name(&routes),
        );
        draft.problems.push(Problem::new("", message));
    }
    // Naming the routes reads them all, so it is done for the first few apps only.
    for app in apps.into_iter().filter(|app| draft.after.is_needed(app)).take(NAMED) {
        let users: Vec<_> = draft.after.users_of(app).collect();
        let users: Vec<_> = users.iter().filter(|key| !listed.contains(*key)).collect();
        if !users.is_empty() {
            draft
                .problems
                .push(Problem::new("", format!("{app} can't be removed: it is still used by {}", name(&users))));
        }
    }
    // One that the manifest's own routes use has been reported as missing.
    Ok(())
}

fn name(keys: &[&Key]) -> String {
    first_few(keys, keys.len(), NAMED)
}
