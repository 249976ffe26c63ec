//! Certificates for the tests' own ends of TLS.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use zarpa_proto::certificate;

use super::Protocol;

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Test CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for `name`, and its key.
    pub(crate) fn issue(&self, name: &str) -> [String; 2] {
        self.issue_for(name, -3600..90 * 86_400)
    }

    /// `seconds` counts from now.
    pub(crate) fn issue_for(&self, name: &str, seconds: std::ops::Range<i64>) -> [String; 2] {
        let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::new([name.to_owned()]).unwrap());
        let at = |seconds| time::OffsetDateTime::now_utc() + time::Duration::seconds(seconds);
        (params.not_before, params.not_after) = (at(seconds.start), at(seconds.end));
        [params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem()]
    }
}

fn alpn(protocol: Protocol) -> Vec<Vec<u8>> {
    vec![["http/1.1", "h2", "h3"][protocol as usize].into()]
}

pub(super) fn connector(roots: &str, protocol: Protocol) -> TlsConnector {
    let mut config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(certificate::roots(roots).unwrap())
        .with_no_client_auth();
    config.alpn_protocols = alpn(protocol);
    Arc::new(config).into()
}

pub(super) fn acceptor(pem: &str, protocol: Protocol) -> TlsAcceptor {
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(certificate::chain(pem).unwrap(), key)
        .unwrap();
    config.alpn_protocols = alpn(protocol);
    Arc::new(config).into()
}
