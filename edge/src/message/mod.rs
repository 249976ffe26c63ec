//! HTTP messages apart from any version: what routing and the forwarding loop see.

mod fields;

use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Method, StatusCode, Version};

pub(crate) use self::fields::{Fields, Kind};
use crate::wire::Wire;

#[derive(Clone, Debug)]
pub(crate) struct RequestHead {
    pub(crate) method: Method,
    /// Path and query as sent, or `*`.
    pub(crate) target: Bytes,
    pub(crate) version: Version,
    /// Holds exactly one `Host`, however the client named it.
    pub(crate) fields: Fields,
    pub(crate) framing: Framing,
    /// The client asks to switch protocols; `fields` keeps its `Upgrade`.
    pub(crate) upgrade: bool,
    pub(crate) accepts_trailers: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct ResponseHead {
    pub(crate) status: StatusCode,
    /// Only where it is not the usual one.
    pub(crate) reason: Option<Box<str>>,
    pub(crate) fields: Fields,
    pub(crate) framing: Framing,
}

/// Each side writes its own framing fields from this, so none is ever passed through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Framing {
    /// As declared, which the answer to a HEAD does without a body.
    pub(crate) length: Option<u64>,
    /// Whether any [`Frame`] follows the head.
    pub(crate) has_body: bool,
}

#[derive(Clone)]
pub(crate) enum Frame {
    Data(Bytes),
    /// Ends the body; may be empty.
    Last(Bytes),
    /// Ends the body too.
    Trailers(Box<Fields>),
}

/// How a peer failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The connection ended or broke.
    Closed,
    Malformed(&'static str),
    Reset(h2::Reason),
    /// The peer promises that it did not start on this request.
    Unprocessed,
}

/// A plain TCP connection on which the next `left` bytes are a body, with no framing between them.
pub(crate) struct Bare<'a> {
    pub(crate) wire: &'a mut Wire,
    pub(crate) left: &'a mut u64,
}

/// Where a body comes from.
pub(crate) trait Source {
    /// Not to be called after the frame that ends the body.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>>;
    /// Only while nothing of the body has been read ahead.
    fn bare_input(&mut self) -> Option<Bare<'_>> {
        None
    }
}

/// Where a body goes. It buffers a bounded amount.
pub(crate) trait Sink {
    /// Ready when one more frame may be put.
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>>;
    fn put(&mut self, frame: Frame) -> Result<(), Fault>;
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>>;
    fn bare_output(&mut self) -> Option<Bare<'_>> {
        None
    }
    /// The bytes that it holds, where it can be spliced into.
    fn backlog(&mut self) -> usize {
        0
    }
}

/// The client's side of one request.
pub(crate) trait Downstream {
    /// The source of the request's body, and the sink of the response's.
    fn bodies(&mut self) -> &mut (impl Source + Sink);
    /// Queues an interim or final head.
    fn send_head(&mut self, head: &ResponseHead) -> Result<(), Fault>;
    /// Also arranges a wake-up for when the answer changes.
    fn presence(&mut self, cx: &mut Context<'_>) -> Presence;
    /// Likewise, while nobody reads the request's body.
    fn presence_while_unread(&mut self, cx: &mut Context<'_>) -> Presence {
        self.presence(cx)
    }
    /// Says that nothing was done about the request, where the protocol can.
    fn decline(&mut self) -> bool {
        false
    }
    /// Makes this request the connection's last, where requests share one stream of bytes.
    fn distrust(&mut self) {}
    /// Ends a response that has begun, so that the client can't take it for whole.
    fn abort(&mut self, reason: h2::Reason);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Present,
    /// It has closed its sending side. It has most likely left, but may be waiting.
    HalfClosed,
    Gone,
}

impl RequestHead {
    /// One of the edge's own making, without a body.
    pub(crate) fn new(method: Method, target: Bytes, fields: Fields) -> Self {
        let (version, framing) = (Version::HTTP_11, Framing::default());
        Self { method, target, version, fields, framing, upgrade: false, accepts_trailers: false }
    }

    pub(crate) fn authority(&self) -> &[u8] {
        self.fields.get(Kind::Host).unwrap_or_default()
    }

    /// Whether sending it twice is the same as sending it once.
    pub(crate) fn is_replayable(&self) -> bool {
        self.method.is_safe() && !self.framing.has_body
    }

    pub(crate) fn expects_continue(&self) -> bool {
        self.framing.has_body && self.fields.has_token(Kind::Expect, "100-continue")
    }

    pub(crate) fn accepts_html(&self) -> bool {
        self.fields.named("accept").is_some_and(|accept| accept.starts_with(b"text/html"))
    }

    pub(crate) fn is_from_browser(&self) -> bool {
        self.method == Method::GET && self.accepts_html()
    }

    pub(crate) fn is_grpc(&self) -> bool {
        self.version >= Version::HTTP_2
            && self.fields.get(Kind::ContentType).is_some_and(|value| value.starts_with(b"application/grpc"))
    }
}

impl ResponseHead {
    pub(crate) fn new(status: StatusCode) -> Self {
        Self { status, reason: None, fields: Fields::default(), framing: Framing::default() }
    }

    /// Whether another head follows this one.
    pub(crate) fn is_interim(&self) -> bool {
        self.status.is_informational() && self.status != StatusCode::SWITCHING_PROTOCOLS
    }

    /// Whether this status, in answer to a HEAD or to something else, can have a body.
    pub(crate) fn may_have_body(status: StatusCode, to_head: bool) -> bool {
        !to_head && !matches!(status.as_u16(), 100..200 | 204 | 304)
    }
}

impl Frame {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Data(data) | Self::Last(data) => data.len(),
            Self::Trailers(_) => 0,
        }
    }

    pub(crate) fn ends_body(&self) -> bool {
        !matches!(self, Self::Data(_))
    }
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}
