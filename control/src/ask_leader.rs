//! What a node's edge, agent and mesh ask of the leader.

use std::collections::BTreeMap;

use tonic::Status;
use tonic::transport::Channel;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::{DemandRequest, Hidden, MeshCall, PullLoginRequest, Registry};

use crate::{Control, lead, pki, raft};

impl Control {
    /// Has the leader get a certificate for a name that its app has allowed.
    pub async fn demand(&self, host: String) {
        let sent = async {
            if let Ok(leader) = self.leading() {
                return leader.demand(&host).await;
            }
            self.to_leader()?.demand(DemandRequest { host: host.clone() }).await.map(drop)
        };
        if let Err(status) = sent.await {
            tracing::warn!("can't get a certificate for {host} now: {}", status.message());
        }
    }

    /// What to pull an instance's image with; empty if there is nothing, or no leader to ask.
    pub async fn pull_login(&self, request: PullLoginRequest) -> Registry {
        let asked = async {
            match self.leading() {
                Ok(leader) => leader.pull_login(&self.node().name, &request),
                Err(_) => Ok(self.to_leader()?.pull_login(request).await?.into_inner()),
            }
        };
        asked.await.unwrap_or_default()
    }

    /// Returns once the leader has sent this node the built image of an instance.
    pub async fn pull_image(&self, request: PullLoginRequest) -> Result<(), String> {
        self.following.await_leader().await;
        let asked = async {
            match self.leading() {
                Ok(leader) => leader.supply_image(self.node(), &request).await,
                Err(_) => self.to_leader()?.pull_image(request).await.map(drop),
            }
        };
        asked.await.map_err(|status| status.message().to_owned())
    }

    /// The values of an instance's secrets, by variable. A control node needs no leader for that.
    pub async fn pull_secrets(&self, request: PullLoginRequest) -> Result<BTreeMap<String, String>, String> {
        let leader = if self.leading().is_ok() { None } else { self.following.await_leader().await };
        let pulled = match (leader.filter(|leader| leader.id != self.node().id), self.credentials.seal()) {
            (Some(leader), _) => MembersClient::new(self.peers.channel(&leader))
                .pull_secrets(request)
                .await
                .map(tonic::Response::into_inner),
            (None, Some(seal)) if self.has_store() => {
                lead::variables(&self.state(), &seal, &self.node().name, &request)
            }
            (None, _) if self.is_sealed() => Err(Status::unavailable(pki::vault::SEALED)),
            (None, _) => Err(Status::unavailable(raft::NO_QUORUM)),
        };
        let values = pulled.map_err(|status| status.message().to_owned())?.values;
        Ok(values.into_iter().map(|(variable, Hidden { text, .. })| (variable, text)).collect())
    }

    /// Has the leader pass a call on to another node's mesh. Nobody is told if that fails: the caller calls again.
    pub async fn call(&self, call: MeshCall) {
        if let Ok(leader) = self.leading() {
            leader.pass_on(self.node().id, call);
        } else if let Ok(mut leader) = self.to_leader() {
            let _ = leader.call(call).await;
        }
    }

    pub(crate) fn to_leader(&self) -> Result<MembersClient<Channel>, Status> {
        let leader = self.leader().ok_or_else(|| Status::unavailable(raft::NO_QUORUM))?;
        Ok(MembersClient::new(self.peers.channel(&leader)))
    }
}
