//! The part of a manifest that comes first, so that no traffic moves to an app whose first build then fails.

use zarpa_proto::host;
use zarpa_proto::v1::{App, Manifest, Route};

use super::{Author, Draft, Plan};
use crate::state::{Owner, State};

/// Its apps that have no release, if there is reason to wait for them. `manifest` is one that could be applied.
pub(super) fn plan(state: &State, mut manifest: Manifest, author: Author) -> Option<Plan> {
    zarpa_proto::check::manifest(&mut manifest);
    let Manifest { project, environment, name, mut apps, routes, .. } = manifest;
    apps.retain(|app| app.workload.is_some() && state.deployment(&app.key()).is_none_or(|it| it.current == 0));
    let is_built = |app: &App| app.workload.as_ref().is_some_and(|it| it.build.is_some());
    let is_served = |route: &Route| {
        let wildcard = host::parent(&route.host).map(|parent| format!("*.{parent}"));
        wildcard.iter().chain([&route.host]).any(|host| state.routes_of(host).next().is_some())
    };
    let owner = Owner { project, environment, name };
    if !apps.iter().any(is_built) || (state.owned_by(&owner).next().is_none() && !routes.iter().any(is_served)) {
        return None;
    }
    let (Owner { project, environment, name }, mut draft) = (owner, Draft::new(state));
    draft.author = author;
    draft.declare(&Manifest { project, environment, name, apps, ..Manifest::default() });
    // They can't stand beside the old apps if they take over their volumes.
    draft.finish().ok()
}
