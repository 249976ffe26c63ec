//! Judges a proposal against the state, and works out the change that it asks for. No I/O.

mod apply;
mod draft;
mod hosts;
mod revert;
mod single;

use zarpa_proto::v1::{App, Change, Delta, Manifest, Problem, RemoveRouteRequest, Route};

use self::draft::Draft;
pub(crate) use self::revert::undo;
use crate::state::State;

pub(crate) enum Proposal {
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
    Revert(u64),
}

pub(crate) struct Plan {
    pub(crate) delta: Delta,
    pub(crate) changes: Vec<Change>,
}

pub(crate) fn plan(state: &State, proposal: Proposal) -> Result<Plan, Vec<Problem>> {
    let mut draft = Draft::new(state);
    match proposal {
        Proposal::Apply { manifest, prune } => apply::manifest(&mut draft, manifest, prune)?,
        Proposal::AddRoute { route, app } => single::add(&mut draft, *route, app)?,
        Proposal::RemoveRoute(request) => single::remove(&mut draft, &request).map_err(|problem| vec![problem])?,
        Proposal::Revert(revision) => revert::revision(&mut draft, revision)?,
    }
    draft.finish()
}

#[cfg(test)]
mod tests;
