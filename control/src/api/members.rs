//! The service that nodes call.

use std::sync::Arc;

use tonic::{Request, Response, Status, Streaming};
use zarpa_proto::trust::NodeCertificate;
use zarpa_proto::v1::{self, Node, members_server};

use super::REMOVED;
use crate::follow::Updates;
use crate::{Control, lead};

type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Service(pub(super) Arc<Control>);

impl Service {
    /// The caller as the cluster knows it, whatever its certificate says of its role.
    fn member<T>(&self, request: &Request<T>) -> Result<Node, Status> {
        let certificate = request.extensions().get::<NodeCertificate>();
        let member = certificate.and_then(|node| self.0.state().member(node.id, &node.name).cloned());
        member.ok_or_else(|| Status::permission_denied(REMOVED))
    }
}

#[tonic::async_trait]
impl members_server::Members for Service {
    async fn join(&self, request: Request<v1::JoinRequest>) -> Reply<v1::Identity> {
        self.0.leading()?.join(request.get_ref()).await.map(Response::new)
    }

    async fn renew(&self, request: Request<v1::RenewRequest>) -> Reply<v1::Identity> {
        self.0.leading()?.certify(&self.member(&request)?, &request.get_ref().csr_pem).map(Response::new)
    }

    type AttachStream = Updates;

    async fn attach(&self, request: Request<Streaming<v1::Report>>) -> Reply<Updates> {
        let leader = self.0.leading()?;
        // A leader that has been replaced may not know a new node, and must not call it removed.
        if let Some(core) = self.0.core.as_ref().filter(|_| self.member(&request).is_err()) {
            core.confirm().await?;
        }
        Ok(Response::new(leader.feed(self.member(&request)?, request.into_inner())))
    }

    async fn head(&self, _: Request<v1::HeadRequest>) -> Reply<v1::HeadReply> {
        let core = self.0.core.as_ref().ok_or_else(|| Status::unavailable("this is a worker"))?;
        core.confirm().await?;
        Ok(Response::new(v1::HeadReply { revision: core.applied.state().revision() }))
    }

    async fn probe(&self, request: Request<v1::ProbeRequest>) -> Reply<v1::ProbeReply> {
        Ok(Response::new(v1::ProbeReply {
            error: lead::probe(&request.get_ref().address).await.err().unwrap_or_default(),
        }))
    }
}
