//! A node's one stream to the leader: it takes changes from it, and reports what it serves.

mod journal;
mod replica;
mod survivor;

#[cfg(feature = "fuzzing")]
pub use self::journal::fuzz_files;
pub(crate) use self::survivor::without_losses;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, select_ok};
use futures_util::{Stream, StreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::TaskTracker;
use tonic::{Code, Status};
use zarpa_kernel::files;
use zarpa_proto::level::LEVEL;
use zarpa_proto::parts;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::{Delta, Errand, Node, Report, Role, Update, errand};

use self::replica::Replica;
pub use self::replica::read_served;
pub(crate) use self::replica::{UNACCEPTED, UNLISTED, UNSAVED};
use crate::lead::SHARE_EVERY;
use crate::state::State;
use crate::{Config, Control, Credentials, LocalMesh, LocalNode, StartError, VERSION, visits};

/// Both ends of a stream speak at least this often.
pub(crate) const HEARTBEAT: Duration = Duration::from_millis(400);
/// Less than an election takes, so that a node is looking by the time there is a new leader.
const LEADER_SILENCE: Duration = Duration::from_millis(1400);
const ATTACH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long after losing its leader a node still expects another at any moment.
const ELECTION_PATIENCE: Duration = Duration::from_secs(3);
const EAGER_RETRY: Duration = Duration::from_millis(50);
const CALM_RETRY: Duration = Duration::from_millis(500);

pub(crate) type Updates = Pin<Box<dyn Stream<Item = Result<Update, Status>> + Send>>;

pub(crate) struct Following {
    pub(crate) served: watch::Sender<State>,
    pub(crate) link: watch::Sender<Link>,
    /// Held while the files are written.
    turn: Arc<Mutex<()>>,
    compactions: TaskTracker,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Link {
    pub(crate) leader: Option<Node>,
    pub(crate) controllers: BTreeMap<String, String>,
    pub(crate) removed: bool,
    lost_at: Instant,
}

impl Following {
    pub(crate) fn load(
        config: &Config,
        credentials: &Credentials,
        local: &dyn LocalNode,
    ) -> Result<(Self, Replica), StartError> {
        let replica = Replica::load(config, credentials, local)?;
        let link = Link { leader: None, controllers: BTreeMap::new(), removed: false, lost_at: Instant::now() };
        Ok((
            Self {
                served: watch::Sender::new(replica.state.clone()),
                link: watch::Sender::new(link),
                turn: Arc::default(),
                compactions: replica.journal.compactions.clone(),
            },
            replica,
        ))
    }

    pub(crate) async fn hold_files(&self) -> OwnedMutexGuard<()> {
        let turn = self.turn.clone().lock_owned().await;
        self.compactions.close();
        self.compactions.wait().await;
        turn
    }

    /// The leader, waiting for one only while an election may be under way.
    pub(crate) async fn await_leader(&self) -> Option<Node> {
        let mut link = self.link.subscribe();
        let until = link.borrow().lost_at + ELECTION_PATIENCE;
        timeout_at(until, link.wait_for(|link| link.leader.is_some())).await.ok()?.ok()?.leader.clone()
    }
}

pub(crate) async fn run(control: Arc<Control>, mut replica: Replica) {
    let (link, mut highest_term) = (&control.following.link, 0);
    if !replica.has_seal && control.node().role() == Role::Control {
        let (seal, _turn) = (control.credentials.unsealed().await, control.following.turn.lock().await);
        let opened = crate::blocking(|| replica.take_seal(seal)).await;
        crate::blocking(|| replica.serve(&*control.local, opened)).await;
    }
    if let Some(raft) = control.core.as_ref().map(|core| core.applied.state()) {
        crate::blocking(|| replica.state.share(&raft, raft.changed_since(&State::default()).cloned())).await;
        control.following.served.send_replace(replica.state.clone());
    }
    loop {
        retry(&control, &mut replica).await;
        let hello = Report {
            address: control.config.address.clone(),
            version: VERSION.to_owned(),
            short_of_disk: !files::has_room(&control.config.directory, 0),
            store_fault: control.store_fault.clone().unwrap_or_default(),
            level: LEVEL,
            disk_percent: files::percent_used(&control.config.directory),
            ..replica.report()
        };
        let report = watch::Sender::new(hello);
        let ended = match attach(&control, &report, highest_term).await {
            Ok(updates) => follow(&control, &mut replica, &report, updates, &mut highest_term).await,
            Err(status) => status,
        };
        if let Some(leader) = control.leader() {
            // The stream from this node itself also ends when the process does.
            if leader.id != control.node().id {
                tracing::warn!("lost the leader {}: {}", leader.name, ended.message());
            }
            link.send_modify(|link| {
                (link.leader, link.controllers, link.lost_at) = (None, BTreeMap::new(), Instant::now());
            });
        }
        if ended.code() == Code::PermissionDenied {
            tracing::error!("{}; it goes on serving what it has", ended.message());
            return link.send_modify(|link| link.removed = true);
        }
        let pause = if link.borrow().lost_at.elapsed() < 3 * ELECTION_PATIENCE { EAGER_RETRY } else { CALM_RETRY };
        let mut leading = control.leading.subscribe();
        tokio::select! {
            () = sleep(pause) => {}
            _ = leading.changed() => {}
        }
    }
}

/// Asks every control node at once, and each again until one says that it leads.
async fn attach(control: &Arc<Control>, report: &watch::Sender<Report>, highest_term: u64) -> Result<Updates, Status> {
    if let Ok(leader) = control.leading() {
        return Ok(leader.feed(control.node().clone(), reports(control, report).map(Ok)));
    }
    let controls = control.other_controls();
    if controls.is_empty() {
        return Err(Status::unavailable("there is no other control node"));
    }
    let asked = controls.into_iter().map(|node| {
        Box::pin(async move {
            let mut client = MembersClient::new(control.peers.channel(&node));
            loop {
                let first = async {
                    let mut updates = client.attach(reports(control, report)).await?.into_inner();
                    let first = updates.message().await?.filter(|update| update.term >= highest_term);
                    let first = first.ok_or_else(|| Status::unavailable("it is a stale leader"))?;
                    Ok::<Updates, Status>(Box::pin(tokio_stream::once(Ok(first)).chain(updates)))
                };
                match first.await {
                    Err(status) if status.code() != Code::PermissionDenied => sleep(2 * EAGER_RETRY).await,
                    settled => return Ok::<_, Status>(settled),
                }
            }
        })
    });
    let mut leading = control.leading.subscribe();
    tokio::select! {
        Ok(Ok((settled, _))) = timeout(ATTACH_TIMEOUT, select_ok(asked)) => settled,
        _ = timeout(ATTACH_TIMEOUT, leading.wait_for(Option::is_some)) => Err(Status::unavailable("no leader answers")),
    }
}

/// The latest report: at once, whenever it changes, and as a heartbeat. The agent's goes along when it has changed.
fn reports(control: &Control, report: &watch::Sender<Report>) -> impl Stream<Item = Report> + Send + use<> {
    let (latest, mut agent) = (report.subscribe(), control.local.reports());
    agent.mark_changed();
    let mesh = control.local.mesh().map(LocalMesh::offers);
    futures_util::stream::unfold((latest, agent, mesh), |(mut latest, mut agent, mut mesh)| async move {
        let has_news = tokio::select! {
            biased;
            Ok(()) = agent.changed() => true,
            Some(Ok(())) = OptionFuture::from(mesh.as_mut().map(watch::Receiver::changed)) => false,
            changed = timeout(HEARTBEAT, latest.changed()) => changed.unwrap_or(Ok(())).map(|()| false).ok()?,
        };
        let report = Report {
            agent: has_news.then(|| agent.borrow_and_update().clone()),
            mesh: mesh.as_mut().map(|offer| offer.borrow_and_update().clone()),
            ..latest.borrow_and_update().clone()
        };
        Some((report, (latest, agent, mesh)))
    })
}

/// Tells the leader what this node has let through under shared rate limits.
pub(crate) async fn share_spending(control: Arc<Control>) {
    loop {
        control.local.has_spent().notified().await;
        sleep(SHARE_EVERY).await;
        let spending = control.local.spending();
        if let Ok(leader) = control.leading() {
            leader.take_spending(control.node().id, spending);
        } else if let Ok(mut leader) = control.to_leader() {
            let _ = timeout(HEARTBEAT, leader.spend(spending)).await;
        }
    }
}

/// Not while the files are to stand still.
async fn retry(control: &Control, replica: &mut Replica) {
    if replica.has_retry_due()
        && let Ok(_turn) = control.following.turn.try_lock()
    {
        crate::blocking(|| replica.retry(&*control.local)).await;
    }
}

async fn run_errand(control: Arc<Control>, errand: Errand) -> Option<()> {
    if let Some(errand::Kind::Visit(visit)) = errand.kind {
        return visits::receive(&control, errand.id, visit).await;
    }
    let answer = control.answer(errand).await?;
    control.to_leader().ok()?.tell(answer).await.ok().map(drop)
}

/// Returns why the stream ended.
async fn follow(
    control: &Arc<Control>,
    replica: &mut Replica,
    report: &watch::Sender<Report>,
    mut updates: Updates,
    highest_term: &mut u64,
) -> Status {
    let mut delta = Delta::default();
    loop {
        let update = match timeout(LEADER_SILENCE, updates.next()).await {
            Ok(Some(Ok(update))) if update.term >= *highest_term => update,
            Ok(Some(Ok(_))) => return Status::unavailable("it is a stale leader"),
            Ok(Some(Err(status))) => return status,
            Ok(None) => return Status::unavailable("it no longer leads"),
            Err(_) => return Status::unavailable("it has gone silent"),
        };
        *highest_term = update.term;
        control.following.link.send_if_modified(|link| {
            let before = link.clone();
            (link.leader, link.controllers) = (update.leader, update.controllers);
            *link != before
        });
        if let Some(errand) = update.errand {
            tokio::spawn(run_errand(control.clone(), errand));
        }
        if let Some(spending) = update.spending {
            control.local.debit(&spending);
            continue;
        }
        if let Some(call) = update.call {
            control.local.mesh().inspect(|mesh| mesh.take_call(call));
            continue;
        }
        let Some(part) = update.part else {
            retry(control, replica).await;
            let now = (replica.report().refusals, !files::has_room(&control.config.directory, 0));
            // The next heartbeat carries it.
            report.send_if_modified(|report| {
                (report.refusals, report.short_of_disk) = now;
                report.disk_percent = files::percent_used(&control.config.directory);
                false
            });
            continue;
        };
        parts::join_delta(&mut delta, part);
        if update.more {
            continue;
        }
        let _turn = control.following.turn.lock().await;
        crate::blocking(|| replica.update(&*control.local, &std::mem::take(&mut delta), update.base, &control.state()))
            .await;
        control.following.served.send_replace(replica.state.clone());
        report.send_modify(|report| {
            let Report { revision, digest, refusals, .. } = replica.report();
            (report.sequence, report.revision, report.digest, report.refusals) =
                (update.sequence, revision, digest, refusals);
        });
    }
}
