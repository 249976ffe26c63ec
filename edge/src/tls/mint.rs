//! Certificates from the cluster CA, made by the edge when a handshake first needs one.
//!
//! So they cost nothing until they are used, cover wildcard and catch-all routes, and are renewed
//! with no help from the control plane.

use std::sync::Arc;

use quick_cache::sync::Cache;
use rcgen::{CertificateParams, CustomExtension, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose};
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::{CertifiedKey, SigningKey};
use time::{Duration, OffsetDateTime};
use zarpa_proto::certificate::{self, CertificateError};
use zarpa_proto::host;
use zarpa_proto::v1::Issuer;

/// A catch-all route lets clients choose the names.
const MAX_HELD: usize = 10_000;
const LIFETIME: Duration = Duration::days(30);
const RENEW_AFTER: Duration = Duration::days(10);
/// For clients whose clocks are behind.
const BACKDATE: Duration = Duration::hours(1);
const MAX_COMMON_NAME: usize = 64;

pub(crate) struct Mint {
    issuer: rcgen::Issuer<'static, KeyPair>,
    issuer_chain: Vec<CertificateDer<'static>>,
    /// One key serves every name, and never leaves this process.
    key: KeyPair,
    signer: Arc<dyn SigningKey>,
    held: Cache<String, (Arc<CertifiedKey>, OffsetDateTime), quick_cache::UnitWeighter, foldhash::quality::RandomState>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum MintError {
    #[error(transparent)]
    Make(#[from] rcgen::Error),
    #[error(transparent)]
    Key(#[from] rustls::Error),
    #[error("the issuer {0}")]
    Issuer(#[from] CertificateError),
}

impl Mint {
    pub(crate) fn new(issuer: &Issuer) -> Result<Self, MintError> {
        let key = KeyPair::generate()?;
        Ok(Self {
            issuer: rcgen::Issuer::from_ca_cert_pem(&issuer.cert_pem, KeyPair::from_pem(&issuer.key_pem)?)?,
            issuer_chain: certificate::chain(&issuer.cert_pem)?,
            signer: any_supported_type(&PrivatePkcs8KeyDer::from(key.serialize_der()).into())?,
            key,
            held: Cache::with(256, MAX_HELD as u64, Default::default(), Default::default(), Default::default()),
        })
    }

    pub(crate) fn certificate(&self, host: &str) -> Option<Arc<CertifiedKey>> {
        let now = OffsetDateTime::now_utc();
        if let Some((certificate, made)) = self.held.get(host)
            && (made..made + RENEW_AFTER).contains(&now)
        {
            return Some(certificate);
        }
        let certificate = Arc::new(self.make(host, now).ok()?);
        self.held.insert(host.to_owned(), (certificate.clone(), now));
        Some(certificate)
    }

    fn make(&self, host: &str, now: OffsetDateTime) -> Result<CertifiedKey, rcgen::Error> {
        let name = host::ip_address(host).map_or_else(|| host.to_owned(), |ip| ip.to_string());
        let mut params = CertificateParams::new([name.clone()])?;
        let common_name = if name.len() <= MAX_COMMON_NAME { &name } else { "Zarpa route" };
        params.distinguished_name.push(DnType::CommonName, common_name);
        // The default serial is derived from the key, and browsers refuse one that is used twice.
        params.serial_number = Some((fastrand::u128(..) >> 2 | 1 << 126).to_be_bytes().to_vec().into());
        (params.not_before, params.not_after) = (now - BACKDATE, now + LIFETIME);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let leaf = params.signed_by(&self.key, &self.issuer)?.into();
        Ok(CertifiedKey::new([leaf].into_iter().chain(self.issuer_chain.clone()).collect(), self.signer.clone()))
    }
}

/// The certificate that answers a TLS-ALPN-01 challenge (RFC 8737).
pub(super) fn proof(host: &str, key_authorization: &str) -> Option<Arc<CertifiedKey>> {
    let (mut params, key) = (CertificateParams::new([host.to_owned()]).ok()?, KeyPair::generate().ok()?);
    params.custom_extensions =
        vec![CustomExtension::new_acme_identifier(&certificate::sha256(key_authorization.as_bytes()))];
    let signer = any_supported_type(&PrivatePkcs8KeyDer::from(key.serialize_der()).into()).ok()?;
    Some(Arc::new(CertifiedKey::new(vec![params.self_signed(&key).ok()?.into()], signer)))
}
