//! One address that is dialled in one way. All apps, and all versions of an app, that name it
//! share one [`Peer`], and with it its connections and its counts.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use zarpa_proto::certificate::{self, CertificateError};
use zarpa_proto::fence::Grounds;
use zarpa_proto::gate::Gate;
use zarpa_proto::host;
use zarpa_proto::protocol::GATEWAY_PROTOCOLS;
use zarpa_proto::trust::{NodeCertificate, provider};
use zarpa_proto::upstream::Upstream;
use zarpa_proto::v1::{App, Fence, Files, Protocol};

use super::fence::{Fenced, Survey};
use super::standing::Standing;
use crate::settings::Settings;

pub(crate) struct Peer {
    pub(crate) id: u64,
    pub(crate) address: Address,
    pub(crate) transport: Transport,
    pub(crate) is_gateway: bool,
    pub(crate) mesh: Option<OnMesh>,
    fenced: Option<Box<Fenced>>,
    pub(crate) in_flight: AtomicUsize,
    pub(crate) standing: Standing,
}

/// Of a gateway that is dialled over the mesh.
pub(crate) struct OnMesh {
    /// Whether its node answers probes.
    reach: Arc<AtomicBool>,
    /// Its API port, which may be empty.
    pub(crate) detour: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Ip(SocketAddr),
    Unix(PathBuf),
    /// An instance on this node, whose address only its gate knows.
    Instance(Arc<Gate>),
    Files(Arc<Files>),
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
    #[error("this system has no root certificates: install them, or give the app a `tls.ca`")]
    NoRoots,
    #[error("the server name is not valid in TLS")]
    ServerName(#[from] rustls::pki_types::InvalidDnsNameError),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
}

/// Read until they are found, and then kept.
fn system_roots() -> Result<Arc<RootCertStore>, PeerError> {
    static ROOTS: OnceLock<Arc<RootCertStore>> = OnceLock::new();
    if ROOTS.get().is_none() {
        let mut roots = RootCertStore::empty();
        if roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs).0 > 0 {
            ROOTS.get_or_init(|| roots.into());
        }
    }
    ROOTS.get().cloned().ok_or(PeerError::NoRoots)
}

/// Every peer that something still refers to.
pub(crate) struct Peers {
    registry: Mutex<Registry>,
    reaches: Mutex<HashMap<u64, Arc<AtomicBool>>>,
    to_nodes: Option<Arc<ClientConfig>>,
    pub(crate) survey: Arc<Survey>,
}

/// What is dialled for one upstream of an app.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Target {
    pub(super) upstream: Upstream,
    /// Where only another node dials the upstream.
    pub(super) gateway: Option<Gateway>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Gateway {
    pub(super) node: u64,
    /// If it is dialled over the mesh: its API port, which may be empty.
    pub(super) detour: Option<String>,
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
    gateway: Option<Gateway>,
    /// A project and the ranges that it is allowed, where it is fenced.
    fence: Option<(String, Vec<String>)>,
}

impl Peers {
    pub(super) fn new(settings: &Settings) -> Self {
        let grounds = Grounds { mesh: None, containers: settings.app_subnets };
        Self {
            registry: Mutex::default(),
            reaches: Mutex::default(),
            to_nodes: settings.member.as_ref().map(|member| member.to_nodes.clone()),
            survey: Survey::new(grounds, settings.gates.clone()).into(),
        }
    }

    pub(crate) fn reach(&self, node: u64) -> Arc<AtomicBool> {
        self.reaches.lock().entry(node).or_default().clone()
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
        if let gateway @ Some(_) = target.gateway.clone() {
            // One for all apps, so that they share its connections.
            return self.known_as(Identity { gateway, ..Identity::plain(address, Protocol::Https) });
        }
        let fence = app.fence.as_ref().map(|fence| (app.project.clone(), fence.allowed.clone()));
        // Anybody can point a name at another's address, so only an admin's name makes a claim.
        let makes_claim = fence.is_none() || matches!(target.upstream, Upstream::Ip(_));
        let peer = self.known_as(Identity {
            server_name,
            ca_pem: tls.ca_pem,
            fence,
            ..Identity::plain(address, app.protocol())
        })?;
        if let (Address::Ip(address), true) = (&peer.address, makes_claim) {
            self.survey.claim(*address, &app.project, &peer);
        }
        Ok(peer)
    }

    pub(super) fn behind(&self, gate: Arc<Gate>, protocol: Protocol) -> Result<Arc<Peer>, PeerError> {
        self.known_as(Identity::plain(Address::Instance(gate), protocol))
    }

    fn known_as(&self, identity: Identity) -> Result<Arc<Peer>, PeerError> {
        let mut registry = self.registry.lock();
        if let Some(peer) = registry.known.get(&identity).and_then(Weak::upgrade) {
            return Ok(peer);
        }
        if registry.known.len() >= registry.prune_at {
            registry.known.retain(|_, peer| peer.strong_count() > 0);
            registry.prune_at = 2 * registry.known.len() + 16;
            self.survey.prune();
        }
        registry.next_id += 1;
        let peer = Arc::new(Peer {
            id: registry.next_id,
            address: identity.address.clone(),
            transport: identity.transport(self.to_nodes.as_ref())?,
            is_gateway: identity.gateway.is_some(),
            mesh: identity
                .gateway
                .as_ref()
                .and_then(|it| Some(OnMesh { detour: it.detour.clone()?, reach: self.reach(it.node) })),
            fenced: identity.fence.clone().map(|(project, allowed)| {
                Box::new(Fenced { project, fence: Fence { allowed }, survey: self.survey.clone() })
            }),
            in_flight: AtomicUsize::new(0),
            standing: Standing::default(),
        });
        registry.known.insert(identity, Arc::downgrade(&peer));
        Ok(peer)
    }
}

impl Identity {
    fn plain(address: Address, protocol: Protocol) -> Self {
        Self { address, protocol, server_name: String::new(), ca_pem: String::new(), gateway: None, fence: None }
    }

    fn transport(&self, to_nodes: Option<&Arc<ClientConfig>>) -> Result<Transport, PeerError> {
        if let (Some(Gateway { node, .. }), Some(config)) = (&self.gateway, to_nodes) {
            let server_name = NodeCertificate::server_name(*node).try_into()?;
            return Ok(Transport::Tls { config: config.clone(), server_name, protocols: GATEWAY_PROTOCOLS });
        }
        match self.protocol {
            Protocol::Unspecified | Protocol::Http | Protocol::Tcp | Protocol::Udp => Ok(Transport::Http),
            Protocol::H2c => Ok(Transport::H2c),
            Protocol::Https => {
                let roots =
                    if self.ca_pem.is_empty() { system_roots()? } else { certificate::roots(&self.ca_pem)?.into() };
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

impl Peer {
    /// Whether it is a gateway that the mesh has no path to.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.mesh.as_ref().is_some_and(|mesh| !mesh.reach.load(Relaxed))
    }

    /// Whether it may be dialled now, at its own port or at another.
    pub(crate) fn admit(&self, port: Option<u16>) -> Result<(), String> {
        match (&self.fenced, &self.address) {
            (None, _) => Ok(()),
            (Some(fenced), Address::Ip(own)) => fenced.admit(SocketAddr::new(own.ip(), port.unwrap_or(own.port()))),
            (Some(_), _) => Err("only an admin of the cluster may point an app at a node's files".to_owned()),
        }
    }

    pub(crate) fn gate(&self) -> Option<&Arc<Gate>> {
        if let Address::Instance(gate) = &self.address { Some(gate) } else { None }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Instance(gate) => write!(f, "{gate:?}"),
            Self::Files(site) => write!(f, "files:{}", site.root),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
