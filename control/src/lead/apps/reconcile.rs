//! Brings one app's instances into line with what it is to have. Planning twice changes nothing.

use std::collections::HashMap;

use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Condition, Deployment, Duty, Instance, Node, Pin, Release, RolloutRules, Run, Volume};

use super::fleet::{Fleet, Need};
use crate::state::State;

/// For the live edges to take an instance out of their routes.
pub(super) const EDGE_PATIENCE_MS: u64 = 10_000;
const RELEASES_KEPT: usize = 20;
const RUNS_KEPT: usize = 100;

pub(super) struct Planner<'a> {
    pub(super) state: &'a State,
    pub(super) fleet: &'a mut Fleet,
    pub(super) key: Key,
    /// Absent while it is being deleted.
    pub(super) app: Option<&'a App>,
    pub(super) deployment: Deployment,
    pub(super) now: u64,
    pub(super) new_release: Option<Release>,
    /// The runs that have ended in this plan, and the volumes that it has changed.
    pub(super) ended: Vec<Run>,
    pub(super) volumes: Vec<Volume>,
    pub(super) events: Vec<(&'static str, String)>,
    /// The nodes to ask what the rollout's image stands for, if that is still to be found out.
    pub(super) needs_pin: Option<Vec<Node>>,
}

pub(super) struct Planned {
    pub(super) deployment: Deployment,
    pub(super) put: Vec<Kind>,
    pub(super) removed: Vec<Key>,
    pub(super) events: Vec<(&'static str, String)>,
}

impl<'a> Need<'a> {
    pub(super) fn of(app: &'a App, release: &'a Release) -> Option<Self> {
        Some(Self { app, release: release.number, workload: release.workload.as_deref()?, pin: release.pin.as_deref() })
    }
}

impl<'a> Planner<'a> {
    pub(super) fn new(state: &'a State, fleet: &'a mut Fleet, deployment: &Deployment, now: u64) -> Self {
        let key = deployment.app_key();
        let app = state.app(&key).filter(|_| !deployment.deleting);
        Self {
            state,
            fleet,
            key,
            app,
            deployment: deployment.clone(),
            now,
            new_release: None,
            ended: Vec::new(),
            volumes: Vec::new(),
            events: Vec::new(),
            needs_pin: None,
        }
    }

    /// `target` is the autoscaler's word, and `pin` what has been found out about the rollout's image.
    pub(super) fn run(&mut self, target: Option<u32>, pin: Option<Result<(Pin, String), String>>) {
        self.clear_away();
        self.settle_writer();
        self.run_jobs();
        if let Some(app) = self.app.filter(|app| !app.discovered) {
            if let Some(target) = target.filter(|target| *target != self.deployment.replicas(app)) {
                self.events
                    .push(("app.scaled", format!("from {} to {target} replicas", self.deployment.replicas(app))));
                self.deployment.autoscaled = target;
            }
            self.advance(app, pin);
            self.keep_serving(app);
        }
        self.retire_strays();
    }

    /// `None` if nothing has changed.
    pub(super) fn finish(self, before: &Deployment) -> Option<Planned> {
        let Self { state, key, mut deployment, new_release, ended, volumes, mut events, .. } = self;
        if deployment.deleting && deployment.instances.is_empty() && deployment.runs.is_empty() {
            let own = state.releases(&key).map(|it| key.release(it.number)).chain(state.runs(&key).map(Run::key));
            let removed = own.chain([key.as_kind(Key::DEPLOYMENTS)]).collect();
            events.push(("app.removed", "its last instance has gone".to_owned()));
            return Some(Planned { deployment, put: Vec::new(), removed, events });
        } else if deployment == *before {
            return None;
        }
        let rolling = deployment.rollout.as_ref().map_or(0, |it| it.release);
        let is_used = |number| {
            [deployment.current, deployment.previous, rolling].contains(&number)
                || deployment.instances.iter().any(|it| it.release == number)
                || deployment.runs.iter().any(|it| it.release == number)
        };
        let excess = state.releases(&key).count().saturating_sub(RELEASES_KEPT);
        let old: Vec<_> =
            state.releases(&key).take(excess).map(|it| it.number).filter(|number| !is_used(*number)).collect();
        deployment.failed_releases.retain(|number| !old.contains(number));
        deployment.unprepared.retain(|number| !old.contains(number));
        let forgotten = state.runs(&key).take((state.runs(&key).count() + ended.len()).saturating_sub(RUNS_KEPT));
        let removed = old.into_iter().map(|number| key.release(number)).chain(forgotten.map(Run::key)).collect();
        let mut put = vec![Kind::Deployment(deployment.clone())];
        put.extend(new_release.map(Kind::Release));
        put.extend(ended.into_iter().map(|run| Kind::Run(run.into())).chain(volumes.into_iter().map(Kind::Volume)));
        Some(Planned { deployment, put, removed, events })
    }

    /// The one that this plan will be committed as.
    pub(super) fn revision(&self) -> u64 {
        self.state.revision() + 1
    }

    pub(super) fn rules(&self) -> RolloutRules {
        self.app.map_or_else(|| App::default().rules(), App::rules)
    }

    pub(super) fn assign(&mut self, id: u64, duty: Duty) {
        let (revision, now, keep_ms) = (self.revision(), self.now, self.rules().keep_ms);
        for instance in self.deployment.instances.iter_mut().filter(|it| it.id == id && it.duty() != duty) {
            (instance.duty, instance.revision) = (duty.into(), revision);
            instance.keep &= duty == Duty::Draining;
            instance.until_ms = match duty {
                Duty::Draining => now + EDGE_PATIENCE_MS,
                Duty::Standby => now + keep_ms,
                _ => 0,
            };
        }
    }

    /// One that has had traffic first leaves the routes.
    pub(super) fn retire(&mut self, instance: &Instance) {
        self.assign(instance.id, if instance.duty().is_routed() { Duty::Draining } else { Duty::Leaving });
    }

    pub(super) fn instances(&self, is_wanted: impl Fn(&Instance) -> bool) -> Vec<Instance> {
        self.deployment.instances.iter().filter(|it| is_wanted(it)).cloned().collect()
    }

    /// Moves the instances that are on their way out one step further.
    fn clear_away(&mut self) {
        for it in self.instances(|it| !it.duty().is_active()) {
            let may_stand_by = self.app.is_some_and(|app| self.fleet.may_stay(&it, app))
                && it.release == self.deployment.previous
                && it.volumes.is_empty();
            match it.duty() {
                Duty::Draining if self.fleet.all_serve(it.revision) || self.now >= it.until_ms => {
                    self.assign(it.id, if it.keep && may_stand_by { Duty::Standby } else { Duty::Leaving });
                }
                Duty::Standby if self.now >= it.until_ms || !may_stand_by => self.assign(it.id, Duty::Leaving),
                _ => {}
            }
        }
        // A node that comes back removes what it no longer has. Only a deletion waits for that, and a volume's next writer.
        let (fleet, is_deleting) = (&*self.fleet, self.deployment.deleting);
        let writers = self.instances(|it| self.mounted_by(it).next().is_some());
        let is_lost = |it: &Instance| {
            fleet.get(&it.node).is_none() || (fleet.is_dead(&it.node) && !is_deleting && !writers.contains(it))
        };
        let is_gone =
            |it: &Instance| fleet.report(it).is_some_and(|it| it.condition() == Condition::Gone) || is_lost(it);
        self.deployment.instances.retain(|it| it.duty() != Duty::Leaving || !is_gone(it));
    }

    fn retire_strays(&mut self) {
        let (current, rolling) = (self.deployment.current, self.deployment.under_way().map(|it| it.release));
        let belongs = |it: &Instance| match self.app {
            None => false,
            Some(app) if !it.container.is_empty() => app.discovered || current == 0,
            Some(app) => !app.discovered && (it.release == current || Some(it.release) == rolling),
        };
        self.instances(|it| it.duty().is_active() && !belongs(it)).iter().for_each(|it| self.retire(it));
    }

    fn keep_serving(&mut self, app: &App) {
        let Some(release) = self.state.release(&self.key, self.deployment.current) else { return };
        if release.has_volumes() && self.is_trying_a_writer() {
            return;
        }
        let wanted = self.deployment.replicas(app) as usize;
        // What can't be placed shows in the listing.
        let _ = self.fill(app, release, wanted);
        let is_own = |it: &Instance| it.release == release.number;
        for it in self.instances(|it| {
            is_own(it) && it.duty() == Duty::Starting && self.fleet.report(it).is_some_and(|it| it.proven)
        }) {
            self.assign(it.id, Duty::Serving);
        }
        // One that has to move serves until its replacement does. On a dead node it stays only if it is
        // the last, since then it is the app's best hope.
        let serving = self.instances(|it| is_own(it) && it.duty() == Duty::Serving);
        let (staying, moving): (Vec<_>, Vec<_>) = serving.iter().partition(|it| self.fleet.may_stay(it, app));
        let (dead, alive): (Vec<_>, Vec<_>) = moving.into_iter().partition(|it| self.fleet.is_dead(&it.node));
        let is_spare = wanted == 0 || !staying.is_empty() || !alive.is_empty();
        let dead: Vec<_> = dead.into_iter().filter(|it| is_spare || self.fleet.get(&it.node).is_none()).collect();
        for it in dead.into_iter().chain(alive.into_iter().skip(wanted.saturating_sub(staying.len()))) {
            self.events.push(("instance.moved", format!("instance {:016x} has left node {}", it.id, it.node)));
            self.retire(it);
        }
    }

    /// A new instance, on the best node for it.
    pub(super) fn place(&self, need: Need<'_>) -> Result<Instance, String> {
        let node = self.fleet.candidates(need, &self.deployment)?[0].node.name.clone();
        let (id, revision, protocol) = (fastrand::u64(1..), self.revision(), need.workload.protocol);
        Ok(Instance { id, node, release: need.release, revision, protocol, ..Instance::default() })
    }

    /// Gives `release` this many instances on nodes where they may stay. An error says why it has fewer.
    pub(super) fn fill(&mut self, app: &App, release: &Release, wanted: usize) -> Result<(), String> {
        let need = Need::of(app, release).ok_or("the release is incomplete")?;
        if release.has_volumes() {
            return self.fill_writer(need, wanted > 0);
        }
        let own = self.instances(|it| it.release == release.number && it.duty().is_active());
        let (mut staying, moving): (Vec<_>, Vec<_>) = own.into_iter().partition(|it| self.fleet.may_stay(it, app));
        moving.iter().filter(|it| it.duty() != Duty::Serving).for_each(|it| self.retire(it));

        while staying.len() > wanted {
            let mut on_node = HashMap::new();
            staying.iter().for_each(|it| *on_node.entry(it.node.clone()).or_insert(0) += 1);
            let has_failed = |it: &Instance| self.fleet.report(it).is_none_or(|it| it.condition() == Condition::Failed);
            staying.sort_by_key(|it| (it.duty() == Duty::Starting, has_failed(it), on_node[&it.node], it.revision));
            staying.pop().iter().for_each(|it| self.retire(it));
        }
        for _ in staying.len()..wanted {
            let is_at_hand =
                |it: &Instance| matches!(it.duty(), Duty::Standby) || (it.duty() == Duty::Draining && it.keep);
            let spare = self.instances(|it| {
                it.release == release.number
                    && is_at_hand(it)
                    && self.fleet.is_live(&it.node)
                    && self.fleet.may_stay(it, app)
            });
            let node = match spare.into_iter().next() {
                Some(spare) => {
                    self.assign(spare.id, Duty::Starting);
                    spare.node
                }
                None => {
                    let instance = self.place(need)?;
                    self.deployment.instances.push_mut(instance).node.clone()
                }
            };
            self.fleet.claim(&node, need);
        }
        Ok(())
    }
}
