//! How a cluster is recognised: by the certificates of its API and of its nodes.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};

use crate::certificate::sha256;
use crate::v1::{Issuer, Role};

/// Every API certificate has this name. A client knows a cluster by its CA, wherever it is reached.
pub const API_NAME: &str = "api.zarpa";
/// A handshake that names a host under this is between nodes.
pub const NODE_DOMAIN: &str = ".node.zarpa";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A node that does not answer a ping is given up on, however long a call may rightly take.
const PING_EVERY: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);

/// The SHA-256 of a cluster's root certificate.
pub type Fingerprint = [u8; 32];

/// What a node's certificate says. It is to be believed only once TLS has verified it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeCertificate {
    pub id: u64,
    pub name: String,
    pub role: Role,
    /// Its first and last second, since 1970.
    pub validity: (i64, i64),
}

impl NodeCertificate {
    /// The name by which other nodes dial the one with this id.
    pub fn server_name(id: u64) -> String {
        format!("n{id:016x}{NODE_DOMAIN}")
    }

    pub fn parse(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let names = &certificate.subject_alternative_name().ok()??.value.general_names;
        let x509_parser::extensions::GeneralName::DNSName(dns) = names.first()? else { return None };
        let subject = certificate.subject();
        let is_control = subject.iter_organizational_unit().next()?.as_str() == Ok(Role::Control.word());
        Some(Self {
            id: u64::from_str_radix(dns.strip_prefix('n')?.strip_suffix(NODE_DOMAIN)?, 16).ok()?,
            name: subject.iter_common_name().next()?.as_str().ok()?.to_owned(),
            role: if is_control { Role::Control } else { Role::Worker },
            validity: (certificate.validity().not_before.timestamp(), certificate.validity().not_after.timestamp()),
        })
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: OnceLock<Arc<CryptoProvider>> = OnceLock::new();
    PROVIDER.get_or_init(|| Arc::new(aws_lc_rs::default_provider())).clone()
}

/// Accepts a certificate from the API issuer of one cluster. The same root also stands above the
/// certificates of routes, whose issuer's key every edge holds, so the root alone proves too little.
#[derive(Debug)]
struct ApiVerifier(Fingerprint);

impl ServerCertVerifier for ApiVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let [issuer, root] = chain else { return Err(CertificateError::UnknownIssuer.into()) };
        let is_api = x509_parser::parse_x509_certificate(issuer).is_ok_and(|(_, issuer)| {
            let mut names = issuer.subject().iter_common_name().filter_map(|name| name.as_str().ok());
            names.next().and_then(|name| name.rsplit(' ').next()) == Some(Issuer::API)
        });
        if sha256(root) != self.0 || !is_api {
            return Err(CertificateError::UnknownIssuer.into());
        }
        let mut roots = RootCertStore::empty();
        roots.add(root.clone())?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        verifier.map_err(|_| CertificateError::UnknownIssuer)?.verify_server_cert(leaf, &chain[..1], name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}

pub fn endpoint() -> Endpoint {
    Endpoint::from_static("http://zarpa").http2_keep_alive_interval(PING_EVERY).keep_alive_timeout(PING_TIMEOUT)
}

/// Opens TLS for gRPC to `address`, which must show a certificate for `name`.
pub async fn dial(config: Arc<ClientConfig>, address: &str, name: &str) -> io::Result<TokioIo<TlsStream<TcpStream>>> {
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    let connect = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        TlsConnector::from(config).with_alpn(vec![b"h2".into()]).connect(name, stream).await
    };
    Ok(TokioIo::new(tokio::time::timeout(CONNECT_TIMEOUT, connect).await??))
}

/// A channel over a connection that is open already. It does not reconnect.
pub async fn channel_over<T>(connection: TokioIo<T>) -> io::Result<Channel>
where
    T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static,
{
    let mut connection = Some(connection);
    let once = tower::service_fn(move |_| {
        std::future::ready(connection.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
    });
    endpoint().connect_with_connector(once).await.map_err(io::Error::other)
}

/// Connects to the API of the cluster with this fingerprint. `InvalidData` means that it is another.
pub async fn connect_api(address: &str, cluster: Fingerprint) -> io::Result<Channel> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ApiVerifier(cluster)))
        .with_no_client_auth();
    match dial(config.into(), address, API_NAME).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Err(io::Error::new(error.kind(), format!("its certificate is not from the expected cluster CA ({error})")))
        }
        connection => channel_over(connection?).await,
    }
}
