//! The agent: it makes this node's workloads match its assignments, on a thread of its own.
//!
//! `assignments` reads the served state, and gives each instance a `keeper`. That does what `step`
//! says through a `runtime`, which is `docker` or `process`. None of it needs a leader.
//! A job's run has a `runner` in place of a keeper. `chores` are what the leader asks for with files.

mod assignments;
mod board;
mod chores;
mod docker;
mod health;
mod inside;
mod keeper;
mod launched;
mod launcher;
mod load;
mod logs;
mod machine;
mod names;
mod process;
mod runner;
mod runtime;
mod secrets;
mod snapshots;
mod step;
mod stock;
mod usage;
mod volumes;
mod wakes;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use zarpa_kernel::estate::Estate;
use zarpa_proto::gate::Gates;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{
    AgentReport, Answer, Delta, Errand, Nudge, PullLoginRequest, Registry, Visit, errand, frame, visit,
};
use zarpa_proto::visit::End;

use self::assignments::Assignments;
use self::board::Board;
use self::docker::Engine;
pub use self::launcher::{User, UserError};
use self::logs::Logs;
use self::names::Names;
pub use self::names::NamesConfig;
use self::wakes::Wakes;
#[cfg(feature = "fuzzing")]
pub use self::{docker::fuzz_labels, volumes::fuzz_unpack};

pub struct Config {
    pub directory: PathBuf,
    pub node: String,
    /// These two mark what it makes on an engine, which other nodes and clusters may use too.
    pub node_id: u64,
    pub cluster_id: String,
    /// The engine's URL.
    pub docker: Option<String>,
    /// Its networks are cut from this.
    pub subnets: Ipv4Net,
    /// Whom commands run as; absent if there are to be none.
    pub commands: Option<User>,
    /// Of each app's log.
    pub log_size: u64,
    pub gates: Gates,
    /// What it may have inherited.
    pub estate: Estate,
}

/// What only the cluster can give for an instance, and who waits for it.
pub enum Wanted {
    /// To pull its image with.
    Login(oneshot::Sender<Registry>),
    /// That its built image is sent to this node.
    Image(oneshot::Sender<Result<(), String>>),
    /// By variable.
    Secrets(oneshot::Sender<Result<BTreeMap<String, String>, String>>),
}

pub struct Agent {
    shared: Arc<Shared>,
    assignments: Arc<Mutex<Assignments>>,
    runtime: Handle,
    wants: tokio::sync::Mutex<mpsc::UnboundedReceiver<(PullLoginRequest, Wanted)>>,
}

/// What all keepers see.
struct Shared {
    config: Config,
    engine: Engine,
    logs: Logs,
    names: Option<Arc<Names>>,
    board: Board,
    wakes: Wakes,
    launched: launched::Launched,
    /// Each keeper has at most one in here.
    wants: mpsc::UnboundedSender<(PullLoginRequest, Wanted)>,
    secrets: secrets::Secrets,
    readings: usage::Readings,
    keepers: TaskTracker,
    stop: CancellationToken,
    /// Read by a keeper while it pauses, stops or removes its instance, which a successor should not find half done.
    moves: tokio::sync::RwLock<()>,
    /// The thread is to end, and has ended, with all that it runs left running.
    leaving: CancellationToken,
    left: CancellationToken,
}

impl Agent {
    /// Without `names`, containers get no internal names.
    pub fn start(config: Config, names: Option<NamesConfig>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().thread_name("agent").enable_all().build()?;
        launched::end_leftovers(&config);
        stock::clear_drafts(&config);
        let (wants, wanted) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            engine: Engine::new(config.docker.clone()),
            logs: Logs::new(config.directory.join("logs"), config.log_size),
            board: Board::new(config.commands.is_some()),
            wakes: Wakes::default(),
            names: names.map(Names::new),
            launched: Default::default(),
            moves: Default::default(),
            leaving: CancellationToken::new(),
            left: CancellationToken::new(),
            keepers: TaskTracker::new(),
            stop: CancellationToken::new(),
            wants,
            secrets: Default::default(),
            readings: Default::default(),
            config,
        });
        let (handle, watched) = (runtime.handle().clone(), shared.clone());
        std::thread::Builder::new().name("agent".to_owned()).spawn(move || {
            runtime.block_on(watched.leaving.run_until_cancelled(docker::watch(watched.clone())));
            runtime.shutdown_background();
            watched.left.cancel();
        })?;
        Ok(Self { shared, assignments: Arc::default(), runtime: handle, wants: wanted.into() })
    }

    /// Returns at once. The reports say what has come of it.
    pub fn apply(&self, delta: &Delta) {
        self.shared.names.iter().for_each(|names| names.apply(delta));
        let _entered = self.runtime.enter();
        self.assignments.lock().apply(delta, &self.shared);
        launched::end_unclaimed(&self.shared.config);
    }

    pub fn reports(&self) -> watch::Receiver<AgentReport> {
        self.shared.board.subscribe()
    }

    pub async fn next_want(&self) -> Option<(PullLoginRequest, Wanted)> {
        self.wants.lock().await.recv().await
    }

    pub fn run(&self, errand: Errand) -> oneshot::Receiver<Answer> {
        let (shared, (done, answer)) = (self.shared.clone(), oneshot::channel());
        let nudged = match &errand.kind {
            Some(errand::Kind::Nudge(nudge @ Nudge { app, .. })) => {
                self.assignments.lock().nudge(&Key::from(app.as_str()), nudge.wanted())
            }
            _ => Vec::new(),
        };
        let jobs: Vec<_> = match errand.kind {
            Some(errand::Kind::Top(instance)) => self.assignments.lock().find(instance).into_iter().collect(),
            Some(errand::Kind::Usage(_)) => self.assignments.lock().all().collect(),
            _ => Vec::new(),
        };
        self.runtime.spawn(async move {
            let answer = match errand.kind {
                Some(errand::Kind::Resolve(resolve)) => shared.engine.resolve(&resolve).await,
                Some(errand::Kind::ReadLog(request)) => {
                    let read = tokio::task::spawn_blocking(move || shared.logs.read(&request)).await;
                    read.map_err(io::Error::other).flatten().map_err(|error| error.to_string())
                }
                Some(errand::Kind::Nudge(_)) => {
                    join_all(nudged).await.into_iter().flatten().collect::<Result<(), _>>().map(|()| Answer::default())
                }
                Some(errand::Kind::Top(_)) => match jobs.first() {
                    Some(job) => {
                        inside::top(&shared, job).await.map(|processes| Answer { processes, ..Answer::default() })
                    }
                    None => Err(inside::GONE.to_owned()),
                },
                Some(errand::Kind::Usage(_)) => {
                    Ok(Answer { ticks: vec![usage::measure(&shared, jobs).await], ..Answer::default() })
                }
                Some(errand::Kind::TakeStock(_)) => {
                    Ok(Answer { stock: stock::take(&shared).await, ..Answer::default() })
                }
                Some(errand::Kind::Discard(item)) => stock::discard(&shared, &item).await.map(|()| Answer::default()),
                _ => Err("this node's version does not know the errand".to_owned()),
            };
            done.send(Answer { id: errand.id, ..answer.unwrap_or_else(|error| Answer { error, ..Answer::default() }) })
        });
        answer
    }

    /// Lets a user into an instance, or does a chore for the leader.
    pub fn admit(&self, visit: Visit, mut end: End) {
        let (shared, job) = (self.shared.clone(), self.assignments.lock().find(visit.instance));
        if let Some(visit::Kind::Chore(chore)) = visit.kind {
            return drop(self.runtime.spawn(chores::run(shared, self.assignments.clone(), *chore, end)));
        }
        self.runtime.spawn(async move {
            let last = match job.zip(visit.kind) {
                Some((job, kind)) => inside::visit(&shared, &job, kind, &mut end).await,
                None => Err(inside::GONE.to_owned()),
            };
            end.outbox.send(last.unwrap_or_else(frame::Kind::Error)).await
        });
    }

    /// In the Prometheus text format.
    pub fn metrics(&self) -> String {
        self.shared.wakes.render()
    }

    /// Stops looking after anything, and leaves in `estate` what a successor needs to take that up.
    pub async fn bequeath(&self, estate: &Estate) {
        const PATIENCE: Duration = Duration::from_secs(2);
        let _still = tokio::time::timeout(PATIENCE, self.shared.moves.write()).await;
        self.shared.leaving.cancel();
        self.shared.left.cancelled().await;
        self.shared.launched.bequeath(estate);
        self.shared.engine.bequeath(estate).await;
    }

    /// Ends its processes, and wakes the containers of others that it has paused. Its own containers stay.
    pub async fn stop(&self) {
        self.shared.stop.cancel();
        self.shared.keepers.close();
        self.shared.keepers.wait().await;
    }
}
