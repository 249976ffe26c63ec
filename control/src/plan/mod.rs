//! Judges a proposal against the state, and works out the change that it asks for. No I/O.

mod app_names;
mod apply;
mod deployments;
mod discovery;
mod domains;
mod draft;
mod fence;
mod first_step;
mod fit;
mod guard;
mod hosts;
mod places;
mod privilege;
mod revert;
mod rollouts;
mod single;
mod volumes;
mod want;

use std::collections::HashSet;

use zarpa_proto::fence::Grounds;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{
    AddDomainsRequest, App, Change, Delta, Manifest, MoveDomainsRequest, Pending, Problem, RemoveDomainsRequest,
    RemoveRouteRequest, Route,
};

pub(crate) use self::deployments::{held, pending_from, undecided};
pub(crate) use self::discovery::{Sighting, discover};
pub(crate) use self::domains::parse_hosts;
use self::draft::Draft;
pub(crate) use self::fence::{admit_host, is_taken};
pub(crate) use self::privilege::{leaving_environment, needing_admin};
pub(crate) use self::revert::undo;
pub(crate) use self::rollouts::Command;
pub(crate) use self::volumes::new_volume;
pub(crate) use self::want::{Want, asker, serving_route, want};
use crate::access::{Place, Trust};
use crate::state::State;

pub(crate) enum Proposal {
    Apply {
        manifest: Manifest,
        prune: bool,
        allow_empty_volumes: bool,
        only_new_apps: bool,
    },
    /// With an `app`, the route gets one of its own.
    AddRoute {
        route: Box<Route>,
        app: Option<App>,
    },
    RemoveRoute(RemoveRouteRequest),
    Revert(u64),
    AddDomains(AddDomainsRequest),
    MoveDomains(MoveDomainsRequest),
    RemoveDomains(RemoveDomainsRequest),
    ClusterDomain(String),
    /// About one app, by its key.
    App(Key, Command),
    /// Rolls these apps out again as they are, for the sake of their secrets.
    Refresh(Vec<Key>),
    /// All apps, routes and ports of a project, or of one environment.
    Clear(Place),
}

impl Proposal {
    /// What the keys of the apps that it may change start with, where that is known.
    pub(crate) fn reach(&self) -> Option<String> {
        match self {
            Self::Apply { manifest, .. } => Some(format!("{}{}/", Key::APPS, manifest.project)),
            Self::App(app, _) => Some(app.as_str().to_owned()),
            _ => None,
        }
    }
}

/// Who proposes, for the rollouts that follow.
#[derive(Clone, Default)]
pub(crate) struct Author {
    pub(crate) actor: String,
    pub(crate) correlation: String,
    /// For new instances to become healthy; zero for what the app says.
    pub(crate) patience_ms: u64,
    pub(crate) trust: Trust,
    pub(crate) grounds: Grounds,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) delta: Delta,
    pub(crate) changes: Vec<Change>,
    /// All that the proposal declares, changed or not.
    pub(crate) subjects: HashSet<Key>,
    pub(crate) warnings: Vec<String>,
    pub(crate) pending: Vec<Pending>,
}

pub(crate) fn plan(state: &State, proposal: Proposal, author: Author) -> Result<Plan, Vec<Problem>> {
    let mut draft = Draft::new(state);
    draft.author = author;
    match proposal {
        Proposal::Apply { manifest, prune, allow_empty_volumes, only_new_apps } => {
            draft.allows_empty_volumes = allow_empty_volumes;
            let first = only_new_apps.then(|| (manifest.clone(), draft.author.clone()));
            apply::manifest(&mut draft, manifest, prune)?;
            if let Some((manifest, author)) = first {
                return draft.finish().map(|_| first_step::plan(state, manifest, author).unwrap_or_default());
            }
        }
        Proposal::AddRoute { route, app } => single::add(&mut draft, *route, app)?,
        Proposal::RemoveRoute(request) => single::remove(&mut draft, &request).map_err(|problem| vec![problem])?,
        Proposal::App(app, command) => {
            rollouts::command(&mut draft, &app, command).map_err(|why| vec![Problem::new("", why)])?;
        }
        Proposal::Refresh(apps) => {
            let refreshed = apps.iter().try_for_each(|app| rollouts::command(&mut draft, app, Command::Refresh));
            refreshed.map_err(|why| vec![Problem::new("", why)])?;
        }
        Proposal::Clear(place) => places::clear(&mut draft, &place),
        Proposal::Revert(revision) => revert::revision(&mut draft, revision)?,
        Proposal::AddDomains(request) => domains::add(&mut draft, &request)?,
        Proposal::MoveDomains(request) => domains::move_to(&mut draft, &request)?,
        Proposal::RemoveDomains(request) => domains::remove(&mut draft, &request)?,
        Proposal::ClusterDomain(domain) => {
            app_names::set_domain(&mut draft, &domain).map_err(|problem| vec![problem])?;
        }
    }
    draft.finish()
}

#[cfg(test)]
mod tests;
