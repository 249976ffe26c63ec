//! Keys and certificates: the cluster's issuers, this node's identity, and sealing.

mod authority;
mod credentials;
mod enrol;
pub(crate) mod recovery;
mod seal;
pub(crate) mod vault;

pub(crate) use self::authority::{certify, public_key};
pub use self::credentials::Credentials;
pub use self::enrol::{Enrolment, enrol};
pub(crate) use self::enrol::{enrol_restored, keep_renewed};
pub(crate) use self::seal::Seal;

#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error(transparent)]
    Make(#[from] rcgen::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("a certificate of the cluster {0}")]
    Certificate(#[from] zarpa_proto::certificate::CertificateError),
    #[error("this node's data key does not open the cluster's keys")]
    Seal,
    #[error("the identity is incomplete")]
    Incomplete,
}

impl From<PkiError> for tonic::Status {
    fn from(error: PkiError) -> Self {
        Self::internal(error.to_string())
    }
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random generator");
    bytes
}

/// For what must never be named alike, in a path or a tag.
pub(crate) fn random_id() -> String {
    zarpa_proto::certificate::hex(&random::<12>())
}
