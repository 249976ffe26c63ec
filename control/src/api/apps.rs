//! The service for the apps that the cluster runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tonic::{Request, Response, Status};
use zarpa_proto::key::Key;
use zarpa_proto::name;
use zarpa_proto::v1::errand::Kind as Errand;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{self, Condition, Deployment, Outcome, apps_server};

use super::call::{Call, Reply, keyed_page, ordered, passes};
use crate::Control;
use crate::access::{Place, Rights};
use crate::lead::{Cause, Order, Survey, errand};
use crate::plan::{Command, Proposal};

const NUDGE_PATIENCE: Duration = Duration::from_secs(660);
const LOG_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Service(pub(super) Arc<Control>);

/// The key of an app, if the caller may work on it.
pub(super) fn app_in(rights: &Rights, project: &str, environment: &str, app: &str) -> Result<Key, Status> {
    let Place { project, environment } = rights.place(project, environment)?;
    Ok(Key::app(
        &project,
        &environment,
        &name::parse(app).map_err(|error| Status::invalid_argument(error.to_string()))?,
    ))
}

/// That of the app which a call names.
macro_rules! app_of {
    ($call:expr) => {
        app_in(&$call.rights, &$call.message.project, &$call.message.environment, &$call.message.app)?
    };
}

impl Service {
    async fn command(&self, order: &Order, app: Key, command: Command) -> Reply<Outcome> {
        self.0.leading()?.propose(order, Proposal::App(app, command)).await.map(Response::new)
    }
}

pub(super) fn deployment<'a>(survey: &'a Survey, app: &Key) -> Result<&'a Deployment, Status> {
    survey.state.deployment(app).ok_or_else(|| match survey.state.app(app) {
        Some(_) => Status::failed_precondition(format!("{app} has upstreams, which the cluster does not run")),
        None => Status::not_found(format!("there is no {app} in this project and environment: `zctl apps` lists them")),
    })
}

#[tonic::async_trait]
impl apps_server::Apps for Service {
    async fn list_apps(&self, request: Request<v1::ListAppsRequest>) -> Reply<v1::ListAppsReply> {
        let (call, survey) = (Call::new(request)?, Survey::of(&self.0));
        let asked = &call.message;
        let is_wanted = |project: &str, environment: &str, app: &str| {
            call.rights.reaches(project, environment)
                && passes(&asked.project, project)
                && passes(&asked.environment, environment)
                && passes(&asked.app, app)
        };
        let declared = survey.state.under(Key::APPS, &asked.page_token).filter_map(|object| match object {
            Kind::App(app) if is_wanted(&app.project, &app.environment, &app.name) => Some(app.key()),
            _ => None,
        });
        let leaving =
            survey.state.deployments().filter(|it| it.deleting && is_wanted(&it.project, &it.environment, &it.app));
        let keys: BTreeSet<_> =
            declared.chain(leaving.map(Deployment::app_key).filter(|key| key.as_str() > &*asked.page_token)).collect();
        let (apps, next_page_token) =
            keyed_page(keys.into_iter().filter_map(|key| Some((key.clone(), survey.describe(&key)?))), asked.page_size);
        let complaints = survey
            .complaints
            .iter()
            .filter(|it| asked.page_token.is_empty() && is_wanted(&it.project, &it.environment, &it.app));
        Ok(Response::new(v1::ListAppsReply { apps, next_page_token, complaints: complaints.cloned().collect() }))
    }

    async fn list_releases(&self, request: Request<v1::ListReleasesRequest>) -> Reply<v1::ListReleasesReply> {
        let (call, survey) = (Call::new(request)?, Survey::of(&self.0));
        let app = deployment(&survey, &app_of!(call))?.app_key();
        Ok(Response::new(v1::ListReleasesReply { releases: survey.releases(&app) }))
    }

    async fn deploy(&self, request: Request<v1::DeployRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "deploy", in place);
        let v1::DeployRequest { image, force, canary, promote, cancel, .. } = call.message.clone();
        let command = match (promote, cancel, !image.is_empty() || force || canary > 0) {
            (false, false, _) => Command::Deploy { image, force, canary },
            (true, false, false) => Command::Promote,
            (false, true, false) => Command::Cancel,
            _ => return Err(Status::invalid_argument("`promote` and `cancel` each stand alone")),
        };
        self.command(&order, app_of!(call), command).await
    }

    async fn rollback(&self, request: Request<v1::RollbackRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "rollback", in place);
        self.command(&order, app_of!(call), Command::Rollback(call.message.release)).await
    }

    async fn scale(&self, request: Request<v1::ScaleRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "apps scale", in place);
        self.command(&order, app_of!(call), Command::Scale(call.message.replicas)).await
    }

    async fn remove_app(&self, request: Request<v1::RemoveAppRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "apps rm", in place);
        self.command(&order, app_of!(call), Command::Remove).await
    }

    async fn nudge_app(&self, request: Request<v1::NudgeAppRequest>) -> Reply<v1::NudgeAppReply> {
        let (call, survey) = (Call::new(request)?, Survey::of(&self.0));
        let (app, wanted) = (app_of!(call), call.message.wanted);
        if !matches!(call.message.wanted(), Condition::Running | Condition::Paused | Condition::Stopped) {
            return Err(Status::invalid_argument("an app can be asked to be running, paused or stopped"));
        }
        let instances = &deployment(&survey, &app)?.instances;
        let nodes: Vec<_> = survey
            .live_nodes()
            .filter(|node| instances.iter().any(|it| it.node == node.name && it.duty().is_routed()))
            .collect();
        if nodes.is_empty() {
            return Err(Status::failed_precondition(format!(
                "{app} has no instance on a node that answers: see `zctl apps`"
            )));
        }
        let nudge = || Errand::Nudge(v1::Nudge { app: app.as_str().to_owned(), wanted });
        let answers = join_all(nodes.iter().map(|node| errand(&self.0, node, nudge(), NUDGE_PATIENCE))).await;
        answers
            .into_iter()
            .try_for_each(|answer| answer.map(drop))
            .map_err(|why| Status::failed_precondition(format!("{app}: {why}")))?;
        if let Ok(leader) = self.0.leading() {
            let place = call.rights.place(&call.message.project, &call.message.environment)?;
            let action = if call.message.wanted() == Condition::Running { "apps wake" } else { "apps sleep" };
            leader.audit_later(&Cause::by(&call.rights, place), action, &app.to_string(), ("done", ""));
        }
        Ok(Response::new(v1::NudgeAppReply { nodes: nodes.into_iter().map(|node| node.name.clone()).collect() }))
    }

    async fn read_logs(&self, request: Request<v1::ReadLogsRequest>) -> Reply<v1::ReadLogsReply> {
        let (call, survey) = (Call::new(request)?, Survey::of(&self.0));
        let (app, v1::ReadLogsRequest { since_ms, tail, release, task, mut cursors, .. }) =
            (app_of!(call), call.message.clone());
        let running: BTreeSet<_> = deployment(&survey, &app)?.placed().map(|it| &it.node).collect();
        // Any node may have run it once. Later, only those that have, or do now, are asked. But any may take up a task.
        let is_asked = |node: &&v1::Node| {
            cursors.get(&node.name).is_none_or(|cursor| *cursor > 0 || task > 0 || running.contains(&node.name))
        };
        let nodes: Vec<_> = survey.live_nodes().filter(is_asked).collect();
        let read = |node: &v1::Node| {
            let cursor = cursors.get(&node.name).copied().unwrap_or(0);
            Errand::ReadLog(v1::ReadLog { app: app.as_str().to_owned(), since_ms, cursor, tail, release, task })
        };
        let answers = join_all(nodes.iter().map(|node| errand(&self.0, node, read(node), LOG_PATIENCE))).await;
        let (mut lines, mut more, mut missing) = (Vec::new(), false, running);
        for (node, answer) in
            nodes.into_iter().zip(answers).filter_map(|(node, answer)| Some((&node.name, answer.ok()?)))
        {
            lines.extend(answer.lines.into_iter().map(|line| v1::LogLine { node: node.clone(), ..line }));
            cursors.insert(node.clone(), answer.cursor);
            more |= answer.more;
            missing.remove(node);
        }
        lines.sort_by_key(|line| line.time_ns);
        Ok(Response::new(v1::ReadLogsReply { lines, cursors, more, missing: missing.into_iter().cloned().collect() }))
    }

    async fn list_jobs(&self, request: Request<v1::ListJobsRequest>) -> Reply<v1::ListJobsReply> {
        let (Call { rights, message: asked, .. }, state) = (Call::new(request)?, self.0.whole_state()?);
        let wanted = state.deployments().filter(|it| {
            rights.reaches(&it.project, &it.environment)
                && passes(&asked.project, &it.project)
                && passes(&asked.environment, &it.environment)
                && passes(&asked.app, &it.app)
        });
        let (mut runs, mut jobs) = (BTreeMap::new(), Vec::new());
        for it in wanted {
            let own = state.runs(&it.app_key()).chain(&it.runs);
            let own = own.filter(|run| {
                [0, run.number].contains(&asked.number) && passes(&asked.correlation_id, &run.correlation_id)
            });
            runs.extend(own.map(|run| (run.key(), run)).filter(|(key, _)| key.as_str() > &*asked.page_token));
            let declared = state.app(&it.app_key()).into_iter().flat_map(|app| &app.routines).flat_map(|it| &it.jobs);
            jobs.extend(declared.filter(|_| asked.page_token.is_empty()).map(|(name, job)| v1::JobStatus {
                project: it.project.clone(),
                environment: it.environment.clone(),
                app: it.app.clone(),
                name: name.clone(),
                job: Some(job.clone()),
                due_ms: it.slots.get(name).map(|slot| slot.due_ms).filter(|due| *due < u64::MAX).unwrap_or(0),
            }));
        }
        let (runs, next_page_token) =
            keyed_page(runs.into_iter().map(|(key, run)| (key, run.clone())), asked.page_size);
        Ok(Response::new(v1::ListJobsReply { runs, next_page_token, jobs }))
    }

    async fn run_job(&self, request: Request<v1::RunJobRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "jobs run", in place);
        let (app, name) = (app_of!(call), call.message.name.trim().to_ascii_lowercase());
        self.0.leading()?.run_job(&order, &app, &name, call.message.job).await.map(Response::new)
    }

    async fn cancel_job(&self, request: Request<v1::CancelJobRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "jobs cancel", in place);
        self.0.leading()?.cancel_job(&order, &app_of!(call), call.message.number).await.map(Response::new)
    }

    async fn list_registries(&self, request: Request<v1::ListRegistriesRequest>) -> Reply<v1::ListRegistriesReply> {
        let (call, state) = (Call::new(request)?, self.0.state());
        let registries = state.under(Key::REGISTRIES, "").filter_map(|object| match object {
            Kind::Registry(it)
                if call.rights.reaches(&it.project, "") && passes(&call.message.project, &it.project) =>
            {
                Some(v1::Registry { password: None, ..it.clone() })
            }
            _ => None,
        });
        Ok(Response::new(v1::ListRegistriesReply { registries: registries.collect() }))
    }

    async fn set_registry(&self, request: Request<v1::SetRegistryRequest>) -> Reply<Outcome> {
        let (mut call, order) = ordered!(request, "registries");
        let given = call.message.registry.take().unwrap_or_default();
        let order = order.within(call.rights.project(&given.project)?);
        self.0
            .leading()?
            .set_registry(&order, v1::Registry { project: order.cause.place.project.clone(), ..given })
            .await
            .map(Response::new)
    }
}
