//! TLS inside QUIC, whose settings are fixed before any client has named a host.

use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use zarpa_proto::host;

use super::Acceptor;
use crate::Shared;
use crate::route::Choice;

struct Resolver(Weak<Shared>, IpAddr);

impl Acceptor {
    /// Its sessions resume only on this node.
    pub(crate) fn for_quic(&self, shared: Weak<Shared>, local: IpAddr) -> ServerConfig {
        let mut config = self.template.clone();
        (config.alpn_protocols, config.cert_resolver) = (vec![b"h3".into()], Arc::new(Resolver(shared, local)));
        config
    }
}

impl ResolvesServerCert for Resolver {
    /// Nothing can be waited for here, so a name gets its first certificate on demand only over TCP.
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().and_then(|name| host::from_authority(name.as_bytes()));
        match self.0.upgrade()?.snapshot.load().certificate(name.as_deref(), self.1) {
            Choice::Ready(certificate) => certificate,
            Choice::Ask(..) => None,
        }
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Resolver").field(&self.1).finish()
    }
}
