//! A rollout's phases: resolve or build the image, run the release command, start the new set, perhaps try it as a canary, switch, and drain.
//!
//! All that it knows is in the deployment, so any leader carries it on.

use zarpa_proto::v1::{App, Condition, Duty, Instance, Job, Phase, Pin, Release, Rollout, Run, RunState, Workload};

use super::fleet::Need;
use super::jobs::new_run;
use super::reconcile::{EDGE_PATIENCE_MS, Planner};

/// An image may have to be pulled, once to resolve it and again on each node.
const PULL_MS: u64 = 600_000;
const BUILD_MS: u64 = 3_600_000;
const RELEASE_COMMAND_MS: u64 = 1_800_000;
/// A canary that nobody promotes is given up.
const CANARY_MS: u64 = 86_400_000;
/// For an instance that outlasts its drain to be stopped.
const STOP_MS: u64 = 15_000;

enum Halt {
    Failed(String),
    Unplaceable(String),
}

impl Planner<'_> {
    pub(super) fn advance(&mut self, app: &App, pin: Option<Result<(Pin, String), String>>) {
        self.resume_if_placeable(app);
        let Some(mut rollout) = self.deployment.under_way().cloned() else { return };
        if rollout.deadline_ms == 0 {
            let workload = rollout.workload.clone().unwrap_or_default();
            rollout.deadline_ms = self.now + if workload.build.is_some() { BUILD_MS } else { PULL_MS };
            if workload.build.is_some() || !workload.release_command.is_empty() {
                rollout.task = Run::task_from(fastrand::u64(..));
            }
            self.events.push(("rollout.started", format!("rollout {}", rollout.number)));
        }
        let advanced = match rollout.phase() {
            Phase::Resolving => self.resolve(app, &mut rollout, pin),
            Phase::Releasing => self.release(app, &mut rollout),
            Phase::Starting | Phase::Canary => self.start(app, &mut rollout),
            _ => {
                self.drain(&mut rollout);
                Ok(())
            }
        };
        let late = (self.now >= rollout.deadline_ms && !rollout.phase().has_ended()).then(|| self.lateness(&rollout));
        let (reason, lacks_node) = match (advanced, late) {
            (Err(Halt::Unplaceable(why)), late) if late.is_some() || !self.fleet.is_uncertain() => (Some(why), true),
            (Err(Halt::Failed(why)), _) | (_, Some(why)) => (Some(why), false),
            _ => (None, false),
        };
        if let Some(reason) = reason {
            rollout.set_phase(Phase::Failed);
            rollout.awaits_node = lacks_node && self.deployment.current == 0;
            let failed = &mut self.deployment.failed_releases;
            failed.extend(Some(rollout.release).filter(|it| *it != 0 && !lacks_node && !failed.contains(it)));
            self.events.push(("rollout.failed", reason.clone()));
            rollout.reason = reason;
        }
        self.deployment.rollout = Some(rollout.into());
    }

    fn lateness(&self, rollout: &Rollout) -> String {
        let own = self.deployment.instances.iter().filter(|it| it.release == rollout.release);
        let said = own.filter_map(|it| self.fleet.last_word(it)).map(|it| it.reason.as_str()).find(|it| !it.is_empty());
        match rollout.phase() {
            Phase::Resolving => "its image could not be resolved or built in time".to_owned(),
            Phase::Releasing => "its release command did not end in time".to_owned(),
            Phase::Canary => "the canary was not promoted within a day".to_owned(),
            _ => format!("it did not start in time: {}", said.unwrap_or("its node says nothing of it")),
        }
    }

    /// An app that never found a node starts by itself once one fits.
    fn resume_if_placeable(&mut self, app: &App) {
        let Some(failed) = self.deployment.rollout.as_deref().filter(|it| it.awaits_node).cloned() else { return };
        let (Some(workload), release) = (&failed.workload, self.state.release(&self.key, failed.release)) else {
            return;
        };
        let need = Need { app, release: failed.release, workload, pin: release.and_then(|it| it.pin.as_deref()) };
        if self.fleet.candidates(need, &self.deployment).is_ok() {
            self.deployment.begin(Rollout {
                phase: 0,
                deadline_ms: 0,
                reason: String::new(),
                awaits_node: false,
                ..failed
            });
        }
    }

    fn resolve(
        &mut self,
        app: &App,
        rollout: &mut Rollout,
        found: Option<Result<(Pin, String), String>>,
    ) -> Result<(), Halt> {
        if rollout.release == 0 {
            let (workload, current) =
                (rollout.workload.clone().unwrap_or_default(), self.state.release(&self.key, self.deployment.current));
            let is_alike = |it: &Workload| (&it.image, &it.build) == (&workload.image, &workload.build);
            let known = current.filter(|it| !rollout.resolve && it.workload.as_deref().is_some_and(is_alike));
            let pin = match (known.and_then(|it| it.pin.clone()), found) {
                _ if workload.is_command() => None,
                (Some(pin), _) => Some(pin),
                (None, Some(found)) => {
                    let (pin, remark) = found.map_err(Halt::Failed)?;
                    rollout.reason = remark;
                    Some(pin.into())
                }
                (None, None) => {
                    let candidates = |workload| {
                        self.fleet.candidates(Need { app, release: 0, workload, pin: None }, &self.deployment)
                    };
                    let (mut nodes, unpinned) =
                        (candidates(&workload).map_err(Halt::Unplaceable)?, workload.without_volumes());
                    // Its volumes may move one day, to a node that must be known to have the image.
                    let others = candidates(&unpinned).unwrap_or_default();
                    let others: Vec<_> =
                        others.into_iter().filter(|it| nodes.iter().all(|own| own.node.id != it.node.id)).collect();
                    nodes.extend(others);
                    let nodes = nodes.into_iter().map(|it| it.node.clone());
                    self.needs_pin = Some(nodes.collect()).filter(|_| !self.fleet.is_looking());
                    return Ok(());
                }
            };
            let image = |pin: &Option<Box<Pin>>| pin.as_ref().map(|pin| (pin.image.clone(), pin.commit.clone()));
            if !rollout.force
                && current.is_some_and(|it| it.workload.as_deref() == Some(&workload) && image(&it.pin) == image(&pin))
            {
                rollout.set_phase(Phase::Done);
                self.deployment.declared = rollout.declared.clone().map(Box::new);
                self.events.push(("rollout.finished", "nothing had changed".to_owned()));
                return Ok(());
            }
            self.deployment.last_release += 1;
            (rollout.release, rollout.awaits_command) =
                (self.deployment.last_release, !workload.release_command.is_empty());
            self.deployment.unprepared.extend(rollout.awaits_command.then_some(rollout.release));
            self.new_release = Some(Release {
                project: app.project.clone(),
                environment: app.environment.clone(),
                app: app.name.clone(),
                number: rollout.release,
                workload: Some(workload.into()),
                pin,
                made_ms: self.now,
                actor: rollout.actor.clone(),
            });
        }
        if rollout.awaits_command {
            rollout.set_phase(Phase::Releasing);
            rollout.deadline_ms = self.now + BUILD_MS + RELEASE_COMMAND_MS;
            return Ok(());
        }
        self.enter_starting(rollout);
        self.start(app, rollout)
    }

    /// It waits for the rollouts beside it that have no release command: a migration needs its database.
    fn release(&mut self, app: &App, rollout: &mut Rollout) -> Result<(), Halt> {
        if let Some(run) = self.ended.iter().find(|run| run.rollout == rollout.number) {
            if run.state() != RunState::Succeeded {
                return Err(Halt::Failed(format!("its release command did not succeed: {}", run.reason)));
            }
            rollout.awaits_command = false;
            self.deployment.unprepared.retain(|it| *it != rollout.release);
            self.enter_starting(rollout);
            return self.start(app, rollout);
        }
        let mut beside = self
            .state
            .apps_of(&app.project, &app.environment)
            .filter_map(|it| self.state.deployment(&it.key())?.under_way());
        let is_awaited = |it: &Rollout| {
            matches!(it.phase(), Phase::Resolving | Phase::Starting)
                && it.workload.as_ref().is_some_and(|it| it.release_command.is_empty())
        };
        if self.deployment.runs.iter().any(|run| run.rollout == rollout.number) || beside.any(is_awaited) {
            return Ok(());
        }
        // Nothing is migrated for a release that could not run.
        if let Some(need) = self.state.release(&self.key, rollout.release).and_then(|it| Need::of(app, it)) {
            self.fleet.candidates(need, &self.deployment).map_err(Halt::Unplaceable)?;
            let job = Job {
                command: need.workload.release_command.clone(),
                timeout_ms: RELEASE_COMMAND_MS,
                ..Job::default()
            };
            let run = new_run(&mut self.deployment, Run::RELEASE_COMMAND, job, self.now);
            let Rollout { release, number, task, actor, .. } = rollout.clone();
            self.deployment.runs.push(Run { release, rollout: number, task, actor, ..run });
        }
        Ok(())
    }

    fn enter_starting(&self, rollout: &mut Rollout) {
        rollout.set_phase(Phase::Starting);
        rollout.deadline_ms = self.now + PULL_MS + rollout.patience_ms;
    }

    fn start(&mut self, app: &App, rollout: &mut Rollout) -> Result<(), Halt> {
        if rollout.phase() == Phase::Canary && rollout.promoted {
            self.enter_starting(rollout);
        }
        let release = self.new_release.as_ref().or(self.state.release(&self.key, rollout.release)).cloned();
        let release = release.ok_or_else(|| Halt::Failed("its release is no longer kept".to_owned()))?;
        let (is_trial, replicas) = (rollout.canary > 0 && !rollout.promoted, self.deployment.replicas(app));
        let mut wanted = if is_trial { (replicas * rollout.canary).div_ceil(100) } else { replicas } as usize;
        let filled = self.fill(app, &release, wanted);
        let own = self.instances(|it| it.release == release.number && it.duty().is_active());
        match filled {
            // With nothing serving, some replicas are better than none.
            Err(_) if self.deployment.current == 0 && !own.is_empty() => wanted = own.len(),
            filled => filled.map_err(Halt::Unplaceable)?,
        }
        if let Some((it, report)) =
            own.iter().find_map(|it| Some((it, self.fleet.report(it).filter(|it| it.hopeless)?)))
        {
            return Err(Halt::Failed(format!("on node {}, {}", it.node, report.reason)));
        }
        // A canary may have gone to sleep. One that has crashed must stay up until that is forgotten.
        let is_ready = |it: &&Instance| {
            self.fleet.report(it).is_some_and(|report| {
                let is_asleep =
                    it.duty() == Duty::Canary && matches!(report.condition(), Condition::Paused | Condition::Stopped);
                report.failures == 0 && (report.proven || is_asleep)
            })
        };
        if own.iter().filter(is_ready).count() < wanted {
            return Ok(());
        }
        if !is_trial {
            self.switch(rollout, &own);
            return Ok(());
        }
        own.iter().for_each(|it| self.assign(it.id, Duty::Canary));
        if rollout.phase() != Phase::Canary {
            rollout.set_phase(Phase::Canary);
            (rollout.deadline_ms, rollout.revision) = (self.now + CANARY_MS, self.revision());
            self.events.push((
                "rollout.canary",
                format!("release {} takes {}% of the traffic", release.number, rollout.canary),
            ));
        }
        Ok(())
    }

    /// In one revision.
    fn switch(&mut self, rollout: &mut Rollout, new: &[Instance]) {
        let deployment = &mut self.deployment;
        (deployment.previous, deployment.current) = (deployment.current, rollout.release);
        (deployment.declared, deployment.stand_in) = (rollout.declared.clone().map(Box::new), Vec::new());
        deployment.failed_releases.retain(|it| *it != rollout.release);
        // The old set is now astray, and is retired as such.
        deployment
            .instances
            .iter_mut()
            .filter(|it| it.duty() == Duty::Serving)
            .for_each(|it| it.keep = it.container.is_empty());
        new.iter().for_each(|it| self.assign(it.id, Duty::Serving));
        rollout.set_phase(Phase::Draining);
        (rollout.deadline_ms, rollout.revision) =
            (self.now + EDGE_PATIENCE_MS + self.rules().drain_ms + STOP_MS, self.revision());
        self.events.push(("rollout.switched", format!("release {} takes the traffic", rollout.release)));
    }

    /// The traffic has moved, so running out of time is no failure.
    fn drain(&mut self, rollout: &mut Rollout) {
        let is_at_work = |it: &Instance| match it.duty() {
            Duty::Draining => true,
            Duty::Standby => {
                self.fleet.is_live(&it.node)
                    && self.fleet.report(it).is_none_or(|it| it.condition() == Condition::Running)
            }
            _ => false,
        };
        if self.now >= rollout.deadline_ms
            || (self.fleet.all_serve(rollout.revision) && !self.deployment.instances.iter().any(is_at_work))
        {
            rollout.set_phase(Phase::Done);
            self.events.push(("rollout.finished", format!("release {} is serving", rollout.release)));
        }
    }
}
