//! TLS towards clients: the handshake, with a certificate chosen by the name in it.

mod mint;

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::server::{ResolvesServerCertUsingSni, ServerSessionMemoryCache};
use rustls::sign::SingleCertAndKey;
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, TlsAcceptor};
use zarpa_proto::host;
use zarpa_proto::trust::{GATEWAY_PROTOCOLS, provider};

pub(crate) use self::mint::Mint;
use crate::route::Snapshot;
use crate::settings::Member;

/// For TLS 1.2 clients that resume by session id rather than by ticket.
const MAX_SESSIONS: usize = 4096;

/// Shared by all threads, so that a session begun on one resumes on any.
pub(crate) struct Acceptor {
    /// Complete but for the certificate.
    template: ServerConfig,
    gateway: Option<TlsAcceptor>,
}

impl Acceptor {
    pub(crate) fn new(member: Option<&Member>) -> Result<Self, rustls::Error> {
        let mut template = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
        template.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        template.ticketer = aws_lc_rs::Ticketer::new()?;
        template.session_storage = ServerSessionMemoryCache::new(MAX_SESSIONS);
        let gateway = member.map(|member| {
            let mut config = ServerConfig::clone(&member.for_nodes);
            config.alpn_protocols = GATEWAY_PROTOCOLS.map(Vec::from).into();
            TlsAcceptor::from(Arc::new(config))
        });
        Ok(Self { template, gateway })
    }

    /// Succeeds only for a client with a node's certificate.
    pub(crate) async fn accept_node(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.gateway.as_ref().ok_or(io::ErrorKind::Unsupported)?.accept(stream).await
    }

    /// Also returns the host that the client named.
    pub(crate) async fn accept(
        &self,
        stream: TcpStream,
        snapshot: &ArcSwap<Snapshot>,
    ) -> io::Result<(TlsStream<TcpStream>, Option<Box<str>>)> {
        let local = stream.local_addr()?.ip();
        let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await?;
        let name =
            start.client_hello().server_name().and_then(|name| host::from_authority(name.as_bytes())).map(Box::from);
        let mut config = self.template.clone();
        // Without a certificate the template's own resolver fails the handshake, with an alert.
        if let Some(certificate) = snapshot.load().certificate(name.as_deref(), local) {
            config.cert_resolver = Arc::new(SingleCertAndKey::from(certificate));
        }
        Ok((start.into_stream(Arc::new(config)).await?, name))
    }
}
