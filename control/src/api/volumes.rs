//! The service for volumes.

use std::sync::Arc;

use tonic::{Request, Response, Status};
use zarpa_proto::v1::{self, Outcome, Volume, VolumeRequest, volumes_server};

use super::call::{Call, Reply, keyed_page, ordered, passes};
use crate::Control;
use crate::lead::{Order, find_volume};

pub(super) struct Service(pub(super) Arc<Control>);

impl Service {
    fn volume(&self, order: &Order, name: &str) -> Result<Volume, Status> {
        find_volume(&self.0.state(), &order.cause.place, name)
    }
}

#[tonic::async_trait]
impl volumes_server::Volumes for Service {
    async fn list_volumes(&self, request: Request<v1::ListVolumesRequest>) -> Reply<v1::ListVolumesReply> {
        let (Call { rights, message: asked, .. }, leader, state) =
            (Call::new(request)?, self.0.leading()?, self.0.state());
        let wanted = state.volumes().filter(|it| {
            rights.reaches(&it.project, &it.environment)
                && passes(&asked.project, &it.project)
                && passes(&asked.environment, &it.environment)
                && it.key().as_str() > &*asked.page_token
        });
        let (volumes, next_page_token) =
            keyed_page(wanted.map(|it| (it.key(), leader.describe_volume(&state, it))), asked.page_size);
        Ok(Response::new(v1::ListVolumesReply { volumes, next_page_token }))
    }

    async fn add_volume(&self, request: Request<VolumeRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "volumes add", in place);
        self.0.leading()?.add_volume(&order, &call.message).await.map(Response::new)
    }

    async fn remove_volume(&self, request: Request<VolumeRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "volumes rm", in place);
        self.0.leading()?.remove_volume(&order, &call.message).await.map(Response::new)
    }

    async fn move_volume(&self, request: Request<VolumeRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "volumes move", in place);
        self.0.leading()?.move_volume(&order, &call.message).await.map(Response::new)
    }

    async fn list_files(&self, request: Request<v1::ListFilesRequest>) -> Reply<v1::ListFilesReply> {
        let Call { rights, message: asked, .. } = Call::new(request)?;
        let volume = find_volume(&self.0.state(), &rights.place(&asked.project, &asked.environment)?, &asked.name)?;
        let listed = self.0.leading()?.list_files(&volume, asked.path, asked.page_token).await?;
        let next_page_token =
            listed.files.last().filter(|_| listed.has_more).map(|it| it.name.clone()).unwrap_or_default();
        Ok(Response::new(v1::ListFilesReply { files: listed.files, next_page_token }))
    }

    async fn create_snapshot(&self, request: Request<VolumeRequest>) -> Reply<v1::Snapshot> {
        let ((call, order), leader) = (ordered!(request, "volumes snapshot", in place), self.0.leading()?);
        if order.options.dry_run {
            return Err(Status::invalid_argument("a snapshot has no dry run"));
        }
        let volume = self.volume(&order, &call.message.name)?;
        let made = leader.snapshot(order.cause.clone(), &volume, "manual", None).await?;
        leader.audit_later(&order.cause, order.command, &format!("volume {}", volume.name), ("done", ""));
        Ok(Response::new(made))
    }

    async fn list_snapshots(&self, request: Request<VolumeRequest>) -> Reply<v1::ListSnapshotsReply> {
        let (call, order) = ordered!(request, "volumes snapshots", in place);
        let snapshots = self.0.leading()?.snapshots(&self.volume(&order, &call.message.name)?).await?;
        Ok(Response::new(v1::ListSnapshotsReply { snapshots }))
    }

    async fn restore_snapshot(&self, request: Request<VolumeRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "volumes restore", in place);
        self.0.leading()?.restore_snapshot(&order, &call.message).await.map(Response::new)
    }
}
