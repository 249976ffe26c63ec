//! Decides which tracks are worked on, and tells GitHub how each has fared.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Track, TrackState};

use super::deploy::{Halt, RETRY_AFTER, order};
use crate::lead::Leader;
use crate::now_ms;
use crate::state::State;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const MAX_MESSAGE: usize = 1000;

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
}
