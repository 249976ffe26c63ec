//! This node's identity, on disk and as TLS settings that follow its renewals.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use prost::Message;
use rustls::client::ResolvesClientCert;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ServerConfig, SignatureScheme};
use tokio::sync::watch;
use zarpa_kernel::files;
use zarpa_proto::certificate::{self, sha256};
use zarpa_proto::trust::{Fingerprint, provider};
use zarpa_proto::v1::{Certificate, Identity, Node};

use super::{PkiError, Seal};
use crate::StartError;

const FILE: &str = "identity";

pub struct Credentials {
    /// As it was when it joined. Its name, id, role and ingress never change.
    pub node: Node,
    /// Towards other nodes, and for them. Both trust the issuer of nodes and nothing else.
    pub to_nodes: Arc<ClientConfig>,
    pub for_nodes: Arc<ServerConfig>,
    pub(crate) for_users: Arc<ServerConfig>,
    /// Of the cluster CA.
    pub fingerprint: Fingerprint,
    path: PathBuf,
    identity: Mutex<Identity>,
    keys: [Arc<Current>; 2],
    /// Only a control node has it, and one that keeps no key on disk not from the start.
    seal: watch::Sender<Option<Arc<Seal>>>,
    saving: Mutex<()>,
}

/// A certificate that can be replaced under the settings that use it.
#[derive(Debug, Default)]
struct Current(Mutex<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.lock().clone()
    }
}

impl ResolvesClientCert for Current {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.lock().clone()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl Credentials {
    pub(crate) fn load(directory: &Path) -> Result<Option<Self>, StartError> {
        let path = directory.join(FILE);
        match std::fs::read(&path).and_then(|bytes| Ok(Identity::decode(&bytes[..])?)) {
            Ok(identity) => Ok(Some(Self::new(path, identity)?)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(StartError::File(path, error)),
        }
    }

    pub(super) fn create(directory: &Path, identity: Identity) -> Result<Self, StartError> {
        let credentials = Self::new(directory.join(FILE), identity)?;
        credentials.save(&credentials.identity())?;
        Ok(credentials)
    }

    fn new(path: PathBuf, identity: Identity) -> Result<Self, PkiError> {
        let keys @ [node_key, api_key] = &[Arc::<Current>::default(), Arc::default()];
        let nodes = Arc::new(certificate::roots(&identity.node_issuer_pem)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(nodes.clone(), provider()).build();
        let server = || ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let mut for_nodes = server()?
            .with_client_cert_verifier(verifier.map_err(|_| PkiError::Incomplete)?)
            .with_cert_resolver(node_key.clone());
        for_nodes.alpn_protocols = vec![b"h2".into()];
        // A resumed session would outlive the certificate that it began with.
        for_nodes.send_tls13_tickets = 0;
        let mut for_users = server()?.with_no_client_auth().with_cert_resolver(api_key.clone());
        for_users.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let to_nodes = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(nodes)
            .with_client_cert_resolver(node_key.clone());
        let credentials = Self {
            node: identity.node.clone().ok_or(PkiError::Incomplete)?,
            to_nodes: to_nodes.into(),
            for_nodes: for_nodes.into(),
            for_users: for_users.into(),
            fingerprint: sha256(&certificate::chain(&identity.root_pem)?[0]),
            path,
            identity: Mutex::default(),
            keys: keys.clone(),
            seal: watch::Sender::default(),
            saving: Mutex::default(),
        };
        credentials.take_key(&identity.data_key);
        credentials.present(identity)?;
        Ok(credentials)
    }

    pub fn identity(&self) -> Identity {
        self.identity.lock().clone()
    }

    /// Empty if it has none.
    pub fn data_key(&self) -> Vec<u8> {
        self.seal().map(|seal| seal.data_key()).unwrap_or_default()
    }

    /// Unless it has one.
    pub fn take_key(&self, data_key: &[u8]) {
        if let (None, Ok(seal)) = (self.seal(), Seal::new(data_key)) {
            self.seal.send_replace(Some(seal.into()));
        }
    }

    pub(crate) fn seal(&self) -> Option<Arc<Seal>> {
        self.seal.borrow().clone()
    }

    pub(crate) async fn unsealed(&self) -> Arc<Seal> {
        let mut changes = self.seal.subscribe();
        let seal = changes.wait_for(Option::is_some).await.ok().and_then(|seal| seal.clone());
        seal.expect("the sender lives as long as `self`")
    }

    pub(super) fn store_key(&self, on_disk: bool) -> Result<(), StartError> {
        let _saving = self.saving.lock();
        self.identity.lock().data_key = if on_disk { self.data_key() } else { Vec::new() };
        self.save(&self.identity())
    }

    /// Further places to look for the leader, until the next renewal.
    pub(super) fn learn_of(&self, controls: impl Iterator<Item = Node>) {
        self.identity.lock().controls.extend(controls);
    }

    fn present(&self, identity: Identity) -> Result<(), PkiError> {
        for (current, chain) in self.keys.iter().zip([&identity.node_cert_pem, &identity.api_chain_pem]) {
            let pair =
                Certificate { chain_pem: chain.clone(), key_pem: identity.key_pem.clone(), ..Certificate::default() };
            *current.0.lock() = (!chain.is_empty()).then(|| pair.load()).transpose()?;
        }
        *self.identity.lock() = identity;
        Ok(())
    }

    fn save(&self, identity: &Identity) -> Result<(), StartError> {
        files::write_whole(&self.path, &identity.encode_to_vec())
            .map_err(|error| StartError::File(self.path.clone(), error))
    }

    /// Takes on newly issued certificates.
    pub(super) fn renew(&self, issued: Identity) -> Result<(), StartError> {
        let _saving = self.saving.lock();
        let Identity { key_pem, data_key, founding, .. } = self.identity();
        let identity = Identity { key_pem, data_key, founding, ..issued };
        self.present(identity.clone())?;
        self.save(&identity)
    }
}
