//! A TCP connection, on its thread's ring if that has one, and otherwise on tokio's epoll.

#![allow(unsafe_code)]

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown};
use rustix::pipe::SpliceFlags;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::ring::{self, Input};

/// No call on a socket fails with this.
const MUST_READ: Errno = Errno::NOMSG;

/// A flush does not wait for the ring to send. A shutdown does, and so does [`Tcp::poll_sent`].
pub struct Tcp(BackEnd);

enum BackEnd {
    Epoll(TcpStream),
    Ring(ring::Stream),
}

impl Tcp {
    /// `stream` is non-blocking.
    pub fn new(stream: std::net::TcpStream) -> io::Result<Self> {
        Ok(Self(match ring::Stream::new(stream.into()) {
            Ok(stream) => BackEnd::Ring(stream),
            Err(descriptor) => BackEnd::Epoll(TcpStream::from_std(descriptor.into())?),
        }))
    }

    pub fn from_tokio(stream: TcpStream) -> io::Result<Self> {
        if ring::Stream::is_available() { Self::new(stream.into_std()?) } else { Ok(Self(BackEnd::Epoll(stream))) }
    }

    /// Appends to `input`, which `make_room` is asked to enlarge only once there is something to read.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        input: &mut BytesMut,
        make_room: impl Fn(&mut BytesMut),
    ) -> Poll<io::Result<usize>> {
        let stream = match &mut self.0 {
            BackEnd::Ring(stream) => stream,
            BackEnd::Epoll(stream) => {
                ready!(stream.poll_read_ready(cx))?;
                make_room(input);
                return tokio_util::io::poll_read_buf(Pin::new(stream), cx, input);
            }
        };
        let read = |socket: BorrowedFd<'_>| {
            make_room(input);
            let (_, read) = rustix::net::recv(socket, input.spare_capacity_mut(), RecvFlags::empty())?;
            // SAFETY: the kernel has filled that much of the spare capacity.
            unsafe { input.set_len(input.len() + read) };
            Ok(read)
        };
        Poll::Ready(Ok(match ready!(stream.poll_input(cx, std::mem::take, read))? {
            Input::Read(read) => read,
            Input::Received(received) => {
                let length = received.len();
                input.unsplit(received);
                length
            }
        }))
    }

    /// Moves up to `most` bytes into an empty pipe. `None` if the next ones must be read.
    pub fn poll_splice_to(
        &self,
        cx: &mut Context<'_>,
        pipe: impl AsFd,
        most: usize,
    ) -> Poll<io::Result<Option<usize>>> {
        let shift = |socket: BorrowedFd<'_>| match splice(socket, &pipe, most) {
            // A splice stops for good at an urgent byte, which only a read steps over.
            Ok(0) | Err(Errno::AGAIN) => rustix::net::recv(socket, &mut [0], RecvFlags::PEEK)
                .and_then(|(_, seen)| if seen == 0 { Ok(0) } else { Err(MUST_READ) }),
            spliced => spliced,
        };
        let spliced = match &self.0 {
            BackEnd::Epoll(stream) => poll_io(stream, Interest::READABLE, cx, shift).map_ok(Some),
            BackEnd::Ring(stream) => {
                stream.expect_bulk();
                stream.poll_input(cx, |_| (), shift).map_ok(|it| if let Input::Read(it) = it { Some(it) } else { None })
            }
        };
        Poll::Ready(
            ready!(spliced)
                .or_else(|error| if Errno::from_io_error(&error) == Some(MUST_READ) { Ok(None) } else { Err(error) }),
        )
    }

    /// Moves up to `most` bytes out of a pipe that holds them.
    pub fn poll_splice_from(&self, cx: &mut Context<'_>, pipe: impl AsFd, most: usize) -> Poll<io::Result<usize>> {
        let shift = |socket: BorrowedFd<'_>| splice(&pipe, socket, most);
        match &self.0 {
            BackEnd::Epoll(stream) => poll_io(stream, Interest::WRITABLE, cx, shift),
            BackEnd::Ring(stream) => stream.poll_output(cx, shift),
        }
    }

    /// Ready once the kernel has all that was written.
    pub fn poll_sent(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.0 {
            BackEnd::Epoll(_) => Poll::Ready(Ok(())),
            BackEnd::Ring(stream) => stream.poll_sent(cx),
        }
    }
}

fn splice(from: impl AsFd, to: impl AsFd, most: usize) -> Result<usize, Errno> {
    rustix::pipe::splice(from, None, to, None, most, SpliceFlags::MOVE | SpliceFlags::NONBLOCK)
}

pub(crate) fn send(socket: BorrowedFd<'_>, pieces: &[IoSlice<'_>]) -> Result<usize, Errno> {
    rustix::net::sendmsg(socket, pieces, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
}

fn poll_io(
    stream: &TcpStream,
    interest: Interest,
    cx: &mut Context<'_>,
    call: impl Fn(BorrowedFd<'_>) -> Result<usize, Errno>,
) -> Poll<io::Result<usize>> {
    loop {
        ready!(if interest.is_readable() { stream.poll_read_ready(cx) } else { stream.poll_write_ready(cx) })?;
        match stream.try_io(interest, || Ok(call(stream.as_fd())?)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            done => return Poll::Ready(done),
        }
    }
}

impl AsFd for Tcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            BackEnd::Epoll(stream) => stream.as_fd(),
            BackEnd::Ring(stream) => stream.as_fd(),
        }
    }
}

impl AsyncRead for Tcp {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let stream = match &mut self.get_mut().0 {
            BackEnd::Epoll(stream) => return Pin::new(stream).poll_read(cx, buf),
            BackEnd::Ring(stream) => stream,
        };
        let room = buf.remaining();
        let take =
            |inbox: &mut BytesMut| if inbox.len() <= room { std::mem::take(inbox) } else { inbox.split_to(room) };
        let read = |socket: BorrowedFd<'_>| rustix::io::read(socket, buf.initialize_unfilled());
        match ready!(stream.poll_input(cx, take, read))? {
            Input::Received(received) => buf.put_slice(received.chunk()),
            Input::Read(read) => buf.advance(read),
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        match &mut self.get_mut().0 {
            BackEnd::Epoll(stream) => Pin::new(stream).poll_write(cx, data),
            BackEnd::Ring(stream) => stream.poll_write(cx, &[IoSlice::new(data)]),
        }
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match &mut self.get_mut().0 {
            BackEnd::Epoll(stream) => Pin::new(stream).poll_write_vectored(cx, pieces),
            BackEnd::Ring(stream) => stream.poll_write(cx, pieces),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_sent(cx))?;
        Poll::Ready(match rustix::net::shutdown(&*self, Shutdown::Write) {
            Err(Errno::NOTCONN) => Ok(()),
            done => Ok(done?),
        })
    }
}
