//! Buffers that the kernel picks from as input arrives, so that a read which waits holds none.

use std::io;
use std::sync::atomic::{AtomicU16, Ordering::Release};

use io_uring::IoUring;
use io_uring::types::BufRingEntry;

/// Each buffer is the kernel's, but from the completion that names it until [`Pool::give`].
pub struct Pool<const BUFFERS: usize, const SIZE: usize> {
    page: Box<Page<BUFFERS>>,
    memory: Box<[u8]>,
    tail: u16,
}

/// A ring of buffers must begin a page, which has up to 64 KiB.
#[repr(C, align(65536))]
struct Page<const BUFFERS: usize>([BufRingEntry; BUFFERS]);

impl<const BUFFERS: usize, const SIZE: usize> Pool<BUFFERS, SIZE> {
    /// # Safety
    /// Every read from `group` must have ended before the pool is dropped.
    pub unsafe fn new(ring: &IoUring, group: u16) -> io::Result<Self> {
        // SAFETY: an entry holds only numbers.
        let page = unsafe { Box::<Page<BUFFERS>>::new_zeroed().assume_init() };
        let mut pool = Self { page, memory: vec![0; BUFFERS * SIZE].into(), tail: 0 };
        let address = pool.page.0.as_ptr() as u64;
        // SAFETY: the kernel uses the page only for reads, which the caller ends in time.
        unsafe { ring.submitter().register_buf_ring_with_flags(address, BUFFERS as u16, group, 0) }?;
        (0..BUFFERS as u16).for_each(|id| pool.give(id));
        Ok(pool)
    }

    pub fn buffer(&mut self, id: u16) -> &mut [u8] {
        let start = usize::from(id) % BUFFERS * SIZE;
        // SAFETY: the range lies in `memory`. No reference is made to the other buffers, which the kernel may hold.
        unsafe { std::slice::from_raw_parts_mut((&raw mut *self.memory).cast::<u8>().add(start), SIZE) }
    }

    pub fn give(&mut self, id: u16) {
        let address = self.buffer(id).as_mut_ptr() as u64;
        let entry = &mut self.page.0[usize::from(self.tail) % BUFFERS];
        entry.set_addr(address);
        entry.set_len(SIZE as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned field of the first entry, which only this thread writes.
        unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.page.0.as_mut_ptr()).cast_mut()) }
            .store(self.tail, Release);
    }
}
