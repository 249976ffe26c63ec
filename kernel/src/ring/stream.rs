//! A task's side of a socket on the ring.
//!
//! Small messages go through the ring, with no system call of their own. Bulk is read and written
//! directly, where one call moves enough and a further copy would cost more than it does.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::BytesMut;
use rustix::io::Errno;
use tokio::task::coop::poll_proceed;

use super::CURRENT;
use super::socket::{BULK_READS, Operation, Socket};

/// A larger write is made directly.
const MAX_OUTBOX: usize = 32 << 10;
const BULK_READ: usize = 8 << 10;

pub(crate) struct Stream(Rc<Socket>);

/// What there is to read.
pub(crate) enum Input<T> {
    /// The ring has received it.
    Received(T),
    /// This much was read directly. Zero is the end.
    Read(usize),
}

fn wait<T>(waker: &mut Option<Waker>, cx: &Context<'_>) -> Poll<T> {
    waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
    Poll::Pending
}

impl Stream {
    pub(crate) fn is_available() -> bool {
        CURRENT.with_borrow(|queue| queue.strong_count() > 0)
    }

    /// It comes back on a thread without a ring.
    pub(crate) fn new(descriptor: OwnedFd) -> Result<Self, OwnedFd> {
        match CURRENT.with_borrow(std::rc::Weak::upgrade) {
            Some(queue) => Ok(Self(Rc::new(Socket { descriptor, queue, state: RefCell::default() }))),
            None => Err(descriptor),
        }
    }

    /// Has `take` deal with what the ring has received, or else `read` fetch up to `most` bytes.
    pub(crate) fn poll_input<T>(
        &self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut BytesMut) -> T,
        mut read: impl FnMut(BorrowedFd<'_>) -> Result<usize, Errno>,
    ) -> Poll<io::Result<Input<T>>> {
        let state = &mut *self.0.state.borrow_mut();
        if !state.inbox.is_empty() {
            return Poll::Ready(Ok(Input::Received(take(&mut state.inbox))));
        }
        if let Some(end) = state.end {
            return Poll::Ready(Ok(end.map(|()| Input::Read(0))?));
        }
        if !state.is_running(Operation::Receive) && !state.is_running(Operation::AwaitInput) {
            if state.may_read {
                ready!(poll_proceed(cx)).made_progress();
                match read(self.as_fd()) {
                    Err(Errno::AGAIN) => state.may_read = false,
                    Ok(0) => return Poll::Ready(Ok(state.clean_end().map(|()| Input::Read(0))?)),
                    read => {
                        let read = read?;
                        state.bulk = if read >= BULK_READ { BULK_READS } else { state.bulk.saturating_sub(1) };
                        return Poll::Ready(Ok(Input::Read(read)));
                    }
                }
            }
            self.0.start(state, if state.bulk > 0 { Operation::AwaitInput } else { Operation::Receive });
        }
        wait(&mut state.reader, cx)
    }

    /// Says that bulk is coming, which is not to be copied through the ring.
    pub(crate) fn expect_bulk(&self) {
        let state = &mut *self.0.state.borrow_mut();
        state.bulk = state.bulk.max(1);
        self.0.cancel(state, Operation::Receive);
    }

    /// A small write is taken at once, and goes out with the turn's others. Its failure shows in a later call.
    pub(crate) fn poll_write(&self, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let length = pieces.iter().map(|piece| piece.len()).sum();
        {
            let state = &mut *self.0.state.borrow_mut();
            let is_free = !state.is_lent && state.send_error.is_none() && !state.is_running(Operation::AwaitRoom);
            if is_free && (1..=MAX_OUTBOX - state.outbox.len()).contains(&length) {
                state.outbox.reserve(length);
                pieces.iter().for_each(|piece| state.outbox.extend_from_slice(piece));
                self.0.start(state, Operation::Send);
                return Poll::Ready(Ok(length));
            }
        }
        self.poll_output(cx, |socket| crate::tcp::send(socket, pieces))
    }

    /// Has `write` put bytes into the socket itself, behind those of earlier writes.
    pub(crate) fn poll_output(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(BorrowedFd<'_>) -> Result<usize, Errno>,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_sent(cx))?;
        let state = &mut *self.0.state.borrow_mut();
        if !state.is_running(Operation::AwaitRoom) {
            ready!(poll_proceed(cx)).made_progress();
            match write(self.as_fd()) {
                Err(Errno::AGAIN) => self.0.start(state, Operation::AwaitRoom),
                written => return Poll::Ready(Ok(written?)),
            }
        }
        wait(&mut state.writer, cx)
    }

    /// Ready once the kernel has all that was written.
    pub(crate) fn poll_sent(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let state = &mut *self.0.state.borrow_mut();
        if state.is_running(Operation::Send) {
            return wait(&mut state.writer, cx);
        }
        Poll::Ready(state.send_error.map_or(Ok(()), |error| Err(error.into())))
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.descriptor.as_fd()
    }
}

/// A queued write gets one try.
impl Drop for Stream {
    fn drop(&mut self) {
        let state = &mut *self.0.state.borrow_mut();
        (state.is_dropped, state.reader, state.writer) = (true, None, None);
        Operation::ALL.into_iter().for_each(|operation| self.0.cancel(state, operation));
    }
}
