//! Deploys from GitHub. A `webhook` only stores what is wanted, as a track, and `tracks` brings that about. So a new
//! leader carries on. This file has the commands.

mod api;
mod deploy;
mod manifest;
mod preview;
mod tracks;
mod webhook;

use std::sync::Arc;

use reqwest::Url;
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{ApprovePullRequest, Change, Hidden, Outcome, Repository, Sleep, Track, TrackState};
use zarpa_proto::{check, host, name};

use super::change::refuse;
use super::{Leader, Order};
use crate::access::Trust;

/// The project's name follows.
pub(crate) const WEBHOOK_PATH: &str = "/v1/github/webhook?project=";
const MAX_REPOSITORIES: usize = 64;
const MAX_BRANCHES: usize = 64;
const MAX_PREVIEWS: u32 = 100;
const MAX_TEXT: usize = 16 << 10;
const MIN_SECRET: usize = 16;
const MIN_COMMIT: usize = 7;

fn parse_name(text: &str) -> Result<String, Status> {
    name::parse_repository(text).map_err(|error| Status::invalid_argument(error.to_string()))
}

fn no_such_repository(name: &str) -> String {
    format!("the project has no repository {name}: `zctl github` lists them")
}

/// In stored form, with the defaults filled in.
fn checked(mut it: Repository) -> Result<Repository, String> {
    let or = |text: &str, default: String| Some(text.trim().to_owned()).filter(|it| !it.is_empty()).unwrap_or(default);
    it.api_url = or(it.api_url.trim().trim_end_matches('/'), "https://api.github.com".to_owned());
    it.clone_url = check::git_url(&or(&it.clone_url, format!("https://github.com/{}.git", it.name)))?;
    it.manifest = check::inner_path(&or(&it.manifest, "zarpa.toml".to_owned()))?;
    if !Url::parse(&it.api_url).is_ok_and(|url| ["http", "https"].contains(&url.scheme()) && url.username().is_empty())
    {
        return Err("the API's URL is as in https://github.example.com/api/v3".to_owned());
    } else if it.branches.len() > MAX_BRANCHES
        || [&it.api_url, &it.app_id].into_iter().any(|text| text.len() > MAX_TEXT)
    {
        return Err(format!("a repository has at most {MAX_BRANCHES} branches, and settings of 16 KiB"));
    } else if it.branches.is_empty() && it.previews.is_none() {
        return Err("nothing would be deployed: give a branch, or a domain for previews".to_owned());
    }
    for (branch, environment) in std::mem::take(&mut it.branches) {
        let (branch, environment) =
            (check::git_ref(&branch)?, name::parse(&environment).map_err(|error| error.to_string())?);
        if branch.is_empty() || environment == preview::TEMPLATE || it.branches.values().any(|it| *it == environment) {
            return Err(format!(
                "each branch has a name and an environment of its own, other than {}",
                preview::TEMPLATE
            ));
        }
        it.branches.insert(branch, environment);
    }
    if let Some(previews) = &mut it.previews {
        previews.domain =
            host::parse_exact(previews.domain.trim().trim_start_matches("*.")).map_err(|error| error.to_string())?;
        let or = |ms: u64, default| if ms == 0 { default } else { ms.min(MAX_DURATION.as_millis() as u64) };
        (previews.ttl_ms, previews.sleep_after_ms) =
            (or(previews.ttl_ms, 7 * 86_400_000), or(previews.sleep_after_ms, Sleep::DEFAULT_AFTER_MS));
        previews.max = if previews.max == 0 { 5 } else { previews.max };
        if previews.max > MAX_PREVIEWS {
            return Err(format!("a repository has at most {MAX_PREVIEWS} previews"));
        }
    }
    let (secret, credential) = (Hidden::text(&it.webhook_secret), Hidden::text(&it.credential));
    if !(MIN_SECRET..MAX_TEXT).contains(&secret.len()) || credential.len() > MAX_TEXT {
        return Err(format!(
            "a webhook's secret has at least {MIN_SECRET} characters, and it and a credential at most 16 KiB"
        ));
    } else if !it.app_id.is_empty() {
        api::app_key(credential)?;
    } else if !credential.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("that is no token. With the private key of a GitHub App, give its id too".to_owned());
    }
    Ok(it)
}

impl Leader {
    /// With its secrets in the clear.
    fn open_repository(&self, repository: &Repository) -> Result<Repository, Status> {
        match self.seal.opened(&Kind::Repository(repository.clone().into()))? {
            Kind::Repository(opened) => Ok(*opened),
            _ => Ok(repository.clone()),
        }
    }

    pub(crate) async fn set_repository(
        self: &Arc<Self>,
        order: &Order,
        mut given: Repository,
    ) -> Result<Outcome, Status> {
        (given.project, given.name) = (order.cause.place.project.clone(), parse_name(&given.name)?);
        self.change(order, |transaction| {
            let state = transaction.state.clone();
            let old = state.repository(&given.project, &given.name).and_then(|it| self.open_repository(it).ok());
            let (action, old) = (if old.is_some() { "update" } else { "add" }, old.unwrap_or_default());
            let has_own = !Hidden::text(&given.credential).is_empty();
            given.webhook_secret = given.webhook_secret.take().filter(|it| !it.text.is_empty()).or(old.webhook_secret);
            if !has_own {
                (given.credential, given.app_id) = (old.credential, old.app_id);
            }
            let mut new = match checked(Repository { deliveries: old.deliveries, closed: old.closed, ..given }) {
                Ok(new) => new,
                Err(why) => return refuse(why),
            };
            let is_unmoved = (&new.api_url, &new.clone_url) == (&old.api_url, &old.clone_url);
            new.unfenced = order.rights.trust() == Trust::Admin || (is_unmoved && old.unfenced);
            if !is_unmoved && !has_own && new.credential.is_some() {
                return refuse("its credential is not sent to another URL unasked: give it again");
            } else if action == "add"
                && state.repositories().filter(|it| it.project == new.project).count() >= MAX_REPOSITORIES
            {
                return refuse(format!("a project has at most {MAX_REPOSITORIES} repositories"));
            }
            transaction.record("settings.changed", &format!("repository {}", new.name), action);
            let change = Change::new(action, "repository", &new.name);
            transaction.put(Kind::Repository(new.into()));
            Ok(vec![change])
        })
        .await
    }

    /// `tracks` then removes its previews.
    pub(crate) async fn remove_repository(self: &Arc<Self>, order: &Order, name: &str) -> Result<Outcome, Status> {
        let name = &parse_name(name)?;
        let key = Key::in_project(Key::REPOSITORIES, &order.cause.place.project, name);
        self.change(order, |transaction| {
            if transaction.state.get(&key).is_none() {
                return refuse(no_such_repository(name));
            }
            transaction.remove(&key);
            transaction.record("settings.changed", &format!("repository {name}"), "remove");
            Ok(vec![Change::new("remove", "repository", name)])
        })
        .await
    }

    pub(crate) async fn approve_pull(
        self: &Arc<Self>,
        order: &Order,
        request: &ApprovePullRequest,
    ) -> Result<Outcome, Status> {
        let (name, pull, commit) =
            (parse_name(&request.name)?, request.pull, request.commit.trim().to_ascii_lowercase());
        self.change(order, |transaction| {
            let is_meant =
                |it: &&Track| (&it.project, &it.repository, it.pull) == (&order.cause.place.project, &name, pull);
            let Some(track) =
                transaction.state.tracks().find(is_meant).filter(|it| it.state() == TrackState::Unapproved).cloned()
            else {
                return refuse(format!(
                    "{name} has no pull request {pull} that waits for approval: `zctl github` lists them"
                ));
            };
            if commit.len() < MIN_COMMIT || !track.commit.starts_with(&commit) {
                return refuse(format!("pull request {pull} is at commit {}: review that, and name it", track.commit));
            }
            let change = Change::new("update", "preview", &format!("{name}#{pull} at {}", track.commit));
            transaction.record("preview.approved", &track.environment, &track.commit);
            let (state, generation) = (TrackState::Queued.into(), track.generation + 1);
            transaction.put(Kind::Track(Track { state, generation, message: String::new(), ..track }.into()));
            Ok(vec![change])
        })
        .await
    }
}
