//! Brings each track's environment to its commit, tells GitHub how that went, and removes previews.
//!
//! Each step can be taken again, as it is by the next leader.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    Build, Caller, Manifest, Outcome, Pending, Phase, Repository, SetSecretsRequest, TlsMode, Track, TrackState,
    VolumeRequest,
};

use super::{manifest, preview};
use crate::access::{Place, Rank, Rights};
use crate::lead::change::enact;
use crate::lead::projects::remove_the_rest;
use crate::lead::{Leader, Order, secrets};
use crate::now_ms;
use crate::plan::{Command, Proposal, undecided};
use crate::state::State;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// For a rollout that somebody else has begun.
const TURN_PATIENCE: Duration = Duration::from_secs(3600);
const MAX_MESSAGE: usize = 1000;

/// A developer who is confined to the track's environment. Whoever can push has no more than that.
fn order(command: &'static str, track: &Track) -> Order {
    let Track { project, environment, repository, .. } = track.clone();
    let (place, role) = (Place::new(&project, &environment), Rank::Developer.word().to_owned());
    let caller = Caller { name: format!("github:{repository}"), role, project, environment, ..Caller::default() };
    Order::new(command, Rights { caller, needs: Rank::Developer }, place)
}

fn is_occupied(state: &State, Track { project, environment, .. }: &Track) -> bool {
    let mut kinds = [Key::DEPLOYMENTS, Key::SECRETS, Key::VOLUMES]
        .into_iter()
        .map(|kind| Key::app(project, environment, "").as_kind(kind));
    state.owners_in(project).any(|(owner, _)| owner.environment == *environment)
        || state.is_preview(project, environment)
        || kinds.any(|prefix| state.under(prefix.as_str(), "").next().is_some())
}

/// What a track becomes without any work, if it is to change: it expires, or gets room.
fn review(state: &State, track: &Track, now: u64) -> Option<Track> {
    let repository = state.repository(&track.project, &track.repository);
    let is_over = match repository.map(|it| (it.branches.get(&track.branch), &it.previews)) {
        Some((_, previews)) if track.pull > 0 => previews.is_none() || now >= track.expires_ms,
        Some((environment, _)) => environment != Some(&track.environment),
        None => true,
    };
    let mut next = track.clone();
    if is_over && track.state() != TrackState::Closing {
        (next.state, next.generation) = (TrackState::Closing.into(), track.generation + 1);
    } else if track.pull > 0 && track.state() == TrackState::Queued && !track.has_room {
        let others = state
            .tracks()
            .filter(|it| (&it.project, &it.repository, it.has_room) == (&track.project, &track.repository, true))
            .filter(|it| it.state() != TrackState::Closing);
        let max = repository?.previews.as_ref()?.max;
        (next.has_room, next.message) = match others.count() as u32 {
            // Its removal would take all of that along.
            _ if is_occupied(state, track) => {
                (false, format!("waiting, as environment {} is in other use", track.environment))
            }
            taken if taken >= max => (false, format!("waiting for room: the limit of {max} previews is reached")),
            _ => (true, String::new()),
        };
    }
    Some(next).filter(|next| next != track)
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
enum Halt {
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
    pub(in crate::lead) async fn keep_tracks(self: Arc<Self>) {
        let mut at_work = HashMap::<Key, tokio::task::JoinHandle<_>>::new();
        loop {
            // Before the state is read, which then has whatever these have recorded.
            at_work.retain(|_, work| !work.is_finished());
            let state = self.state_when(|state| state.tracks().next().is_some()).await;
            if state.tracks().any(|it| review(&state, it, now_ms()).is_some()) {
                let _ = self.review_tracks().await;
            }
            let has_work = |it: &&Track| {
                it.state() == TrackState::Closing || (it.state() == TrackState::Queued && (it.pull == 0 || it.has_room))
            };
            for track in self.state().tracks().filter(has_work) {
                let work = || self.ended.clone().run_until_cancelled_owned(self.clone().work_on(track.clone()));
                at_work.entry(track.key()).or_insert_with(|| tokio::spawn(work()));
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn review_tracks(self: &Arc<Self>) -> Result<(), Status> {
        let mut transaction = self.begin(self.own_cause()).await?;
        let (before, mut after, mut waiting) = (transaction.state.clone(), transaction.state.clone(), Vec::new());
        let mut tracks: Vec<_> = before.tracks().collect();
        tracks.sort_by_key(|it| it.updated_ms);
        for track in tracks {
            let Some(next) = review(&after, track, transaction.now) else { continue };
            waiting.extend((next.state() == TrackState::Queued && !next.has_room).then(|| next.clone()));
            after.put(Kind::Track(next.clone().into()));
            transaction.put(Kind::Track(next.into()));
        }
        transaction.commit().await?;
        for (repository, track) in
            waiting.into_iter().filter_map(|it| Some((before.repository(&it.project, &it.repository)?.clone(), it)))
        {
            let leader = self.clone();
            self.spawn(async move { leader.report_to_github(&repository, &track, "pending", &track.message).await });
        }
        Ok(())
    }

    async fn work_on(self: Arc<Self>, mut track: Track) {
        let repository = self.state().repository(&track.project, &track.repository).cloned().unwrap_or_default();
        let is_closing = track.state() == TrackState::Closing;
        let done = if is_closing { self.close(&track).await } else { self.deploy(&repository, &mut track).await };
        let (state, word, message) = match done {
            Ok(()) if is_closing => (TrackState::Closing, "", String::new()),
            Ok(()) => (TrackState::Deployed, "success", format!("deployed to {}", track.environment)),
            Err(Halt::Failed(why)) if !is_closing => {
                (TrackState::Failed, "failure", why[..why.floor_char_boundary(MAX_MESSAGE)].to_owned())
            }
            Err(Halt::Failed(why)) => {
                tracing::warn!("preview {} can't be removed yet: {why}", track.environment);
                return sleep(10 * RETRY_AFTER).await;
            }
            Err(Halt::Interrupted) => return sleep(RETRY_AFTER).await,
        };
        if !is_closing && !track.commit.is_empty() {
            self.report_to_github(&repository, &track, word, &message).await;
        }
        let _ = self.conclude(Track { state: state.into(), message, ..track }).await;
    }

    /// Newer news of the track stands, and gets its turn.
    async fn conclude(&self, track: Track) -> Result<(), Status> {
        let mut transaction = self.begin(order("", &track).cause).await?;
        let is_latest = transaction.state.track(&track.key()).is_some_and(|it| it.generation == track.generation);
        let kind = match track.state() {
            TrackState::Closing => "github.closed",
            TrackState::Failed => "github.failed",
            _ => "github.deployed",
        };
        transaction.record(kind, &track.repository, format!("{} {}", track.commit, track.message).trim());
        match track.state() {
            _ if !is_latest => {}
            TrackState::Closing => transaction.remove(&track.key()),
            _ => transaction.put(Kind::Track(track.into())),
        }
        transaction.commit().await.map(drop)
    }

    /// A branch is taken as it is now, so pushes that are told out of order do no harm.
    async fn deploy(self: &Arc<Self>, repository: &Repository, track: &mut Track) -> Result<(), Halt> {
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
    async fn close(self: &Arc<Self>, track: &Track) -> Result<(), Halt> {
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
