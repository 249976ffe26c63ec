//! Seals the private keys and secrets in the cluster's state with the data key, which only control nodes hold.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{hkdf, hmac};
use zarpa_proto::v1::object::Kind;

use super::{PkiError, random};

pub(crate) struct Seal {
    cipher: LessSafeKey,
    source: hmac::Key,
    data_key: Vec<u8>,
}

/// Each of an object's secrets, with the two places where it can stand: in the clear, and sealed.
fn secrets_of(object: &mut Kind) -> Vec<(&mut String, &mut Vec<u8>)> {
    let hidden = match object {
        Kind::Certificate(certificate) => return vec![(&mut certificate.key_pem, &mut certificate.sealed_key)],
        Kind::Issuer(issuer) => return vec![(&mut issuer.key_pem, &mut issuer.sealed_key)],
        Kind::Held(held) => vec![&mut held.key],
        Kind::TicketKey(key) => vec![&mut key.secret],
        Kind::Registry(registry) => vec![&mut registry.password],
        Kind::Secret(secret) => vec![&mut secret.value],
        Kind::Repository(repository) => vec![&mut repository.webhook_secret, &mut repository.credential],
        Kind::AlertChannel(channel) => vec![&mut channel.url, &mut channel.secret],
        Kind::BackupPlan(plan) => plan.destination.iter_mut().map(|it| &mut it.secret_key).collect(),
        Kind::Archive(archive) => archive.destination.iter_mut().map(|it| &mut it.secret_key).collect(),
        Kind::Account(account) => vec![&mut account.key],
        Kind::Issuance(issuance) => issuance.order.iter_mut().map(|order| &mut order.key).collect(),
        Kind::Acme(acme) => {
            let bindings = acme.primary.iter_mut().chain(&mut acme.fallback).map(|authority| &mut authority.eab_key);
            bindings.chain(acme.dns.iter_mut().map(|dns| &mut dns.tsig_secret)).collect()
        }
        _ => Vec::new(),
    };
    hidden.into_iter().flatten().map(|hidden| (&mut hidden.text, &mut hidden.sealed)).collect()
}

impl Seal {
    pub(crate) fn new(data_key: &[u8]) -> Result<Self, PkiError> {
        let cipher = UnboundKey::new(&AES_256_GCM, data_key).map(LessSafeKey::new).map_err(|_| PkiError::Seal)?;
        let source = hkdf::Salt::new(hkdf::HKDF_SHA256, b"zarpa derived secrets").extract(data_key);
        let source = source.expand(&[], hmac::HMAC_SHA256).map_err(|_| PkiError::Seal)?.into();
        Ok(Self { cipher, source, data_key: data_key.into() })
    }

    pub(crate) fn data_key(&self) -> Vec<u8> {
        self.data_key.clone()
    }

    /// The result opens only with the same `context`.
    pub(crate) fn encrypt(&self, context: &[u8], mut bytes: Vec<u8>) -> Vec<u8> {
        let nonce = random::<NONCE_LEN>();
        let closed =
            self.cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(context), &mut bytes);
        closed.expect("what fits in memory is below the cipher's limit");
        [&nonce[..], &bytes].concat()
    }

    pub(crate) fn decrypt<'a>(&self, context: &[u8], sealed: &'a mut [u8]) -> Result<&'a [u8], PkiError> {
        let (nonce, bytes) = sealed.split_first_chunk_mut().ok_or(PkiError::Seal)?;
        let opened = self.cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), bytes);
        Ok(opened.map_err(|_| PkiError::Seal)?)
    }

    /// 32 bytes that every control node gets from the same `input`, and nobody else.
    pub(crate) fn derive(&self, input: &[u8]) -> Vec<u8> {
        hmac::sign(&self.source, input).as_ref().into()
    }

    /// The seal covers the object's name, so a sealed key can't be moved to another object.
    pub(crate) fn close(&self, object: &mut Kind) {
        let name = object.key();
        for (clear, sealed) in secrets_of(object).into_iter().filter(|(clear, _)| !clear.is_empty()) {
            *sealed = self.encrypt(name.as_str().as_bytes(), std::mem::take(clear).into_bytes());
        }
    }

    pub(crate) fn open(&self, object: &mut Kind) -> Result<(), PkiError> {
        let name = object.key();
        for (clear, sealed) in secrets_of(object).into_iter().filter(|(_, sealed)| !sealed.is_empty()) {
            let mut sealed = std::mem::take(sealed);
            *clear = String::from_utf8_lossy(self.decrypt(name.as_str().as_bytes(), &mut sealed)?).into_owned();
        }
        Ok(())
    }

    /// A copy of `object`, with its secrets in the clear.
    pub(crate) fn opened(&self, object: &Kind) -> Result<Kind, PkiError> {
        let mut object = object.clone();
        self.open(&mut object).map(|()| object)
    }

    pub(crate) fn is_closed(object: &mut Kind) -> bool {
        secrets_of(object).iter().any(|(_, sealed)| !sealed.is_empty())
    }

    pub(crate) fn is_open(object: &mut Kind) -> bool {
        secrets_of(object).iter().any(|(clear, _)| !clear.is_empty())
    }

    /// For a node that is not to have the key in any form.
    pub(crate) fn withhold(object: &mut Kind) {
        secrets_of(object).into_iter().for_each(|(_, sealed)| sealed.clear());
    }
}
