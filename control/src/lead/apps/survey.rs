//! Says of each app how it stands.

use zarpa_proto::key::Key;
use zarpa_proto::v1::{
    App, AppStatus, Complaint, Condition, Deployment, Duty, Instance, InstanceStatus, Node, Phase, ReleaseStatus,
    Rollout,
};

use super::fleet::{Fleet, Heard, Need};
use crate::Control;
use crate::plan::held;
use crate::state::State;

pub(crate) struct Survey {
    pub(crate) state: State,
    pub(crate) complaints: Vec<Complaint>,
    fleet: Fleet,
    /// Otherwise only this node's own instances are known.
    leads: bool,
}

impl Survey {
    pub(crate) fn of(control: &Control) -> Self {
        let (state, leader) = (control.state(), control.leading().ok());
        let own = || Heard {
            is_live: true,
            agent: Some(control.local.reports().borrow().clone().into()),
            ..Heard::default()
        };
        let fleet =
            Fleet::new(&state, leader.as_ref().map(|it| it.held_volumes()).unwrap_or_default(), |node| match &leader {
                Some(leader) => leader.heard_from(node.id),
                None if node.id == control.node().id => own(),
                None => Heard::default(),
            });
        let complaints = leader.as_ref().map(|leader| leader.apps.complaints.lock().clone()).unwrap_or_default();
        Self { state, complaints, fleet, leads: leader.is_some() }
    }

    pub(crate) fn live_nodes(&self) -> impl Iterator<Item = &Node> {
        self.state.nodes().filter(|node| self.fleet.is_live(&node.name))
    }

    pub(crate) fn is_running(&self, instance: &Instance) -> bool {
        self.fleet.last_word(instance).is_some_and(|it| it.condition() == Condition::Running)
    }

    /// `None` if there is no such app.
    pub(crate) fn describe(&self, key: &Key) -> Option<AppStatus> {
        let (app, deployment) = (self.state.app(key), self.state.deployment(key));
        let names = app
            .map(|it| [&it.project, &it.environment, &it.name])
            .or(deployment.map(|it| [&it.project, &it.environment, &it.app]));
        let [project, environment, name] = names?.map(String::clone);
        let (kind, owner) = app.map(|app| (app.kind().to_owned(), app.owner.clone())).unwrap_or_default();
        let mut it = AppStatus {
            project,
            environment,
            name,
            kind,
            owner,
            status: "external".to_owned(),
            settled: true,
            ..AppStatus::default()
        };
        let Some(deployment) = deployment else { return Some(it) };

        let known = deployment.instances.iter().filter(|it| self.leads || self.fleet.is_live(&it.node));
        it.instances = known.map(|instance| self.instance(instance)).collect();
        let bare = |rollout: &Option<Box<Rollout>>| {
            rollout.as_deref().map(|it| Rollout { workload: None, declared: None, ..it.clone() })
        };
        (it.release, it.rollout, it.earlier) =
            (deployment.current, bare(&deployment.rollout), bare(&deployment.earlier));
        it.image =
            self.state.release(key, deployment.current).map(zarpa_proto::v1::Release::source).unwrap_or_default();
        it.reason = it
            .instances
            .iter()
            .find(|it| !it.reason.is_empty())
            .map(|it| format!("on node {}, {}", it.node, it.reason))
            .unwrap_or_default();
        match app.filter(|_| !deployment.deleting) {
            Some(app) => self.judge(&mut it, app, deployment),
            None => {
                (it.status, it.settled) = ("deleting".to_owned(), false);
                it.stuck = deployment.instances.iter().any(|it| self.fleet.is_dead(&it.node));
            }
        }
        Some(it)
    }

    fn judge(&self, it: &mut AppStatus, app: &App, deployment: &Deployment) {
        let count = |states: &[&str]| {
            it.instances.iter().filter(|it| it.duty == "serving" && states.contains(&&*it.state)).count() as u32
        };
        let (running, asleep, failed) =
            (count(&["running", "starting"]), count(&["paused", "stopped"]), count(&["failed"]));
        (it.ready, it.held) = (running + asleep, held(&self.state, app, deployment));
        it.replicas = if app.discovered { it.ready + failed } else { deployment.replicas(app) };

        let own = |it: &&Instance| it.release == deployment.current && it.duty().is_active() && it.container.is_empty();
        let staying: Vec<_> =
            deployment.instances.iter().filter(own).filter(|it| self.fleet.may_stay(it, app)).collect();
        let need = self.state.release(&app.key(), deployment.current).and_then(|release| Need::of(app, release));
        let unplaced = need
            .filter(|_| self.leads && staying.len() < it.replicas as usize)
            .and_then(|need| self.fleet.candidates(need, deployment).err());
        let is_hopeless =
            staying.iter().any(|it| it.duty() == Duty::Starting && self.fleet.report(it).is_some_and(|it| it.hopeless));
        it.stuck = is_hopeless || (unplaced.is_some() && !self.fleet.is_uncertain());
        it.reason = unplaced.unwrap_or(std::mem::take(&mut it.reason));

        let rolling = deployment.under_way();
        let is_in_place = |instance: &Instance| match instance.duty() {
            Duty::Serving | Duty::Standby => app.discovered || self.fleet.may_stay(instance, app),
            Duty::Canary => rolling.is_some(),
            _ => false,
        };
        let has_all = need.is_none() || staying.len() == it.replicas as usize;
        let last = deployment.instances.iter().map(|it| it.revision).max().unwrap_or(0);
        it.settled =
            self.leads && has_all && deployment.instances.iter().all(is_in_place) && self.fleet.all_serve(last);

        let failure = deployment.rollout.as_ref().filter(|it| it.phase() == Phase::Failed);
        if let Some(failure) = failure.filter(|_| it.reason.is_empty() || deployment.current == 0) {
            it.reason = format!("its last rollout failed: {}", failure.reason);
            it.stuck |= deployment.current == 0 && it.replicas > 0;
        }
        let status = match (it.replicas, it.ready) {
            _ if rolling.is_some() => "deploying",
            (0, _) if app.discovered => "absent",
            (0, _) => "scaled-down",
            (_, 0) => "failed",
            (replicas, ready) if ready < replicas && self.leads => "degraded",
            _ if running == 0 => "sleeping",
            _ => "running",
        };
        status.clone_into(&mut it.status);
    }

    fn instance(&self, instance: &Instance) -> InstanceStatus {
        let report = self.fleet.last_word(instance).cloned().unwrap_or_default();
        let (condition, reason) = if self.fleet.is_dead(&instance.node) {
            (Condition::Failed, "the node is unreachable".to_owned())
        } else {
            (report.condition(), report.reason)
        };
        InstanceStatus {
            id: format!("{:016x}", instance.id),
            node: instance.node.clone(),
            state: condition.word().to_owned(),
            duty: instance.duty().word().to_owned(),
            release: instance.release,
            address: report.address,
            reason,
        }
    }

    pub(crate) fn releases(&self, app: &Key) -> Vec<ReleaseStatus> {
        let Some(deployment) = self.state.deployment(app) else { return Vec::new() };
        let status = |number| match number {
            _ if number == deployment.current => "current",
            _ if deployment.under_way().is_some_and(|it| it.release == number) => "deploying",
            _ if deployment.instances.iter().any(|it| it.release == number && it.duty() == Duty::Standby) => "standby",
            _ if deployment.failed_releases.contains(&number) => "failed",
            _ => "retired",
        };
        self.state
            .releases(app)
            .map(|it| ReleaseStatus { status: status(it.number).to_owned(), release: Some(it.clone()) })
            .collect()
    }
}
