//! What the leader does. All of it belongs to one [`Leader`], and ends with that one's term.

mod alerts;
mod apps;
mod archive;
mod audit;
mod backups;
mod builds;
mod certificates;
mod change;
mod chores;
mod controllers;
mod doctor;
mod feed;
mod github;
mod levels;
mod lists;
mod liveness;
mod logins;
mod members;
mod mesh;
mod projects;
mod propose;
mod secrets;
mod spending;
mod ticket_keys;
mod tokens;
mod transaction;
mod users;
mod volumes;
mod voters;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use zarpa_kernel::files;
use zarpa_proto::key::Key;
use zarpa_proto::level::LEVEL;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Event, Spent};

pub(crate) use self::alerts::BUILT_IN;
pub(crate) use self::apps::{Survey, errand};
use self::certificates::Office;
pub(crate) use self::certificates::{Listing, show_acme};
pub(crate) use self::change::Order;
pub(crate) use self::doctor::examine;
pub(crate) use self::github::WEBHOOK_PATH;
use self::liveness::Session;
pub(crate) use self::members::probe;
pub(crate) use self::secrets::{users_of_secret, variables};
pub(crate) use self::spending::SHARE_EVERY;
pub(crate) use self::transaction::Cause;
pub(crate) use self::volumes::find as find_volume;
use crate::Control;
use crate::pki::Seal;
use crate::raft::Core;
use crate::state::State;
use crate::visits::Visits;

const CONFIRM_EVERY: Duration = Duration::from_millis(500);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Leader {
    control: Arc<Control>,
    term: u64,
    seal: Arc<Seal>,
    /// What has yet to be shared of rate limits.
    spent: Mutex<Vec<Spent>>,
    since: Instant,
    ended: CancellationToken,
    /// Held from reading the state to committing a change to it.
    turn: tokio::sync::Mutex<()>,
    /// Heartbeats stay here, by node id, and out of the log.
    sessions: Mutex<HashMap<u64, Session>>,
    heard: Notify,
    /// Events that the next commit of their own is to carry.
    notes: Mutex<Vec<(Cause, Event)>>,
    noted: Notify,
    /// Each controller's state, for `status`.
    readiness: Mutex<BTreeMap<String, String>>,
    /// Checkpoints that the next commit is to carry.
    checkpoints: Mutex<BTreeMap<&'static str, u64>>,
    /// The latest proposal for each manifest, which ends the retries of an older one.
    proposals: Mutex<HashMap<String, u64>>,
    office: Office,
    apps: apps::Office,
    unrecorded: Mutex<audit::Unrecorded>,
    throttle: logins::Throttle,
    /// Why each channel's last notice has not been delivered.
    channel_faults: Mutex<HashMap<Key, String>>,
    /// Held while a backup is made.
    backing_up: tokio::sync::Mutex<()>,
    pub(crate) visits: Visits,
    turns: chores::Turns,
    builds: builds::Office,
    /// Those that a command is at work on.
    held_volumes: Mutex<HashSet<Key>>,
}

/// Leads whenever raft has made this node the leader and a quorum still answers.
pub(crate) async fn when_elected(control: Arc<Control>) {
    let Some(core) = &control.core else { return };
    let (seal, mut changes) = (control.credentials.unsealed().await, core.raft.server_metrics());
    let mut announced = 0;
    loop {
        let term = core.metrics().current_term;
        if core.raft.is_leader() && core.confirm().await.is_ok() {
            let leader = Arc::new(Leader::new(control.clone(), term, seal.clone()));
            if leader.begin_term(std::mem::replace(&mut announced, term) != term).await.is_ok() {
                if control.is_ready() {
                    tracing::info!("this node leads the cluster, in term {term}");
                }
                controllers::start(&leader);
                certificates::start(&leader);
                apps::start(&leader);
                alerts::start(&leader);
                leader.spawn(leader.clone().keep_archive());
                leader.spawn(leader.clone().keep_backups());
                leader.spawn(leader.clone().keep_artifacts());
                leader.spawn(leader.clone().keep_snapshots());
                leader.spawn(leader.clone().keep_tracks());
                leader.spawn(leader.clone().watch_liveness());
                leader.spawn(leader.clone().keep_notes());
                control.leading.send_replace(Some(leader.clone()));
                while core.metrics().current_term == term && core.confirm().await.is_ok() {
                    // Raft's ticks are most of what an idle node does, and one that is alone has no use for them.
                    core.raft.runtime_config().tick(core.metrics().membership_config.nodes().nth(1).is_some());
                    let _ = timeout(CONFIRM_EVERY, changes.changed()).await;
                }
                core.raft.runtime_config().tick(true);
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
    fn new(control: Arc<Control>, term: u64, seal: Arc<Seal>) -> Self {
        Self {
            control,
            term,
            seal,
            since: Instant::now(),
            ended: CancellationToken::new(),
            turn: tokio::sync::Mutex::default(),
            sessions: Mutex::default(),
            spent: Mutex::default(),
            heard: Notify::new(),
            notes: Mutex::default(),
            noted: Notify::new(),
            readiness: Mutex::default(),
            checkpoints: Mutex::default(),
            proposals: Mutex::default(),
            office: Office::default(),
            apps: apps::Office::default(),
            unrecorded: Mutex::default(),
            throttle: logins::Throttle::default(),
            channel_faults: Mutex::default(),
            backing_up: tokio::sync::Mutex::default(),
            visits: Visits::default(),
            turns: chores::Turns::default(),
            builds: builds::Office::default(),
            held_volumes: Mutex::default(),
        }
    }

    fn core(&self) -> &Core {
        self.control.core.as_ref().expect("only a control node leads")
    }

    /// The object under `key`, with its secrets in the clear.
    fn open(&self, state: &State, key: &Key) -> Result<Option<Kind>, Status> {
        Ok(state.get(key).map(|object| self.seal.opened(object)).transpose()?)
    }

    fn state(&self) -> State {
        self.core().applied.state()
    }

    /// Returns once the state is as `is_wanted` says.
    async fn state_when(&self, is_wanted: impl Fn(&State) -> bool) -> State {
        let _ = self.core().applied.latest.subscribe().wait_for(is_wanted).await;
        self.state()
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
            self.plan_ticket_keys(&mut transaction);
            transaction.record("node.joined", name, "started the cluster");
        } else if !is_new {
            return Ok(());
        }
        transaction.set_level(self.control.node().id, LEVEL);
        transaction.record("leader.elected", name, format!("leads in term {}", self.term));
        transaction.is_urgent = true;
        transaction.commit().await.map(drop)
    }

    /// The refusal of a write that this node has no room for. If another voter has room, it takes over.
    fn make_way(&self) -> Status {
        let control = self.control.clone();
        let full = format!("the disk of the leader, {}, is full, so nothing was stored", control.node().name);
        let has_heir = self.core().raft.voter_ids().any(|id| id != control.node().id && self.is_fit_to_lead(id));
        if !has_heir || files::has_room(&control.config.directory, 0) {
            return Status::resource_exhausted(format!("{full}: free some space"));
        }
        tokio::spawn(async move { control.hand_over().await });
        Status::unavailable(format!("{full}: another node is taking over"))
    }

    /// Passes leadership to the live voter that has most of the log, and room for more.
    pub(crate) async fn hand_over(&self) {
        let (core, own) = (self.core(), self.control.node().id);
        self.await_voters().await;
        let metrics = core.metrics();
        let matched = metrics.replication.unwrap_or_default();
        let others = metrics.membership_config.voter_ids().filter(|id| *id != own && self.can_vote(*id));
        let Some(next) = others.max_by_key(|id| (self.is_fit_to_lead(*id), matched.get(id).copied())) else { return };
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
