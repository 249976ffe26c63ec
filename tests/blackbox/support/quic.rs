//! The client's end of HTTP/3.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use quinn::crypto::rustls::QuicClientConfig;
use rustls::pki_types::CertificateDer;

use super::{Protocol, pki};

pub(crate) type Incoming = h3::client::RequestStream<h3_quinn::RecvStream, Bytes>;
pub(crate) type Outgoing = h3::client::RequestStream<h3_quinn::SendStream<Bytes>, Bytes>;

/// Closed when dropped.
pub(crate) struct Quic {
    pub(super) sender: h3::client::SendRequest<h3_quinn::OpenStreams, Bytes>,
    pub(crate) endpoint: quinn::Endpoint,
    pub(crate) connection: quinn::Connection,
}

impl Quic {
    pub(super) async fn connect(address: SocketAddr, name: &str, roots: &str) -> io::Result<Self> {
        let tls = QuicClientConfig::try_from(pki::connector(roots, Protocol::H3).config().clone()).unwrap();
        let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into())?;
        let connection = endpoint.connect_with(quinn::ClientConfig::new(Arc::new(tls)), address, name).unwrap().await?;
        let (mut driver, sender) = h3::client::new(h3_quinn::Connection::new(connection.clone())).await.unwrap();
        tokio::spawn(async move { driver.wait_idle().await });
        Ok(Self { sender, endpoint, connection })
    }

    pub(super) fn certificate(&self) -> Option<CertificateDer<'static>> {
        self.connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?.first().cloned()
    }
}
