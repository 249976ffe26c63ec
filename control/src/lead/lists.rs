//! Fetches the lists that policies name by a URL, and keeps them fresh. A bad answer leaves the last good one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use http::header::LOCATION;
use http_body_util::{BodyExt, Limited};
use reqwest::{Body, Url};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::list::MAX_SIZE;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Event, List};

use super::Leader;
use crate::acme::http::Fallible;
use crate::{Control, outbound};

const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 4;
/// After a failure, doubling up to the usual interval.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const CONFIRM_WITHIN: Duration = Duration::from_secs(10);

async fn download(control: &Control, url: &str, fenced: Option<&str>) -> Fallible<String> {
    let mut url = Url::parse(url)?;
    for _ in 0..=MAX_REDIRECTS {
        let addresses = outbound::locate(control, &url, fenced).await?;
        let client = crate::blocking(|| outbound::client(&url, &addresses)).await?;
        let answer = client.get(url.clone()).send().await.map_err(|error| outbound::root_cause(&error))?;
        let moved = answer.headers().get(LOCATION).filter(|_| answer.status().is_redirection());
        url = match moved.and_then(|to| url.join(to.to_str().ok()?).ok()) {
            None if answer.status() == 200 => {
                let body = Limited::new(Body::from(answer), MAX_SIZE).collect().await?.to_bytes();
                return Ok(String::from_utf8(body.into()).map_err(|_| "it is not text")?);
            }
            Some(to) if ["https", url.scheme()].contains(&to.scheme()) => to,
            _ => return Err(format!("the answer is {}", answer.status()).into()),
        };
    }
    Err("it redirects too often".into())
}

impl Leader {
    /// One task for each list that is needed, and for each that is to go.
    pub(super) async fn keep_lists(self: Arc<Self>) {
        let (mut states, mut tasks) = (self.core().applied.latest.subscribe(), HashMap::new());
        loop {
            let state = states.borrow_and_update().clone();
            let stored = state.under(Key::LISTS, "").map(Kind::key);
            let wanted: HashSet<_> =
                stored.chain(state.needed_under(Key::LISTS).cloned()).map(|key| (state.is_needed(&key), key)).collect();
            tasks.retain(|job, _| wanted.contains(job));
            for (is_needed, key) in wanted {
                let work = self.ended.clone().run_until_cancelled_owned(self.clone().keep_list(key.clone(), is_needed));
                tasks.entry((is_needed, key)).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(work)));
            }
            let Ok(()) = states.changed().await else { return };
        }
    }

    async fn keep_list(self: Arc<Self>, key: Key, is_needed: bool) {
        let (kind, url) = key.as_str()[Key::LISTS.len()..].split_once('/').unwrap_or_default();
        let (every, mut pause, mut complaint) = (self.control.config.list_refresh, FIRST_RETRY, None);
        while !is_needed && self.store_list(&key, None, "").await.is_err() {
            sleep(FIRST_RETRY).await;
        }
        // Refused content is not offered again.
        let mut withdrawn = None;
        while self.state().is_needed(&key) {
            let blank = List { url: url.to_owned(), holds_keys: kind == "keys", content: String::new() };
            match self.refresh(&key, blank, &mut withdrawn).await {
                Ok(()) => {
                    (pause, complaint) = (FIRST_RETRY, None);
                    sleep(every).await;
                }
                Err(why) => {
                    if complaint.replace(why.clone()).is_none_or(|before| before != why) {
                        tracing::warn!("the list at {url} stays as it is: {why}");
                        let event = Event {
                            r#type: "list.failed".into(),
                            subject: url.into(),
                            message: why,
                            ..Event::default()
                        };
                        self.note(self.own_cause(), event);
                    }
                    sleep(pause.min(every)).await;
                    pause = every.min(2 * pause);
                }
            }
        }
    }

    async fn refresh(self: &Arc<Self>, key: &Key, mut list: List, withdrawn: &mut Option<List>) -> Result<(), String> {
        let fenced = match self.state().get(&Key::of(Key::FENCED_LISTS, key.as_str())) {
            Some(Kind::FencedList(it)) => Some(it.project.clone()),
            _ => None,
        };
        let fetched = timeout(PATIENCE, download(&self.control, &list.url, fenced.as_deref()))
            .await
            .map_err(|_| "it did not come in time")?;
        list.content = fetched.map_err(|error| error.to_string())?;
        crate::blocking(|| list.parse()).await?;
        let before = self.state().get(key).cloned();
        if withdrawn.as_ref() == Some(&list) || matches!(&before, Some(Kind::List(stored)) if *stored == list) {
            return Ok(());
        }
        let failed = |status: Status| status.message().to_owned();
        let revision = self.store_list(key, Some(Kind::List(list.clone())), "list.updated").await.map_err(failed)?;
        // A retry would find it stored, and never look for refusals again.
        let nodes = loop {
            match self.await_nodes(revision, Some(&[key.clone()].into()), CONFIRM_WITHIN).await {
                Ok(nodes) => break nodes,
                Err(_) => sleep(FIRST_RETRY).await,
            }
        };
        if nodes.iter().flat_map(|node| &node.refusals).any(|why| why.starts_with(&key.to_string())) {
            *withdrawn = Some(list);
            self.store_list(key, before, "list.withdrawn").await.map_err(failed)?;
        }
        Ok(())
    }

    /// Returns the revision. It is carried through even if its caller's task is ended.
    async fn store_list(self: &Arc<Self>, key: &Key, list: Option<Kind>, event: &'static str) -> Result<u64, Status> {
        let (leader, key) = (self.clone(), key.clone());
        let store = async move {
            let mut transaction = leader.begin(leader.own_cause()).await?;
            match list {
                Some(list) => transaction.put(list),
                None => transaction.remove(&key),
            }
            if !event.is_empty() {
                transaction.record(event, key.as_str().splitn(3, '/').last().unwrap_or_default(), "");
            }
            let revision = transaction.revision();
            transaction.commit().await.map(|_| revision)
        };
        tokio::spawn(store).await.map_err(|error| Status::internal(error.to_string()))?
    }
}
