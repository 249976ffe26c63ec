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
use zarpa_proto::upstream::Upstream;
use zarpa_proto::v1::{App, Protocol};

use super::standing::Standing;
use crate::tls;

pub(crate) struct Peer {
    pub(crate) id: u64,
    pub(crate) address: Address,
    pub(crate) transport: Transport,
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
    Tls { config: Arc<ClientConfig>, server_name: ServerName<'static> },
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
#[derive(Default)]
pub(super) struct Peers(Mutex<Registry>);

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
}

impl Peers {
    /// The peer at `address`, which `upstream` of `app` stands for.
    pub(super) fn get(&self, app: &App, upstream: &Upstream, address: Address) -> Result<Arc<Peer>, PeerError> {
        let tls = app.tls.as_deref().cloned().unwrap_or_default();
        let server_name = match upstream {
            _ if app.protocol() != Protocol::Https || !tls.server_name.is_empty() => tls.server_name,
            Upstream::Name(name, _) => name.clone(),
            Upstream::Ip(address) => address.ip().to_string(),
            Upstream::Unix(_) => String::new(),
        };
        let identity = Identity { address, protocol: app.protocol(), server_name, ca_pem: tls.ca_pem };

        let mut registry = self.0.lock();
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
            transport: identity.transport()?,
            in_flight: AtomicUsize::new(0),
            standing: Standing::default(),
        });
        registry.known.insert(identity, Arc::downgrade(&peer));
        Ok(peer)
    }
}

impl Identity {
    fn transport(&self) -> Result<Transport, PeerError> {
        static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            if roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs).0 == 0 {
                tracing::warn!("this system has no root certificates: install them, or give https apps a `tls.ca`");
            }
            Arc::new(roots)
        });
        match self.protocol {
            Protocol::Unspecified | Protocol::Http => Ok(Transport::Http),
            Protocol::H2c => Ok(Transport::H2c),
            Protocol::Https => {
                let roots = if self.ca_pem.is_empty() {
                    SYSTEM_ROOTS.clone()
                } else {
                    certificate::roots(&self.ca_pem)?.into()
                };
                let config = ClientConfig::builder_with_provider(tls::provider())
                    .with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth();
                let server_name = match host::ip_address(&self.server_name) {
                    Some(ip) => ip.into(),
                    None => self.server_name.clone().try_into()?,
                };
                Ok(Transport::Tls { config: Arc::new(config), server_name })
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
