//! This node's gRPC connections to other nodes, over mutual TLS.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::ClientConfig;
use tonic::transport::Channel;
use zarpa_proto::trust::{self, NodeCertificate};
use zarpa_proto::v1::Node;

pub(crate) struct Peers {
    tls: Arc<ClientConfig>,
    /// By node id and address.
    channels: Mutex<HashMap<(u64, String), Channel>>,
}

impl Peers {
    pub(crate) fn new(tls: Arc<ClientConfig>) -> Self {
        Self { tls, channels: Mutex::default() }
    }

    /// It connects when it is first used, and again after a failure.
    pub(crate) fn channel(&self, node: &Node) -> Channel {
        self.channels.lock().entry((node.id, node.address.clone())).or_insert_with(|| self.apart(node)).clone()
    }

    /// On a connection of its own. A stream that nobody reads would take up a shared one's window, and stop heartbeats.
    pub(crate) fn apart(&self, node: &Node) -> Channel {
        let target = (self.tls.clone(), node.address.clone(), NodeCertificate::server_name(node.id));
        trust::endpoint().connect_with_connector_lazy(tower::service_fn(move |_| {
            let (tls, address, name) = target.clone();
            async move { trust::dial(tls, &address, &name).await }
        }))
    }
}
