//! A client's HTTP/3 connection. Each of its requests is a task on the same thread.

use std::net::SocketAddr;
use std::rc::Rc;
use std::task::Context;
use std::time::Duration;

use bytes::Bytes;
use h3::error::Code;
use h3::server::RequestResolver;
use http::{Response, Version};
use quinn::crypto::rustls::HandshakeData;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use zarpa_proto::host;

use super::body::{Bodies, Piece};
use super::transport::{Cancelled, Transport};
use crate::connection::Client;
use crate::deadline::Deadline;
use crate::http2::{look_for_body, to_head, to_map};
use crate::message::{Downstream, Fault, Framing, Presence, ResponseHead, Sink, Source};
use crate::proxy_protocol::Ends;
use crate::request;
use crate::worker::Worker;

/// After GOAWAY and the last response, for as long as the client acknowledges nothing more and has not closed.
const GOAWAY_GRACE: Duration = Duration::from_secs(1);
/// For the packet that closes a connection to leave, should its thread be about to end.
const LAST_WORD: Duration = Duration::from_millis(5);

struct Stream {
    bodies: Bodies,
    /// Absent once it has ended.
    cancelled: Option<Cancelled>,
}

/// It keeps the address that its handshake has proved. A later one is used before it is proved, and so may be forged.
fn client_of(worker: &Worker, quic: &quinn::Connection, from: SocketAddr) -> Rc<Client> {
    let named = quic.handshake_data().and_then(|data| data.downcast::<HandshakeData>().ok()?.server_name);
    let server_name = named.and_then(|name| host::from_authority(name.as_bytes()).map(Box::from));
    let local = (quic.local_ip().unwrap_or(std::net::Ipv4Addr::UNSPECIFIED.into()), worker.shared.settings.https_port);
    Rc::new(Client { secure: true, server_name, ..Client::at(worker, Ends::new(from, local.into())) })
}

pub(super) async fn serve(worker: &Rc<Worker>, quic: quinn::Connection, from: SocketAddr) -> Option<()> {
    let (limits, mut builder) = (worker.limits(), h3::server::builder());
    // Above our own limit, so that the usual 431 is ours and gives its reason.
    let max_head = 2 * (limits.head_size + 32 * limits.head_fields) as u64;
    builder.send_grease(false).max_field_section_size(max_head);
    let transport = Transport::new(quic.clone(), max_head);
    let cancelled = transport.cancelled.clone();
    let mut h3 = timeout(limits.head_timeout, builder.build(transport)).await.ok()?.ok()?;
    let (client, mut requests) = (client_of(worker, &quic, from), JoinSet::new());
    let (mut active, mut is_going, mut acknowledged) = (Instant::now(), false, 0);
    loop {
        let patience = if is_going { GOAWAY_GRACE } else { worker.patience(limits.idle_timeout) };
        let leaves = tokio::select! {
            accepted = h3.accept() => {
                let Ok(Some(resolver)) = accepted else { break };
                // A cancelled stream frees its place at once, while its task may still be waiting.
                if requests.len() >= 2 * limits.streams as usize {
                    quic.close(Code::H3_EXCESSIVE_LOAD.value().try_into().ok()?, b"");
                }
                requests.spawn_local(answer(worker.clone(), client.clone(), resolver, cancelled.take()));
                false
            }
            Some(_) = requests.join_next() => false,
            () = worker.shared.stop.cancelled(), if !is_going => true,
            () = sleep_until(active + patience), if requests.is_empty() => true,
        };
        active = Instant::now();
        let acks = || quic.stats().frame_rx.acks;
        if leaves && !std::mem::replace(&mut is_going, true) {
            let _ = timeout(GOAWAY_GRACE, h3.shutdown(1)).await;
        } else if leaves && std::mem::replace(&mut acknowledged, acks()) == acks() {
            break;
        }
    }
    drop(h3);
    while requests.join_next().await.is_some() {}
    sleep(LAST_WORD).await;
    Some(())
}

async fn answer(
    worker: Rc<Worker>,
    client: Rc<Client>,
    resolver: RequestResolver<Transport, Bytes>,
    cancelled: Option<Cancelled>,
) -> Option<Instant> {
    let (limits, mut deadline) = (worker.limits(), Deadline::default());
    let (request, stream) =
        deadline.run(Instant::now() + limits.head_timeout, resolver.resolve_request()).await?.ok()?;
    let head = to_head(request.into_parts().0, true, limits);
    let bodies = Bodies::new(stream, head.as_ref().ok().and_then(|head| head.framing.length));
    let mut stream = Stream { bodies, cancelled };
    Some(match head {
        Ok(mut head) => {
            head.version = Version::HTTP_3;
            stream.bodies.peeked = look_for_body(&mut head, &mut stream.bodies, &mut deadline).await;
            request::handle(&worker, &client, &mut head, &mut stream, &mut deadline).await
        }
        Err(refusal) => request::refuse(&worker, &client, refusal, &mut stream, &mut deadline).await,
    })
}

impl Downstream for Stream {
    fn bodies(&mut self) -> &mut (impl Source + Sink) {
        &mut self.bodies
    }

    fn send_head(&mut self, head: &ResponseHead) -> Result<(), Fault> {
        let mut response = Response::new(());
        *response.status_mut() = head.status;
        *response.headers_mut() =
            to_map(&head.fields, if head.is_interim() { Framing::default() } else { head.framing })?;
        self.bodies.queue(Piece::Head(response));
        if !head.is_interim() && !head.framing.has_body {
            self.bodies.queue(Piece::End);
        }
        Ok(())
    }

    fn presence(&mut self, cx: &mut Context<'_>) -> Presence {
        self.cancelled.take_if(|cancelled| cancelled.as_mut().poll(cx).is_ready());
        if self.cancelled.is_some() { Presence::Present } else { Presence::Gone }
    }

    fn abort(&mut self, _: h2::Reason) {
        self.bodies.abort();
    }
}
