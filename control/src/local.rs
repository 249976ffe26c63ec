//! What the control plane needs of the rest of its node.

use std::sync::Arc;

use rustls::sign::CertifiedKey;
use tokio::sync::{Notify, oneshot, watch};
use zarpa_proto::key::Key;
use zarpa_proto::v1::{
    AgentReport, Answer, Delta, Errand, ExplainRouteRequest, Explanation, MeshCall, MeshOffer, MeshPeer, MeshStatus,
    Spending, Tick, UpstreamStatus, Visit,
};
use zarpa_proto::visit::End;

/// The edge, the agent and the mesh of this node, as far as the control plane needs them.
pub trait LocalNode: Send + Sync + 'static {
    /// Returns once the change is being served, with the reason for each object that was refused.
    fn apply(&self, delta: &Delta) -> Vec<(Key, String)>;
    fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus>;
    /// Told when a request has counted against a shared rate limit. `spending` then takes all that have.
    fn has_spent(&self) -> &Notify;
    fn spending(&self) -> Spending;
    /// Counts what other nodes have let through.
    fn debit(&self, spending: &Spending);
    fn explain(&self, request: &ExplainRouteRequest) -> Result<(Explanation, Option<Key>), String>;
    /// The certificate from ACME, or the imported one, for `host`.
    fn held(&self, host: &str) -> Option<Arc<CertifiedKey>>;
    /// Asks the app behind `host` whether that may have a certificate. `None` if no route says to ask.
    fn ask(&self, host: &str) -> Option<oneshot::Receiver<Result<bool, String>>>;
    fn reports(&self) -> watch::Receiver<AgentReport>;
    fn run(&self, errand: Errand) -> oneshot::Receiver<Answer>;
    fn admit(&self, visit: Visit, end: End);
    /// The requests so far, by app.
    fn traffic(&self) -> Tick;
    /// Takes over a connection to the API port that is meant for the gateway. Nothing of it has been read.
    fn adopt(&self, stream: std::net::TcpStream);
    /// `None` with `--mesh off`.
    fn mesh(&self) -> Option<&dyn LocalMesh>;
}

#[tonic::async_trait]
pub trait LocalMesh: Send + Sync {
    fn offers(&self) -> watch::Receiver<MeshOffer>;
    fn take_call(&self, call: MeshCall);
    /// Takes over a connection to the API port that is meant for the relay.
    fn adopt(&self, stream: std::net::TcpStream);
    fn status(&self) -> MeshStatus;
    /// `None` while the mesh is down.
    async fn ping(&self, node: u64) -> Option<MeshPeer>;
}
