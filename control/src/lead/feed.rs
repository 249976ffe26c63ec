//! The leader's end of each node's stream, and what it learns from them: who is live, and who
//! serves what.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use zarpa_proto::parts;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, Event, Issuer, Node, NodeRevision, NodeStatus, Report, Update};

use super::Leader;
use crate::api::REMOVED;
use crate::follow::{HEARTBEAT, Updates};
use crate::pki::Seal;
use crate::state::State;

/// A node is live while its stream is open and was heard from within this.
const LIVE_FOR: Duration = Duration::from_secs(2);
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
/// A new leader's changes wait this long for nodes that have yet to find it.
const ATTACH_GRACE: Duration = Duration::from_millis(400);
/// And it calls none of them down for this long.
const LIVENESS_GRACE: Duration = Duration::from_secs(5);
/// Between repairs of one node, should it never come to agree.
const REPAIR_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Session {
    /// Tells it from a newer stream of the same node.
    stream: u64,
    open: bool,
    heard: Instant,
    /// Its revision is zero while the node is known to serve something else than that revision.
    report: Report,
    reached_revision: Instant,
}

impl Session {
    fn is_live(&self) -> bool {
        self.open && self.heard.elapsed() < LIVE_FOR
    }
}

struct Feed {
    leader: Arc<Leader>,
    node: Node,
    stream: u64,
    updates: mpsc::Sender<Result<Update, Status>>,
    sequence: u64,
    /// What the node has once it has dealt with update `sequence`; `None` if that is not known.
    sent: Option<State>,
}

impl Leader {
    pub(crate) fn feed(
        self: &Arc<Self>,
        node: Node,
        reports: impl Stream<Item = Result<Report, Status>> + Send + 'static,
    ) -> Updates {
        let (updates, receiver) = mpsc::channel(2);
        let mut feed = Feed { leader: self.clone(), node, stream: fastrand::u64(..), updates, sequence: 0, sent: None };
        self.spawn(async move {
            if let Err(status) = feed.run(reports).await {
                let _ = timeout(HEARTBEAT, feed.updates.send(Err(status))).await;
            }
            if let Some(session) =
                feed.leader.sessions.lock().get_mut(&feed.node.id).filter(|it| it.stream == feed.stream)
            {
                session.open = false;
            }
            feed.leader.heard.notify_waiters();
        });
        Box::pin(ReceiverStream::new(receiver))
    }

    pub(super) fn is_live(&self, node: u64) -> bool {
        self.sessions.lock().get(&node).is_some_and(Session::is_live)
    }

    /// Gives the voters time to find a new leader, before anything is concluded from their absence.
    pub(super) async fn await_voters(&self) {
        while self.since.elapsed() < LIVE_FOR
            && !self.core().raft.voter_ids().all(|id| id == self.control.node().id || self.is_live(id))
        {
            let _ = timeout(ATTACH_GRACE / 4, self.heard.notified()).await;
        }
    }

    /// Waits until every live node serves `revision`, and says where each node stands.
    pub(super) async fn await_nodes(&self, revision: u64, patience: Duration) -> Result<Vec<NodeRevision>, Status> {
        let (started, state) = (Instant::now(), self.core().applied.state());
        loop {
            let heard = self.heard.notified();
            let (nodes, waiting) = self.standings(&state, revision, started);
            if !waiting || started.elapsed() >= patience {
                return Ok(nodes);
            }
            if self.ended.is_cancelled() {
                return Err(Status::unavailable(
                    "the change is stored, but the leader changed before the nodes confirmed it",
                ));
            }
            // A node also stops being waited for by falling silent.
            let _ = timeout_at((started + patience).min(Instant::now() + ATTACH_GRACE / 4), heard).await;
        }
    }

    fn standings(&self, state: &State, revision: u64, since: Instant) -> (Vec<NodeRevision>, bool) {
        let (sessions, mut waiting) = (self.sessions.lock(), false);
        let standing = |node: &Node| {
            let session = sessions.get(&node.id);
            let mut standing = NodeRevision {
                name: node.name.clone(),
                revision: session.map_or(0, |it| it.report.revision),
                ..NodeRevision::default()
            };
            let status = match session {
                Some(session) if standing.revision >= revision => {
                    standing.took_ms = session.reached_revision.duration_since(since).as_micros() as f64 / 1000.0;
                    standing.refusals = session.report.refusals.values().cloned().collect();
                    if standing.refusals.is_empty() { "serving" } else { "refused" }
                }
                Some(session) if session.is_live() => "unconfirmed",
                _ => "unreachable",
            };
            let expected = node.id == self.control.node().id || self.since.elapsed() < ATTACH_GRACE;
            waiting |= status == "unconfirmed" || (session.is_none() && expected);
            NodeRevision { status: status.to_owned(), ..standing }
        };
        (state.nodes().map(standing).collect(), waiting)
    }

    pub(crate) fn describe(&self, status: &mut NodeStatus, id: u64) {
        let sessions = self.sessions.lock();
        status.leader = id == self.control.node().id;
        match sessions.get(&id) {
            Some(session) => {
                status.status = if session.is_live() { "ready" } else { "unreachable" }.to_owned();
                (status.revision, status.version) = (session.report.revision, session.report.version.clone());
                status.refusals = session.report.refusals.values().cloned().collect();
            }
            None if self.since.elapsed() > LIVENESS_GRACE => status.status = "unreachable".to_owned(),
            None => {}
        }
    }

    /// Records the nodes that go down and come back. The heartbeats themselves stay out of the log.
    pub(super) async fn watch_liveness(self: Arc<Self>) {
        sleep(LIVENESS_GRACE).await;
        let (mut down, mut doubted) = (HashSet::new(), HashSet::new());
        loop {
            let state = self.core().applied.state();
            self.sessions.lock().retain(|id, _| !state.is_removed(*id));
            for node in state.nodes() {
                // It takes two looks, so that a node that has only just joined is not called down.
                let kind = match self.is_live(node.id) {
                    true if doubted.remove(&node.id) & down.remove(&node.id) => "node.up",
                    false if !doubted.insert(node.id) && down.insert(node.id) => "node.down",
                    _ => continue,
                };
                self.note(
                    self.own_cause(),
                    Event { r#type: kind.into(), subject: node.name.clone(), ..Event::default() },
                );
            }
            sleep(LIVE_FOR / 2).await;
        }
    }
}

impl Feed {
    /// Listening goes on while a large change is sent, or the node would seem to have gone silent.
    async fn run(&mut self, reports: impl Stream<Item = Result<Report, Status>>) -> Result<(), Status> {
        let (leader, id, stream, mut reports) = (self.leader.clone(), self.node.id, self.stream, pin!(reports));
        let mut next = async || timeout(GIVE_UP_AFTER, reports.next()).await.ok().flatten().transpose();
        let Some(hello) = next().await? else { return Ok(()) };
        leader.spawn(leader.clone().learn_address(self.node.name.clone(), hello.address.clone()));
        self.sent = leader.core().applied.at(hello.revision);
        let now = Instant::now();
        leader
            .sessions
            .lock()
            .insert(id, Session { stream, open: true, heard: now, report: Report::default(), reached_revision: now });

        let (latest, reported) = watch::channel(hello);
        let listen = async {
            while let Some(report) = next().await? {
                match leader.sessions.lock().get_mut(&id).filter(|session| session.stream == stream) {
                    Some(session) => session.heard = Instant::now(),
                    None => break,
                }
                latest.send_replace(report);
            }
            Ok(())
        };
        tokio::select! {
            ended = listen => ended,
            ended = self.keep_current(reported) => ended,
        }
    }

    async fn keep_current(&mut self, mut reported: watch::Receiver<Report>) -> Result<(), Status> {
        let (leader, mut repaired) = (self.leader.clone(), None::<Instant>);
        let (mut states, mut beats) = (leader.core().applied.latest.subscribe(), interval(HEARTBEAT));
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let report = reported.borrow_and_update().clone();
            let state = states.borrow_and_update().clone();
            state.member(self.node.id, &self.node.name).ok_or_else(|| Status::permission_denied(REMOVED))?;
            let caught_up = report.sequence == self.sequence;
            let drifted = caught_up && self.sent.as_ref().is_some_and(|sent| sent.digest() != report.digest[..]);
            if caught_up {
                self.publish(&report, !drifted && self.sent.is_some());
            }
            if drifted && repaired.is_none_or(|at| at.elapsed() > REPAIR_PAUSE) {
                (self.sent, repaired) = (None, Some(Instant::now()));
                let message = format!(
                    "it served something else than revision {}, and was sent everything again",
                    report.revision
                );
                leader.note(
                    leader.own_cause(),
                    Event {
                        r#type: "drift.repaired".into(),
                        subject: self.node.name.clone(),
                        message,
                        ..Event::default()
                    },
                );
            }
            // One change at a time, so that a slow node gets all that it has missed as one.
            if caught_up && self.sent.as_ref().is_none_or(|sent| sent.revision() != state.revision()) {
                self.send_change(state).await?;
            }
            tokio::select! {
                _ = reported.changed() => {}
                _ = states.changed() => {}
                _ = beats.tick() => self.send(Update::default()).await?,
            }
        }
    }

    fn publish(&self, report: &Report, is_sound: bool) {
        if let Some(session) = self.leader.sessions.lock().get_mut(&self.node.id).filter(|it| it.stream == self.stream)
        {
            let revision = if is_sound { report.revision } else { 0 };
            if session.report.revision != revision {
                session.reached_revision = Instant::now();
            }
            session.report = Report { revision, ..report.clone() };
        }
        self.leader.heard.notify_waiters();
    }

    async fn send_change(&mut self, state: State) -> Result<(), Status> {
        let (leader, earlier, ingress) = (self.leader.clone(), self.sent.replace(state.clone()), self.node.ingress);
        let base = earlier.as_ref().map(State::revision);
        let mut prepared = tokio::task::spawn_blocking(move || {
            let mut delta = state.served_since(&earlier.unwrap_or_default());
            unseal(&mut delta, &leader.core().seal, ingress).map(|()| parts::split_delta(delta))
        });
        let parts = loop {
            match timeout(HEARTBEAT, &mut prepared).await {
                Ok(parts) => break parts.map_err(|error| Status::internal(error.to_string()))??,
                Err(_) => self.send(Update::default()).await?,
            }
        };
        self.sequence += 1;
        let last = parts.len() - 1;
        for (index, part) in parts.into_iter().enumerate() {
            self.send(Update { part: Some(part), more: index < last, base, ..Update::default() }).await?;
        }
        Ok(())
    }

    async fn send(&self, update: Update) -> Result<(), Status> {
        let control = &self.leader.control;
        let update = Update {
            term: self.leader.term,
            leader: Some(Node { address: control.config.address.clone(), ..control.node().clone() }),
            sequence: self.sequence,
            controllers: self.leader.readiness.lock().clone(),
            ..update
        };
        let sent = timeout(GIVE_UP_AFTER, self.updates.send(Ok(update))).await;
        sent.ok().and_then(Result::ok).ok_or_else(|| Status::unavailable("the node takes no more"))
    }
}

/// An ingress node gets the keys that it serves with. No node gets any other.
fn unseal(delta: &mut Delta, seal: &Seal, ingress: bool) -> Result<(), Status> {
    for object in delta.put.iter_mut().filter_map(|object| object.kind.as_mut()) {
        if ingress && !matches!(object, Kind::Issuer(issuer) if issuer.name != Issuer::ROUTES) {
            seal.open(object).map_err(|error| Status::internal(error.to_string()))?;
        } else {
            Seal::withhold(object);
        }
    }
    Ok(())
}
