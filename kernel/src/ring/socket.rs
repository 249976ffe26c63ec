//! What the ring does for one socket, and what has come of it.

use std::cell::RefCell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::task::Waker;

use bytes::BytesMut;
use io_uring::types::Fd;
use io_uring::{opcode, squeue};
use rustix::io::Errno;

use super::{GROUP, Order, Queue};

/// With this much received and not taken, the kernel is told to stop receiving, and TCP pushes back.
const MAX_INBOX: usize = 16 << 10;
/// The kernel stops by itself after this much. Before Linux 6.17 it can't, and one turn may bring in the whole pool.
const MAX_RECEIVE: u32 = 64 << 10;
/// After a large read, this many small ones are still made directly.
pub(super) const BULK_READS: u8 = 4;

/// A socket runs at most one of each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    /// Stays armed, and completes for each piece that arrives.
    Receive,
    Send,
    AwaitInput,
    AwaitRoom,
}

/// It stays open for as long as an operation runs.
pub(super) struct Socket {
    pub(super) descriptor: OwnedFd,
    pub(super) queue: Rc<Queue>,
    pub(super) state: RefCell<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// A bit for each operation that is queued or with the kernel, and for each that is being cancelled.
    running: u8,
    cancelled: u8,
    pub(super) inbox: BytesMut,
    /// How the input has ended, after what is in `inbox`.
    pub(super) end: Option<Result<(), Errno>>,
    /// While it is above zero, input is read or spliced directly, and the ring only waits for it.
    pub(super) bulk: u8,
    /// Whether a direct read may find something.
    pub(super) may_read: bool,
    pub(super) reader: Option<Waker>,
    pub(super) outbox: Vec<u8>,
    /// The kernel has the address of `outbox`, which must stay as it is.
    pub(super) is_lent: bool,
    pub(super) send_error: Option<Errno>,
    pub(super) writer: Option<Waker>,
    pub(super) is_dropped: bool,
}

impl Operation {
    pub(super) const ALL: [Self; 4] = [Self::Receive, Self::Send, Self::AwaitInput, Self::AwaitRoom];

    fn bit(self) -> u8 {
        1 << self as u8
    }

    /// The two lowest bits of a socket's address are free.
    pub(super) fn tag(self, socket: *const Socket) -> u64 {
        socket.expose_provenance() as u64 | self as u64
    }

    pub(super) fn untag(tag: u64) -> (*const Socket, Self) {
        (std::ptr::with_exposed_provenance(tag as usize & !3), Self::ALL[tag as usize & 3])
    }
}

impl State {
    pub(super) fn is_running(&self, operation: Operation) -> bool {
        self.running & operation.bit() != 0
    }
}

impl Socket {
    pub(super) fn is_running(&self, operation: Operation) -> bool {
        self.state.borrow().is_running(operation)
    }

    /// Unless it runs already.
    pub(super) fn start(self: &Rc<Self>, state: &mut State, operation: Operation) {
        if !state.is_running(operation) {
            state.running |= operation.bit();
            self.queue.push(Order::Start(self.clone(), operation));
        }
    }

    pub(super) fn cancel(self: &Rc<Self>, state: &mut State, operation: Operation) {
        if state.running & !state.cancelled & operation.bit() != 0 {
            state.cancelled |= operation.bit();
            self.queue.push(Order::Cancel(self.clone(), operation));
        }
    }

    pub(super) fn entry(&self, operation: Operation) -> squeue::Entry {
        let descriptor = Fd(self.descriptor.as_raw_fd());
        match operation {
            Operation::Receive => {
                let most = if self.queue.refuses_limits.get() { 0 } else { MAX_RECEIVE };
                opcode::RecvMulti::new(descriptor, GROUP).total_len(most).build()
            }
            Operation::Send => {
                let mut state = self.state.borrow_mut();
                state.is_lent = true;
                let (start, length) = (state.outbox.as_ptr(), state.outbox.len() as u32);
                opcode::Send::new(descriptor, start, length).flags(libc::MSG_NOSIGNAL).build()
            }
            Operation::AwaitInput => opcode::PollAdd::new(descriptor, libc::POLLIN as u32).build(),
            Operation::AwaitRoom => opcode::PollAdd::new(descriptor, libc::POLLOUT as u32).build(),
        }
    }

    /// Returns the task that waits for this.
    pub(super) fn complete(
        self: &Rc<Self>,
        operation: Operation,
        result: Result<usize, Errno>,
        data: &[u8],
        is_last: bool,
    ) -> Option<Waker> {
        let state = &mut *self.state.borrow_mut();
        if is_last {
            state.running &= !operation.bit();
            state.cancelled &= !operation.bit();
        }
        match operation {
            Operation::Receive => {
                self.received(state, result, data);
                state.reader.take()
            }
            Operation::Send => {
                self.sent(state, result);
                state.writer.take()
            }
            Operation::AwaitInput => {
                state.may_read = true;
                state.reader.take()
            }
            Operation::AwaitRoom => state.writer.take(),
        }
    }

    fn received(self: &Rc<Self>, state: &mut State, result: Result<usize, Errno>, data: &[u8]) {
        match result {
            Ok(0) => state.end = Some(state.clean_end()),
            Ok(_) if state.inbox.is_empty() => state.inbox = data.into(),
            Ok(_) => state.inbox.extend_from_slice(data),
            // Others have had this turn's buffers, so this one reads for itself.
            Err(Errno::NOBUFS | Errno::CANCELED) => state.may_read = true,
            Err(Errno::INVAL) => {
                self.queue.refuses_limits.set(true);
                state.may_read = true;
            }
            Err(error) => state.end = Some(Err(error)),
        }
        if state.inbox.len() >= MAX_INBOX {
            state.bulk = BULK_READS;
            self.cancel(state, Operation::Receive);
        }
    }

    fn sent(self: &Rc<Self>, state: &mut State, result: Result<usize, Errno>) {
        state.is_lent = false;
        match result {
            Ok(sent) if sent < state.outbox.len() && !state.is_dropped => {
                state.outbox.drain(..sent);
                self.start(state, Operation::Send);
            }
            ended => (state.outbox, state.send_error) = (Vec::new(), ended.err()),
        }
    }
}

impl State {
    /// Linux tells of a reset once. If that was to a send, the end that a read then finds is no clean one.
    pub(super) fn clean_end(&self) -> Result<(), Errno> {
        self.send_error.filter(|error| *error != Errno::PIPE).map_or(Ok(()), Err)
    }
}
