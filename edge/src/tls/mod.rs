//! TLS towards clients: the handshake, with a certificate chosen by the name in it.

mod any_client;
mod hello;
mod keyring;
mod mint;
mod on_demand;
mod quic;
mod tickets;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::server::{
    NoServerSessionStorage, ProducesTickets, ResolvesServerCertUsingSni, ServerSessionMemoryCache, WebPkiClientVerifier,
};
use rustls::sign::SingleCertAndKey;
use tokio::io::AsyncWriteExt;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::{StartHandshake, TlsStream};
use zarpa_kernel::tcp::Tcp;
use zarpa_proto::protocol::{CHALLENGE_PROTOCOL, GATEWAY_PROTOCOLS, STREAM_PROTOCOL};
use zarpa_proto::trust::provider;

use self::any_client::AnyClient;
pub(crate) use self::hello::read_hello;
pub(crate) use self::keyring::{Held, Keyring, parse_in_background};
pub(crate) use self::on_demand::OnDemand;
use crate::Shared;
use crate::route::Choice;
use crate::settings::Member;

/// For TLS 1.2 clients that resume by session id rather than by ticket.
const MAX_SESSIONS: usize = 4096;

/// Shared by all threads, so that a session begun on one resumes on any.
pub(crate) struct Acceptor {
    /// Complete but for the certificate. Its own ticket keys serve while the cluster's are out of date.
    template: ServerConfig,
    /// The same for a host that wants client certificates. It resumes no session, which may have had none.
    asking: ServerConfig,
    gateway: Option<TlsAcceptor>,
}

pub(crate) struct Accepted {
    pub(crate) tls: TlsStream<Tcp>,
    /// For its certificate.
    pub(crate) has_asked: bool,
}

impl Acceptor {
    pub(crate) fn new(member: Option<&Member>) -> Result<Self, rustls::Error> {
        let with_clients = |clients| {
            let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
            let mut config = builder
                .with_client_cert_verifier(clients)
                .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
            Ok::<_, rustls::Error>(config)
        };
        let (mut template, mut asking) =
            (with_clients(WebPkiClientVerifier::no_client_auth())?, with_clients(Arc::new(AnyClient))?);
        asking.session_storage = Arc::new(NoServerSessionStorage {});
        template.ticketer = aws_lc_rs::Ticketer::new()?;
        template.session_storage = ServerSessionMemoryCache::new(MAX_SESSIONS);
        let gateway = member.map(|member| {
            let mut config = ServerConfig::clone(&member.for_nodes);
            config.alpn_protocols = GATEWAY_PROTOCOLS.into_iter().chain([STREAM_PROTOCOL]).map(Vec::from).collect();
            TlsAcceptor::from(Arc::new(config))
        });
        Ok(Self { template, asking, gateway })
    }

    /// Succeeds only for a client with a node's certificate.
    pub(crate) async fn accept_node(&self, stream: Tcp) -> io::Result<TlsStream<Tcp>> {
        self.gateway.as_ref().ok_or(io::ErrorKind::Unsupported)?.accept(stream).await
    }

    /// A CA's validation ends with the handshake, and gives `None`.
    pub(crate) async fn accept(
        &self,
        hello: rustls::server::Accepted,
        stream: Tcp,
        name: Option<&str>,
        local: IpAddr,
        shared: &Shared,
    ) -> io::Result<Option<Accepted>> {
        let start = StartHandshake::from_parts(hello, stream);
        let is_validation = start.client_hello().alpn().is_some_and(|offered| offered.eq([CHALLENGE_PROTOCOL]));
        let has_asked = !is_validation && shared.snapshot.load().wants_certificate(name, local);
        let mut config = if has_asked { &self.asking } else { &self.template }.clone();
        let choice = {
            let snapshot = shared.snapshot.load();
            if snapshot.keyring.tickets.enabled() && !has_asked {
                config.ticketer = snapshot.keyring.tickets.clone();
            }
            match name {
                Some(name) if is_validation => {
                    config.alpn_protocols = vec![CHALLENGE_PROTOCOL.into()];
                    Choice::Ready(snapshot.keyring.challenge(name).and_then(|answer| mint::proof(name, answer)))
                }
                name => snapshot.certificate(name, local),
            }
        };
        let certificate = match choice {
            Choice::Ready(certificate) => certificate,
            Choice::Ask(app, path) => shared.on_demand.obtain(shared, name.unwrap_or_default(), &app, &path).await,
        };
        // Without a certificate the template's own resolver fails the handshake, with an alert.
        if let Some(certificate) = certificate {
            config.cert_resolver = Arc::new(SingleCertAndKey::from(certificate));
        }
        let mut tls = start.into_stream(Arc::new(config)).await?;
        if is_validation {
            let _ = tls.shutdown().await;
            return Ok(None);
        }
        Ok(Some(Accepted { tls, has_asked }))
    }
}
