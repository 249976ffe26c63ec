//! The certificates and keys in a snapshot. Which of them a name gets is for its routes to say.

use std::error::Error;
use std::io;
use std::sync::{Arc, OnceLock, Weak, mpsc};

use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use zarpa_proto::certificate::signing_key;
use zarpa_proto::key::{Key, Named};
use zarpa_proto::leaf::Leaf;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Hidden, Issuer};

use super::mint::Mint;
use super::tickets::Tickets;
use crate::Shared;
use crate::route::Map;

#[derive(Clone, Default)]
pub(crate) struct Keyring {
    /// Users' own, with the time at which each expires.
    own: Map<Key, (Arc<CertifiedKey>, u64)>,
    held: Map<Arc<str>, Arc<Held>>,
    chains: Map<Arc<str>, Arc<[CertificateDer<'static>]>>,
    /// The key authorisation for each name that a CA is about to validate.
    challenges: Map<Arc<str>, Arc<str>>,
    pub(crate) mint: Option<Arc<Mint>>,
    pub(super) tickets: Arc<Tickets>,
}

/// It is parsed in the background, or by a handshake that comes first, so that a start does not wait for them all.
pub(crate) struct Held {
    pub(crate) project: Box<str>,
    pub(crate) not_after_ms: u64,
    leaf: Box<[u8]>,
    chain: Box<str>,
    key_pem: Box<str>,
    loaded: OnceLock<Option<Arc<CertifiedKey>>>,
}

/// Parses the certificate of each host that it is sent, when the machine has nothing better to do.
/// That costs half as much as a handshake, which a name's first visitor would otherwise wait for.
pub(crate) fn parse_in_background(shared: Weak<Shared>) -> io::Result<mpsc::Sender<String>> {
    const LOWEST_PRIORITY: i32 = 19;
    let (sender, hosts) = mpsc::channel::<String>();
    std::thread::Builder::new().name("keys".to_owned()).spawn(move || {
        let _ = rustix::process::setpriority_process(None, LOWEST_PRIORITY);
        for host in hosts {
            let Some(snapshot) = shared.upgrade().map(|shared| shared.snapshot.load_full()) else { return };
            snapshot.keyring.held(&host).and_then(|held| snapshot.keyring.load(held));
        }
    })?;
    Ok(sender)
}

impl Keyring {
    pub(crate) fn put(&mut self, object: &Kind) -> Result<(), Box<dyn Error>> {
        match object {
            Kind::Certificate(certificate) => {
                let loaded = certificate.load()?;
                let not_after_ms = Leaf::parse(&loaded.cert[0])?.not_after_ms;
                self.own.insert(object.key(), (loaded, not_after_ms));
            }
            Kind::Held(held) => {
                let unparsed = Held {
                    project: held.project.as_str().into(),
                    not_after_ms: held.not_after_ms,
                    leaf: held.leaf[..].into(),
                    chain: held.chain.as_str().into(),
                    key_pem: Hidden::text(&held.key).into(),
                    loaded: OnceLock::new(),
                };
                self.held.insert(held.host.as_str().into(), Arc::new(unparsed));
            }
            Kind::Chain(chain) => {
                self.chains
                    .insert(chain.id.as_str().into(), chain.certificates.iter().cloned().map(Into::into).collect());
            }
            Kind::Challenge(it) => {
                drop(self.challenges.insert(it.host.as_str().into(), it.key_authorization.as_str().into()));
            }
            Kind::TicketKey(key) => Arc::make_mut(&mut self.tickets).put(key)?,
            Kind::Issuer(issuer) if issuer.name == Issuer::ROUTES => self.mint = Some(Arc::new(Mint::new(issuer)?)),
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        match key.named() {
            Named::Certificate { .. } => drop(self.own.remove(key)),
            Named::Held { host } => drop(self.held.remove(host)),
            Named::Chain { id } => drop(self.chains.remove(id)),
            Named::Challenge { host } => drop(self.challenges.remove(host)),
            Named::TicketKey => Arc::make_mut(&mut self.tickets).remove(key),
            _ => {}
        }
    }

    pub(crate) fn own(&self, key: &Key) -> Option<&(Arc<CertifiedKey>, u64)> {
        self.own.get(key)
    }

    pub(crate) fn held(&self, host: &str) -> Option<&Held> {
        self.held.get(host).map(Arc::as_ref)
    }

    pub(crate) fn held_hosts(&self) -> impl ExactSizeIterator<Item = &str> {
        self.held.keys().map(Arc::as_ref)
    }

    pub(crate) fn load(&self, held: &Held) -> Option<Arc<CertifiedKey>> {
        let load = || {
            let above = self.chains.get(&*held.chain).into_iter().flat_map(|chain| chain.iter().cloned());
            let chain = [held.leaf.to_vec().into()].into_iter().chain(above).collect();
            Some(Arc::new(CertifiedKey::new(chain, signing_key(&held.key_pem).ok()?)))
        };
        // Not `get_or_init`, in which a handshake would wait for the thread of lowest priority.
        held.loaded.get().cloned().unwrap_or_else(|| {
            let loaded = load();
            let _ = held.loaded.set(loaded.clone());
            loaded
        })
    }

    pub(crate) fn challenge(&self, host: &str) -> Option<&str> {
        self.challenges.get(host).map(Arc::as_ref)
    }
}
