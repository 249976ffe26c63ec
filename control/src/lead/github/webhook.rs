//! Takes a delivery from GitHub: checks who sent it, and stores once what it asks for.

use std::sync::Arc;

use aws_lc_rs::{constant_time, hmac};
use serde_json::Value;
use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delivery, Hidden, Repository, Track, TrackState};

use super::preview;
use crate::access::{Place, spelled};
use crate::lead::{Cause, Leader};
use crate::state::State;

/// Two for each delivery: its id, and its body, since the signature does not cover the id.
const DIGESTS_KEPT: usize = 2000;
/// Of one repository, with previews or waiting for them. Anybody can open one.
const MAX_PULLS: usize = 200;
const UNAPPROVED: &str = "from a fork: its preview waits for an admin's approval";

fn is_signed(delivery: &Delivery, secret: &str) -> bool {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), &delivery.body);
    constant_time::verify_slices_are_equal(
        format!("sha256={}", hex(tag.as_ref())).as_bytes(),
        delivery.signature.as_bytes(),
    )
    .is_ok()
}

/// As JSON, or as the form that GitHub sends by default.
fn payload(body: &[u8]) -> Option<Value> {
    let in_form = || serde_json::from_str(&form_urlencoded::parse(body).find(|(name, _)| name == "payload")?.1).ok();
    serde_json::from_slice(body).ok().or_else(in_form)
}

/// The track as the delivery leaves it. An error says why it is passed over.
fn read(state: &State, repository: &Repository, event: &str, payload: &Value, now: u64) -> Result<Track, String> {
    let track = |environment: String| {
        let blank = Track {
            project: repository.project.clone(),
            repository: repository.name.clone(),
            environment,
            ..Track::default()
        };
        let known = state.track(&blank.key()).cloned().unwrap_or(blank);
        Track { generation: known.generation + 1, state: TrackState::Queued.into(), message: String::new(), ..known }
    };
    let is_commit = |text: &&str| [40, 64].contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    if event == "push" {
        let branch = payload["ref"]
            .as_str()
            .and_then(|name| name.strip_prefix("refs/heads/"))
            .filter(|_| payload["deleted"] != true);
        let (branch, environment) =
            branch.and_then(|it| repository.branches.get_key_value(it)).ok_or("no environment follows this ref")?;
        // It gets the status if the branch can't be fetched.
        let commit = payload["after"].as_str().filter(is_commit).unwrap_or_default().to_owned();
        return Ok(Track { branch: branch.clone(), commit, ..track(environment.clone()) });
    } else if event != "pull_request" {
        return Err("only push and pull_request are acted on".to_owned());
    }
    let (previews, about) =
        (repository.previews.as_ref().ok_or("the repository has no previews")?, &payload["pull_request"]);
    let updated = about["updated_at"]
        .as_str()
        .and_then(|text| humantime::parse_rfc3339(text).ok()?.duration_since(std::time::UNIX_EPOCH).ok());
    let head = payload["number"].as_u64().filter(|it| *it > 0).zip(about["head"]["sha"].as_str().filter(is_commit));
    let ((pull, commit), updated_ms) =
        (head.ok_or("it names no pull request and commit")?, updated.unwrap_or_default().as_millis() as u64);
    let mut track = Track { pull, commit: commit.to_owned(), ..track(preview::environment(repository, pull)) };
    let is_new = track.generation == 1;
    // A fork that has been deleted is null.
    let is_fork =
        !about["head"]["repo"]["full_name"].as_str().is_some_and(|name| name.eq_ignore_ascii_case(&repository.name));
    match payload["action"].as_str().unwrap_or_default() {
        _ if updated_ms < track.updated_ms.max(repository.closed.get(&pull).copied().unwrap_or(0)) => {
            return Err("a later change of the pull request has come first".to_owned());
        }
        "closed" => return Ok(Track { state: TrackState::Closing.into(), updated_ms, ..track }),
        "opened" | "reopened" | "synchronize" if is_fork => {
            (track.state, track.message) = (TrackState::Unapproved.into(), UNAPPROVED.into());
        }
        "opened" | "reopened" | "synchronize" => {}
        _ => return Err("the pull request's code has not changed".to_owned()),
    }
    // Those from forks leave room for the others.
    let room = if is_fork { MAX_PULLS / 2 } else { MAX_PULLS };
    if is_new
        && state.tracks().filter(|it| (&it.project, &it.repository) == (&track.project, &track.repository)).count()
            >= room
    {
        return Err(format!("{room} pull requests of the repository have previews or wait for them"));
    }
    // A push that nobody has approved keeps no preview alive.
    let expires_ms = if is_fork && track.has_room { track.expires_ms } else { now + previews.ttl_ms };
    Ok(Track { updated_ms, expires_ms, ..track })
}

impl Leader {
    /// Returns what is done about it.
    pub(crate) async fn take_delivery(self: &Arc<Self>, delivery: &Delivery) -> Result<String, Status> {
        let (project, state) = (spelled(&delivery.project, zarpa_proto::name::DEFAULT_PROJECT)?, self.state());
        let own =
            state.repositories().filter(|it| it.project == project).filter_map(|it| self.open_repository(it).ok());
        let signers: Vec<_> = own.filter(|it| is_signed(delivery, Hidden::text(&it.webhook_secret))).collect();
        if signers.is_empty() {
            return Err(Status::unauthenticated("its signature is not that of any repository of this project"));
        }
        let payload = payload(&delivery.body).filter(|_| !delivery.id.is_empty());
        let payload = payload.ok_or_else(|| Status::invalid_argument("a delivery has an id, and JSON in its body"))?;
        let named = payload["repository"]["full_name"].as_str().unwrap_or_default().to_ascii_lowercase();
        if signers.iter().all(|it| it.name != named) {
            return Ok("ignored: it is not about the repository that has this secret".to_owned());
        }

        let mut transaction = self.begin(Cause::new(&format!("github:{named}"), "")).await?;
        let found = transaction.state.repository(&project, &named).cloned();
        let mut repository = found.ok_or_else(|| Status::not_found(super::no_such_repository(&named)))?;
        let digests = [delivery.id.as_bytes(), &delivery.body]
            .map(sha256)
            .map(|it| u64::from_le_bytes(std::array::from_fn(|at| it[at])));
        let read = read(&transaction.state, &repository, &delivery.event, &payload, transaction.now);
        let known =
            read.as_ref().ok().and_then(|it| transaction.state.track(&it.key()).filter(|old| old.commit == it.commit));
        // GitHub's "Redeliver" tries a deploy that has failed again.
        if !repository.deliveries.iter().any(|known| digests.contains(known)) {
            repository.deliveries.extend(digests);
        } else if known.is_none_or(|it| it.state() != TrackState::Failed) {
            return Ok("ignored: it has been delivered before".to_owned());
        }
        let track = match read {
            Ok(track) => track,
            Err(why) => return Ok(format!("ignored: {why}")),
        };
        if track.state() == TrackState::Closing {
            repository.closed.insert(track.pull, track.updated_ms);
            let oldest = repository.closed.iter().min_by_key(|(_, time)| **time).map(|(pull, _)| *pull);
            oldest.filter(|_| repository.closed.len() > MAX_PULLS).and_then(|pull| repository.closed.remove(&pull));
        }
        repository.deliveries.drain(..repository.deliveries.len().saturating_sub(DIGESTS_KEPT));
        transaction.cause.place = Place::new(&project, &track.environment);
        transaction.record("github.delivered", &Key::of(Key::REPOSITORIES, &named).to_string(), &delivery.event);
        transaction.put(Kind::Repository(repository.clone().into()));
        transaction.put(Kind::Track(track.clone().into()));
        transaction.commit().await?;
        let answer = format!("{}: {}", track.state().word(), track.environment);
        if track.state() == TrackState::Unapproved {
            let leader = self.clone();
            self.spawn(async move { leader.report_to_github(&repository, &track, "pending", UNAPPROVED).await });
        }
        Ok(answer)
    }
}
