//! What the leader does. All of it belongs to one [`Leader`], and ends with that one's term.

mod change;
mod controllers;
mod feed;
mod members;
mod tokens;
mod transaction;
mod voters;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub(crate) use self::change::Order;
use self::feed::Session;
pub(crate) use self::members::probe;
pub(crate) use self::transaction::Cause;
use crate::Control;
use crate::raft::Core;

const CONFIRM_EVERY: Duration = Duration::from_millis(500);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Leader {
    control: Arc<Control>,
    term: u64,
    since: Instant,
    ended: CancellationToken,
    /// Held from reading the state to committing a change to it.
    turn: tokio::sync::Mutex<()>,
    /// Heartbeats stay here, by node id, and out of the log.
    sessions: Mutex<HashMap<u64, Session>>,
    heard: Notify,
    /// Each controller's state, for `status`.
    readiness: Mutex<BTreeMap<String, String>>,
    /// Checkpoints that the next commit is to carry.
    checkpoints: Mutex<BTreeMap<&'static str, u64>>,
    /// The latest proposal for each manifest, which ends the retries of an older one.
    proposals: Mutex<HashMap<String, u64>>,
}

/// Leads whenever raft has made this node the leader and a quorum still answers.
pub(crate) async fn when_elected(control: Arc<Control>) {
    let Some(core) = &control.core else { return };
    let mut changes = core.raft.server_metrics();
    let mut announced = 0;
    loop {
        let term = core.metrics().current_term;
        if core.raft.is_leader() && core.confirm().await.is_ok() {
            let leader = Arc::new(Leader::new(control.clone(), term));
            if leader.begin_term(std::mem::replace(&mut announced, term) != term).await.is_ok() {
                if control.is_ready() {
                    tracing::info!("this node leads the cluster, in term {term}");
                }
                controllers::start(&leader);
                leader.spawn(leader.clone().watch_liveness());
                control.leading.send_replace(Some(leader.clone()));
                while core.metrics().current_term == term && core.confirm().await.is_ok() {
                    let _ = timeout(CONFIRM_EVERY, changes.changed()).await;
                }
                control.leading.send_replace(None);
                leader.ended.cancel();
                continue;
            }
        }
        if let Ok(Err(_)) = timeout(CONFIRM_EVERY, changes.changed()).await {
            return tracing::error!("raft has stopped on this node; it goes on serving what the leader sends");
        }
    }
}

impl Leader {
    fn new(control: Arc<Control>, term: u64) -> Self {
        Self {
            control,
            term,
            since: Instant::now(),
            ended: CancellationToken::new(),
            turn: tokio::sync::Mutex::default(),
            sessions: Mutex::default(),
            heard: Notify::new(),
            readiness: Mutex::default(),
            checkpoints: Mutex::default(),
            proposals: Mutex::default(),
        }
    }

    fn core(&self) -> &Core {
        self.control.core.as_ref().expect("only a control node leads")
    }

    /// Runs `work` until it is done or the term ends.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(work));
    }

    fn own_cause(&self) -> Cause {
        Cause::new(&format!("node:{}", self.control.node().name), "")
    }

    /// The first leader of all commits the first revision.
    async fn begin_term(&self, is_new: bool) -> Result<(), Status> {
        let mut transaction = self.begin(self.own_cause()).await?;
        let name = &self.control.node().name;
        if transaction.state.revision() == 0 {
            let founding = self.control.credentials.identity().founding.unwrap_or_default();
            founding.put.into_iter().filter_map(|object| object.kind).for_each(|object| transaction.put(object));
            transaction.record("node.joined", name, "started the cluster");
        } else if !is_new {
            return Ok(());
        }
        transaction.record("leader.elected", name, format!("leads in term {}", self.term));
        transaction.commit_even_when_short_of_disk().await.map(drop)
    }

    /// Passes leadership to the live voter that has most of the log.
    pub(crate) async fn hand_over(&self) {
        let (core, own) = (self.core(), self.control.node().id);
        self.await_voters().await;
        let metrics = core.metrics();
        let matched = metrics.replication.unwrap_or_default();
        let others = metrics.membership_config.voter_ids().filter(|id| *id != own && self.is_live(*id));
        let Some(next) = others.max_by_key(|id| matched.get(id).copied()) else { return };
        let _turn = timeout(HANDOVER_TIMEOUT, self.turn.lock()).await;
        if core.raft.trigger().transfer_leader(next).await.is_ok() {
            let passed = async {
                while core.metrics().current_leader.is_none_or(|leader| leader == own) {
                    sleep(Duration::from_millis(5)).await;
                }
            };
            let _ = timeout(HANDOVER_TIMEOUT, passed).await;
        }
    }
}
