//! Opens a connection to an upstream, in the protocol that it speaks.

use std::io;
use std::rc::Rc;

use http::uri::Scheme;
use rustix::io::Errno;
use socket2::SockRef;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use crate::answer::Refusal;
use crate::balance::{Address, Peer, Transport};
use crate::http2::Channel;
use crate::listen::KEEPALIVE;
use crate::wire::{Socket, Wire};

pub(crate) enum Connected {
    Http1(Wire),
    Http2(Rc<Channel>),
}

#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub(crate) struct DialError {
    pub(crate) refusal: Refusal,
    /// For the operator; the client is told only the refusal.
    pub(crate) detail: String,
}

/// `for_upgrade` asks for HTTP/1.1, the only version that can switch protocols.
pub(crate) async fn dial(peer: &Peer, for_upgrade: bool) -> Result<Connected, DialError> {
    let mut socket = match &peer.address {
        Address::Unix(path) => Socket::Unix(UnixStream::connect(path).await?),
        Address::Ip(address) => {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
            Socket::Tcp(stream)
        }
    };
    let mut http2 = (matches!(peer.transport, Transport::H2c) && !for_upgrade).then_some(Scheme::HTTP);
    if let Transport::Tls { config, server_name, protocols } = &peer.transport
        && let Socket::Tcp(stream) = socket
    {
        let offered = protocols.iter().copied().skip(for_upgrade.into()).map(Vec::from).collect();
        let connector = TlsConnector::from(config.clone());
        let tls = connector
            .with_alpn(offered)
            .connect(server_name.clone(), stream)
            .await
            .map_err(|error| DialError::of_tls(&error))?;
        http2 = (tls.get_ref().1.alpn_protocol() == Some(protocols[0].as_bytes())).then_some(Scheme::HTTPS);
        socket = Socket::Tls(Box::new(tls.into()));
    }
    let wire = Wire::new(socket);
    let Some(scheme) = http2 else { return Ok(Connected::Http1(wire)) };
    let refused = |_| Refusal::UpstreamMalformed("the upstream does not speak HTTP/2").into();
    Channel::open(wire, scheme).await.map(Connected::Http2).map_err(refused)
}

impl DialError {
    fn of_tls(error: &io::Error) -> Self {
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        let untrusted = matches!(cause, Some(rustls::Error::InvalidCertificate(_)));
        let refusal = if untrusted { Refusal::UpstreamCertificate } else { Refusal::UpstreamTls };
        Self { refusal, detail: format!("TLS handshake: {error}") }
    }
}

impl From<Refusal> for DialError {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, detail: refusal.wording().details.to_owned() }
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        let refusal = match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => Refusal::Overloaded,
            // A Unix socket that is absent, or whose backlog is full.
            Some(Errno::CONNREFUSED | Errno::CONNRESET | Errno::NOENT | Errno::AGAIN) => Refusal::ConnectionRefused,
            Some(Errno::TIMEDOUT) => Refusal::ConnectTimeout,
            _ => Refusal::Unreachable,
        };
        Self { refusal, detail: error.to_string() }
    }
}
