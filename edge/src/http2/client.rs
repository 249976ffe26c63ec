//! Requests to an upstream over HTTP/2.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use tokio::time::Instant;
use zarpa_proto::path;

use super::body::Bodies;
use super::link::Link;
use super::{SEND_BUFFER, STREAM_WINDOW, to_fields, to_map};
use crate::message::{Fault, Framing, RequestHead, ResponseHead};
use crate::wire::Wire;

/// More requests than this open another connection.
const MAX_STREAMS: usize = 128;
const MAX_RESPONSE_HEAD: u32 = 256 << 10;

/// A connection that many requests share. It closes when the last of its holders lets go.
pub(crate) struct Channel {
    sender: SendRequest<Bytes>,
    scheme: Scheme,
    open: Cell<usize>,
    last_used: Cell<Instant>,
    retired: Cell<bool>,
}

pub(crate) struct Call {
    pub(crate) bodies: Bodies,
    channel: Rc<Channel>,
    response: ResponseFuture,
    is_head: bool,
}

impl Channel {
    pub(crate) async fn open(wire: Wire, scheme: Scheme) -> Result<Rc<Self>, Fault> {
        let link = Link::to_upstream(wire);
        let handshake = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(STREAM_WINDOW)
            // Room for every stream at once, so that one slow client can't stall the others.
            .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS as u32)
            .max_header_list_size(MAX_RESPONSE_HEAD)
            .max_send_buffer_size(SEND_BUFFER)
            .handshake(link.clone());
        let (sender, mut connection) = link.drive(handshake).await.ok_or(Fault::Closed)??;
        let mut ping = connection.ping_pong().ok_or(Fault::Closed)?;
        tokio::task::spawn_local(async move { link.drive(connection).await });
        // The pong comes after the upstream's settings, and so after its limit on streams.
        ping.ping(h2::Ping::opaque()).await?;
        let last_used = Cell::new(Instant::now());
        Ok(Rc::new(Self { sender, scheme, open: Cell::new(0), last_used, retired: Cell::new(false) }))
    }

    pub(crate) fn is_usable(&self) -> bool {
        !self.retired.get()
            && matches!(self.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())), Poll::Ready(Ok(())))
    }

    pub(crate) fn has_room(&self) -> bool {
        self.open.get() < self.sender.current_max_send_streams().min(MAX_STREAMS)
    }

    /// `None` while it carries a request.
    pub(crate) fn idle_since(&self) -> Option<Instant> {
        (self.open.get() == 0).then(|| self.last_used.get())
    }
}

impl Call {
    pub(crate) fn start(channel: Rc<Channel>, head: &RequestHead) -> Result<Self, Fault> {
        let target = PathAndQuery::from_maybe_shared(head.target.clone())
            .or_else(|_| PathAndQuery::try_from(path::escape_illegal(&head.target)));
        let uri = target.map_err(http::Error::from).and_then(|target| {
            Uri::builder().scheme(channel.scheme.clone()).authority(head.authority()).path_and_query(target).build()
        });
        let mut request = Request::new(());
        *request.uri_mut() = uri.map_err(|_| Fault::Malformed("a target that HTTP/2 can't carry"))?;
        *request.method_mut() = head.method.clone();
        *request.headers_mut() = to_map(&head.fields, head.framing)?;
        if head.accepts_trailers {
            request.headers_mut().insert(header::TE, HeaderValue::from_static("trailers"));
        }
        let sent = channel.sender.clone().send_request(request, !head.framing.has_body);
        let (response, stream) = sent.map_err(|_| {
            channel.retired.set(true);
            Fault::Unprocessed
        })?;
        channel.open.update(|open| open + 1);
        let mut bodies = Bodies::default();
        bodies.outgoing = Some(stream);
        Ok(Self { bodies, channel, response, is_head: head.method == Method::HEAD })
    }

    /// The next head, interim or final.
    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, Fault>> {
        if let Some(interim) = ready!(self.response.poll_informational(cx)).transpose()? {
            if interim.status() == StatusCode::SWITCHING_PROTOCOLS {
                return Poll::Ready(Err(Fault::Malformed("a switch of protocols in HTTP/2")));
            }
            return Poll::Ready(Ok(to_head(&interim, false)));
        }
        let response = ready!(Pin::new(&mut self.response).poll(cx))?;
        let has_body = !response.body().is_end_stream() && ResponseHead::may_have_body(response.status(), self.is_head);
        let head = to_head(&response, has_body);
        self.bodies.incoming = Some(response.into_body());
        Poll::Ready(Ok(head))
    }

    /// Whether the upstream has reset the stream, and so wants no more of the request.
    pub(crate) fn is_reset(&mut self, cx: &mut Context<'_>) -> bool {
        self.bodies.outgoing.as_mut().is_some_and(|stream| stream.poll_reset(cx).is_ready())
    }

    /// Keeps new requests off a connection that may be dead without knowing it.
    pub(crate) fn retire_channel(&self) {
        self.channel.retired.set(true);
    }
}

fn to_head<B>(response: &Response<B>, has_body: bool) -> ResponseHead {
    let mut fields = to_fields(response.headers());
    let framing = Framing { length: fields.content_length(), has_body };
    fields.remove_hop_by_hop(false);
    ResponseHead { status: response.status(), reason: None, fields, framing }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.channel.open.update(|open| open - 1);
        self.channel.last_used.set(Instant::now());
    }
}
