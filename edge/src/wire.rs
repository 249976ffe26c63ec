//! A connection's bytes: the socket, what has been read from it, and what waits to be written.
//!
//! Writes are queued and leave at the next flush, so a head and a small body share one system
//! call. A wire that waits for input with nothing queued holds no buffer.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsStream;
use tokio_util::io::poll_read_buf;

/// Most messages fit the first read. One that fills it is read in larger pieces.
const FIRST_READ: usize = 8 << 10;
const BULK_READ: usize = 64 << 10;
const MIN_ROOM: usize = 1 << 10;

/// With this much queued, a writer must wait.
const MAX_QUEUED: usize = 64 << 10;
/// Copying is cheaper than a vectored write up to about this size.
const COPY_UP_TO: usize = 4 << 10;
const FIRST_WRITE: usize = 2 << 10;
const MAX_SLICES: usize = 32;

pub(crate) enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsStream<TcpStream>>),
}

macro_rules! on_socket {
    ($socket:expr, $stream:ident => $call:expr) => {
        match $socket {
            Socket::Tcp(stream) => on_socket!(@pin stream, $stream => $call),
            Socket::Unix(stream) => on_socket!(@pin stream, $stream => $call),
            Socket::Tls(stream) => on_socket!(@pin stream, $stream => $call),
        }
    };
    (@pin $inner:ident, $stream:ident => $call:expr) => {{
        let $stream = Pin::new($inner);
        $call
    }};
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        on_socket!(self.get_mut(), stream => stream.poll_read(cx, buf))
    }
}

pub(crate) struct Wire {
    socket: Socket,
    /// Read, and not yet taken.
    pub(crate) input: BytesMut,
    next_read: usize,
    /// Queued output is `sealed` followed by `open`.
    sealed: VecDeque<Bytes>,
    sealed_len: usize,
    open: Vec<u8>,
    /// TLS may still hold bytes that it has accepted.
    unflushed: bool,
    /// The input ended without TLS's `close_notify`, so its end may not be the one that was meant.
    pub(crate) cut: bool,
}

impl Wire {
    pub(crate) fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: BytesMut::new(),
            next_read: FIRST_READ,
            sealed: VecDeque::new(),
            sealed_len: 0,
            open: Vec::new(),
            unflushed: false,
            cut: false,
        }
    }

    /// Reads more into `input`. Zero means that the peer has closed its side.
    pub(crate) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let read = self.poll_read_more(cx);
        if read.is_pending() && self.input.is_empty() {
            self.input = BytesMut::new();
        }
        read
    }

    fn poll_read_more(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if let Socket::Tcp(stream) = &self.socket {
            ready!(stream.poll_read_ready(cx))?;
        }
        if self.input.is_empty() || self.input.capacity() - self.input.len() < MIN_ROOM {
            self.input.reserve(self.next_read);
        }
        let read = match ready!(poll_read_buf(Pin::new(&mut self.socket), cx, &mut self.input)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.cut = true;
                0
            }
            read => read?,
        };
        self.next_read = if read >= FIRST_READ { BULK_READ } else { FIRST_READ };
        Poll::Ready(Ok(read))
    }

    /// For a reader with a buffer of its own.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.input.is_empty() {
            self.input = BytesMut::new();
            return Pin::new(&mut self.socket).poll_read(cx, buf);
        }
        buf.put_slice(&self.input.split_to(self.input.len().min(buf.remaining())));
        Poll::Ready(Ok(()))
    }

    /// The end of the queue, to append to.
    pub(crate) fn output(&mut self) -> &mut Vec<u8> {
        if self.open.capacity() == 0 {
            self.open.reserve_exact(FIRST_WRITE);
        }
        &mut self.open
    }

    pub(crate) fn queue(&mut self, data: Bytes) {
        if data.len() > COPY_UP_TO {
            self.seal();
            self.sealed_len += data.len();
            self.sealed.push_back(data);
        } else if !data.is_empty() {
            self.output().extend_from_slice(&data);
        }
    }

    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.sealed_len += self.open.len();
            self.sealed.push_back(std::mem::take(&mut self.open).into());
        }
    }

    fn queued(&self) -> usize {
        self.sealed_len + self.open.len()
    }

    /// Ready once more may be queued. This is the back-pressure of the whole edge.
    pub(crate) fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.queued() >= MAX_QUEUED {
            ready!(self.poll_write_some(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.queued() > 0 {
            ready!(self.poll_write_some(cx))?;
        }
        if self.unflushed {
            ready!(on_socket!(&mut self.socket, stream => stream.poll_flush(cx)))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write_some(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut written = if self.sealed.is_empty() {
            ready!(on_socket!(&mut self.socket, stream => stream.poll_write(cx, &self.open)))?
        } else {
            let mut slices = [IoSlice::new(&[]); MAX_SLICES];
            let pieces = self.sealed.iter().map(|piece| &piece[..]).chain([&self.open[..]]);
            let used = slices.iter_mut().zip(pieces).map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
            ready!(on_socket!(&mut self.socket, stream => stream.poll_write_vectored(cx, &slices[..used])))?
        };
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        self.unflushed = matches!(self.socket, Socket::Tls(_));
        if written == self.queued() {
            (self.sealed, self.sealed_len, self.open) = Default::default();
            return Poll::Ready(Ok(()));
        }
        self.seal();
        self.sealed_len -= written;
        while let Some(piece) = self.sealed.pop_front_if(|piece| piece.len() <= written) {
            written -= piece.len();
        }
        if let Some(piece) = self.sealed.front_mut() {
            piece.advance(written);
        }
        Poll::Ready(Ok(()))
    }

    /// Flushes, then tells the peer that nothing more will come.
    pub(crate) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        on_socket!(&mut self.socket, stream => stream.poll_shutdown(cx))
    }

    /// Closes with a reset, which no reader can take for a clean end.
    pub(crate) fn reset(self) {
        let stream = match &self.socket {
            Socket::Tcp(stream) => stream,
            Socket::Tls(tls) => tls.get_ref().0,
            Socket::Unix(_) => return,
        };
        let _ = stream.set_zero_linger();
    }
}
