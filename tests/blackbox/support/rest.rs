//! Calls to the API, other than by `zctl`.

use std::sync::Arc;

use prost::Message;
use rustls::sign::SingleCertAndKey;
use serde_json::Value;
use tokio::process::Command;
use tonic::transport::Channel;
use zarpa_proto::certificate;
use zarpa_proto::trust::{self, NodeCertificate};
use zarpa_proto::v1::{Certificate, Identity};

use super::{Node, run};

pub(crate) async fn token(node: &Node, arguments: &str) -> String {
    node.zctl(&format!("tokens add {arguments}")).await.succeeded().trim().to_owned()
}

/// By curl, which verifies the cluster CA. `request` is a verb and a path.
pub(crate) async fn rest(node: &Node, token: &str, request: &str, more: &[&str]) -> (u16, Value) {
    let (verb, path) = request.split_once(' ').unwrap();
    node.write("ca.pem", node.ca().await);
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "-w", "%{http_code}", "-X", verb, "--cacert"])
        .arg(node.path("ca.pem"))
        .args(more);
    curl.args((!token.is_empty()).then(|| format!("-HAuthorization: Bearer {token}")));
    let said = run(curl.arg(format!("https://{}{path}", node.address("api")))).await.succeeded();
    let (body, status) = said.split_at(said.len() - 3);
    (status.parse().unwrap(), serde_json::from_str(body).unwrap())
}

impl Node {
    pub(crate) fn identity(&self) -> Identity {
        Identity::decode(&std::fs::read(self.path("data/identity")).unwrap()[..]).unwrap()
    }

    /// The name by which other nodes dial it.
    pub(crate) fn server_name(&self) -> String {
        NodeCertificate::server_name(self.identity().node.unwrap().id)
    }

    /// With its certificate.
    pub(crate) fn tls(&self) -> Arc<rustls::ClientConfig> {
        let identity = self.identity();
        let pair =
            Certificate { chain_pem: identity.node_cert_pem, key_pem: identity.key_pem, ..Certificate::default() };
        let config = rustls::ClientConfig::builder_with_provider(trust::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(certificate::roots(&identity.node_issuer_pem).unwrap());
        config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair.load().unwrap()))).into()
    }

    /// A connection to `other` in this node's name.
    pub(crate) async fn as_node(&self, other: &Self) -> Channel {
        let (address, name) = (other.address("api").to_string(), other.server_name());
        trust::channel_over(trust::dial(self.tls(), &address, &name).await.unwrap()).await.unwrap()
    }
}
