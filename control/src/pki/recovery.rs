//! The data key under the recovery passphrase. Both ways take long, by design.

use argon2::{Algorithm, Argon2, Params, Version};
use zarpa_proto::v1::Recovery;

use super::{Seal, random};

/// RFC 9106's choice for when memory is short.
const MEMORY_KIB: u32 = 64 << 10;
const PASSES: u32 = 3;
/// A backup's header is read before anything vouches for it.
const MAX_MEMORY_KIB: u32 = 256 << 10;
const MAX_PASSES: u32 = 16;
const CONTEXT: &[u8] = b"recovery";
const LENGTHS: std::ops::RangeInclusive<usize> = 12..=1024;

fn wrapping(recovery: &Recovery, passphrase: &str) -> Option<Seal> {
    let params = Params::new(recovery.memory_kib.min(MAX_MEMORY_KIB), recovery.passes.min(MAX_PASSES), 1, None).ok()?;
    let (hasher, mut key) = (Argon2::new(Algorithm::Argon2id, Version::V0x13, params), [0; 32]);
    hasher.hash_password_into(passphrase.as_bytes(), &recovery.salt, &mut key).ok()?;
    Seal::new(&key).ok()
}

pub(crate) fn wrap(seal: &Seal, passphrase: &str) -> Result<Recovery, &'static str> {
    let blank =
        Recovery { salt: random::<16>().into(), memory_kib: MEMORY_KIB, passes: PASSES, wrapped_key: Vec::new() };
    let wrapping = LENGTHS.contains(&passphrase.chars().count()).then(|| wrapping(&blank, passphrase)).flatten();
    let wrapping = wrapping.ok_or("a recovery passphrase has from 12 to 1,024 characters")?;
    Ok(Recovery { wrapped_key: wrapping.encrypt(CONTEXT, seal.data_key()), ..blank })
}

/// `None` for a wrong passphrase.
pub(crate) fn unwrap(recovery: &Recovery, passphrase: &str) -> Option<Seal> {
    Seal::new(wrapping(recovery, passphrase)?.decrypt(CONTEXT, &mut recovery.wrapped_key.clone()).ok()?).ok()
}
