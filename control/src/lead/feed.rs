//! The leader's end of each node's stream.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use zarpa_proto::parts;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, Event, Issuer, Node, Report, Update};

use super::liveness::Session;
use super::{Leader, levels};
use crate::api::REMOVED;
use crate::follow::{HEARTBEAT, Updates};
use crate::pki::Seal;
use crate::state::State;

const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
/// Between repairs of one node, should it never come to agree.
const REPAIR_PAUSE: Duration = Duration::from_secs(5);

/// Errands and calls that wait for a node's stream.
pub(super) const MAX_ASIDES: usize = 1024;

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
}

impl Feed {
    /// Listening goes on while a large change is sent, or the node would seem to have gone silent.
    async fn run(&mut self, reports: impl Stream<Item = Result<Report, Status>>) -> Result<(), Status> {
        let (leader, id, stream, mut reports) = (self.leader.clone(), self.node.id, self.stream, pin!(reports));
        let mut next = async || timeout(GIVE_UP_AFTER, reports.next()).await.ok().flatten().transpose();
        let Some(mut hello) = next().await? else { return Ok(()) };
        levels::admit(&leader.state(), hello.level)?;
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
