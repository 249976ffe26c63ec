//! A new connection, up to the point where its protocol is known.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use tokio::time::Instant;
use zarpa_kernel::tcp::Tcp;
use zarpa_proto::host;
use zarpa_proto::key::Key;
use zarpa_proto::protocol::{GATEWAY_PROTOCOLS, STREAM_PROTOCOL};
use zarpa_proto::trust::NodeCertificate;
use zarpa_proto::v1::Protocol;

use crate::deadline::Deadline;
use crate::listen::{Accepted, Port};
use crate::overload::Ticket;
use crate::proxy_protocol::{self, Ends};
use crate::stream::{self, Destination};
use crate::wire::{Socket, Wire};
use crate::worker::Worker;
use crate::{http1, http2, tls};

/// The first byte of every TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;
const EXCESS_PATIENCE: Duration = Duration::from_secs(2);

/// What is known of a client for as long as its connection lasts.
pub(crate) struct Client {
    pub(crate) ends: Ends,
    /// Its address as text, since that is what every request needs.
    pub(crate) address: Box<str>,
    pub(crate) trusted: bool,
    pub(crate) secure: bool,
    /// It is past a limit, and has been let in only to be told so.
    pub(crate) is_excess: bool,
    /// The host that the TLS handshake named.
    pub(crate) server_name: Option<Box<str>>,
    pub(crate) shown: Option<Box<Shown>>,
    /// At the gateway: the node whose edge this is.
    pub(crate) node: Option<Box<NodeCertificate>>,
    /// The app whose internal name it has dialled.
    pub(crate) app: Option<Key>,
}

/// What a client has answered when it was asked for a certificate, which may be none.
pub(crate) struct Shown {
    pub(crate) chain: Vec<CertificateDer<'static>>,
    /// The CAs that it last passed for, and how an app is told of it.
    pub(crate) verified: RefCell<Option<([u8; 32], String)>>,
}

enum Opening {
    Http1(Wire),
    Http2(Wire),
    PlainOnTlsPort(Wire),
    /// It is passed on unread.
    Stream(Wire, Box<Destination>),
    /// Another edge passes one on.
    Relayed(Wire),
}

impl Client {
    /// Before anything else is known.
    pub(crate) fn at(worker: &Worker, ends: Ends) -> Self {
        let (address, trusted) = (ends.source.ip().to_string().into(), is_trusted(worker, ends.source.ip()));
        Self {
            ends,
            address,
            trusted,
            secure: false,
            is_excess: false,
            server_name: None,
            shown: None,
            node: None,
            app: None,
        }
    }

    pub(crate) fn ip(&self) -> IpAddr {
        self.ends.source.ip()
    }
}

pub(crate) async fn serve(worker: &Rc<Worker>, accepted: Accepted) {
    // Boxed, so that the state of a handshake is not carried by every connection for its whole life.
    let admitted = Box::pin(async {
        let mut due = Instant::now() + worker.limits().head_timeout;
        let (client, opening, ticket) = admit(worker, accepted, &mut due).await?;
        Some((speak(worker, client, opening, due), ticket))
    });
    if let Some((conversation, _ticket)) = admitted.await {
        conversation.await;
    }
}

/// Boxed, so that a connection holds the state of its own protocol and no other's.
fn speak(
    worker: &Rc<Worker>,
    client: Client,
    opening: Opening,
    due: Instant,
) -> Pin<Box<dyn Future<Output = ()> + '_>> {
    match opening {
        Opening::Http1(wire) => Box::pin(http1::serve(worker, client, wire, due)),
        Opening::Http2(wire) => Box::pin(http2::serve(worker.clone(), client, wire, due)),
        Opening::PlainOnTlsPort(wire) => Box::pin(async move { http1::refuse_plain_http(worker, &client, wire).await }),
        Opening::Stream(wire, _) if client.is_excess => Box::pin(async { wire.reset() }),
        Opening::Stream(wire, to) => Box::pin(async move { stream::serve(worker, &client, wire, *to).await }),
        Opening::Relayed(wire) => Box::pin(async move { _ = stream::serve_relayed(worker, &client, wire, due).await }),
    }
}

pub(crate) fn is_trusted(worker: &Worker, address: IpAddr) -> bool {
    worker.shared.settings.trusted_proxies.iter().any(|range| range.contains(&address))
}

/// Finds out who the client is, and whether there is room for it.
async fn admit(worker: &Worker, accepted: Accepted, due: &mut Instant) -> Option<(Client, Opening, Option<Ticket>)> {
    let Accepted { stream, peer, port } = accepted;
    let (local, mut wire) = (stream.local_addr().ok()?, Wire::new(Socket::Tcp(Tcp::new(stream).ok()?)));
    let (mut ends, mut deadline, mut ticket) = (Ends::new(peer, local), Deadline::default(), None);
    if !matches!(port, Port::Gateway | Port::Internal(_)) {
        if worker.shared.settings.proxy_protocol.iter().any(|range| range.contains(&ends.source.ip())) {
            let told = deadline.run(*due, proxy_protocol::read(&mut wire, ends)).await.flatten();
            ends = told.or_else(|| {
                worker.metrics().bad_proxy_headers.add(1);
                None
            })?;
        }
        ticket = worker.admit(ends.source.ip());
        if ticket.is_none() {
            wire.reset();
            return None;
        }
    }
    let mut client = Client {
        secure: matches!(port, Port::Https | Port::Gateway),
        is_excess: ticket.as_ref().is_some_and(|ticket| ticket.is_excess),
        app: if let Port::Internal(app) = &port { Some(app.clone()) } else { None },
        ..Client::at(worker, ends)
    };
    if client.is_excess {
        *due = (*due).min(Instant::now() + EXCESS_PATIENCE);
    }
    let opening = open(worker, &mut client, wire, (port, local.port()), &mut deadline, *due).await?;
    Some((client, opening, ticket))
}

async fn open(
    worker: &Worker,
    client: &mut Client,
    mut wire: Wire,
    (port, number): (Port, u16),
    deadline: &mut Deadline,
    due: Instant,
) -> Option<Opening> {
    // In these the server may be the first to speak.
    let destination = match &port {
        Port::Declared(port) => Some(Destination::of_port(&worker.shared.snapshot.load(), port, number)?),
        Port::Internal(app) => worker
            .shared
            .snapshot
            .load()
            .app(app.as_str())
            .filter(|app| app.spec.protocol() == Protocol::Tcp)
            .map(Destination::internal),
        _ => None,
    };
    if let Some(destination) = destination {
        return Some(Opening::Stream(wire, destination.into()));
    }
    if port == Port::Gateway {
        return deadline.run(due, open_gateway(worker, client, wire.into_plain()?)).await?;
    }
    let has_spoken = !wire.input.is_empty();
    let spoke = poll_fn(|cx| match wire.poll_fill(cx) {
        Poll::Ready(read) => Poll::Ready(read.ok().filter(|read| *read > 0)),
        Poll::Pending if client.app.is_some() => deadline.poll(cx, due).map(|()| None),
        Poll::Pending => deadline.poll(cx, worker.cut_short(client, due, worker.limits().head_timeout)).map(|()| None),
    });
    if !has_spoken {
        spoke.await?;
    }
    if port == Port::Https {
        return deadline.run(due, open_tls(worker, client, wire)).await?;
    }
    // An unfinished start is left to HTTP/1, which answers 408.
    let is_http2 = deadline.run(due, starts_with_preface(&mut wire)).await.unwrap_or(Some(false))?;
    Some(if is_http2 { Opening::Http2(wire) } else { Opening::Http1(wire) })
}

async fn starts_with_preface(wire: &mut Wire) -> Option<bool> {
    while wire.input.len() < http2::PREFACE.len() && http2::PREFACE.starts_with(&wire.input) {
        poll_fn(|cx| wire.poll_fill(cx)).await.ok().filter(|&read| read > 0)?;
    }
    Some(wire.input.starts_with(http2::PREFACE))
}

async fn open_gateway(worker: &Worker, client: &mut Client, stream: Tcp) -> Option<Opening> {
    let tls = worker.shared.acceptor.accept_node(stream).await.ok()?;
    let session = tls.get_ref().1;
    client.node = Some(Box::new(NodeCertificate::parse(session.peer_certificates()?.first()?)?));
    // The first edge has replaced whatever its client claimed.
    client.trusted = true;
    let opening = match session.alpn_protocol().and_then(|name| str::from_utf8(name).ok()) {
        Some(STREAM_PROTOCOL) => Opening::Relayed,
        name if name == Some(GATEWAY_PROTOCOLS[0]) => Opening::Http2,
        _ => Opening::Http1,
    };
    Some(opening(Wire::new(Socket::Tls(Box::new(tls.into())))))
}

async fn open_tls(worker: &Worker, client: &mut Client, mut wire: Wire) -> Option<Opening> {
    if !wire.input.starts_with(&[TLS_HANDSHAKE]) {
        return Some(Opening::PlainOnTlsPort(wire));
    }
    let failed = |_: &io::Error| worker.metrics().failed_handshakes.add(1);
    let hello = tls::read_hello(&mut wire).await.inspect_err(failed).ok()?;
    let local = client.ends.destination.ip();
    client.server_name =
        hello.client_hello().server_name().and_then(|name| host::from_authority(name.as_bytes())).map(Box::from);
    if let Some(destination) = worker.shared.snapshot.load().passthrough(client.server_name.as_deref(), local) {
        return Some(Opening::Stream(wire, destination?.into()));
    }
    let stream = wire.into_plain()?;
    let accepted =
        worker.shared.acceptor.accept(hello, stream, client.server_name.as_deref(), local, &worker.shared).await;
    let tls::Accepted { tls, has_asked } = accepted.inspect_err(failed).ok()??;
    let chain = tls.get_ref().1.peer_certificates().unwrap_or_default();
    client.shown = has_asked.then(|| Shown { chain: chain.into(), verified: RefCell::default() }.into());
    let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    let wire = Wire::new(Socket::Tls(Box::new(tls.into())));
    Some(if is_http2 { Opening::Http2(wire) } else { Opening::Http1(wire) })
}
