//! The edge's own answers. This is the one place where a failure becomes a status.

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;
use http::StatusCode;
use tokio::time::Instant;

use crate::deadline::Deadline;
use crate::message::{Downstream, Frame, Framing, Kind, RequestHead, ResponseHead, Sink, Source};

/// A request body that has already arrived is dropped, up to this much, to keep the connection.
const MAX_DISCARDED: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    BadRequest(&'static str),
    Unauthorized(&'static str),
    Forbidden(&'static str),
    NoRoute,
    PlainHttpOnly,
    NoFile,
    ReadOnly,
    FileChanged,
    PastTheEnd,
    Unreadable,
    Tunnel,
    ClientTimeout,
    BodyTooLarge,
    Misdirected,
    RateLimited,
    HeadTooLarge,
    Unresolved,
    ConnectionRefused,
    Unreachable,
    Prohibited,
    UpstreamCertificate,
    UpstreamTls,
    UpstreamClosed,
    UpstreamMalformed(&'static str),
    NoHealthyUpstream,
    Overloaded,
    AppBusy,
    Maintenance,
    /// An access check can't be made, for this reason.
    CannotCheck(&'static str),
    WakeQueueFull,
    /// The instance can't be had, for this reason.
    Down(&'static str),
    WakeTimeout,
    ConnectTimeout,
    UpstreamSilent,
}

/// A refusal as a client is told it.
pub(crate) struct Wording {
    pub(crate) status: u16,
    /// An error type of RFC 9209.
    pub(crate) error: &'static str,
    pub(crate) details: &'static str,
}

impl Refusal {
    pub(crate) fn wording(self) -> Wording {
        let (status, error, details) = match self {
            Self::BadRequest(why) => (400, "http_request_error", why),
            Self::Unauthorized(why) => (401, "http_request_denied", why),
            Self::Forbidden(why) => (403, "http_request_denied", why),
            Self::NoRoute => (404, "destination_not_found", "no route matches this host and path"),
            Self::PlainHttpOnly => (404, "destination_not_found", "this route is served over plain HTTP only"),
            Self::NoFile => (404, "destination_not_found", "there is no such file"),
            Self::ReadOnly => (405, "http_request_denied", "files are only read, with GET or HEAD"),
            Self::FileChanged => (412, "http_request_error", "the file has changed"),
            Self::PastTheEnd => (416, "http_request_error", "the range lies past the end of the file"),
            Self::Unreadable => (500, "proxy_internal_error", "the file can't be read"),
            Self::Tunnel => (405, "http_request_denied", "CONNECT is not served"),
            Self::ClientTimeout => (408, "http_request_error", "the request did not arrive in time"),
            Self::BodyTooLarge => (413, "http_request_denied", "the request's body is too large"),
            Self::RateLimited => (429, "http_request_denied", "there have been too many requests"),
            Self::Misdirected => (421, "http_request_error", "this host needs a connection of its own"),
            Self::HeadTooLarge => (431, "http_request_error", "the request head is too large or has too many fields"),
            Self::Unresolved => (502, "dns_error", "the upstream's name does not resolve"),
            Self::ConnectionRefused => (502, "connection_refused", "the upstream refused the connection"),
            Self::Unreachable => (502, "destination_ip_unroutable", "the upstream can't be reached"),
            Self::Prohibited => (502, "destination_ip_prohibited", "the app may not reach its upstream's address"),
            Self::UpstreamCertificate => (502, "tls_certificate_error", "the upstream's certificate is not trusted"),
            Self::UpstreamTls => (502, "tls_protocol_error", "the TLS handshake with the upstream failed"),
            Self::UpstreamClosed => (502, "connection_terminated", "the upstream ended the exchange early"),
            Self::UpstreamMalformed(why) => (502, "http_protocol_error", why),
            Self::NoHealthyUpstream => (503, "destination_unavailable", "no upstream is healthy"),
            Self::Overloaded => (503, "connection_limit_reached", "this node is overloaded"),
            Self::AppBusy => (503, "connection_limit_reached", "the app has as many requests as it may have"),
            Self::Maintenance => (503, "destination_unavailable", "this site is down for maintenance"),
            Self::CannotCheck(why) => (503, "proxy_internal_error", why),
            Self::WakeQueueFull => {
                (503, "connection_limit_reached", "too many requests are waiting for the app to wake")
            }
            Self::Down(why) => (503, "destination_unavailable", why),
            Self::WakeTimeout => (504, "connection_timeout", "the app did not wake in time"),
            Self::ConnectTimeout => (504, "connection_timeout", "connecting to the upstream timed out"),
            Self::UpstreamSilent => (504, "http_response_timeout", "the upstream did not answer in time"),
        };
        Wording { status, error, details }
    }
}

/// A whole response. No part of its body comes from the request.
pub(crate) struct Answer {
    pub(crate) head: ResponseHead,
    pub(crate) body: Bytes,
    pub(crate) refusal: Option<Refusal>,
}

impl From<Refusal> for Answer {
    fn from(refusal: Refusal) -> Self {
        let Wording { status, error, details } = refusal.wording();
        let mut head = ResponseHead::new(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY));
        head.fields.push("Proxy-Status", format!("zarpa; error={error}; details=\"{details}\""));
        if status == 503 {
            head.fields.push("Retry-After", "1");
        }
        let body = format!("{}: {details}\n", head.status);
        Self { refusal: Some(refusal), ..Self::new(head, body.into()) }
    }
}

impl From<Refusal> for Box<Answer> {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.into())
    }
}

impl Answer {
    pub(crate) fn new(mut head: ResponseHead, body: Bytes) -> Self {
        if !body.is_empty() && !head.fields.has(Kind::ContentType) {
            head.fields.push("Content-Type", "text/plain; charset=utf-8");
        }
        head.fields.ensure_date();
        let length = ResponseHead::may_have_body(head.status, false).then_some(body.len() as u64);
        head.framing = Framing { length, has_body: !body.is_empty() };
        Self { head, body, refusal: None }
    }

    /// One that a route asks for.
    pub(crate) fn fixed<'a>(
        status: StatusCode,
        fields: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        body: Bytes,
    ) -> Self {
        let mut head = ResponseHead::new(status);
        fields.into_iter().for_each(|(name, value)| head.fields.push(name, value));
        head.fields.push("Proxy-Status", "zarpa; error=proxy_internal_response");
        Self::new(head, body)
    }

    pub(crate) fn with(mut self, name: &str, value: impl AsRef<[u8]>) -> Box<Self> {
        self.head.fields.set(name, value);
        Box::new(self)
    }

    pub(crate) fn redirect(status: StatusCode, location: &[u8]) -> Self {
        Self::fixed(status, [("Location", location)], Bytes::new())
    }

    /// Returns the bytes of body sent. `request` is absent where its head was refused.
    pub(crate) async fn send(
        mut self,
        request: Option<&RequestHead>,
        down: &mut impl Downstream,
        deadline: &mut Deadline,
        due: Instant,
    ) -> u64 {
        if matches!(
            self.refusal,
            Some(Refusal::BadRequest(_) | Refusal::ClientTimeout | Refusal::BodyTooLarge | Refusal::Tunnel)
        ) {
            down.distrust();
        } else if request.is_some_and(|request| request.framing.has_body) {
            discard_what_has_come(down.bodies()).await;
        }
        if let Some(id) = request.and_then(|request| request.fields.get(Kind::RequestId)) {
            self.head.fields.push("X-Request-Id", id);
        }
        self.head.framing.has_body &= request.is_none_or(|request| request.method != http::Method::HEAD);
        let body = self.head.framing.has_body.then_some(self.body);
        let length = body.as_ref().map_or(0, |body| body.len() as u64);

        let queued =
            down.send_head(&self.head).and_then(|()| body.map_or(Ok(()), |body| down.bodies().put(Frame::Last(body))));
        if queued.is_ok() && deadline.run(due, poll_fn(|cx| down.bodies().poll_flush(cx))).await == Some(Ok(())) {
            return length;
        }
        down.abort(h2::Reason::INTERNAL_ERROR);
        0
    }
}

async fn discard_what_has_come(body: &mut impl Source) {
    let mut discarded = 0;
    while discarded < MAX_DISCARDED
        && let Poll::Ready(Ok(Frame::Data(data))) = poll_fn(|cx| Poll::Ready(body.poll_frame(cx))).await
    {
        discarded += data.len().max(1);
    }
}
