//! The pipes through which bulk goes from one socket to another without leaving the kernel.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

pub(crate) const PIPE_SIZE: usize = 512 << 10;
/// On each thread. A slow reader keeps one, and when all are kept, bytes are copied.
const MAX_OPEN: usize = 64;
const MAX_SPARE: usize = 8;

thread_local! {
    static OPEN: Cell<usize> = const { Cell::new(0) };
    static SPARE: RefCell<Vec<Pipe>> = const { RefCell::new(Vec::new()) };
}

/// A connection has one only while there are bytes in it.
pub(crate) struct Pipe {
    pub(crate) outlet: OwnedFd,
    pub(crate) inlet: OwnedFd,
    pub(crate) held: usize,
}

impl Pipe {
    pub(crate) fn take() -> Option<Self> {
        SPARE.with_borrow_mut(Vec::pop).or_else(|| {
            let opened = (OPEN.get() < MAX_OPEN).then(|| pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC));
            let (outlet, inlet) = opened?.ok()?;
            // Past a user's allowance it stays small, and still works.
            let _ = fcntl_setpipe_size(&inlet, PIPE_SIZE);
            OPEN.set(OPEN.get() + 1);
            Some(Self { outlet, inlet, held: 0 })
        })
    }

    /// It is empty.
    pub(crate) fn put_back(self) {
        SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < MAX_SPARE).then_some(self)));
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        OPEN.set(OPEN.get() - 1);
    }
}
