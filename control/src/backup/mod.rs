//! A backup: one line that names the format, a `BackupHeader` after its length, and the whole state, encrypted.
//!
//! The cipher's tag covers all three, so a backup that was cut or altered anywhere does not open.

mod restore;
mod shelf;

use prost::Message;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{BackupHeader, Delta};

pub(crate) use self::restore::PAUSED;
pub use self::restore::restore;
pub use self::shelf::Shelf;
use crate::pki::{Seal, recovery};
use crate::state::State;

const KIND: &[u8] = b"zarpa backup ";
const FORMAT: &[u8] = b"1\n";

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is not a backup of a cluster")]
    Foreign,
    #[error("it is from a newer version: run a newer zctl")]
    Newer,
    #[error("it has been cut short or altered")]
    Damaged,
    #[error("that is not the recovery passphrase that it was made under, or its header has been altered")]
    Passphrase,
    #[error("{0}")]
    Shelf(String),
}

impl From<BackupError> for tonic::Status {
    fn from(error: BackupError) -> Self {
        Self::failed_precondition(error.to_string())
    }
}

/// One that has been found whole.
pub struct Opened {
    pub header: BackupHeader,
    seal: Seal,
    state: State,
}

fn cipher(seal: &Seal) -> Seal {
    Seal::new(&seal.derive(b"backup")).expect("a derived secret is as long as a key")
}

pub(crate) fn pack(header: &BackupHeader, state: &State, seal: &Seal) -> Vec<u8> {
    let (front, mut content) = ([KIND, FORMAT, &header.encode_length_delimited_to_vec()].concat(), state.everything());
    content.put.retain(|object| object.kind.as_ref().is_some_and(|it| !it.key().as_str().starts_with(Key::STAGED)));
    [&front[..], &cipher(seal).encrypt(&front, content.encode_to_vec())].concat()
}

/// It takes long.
pub fn open(bytes: Vec<u8>, passphrase: &str) -> Result<Opened, BackupError> {
    unpack(bytes, |header| recovery::unwrap(header.recovery.as_ref()?, passphrase))
}

pub(crate) fn unpack(
    mut bytes: Vec<u8>,
    key: impl FnOnce(&BackupHeader) -> Option<Seal>,
) -> Result<Opened, BackupError> {
    let mut rest =
        bytes.strip_prefix(KIND).ok_or(BackupError::Foreign)?.strip_prefix(FORMAT).ok_or(BackupError::Newer)?;
    let header = BackupHeader::decode_length_delimited(&mut rest).map_err(|_| BackupError::Damaged)?;
    let (seal, front) = (key(&header).ok_or(BackupError::Passphrase)?, bytes.len() - rest.len());
    let (front, sealed) = bytes.split_at_mut(front);
    let content = cipher(&seal).decrypt(front, sealed).map_err(|_| BackupError::Damaged)?;
    let content = Delta::decode(content).ok().filter(|it| it.put.iter().all(|object| object.kind.is_some()));
    let mut state = State::default();
    state.apply(&content.ok_or(BackupError::Newer)?);
    Ok(Opened { header, seal, state })
}
