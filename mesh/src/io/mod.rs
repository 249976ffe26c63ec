//! The threads that move packets, and their system calls: by io_uring, or else by epoll.

#![allow(unsafe_code)]

mod epoll;
mod message;
mod socket;
mod uring;

use std::io;
use std::net::UdpSocket;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;
use std::thread::{Builder, JoinHandle};

use rustix::io::Errno;

pub(crate) use self::epoll::{send_one, write_frames};
pub(crate) use self::socket::{QUIC_MARK, Sockets};
use crate::Shared;
use crate::inbound::{self, Origin};
use crate::observe::Dropped;
use crate::outbound::{self, Datagrams};
use crate::packet::Frames;
use crate::path::{Endpoints, Route};
use crate::running::Vital;

/// For one read: 64 KiB, and the headers that the kernel puts before them.
const BUFFER: usize = (64 << 10) + 512;

/// One thread's socket and queue of the device, and what it has for each.
pub(crate) struct Shard {
    shared: Arc<Shared>,
    socket: UdpSocket,
    /// The thread for handshakes has none.
    queue: Option<usize>,
    datagrams: Datagrams,
    frames: Frames,
}

impl Shard {
    pub(crate) fn new(shared: Arc<Shared>, socket: UdpSocket, queue: Option<usize>) -> Self {
        let (datagrams, frames) =
            (Datagrams::new(shared.offloads.send.load(Relaxed)), Frames::new(shared.offloads.device));
        Self { shared, socket, queue, datagrams, frames }
    }

    /// Runs until the mesh is stopped. Also returns why it does not use io_uring, if it was to.
    pub(crate) fn spawn(mut self, name: String, try_uring: bool) -> io::Result<(JoinHandle<()>, Option<io::Error>)> {
        let (say, refusal) = channel();
        let thread = Builder::new().name(name).spawn(move || {
            let _vital = Vital(self.shared.clone());
            let ring = try_uring.then(|| uring::Ring::new(&mut self)).transpose();
            let ring = ring.map_err(|error| say.send(error)).ok().flatten();
            drop(say);
            let ended = match ring {
                Some(ring) => ring.run(&mut self),
                None => epoll::run(&mut self),
            };
            if let Err(error) = ended {
                self.shared.fail(&error);
            }
        })?;
        Ok((thread, refusal.recv().ok()))
    }

    fn device(&self) -> BorrowedFd<'_> {
        self.shared.device.queues[self.queue.unwrap_or(0)].as_fd()
    }

    fn has_room(&self) -> bool {
        self.datagrams.has_room() && self.frames.has_room()
    }

    fn take_frame(&mut self, frame: &mut [u8]) {
        outbound::send(&self.shared, frame, &mut self.datagrams);
    }

    fn take_datagrams(&mut self, (from, stride): (Endpoints, Option<usize>), batch: &[u8]) {
        let origin = Origin { route: Route::Direct(from), node: 0 };
        inbound::receive(&self.shared, origin, batch, stride.unwrap_or(batch.len()), &mut self.frames);
    }

    /// A packet that can't be sent is lost, as on any network.
    fn could_not_send(&mut self, error: Errno) {
        // The route leads over a device that can't segment.
        if error == Errno::IO && std::mem::take(&mut self.datagrams.has_gso) {
            self.shared.lose_gso();
        }
        self.shared.counters.count(if error == Errno::AGAIN { Dropped::QueueFull } else { Dropped::NoPath });
    }
}
