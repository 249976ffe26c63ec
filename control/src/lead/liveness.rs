//! What the leader learns from the nodes' streams: who is live, and who serves what.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::protocol::STORED;
use zarpa_proto::v1::{AgentReport, Event, Node, NodeRevision, NodeStatus, Report, Update};

use super::Leader;
use super::apps::Heard;
use super::feed::MAX_ASIDES;
use crate::follow::{UNACCEPTED, UNLISTED, UNSAVED};
use crate::state::State;

/// A node is live while its stream is open and was heard from within this.
const LIVE_FOR: Duration = Duration::from_secs(2);

/// A new leader's changes wait this long for nodes that have yet to find it.
const ATTACH_GRACE: Duration = Duration::from_millis(400);
/// And it calls none of them down for this long.
const LIVENESS_GRACE: Duration = Duration::from_secs(5);

pub(super) struct Session {
    /// Tells it from a newer stream of the same node.
    pub(super) stream: u64,
    pub(super) open: bool,
    pub(super) heard: Instant,
    /// Its revision is zero while the node is known to serve something else than that revision.
    pub(super) report: Report,
    pub(super) reached_revision: Instant,
    pub(super) agent: Option<Arc<AgentReport>>,
    pub(super) asides: mpsc::Sender<Update>,
}

impl Session {
    pub(super) fn is_live(&self) -> bool {
        self.open && self.heard.elapsed() < LIVE_FOR
    }
}

impl Leader {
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
        while self.since.elapsed() < LIVENESS_GRACE && !self.state().nodes().all(|node| self.is_live(node.id)) {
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
        let (started, state) = (Instant::now(), self.state());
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
                return Err(Status::unavailable(format!(
                    "{STORED}, but the leader changed before the nodes confirmed it"
                )));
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
            let state = self.state();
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
