//! A new connection, up to the point where its protocol is known.

use std::future::poll_fn;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::Poll;

use tokio::io::ReadBuf;
use tokio::net::TcpStream;
use tokio::time::Instant;
use zarpa_proto::trust::{GATEWAY_PROTOCOLS, NodeCertificate};

use crate::deadline::Deadline;
use crate::listen::{Accepted, Port};
use crate::wire::{Socket, Wire};
use crate::worker::Worker;
use crate::{http1, http2};

/// The first byte of every TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;

/// What is known of a client for as long as its connection lasts.
pub(crate) struct Client {
    /// As text, since that is what every request needs.
    pub(crate) address: Box<str>,
    pub(crate) trusted: bool,
    pub(crate) secure: bool,
    /// The host that the TLS handshake named.
    pub(crate) server_name: Option<Box<str>>,
    /// At the gateway: the node whose edge this is.
    pub(crate) node: Option<Box<NodeCertificate>>,
}

enum Opening {
    Http1(Wire),
    Http2(Wire),
    PlainOnTlsPort(Wire),
}

pub(crate) async fn serve(worker: &Rc<Worker>, accepted: Accepted<TcpStream>) {
    let address = accepted.peer.ip().to_canonical();
    let mut client = Client {
        address: address.to_string().into(),
        trusted: is_trusted(worker, address),
        secure: accepted.port != Port::Http,
        node: None,
        server_name: None,
    };
    let due = Instant::now() + worker.limits().head_timeout;
    // Boxed, so that the state of a handshake is not carried by every connection for its whole life.
    let Some(opening) = Box::pin(open(worker, &mut client, accepted, due)).await else { return };
    match opening {
        Opening::Http1(wire) => http1::serve(worker, &client, wire, due).await,
        Opening::Http2(wire) => Box::pin(http2::serve(worker.clone(), client, wire, due)).await,
        Opening::PlainOnTlsPort(wire) => Box::pin(http1::refuse_plain_http(worker, &client, wire)).await,
    }
}

pub(crate) fn is_trusted(worker: &Worker, address: IpAddr) -> bool {
    worker.shared.settings.trusted_proxies.iter().any(|range| range.contains(&address))
}

async fn open(worker: &Worker, client: &mut Client, accepted: Accepted<TcpStream>, due: Instant) -> Option<Opening> {
    let Accepted { stream, port, .. } = accepted;
    let mut deadline = Deadline::default();
    let spoke = poll_fn(|cx| match stream.poll_read_ready(cx) {
        Poll::Ready(ready) => Poll::Ready(ready.ok()),
        Poll::Pending => deadline.poll(cx, worker.cut_short(due)).map(|()| None),
    });
    spoke.await?;
    if port == Port::Gateway {
        deadline.run(due, open_gateway(worker, client, stream)).await?
    } else if port == Port::Https {
        deadline.run(due, open_tls(worker, client, stream)).await?
    } else {
        // An unfinished start is left to HTTP/1, which answers 408.
        let mut wire = Wire::new(Socket::Tcp(stream));
        let is_http2 = deadline.run(due, starts_with_preface(&mut wire)).await.unwrap_or(Some(false))?;
        Some(if is_http2 { Opening::Http2(wire) } else { Opening::Http1(wire) })
    }
}

async fn starts_with_preface(wire: &mut Wire) -> Option<bool> {
    while wire.input.len() < http2::PREFACE.len() && http2::PREFACE.starts_with(&wire.input) {
        poll_fn(|cx| wire.poll_fill(cx)).await.ok().filter(|&read| read > 0)?;
    }
    Some(wire.input.starts_with(http2::PREFACE))
}

async fn open_gateway(worker: &Worker, client: &mut Client, stream: TcpStream) -> Option<Opening> {
    let tls = worker.shared.acceptor.accept_node(stream).await.ok()?;
    let session = tls.get_ref().1;
    client.node = Some(Box::new(NodeCertificate::parse(session.peer_certificates()?.first()?)?));
    // The first edge has replaced whatever its client claimed.
    client.trusted = true;
    let is_http2 = session.alpn_protocol() == Some(GATEWAY_PROTOCOLS[0].as_bytes());
    let wire = Wire::new(Socket::Tls(Box::new(tls.into())));
    Some(if is_http2 { Opening::Http2(wire) } else { Opening::Http1(wire) })
}

async fn open_tls(worker: &Worker, client: &mut Client, stream: TcpStream) -> Option<Opening> {
    let mut first = [0];
    poll_fn(|cx| stream.poll_peek(cx, &mut ReadBuf::new(&mut first))).await.ok().filter(|&read| read > 0)?;
    if first[0] != TLS_HANDSHAKE {
        return Some(Opening::PlainOnTlsPort(Wire::new(Socket::Tcp(stream))));
    }
    let accepted = worker.shared.acceptor.accept(stream, &worker.shared.snapshot).await;
    let (tls, server_name) = accepted.inspect_err(|_| worker.metrics().failed_handshakes.add(1)).ok()?;
    client.server_name = server_name;
    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    let wire = Wire::new(Socket::Tls(Box::new(tls.into())));
    Some(if is_http2 { Opening::Http2(wire) } else { Opening::Http1(wire) })
}
