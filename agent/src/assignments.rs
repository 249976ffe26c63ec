//! Picks this node's instances out of the served state, and keeps a keeper at work for each, and a runner for each run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use zarpa_proto::key::{Key, Named};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    App, Condition, Delta, Deployment, Duty, Health, Instance, Job, Phase, Protocol, PullLoginRequest, Release,
    Replicas, Sleep, Workload,
};

use crate::keeper::{self, Plea};
use crate::{Shared, runner};

/// Commands to wake and to sleep that wait for one keeper.
const MAX_NUDGES: usize = 16;

/// All that a keeper needs to know.
#[derive(Clone, PartialEq)]
pub(crate) struct Assignment {
    pub(crate) app: Key,
    pub(crate) instance: Instance,
    /// For a discovered container, it has only the names and the health check.
    pub(crate) release: Release,
    pub(crate) sleep: Option<Sleep>,
    /// Present if its load is to be measured.
    pub(crate) scaling: Option<Replicas>,
    /// To become healthy, and for requests to end.
    pub(crate) patience: Duration,
    pub(crate) drain: Duration,
    /// It has the traffic already, though its release has yet to prove itself.
    pub(crate) is_on_trial: bool,
    /// For an attempt of a run, whose workload is then that of the job.
    pub(crate) run: Option<Job>,
}

#[derive(Default)]
pub(crate) struct Assignments {
    /// These two by the app's key.
    apps: HashMap<Key, App>,
    deployments: HashMap<Key, Deployment>,
    releases: HashMap<Key, Release>,
    keepers: HashMap<Key, HashMap<u64, Handle>>,
    /// It has had a state, and so knows which runs are over.
    is_informed: bool,
}

struct Handle {
    orders: watch::Sender<Assignment>,
    nudges: mpsc::Sender<Plea>,
}

impl Assignment {
    pub(crate) fn workload(&self) -> Workload {
        self.release.workload.as_deref().cloned().unwrap_or_default()
    }

    /// The name of our own container, or the id of another's.
    pub(crate) fn container(&self) -> String {
        let Instance { id, container, .. } = &self.instance;
        if container.is_empty() { format!("zarpa-{}-{id:016x}", self.release.app) } else { container.clone() }
    }

    /// What entitles this node to the instance's secrets, and to the login for its image.
    pub(crate) fn credentials(&self) -> PullLoginRequest {
        PullLoginRequest { app: self.app.as_str().to_owned(), instance: self.instance.id }
    }

    pub(crate) fn health(&self) -> Option<&Health> {
        self.release.workload.as_ref()?.health.as_deref()
    }

    pub(crate) fn is_h2c(&self) -> bool {
        self.instance.protocol() == Protocol::H2c
    }
}

impl Assignments {
    pub(crate) fn apply(&mut self, delta: &Delta, shared: &Arc<Shared>) {
        let mut touched = HashSet::new();
        for key in delta.removed.iter().map(|key| Key::from(key.as_str())) {
            match key.named() {
                Named::App { .. } => touched.extend(self.apps.remove(&key).map(|_| key)),
                Named::Release => drop(self.releases.remove(&key)),
                Named::Deployment => {
                    let app = key.as_kind(Key::APPS);
                    self.deployments.remove(&app);
                    shared.logs.remove(&app);
                    touched.insert(app);
                }
                _ => {}
            }
        }
        for object in delta.put.iter().filter_map(|object| object.kind.as_ref()) {
            match object {
                Kind::App(app) if app.is_managed() => {
                    self.apps.insert(app.key(), app.clone());
                    touched.insert(app.key());
                }
                Kind::Deployment(deployment) => {
                    self.deployments.insert(deployment.app_key(), deployment.clone());
                    touched.insert(deployment.app_key());
                }
                Kind::Release(release) => drop(self.releases.insert(object.key(), release.clone())),
                _ => {}
            }
        }
        touched.iter().for_each(|app| self.assign(app, shared));
        // A node that has lost its files knows of no instance yet, and must not take that for none.
        if delta.revision > 0 && !std::mem::replace(&mut self.is_informed, true) {
            shared.engine.allow_sweeping();
            runner::forget_all_but(&shared.config, |attempt| self.find(attempt).is_some());
        }
    }

    fn assign(&mut self, app: &Key, shared: &Arc<Shared>) {
        let (mut old, mut new) = (self.keepers.remove(app).unwrap_or_default(), HashMap::new());
        let assignments =
            self.deployments.get(app).into_iter().flat_map(|it| self.assignments(it, &shared.config.node));
        for assignment in assignments {
            let instance = assignment.instance.clone();
            let handle = match old.remove(&instance.id) {
                Some(handle) if *handle.orders.borrow() == assignment => handle,
                Some(handle) => {
                    handle.orders.send_replace(assignment);
                    handle
                }
                None => {
                    let is_run = assignment.run.is_some();
                    let ((orders, ordered), (nudges, nudged)) = (watch::channel(assignment), mpsc::channel(MAX_NUDGES));
                    if is_run {
                        shared.keepers.spawn(runner::run(shared.clone(), ordered, nudged));
                    } else {
                        shared.keepers.spawn(keeper::keep(shared.clone(), ordered, nudged));
                    }
                    Handle { orders, nudges }
                }
            };
            new.insert(instance.id, handle);
        }
        // Each of these clears up, and ends.
        old.values().for_each(|handle| handle.orders.send_modify(|it| it.instance.set_duty(Duty::Leaving)));
        if !new.is_empty() {
            self.keepers.insert(app.clone(), new);
        }
    }

    fn assignments(&self, deployment: &Deployment, node: &str) -> impl Iterator<Item = Assignment> {
        let instances = deployment.instances.iter().map(|it| (it, None));
        let attempts = deployment.runs.iter().filter_map(|run| Some((run.under_way()?, run.job.as_ref())));
        instances.chain(attempts).filter(move |(it, _)| it.node == node).map(|(instance, job)| {
            let assignment = self.assignment(deployment, instance);
            let Some(job) = job else { return assignment };
            let workload = Some(assignment.workload().for_job(job).into());
            let release = Release { workload, ..assignment.release };
            Assignment { release, run: Some(job.clone()), sleep: None, ..assignment }
        })
    }

    fn assignment(&self, deployment: &Deployment, instance: &Instance) -> Assignment {
        let key = deployment.app_key();
        let app = self.apps.get(&key).cloned().unwrap_or_default();
        let release = self.releases.get(&key.release(instance.release)).cloned().unwrap_or_else(|| Release {
            project: deployment.project.clone(),
            environment: deployment.environment.clone(),
            app: deployment.app.clone(),
            workload: Some(Workload { health: app.health.clone(), ..Workload::default() }.into()),
            ..Release::default()
        });
        let (rules, rollout) = (app.rules(), deployment.under_way().filter(|it| it.release == instance.release));
        Assignment {
            app: key,
            instance: instance.clone(),
            release,
            sleep: app.sleep.map(|sleep| *sleep),
            scaling: app.replicas.map(|it| *it).filter(Replicas::is_automatic),
            patience: Duration::from_millis(rollout.map_or(rules.timeout_ms, |it| it.patience_ms)),
            drain: Duration::from_millis(rules.drain_ms),
            is_on_trial: instance.duty() == Duty::Serving && rollout.is_some_and(|it| it.phase() == Phase::Starting),
            run: None,
        }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = Assignment> {
        self.keepers.values().flat_map(HashMap::values).map(|handle| handle.orders.borrow().clone())
    }

    pub(crate) fn find(&self, instance: u64) -> Option<Assignment> {
        Some(self.keepers.values().find_map(|handles| handles.get(&instance))?.orders.borrow().clone())
    }

    /// The instance and the runs that mount this data, by their ids.
    pub(crate) fn writers(&self, data: &str) -> HashMap<u64, mpsc::Sender<Plea>> {
        let mounts = |job: &Assignment| job.instance.volumes.values().any(|it| it.data == data);
        let all = self.keepers.values().flatten().filter(|(_, it)| mounts(&it.orders.borrow()));
        all.map(|(id, handle)| (*id, handle.nudges.clone())).collect()
    }

    /// For each instance that takes traffic, where its keeper says how it went.
    pub(crate) fn nudge(&self, app: &Key, wanted: Condition) -> Vec<oneshot::Receiver<Result<(), String>>> {
        let routed = self
            .keepers
            .get(app)
            .into_iter()
            .flat_map(HashMap::values)
            .filter(|it| it.orders.borrow().instance.duty().is_routed());
        let nudge = |handle: &Handle| {
            let (done, answer) = oneshot::channel();
            match handle.nudges.try_reserve() {
                Ok(room) => room.send(Plea::Become((wanted, done))),
                Err(_) => drop(done.send(Err("too many commands are waiting for it".to_owned()))),
            }
            answer
        };
        routed.map(nudge).collect()
    }
}
