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
use zarpa_proto::key::Key;
use zarpa_proto::parts;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{AgentReport, Delta, Event, Issuer, Node, NodeRevision, NodeStatus, Report, Update};

use super::apps::Heard;
use super::{Leader, levels};
use crate::api::REMOVED;
use crate::follow::{HEARTBEAT, UNACCEPTED, UNLISTED, UNSAVED, Updates};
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

/// Errands and calls that wait for a node's stream.
const MAX_ASIDES: usize = 1024;

pub(super) struct Session {
    /// Tells it from a newer stream of the same node.
    stream: u64,
    open: bool,
    heard: Instant,
    /// Its revision is zero while the node is known to serve something else than that revision.
    report: Report,
    reached_revision: Instant,
    agent: Option<Arc<AgentReport>>,
    asides: mpsc::Sender<Update>,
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

    /// A new leader counts a node's silence from the start of its own term.
    pub(super) fn heard_from(&self, node: u64) -> Heard {
        let sessions = self.sessions.lock();
        let session = sessions.get(&node);
        Heard {
            is_live: session.is_some_and(Session::is_live),
            is_dead: session.map_or(self.since, |it| it.heard).elapsed() > self.control.config.dead_after.max(LIVE_FOR),
            revision: session.map_or(0, |it| it.report.revision),
            agent: session.and_then(|it| it.agent.clone()),
        }
    }

    /// Sends an update that is no change. Returns whether it is on its way. Others leave room for errands.
    pub(crate) fn send_aside(&self, node: u64, update: Update) -> bool {
        let spared = if update.errand.is_none() { MAX_ASIDES / 2 } else { 0 };
        self.sessions
            .lock()
            .get(&node)
            .filter(|it| it.is_live() && it.asides.capacity() > spared)
            .is_some_and(|it| it.asides.try_send(update).is_ok())
    }

    /// What the node has last said, if it is live.
    pub(super) fn report_of<T>(&self, node: u64, read: impl FnOnce(&Report) -> T) -> Option<T> {
        self.sessions.lock().get(&node).filter(|it| it.is_live() && it.report.revision > 0).map(|it| read(&it.report))
    }

    pub(super) fn is_newest_stream(&self, node: u64, stream: u64) -> bool {
        self.sessions.lock().get(&node).is_some_and(|session| session.stream == stream)
    }

    pub(super) fn is_fit_to_lead(&self, node: u64) -> bool {
        self.can_vote(node) && self.sessions.lock().get(&node).is_some_and(|session| !session.report.short_of_disk)
    }

    pub(super) fn can_vote(&self, node: u64) -> bool {
        self.sessions
            .lock()
            .get(&node)
            .is_some_and(|session| session.is_live() && session.report.store_fault.is_empty())
    }

    /// Gives the voters time to find a new leader, before anything is concluded from their absence.
    pub(super) async fn await_voters(&self) {
        while self.since.elapsed() < LIVE_FOR
            && !self.core().raft.voter_ids().all(|id| id == self.control.node().id || self.is_live(id))
        {
            let _ = timeout(ATTACH_GRACE / 4, self.heard.notified()).await;
        }
    }

    /// Gives all nodes time to find a new leader, before work that needs each of them.
    pub(super) async fn await_all(&self) {
        while self.since.elapsed() < LIVENESS_GRACE
            && !self.core().applied.state().nodes().all(|node| self.is_live(node.id))
        {
            let _ = timeout(ATTACH_GRACE / 4, self.heard.notified()).await;
        }
    }

    /// Waits until every live node serves `revision`, and says where each node stands on `subjects`, or on all.
    pub(super) async fn await_nodes(
        &self,
        revision: u64,
        subjects: Option<&HashSet<Key>>,
        patience: Duration,
    ) -> Result<Vec<NodeRevision>, Status> {
        let (started, state) = (Instant::now(), self.core().applied.state());
        let mut awaited = Vec::new();
        loop {
            let heard = self.heard.notified();
            // Each answer costs a look at one node, and not at all of them.
            while awaited.pop_if(|node| !self.is_awaited(*node, revision)).is_some() {}
            if awaited.is_empty() {
                awaited.extend(state.nodes().map(|node| node.id).filter(|node| self.is_awaited(*node, revision)));
            }
            if awaited.is_empty() || started.elapsed() >= patience {
                return Ok(self.standings(&state, revision, subjects, started));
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

    fn is_awaited(&self, node: u64, revision: u64) -> bool {
        match self.sessions.lock().get(&node) {
            Some(session) => session.report.revision < revision && session.is_live(),
            None => node == self.control.node().id || self.since.elapsed() < ATTACH_GRACE,
        }
    }

    fn standings(
        &self,
        state: &State,
        revision: u64,
        subjects: Option<&HashSet<Key>>,
        since: Instant,
    ) -> Vec<NodeRevision> {
        let sessions = self.sessions.lock();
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
                    let concerned = session.report.refusals.iter().filter(|(key, _)| {
                        [UNSAVED, UNLISTED, UNACCEPTED].contains(&key.as_str())
                            || subjects.is_none_or(|keys| keys.contains(key.as_str()))
                    });
                    standing.refusals = concerned.map(|(_, reason)| reason.clone()).collect();
                    if standing.refusals.is_empty() { "serving" } else { "refused" }
                }
                Some(session) if session.is_live() => "unconfirmed",
                _ => "unreachable",
            };

            NodeRevision { status: status.to_owned(), ..standing }
        };
        state.nodes().map(standing).collect()
    }

    pub(crate) fn describe(&self, status: &mut NodeStatus, id: u64) {
        let sessions = self.sessions.lock();
        status.leader = id == self.control.node().id;
        match sessions.get(&id) {
            Some(session) => {
                status.status = if session.is_live() { "ready" } else { "unreachable" }.to_owned();
                (status.revision, status.version) = (session.report.revision, session.report.version.clone());
                status.disk_percent = session.report.disk_percent;
                let Report { store_fault, mesh, refusals, .. } = &session.report;
                let faults = [store_fault].into_iter().chain(mesh.as_ref().map(|offer| &offer.fault));
                status.refusals = faults.filter(|fault| !fault.is_empty()).chain(refusals.values()).cloned().collect();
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
        let Some(mut hello) = next().await? else { return Ok(()) };
        levels::admit(&leader.core().applied.state(), hello.level)?;
        leader.spawn(leader.clone().learn_address(self.node.name.clone(), hello.address.clone()));
        leader.spawn(leader.clone().learn_level(id, hello.level));
        self.sent = leader.core().applied.at(hello.revision);
        let (now, (asides, to_send)) = (Instant::now(), mpsc::channel(MAX_ASIDES));
        let agent = hello.agent.take().map(Arc::new);
        leader.sessions.lock().insert(
            id,
            Session {
                stream,
                open: true,
                heard: now,
                report: Report {
                    short_of_disk: hello.short_of_disk,
                    store_fault: hello.store_fault.clone(),
                    ..Report::default()
                },
                reached_revision: now,
                agent,
                asides,
            },
        );

        let (latest, reported) = watch::channel(hello);
        leader.spawn(leader.clone().keep_seated(self.node.clone(), stream, reported.clone()));
        let listen = async {
            leader.apps.stir();
            while let Some(mut report) = next().await? {
                match leader.sessions.lock().get_mut(&id).filter(|session| session.stream == stream) {
                    Some(session) => {
                        session.heard = Instant::now();
                        if let Some(agent) = report.agent.take() {
                            session.agent = Some(Arc::new(agent));
                            leader.apps.stir();
                        }
                    }
                    None => break,
                }
                latest.send_replace(report);
            }
            Ok(())
        };
        tokio::select! {
            ended = listen => ended,
            ended = self.keep_current(reported, to_send) => ended,
        }
    }

    async fn keep_current(
        &mut self,
        mut reported: watch::Receiver<Report>,
        mut asides: mpsc::Receiver<Update>,
    ) -> Result<(), Status> {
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
                Some(update) = asides.recv() => self.send(update).await?,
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
            unseal(&mut delta, &leader.seal, ingress).map(|()| parts::split_delta(delta))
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
            seal.open(object)?;
        } else {
            Seal::withhold(object);
        }
    }
    Ok(())
}
