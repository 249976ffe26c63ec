//! The API: gRPC and REST, on the node's socket and on its TLS port. Every call passes `gate`.

mod apps;
mod attempt;
mod call;
mod control;
mod dashboard;
mod domains;
mod gate;
mod github;
mod inside;
mod intake;
mod members;
mod mesh;
mod openapi;
mod operations;
mod people;
mod policy;
mod records;
mod rest;
mod seats;
mod secrets;
mod volumes;

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::task::task_tracker::TaskTrackerToken;
use zarpa_proto::protocol::{GATEWAY_PROTOCOLS, RELAY_PROTOCOL, STREAM_PROTOCOL};
use zarpa_proto::trust::{NODE_DOMAIN, NodeCertificate};

pub(crate) use self::gate::REMOVED;
use self::gate::{Gate, Origin};
pub(crate) use self::rest::{DESCRIPTORS, to_json};
use self::seats::{Seat, Seats};
use crate::{Control, StartError};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 1024;
const MAX_HELLO: usize = 16 << 10;
const PING_EVERY: Duration = Duration::from_secs(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn serve(control: &Arc<Control>, socket: UnixListener, port: Option<TcpListener>) -> Result<(), StartError> {
    let gate = Arc::new(Gate::new(control.clone())?);
    let for_socket = gate.clone();
    let until_closing = || control.closing.clone();
    tokio::spawn(until_closing().run_until_cancelled_owned(async move {
        loop {
            match socket.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(serve_connection(
                    for_socket.clone(),
                    Origin::Socket,
                    Ipv4Addr::UNSPECIFIED.into(),
                    stream,
                ))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }));
    let (Some(port), seats) = (port, Seats::new(MAX_CONNECTIONS)) else { return Ok(()) };
    tokio::spawn(until_closing().run_until_cancelled_owned(async move {
        loop {
            match port.accept().await {
                Ok((stream, peer)) => drop(tokio::spawn(open(
                    gate.clone(),
                    seats.take(peer.ip()),
                    gate.control.handshakes.token(),
                    stream,
                ))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }));
    Ok(())
}

enum Wanted {
    /// Under this name, if any.
    Api(Option<String>),
    Node,
    Gateway,
    Relay,
}

/// Nodes give their seats back, so users can't crowd raft out.
async fn open(gate: Arc<Gate>, seat: Seat, shaking: TaskTrackerToken, stream: TcpStream) -> Option<()> {
    let (origin, tls) =
        seat.lost.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, shake_hands(&gate, stream))).await?.ok()??;
    drop(shaking);
    let from = seat.address;
    if let Origin::Node(_) = origin {
        drop(seat);
        serve_connection(gate, origin, from, tls).await;
        return Some(());
    }
    seat.lost.run_until_cancelled(serve_connection(gate, origin, from, tls)).await
}

/// `None` also for a connection that has gone to the gateway or the relay.
async fn shake_hands(gate: &Gate, stream: TcpStream) -> Option<(Origin, TlsStream<TcpStream>)> {
    let credentials = &gate.control.credentials;
    stream.set_nodelay(true).ok()?;
    let config = match peek_hello(&stream).await.ok()? {
        Wanted::Gateway => {
            gate.control.local.adopt(stream.into_std().ok()?);
            return None;
        }
        Wanted::Relay => {
            gate.control.local.mesh()?.adopt(stream.into_std().ok()?);
            return None;
        }
        Wanted::Node => credentials.for_nodes.clone(),
        Wanted::Api(name) => under_public_name(&gate.control, name).unwrap_or_else(|| credentials.for_users.clone()),
    };
    let tls = TlsAcceptor::from(config).accept(stream).await.ok()?;
    let origin = match tls.get_ref().1.peer_certificates() {
        Some([certificate, ..]) => Origin::Node(NodeCertificate::parse(certificate)?),
        _ => Origin::User,
    };
    Some((origin, tls))
}

/// The settings for a client that names the API's public name, once that has a certificate.
fn under_public_name(control: &Control, name: Option<String>) -> Option<Arc<ServerConfig>> {
    let certificate = control.local.held(&name.filter(|name| *name == control.served().cluster().api_name)?)?;
    let mut config = ServerConfig::clone(&control.credentials.for_users);
    config.cert_resolver = Arc::new(SingleCertAndKey::from(certificate));
    Some(config.into())
}

/// Reads the ClientHello without taking it, so that an edge thread can still do the handshake.
async fn peek_hello(stream: &TcpStream) -> io::Result<Wanted> {
    let mut buffer = vec![0; MAX_HELLO];
    loop {
        let length = Some(stream.peek(&mut buffer).await?).filter(|length| (1..MAX_HELLO).contains(length));
        let mut bytes = &buffer[..length.ok_or(io::ErrorKind::InvalidData)?];
        let mut acceptor = rustls::server::Acceptor::default();
        while acceptor.read_tls(&mut bytes)? > 0 {}
        let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? else {
            // A peek does not wait for more than there is.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let hello = accepted.client_hello();
        let offers = |protocol: &str| hello.alpn().into_iter().flatten().any(|name| name == protocol.as_bytes());
        return Ok(if GATEWAY_PROTOCOLS.into_iter().any(offers) || offers(STREAM_PROTOCOL) {
            Wanted::Gateway
        } else if offers(RELAY_PROTOCOL) {
            Wanted::Relay
        } else if hello.server_name().is_some_and(|name| name.ends_with(NODE_DOMAIN)) {
            Wanted::Node
        } else {
            Wanted::Api(hello.server_name().map(str::to_ascii_lowercase))
        });
    }
}

async fn serve_connection(
    gate: Arc<Gate>,
    origin: Origin,
    from: IpAddr,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let (gate, origin, request) = (gate.clone(), origin.clone(), request.map(tonic::body::Body::new));
        async move {
            // Another proxy whose upstream is this socket would hand its rights to the public.
            let origin = if request.headers().contains_key("x-forwarded-for") && matches!(origin, Origin::Socket) {
                Origin::User
            } else {
                origin
            };
            let kind = request.headers().get(http::header::CONTENT_TYPE);
            let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
            Ok::<_, Infallible>(match origin {
                _ if !is_grpc => rest::call(&gate, &origin, from, request).await,
                Origin::User => gate.call_from_outside(from, request).await,
                _ => gate.call(&origin, request).await,
            })
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(PING_EVERY);
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}
