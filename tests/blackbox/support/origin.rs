//! An upstream that hands each request to the test.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

use super::message::{Head, Http1, Io, Protocol, Reader, Side, Writer};
use super::{pki, soon};

pub(crate) struct Origin {
    /// As a manifest names it.
    pub(crate) address: String,
    requests: mpsc::UnboundedReceiver<Side>,
    server: Server,
}

#[derive(Clone)]
struct Server {
    protocol: Protocol,
    idle_timeout: Duration,
    requests: mpsc::UnboundedSender<Side>,
    connections: Arc<AtomicUsize>,
}

impl Origin {
    fn new(address: String, protocol: Protocol, idle_timeout: Duration) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        Self {
            address,
            requests,
            server: Server { protocol, idle_timeout, requests: sender, connections: Arc::default() },
        }
    }

    pub(crate) async fn start(protocol: Protocol) -> Self {
        Self::bind("127.0.0.1:0", protocol).await
    }

    pub(crate) async fn bind(address: &str, protocol: Protocol) -> Self {
        Self::listen(address, protocol, None, Duration::MAX).await
    }

    /// `pem` holds the certificate and its key.
    pub(crate) async fn secure(protocol: Protocol, pem: &str) -> Self {
        Self::listen("127.0.0.1:0", protocol, Some(pki::acceptor(pem, protocol)), Duration::MAX).await
    }

    /// One that closes a connection once it has been idle for this long.
    pub(crate) async fn impatient(protocol: Protocol, idle_timeout: Duration) -> Self {
        Self::listen("127.0.0.1:0", protocol, None, idle_timeout).await
    }

    /// In a network namespace, where it is known by `ip`.
    pub(crate) fn within(namespace: &str, ip: &str) -> Self {
        let mut origin = Self::on(super::listen(namespace), Protocol::H1, None, Duration::MAX);
        origin.address = format!("{ip}:{}", origin.port());
        origin
    }

    async fn listen(address: &str, protocol: Protocol, tls: Option<TlsAcceptor>, idle_timeout: Duration) -> Self {
        Self::on(TcpListener::bind(address).await.unwrap(), protocol, tls, idle_timeout)
    }

    fn on(listener: TcpListener, protocol: Protocol, tls: Option<TlsAcceptor>, idle_timeout: Duration) -> Self {
        let origin = Self::new(listener.local_addr().unwrap().to_string(), protocol, idle_timeout);
        let server = origin.server.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let (server, tls) = (server.clone(), tls.clone());
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => server.serve(Box::new(tls.accept(stream).await.ok()?)).await,
                        None => server.serve(Box::new(stream)).await,
                    }
                });
            }
        });
        origin
    }

    pub(crate) fn unix(path: &Path, protocol: Protocol) -> Self {
        let listener = UnixListener::bind(path).unwrap();
        let origin = Self::new(format!("unix:{}", path.display()), protocol, Duration::MAX);
        let server = origin.server.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve(Box::new(stream)));
            }
        });
        origin
    }

    pub(crate) fn port(&self) -> u16 {
        self.address.parse::<SocketAddr>().unwrap().port()
    }

    /// The manifest's table for an app that has this upstream.
    pub(crate) fn app(&self, name: &str) -> String {
        let protocol = if self.server.protocol == Protocol::H2 { "h2c" } else { "http" };
        format!("[apps.{name}]\nupstreams = ['{}']\nprotocol = '{protocol}'\n", self.address)
    }

    pub(crate) async fn accept(&mut self) -> Side {
        soon("a request at the origin", self.requests.recv()).await.unwrap()
    }

    pub(crate) fn is_untouched(&self) -> bool {
        self.requests.is_empty()
    }

    pub(crate) fn connections(&self) -> usize {
        self.server.connections.load(Relaxed)
    }

    /// From now on `answer` gets each request, in a task of its own.
    pub(crate) fn serving<F: Future<Output = ()> + Send + 'static>(
        mut self,
        answer: impl Fn(Side) -> F + Send + 'static,
    ) -> Self {
        let mut requests = std::mem::replace(&mut self.requests, mpsc::unbounded_channel().1);
        tokio::spawn(async move {
            while let Some(side) = requests.recv().await {
                tokio::spawn(answer(side));
            }
        });
        self
    }

    /// From now on it answers each request with `name`.
    pub(crate) fn saying(self, name: &'static str) -> Self {
        self.serving(move |mut side| async move {
            if side.reader.rest().await.is_ok() {
                side.reply(200, name).await;
            }
        })
    }
}

impl Server {
    async fn serve(self, io: Box<dyn Io>) -> Option<()> {
        self.connections.fetch_add(1, Relaxed);
        if self.protocol == Protocol::H1 {
            let connection = Http1::new(io);
            loop {
                let mut side = connection.next().await?;
                side.head = tokio::time::timeout(self.idle_timeout, side.reader.head(false)).await.ok()??;
                self.requests.send(side).ok()?;
            }
        }
        let mut builder = h2::server::Builder::new();
        builder.initial_connection_window_size(1 << 24).initial_window_size(1 << 20).max_header_list_size(1 << 20);
        let mut connection = builder.handshake(io).await.ok()?;
        loop {
            let Ok(next) = tokio::time::timeout(self.idle_timeout, connection.accept()).await else {
                connection.graceful_shutdown();
                continue;
            };
            let (request, respond) = next?.ok()?;
            let (parts, body) = request.into_parts();
            let head = Head {
                method: parts.method.to_string(),
                target: parts.uri.path_and_query().unwrap().to_string(),
                has_body: !body.is_end_stream(),
                ..Head::from_map(&parts.headers).with("host", parts.uri.authority().unwrap())
            };
            self.requests.send(Side { head, reader: Reader::H2(body), writer: Writer::H2Awaiting(respond) }).ok()?;
        }
    }
}

/// A loopback port that no connection gets through to, for as long as this lives.
pub(crate) struct Unreachable {
    pub(crate) address: SocketAddr,
    sockets: Vec<Socket>,
}

impl Unreachable {
    pub(crate) fn refusing() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&"127.0.0.1:0".parse::<SocketAddr>().unwrap().into()).unwrap();
        Self { address: socket.local_addr().unwrap().as_socket().unwrap(), sockets: vec![socket] }
    }

    /// The kernel drops what is sent to a listener whose backlog is full.
    pub(crate) fn silent() -> Self {
        let mut port = Self::refusing();
        port.sockets[0].listen(0).unwrap();
        port.sockets.push(std::net::TcpStream::connect(port.address).unwrap().into());
        port
    }
}
