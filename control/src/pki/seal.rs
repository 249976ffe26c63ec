//! Seals the private keys in the cluster's state with the data key, which only control nodes hold.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use zarpa_proto::v1::object::Kind;

use super::{PkiError, random};

pub(crate) struct Seal(LessSafeKey);

/// The two places where an object's key can stand: in the clear, and sealed.
fn key_of(object: &mut Kind) -> Option<(&mut String, &mut Vec<u8>)> {
    match object {
        Kind::Certificate(certificate) => Some((&mut certificate.key_pem, &mut certificate.sealed_key)),
        Kind::Issuer(issuer) => Some((&mut issuer.key_pem, &mut issuer.sealed_key)),
        _ => None,
    }
}

impl Seal {
    pub(crate) fn new(data_key: &[u8]) -> Result<Self, PkiError> {
        UnboundKey::new(&AES_256_GCM, data_key).map(LessSafeKey::new).map(Self).map_err(|_| PkiError::Seal)
    }

    /// The seal covers the object's name, so a sealed key can't be moved to another object.
    pub(crate) fn close(&self, object: &mut Kind) {
        let name = object.key();
        if let Some((clear, sealed)) = key_of(object).filter(|(clear, _)| !clear.is_empty()) {
            let (nonce, mut bytes) = (random::<NONCE_LEN>(), std::mem::take(clear).into_bytes());
            let closed = self.0.seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(name.as_str()),
                &mut bytes,
            );
            closed.expect("a key is far below the cipher's limit");
            *sealed = [&nonce[..], &bytes].concat();
        }
    }

    pub(crate) fn open(&self, object: &mut Kind) -> Result<(), PkiError> {
        let name = object.key();
        if let Some((clear, sealed)) = key_of(object) {
            let mut sealed = std::mem::take(sealed);
            let (nonce, bytes) = sealed.split_first_chunk_mut().ok_or(PkiError::Seal)?;
            let opened = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name.as_str()), bytes);
            *clear = String::from_utf8_lossy(opened.map_err(|_| PkiError::Seal)?).into_owned();
        }
        Ok(())
    }

    /// For a node that is not to have the key in any form.
    pub(crate) fn withhold(object: &mut Kind) {
        if let Some((_, sealed)) = key_of(object) {
            sealed.clear();
        }
    }
}
