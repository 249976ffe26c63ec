//! A client's HTTP/2 connection. Each of its streams is a task on the same thread.

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::{Request, Response, StatusCode, header};
use tokio::time::Instant;

use super::body::Bodies;
use super::link::Link;
use super::{SEND_BUFFER, STREAM_WINDOW, look_for_body, to_head, to_map};
use crate::answer::Refusal;
use crate::connection::Client;
use crate::deadline::Deadline;
use crate::linger;
use crate::message::{Downstream, Fault, Framing, Presence, RequestHead, ResponseHead, Sink, Source};
use crate::settings::Limits;
use crate::wire::Wire;
use crate::worker::Worker;

pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// Bounds what one client's uploads can hold in memory.
const CONNECTION_WINDOW: u32 = 8 << 20;
const MAX_WINDOW: u32 = u32::MAX >> 2;
/// How long a client that was sent GOAWAY, and has nothing open, gets to acknowledge it.
const GOAWAY_GRACE: Duration = Duration::from_secs(1);

/// What the streams of a connection share.
struct Session {
    worker: Rc<Worker>,
    client: Client,
    open: Cell<usize>,
    last_active: Cell<Instant>,
    /// How many more streams the client may cancel, and when that was last worked out.
    resets_left: Cell<(f32, Instant)>,
}

struct Connection {
    h2: h2::server::Connection<Link, Bytes>,
    link: Link,
    session: Rc<Session>,
    deadline: Deadline,
    /// The number of the head that is arriving, and when it is due.
    head_due: Option<(u64, Instant)>,
    going_away: bool,
}

struct Stream {
    respond: SendResponse<Bytes>,
    bodies: Bodies,
    session: Rc<Session>,
    cancelled: bool,
    /// It asks for a WebSocket.
    is_tunnel: bool,
}

/// The client's preface is due by `preface_due`.
pub(crate) async fn serve(worker: Rc<Worker>, client: Client, wire: Wire, preface_due: Instant) {
    let limits = worker.limits_for(&client);
    let link = Link::from_client(wire);
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        // Uploads that wait unread for one app must not stall another's on a gateway's shared connection.
        .initial_connection_window_size(if client.node.is_some() { MAX_WINDOW } else { CONNECTION_WINDOW })
        .enable_connect_protocol()
        .max_concurrent_streams(limits.streams)
        .max_pending_accept_reset_streams(limits.streams as usize)
        // Above our own limit, so that the usual 431 is ours and gives its reason.
        .max_header_list_size(2 * (limits.head_size + 32 * limits.head_fields) as u32)
        .max_send_buffer_size(SEND_BUFFER)
        .handshake(link.clone());
    let mut deadline = Deadline::default();
    let Some(Some(Ok(h2))) = deadline.run(preface_due, link.drive(handshake)).await else { return };
    let now = Instant::now();
    let resets_left = Cell::new((limits.resets as f32, now));
    let session = Rc::new(Session { worker, client, open: Cell::new(0), last_active: Cell::new(now), resets_left });
    let mut connection = Connection { h2, link, session, deadline, head_due: None, going_away: false };
    let orderly = poll_fn(|cx| connection.poll(cx)).await;
    let Connection { h2, link, mut deadline, .. } = connection;
    drop(h2);
    // A client that is still reading sends window updates.
    if let Some(wire) = link.into_wire().filter(|_| orderly) {
        linger::close(wire, &mut deadline, true).await;
    }
}

impl Connection {
    /// Ends with whether the connection was closed in good order.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let limits = self.session.worker.limits_for(&self.session.client);
        if self.session.worker.is_draining() {
            self.go_away();
        }
        if self.session.resets_left.get().0 < 0.0 {
            self.h2.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
        }
        while let Poll::Ready(next) = self.h2.poll_accept(cx) {
            let Some(Ok((request, respond))) = next else { return Poll::Ready(next.is_none()) };
            self.accept(request, respond, &limits);
            if self.session.client.is_excess {
                self.go_away();
            }
        }
        let flushed = match self.link.flush(cx) {
            Poll::Ready(Err(_)) => return Poll::Ready(false),
            flushed => flushed.is_ready(),
        };

        self.head_due = self.link.unfinished_head().map(|head| {
            self.head_due
                .filter(|(known, _)| *known == head)
                .unwrap_or_else(|| (head, Instant::now() + limits.head_timeout))
        });
        if let Some((_, due)) = self.head_due {
            return self.deadline.poll(cx, due).map(|()| false);
        }
        let patience = if (self.going_away && flushed) || self.session.client.is_excess {
            GOAWAY_GRACE
        } else {
            self.session.worker.patience(limits.idle_timeout)
        };
        while self.deadline.poll(cx, self.session.last_active.get() + patience).is_ready() {
            if self.session.open.get() > 0 {
                self.session.last_active.set(Instant::now());
            } else if self.going_away {
                return Poll::Ready(true);
            } else {
                self.go_away();
                cx.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }

    fn go_away(&mut self) {
        if !std::mem::replace(&mut self.going_away, true) {
            self.h2.graceful_shutdown();
            self.session.last_active.set(Instant::now());
        }
    }

    fn accept(&self, request: Request<RecvStream>, mut respond: SendResponse<Bytes>, limits: &Limits) {
        // A cancelled stream frees its place at once, while its task may still be connecting.
        if self.session.open.get() >= 2 * limits.streams as usize {
            return respond.send_reset(Reason::REFUSED_STREAM);
        }
        self.session.open.update(|open| open + 1);
        let (parts, body) = request.into_parts();
        let has_body = !body.is_end_stream();
        let mut bodies = Bodies::default();
        bodies.incoming = Some(body);
        let stream = Stream { respond, bodies, session: self.session.clone(), cancelled: false, is_tunnel: false };
        tokio::task::spawn_local(stream.run(to_head(parts, has_body, limits)));
    }
}

impl Stream {
    async fn run(mut self, head: Result<RequestHead, Refusal>) {
        let session = self.session.clone();
        let Session { worker, client, .. } = &*session;
        let mut deadline = Deadline::default();
        if poll_fn(|cx| Poll::Ready(self.presence(cx))).await == Presence::Gone {
            return;
        }
        let ended = match head {
            Ok(mut head) => {
                self.is_tunnel = head.upgrade;
                self.bodies.peeked = look_for_body(&mut head, &mut self.bodies, &mut deadline).await;
                crate::request::handle(worker, client, &mut head, &mut self, &mut deadline).await
            }
            Err(refusal) => crate::request::refuse(worker, client, refusal, &mut self, &mut deadline).await,
        };
        session.last_active.set(ended);
    }
}

impl Downstream for Stream {
    fn bodies(&mut self) -> &mut (impl Source + Sink) {
        &mut self.bodies
    }

    fn send_head(&mut self, head: &ResponseHead) -> Result<(), Fault> {
        let mut response = Response::new(());
        *response.status_mut() = head.status;
        if head.is_interim() {
            *response.headers_mut() = to_map(&head.fields, Framing::default())?;
            return Ok(self.respond.send_informational(response)?);
        }
        *response.headers_mut() = to_map(&head.fields, head.framing)?;
        if let Some(offer) = self.session.worker.http3_offer(&self.session.client) {
            response.headers_mut().insert(header::ALT_SVC, offer.clone());
        }
        // Here it is a 2xx that says that the tunnel is open.
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            *response.status_mut() = StatusCode::OK;
            [header::UPGRADE, header::SEC_WEBSOCKET_ACCEPT]
                .iter()
                .for_each(|name| drop(response.headers_mut().remove(name)));
        } else if self.is_tunnel && head.status.is_success() {
            *response.status_mut() = StatusCode::BAD_GATEWAY;
        }
        self.bodies.outgoing = Some(self.respond.send_response(response, !head.framing.has_body)?);
        Ok(())
    }

    fn presence(&mut self, cx: &mut Context<'_>) -> Presence {
        let reset = match &mut self.bodies.outgoing {
            Some(stream) => stream.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        };
        self.cancelled = reset.is_ready();
        if self.cancelled { Presence::Gone } else { Presence::Present }
    }

    fn decline(&mut self) -> bool {
        self.abort(Reason::REFUSED_STREAM);
        true
    }

    fn abort(&mut self, reason: Reason) {
        self.respond.send_reset(reason);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let session = &self.session;
        session.open.update(|open| open - 1);
        if self.cancelled {
            let (burst, now) = (session.worker.limits_for(&session.client).resets as f32, Instant::now());
            session.last_active.set(now);
            session.resets_left.update(|(left, since)| {
                let regained = if left < 0.0 { 0.0 } else { (now - since).as_secs_f32() * burst / 10.0 };
                ((left + regained).min(burst) - 1.0, now)
            });
        }
    }
}
