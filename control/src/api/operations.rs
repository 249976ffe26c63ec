//! The service for statistics, alerts, backups and checks.

use std::sync::Arc;
use std::time::Duration;

use tonic::{Request, Response, Status};
use zarpa_proto::key::Key;
use zarpa_proto::v1::{self, AlertChannel, AlertChannelStatus, Outcome, errand, operations_server};

use super::apps::app_in;
use super::call::{Call, Reply, ordered, passes};
use crate::access::{Place, spelled};
use crate::lead::{self, BUILT_IN, Cause};
use crate::{Control, stats};

/// The node reads all of its binary.
const IDENTIFY_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Service(pub(super) Arc<Control>);

#[tonic::async_trait]
impl operations_server::Operations for Service {
    async fn get_stats(&self, request: Request<v1::GetStatsRequest>) -> Reply<v1::GetStatsReply> {
        let Call { rights, message: asked, .. } = Call::new(request)?;
        let (project, environment) =
            (spelled(&asked.project, "")?, spelled(&asked.environment, &rights.caller.environment)?);
        let prefix = |project: &str| match environment.as_str() {
            "" => format!("{}{project}/", Key::APPS),
            environment => Key::app(project, environment, "").as_str().to_owned(),
        };
        let prefixes = match rights.projects() {
            _ if !asked.app.is_empty() => {
                vec![app_in(&rights, &project, &environment, &asked.app)?.as_str().to_owned()]
            }
            _ if !project.is_empty() => vec![prefix(&rights.enter(&project, &environment)?.project)],
            Some(own) => own.into_iter().filter(|it| rights.reaches(it, &environment)).map(prefix).collect(),
            None => vec![String::new()],
        };
        let mut reply = stats::gather(&self.0, (asked.period_ms, asked.points), prefixes, !asked.app.is_empty()).await;
        reply.series.retain(|series| passes(&environment, &series.environment));
        Ok(Response::new(reply))
    }

    async fn examine(&self, _: Request<v1::ExamineRequest>) -> Reply<v1::ExamineReply> {
        Ok(Response::new(v1::ExamineReply { diagnoses: lead::examine(&self.0).await }))
    }

    async fn get_binary(&self, request: Request<v1::GetBinaryRequest>) -> Reply<v1::Binary> {
        let state = self.0.state();
        let node = state.node(&request.get_ref().node).ok_or_else(|| Status::not_found("there is no such node"))?;
        let answer = lead::errand(&self.0, node, errand::Kind::Identify(true), IDENTIFY_PATIENCE).await;
        Ok(Response::new(answer.map_err(Status::failed_precondition)?.binary.unwrap_or_default()))
    }

    async fn get_alerts(&self, request: Request<v1::GetAlertsRequest>) -> Reply<v1::GetAlertsReply> {
        let (Call { rights, message, .. }, state, leader) =
            (Call::new(request)?, self.0.whole_state()?, self.0.leading());
        let shows = |project: &str, environment: &str| {
            rights.reaches(project, environment) && passes(&message.project, project)
        };
        let status = |channel: &AlertChannel| AlertChannelStatus {
            fault: leader.as_ref().map(|leader| leader.channel_fault(channel)).unwrap_or_default(),
            channel: Some(AlertChannel { url: None, secret: None, ..channel.clone() }),
        };
        Ok(Response::new(v1::GetAlertsReply {
            alerts: state.alerts().filter(|it| it.firing && shows(&it.project, &it.environment)).cloned().collect(),
            rules: state.alert_rules().filter(|it| shows(&it.project, &it.environment)).cloned().collect(),
            channels: state.alert_channels().filter(|it| shows(&it.project, "")).map(status).collect(),
            built_in: BUILT_IN.map(str::to_owned).into(),
        }))
    }

    async fn set_alert_channel(&self, request: Request<v1::SetAlertChannelRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "alerts channels");
        let channel = call.message.channel.unwrap_or_default();
        let order = order.within(call.rights.scope(&channel.project)?);
        self.0.leading()?.set_alert_channel(&order, channel).await.map(Response::new)
    }

    async fn set_alert_rule(&self, request: Request<v1::SetAlertRuleRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "alerts rules");
        let rule = call.message.rule.unwrap_or_default();
        let order = order.within(call.rights.scope(&rule.project)?);
        self.0.leading()?.set_alert_rule(&order, rule).await.map(Response::new)
    }

    async fn test_alert_channel(
        &self,
        request: Request<v1::TestAlertChannelRequest>,
    ) -> Reply<v1::TestAlertChannelReply> {
        let call @ Call { rights, message, .. } = &Call::new(request)?;
        let order = call.order("alerts test", None, message).within(rights.scope(&message.project)?);
        self.0.leading()?.test_alert_channel(&order, &message.name).await?;
        Ok(Response::new(v1::TestAlertChannelReply {}))
    }

    async fn get_backup_plan(&self, _: Request<v1::GetBackupPlanRequest>) -> Reply<v1::BackupPlan> {
        let mut plan = self.0.whole_state()?.backup_plan().cloned().unwrap_or_default();
        plan.destination.iter_mut().for_each(|destination| destination.secret_key = None);
        Ok(Response::new(plan))
    }

    async fn set_backup_plan(&self, request: Request<v1::SetBackupPlanRequest>) -> Reply<Outcome> {
        let (Call { message, .. }, order) = ordered!(request, "backup set");
        self.0
            .leading()?
            .set_backup_plan(&order, message.plan.unwrap_or_default(), &message.passphrase)
            .await
            .map(Response::new)
    }

    async fn create_backup(&self, request: Request<v1::CreateBackupRequest>) -> Reply<v1::Backup> {
        self.0.leading()?.back_up(Cause::by(&Call::new(request)?.rights, Place::default())).await.map(Response::new)
    }

    async fn list_backups(&self, _: Request<v1::ListBackupsRequest>) -> Reply<v1::ListBackupsReply> {
        Ok(Response::new(v1::ListBackupsReply { backups: self.0.leading()?.list_backups().await? }))
    }

    async fn verify_backup(&self, request: Request<v1::VerifyBackupRequest>) -> Reply<v1::Backup> {
        self.0.leading()?.verify_backup(&request.get_ref().name).await.map(Response::new)
    }

    async fn accept_restore(&self, request: Request<v1::AcceptRestoreRequest>) -> Reply<Outcome> {
        let (_, order) = ordered!(request, "restore --accept");
        self.0.leading()?.accept_restore(&order).await.map(Response::new)
    }
}
