//! The outside services that certificates take: a CA, and the DNS. Nothing here knows of the cluster.

mod binding;
mod ca;
mod dns;
pub(crate) mod http;
mod txt;

pub(crate) use self::ca::{
    Ca, CaError, LETS_ENCRYPT, LETS_ENCRYPT_STAGING, Progress, Proof, Session, Validation, Window, new_account_key,
};
pub(crate) use self::dns::{Dns, parse_server};
pub(crate) use self::txt::{Edit, TxtWriter, signer};
