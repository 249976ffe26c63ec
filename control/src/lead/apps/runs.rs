//! The commands that begin and cancel a run.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::check;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Deployment, Job, Outcome, Run};

use super::jobs::{MAX_RUNS, new_run};
use crate::access::Trust;
use crate::lead::change::refuse;
use crate::lead::{Leader, Order};
use crate::state::State;

fn deployment(state: &State, app: &Key) -> Result<Deployment, String> {
    let found = state
        .app(app)
        .ok_or_else(|| format!("there is no {app} in this project and environment: `zctl apps` lists them"))?;
    let deployment = state.deployment(app).filter(|it| found.workload.is_some() && it.current > 0);
    deployment.cloned().ok_or_else(|| format!("{app} has no release to run a job in: see `zctl apps`"))
}

impl Leader {
    /// The job of this name, or else `given`.
    pub(crate) async fn run_job(
        self: &Arc<Self>,
        order: &Order,
        app: &Key,
        name: &str,
        given: Option<Job>,
    ) -> Result<Outcome, Status> {
        let judge = |state: &State| {
            let deployment = deployment(state, app)?;
            let declared = state.app(app).and_then(|it| it.routines.as_ref()?.jobs.get(name));
            let mut job = match (declared, given) {
                (Some(job), None) => job.clone(),
                (None, Some(job)) if name.is_empty() && job.schedule.is_empty() => job,
                (None, None) if !name.is_empty() => {
                    return Err(format!("{app} has no job {name:?}: `zctl jobs schedules` lists them"));
                }
                _ => return Err("give either the name of a job, or a command without a schedule".to_owned()),
            };
            check::job(&mut job).map_err(|(_, fault)| fault)?;
            let workload = state.release(app, deployment.current).and_then(|it| it.workload.as_ref());
            if order.rights.trust() < Trust::Admin && workload.is_some_and(|it| it.for_job(&job).reaches_node()) {
                return Err(format!(
                    "only an admin of the cluster may run a job of {app} that reaches its node's files"
                ));
            } else if deployment.runs.len() >= MAX_RUNS {
                return Err(format!("{app} has {MAX_RUNS} runs going, which is the limit"));
            }
            Ok((deployment, job))
        };
        self.change(order, |transaction| {
            let (mut deployment, job) = match judge(&transaction.state) {
                Ok(judged) => judged,
                Err(why) => return refuse(why),
            };
            let (command, run) = (format!("{:?}", job.command), new_run(&mut deployment, name, job, transaction.now));
            let change = Change::new("add", "run", &format!("{} of {app}: {command}", run.number));
            transaction.record("job.requested", &deployment.app, format!("run {}", run.number));
            deployment.runs.push(Run {
                actor: order.cause.actor.clone(),
                correlation_id: order.cause.correlation.clone(),
                ..run
            });
            transaction.put(Kind::Deployment(deployment));
            Ok(vec![change])
        })
        .await
    }

    pub(crate) async fn cancel_job(self: &Arc<Self>, order: &Order, app: &Key, number: u64) -> Result<Outcome, Status> {
        self.change(order, |transaction| {
            let mut deployment = transaction.state.deployment(app).cloned().unwrap_or_default();
            let Some(run) = deployment.runs.iter_mut().find(|run| run.number == number) else {
                return refuse(format!("{app} has no run {number} that is still going: `zctl jobs` lists them"));
            };
            (run.is_cancelled, run.reason) = (true, format!("{} cancelled it", order.cause.actor));
            transaction.record("app.updated", &deployment.app, order.command);
            transaction.put(Kind::Deployment(deployment));
            Ok(vec![Change::new("remove", "run", &format!("{number} of {app}"))])
        })
        .await
    }
}
