//! Session tickets under the cluster's keys, so that a session begun on one node resumes on any.
//!
//! A ticket is the id of its key, a random nonce, and the sealed session.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::error::Unspecified;
use rustls::server::ProducesTickets;
use zarpa_proto::certificate::sha256;
use zarpa_proto::key::Key;
use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{Hidden, TicketKey};

/// What clients are told. A ticket is in fact good for as long as its key is.
const LIFETIME_SECONDS: u32 = 6 * 3600;

/// Oldest first.
#[derive(Clone, Default)]
pub(super) struct Tickets(Vec<Arc<Cipher>>);

struct Cipher {
    from_ms: u64,
    until_ms: u64,
    key: LessSafeKey,
}

impl Tickets {
    pub(super) fn put(&mut self, spec: &TicketKey) -> Result<(), Unspecified> {
        let secret = Some(Hidden::text(&spec.secret)).filter(|secret| !secret.is_empty()).ok_or(Unspecified)?;
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &sha256(secret.as_bytes()))?);
        self.0.retain(|cipher| cipher.from_ms != spec.from_ms);
        self.0.push(Arc::new(Cipher { from_ms: spec.from_ms, until_ms: spec.until_ms, key }));
        self.0.sort_by_key(|cipher| cipher.from_ms);
        Ok(())
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.0.retain(|cipher| Key::numbered(Key::TICKET_KEYS, cipher.from_ms) != *key);
    }

    /// There is none once the cluster has been unable to rotate its keys for too long.
    fn current(&self) -> Option<&Arc<Cipher>> {
        let now = now_ms();
        self.0.iter().rfind(|cipher| (cipher.from_ms..cipher.until_ms).contains(&now))
    }
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        self.current().is_some()
    }

    fn lifetime(&self) -> u32 {
        LIFETIME_SECONDS
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let (cipher, mut nonce, mut sealed) = (self.current()?, [0; NONCE_LEN], session.to_vec());
        aws_lc_rs::rand::fill(&mut nonce).ok()?;
        cipher.key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed).ok()?;
        Some([&cipher.from_ms.to_be_bytes()[..], &nonce, &sealed].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let (id, rest) = ticket.split_first_chunk()?;
        let (nonce, sealed) = rest.split_first_chunk()?;
        let cipher =
            self.0.iter().find(|cipher| cipher.from_ms == u64::from_be_bytes(*id) && now_ms() < cipher.until_ms)?;
        let mut sealed = sealed.to_vec();
        Some(cipher.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut sealed).ok()?.into())
    }
}

impl fmt::Debug for Tickets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|cipher| cipher.from_ms)).finish()
    }
}
