//! A client's connection to the edge.

use std::net::SocketAddr;

use bytes::Bytes;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::message::{Head, Http1, Io, Protocol, Reader, Side, Writer};
use super::namespace::within;
use super::quic::Quic;
use super::{PATIENCE, pki, soon};

pub(crate) struct Client {
    connection: Connection,
    /// The one that the edge showed.
    pub(crate) certificate: Option<CertificateDer<'static>>,
}

enum Connection {
    H1(Http1),
    H2(h2::client::SendRequest<Bytes>),
    H3(Quic),
}

/// A whole response.
#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) head: Head,
    pub(crate) body: String,
}

impl Reply {
    /// The status, and the error type in `Proxy-Status`.
    pub(crate) fn refusal(&self) -> (u16, &str) {
        let error = self
            .head
            .field("proxy-status")
            .and_then(|status| status.split("; ").find_map(|it| it.strip_prefix("error=")));
        (self.head.status, error.unwrap_or_default())
    }
}

async fn dial(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

/// From inside a network namespace.
pub(crate) fn connect(namespace: &str, address: SocketAddr) -> TcpStream {
    let stream = within(namespace, || std::net::TcpStream::connect_timeout(&address, PATIENCE)).unwrap();
    stream.set_nonblocking(true).and(stream.set_nodelay(true)).and(TcpStream::from_std(stream)).unwrap()
}

/// On a free port, on all addresses of a network namespace.
pub(crate) fn listen(namespace: &str) -> TcpListener {
    let listener = within(namespace, || std::net::TcpListener::bind("0.0.0.0:0")).unwrap();
    listener.set_nonblocking(true).and(TcpListener::from_std(listener)).unwrap()
}

impl Client {
    pub(crate) async fn plain(address: SocketAddr, protocol: Protocol) -> Self {
        Self::over(Box::new(dial(address).await), protocol).await
    }

    /// Verifies that the certificate is for `name`, from a root in `roots`.
    pub(crate) async fn secure(
        address: SocketAddr,
        protocol: Protocol,
        name: &str,
        roots: &str,
    ) -> std::io::Result<Self> {
        if protocol == Protocol::H3 {
            let quic = Quic::connect(address, name, roots).await?;
            return Ok(Self { certificate: quic.certificate(), connection: Connection::H3(quic) });
        }
        let name = name.to_owned().try_into().unwrap();
        let tls = pki::connector(roots, protocol).connect(name, dial(address).await).await?;
        let certificate = tls.get_ref().1.peer_certificates().map(|chain| chain[0].clone());
        Ok(Self { certificate, ..Self::over(Box::new(tls), protocol).await })
    }

    pub(crate) async fn over(io: Box<dyn Io>, protocol: Protocol) -> Self {
        Self::try_over(io, protocol).await.unwrap()
    }

    /// `None` if the connection is reset at once.
    pub(crate) async fn try_plain(address: SocketAddr, protocol: Protocol) -> Option<Self> {
        Self::try_over(Box::new(TcpStream::connect(address).await.ok()?), protocol).await.ok()
    }

    async fn try_over(io: Box<dyn Io>, protocol: Protocol) -> Result<Self, h2::Error> {
        let connection = match protocol {
            Protocol::H1 => Connection::H1(Http1::new(io)),
            Protocol::H3 => panic!("HTTP/3 has no stream of bytes under it"),
            Protocol::H2 => {
                let (sender, connection) = h2::client::Builder::new()
                    .initial_connection_window_size(1 << 24)
                    .initial_window_size(1 << 20)
                    .handshake(io)
                    .await?;
                tokio::spawn(connection);
                Connection::H2(sender)
            }
        };
        Ok(Self { connection, certificate: None })
    }

    pub(crate) fn quic(&self) -> &Quic {
        let Connection::H3(quic) = &self.connection else { panic!("not HTTP/3") };
        quic
    }

    /// Sends a head, and leaves the rest to the caller.
    pub(crate) async fn send(&self, head: Head) -> Side {
        self.try_send(head).await.expect("a usable connection")
    }

    pub(crate) async fn try_send(&self, head: Head) -> Option<Side> {
        let side = match &self.connection {
            Connection::H1(connection) => {
                let mut side = soon("the previous exchange", connection.next()).await?;
                side.writer.head(&head).await;
                side
            }
            Connection::H2(sender) => {
                let (response, body) =
                    sender.clone().ready().await.ok()?.send_request(head.to_request("http"), !head.has_body).ok()?;
                Side::new(Reader::H2Awaiting(response), Writer::H2(body))
            }
            Connection::H3(quic) => {
                let (mut body, response) =
                    quic.sender.clone().send_request(head.to_request("https")).await.ok()?.split();
                if !head.has_body {
                    let _ = body.finish().await;
                }
                Side::new(Reader::H3(response.into()), Writer::H3(body.into()))
            }
        };
        Some(Side { head, ..side })
    }

    /// A whole exchange, with an empty body if the request has one.
    pub(crate) async fn fetch(&self, head: Head) -> Reply {
        let mut side = self.send(head).await;
        if side.head.has_body {
            side.writer.finish("").await;
        }
        side.whole_reply().await
    }
}

impl Side {
    pub(crate) async fn whole_reply(&mut self) -> Reply {
        Reply { head: self.response().await, body: self.reader.rest().await.expect("a whole body") }
    }
}

/// Sends bytes, and returns all that comes back until the edge closes the connection.
pub(crate) async fn raw(address: SocketAddr, bytes: impl AsRef<[u8]>) -> String {
    let mut stream = dial(address).await;
    stream.write_all(bytes.as_ref()).await.unwrap();
    let mut answer = Vec::new();
    soon("the connection to be closed", stream.read_to_end(&mut answer)).await.unwrap();
    String::from_utf8_lossy(&answer).into_owned()
}
