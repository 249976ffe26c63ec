//! A client's connection to the edge.

use std::net::SocketAddr;

use bytes::Bytes;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::message::{Head, Http1, Io, Protocol, Reader, Side, Writer};
use super::{pki, soon};

pub(crate) struct Client {
    connection: Connection,
    /// The one that the edge showed.
    pub(crate) certificate: Option<CertificateDer<'static>>,
}

enum Connection {
    H1(Http1),
    H2(h2::client::SendRequest<Bytes>),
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
        let name = name.to_owned().try_into().unwrap();
        let tls = pki::connector(roots, protocol).connect(name, dial(address).await).await?;
        let certificate = tls.get_ref().1.peer_certificates().map(|chain| chain[0].clone());
        Ok(Self { certificate, ..Self::over(Box::new(tls), protocol).await })
    }

    async fn over(io: Box<dyn Io>, protocol: Protocol) -> Self {
        let connection = match protocol {
            Protocol::H1 => Connection::H1(Http1::new(io)),
            Protocol::H2 => {
                let (sender, connection) = h2::client::Builder::new()
                    .initial_connection_window_size(1 << 24)
                    .initial_window_size(1 << 20)
                    .handshake(io)
                    .await
                    .unwrap();
                tokio::spawn(connection);
                Connection::H2(sender)
            }
        };
        Self { connection, certificate: None }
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
                let uri =
                    http::Uri::builder().scheme("http").authority(head.all("host")[0]).path_and_query(&*head.target);
                let mut request =
                    http::Request::builder().method(&*head.method).uri(uri.build().unwrap()).body(()).unwrap();
                *request.headers_mut() = head.to_map();
                let (response, body) = sender.clone().ready().await.ok()?.send_request(request, !head.has_body).ok()?;
                Side::new(Reader::H2Awaiting(response), Writer::H2(body))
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
