//! Brings a track's environment to its commit, or removes its preview.
//!
//! Each step can be taken again, as it is by the next leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{
    Build, Caller, Manifest, Outcome, Pending, Phase, Repository, SetSecretsRequest, TlsMode, Track, TrackState,
    VolumeRequest,
};

use super::{manifest, preview};
use crate::access::{Place, Rank, Rights};
use crate::lead::projects::remove_the_rest;
use crate::lead::propose::enact;
use crate::lead::{Leader, Order, secrets};
use crate::plan::{Command, Proposal, undecided};
use crate::state::State;

pub(super) const RETRY_AFTER: Duration = Duration::from_secs(2);
/// For a rollout that somebody else has begun.
const TURN_PATIENCE: Duration = Duration::from_secs(3600);

/// A developer who is confined to the track's environment. Whoever can push has no more than that.
pub(super) fn order(command: &'static str, track: &Track) -> Order {
    let Track { project, environment, repository, .. } = track.clone();
    let (place, role) = (Place::new(&project, &environment), Rank::Developer.word().to_owned());
    let caller = Caller { name: format!("github:{repository}"), role, project, environment, ..Caller::default() };
    Order::new(command, Rights { caller, needs: Rank::Developer }, place)
}

fn is_closed(state: &State, track: &Track) -> bool {
    state.track(&track.key()).is_none_or(|it| it.state() == TrackState::Closing)
}

/// `None` while it goes on.
fn result_of(state: &State, pending: &Pending) -> Option<Result<(), String>> {
    let deployment = state.deployment(&Key::app(&pending.project, &pending.environment, &pending.app));
    let mut known = deployment.into_iter().flat_map(|it| it.rollout.iter().chain(&it.earlier));
    match known.find(|it| it.number == pending.rollout) {
        Some(rollout) if !rollout.phase().has_ended() => None,
        Some(rollout) if rollout.phase() == Phase::Done => Some(Ok(())),
        rollout => {
            Some(Err(format!("app {}: {}", pending.app, rollout.map_or("its rollout was overtaken", |it| &it.reason))))
        }
    }
}

/// Why work on a track has stopped.
pub(super) enum Halt {
    Failed(String),
    /// The cluster could not take it now.
    Interrupted,
}

impl From<Status> for Halt {
    fn from(status: Status) -> Self {
        if status.code() == tonic::Code::Unavailable {
            Self::Interrupted
        } else {
            Self::Failed(status.message().to_owned())
        }
    }
}

fn accepted(outcome: Outcome) -> Result<Outcome, Halt> {
    let problems: Vec<_> = outcome.problems.iter().map(|it| it.message.as_str()).collect();
    if problems.is_empty() { Ok(outcome) } else { Err(Halt::Failed(problems.join("; "))) }
}

impl Leader {
    /// A branch is taken as it is now, so pushes that are told out of order do no harm.
    pub(super) async fn deploy(self: &Arc<Self>, repository: &Repository, track: &mut Track) -> Result<(), Halt> {
        let place = Place::new(&track.project, &track.environment);
        let is_free = |state: &State| {
            state
                .apps_of(&place.project, &place.environment)
                .filter_map(|app| state.deployment(&app.key()))
                .all(|it| undecided(it).is_none())
        };
        let _ = timeout(TURN_PATIENCE, self.state_when(|state| is_free(state) || is_closed(state, track))).await;
        let name = if track.pull > 0 { track.commit.clone() } else { format!("refs/heads/{}", track.branch) };
        let wanted = Build { git: repository.clone_url.clone(), r#ref: name, ..Build::default() };
        let mut checkout = self.check_out(&track.project, &wanted).await;
        if checkout.is_err() {
            sleep(RETRY_AFTER).await;
            checkout = self.check_out(&track.project, &wanted).await;
        }
        let checkout = checkout.map_err(Halt::Failed)?;
        track.commit.clone_from(&checkout.commit);
        self.report_to_github(repository, track, "pending", &format!("deploying to {}", track.environment)).await;
        let previews = repository.previews.as_ref().filter(|_| track.pull > 0);
        let loaded = crate::blocking(|| manifest::load(&self.state(), &checkout, repository, track)).await;
        drop(checkout);
        let mut manifest = loaded.map_err(Halt::Failed)?;
        track.owner.clone_from(&manifest.name);
        if is_closed(&self.state(), track) || (track.pull > 0 && previews.is_none()) {
            return Err(Halt::Interrupted);
        } else if let Some(previews) = previews {
            preview::adapt(&mut manifest, &track.environment, previews);
            self.copy_secrets(track, &manifest).await?;
        }
        let first = manifest.routes.iter().find(|route| !route.host.starts_with('*'));
        track.url = first
            .map(|it| format!("{}://{}/", if it.tls() == TlsMode::Off { "http" } else { "https" }, it.host))
            .unwrap_or_default();
        self.apply_for(track, &manifest, repository.prune, true).await?;
        self.apply_for(track, &manifest, repository.prune, false).await
    }

    /// Returns once the rollouts have ended. Those of a preview are cancelled by its next commit.
    async fn apply_for(
        self: &Arc<Self>,
        track: &Track,
        manifest: &Manifest,
        prune: bool,
        only_new_apps: bool,
    ) -> Result<(), Halt> {
        let (manifest, is_preview) = (manifest.clone(), track.pull > 0);
        let proposal =
            Proposal::Apply { manifest, prune: prune || is_preview, allow_empty_volumes: is_preview, only_new_apps };
        let mut pending = accepted(self.propose(&order("apply", track), proposal).await?)?.pending;
        pending.retain(|it| it.rollout > 0);
        let has_ended = |state: &State| pending.iter().all(|it| result_of(state, it).is_some());
        let is_overtaken = |state: &State| {
            let now = state.track(&track.key());
            is_preview && now.is_some_and(|it| it.state() == TrackState::Queued && it.commit != track.commit)
        };
        let state = self.state_when(|state| has_ended(state) || is_closed(state, track) || is_overtaken(state)).await;
        if is_closed(&state, track) {
            return Err(Halt::Interrupted);
        }
        let mut result = Ok(());
        for it in &pending {
            let ended = result_of(&state, it);
            if ended.is_none() {
                let cancel = Proposal::App(Key::app(&it.project, &it.environment, &it.app), Command::Cancel);
                self.propose(&order("deploy", track), cancel).await?;
            }
            result = result.and(ended.unwrap_or_else(|| Err("a later commit has taken its place".to_owned())));
        }
        result.map_err(Halt::Failed)
    }

    /// A preview gets those of the environment `preview` that its manifest names, and no others.
    async fn copy_secrets(self: &Arc<Self>, track: &Track, manifest: &Manifest) -> Result<(), Halt> {
        let (state, mut values) = (self.state(), BTreeMap::new());
        for name in manifest.apps.iter().flat_map(|app| &app.workload).flat_map(|it| it.secrets.values()) {
            let missing = || {
                format!(
                    "previews have no secret {name}: `zctl secrets set {name} --environment {}` makes it",
                    preview::TEMPLATE
                )
            };
            let value = secrets::value(&state, &self.seal, &Key::secret(&track.project, preview::TEMPLATE, name))?;
            values.insert(name.clone(), value.ok_or_else(|| Halt::Failed(missing()))?);
        }
        let request = SetSecretsRequest { values, ..SetSecretsRequest::default() };
        accepted(self.set_secrets(&order("secrets set", track), &request).await?).map(drop)
    }

    /// A preview goes with all that it has, its volumes too. A branch's environment stays.
    pub(super) async fn close(self: &Arc<Self>, track: &Track) -> Result<(), Halt> {
        if !track.has_room {
            return Ok(());
        }
        let (clear, is_own) = (order("environments rm", track), |project: &String, environment: &String| {
            (project, environment) == (&track.project, &track.environment)
        });
        let cleared = self.change(&clear, |transaction| {
            let (changes, _) = enact(transaction, &clear, Proposal::Clear(clear.cause.place.clone()))?;
            Ok([changes, remove_the_rest(transaction, &clear.cause.place)].concat())
        });
        accepted(cleared.await?)?;
        let state = self.state_when(|state| !state.deployments().any(|it| is_own(&it.project, &it.environment))).await;
        for volume in state.volumes().filter(|it| is_own(&it.project, &it.environment)) {
            let request = VolumeRequest { name: volume.name.clone(), confirmed: true, ..VolumeRequest::default() };
            accepted(self.remove_volume(&order("volumes rm", track), &request).await?)?;
        }
        Ok(())
    }
}
