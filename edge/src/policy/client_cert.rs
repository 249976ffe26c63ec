//! Client certificates. The handshake proves only that the client has the key: who may have signed is a policy's say.

use std::sync::Arc;

use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use zarpa_proto::certificate::{self, hex, sha256};
use zarpa_proto::trust::provider;

use crate::answer::Refusal;
use crate::connection::Client;
use crate::message::RequestHead;

pub(super) struct Issuers {
    /// The digest of the CAs.
    id: [u8; 32],
    verifier: Arc<dyn ClientCertVerifier>,
}

impl Issuers {
    /// `None` for no PEM at all.
    pub(super) fn new(pem: &str) -> Result<Option<Self>, String> {
        if pem.is_empty() {
            return Ok(None);
        }
        let roots = certificate::roots(pem).map_err(|cause| format!("the CA {cause}"))?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build();
        Ok(Some(Self { id: sha256(pem.as_bytes()), verifier: verifier.map_err(|error| error.to_string())? }))
    }

    pub(super) fn admit(&self, client: &Client, head: &mut RequestHead) -> Result<(), Refusal> {
        const REFUSED: Refusal = Refusal::Forbidden("this needs a client certificate from a trusted CA");
        // A connection on which none was asked for is older than the policy, or was opened for another host.
        let shown = client.shown.as_ref().ok_or(if client.secure { Refusal::Misdirected } else { REFUSED })?;
        let (leaf, chain) = shown.chain.split_first().ok_or(REFUSED)?;
        let mut verified = shown.verified.borrow_mut();
        if verified.as_ref().is_none_or(|(id, _)| *id != self.id) {
            self.verifier.verify_client_cert(leaf, chain, UnixTime::now()).map_err(|_| REFUSED)?;
            let subject = certificate::subject(leaf).ok_or(REFUSED)?;
            *verified = Some((self.id, format!("Hash={};Subject=\"{subject}\"", hex(&sha256(leaf)))));
        }
        verified.iter().for_each(|(_, described)| head.fields.set("X-Forwarded-Client-Cert", described));
        Ok(())
    }
}
