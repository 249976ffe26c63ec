//! One address that is dialled in one way. All apps, and all versions of an app, that name it
//! share one [`Peer`], and with it its connections and its counts.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use zarpa_proto::certificate::{self, CertificateError};
use zarpa_proto::host;
use zarpa_proto::trust::{GATEWAY_PROTOCOLS, NodeCertificate, provider};
use zarpa_proto::upstream::Upstream;
use zarpa_proto::v1::{App, Protocol};

use super::standing::Standing;

pub(crate) struct Peer {
    pub(crate) id: u64,
    pub(crate) address: Address,
    pub(crate) transport: Transport,
    pub(crate) is_gateway: bool,
    pub(crate) in_flight: AtomicUsize,
    pub(crate) standing: Standing,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Ip(SocketAddr),
    Unix(PathBuf),
}

pub(crate) enum Transport {
    Http,
    H2c,
    Tls {
        config: Arc<ClientConfig>,
        server_name: ServerName<'static>,
        /// The names of HTTP/2 and of HTTP/1.1 in the handshake.
        protocols: [&'static str; 2],
    },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PeerError {
    #[error("the CA {0}")]
    Ca(#[from] CertificateError),
    #[error("the server name is not valid in TLS")]
    ServerName(#[from] rustls::pki_types::InvalidDnsNameError),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

/// Every peer that something still refers to.
pub(super) struct Peers {
    registry: Mutex<Registry>,
    to_nodes: Option<Arc<ClientConfig>>,
}

/// What is dialled for one upstream of an app.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Target {
    pub(super) upstream: Upstream,
    /// The id of the node whose gateway this is, where only that node dials the upstream.
    pub(super) gateway: Option<u64>,
}

#[derive(Default)]
struct Registry {
    known: HashMap<Identity, Weak<Peer>>,
    next_id: u64,
    prune_at: usize,
}

#[derive(PartialEq, Eq, Hash)]
struct Identity {
    address: Address,
    protocol: Protocol,
    server_name: String,
    ca_pem: String,
    gateway: Option<u64>,
}

impl Peers {
    pub(super) fn new(to_nodes: Option<Arc<ClientConfig>>) -> Self {
        Self { registry: Mutex::default(), to_nodes }
    }

    /// The peer at `address`, which `target` of `app` stands for.
    pub(super) fn get(&self, app: &App, target: &Target, address: Address) -> Result<Arc<Peer>, PeerError> {
        let tls = app.tls.as_deref().cloned().unwrap_or_default();
        let server_name = match &target.upstream {
            _ if app.protocol() != Protocol::Https || !tls.server_name.is_empty() => tls.server_name,
            Upstream::Name(name, _) => name.clone(),
            Upstream::Ip(address) => address.ip().to_string(),
            Upstream::Unix(_) => String::new(),
        };
        let identity = match target.gateway {
            None => Identity { address, protocol: app.protocol(), server_name, ca_pem: tls.ca_pem, gateway: None },
            // One for all apps, so that they share its connections.
            gateway => Identity {
                address,
                protocol: Protocol::Https,
                server_name: String::new(),
                ca_pem: String::new(),
                gateway,
            },
        };

        let mut registry = self.registry.lock();
        if let Some(peer) = registry.known.get(&identity).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        if registry.known.len() >= registry.prune_at {
            registry.known.retain(|_, peer| peer.strong_count() > 0);
            registry.prune_at = 2 * registry.known.len() + 16;
        }
        registry.next_id += 1;
        let peer = Arc::new(Peer {
            id: registry.next_id,
            address: identity.address.clone(),
            transport: identity.transport(self.to_nodes.as_ref())?,
            is_gateway: identity.gateway.is_some(),
            in_flight: AtomicUsize::new(0),
            standing: Standing::default(),
        });
        registry.known.insert(identity, Arc::downgrade(&peer));
        Ok(peer)
    }
}

impl Identity {
    fn transport(&self, to_nodes: Option<&Arc<ClientConfig>>) -> Result<Transport, PeerError> {
        static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            if roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs).0 == 0 {
                tracing::warn!("this system has no root certificates: install them, or give https apps a `tls.ca`");
            }
            Arc::new(roots)
        });
        if let (Some(node), Some(config)) = (self.gateway, to_nodes) {
            let server_name = NodeCertificate::server_name(node).try_into()?;
            return Ok(Transport::Tls { config: config.clone(), server_name, protocols: GATEWAY_PROTOCOLS });
        }
        match self.protocol {
            Protocol::Unspecified | Protocol::Http => Ok(Transport::Http),
            Protocol::H2c => Ok(Transport::H2c),
            Protocol::Https => {
                let roots = if self.ca_pem.is_empty() {
                    SYSTEM_ROOTS.clone()
                } else {
                    certificate::roots(&self.ca_pem)?.into()
                };
                let config = ClientConfig::builder_with_provider(provider())
                    .with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth();
                let server_name = match host::ip_address(&self.server_name) {
                    Some(ip) => ip.into(),
                    None => self.server_name.clone().try_into()?,
                };
                Ok(Transport::Tls { config: Arc::new(config), server_name, protocols: ["h2", "http/1.1"] })
            }
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
