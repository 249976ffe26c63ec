//! io_uring under a single-threaded tokio runtime.
//!
//! Tasks queue their operations. A driver takes its turn after them, and one system call then sends all
//! that they have written and brings in all that has arrived. When nothing is left to do, the thread
//! sleeps in tokio's epoll, which watches the ring too.
//!
//! Deferred task work would need an eventfd to end that sleep, and Linux 7.3 signals one milliseconds late.

#![allow(unsafe_code)]

mod pool;
mod socket;
mod stream;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};

use io_uring::types::CancelBuilder;
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;

pub use self::pool::Pool;
use self::socket::{Operation, Socket};
pub(crate) use self::stream::{Input, Stream};

const SUBMISSIONS: u32 = 512;
const COMPLETIONS: u32 = 2048;
/// Input is copied out of its buffer at once, so these only bound what one turn brings in.
const BUFFERS: usize = 256;
const BUFFER: usize = 4 << 10;
const GROUP: u16 = 0;

/// How to wait for I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    #[default]
    Auto,
    Uring,
    Epoll,
}

thread_local! {
    static CURRENT: RefCell<Weak<Queue>> = const { RefCell::new(Weak::new()) };
}

/// What a thread's tasks have asked for since the driver's last turn.
#[derive(Default)]
struct Queue {
    orders: RefCell<Vec<Order>>,
    /// Present while the driver sleeps.
    driver: Cell<Option<Waker>>,
    /// The kernel is too old for a receive with a total length.
    refuses_limits: Cell<bool>,
}

enum Order {
    Start(Rc<Socket>, Operation),
    Cancel(Rc<Socket>, Operation),
}

struct Driver {
    ring: IoUring,
    pool: Pool<BUFFERS, BUFFER>,
    queue: Rc<Queue>,
    bell: AsyncFd<OwnedFd>,
}

fn open() -> io::Result<IoUring> {
    IoUring::builder()
        .setup_single_issuer()
        .setup_coop_taskrun()
        .setup_taskrun_flag()
        .setup_submit_all()
        .setup_cqsize(COMPLETIONS)
        .build(SUBMISSIONS)
}

/// Whether a thread could have a ring.
pub fn probe() -> io::Result<()> {
    open().map(drop)
}

/// Gives this thread a ring, which the sockets that it takes up from now on use. It needs Linux 6.0.
pub fn start() -> io::Result<()> {
    let ring = open()?;
    // SAFETY: `ring` is open while its descriptor is copied.
    let bell = crate::socket::watch(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }.try_clone_to_owned()?)?;
    // SAFETY: dropping the driver cancels every read.
    let pool = unsafe { Pool::new(&ring, GROUP) }?;
    let mut driver = Driver { ring, pool, queue: Rc::default(), bell };
    CURRENT.set(Rc::downgrade(&driver.queue));
    tokio::task::spawn_local(poll_fn(move |cx| driver.poll(cx)));
    Ok(())
}

/// For when the runtime has slept. The kernel interrupts that to complete operations, before epoll could tell of them.
pub fn after_sleep() {
    CURRENT.with_borrow(|queue| queue.upgrade().inspect(|queue| queue.wake_driver()));
}

impl Queue {
    fn push(&self, order: Order) {
        self.orders.borrow_mut().push(order);
        self.wake_driver();
    }

    fn wake_driver(&self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }
}

impl Driver {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.queue.driver.take();
        if !self.turn() && !self.has_work() {
            self.queue.driver.set(Some(cx.waker().clone()));
            ready!(self.bell.poll_read_ready(cx))?.clear_ready();
        }
        // It goes behind the tasks that it has woken.
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn has_work(&mut self) -> bool {
        let submission = self.ring.submission();
        !submission.is_empty() || submission.taskrun() || submission.cq_overflow()
    }

    /// Returns whether there may be more to do.
    fn turn(&mut self) -> bool {
        let mut orders = self.queue.orders.borrow_mut();
        let mut submission = self.ring.submission();
        let fitting = orders.len().min(submission.capacity() - submission.len());
        for entry in orders.drain(..fitting).filter_map(Order::into_entry) {
            // SAFETY: an entry points only into its socket, which it keeps alive, and which leaves that memory
            // alone until the entry has completed. There is room for it.
            let _ = unsafe { submission.push(&entry) };
        }
        let (waiting, is_behind) = (submission.len() as u32, !orders.is_empty());
        drop((submission, orders));
        if self.has_work() {
            // SAFETY: there is no argument. What fails for lack of memory, or by a signal, is left for the next turn.
            let _ = unsafe { self.ring.submitter().enter::<()>(waiting, 0, EnterFlags::GETEVENTS.bits(), None) };
        }
        self.reap() | is_behind | !self.queue.orders.borrow().is_empty()
    }

    /// Returns whether it has woken a task.
    fn reap(&mut self) -> bool {
        let mut has_woken = false;
        for done in self.ring.completion().filter(|done| done.user_data() != 0) {
            let (pointer, operation) = Operation::untag(done.user_data());
            let is_last = !cqueue::more(done.flags());
            // SAFETY: the entry was given a reference to this socket, which its last completion brings back.
            let socket = unsafe {
                if !is_last {
                    Rc::increment_strong_count(pointer);
                }
                Rc::from_raw(pointer)
            };
            let result = usize::try_from(done.result()).map_err(|_| Errno::from_raw_os_error(-done.result()));
            let buffer = cqueue::buffer_select(done.flags());
            let data = buffer.map_or(&[][..], |id| &self.pool.buffer(id)[..result.unwrap_or(0)]);
            if let Some(task) = socket.complete(operation, result, data, is_last) {
                task.wake();
                has_woken = true;
            }
            buffer.into_iter().for_each(|id| self.pool.give(id));
        }
        has_woken
    }
}

impl Order {
    fn into_entry(self) -> Option<squeue::Entry> {
        Some(match self {
            Self::Start(socket, operation) => socket.entry(operation).user_data(operation.tag(Rc::into_raw(socket))),
            Self::Cancel(socket, operation) if socket.is_running(operation) => {
                opcode::AsyncCancel::new(operation.tag(Rc::as_ptr(&socket))).build().flags(squeue::Flags::SKIP_SUCCESS)
            }
            Self::Cancel(..) => return None,
        })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        CURRENT.take();
        self.turn();
        let _ = self.ring.submitter().register_sync_cancel(None, CancelBuilder::any());
        // SAFETY: there is no argument. Only now do the cancelled operations end, and let go of their sockets.
        let _ = unsafe { self.ring.submitter().enter::<()>(0, 0, EnterFlags::GETEVENTS.bits(), None) };
        self.reap();
        self.queue.orders.take();
    }
}
