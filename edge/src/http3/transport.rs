//! QUIC as the `h3` crate wants it. The stock adapter neither checks frames nor tells when a client cancels a request.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h3::error::Code;
use h3::quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf};
use quinn::{ConnectionError, ReadError, VarInt, WriteError};

use super::frames::Frames;

/// Ends once the client wants no more of a response, or has gone.
pub(super) type Cancelled = Pin<Box<dyn Future<Output = ()>>>;
type Awaited<T> = Option<Pin<Box<dyn Future<Output = Result<T, ConnectionError>>>>>;

pub(super) struct Transport {
    quic: quinn::Connection,
    max_frame: u64,
    /// Of the request that was accepted last.
    pub(super) cancelled: Rc<Cell<Option<Cancelled>>>,
    request: Awaited<(quinn::SendStream, quinn::RecvStream)>,
    incoming: Awaited<quinn::RecvStream>,
    outgoing: Awaited<quinn::SendStream>,
}

pub(super) struct Both(Sending, Receiving);

pub(super) struct Sending(quinn::SendStream, Option<WriteBuf<Bytes>>);

pub(super) struct Receiving(quinn::RecvStream, Frames);

fn lost(error: ConnectionError) -> ConnectionErrorIncoming {
    match error {
        ConnectionError::ApplicationClosed(close) => {
            ConnectionErrorIncoming::ApplicationClose { error_code: close.error_code.into() }
        }
        ConnectionError::TimedOut => ConnectionErrorIncoming::Timeout,
        error => ConnectionErrorIncoming::Undefined(Arc::new(error)),
    }
}

fn broken(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> StreamErrorIncoming {
    let error = error.into();
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(ReadError::Reset(code)), _) | (_, Some(WriteError::Stopped(code))) => {
            StreamErrorIncoming::StreamTerminated { error_code: (*code).into() }
        }
        (Some(ReadError::ConnectionLost(error)), _) | (_, Some(WriteError::ConnectionLost(error))) => {
            StreamErrorIncoming::ConnectionErrorIncoming { connection_error: lost(error.clone()) }
        }
        _ => StreamErrorIncoming::Unknown(error),
    }
}

fn code(code: u64) -> VarInt {
    VarInt::from_u64(code).unwrap_or_default()
}

fn id(id: quinn::StreamId) -> StreamId {
    u64::from(id).try_into().expect("both hold 62 bits")
}

/// Keeps the future that `start` makes until that is done.
fn poll_kept<T, F: Future<Output = Result<T, ConnectionError>> + 'static>(
    kept: &mut Awaited<T>,
    quic: &quinn::Connection,
    start: impl FnOnce(quinn::Connection) -> F,
    cx: &mut Context<'_>,
) -> Poll<Result<T, ConnectionErrorIncoming>> {
    let done = ready!(kept.get_or_insert_with(|| Box::pin(start(quic.clone()))).as_mut().poll(cx));
    *kept = None;
    Poll::Ready(done.map_err(lost))
}

impl Transport {
    pub(super) fn new(quic: quinn::Connection, max_frame: u64) -> Self {
        Self { quic, max_frame, cancelled: Rc::default(), request: None, incoming: None, outgoing: None }
    }
}

impl quic::Connection<Bytes> for Transport {
    type RecvStream = Receiving;
    type OpenStreams = Self;

    fn poll_accept_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Receiving, ConnectionErrorIncoming>> {
        let stream = ready!(poll_kept(&mut self.incoming, &self.quic, async |quic| quic.accept_uni().await, cx))?;
        Poll::Ready(Ok(Receiving(stream, Frames::new(self.max_frame, true))))
    }

    fn poll_accept_bidi(&mut self, cx: &mut Context<'_>) -> Poll<Result<Both, ConnectionErrorIncoming>> {
        let (sending, receiving) =
            ready!(poll_kept(&mut self.request, &self.quic, async |quic| quic.accept_bi().await, cx))?;
        let stopped = sending.stopped();
        self.cancelled.set(Some(Box::pin(async {
            // It has had all of it.
            if let Ok(None) = stopped.await {
                std::future::pending::<()>().await;
            }
        })));
        Poll::Ready(Ok(Both(Sending(sending, None), Receiving(receiving, Frames::new(self.max_frame, false)))))
    }

    fn opener(&self) -> Self {
        Self::new(self.quic.clone(), self.max_frame)
    }
}

impl quic::OpenStreams<Bytes> for Transport {
    type BidiStream = Both;
    type SendStream = Sending;

    fn poll_open_bidi(&mut self, _: &mut Context<'_>) -> Poll<Result<Both, StreamErrorIncoming>> {
        Poll::Ready(Err(broken("a server opens no such stream")))
    }

    fn poll_open_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<Sending, StreamErrorIncoming>> {
        let opened = poll_kept(&mut self.outgoing, &self.quic, async |quic| quic.open_uni().await, cx);
        opened
            .map_ok(|stream| Sending(stream, None))
            .map_err(|connection_error| StreamErrorIncoming::ConnectionErrorIncoming { connection_error })
    }

    fn close(&mut self, why: Code, reason: &[u8]) {
        self.quic.close(code(why.value()), reason);
    }
}

impl quic::RecvStream for Receiving {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, StreamErrorIncoming>> {
        let Self(stream, frames) = self;
        loop {
            if let Some(bytes) = frames.next().map_err(broken)? {
                return Poll::Ready(Ok(Some(bytes)));
            }
            match ready!(pin!(stream.read_chunk(usize::MAX, true)).poll(cx)).map_err(broken)? {
                Some(chunk) => frames.input = chunk.bytes,
                None => return Poll::Ready(frames.end().map(|()| None).map_err(broken)),
            }
        }
    }

    fn stop_sending(&mut self, why: u64) {
        let _ = self.0.stop(code(why));
    }

    fn recv_id(&self) -> StreamId {
        id(self.0.id())
    }
}

impl quic::SendStream<Bytes> for Sending {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        while let Some(data) = self.1.as_mut().filter(|data| data.remaining() > 0) {
            let written = ready!(Pin::new(&mut self.0).poll_write(cx, data.chunk())).map_err(broken)?;
            data.advance(written);
        }
        self.1 = None;
        Poll::Ready(Ok(()))
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        self.1.replace(data.into()).map_or(Ok(()), |_| Err(broken("a write was given up halfway")))
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        Poll::Ready(self.0.finish().map_err(broken))
    }

    fn reset(&mut self, why: u64) {
        let _ = self.0.reset(code(why));
    }

    fn send_id(&self) -> StreamId {
        id(self.0.id())
    }
}

impl quic::BidiStream<Bytes> for Both {
    type SendStream = Sending;
    type RecvStream = Receiving;

    fn split(self) -> (Sending, Receiving) {
        (self.0, self.1)
    }
}

impl quic::RecvStream for Both {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, StreamErrorIncoming>> {
        self.1.poll_data(cx)
    }

    fn stop_sending(&mut self, why: u64) {
        self.1.stop_sending(why);
    }

    fn recv_id(&self) -> StreamId {
        self.1.recv_id()
    }
}

impl quic::SendStream<Bytes> for Both {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        self.0.poll_ready(cx)
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        self.0.send_data(data)
    }

    fn poll_finish(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        self.0.poll_finish(cx)
    }

    fn reset(&mut self, why: u64) {
        self.0.reset(why);
    }

    fn send_id(&self) -> StreamId {
        self.0.send_id()
    }
}
