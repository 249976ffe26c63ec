//! How tokens, invitations and webhook secrets are spelled.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use prost::Message;

use crate::certificate::sha256;
use crate::trust::{Fingerprint, provider};
use crate::v1::Invitation;

const JOIN_PREFIX: &str = "zarpa-join-";
const INVITATION_PREFIX: &str = "zarpa-invite-";
const BEARER_PREFIX: &str = "zarpa-";

impl Invitation {
    /// For a node.
    pub fn to_token(&self) -> String {
        self.spell(JOIN_PREFIX)
    }

    pub fn from_token(token: &str) -> Option<Self> {
        Self::read(token, JOIN_PREFIX)
    }

    pub fn for_user(&self) -> String {
        self.spell(INVITATION_PREFIX)
    }

    pub fn of_user(text: &str) -> Option<Self> {
        Self::read(text, INVITATION_PREFIX)
    }

    fn spell(&self, prefix: &str) -> String {
        let mut bytes = self.encode_to_vec();
        bytes.extend(&sha256(&bytes)[..4]);
        format!("{prefix}{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    /// `None` also for one that was cut or mistyped.
    fn read(text: &str, prefix: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text.trim().strip_prefix(prefix)?).ok()?;
        let (content, check) = bytes.split_last_chunk::<4>()?;
        Self::decode(content).ok().filter(|_| sha256(content).starts_with(check))
    }
}

/// A new secret for signing webhooks, as Standard Webhooks spells one.
pub fn webhook_secret() -> Option<String> {
    let mut bytes = [0; 32];
    provider().secure_random.fill(&mut bytes).ok()?;
    Some(format!("whsec_{}", STANDARD.encode(bytes)))
}

/// A bearer token carries its cluster's fingerprint, so that it is never shown to another.
pub fn bearer_token(cluster: &Fingerprint, secret: &[u8]) -> String {
    format!("{BEARER_PREFIX}{}", URL_SAFE_NO_PAD.encode([cluster, secret].concat()))
}

pub fn bearer_fingerprint(token: &str) -> Option<Fingerprint> {
    URL_SAFE_NO_PAD.decode(token.strip_prefix(BEARER_PREFIX)?).ok()?.first_chunk().copied()
}
