//! An app's runs: made when their slots come, placed on nodes, tried again, and ended.

use zarpa_proto::schedule::Schedule;
use zarpa_proto::v1::{
    App, Condition, Deployment, Duty, Instance, Job, Mounted, Overlap, Run, RunState, Slot, Workload,
};

use super::fleet::Need;
use super::reconcile::Planner;

/// Of one app, that have not ended.
pub(super) const MAX_RUNS: usize = 32;
/// Each slot that was missed this lately gets its run. All the earlier ones together get one.
const CATCH_UP_MS: u64 = 600_000;
const FIRST_RETRY_MS: u64 = 1000;
const LAST_RETRY_MS: u64 = 300_000;

/// How a run ends, and why.
type Ending = (RunState, String);

/// The next of `deployment`, in the release that is serving.
pub(super) fn new_run(deployment: &mut Deployment, name: &str, job: Job, now: u64) -> Run {
    deployment.last_run += 1;
    Run {
        project: deployment.project.clone(),
        environment: deployment.environment.clone(),
        app: deployment.app.clone(),
        number: deployment.last_run,
        name: name.to_owned(),
        job: Some(job),
        release: deployment.current,
        made_ms: now,
        task: Run::task_from(fastrand::u64(..)),
        ..Run::default()
    }
}

impl Planner<'_> {
    pub(super) fn run_jobs(&mut self) {
        for mut run in std::mem::take(&mut self.deployment.runs) {
            match self.tend(&mut run) {
                Some(ending) => self.end(run, ending),
                None => self.deployment.runs.push(run),
            }
        }
        let jobs = self.app.iter().flat_map(|app| &app.routines).flat_map(|it| &it.jobs);
        let mut slots = std::mem::take(&mut self.deployment.slots);
        for (name, job) in jobs.filter(|(_, job)| !job.schedule.is_empty()).collect::<Vec<_>>() {
            let rule = format!("{} {}", job.schedule, job.timezone);
            let next = |after| Schedule::parse(&job.schedule, &job.timezone).ok().and_then(|it| it.next_after(after));
            let known = slots.remove(name).filter(|slot| slot.rule == rule).map(|slot| slot.due_ms);
            let mut due_ms = known.or_else(|| next(self.now)).unwrap_or(u64::MAX);
            if due_ms <= self.now {
                self.fire(name, job, due_ms);
                due_ms = next(due_ms.max(self.now - CATCH_UP_MS)).unwrap_or(u64::MAX);
            }
            self.deployment.slots.insert(name.clone(), Slot { due_ms, rule });
        }
    }

    /// Only a run that was there at the slot's time overlaps with it. So slots that were missed run one after another.
    fn fire(&mut self, name: &str, job: &Job, slot_ms: u64) {
        if self.deployment.current == 0 {
            return;
        }
        let run =
            Run { slot_ms, actor: "schedule".to_owned(), ..new_run(&mut self.deployment, name, job.clone(), self.now) };
        let is_full = self.deployment.runs.len() >= MAX_RUNS;
        let mut earlier =
            self.deployment.runs.iter_mut().filter(|it| it.name == name && it.made_ms <= slot_ms).peekable();
        let skipped = match (job.overlap(), earlier.peek()) {
            (Overlap::Forbid, Some(it)) => Some(format!("run {} was still going", it.number)),
            _ if is_full => Some(format!("the app has {MAX_RUNS} runs going")),
            (Overlap::Replace, _) => {
                earlier.for_each(|it| (it.is_cancelled, it.reason) = (true, format!("run {} replaced it", run.number)));
                None
            }
            _ => None,
        };
        match skipped {
            Some(why) => self.end(run, (RunState::Skipped, why)),
            None => self.deployment.runs.push(run),
        }
    }

    fn end(&mut self, run: Run, (state, reason): Ending) {
        let kind = match state {
            RunState::Succeeded => "job.succeeded",
            RunState::Failed => "job.failed",
            RunState::Skipped => "job.skipped",
            _ => "job.cancelled",
        };
        let name = if run.name.is_empty() { String::new() } else { format!(" of {}", run.name) };
        self.events.push((kind, format!("run {}{name}: {reason}", run.number)));
        self.ended.push(Run { state: state.into(), reason, ended_ms: self.now, ..run });
    }

    fn tend(&mut self, run: &mut Run) -> Option<Ending> {
        let (job, app) = (run.job.clone().unwrap_or_default(), self.app.filter(|app| !app.discovered));
        let is_orphaned = run.rollout > 0 && self.deployment.under_way().is_none_or(|it| it.number != run.rollout);
        if !run.is_cancelled && (app.is_none() || is_orphaned) {
            let why = if is_orphaned { "its rollout has ended" } else { "its app was removed" };
            (run.is_cancelled, run.reason) = (true, why.to_owned());
        }
        let Some(attempt) = run.under_way().cloned() else {
            return match app.filter(|_| !run.is_cancelled) {
                Some(app) => {
                    let failure = self.begin_attempt(app, run, &job).err()?;
                    run.attempts += 1;
                    self.retry(run, &job, failure)
                }
                None => Some((RunState::Cancelled, run.reason.clone())),
            };
        };
        let report = self.fleet.report(&attempt).cloned().unwrap_or_default();
        let failure = match report.condition() {
            Condition::Stopped | Condition::Failed => {
                run.exit_status = report.exit_status;
                report.reason
            }
            _ if self.fleet.is_dead(&attempt.node) => {
                format!("node {} was lost, so its outcome is unknown", attempt.node)
            }
            Condition::Gone => String::new(),
            _ if run.is_cancelled && attempt.duty() != Duty::Leaving => {
                run.attempt = Some(Instance { duty: Duty::Leaving.into(), revision: self.revision(), ..attempt });
                return None;
            }
            _ => return None,
        };
        if run.exit_status == Some(0) {
            return Some((RunState::Succeeded, failure));
        } else if run.is_cancelled {
            return Some((RunState::Cancelled, run.reason.clone()));
        }
        self.retry(run, &job, failure)
    }

    fn retry(&self, run: &mut Run, job: &Job, failure: String) -> Option<Ending> {
        if run.attempts > job.retries {
            return Some((RunState::Failed, failure));
        }
        run.set_state(RunState::Waiting);
        (run.reason, run.due_ms) =
            (failure, self.now + LAST_RETRY_MS.min(FIRST_RETRY_MS << (run.attempts - 1).min(16)));
        None
    }

    /// It is no error that it has to wait.
    fn begin_attempt(&mut self, app: &App, run: &mut Run, job: &Job) -> Result<(), String> {
        let is_alone = run.name.is_empty() || job.overlap() == Overlap::Allow;
        if self.now < run.due_ms || (!is_alone && self.deployment.runs.iter().any(|earlier| earlier.name == run.name)) {
            return Ok(());
        }
        let release = self.state.release(&self.key, run.release).and_then(|it| Need::of(app, it));
        let release = release.ok_or("its release is no longer kept")?;
        // It is held to the app's limits, but claims no room: a node that the app fills must still run its jobs.
        let workload = Workload { cpu_millis: 0, memory_bytes: 0, ..release.workload.for_job(job) };
        let need = Need { workload: &workload, ..release };
        let volumes = self.fleet.volumes(need)?;
        if let Some(empty) = volumes.iter().find(|it| !it.exists) {
            return Err(format!("volume {} has no files yet: its app has never run", empty.name));
        }
        // Where the app runs, its image is. That node may be cordoned.
        let own =
            self.instances(|it| it.duty().is_active() && it.release == run.release && self.fleet.is_live(&it.node));
        let beside =
            own.into_iter().find(|it| self.fleet.may_stay(it, app) && volumes.iter().all(|volume| it.mounts(volume)));
        let node = match (self.fleet.candidates(need, &self.deployment), beside) {
            _ if volumes.iter().any(|it| self.fleet.is_held(it)) => return Ok(()),
            (Err(_), Some(beside)) => beside.node,
            (Err(_), None) if self.fleet.is_uncertain() => return Ok(()),
            (nodes, _) => {
                let (nodes, instances) = (nodes?, &self.deployment.instances);
                let shared = nodes.iter().find(|member| instances.iter().any(|it| it.node == member.node.name));
                shared.unwrap_or(&nodes[0]).node.name.clone()
            }
        };
        run.attempts += 1;
        run.attempt = Some(Instance {
            id: run.task + u64::from(run.attempts),
            node,
            release: run.release,
            revision: self.revision(),
            volumes: volumes.into_iter().map(|it| (it.name, Mounted { data: it.data, is_new: false })).collect(),
            ..Instance::default()
        });
        (run.state, run.exit_status) = (RunState::Running.into(), None);
        Ok(())
    }
}
