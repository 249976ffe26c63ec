//! The Docker engine: the connection to it, its events, and what this node has left lying about on it.

pub(crate) mod built;
mod container;
mod image;
mod inside;
mod labels;
mod mounts;
mod network;
mod output;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::ContainerSummary;
use bollard::query_parameters::{EventsOptions, ListContainersOptions};
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell, Semaphore};
use tokio::time::{interval, sleep, timeout};
use zarpa_kernel::estate::Estate;
use zarpa_proto::units::now_ms;

pub(crate) use self::container::Container;
pub(crate) use self::inside::{address, exec, top, usage};
#[cfg(feature = "fuzzing")]
pub use self::labels::fuzz_labels;
use crate::Shared;
use crate::runtime::Failure;

const RECONNECT_AFTER: Duration = Duration::from_millis(500);
/// For an answer that takes no work.
const PATIENCE: Duration = Duration::from_secs(10);
/// Repairs whatever events have missed.
const RESYNC_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Engine {
    url: Option<String>,
    client: OnceCell<Docker>,
    /// The keepers to tell of events, by the name of their own container or the id of another's.
    keepers: Mutex<HashMap<String, Weak<Notify>>>,
    networks: network::Networks,
    builds: Semaphore,
    may_sweep: AtomicBool,
    untidy: Notify,
}

impl Engine {
    pub(crate) fn new(url: Option<String>) -> Self {
        Self {
            url,
            client: OnceCell::new(),
            keepers: Mutex::default(),
            networks: Default::default(),
            builds: Semaphore::new(built::AT_ONCE),
            may_sweep: false.into(),
            untidy: Notify::new(),
        }
    }

    async fn client(&self) -> Result<&Docker, Failure> {
        let url = self
            .url
            .as_ref()
            .ok_or_else(|| Failure::hopeless("the app can't be started", "this node runs with --docker off"))?;
        Ok(self.client.get_or_try_init(async || Docker::connect_with_host(url)?.negotiate_version().await).await?)
    }

    pub(crate) async fn bequeath(&self, estate: &Estate) {
        self.networks.bequeath(estate).await;
    }

    pub(crate) fn allow_sweeping(&self) {
        self.may_sweep.store(true, Relaxed);
        self.untidy.notify_one();
    }

    fn stir(&self, is_concerned: impl Fn(&str) -> bool) {
        let mut keepers = self.keepers.lock();
        keepers.retain(|_, keeper| keeper.strong_count() > 0);
        keepers
            .iter()
            .filter(|(name, _)| is_concerned(name))
            .filter_map(|(_, keeper)| keeper.upgrade())
            .for_each(|it| it.notify_one());
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
                Self::new("the app can't be started", format!("the engine says: {message}"))
            }
            error => {
                Self::new("the app's engine can't be reached", format!("the Docker engine can't be reached: {error}"))
            }
        }
    }
}

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

fn filter(name: &str, values: &[&str]) -> Option<HashMap<String, Vec<String>>> {
    Some([(name.to_owned(), values.iter().map(|value| (*value).to_owned()).collect())].into())
}

/// Follows the engine through its restarts, for as long as the node runs.
pub(crate) async fn watch(shared: Arc<Shared>) {
    let mut has_worked = false;
    while shared.engine.url.is_some() {
        let Err(failure) = follow(&shared, &mut has_worked).await;
        if std::mem::take(&mut has_worked) {
            tracing::warn!("{}; its containers keep their routes", failure.detail);
        }
        shared.board.set_engine(None);
        sleep(RECONNECT_AFTER).await;
    }
    shared.board.set_engine(None);
    std::future::pending::<()>().await;
}

async fn follow(shared: &Arc<Shared>, has_worked: &mut bool) -> Result<std::convert::Infallible, Failure> {
    let (engine, silent) = (&shared.engine, || Failure::new("", "the Docker engine has stopped answering"));
    let docker = timeout(PATIENCE, engine.client()).await.map_err(|_| silent())??;
    // From a moment ago, since the stream opens only after the first listing.
    let since = Some((now_ms() / 1000).to_string());
    let filters = filter("event", &["start", "die", "pause", "unpause", "destroy", "connect", "disconnect"]);
    let (mut events, mut resyncs) =
        (pin!(docker.events(Some(EventsOptions { since, until: None, filters }))), interval(RESYNC_EVERY));
    loop {
        tokio::select! {
            _ = resyncs.tick() => engine.stir(|_| true),
            () = engine.untidy.notified() => {}
            event = events.next() => {
                let event = event.ok_or_else(silent)??;
                let actor = event.actor.unwrap_or_default();
                let about = actor.attributes.unwrap_or_default();
                let names = [actor.id.as_ref(), about.get("name"), about.get("container")];
                engine.stir(|name| names.iter().flatten().any(|it| *it == name));
                if !labels::ask_for_routes(&about) || !matches!(event.action.as_deref(), Some("start" | "die" | "destroy")) {
                    continue;
                }
            }
        }
        let listed =
            docker.list_containers(Some(ListContainersOptions { all: true, ..ListContainersOptions::default() }));
        let containers = timeout(PATIENCE, listed).await.map_err(|_| silent())??;
        shared.board.set_engine(Some(labels::found(&containers, &shared.config.node)));
        *has_worked = true;
        if engine.may_sweep.load(Relaxed) {
            tokio::spawn(sweep(shared.clone(), docker.clone(), containers));
        }
    }
}

/// Removes this node's containers and networks that no instance has.
async fn sweep(shared: Arc<Shared>, docker: Docker, containers: Vec<ContainerSummary>) {
    for ContainerSummary { id, names, labels, .. } in containers {
        // Once the node is stopping, keepers have gone from containers that are to stay.
        let is_kept = |name: &String| {
            shared.stop.is_cancelled()
                || shared
                    .engine
                    .keepers
                    .lock()
                    .get(name.trim_start_matches('/'))
                    .is_some_and(|it| it.strong_count() > 0)
        };
        // A container from a `docker commit` of one of ours has its labels, but not its name.
        let labels = labels.unwrap_or_default();
        let is_named = |name: &String| labels.get("zarpa.name").is_some_and(|own| own == name.trim_start_matches('/'));
        if labels::is_made_by(&labels, &shared.config) && names.iter().flatten().any(|it| is_named(it) && !is_kept(it))
        {
            let _ = container::discard(&docker, &id.unwrap_or_default()).await;
        }
    }
    shared.engine.networks.sweep(&docker, &shared).await;
}
