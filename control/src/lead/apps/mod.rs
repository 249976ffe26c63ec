//! Decides where apps run, and rolls their releases out.
//!
//! `reconcile`, `rollout`, `writer` and `jobs` are plain functions of the state, of what the nodes have said (`fleet`) and
//! of the time. This file runs them whenever one of those has changed, and commits what they decide.

mod autoscale;
mod errands;
mod fleet;
mod jobs;
mod reconcile;
mod registries;
mod resolve;
mod rollout;
mod runs;
mod survey;
mod writer;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::name::LABELS;
use zarpa_proto::v1::{App, Complaint, Duty, Event, Phase};

use self::autoscale::Autoscaler;
use self::errands::Errands;
pub(crate) use self::errands::errand;
pub(super) use self::fleet::Heard;
use self::fleet::{Fleet, Need};
use self::reconcile::{Planned, Planner};
use self::resolve::Resolutions;
pub(crate) use self::survey::Survey;
use super::{Cause, Leader};
use crate::access::Place;
use crate::now_ms;
use crate::plan::{self, Plan, Sighting};
use crate::state::State;

const NAME: &str = "apps";
/// Deadlines pass, and nodes fall silent, without any event.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Between passes, so that a burst of news makes one.
const GATHER: Duration = Duration::from_millis(5);

/// The leader's part that deals with apps.
#[derive(Default)]
pub(super) struct Office {
    stirred: Notify,
    errands: Errands,
    resolutions: Resolutions,
    complaints: Mutex<Vec<Complaint>>,
}

impl Office {
    pub(super) fn stir(&self) {
        self.stirred.notify_one();
    }
}

/// What a leader keeps in memory between passes. The next one starts these clocks anew.
#[derive(Default)]
struct Memory {
    autoscaler: Autoscaler,
    unclaimed: HashMap<Key, u64>,
}

pub(super) fn start(leader: &Arc<Leader>) {
    leader.readiness.lock().insert(NAME.to_owned(), "starting".to_owned());
    leader.spawn(run(leader.clone()));
}

async fn run(leader: Arc<Leader>) {
    // An edge that has yet to find this leader would not be waited for.
    leader.await_all().await;
    let (mut states, mut memory) = (leader.core().applied.latest.subscribe(), Memory::default());
    loop {
        let heard = leader.heard.notified();
        states.mark_unchanged();
        let passed = leader.discover(&mut memory).await.and(leader.reconcile(&mut memory).await);
        let readiness =
            passed.as_ref().map_or_else(|status| format!("retrying: {}", status.message()), |()| "ready".to_owned());
        leader.readiness.lock().insert(NAME.to_owned(), readiness);
        sleep(if passed.is_ok() { GATHER } else { LOOK_EVERY }).await;
        let awaits_edges = states.borrow().deployments().any(|it| {
            it.instances.iter().any(|it| it.duty() == Duty::Draining)
                || it.under_way().is_some_and(|it| it.phase() == Phase::Draining)
        });
        tokio::select! {
            _ = states.changed() => {}
            () = leader.apps.stirred.notified() => {}
            () = heard, if awaits_edges => {}
            () = sleep(LOOK_EVERY) => {}
        }
    }
}

impl Leader {
    fn fleet(&self, state: &State) -> Fleet {
        Fleet::new(state, self.held_volumes(), |node| self.heard_from(node.id))
    }

    /// Why `node` could not run `app`, even with its volumes there.
    pub(super) fn objection(&self, state: &State, app: &App, node: &str) -> Option<String> {
        let serving = state.deployment(&app.key()).and_then(|it| state.release(&app.key(), it.current));
        let declared = || Some(Need { app, release: 0, workload: app.workload.as_deref()?, pin: None });
        self.fleet(state).refusal(node, serving.and_then(|it| Need::of(app, it)).or_else(declared)?)
    }

    /// Most passes change nothing, so each is first made without a transaction.
    async fn reconcile(self: &Arc<Self>, memory: &mut Memory) -> Result<(), Status> {
        let mut plan = |state: &State, now| -> Vec<Planned> {
            let mut fleet = self.fleet(state);
            let targets = memory.autoscaler.targets(state, &fleet, now);
            self.apps.resolutions.forget_all_but(state);
            let mut plan = |deployment| {
                let mut planner = Planner::new(state, &mut fleet, deployment, now);
                planner.run(targets.get(&planner.key).copied(), self.apps.resolutions.of(deployment));
                planner.needs_pin.iter().for_each(|nodes| self.resolve(deployment, nodes));
                planner.finish(deployment)
            };
            state.deployments().filter_map(&mut plan).collect()
        };
        let state = self.state();
        if state.deployments().next().is_none() || crate::blocking(|| plan(&state, now_ms())).await.is_empty() {
            return Ok(());
        }
        let mut transaction = self.begin(self.own_cause()).await?;
        for Planned { deployment, put, removed, events } in
            crate::blocking(|| plan(&transaction.state, transaction.now)).await
        {
            put.into_iter().for_each(|object| transaction.put(object));
            removed.iter().for_each(|key| transaction.remove(key));
            let subject = format!("{}/{}/{}", deployment.project, deployment.environment, deployment.app);
            for (kind, message) in events {
                let rollout = deployment.rollout.as_ref().filter(|_| kind.starts_with("rollout"));
                let cause = rollout.map(|it| Cause {
                    actor: it.actor.clone(),
                    correlation: it.correlation_id.clone(),
                    ..self.own_cause()
                });
                let place = Place::new(&deployment.project, &deployment.environment);
                transaction.cause = Cause { place, ..cause.unwrap_or_else(|| self.own_cause()) };
                transaction.record(kind, &subject, message);
            }
        }
        if !transaction.is_empty() {
            transaction.commit().await?;
        }
        Ok(())
    }

    async fn discover(self: &Arc<Self>, memory: &mut Memory) -> Result<(), Status> {
        let state = self.state();
        let has_any = state.deployments().flat_map(|it| &it.instances).any(|it| !it.container.is_empty());
        if !has_any && state.owned_under(LABELS).next().is_none() && self.fleet(&state).found().next().is_none() {
            self.apps.complaints.lock().clear();
            return Ok(());
        }
        let mut plan = |state: &State| -> Result<Option<Plan>, Status> {
            let (fleet, stale_ms) = (self.fleet(state), self.control.config.stale_for.as_millis() as u64);
            let sighting = Sighting {
                found: fleet.found().collect(),
                silent: fleet.unlisted().collect(),
                now: now_ms(),
                stale_ms,
            };

            let (plan, complaints) = plan::discover(state, &sighting, &mut memory.unclaimed);
            let known = std::mem::replace(&mut *self.apps.complaints.lock(), complaints.clone());
            for Complaint { node, container, reason, project, environment, .. } in
                complaints.into_iter().filter(|it| !known.contains(it))
            {
                let subject = format!("container {container} on {node}");
                tracing::warn!("{subject:?} is not served as its labels ask: {reason:?}");
                self.note(
                    Cause { place: Place { project, environment }, ..self.own_cause() },
                    Event { r#type: "container.refused".into(), subject, message: reason, ..Event::default() },
                );
            }
            Ok(Some(plan.map_err(|problems| Status::internal(&problems[0].message))?)
                .filter(|plan| !plan.changes.is_empty()))
        };
        if crate::blocking(|| plan(&state)).await?.is_none() {
            return Ok(());
        }
        let mut transaction = self.begin(self.own_cause()).await?;
        let Some(plan) = crate::blocking(|| plan(&transaction.state)).await? else { return Ok(()) };
        for change in plan.changes.iter().filter(|it| it.kind != "deployment") {
            transaction.record("discovery.changed", &format!("{} {}", change.kind, change.name), &change.action);
        }
        transaction.take_in(plan.delta);
        transaction.commit().await.map(drop)
    }
}

#[cfg(test)]
mod tests;
