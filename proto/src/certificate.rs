//! Users' certificates and keys: reading them from PEM, and checking that they belong together.

use std::fmt::Write;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::digest;
use rustls::RootCertStore;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SigningKey};

use crate::manifest::decode_text;
use crate::v1::Certificate;

/// Room for a whole bundle of public roots.
pub const MAX_PEM: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("holds no certificate in PEM form")]
    NoCertificate,
    #[error("holds a certificate that can't be parsed")]
    Malformed,
    #[error("holds no private key in PEM form")]
    NoKey,
    #[error("holds an encrypted key: decrypt it first, with `openssl pkey`")]
    EncryptedKey,
    #[error("holds a key of an unsupported kind: use RSA of 2048 bits or more, ECDSA or Ed25519")]
    UnsupportedKey,
    #[error("holds a key that does not match the certificate (in a chain, the site's own comes first)")]
    Mismatch,
    #[error("is larger than 1 MiB")]
    TooLarge,
    #[error("is not text: convert it to PEM, with `openssl x509` or `openssl pkey`")]
    NotText,
    #[error("can't be read: {0}")]
    Unreadable(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("{} {cause}", path.display())]
pub struct FileError {
    path: PathBuf,
    cause: CertificateError,
}

impl Certificate {
    /// A checked certificate with its id, from two files or from one that holds both halves.
    pub fn read(chain: &Path, key: &Path) -> Result<Self, FileError> {
        Self::new(&read_pem(chain)?, &read_pem(key)?).map_err(|cause| {
            let in_chain = matches!(cause, CertificateError::NoCertificate | CertificateError::Malformed);
            FileError { path: if in_chain { chain } else { key }.into(), cause }
        })
    }

    /// Keeps only the blocks that belong in each half, so that a chain never carries a key.
    pub fn new(chain_pem: &str, key_pem: &str) -> Result<Self, CertificateError> {
        if chain_pem.len().max(key_pem.len()) > MAX_PEM {
            return Err(CertificateError::TooLarge);
        }
        if key_pem.contains("ENCRYPTED PRIVATE KEY-----") || key_pem.contains("4,ENCRYPTED") {
            return Err(CertificateError::EncryptedKey);
        }
        let mut certificate = Self {
            id: String::new(),
            chain_pem: blocks(chain_pem, "CERTIFICATE"),
            key_pem: blocks(key_pem, "PRIVATE KEY"),
            sealed_key: Vec::new(),
        };
        let mut hash = digest::Context::new(&digest::SHA256);
        certificate.load()?.cert.iter().for_each(|der| hash.update(der));
        certificate.id = hex(hash.finish().as_ref());
        Ok(certificate)
    }

    /// In the form that rustls serves.
    pub fn load(&self) -> Result<Arc<CertifiedKey>, CertificateError> {
        let certified = CertifiedKey::new(chain(&self.chain_pem)?, signing_key(&self.key_pem)?);
        match certified.keys_match() {
            Ok(()) => Ok(Arc::new(certified)),
            Err(rustls::Error::InconsistentKeys(_)) => Err(CertificateError::Mismatch),
            Err(_) => Err(CertificateError::Malformed),
        }
    }

    /// What a route keeps of it.
    pub fn reference(&self) -> Self {
        Self { id: self.id.clone(), ..Self::default() }
    }
}

pub fn signing_key(pem: &str) -> Result<Arc<dyn SigningKey>, CertificateError> {
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| CertificateError::NoKey)?;
    any_supported_type(&key).map_err(|_| CertificateError::UnsupportedKey)
}

pub fn chain(pem: &str) -> Result<Vec<CertificateDer<'static>>, CertificateError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    match chain {
        Ok(chain) if chain.is_empty() => Err(CertificateError::NoCertificate),
        chain => chain.map_err(|_| CertificateError::Malformed),
    }
}

pub fn roots(pem: &str) -> Result<RootCertStore, CertificateError> {
    let mut roots = RootCertStore::empty();
    for der in chain(pem)? {
        roots.add(der).map_err(|_| CertificateError::Malformed)?;
    }
    Ok(roots)
}

pub fn read_pem(path: &Path) -> Result<String, FileError> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_PEM as u64 + 1).read_to_end(&mut bytes)?;
        if bytes.len() > MAX_PEM {
            return Err(CertificateError::TooLarge);
        }
        decode_text(bytes).map_err(|_| CertificateError::NotText)
    };
    read().map_err(|cause| FileError { path: path.into(), cause })
}

/// The PEM blocks whose label ends in `label`, without indentation or anything between them.
pub fn blocks(pem: &str, label: &str) -> String {
    let (mut kept, mut inside) = (String::new(), false);
    for line in pem.lines().map(str::trim).filter(|line| !line.is_empty()) {
        inside |= line.starts_with("-----BEGIN ") && line.trim_end_matches('-').ends_with(label);
        if inside {
            kept.extend([line, "\n"]);
        }
        inside &= !line.starts_with("-----END ");
    }
    kept
}

/// Its subject, as printable ASCII.
pub fn subject(der: &[u8]) -> Option<String> {
    Some(x509_parser::parse_x509_certificate(der).ok()?.1.subject().to_string().escape_default().to_string())
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest::digest(&digest::SHA256, bytes).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
