//! The service that nodes call.

use std::sync::Arc;

use tonic::{Request, Response, Status, Streaming};
use zarpa_proto::trust::NodeCertificate;
use zarpa_proto::v1::{self, Node, members_server};

use super::REMOVED;
use super::call::Reply;
use crate::follow::Updates;
use crate::pki::Seal;
use crate::pki::vault::SEALED;
use crate::visits::Frames;
use crate::{Control, lead};

pub(super) struct Service(pub(super) Arc<Control>);

impl Service {
    fn seal(&self) -> Result<Arc<Seal>, Status> {
        self.0.credentials.seal().ok_or_else(|| Status::unavailable(SEALED))
    }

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

    async fn demand(&self, request: Request<v1::DemandRequest>) -> Reply<v1::DemandReply> {
        if !self.member(&request)?.ingress {
            return Err(Status::permission_denied("a node without ingress has no handshakes"));
        }
        self.0.leading()?.demand(&request.get_ref().host).await.map(|()| Response::new(v1::DemandReply {}))
    }

    async fn tell(&self, request: Request<v1::Answer>) -> Reply<v1::TellReply> {
        self.0.leading()?.take_answer(self.member(&request)?.id, request.into_inner());
        Ok(Response::new(v1::TellReply {}))
    }

    async fn call(&self, request: Request<v1::MeshCall>) -> Reply<v1::CallReply> {
        self.0.leading()?.pass_on(self.member(&request)?.id, request.into_inner());
        Ok(Response::new(v1::CallReply {}))
    }

    async fn spend(&self, request: Request<v1::Spending>) -> Reply<v1::SpendReply> {
        if let Node { id, ingress: true, .. } = self.member(&request)? {
            self.0.leading()?.take_spending(id, request.into_inner());
        }
        Ok(Response::new(v1::SpendReply {}))
    }

    async fn pull_login(&self, request: Request<v1::PullLoginRequest>) -> Reply<v1::Registry> {
        self.0.leading()?.pull_login(&self.member(&request)?.name, request.get_ref()).map(Response::new)
    }

    async fn pull_image(&self, request: Request<v1::PullLoginRequest>) -> Reply<v1::PullImageReply> {
        self.0.leading()?.supply_image(&self.member(&request)?, request.get_ref()).await?;
        Ok(Response::new(v1::PullImageReply {}))
    }

    async fn pull_secrets(&self, request: Request<v1::PullLoginRequest>) -> Reply<v1::Variables> {
        lead::variables(&self.0.state(), &*self.seal()?, &self.member(&request)?.name, request.get_ref())
            .map(Response::new)
    }

    async fn get_data_key(&self, request: Request<v1::GetDataKeyRequest>) -> Reply<v1::DataKey> {
        self.member(&request)?;
        Ok(Response::new(v1::DataKey { key: self.seal()?.data_key() }))
    }

    type TunnelStream = Frames;

    async fn tunnel(&self, request: Request<Streaming<v1::Frame>>) -> Reply<Frames> {
        let (node, mut frames) = (self.member(&request)?.id, request.into_inner());
        let joined = match frames.message().await?.and_then(|first| first.kind) {
            Some(v1::frame::Kind::Errand(errand)) => self.0.leading()?.visits.join(node, errand, Box::pin(frames)),
            _ => None,
        };
        joined.map(Response::new).ok_or_else(|| Status::not_found("nobody waits for this visit"))
    }

    async fn probe(&self, request: Request<v1::ProbeRequest>) -> Reply<v1::ProbeReply> {
        Ok(Response::new(v1::ProbeReply {
            error: lead::probe(&request.get_ref().address).await.err().unwrap_or_default(),
        }))
    }
}
