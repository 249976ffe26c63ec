//! The service that lets users into instances, carries their sources and files, and lets admins bring a node its next binary.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use tonic::{Request, Response, Status, Streaming};
use zarpa_proto::v1::{
    self, Duty, Frame, Instance, Node, Opening, Process, Visit, errand, frame, inside_server, transfer, visit,
};

use super::apps::{app_in, deployment};
use super::call::{Call, Reply, passes};
use crate::Control;
use crate::access::{self, Place, Rights, Trust};
use crate::lead::{self, Cause, Survey};
use crate::visits::{self, Frames};

const PATIENCE: Duration = Duration::from_secs(15);

pub(super) struct Service(pub(super) Arc<Control>);

/// Those that the opening may mean, on live nodes, the likeliest first.
fn instances<'a>(
    survey: &'a Survey,
    rights: &Rights,
    opening: &Opening,
) -> Result<Vec<(&'a Node, &'a Instance)>, Status> {
    let app = app_in(rights, &opening.project, &opening.environment, &opening.app)?;
    let is_meant = |it: &&Instance| match opening.instance.trim() {
        "" => it.duty().is_active() && passes(&opening.node, &it.node),
        id => format!("{:016x}", it.id).starts_with(id),
    };
    let meant = deployment(survey, &app)?.instances.iter().filter(is_meant);
    let mut found: Vec<_> =
        meant.filter_map(|it| Some((survey.live_nodes().find(|node| node.name == it.node)?, it))).collect();
    found.sort_by_key(|(_, it)| (!survey.is_running(it), it.duty() != Duty::Serving));
    let none =
        || Status::failed_precondition(format!("{app} has no such instance on a node that answers: see `zctl ps`"));
    (!found.is_empty()).then_some(found).ok_or_else(none)
}

/// A stream's call, with its first frame read, and the header by which the caller is checked again.
async fn open(
    request: Request<Streaming<Frame>>,
) -> Result<(Call<Streaming<Frame>>, Opening, Option<Vec<u8>>), Status> {
    let authorization = request.metadata().get("authorization").map(|it| it.as_bytes().to_vec());
    let mut call = Call::new(request)?;
    let first = tokio::time::timeout(PATIENCE, call.message.message()).await.unwrap_or(Ok(None))?;
    let Some(frame::Kind::Open(opening)) = first.and_then(|frame| frame.kind) else {
        return Err(Status::invalid_argument("the first frame must be an `open`"));
    };
    Ok((call, *opening, authorization))
}

impl Service {
    /// `action` is the only kind of visit that the method takes.
    async fn visit(&self, request: Request<Streaming<Frame>>, action: &str) -> Reply<Frames> {
        let (Call { rights, message: frames, .. }, opening, authorization) = open(request).await?;
        let (survey, kind) = (Survey::of(&self.0), opening.visit.clone().and_then(|visit| visit.kind));
        let (node, instance, place, object) = match (&kind, action) {
            (Some(visit::Kind::Install(install)), "upgrade") => {
                let node = survey.live_nodes().find(|node| node.name == opening.node);
                let node =
                    node.ok_or_else(|| Status::failed_precondition(format!("node {} does not answer", opening.node)))?;
                (node, 0, Place::default(), format!("node {}, to sha256:{}", node.name, install.sha256))
            }
            (Some(kind @ visit::Kind::Exec(_)), "exec") | (Some(kind @ visit::Kind::Port(_)), "port-forward") => {
                let (place, (node, instance)) =
                    (rights.place(&opening.project, &opening.environment)?, instances(&survey, &rights, &opening)?[0]);
                let app = app_in(&rights, &opening.project, &opening.environment, &opening.app)?;
                // Only a container that the cluster has made is sure to be apart from its node.
                let release = survey.state.release(&app, instance.release).filter(|_| instance.container.is_empty());
                let is_apart = release.and_then(|it| it.workload.as_ref()).is_some_and(|it| !it.reaches_node());
                if !is_apart && *kind != visit::Kind::Port(0) && rights.trust() < Trust::Admin {
                    let refusal = format!(
                        "{app} is no container that is apart from its node, so only an admin of the cluster may go past its own port"
                    );
                    return Err(Status::permission_denied(refusal));
                }
                let what = match kind {
                    visit::Kind::Exec(exec) => format!("{:?}", exec.command),
                    visit::Kind::Port(port @ 1..) => format!("port {port}"),
                    _ => "its own port".to_owned(),
                };
                (node, instance.id, place, format!("{app} on {}: {what}", node.name))
            }
            _ => return Err(Status::invalid_argument("this method is for another kind of visit")),
        };
        self.0.leading()?.audit(Cause::by(&rights, place.clone()), action, &object).await?;
        let frames = visits::begin(&self.0, node, Visit { instance, kind }, Box::pin(frames)).await?;
        Ok(Response::new(Box::pin(frames.take_until(Box::pin(revoked(self.0.clone(), authorization, rights, place))))))
    }
}

/// Returns once the caller may no longer be there.
async fn revoked(control: Arc<Control>, authorization: Option<Vec<u8>>, rights: Rights, place: Place) {
    const LOOK_EVERY: Duration = Duration::from_millis(500);
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let (Some(authorization), state) = (&authorization, control.state()) else { continue };
        let caller = access::find_token(&state, authorization).and_then(|token| access::bearer(&state, token));
        if !caller.is_some_and(|caller| Rights { caller, ..rights }.reaches(&place.project, &place.environment)) {
            return;
        }
    }
}

#[tonic::async_trait]
impl inside_server::Inside for Service {
    type ExecStream = Frames;
    type ForwardStream = Frames;
    type InstallStream = Frames;
    type TransferStream = Frames;

    async fn exec(&self, request: Request<Streaming<Frame>>) -> Reply<Frames> {
        self.visit(request, "exec").await
    }

    async fn forward(&self, request: Request<Streaming<Frame>>) -> Reply<Frames> {
        self.visit(request, "port-forward").await
    }

    async fn install(&self, request: Request<Streaming<Frame>>) -> Reply<Frames> {
        self.visit(request, "upgrade").await
    }

    async fn transfer(&self, request: Request<Streaming<Frame>>) -> Reply<Frames> {
        let ((call, opening, authorization), leader) = (open(request).await?, self.0.leading()?);
        let (place, asked) =
            (call.rights.place(&opening.project, &opening.environment)?, opening.transfer.clone().unwrap_or_default());
        let order = call.order("volumes import", None, &opening).within(place.clone());
        let (rights, from_user) = (call.rights, Box::pin(call.message));
        let frames = if asked.kind() == transfer::Kind::UploadSource {
            visits::attend(from_user, |user| async move {
                leader.take_source(&order.cause.place.project, &asked.name, user).await
            })
        } else {
            let volume = lead::find_volume(&self.0.state(), &place, &asked.name)?;
            visits::attend(from_user, |user| async move {
                let (action, path) = match asked.kind() {
                    transfer::Kind::ImportVolume => {
                        return leader.import_volume(&order, volume, (&asked, &opening.node), user).await;
                    }
                    transfer::Kind::ReadFile => ("volumes cat", Some(asked.path.clone())),
                    _ => ("volumes export", None),
                };
                leader.audit(order.cause, action, format!("volume {} {}", volume.name, asked.path).trim_end()).await?;
                leader.send_files(&volume, path, user).await
            })
        };
        Ok(Response::new(Box::pin(frames.take_until(Box::pin(revoked(self.0.clone(), authorization, rights, place))))))
    }

    async fn top(&self, request: Request<Opening>) -> Reply<v1::TopReply> {
        let (call, survey, mut reply) = (Call::new(request)?, Survey::of(&self.0), v1::TopReply::default());
        let found = instances(&survey, &call.rights, &call.message)?;
        let asked = found.iter().map(|(node, it)| lead::errand(&self.0, node, errand::Kind::Top(it.id), PATIENCE));
        for (answer, (node, it)) in join_all(asked).await.into_iter().zip(&found) {
            let placed = |process| Process { node: node.name.clone(), instance: format!("{:016x}", it.id), ..process };
            match answer {
                Ok(answer) => reply.processes.extend(answer.processes.into_iter().map(placed)),
                Err(why) => reply.missing.push(why),
            }
        }
        Ok(Response::new(reply))
    }
}
