//! A node's one stream to the leader: it takes changes from it, and reports what it serves.

mod journal;
mod replica;

use std::collections::BTreeMap;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use futures_util::{Stream, StreamExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::{Code, Status};
use zarpa_proto::parts;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::{Delta, Node, Report, Role, Update};

use self::replica::Replica;
use crate::state::State;
use crate::{Control, LocalEdge, StartError, VERSION};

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
}

#[derive(Clone, PartialEq)]
pub(crate) struct Link {
    pub(crate) leader: Option<Node>,
    pub(crate) controllers: BTreeMap<String, String>,
    pub(crate) removed: bool,
    lost_at: Instant,
}

impl Following {
    pub(crate) fn load(directory: &Path, edge: &dyn LocalEdge, ingress: bool) -> Result<(Self, Replica), StartError> {
        let replica = Replica::load(directory, edge, ingress)?;
        let link = Link { leader: None, controllers: BTreeMap::new(), removed: false, lost_at: Instant::now() };
        Ok((Self { served: watch::Sender::new(replica.state.clone()), link: watch::Sender::new(link) }, replica))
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
    loop {
        let hello = Report { address: control.config.address.clone(), version: VERSION.to_owned(), ..replica.report() };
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
        return Ok(leader.feed(control.node().clone(), reports(report.subscribe()).map(Ok)));
    }
    let mut controls = BTreeMap::new();
    let known = [control.credentials.identity().controls, control.state().nodes().cloned().collect()].concat();
    controls.extend(known.into_iter().filter(|node| node.role() == Role::Control).map(|node| (node.id, node)));
    controls.remove(&control.node().id);
    if controls.is_empty() {
        return Err(Status::unavailable("there is no other control node"));
    }
    let asked = controls.into_values().map(|node| {
        Box::pin(async move {
            let mut client = MembersClient::new(control.peers.channel(&node));
            loop {
                let first = async {
                    let mut updates = client.attach(reports(report.subscribe())).await?.into_inner();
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

/// The latest report: at once, whenever it changes, and as a heartbeat.
fn reports(mut latest: watch::Receiver<Report>) -> impl Stream<Item = Report> + Send + 'static {
    latest.mark_changed();
    futures_util::stream::unfold(latest, |mut latest| async move {
        timeout(HEARTBEAT, latest.changed()).await.unwrap_or(Ok(())).ok()?;
        let report = latest.borrow_and_update().clone();
        Some((report, latest))
    })
}

/// Returns why the stream ended.
async fn follow(
    control: &Control,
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
        let Some(part) = update.part else { continue };
        parts::join_delta(&mut delta, part);
        if update.more {
            continue;
        }
        tokio::task::block_in_place(|| replica.update(&*control.edge, &std::mem::take(&mut delta), update.base));
        control.following.served.send_replace(replica.state.clone());
        report.send_modify(|report| {
            let Report { revision, digest, refusals, .. } = replica.report();
            (report.sequence, report.revision, report.digest, report.refusals) =
                (update.sequence, revision, digest, refusals);
        });
    }
}
