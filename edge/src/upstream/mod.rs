//! Connections to upstreams: making them, keeping them, and one request's use of one.

mod dial;
mod pool;

use std::task::{Context, Poll};

pub(crate) use self::dial::{Connected, DialError, Purpose, dial, dial_datagrams, locate};
pub(crate) use self::pool::Pools;
use crate::message::{Bare, Fault, Frame, RequestHead, ResponseHead, Sink, Source};
use crate::{files, http1, http2};

/// The upstream's side of one request: the sink of its body, and the source of the response's.
pub(crate) enum Call {
    Http1(http1::Call),
    Http2(http2::Call),
    Files(Box<files::Call>),
}

macro_rules! either {
    ($self:expr, $call:ident => $work:expr) => {
        match $self {
            Call::Http1($call) => $work,
            Call::Http2($call) => $work,
            Call::Files($call) => $work,
        }
    };
}

impl Call {
    pub(crate) fn start(connection: Connected, head: &RequestHead) -> Result<Self, Fault> {
        match connection {
            Connected::Http1(wire) => Ok(Self::Http1(http1::Call::start(wire, head))),
            Connected::Http2(channel) => http2::Call::start(channel, head).map(Self::Http2),
            Connected::Files(site) => Ok(Self::Files(files::Call::start(site, head).into())),
        }
    }

    /// The next head, interim or final.
    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, Fault>> {
        either!(self, call => call.poll_head(cx))
    }

    /// Whether this can end in [`Fault::Unprocessed`].
    pub(crate) fn may_turn_away(&self) -> bool {
        matches!(self, Self::Http2(_))
    }

    pub(crate) fn is_reset(&mut self, cx: &mut Context<'_>) -> bool {
        match self {
            Self::Http1(_) | Self::Files(_) => false,
            Self::Http2(call) => call.is_reset(cx),
        }
    }

    /// Whether closing its connection now would lose nothing that has been flushed.
    pub(crate) fn has_sent_all(&self, cx: &mut Context<'_>) -> bool {
        !matches!(self, Self::Http1(call) if !call.has_sent_all(cx))
    }

    /// Ends the call, and sends no new request over its connection.
    pub(crate) fn distrust_connection(self) {
        if let Self::Http2(call) = self {
            call.retire_channel();
        }
    }
}

impl Source for Call {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        either!(self, call => call.bodies.poll_frame(cx))
    }

    fn bare_input(&mut self) -> Option<Bare<'_>> {
        either!(self, call => call.bodies.bare_input())
    }
}

impl Sink for Call {
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        either!(self, call => call.bodies.poll_room(cx))
    }

    fn put(&mut self, frame: Frame) -> Result<(), Fault> {
        either!(self, call => call.bodies.put(frame))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        either!(self, call => call.bodies.poll_flush(cx))
    }
}
