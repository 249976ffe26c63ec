//! The service for deploying from GitHub.

use std::sync::Arc;

use tonic::{Request, Response};
use zarpa_proto::v1::{self, Outcome, Repository, github_server};

use super::call::{Call, Reply, ordered, passes};
use crate::Control;
use crate::lead::WEBHOOK_PATH;

pub(super) struct Service(pub(super) Arc<Control>);

#[tonic::async_trait]
impl github_server::Github for Service {
    async fn list_repositories(
        &self,
        request: Request<v1::ListRepositoriesRequest>,
    ) -> Reply<v1::ListRepositoriesReply> {
        let (Call { rights, message: asked, .. }, state) = (Call::new(request)?, self.0.whole_state()?);
        let is_wanted =
            |project: &str, environment: &str| rights.reaches(project, environment) && passes(&asked.project, project);
        let bare = |it: &Repository| Repository {
            webhook_secret: None,
            credential: None,
            deliveries: Vec::new(),
            closed: Default::default(),
            ..it.clone()
        };
        let (host, port) = self.0.config.address.rsplit_once(':').unwrap_or(("HOST", "7443"));
        let host = Some(state.cluster().api_name.as_str()).filter(|name| !name.is_empty()).unwrap_or(host);
        Ok(Response::new(v1::ListRepositoriesReply {
            repositories: state.repositories().filter(|it| is_wanted(&it.project, "")).map(bare).collect(),
            tracks: state.tracks().filter(|it| is_wanted(&it.project, &it.environment)).cloned().collect(),
            webhook_url: format!("https://{host}:{port}{WEBHOOK_PATH}"),
        }))
    }

    async fn set_repository(&self, request: Request<v1::SetRepositoryRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "github add");
        let given = call.message.repository.unwrap_or_default();
        let order = order.within(call.rights.project(&given.project)?);
        self.0.leading()?.set_repository(&order, given).await.map(Response::new)
    }

    async fn remove_repository(&self, request: Request<v1::RemoveRepositoryRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "github rm");
        let order = order.within(call.rights.project(&call.message.project)?);
        self.0.leading()?.remove_repository(&order, &call.message.name).await.map(Response::new)
    }

    async fn approve_pull(&self, request: Request<v1::ApprovePullRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "github approve");
        let order = order.within(call.rights.project(&call.message.project)?);
        self.0.leading()?.approve_pull(&order, &call.message).await.map(Response::new)
    }

    async fn deliver(&self, request: Request<v1::Delivery>) -> Reply<v1::DeliverReply> {
        Ok(Response::new(v1::DeliverReply { message: self.0.leading()?.take_delivery(request.get_ref()).await? }))
    }
}
