//! Judges a proposal against the state, and works out the change that it asks for. No I/O.

mod apply;
mod draft;
mod hosts;
mod single;

use zarpa_proto::v1::{App, Change, Delta, Manifest, Problem, RemoveRouteRequest, Route};

use self::draft::Draft;
use crate::state::State;

pub enum Proposal {
    Apply {
        manifest: Manifest,
        prune: bool,
    },
    /// With an `app`, the route gets one of its own.
    AddRoute {
        route: Box<Route>,
        app: Option<App>,
    },
    RemoveRoute(RemoveRouteRequest),
}

pub(crate) struct Plan {
    /// Its revision is the current one if nothing changes.
    pub(crate) delta: Delta,
    pub(crate) changes: Vec<Change>,
    pub(crate) next: State,
}

/// `node` is the name of the cluster's one node.
pub(crate) fn plan(state: &State, proposal: Proposal, node: &str) -> Result<Plan, Vec<Problem>> {
    let mut draft = Draft::new(state, node);
    match proposal {
        Proposal::Apply { manifest, prune } => apply::manifest(&mut draft, manifest, prune)?,
        Proposal::AddRoute { route, app } => single::add(&mut draft, *route, app)?,
        Proposal::RemoveRoute(request) => single::remove(&mut draft, &request).map_err(|problem| vec![problem])?,
    }
    draft.finish()
}

#[cfg(test)]
mod tests;
