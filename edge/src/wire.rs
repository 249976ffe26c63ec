//! A connection's bytes: the socket, what has been read from it, and what waits to be written.
//!
//! Writes are queued and leave at the next flush, so a head and a small body share one system
//! call. A wire that waits for input with nothing queued holds no buffer.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio_rustls::TlsStream;
use tokio_util::io::poll_read_buf;
use zarpa_kernel::tcp::Tcp;

use crate::pipe::{PIPE_SIZE, Pipe};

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
    Tcp(Tcp),
    Unix(UnixStream),
    Tls(Box<TlsStream<Tcp>>),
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
    /// Queued output is `piped`, then `sealed`, then `open`.
    piped: Option<Pipe>,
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
            piped: None,
            sealed: VecDeque::new(),
            sealed_len: 0,
            open: Vec::new(),
            unflushed: false,
            cut: false,
        }
    }

    /// Whether the kernel sees the same bytes that we do.
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.socket, Socket::Tcp(_))
    }

    /// The socket, if so. What has been read is dropped.
    pub(crate) fn into_plain(self) -> Option<Tcp> {
        if let Socket::Tcp(stream) = self.socket { Some(stream) } else { None }
    }

    fn tcp(&self) -> Option<&Tcp> {
        match &self.socket {
            Socket::Tcp(stream) => Some(stream),
            Socket::Tls(tls) => Some(tls.get_ref().0),
            Socket::Unix(_) => None,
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
        let make_room = |input: &mut BytesMut| {
            if input.is_empty() || input.capacity() - input.len() < MIN_ROOM {
                input.reserve(self.next_read);
            }
        };
        let read = if let Socket::Tcp(stream) = &mut self.socket {
            stream.poll_fill(cx, &mut self.input, make_room)
        } else {
            make_room(&mut self.input);
            poll_read_buf(Pin::new(&mut self.socket), cx, &mut self.input)
        };
        let read = match ready!(read) {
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

    /// Queues up to `most` bytes of `from` without reading them; zero at its end. `None` if they have to be read.
    pub(crate) fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Self,
        most: u64,
    ) -> Poll<io::Result<Option<usize>>> {
        let (Socket::Tcp(source), true, 0) = (&from.socket, self.is_plain(), from.input.len() + self.queued()) else {
            return Poll::Ready(Ok(None));
        };
        let Some(mut pipe) = Pipe::take() else { return Poll::Ready(Ok(None)) };
        let spliced = source.poll_splice_to(cx, &pipe.inlet, most.min(PIPE_SIZE as u64) as usize);
        if let Poll::Ready(Ok(Some(held @ 1..))) = spliced {
            pipe.held = held;
            self.piped = Some(pipe);
            // What is read next is a head, and the less of its body comes with it, the less is copied.
            from.next_read = FIRST_READ;
        } else {
            pipe.put_back();
        }
        spliced
    }

    pub(crate) fn queued(&self) -> usize {
        self.piped.as_ref().map_or(0, |pipe| pipe.held) + self.sealed_len + self.open.len()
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
        if let (Some(pipe), Socket::Tcp(stream)) = (&mut self.piped, &self.socket) {
            pipe.held -= ready!(stream.poll_splice_from(cx, &pipe.outlet, pipe.held))?;
            self.piped.take_if(|pipe| pipe.held == 0).into_iter().for_each(Pipe::put_back);
            return Poll::Ready(Ok(()));
        }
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

    /// Ready once the kernel has all that was flushed, which with io_uring is a turn later.
    pub(crate) fn poll_sent(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.tcp().map_or(Poll::Ready(Ok(())), |stream| stream.poll_sent(cx))
    }

    /// Flushes, then tells the peer that nothing more will come.
    pub(crate) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        on_socket!(&mut self.socket, stream => stream.poll_shutdown(cx))
    }

    /// Closes with a reset, which no reader can take for a clean end.
    pub(crate) fn reset(self) {
        self.tcp().inspect(|stream| drop(SockRef::from(stream).set_linger(Some(Duration::ZERO))));
    }
}
