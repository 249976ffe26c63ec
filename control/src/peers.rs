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
    /// By node id, with the address that each was made for.
    channels: Mutex<HashMap<u64, (String, Channel)>>,
}

impl Peers {
    pub(crate) fn new(tls: Arc<ClientConfig>) -> Self {
        Self { tls, channels: Mutex::default() }
    }

    /// It connects when it is first used, and again after a failure.
    pub(crate) fn channel(&self, node: &Node) -> Channel {
        let mut channels = self.channels.lock();
        if let Some((_, channel)) = channels.get(&node.id).filter(|(address, _)| *address == node.address) {
            return channel.clone();
        }
        let target = (self.tls.clone(), node.address.clone(), NodeCertificate::server_name(node.id));
        let channel = trust::endpoint().connect_with_connector_lazy(tower::service_fn(move |_| {
            let (tls, address, name) = target.clone();
            async move { trust::dial(tls, &address, &name).await }
        }));
        channels.insert(node.id, (node.address.clone(), channel.clone()));
        channel
    }
}
