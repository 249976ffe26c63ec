//! An HTTP/3 stream while it carries bodies.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h3::error::{Code, StreamError};
use h3::server::RequestStream;
use http::{HeaderMap, Response};

use super::transport::{Both, Receiving, Sending};
use crate::http2::{to_map, to_trailers};
use crate::message::{Fault, Frame, Framing, Sink, Source};

pub(super) struct Bodies {
    incoming: RequestStream<Receiving, Bytes>,
    /// Of the request's declared length.
    left: Option<u64>,
    /// Read ahead of time.
    pub(super) peeked: Option<Frame>,
    queued: Vec<Piece>,
    /// One of these two, until the stream breaks. The crate writes only through futures that borrow it.
    idle: Option<Sender>,
    writing: Option<Writing>,
}

type Writing = Pin<Box<dyn Future<Output = Result<Sender, StreamError>>>>;

pub(super) enum Piece {
    Head(Response<()>),
    Data(Bytes),
    Trailers(HeaderMap),
    End,
}

struct Sender {
    stream: RequestStream<Sending, Bytes>,
    has_ended: bool,
}

impl Sender {
    async fn write(mut self, pieces: Vec<Piece>) -> Result<Self, StreamError> {
        for piece in pieces {
            match piece {
                Piece::Head(head) => self.stream.send_response(head).await?,
                Piece::Data(data) => self.stream.send_data(data).await?,
                Piece::Trailers(trailers) => self.stream.send_trailers(trailers).await?,
                Piece::End => self.has_ended = self.stream.finish().await.map(|()| true)?,
            }
        }
        Ok(self)
    }
}

/// QUIC would end a dropped stream cleanly, and so pass half a response off as whole.
impl Drop for Sender {
    fn drop(&mut self) {
        if !self.has_ended {
            self.stream.stop_stream(Code::H3_INTERNAL_ERROR);
        }
    }
}

impl Bodies {
    pub(super) fn new(stream: RequestStream<Both, Bytes>, length: Option<u64>) -> Self {
        let (stream, incoming) = stream.split();
        let idle = Some(Sender { stream, has_ended: false });
        Self { incoming, left: length, peeked: None, queued: Vec::new(), idle, writing: None }
    }

    pub(super) fn queue(&mut self, piece: Piece) {
        self.queued.push(piece);
    }

    pub(super) fn abort(&mut self) {
        (self.idle, self.writing) = (None, None);
    }
}

impl Source for Bodies {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        const WRONG_LENGTH: Fault = Fault::Malformed("the body is not of its declared length");
        if let Some(frame) = self.peeked.take() {
            return Poll::Ready(Ok(frame));
        }
        if let Some(mut data) = ready!(self.incoming.poll_recv_data(cx)).map_err(|_| Fault::Closed)? {
            self.left =
                self.left.map(|left| left.checked_sub(data.remaining() as u64).ok_or(WRONG_LENGTH)).transpose()?;
            return Poll::Ready(Ok(Frame::Data(data.copy_to_bytes(data.remaining()))));
        }
        if self.left.is_some_and(|left| left > 0) {
            return Poll::Ready(Err(WRONG_LENGTH));
        }
        let trailers = ready!(self.incoming.poll_recv_trailers(cx)).map_err(|_| Fault::Closed)?;
        Poll::Ready(Ok(trailers.as_ref().map_or(Frame::Last(Bytes::new()), to_trailers)))
    }
}

impl Sink for Bodies {
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        loop {
            if let Some(writing) = &mut self.writing {
                self.idle = ready!(writing.as_mut().poll(cx)).ok();
                self.writing = None;
            }
            let Some(sender) = self.idle.take_if(|_| !self.queued.is_empty()) else {
                return Poll::Ready(self.idle.as_ref().map(drop).ok_or(Fault::Closed));
            };
            self.writing = Some(Box::pin(sender.write(std::mem::take(&mut self.queued))));
        }
    }

    fn put(&mut self, frame: Frame) -> Result<(), Fault> {
        let ends = frame.ends_body();
        match frame {
            Frame::Data(data) | Frame::Last(data) => {
                self.queued.extend((!data.is_empty()).then_some(Piece::Data(data)));
            }
            Frame::Trailers(fields) => self.queue(Piece::Trailers(to_map(&fields, Framing::default())?)),
        }
        self.queued.extend(ends.then_some(Piece::End));
        Ok(())
    }

    /// The connection's own task does the sending.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.poll_room(cx)
    }
}
