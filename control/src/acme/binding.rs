//! The request for a new account with external account binding (RFC 8555, 7.3.4), which rustls-acme lacks.

use aws_lc_rs::error::Unspecified;
use aws_lc_rs::hmac;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use serde_json::{Value, json};

/// `binding` is the id that the CA gave out, and its key.
pub(super) fn new_account(
    key: &EcdsaKeyPair,
    url: &str,
    nonce: &str,
    contact: &str,
    binding: (&str, &[u8]),
) -> Result<String, Unspecified> {
    // An uncompressed point: a tag, and then the two coordinates.
    let (x, y) = key.public_key().as_ref()[1..].split_at(32);
    let jwk = json!({ "crv": "P-256", "kty": "EC", "x": BASE64.encode(x), "y": BASE64.encode(y) });
    let mac = |input: &[u8]| Ok(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, binding.1), input));
    let bound = signed(&json!({ "alg": "HS256", "kid": binding.0, "url": url }), &jwk, mac)?;
    let payload = json!({ "termsOfServiceAgreed": true, "contact": [contact], "externalAccountBinding": bound });
    let header = json!({ "alg": "ES256", "jwk": jwk, "nonce": nonce, "url": url });
    Ok(signed(&header, &payload, |input| key.sign(&SystemRandom::new(), input))?.to_string())
}

fn signed<S: AsRef<[u8]>>(
    header: &Value,
    payload: &Value,
    sign: impl FnOnce(&[u8]) -> Result<S, Unspecified>,
) -> Result<Value, Unspecified> {
    let [protected, payload] = [header, payload].map(|part| BASE64.encode(part.to_string()));
    let signature = BASE64.encode(sign(format!("{protected}.{payload}").as_bytes())?);
    Ok(json!({ "protected": protected, "payload": payload, "signature": signature }))
}
