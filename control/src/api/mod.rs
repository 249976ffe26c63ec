//! The API: gRPC and REST, on the node's socket and on its TLS port. Every call passes `gate`.

mod control;
mod gate;
mod members;
mod openapi;
mod policy;
mod rest;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use zarpa_proto::trust::{GATEWAY_PROTOCOLS, NODE_DOMAIN, NodeCertificate};

pub(crate) use self::gate::REMOVED;
use self::gate::{Gate, Origin};
pub(crate) use self::policy::Rank;
use crate::{Control, StartError};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HELLO: usize = 16 << 10;
/// Nodes are not counted, so users can't crowd raft out.
const MAX_USER_CONNECTIONS: usize = 1024;
const PING_EVERY: Duration = Duration::from_secs(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn serve(control: &Arc<Control>, socket: UnixListener, port: Option<TcpListener>) -> Result<(), StartError> {
    let gate = Arc::new(Gate::new(control.clone())?);
    let for_socket = gate.clone();
    tokio::spawn(async move {
        loop {
            match socket.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(serve_connection(for_socket.clone(), Origin::Socket, stream))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    let (Some(port), users) = (port, Arc::new(Semaphore::new(MAX_USER_CONNECTIONS))) else { return Ok(()) };
    tokio::spawn(async move {
        loop {
            match port.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(open(gate.clone(), users.clone(), stream))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    });
    Ok(())
}

enum Wanted {
    Api,
    Node,
    Gateway,
}

async fn open(gate: Arc<Gate>, users: Arc<Semaphore>, stream: TcpStream) -> io::Result<()> {
    let credentials = &gate.control.credentials;
    let (config, _permit) = match timeout(HANDSHAKE_TIMEOUT, peek_hello(&stream)).await?? {
        Wanted::Gateway => return stream.into_std().map(|stream| gate.control.edge.adopt(stream)),
        Wanted::Node => (&credentials.for_nodes, None),
        Wanted::Api => (&credentials.for_users, Some(users.try_acquire().map_err(io::Error::other)?)),
    };
    let tls = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config.clone()).accept(stream)).await??;
    let origin = match tls.get_ref().1.peer_certificates() {
        Some([certificate, ..]) => Origin::Node(NodeCertificate::parse(certificate).ok_or(io::ErrorKind::InvalidData)?),
        _ => Origin::User,
    };
    serve_connection(gate.clone(), origin, tls).await;
    Ok(())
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
        return Ok(
            if hello.alpn().into_iter().flatten().any(|name| GATEWAY_PROTOCOLS.map(str::as_bytes).contains(&name)) {
                Wanted::Gateway
            } else if hello.server_name().is_some_and(|name| name.ends_with(NODE_DOMAIN)) {
                Wanted::Node
            } else {
                Wanted::Api
            },
        );
    }
}

async fn serve_connection(
    gate: Arc<Gate>,
    origin: Origin,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let (gate, origin, request) = (gate.clone(), origin.clone(), request.map(tonic::body::Body::new));
        async move {
            // A route whose upstream is this socket would hand its rights to the public.
            let origin = if request.headers().contains_key("x-forwarded-for") && matches!(origin, Origin::Socket) {
                Origin::User
            } else {
                origin
            };
            let kind = request.headers().get(http::header::CONTENT_TYPE);
            let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
            Ok::<_, Infallible>(if is_grpc {
                gate.call(&origin, request).await
            } else {
                rest::call(&gate, &origin, request).await
            })
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new());
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(PING_EVERY);
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}
