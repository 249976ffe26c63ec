//! Opens a connection to an upstream, in the protocol that it speaks.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::uri::Scheme;
use rustix::io::Errno;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, ToSocketAddrs, UdpSocket, UnixStream};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use zarpa_kernel::tcp::Tcp;
use zarpa_proto::protocol::STREAM_PROTOCOL;
use zarpa_proto::v1::Files;

use crate::answer::Refusal;
use crate::balance::{Address, Peer, Transport};
use crate::http2::Channel;
use crate::listen::KEEPALIVE;
use crate::wire::{Socket, Wire};

/// A node that crashes takes its mesh along, and resets nothing. So its connections end after this
/// long without an acknowledgement, which outlasts the mesh's move to another path.
const GATEWAY_SILENCE: Duration = Duration::from_secs(12);
const GATEWAY_KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(6)).with_interval(Duration::from_secs(2));
/// Before a gateway's API port is tried too. It allows for one lost SYN.
const MESH_HEAD_START: Duration = Duration::from_millis(1500);

pub(crate) enum Connected {
    Http1(Wire),
    Http2(Rc<Channel>),
    Files(Arc<Files>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Requests,
    /// It takes HTTP/1.1, the only version that can switch protocols.
    Upgrade,
    /// Bytes that are not looked at, and so come as `Connected::Http1`. They may go to another port than the peer's own.
    Stream(Option<u16>),
    /// Likewise, the datagrams of a flow, to a gateway.
    Flow,
}

#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub(crate) struct DialError {
    pub(crate) refusal: Refusal,
    /// For the operator; the client is told only the refusal.
    pub(crate) detail: String,
}

/// `header` is sent before all else.
pub(crate) async fn dial(peer: &Peer, purpose: Purpose, header: &[u8]) -> Result<Connected, DialError> {
    if let Address::Files(site) = &peer.address {
        return Ok(Connected::Files(site.clone()));
    }
    let port = if let Purpose::Stream(port) = purpose { port } else { None };
    peer.admit(port).map_err(DialError::of_fence)?;
    // Any other connection is one client's own, and may rightly stand still for long.
    let is_watched = peer.is_gateway && matches!(purpose, Purpose::Requests | Purpose::Flow);
    let mut usual = pin!(async { greet(peer, open(&peer.address, port, header, is_watched).await?, purpose).await });
    let Some(mesh) = peer.mesh.as_ref().filter(|mesh| !mesh.detour.is_empty()) else { return usual.await };
    let detour = async || {
        let connected = greet(peer, Socket::Tcp(connect(&*mesh.detour, is_watched).await?), purpose).await?;
        tracing::warn!("{peer} can't be reached over the mesh, so {} is used: does a firewall drop it?", mesh.detour);
        Ok::<_, DialError>(connected)
    };
    match timeout(MESH_HEAD_START, &mut usual).await {
        Ok(Ok(connected)) => Ok(connected),
        Ok(Err(error)) => detour().await.map_err(|_| error),
        Err(_) => tokio::select! {
            connected = usual => connected,
            Ok(connected) = detour() => Ok(connected),
        },
    }
}

/// A socket that hears only from the peer.
pub(crate) fn dial_datagrams(peer: &Peer, port: Option<u16>) -> Result<UdpSocket, DialError> {
    peer.admit(port).map_err(DialError::of_fence)?;
    let address = locate(&peer.address, port)?;
    let socket = socket2::Socket::new(socket2::Domain::for_address(address), socket2::Type::DGRAM.nonblocking(), None)?;
    socket.connect(&address.into())?;
    Ok(UdpSocket::from_std(socket.into())?)
}

pub(crate) fn locate(address: &Address, port: Option<u16>) -> Result<SocketAddr, Refusal> {
    let own = match address {
        Address::Ip(address) => Some(*address),
        Address::Instance(gate) => gate.address(),
        Address::Unix(_) | Address::Files(_) => None,
    };
    own.map(|own| SocketAddr::new(own.ip(), port.unwrap_or(own.port()))).ok_or(Refusal::ConnectionRefused)
}

async fn open(address: &Address, port: Option<u16>, header: &[u8], is_watched: bool) -> Result<Socket, DialError> {
    Ok(match address {
        Address::Unix(path) => {
            let mut stream = UnixStream::connect(path).await?;
            // The node's own socket gives its rights to whoever reaches it.
            if stream.peer_cred()?.pid() == Some(std::process::id().cast_signed()) {
                return Err(DialError {
                    refusal: Refusal::ConnectionRefused,
                    detail: "it is this node's own socket".to_owned(),
                });
            }
            stream.write_all(header).await?;
            Socket::Unix(stream)
        }
        _ => {
            let mut stream = connect(locate(address, port)?, is_watched).await?;
            stream.write_all(header).await?;
            Socket::Tcp(stream)
        }
    })
}

async fn greet(peer: &Peer, mut socket: Socket, purpose: Purpose) -> Result<Connected, DialError> {
    let mut http2 = (matches!(peer.transport, Transport::H2c) && purpose == Purpose::Requests).then_some(Scheme::HTTP);
    if let Transport::Tls { config, server_name, protocols } = &peer.transport
        && (peer.is_gateway || !matches!(purpose, Purpose::Stream(_)))
        && let Socket::Tcp(stream) = socket
    {
        let offered = match purpose {
            Purpose::Requests => &protocols[..],
            Purpose::Upgrade => &protocols[1..],
            Purpose::Stream(_) | Purpose::Flow => &[STREAM_PROTOCOL],
        };
        let offered = offered.iter().copied().map(Vec::from).collect();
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

async fn connect(address: impl ToSocketAddrs, is_watched: bool) -> io::Result<Tcp> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(if is_watched { &GATEWAY_KEEPALIVE } else { &KEEPALIVE })?;
    if is_watched {
        SockRef::from(&stream).set_tcp_user_timeout(Some(GATEWAY_SILENCE))?;
    }
    Tcp::from_tokio(stream)
}

impl DialError {
    fn of_fence(detail: String) -> Self {
        Self { refusal: Refusal::Prohibited, detail }
    }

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
