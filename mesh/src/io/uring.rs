//! A shard on io_uring: one system call sends all that a turn has made, and brings the next turn's input.
//!
//! Both reads stay armed, and fill buffers from rings that are registered with the kernel. Writes to the
//! device come from a registered buffer too. The read of the device takes Linux 6.7.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::types::{CancelBuilder, Fd, RecvMsgOut, SubmitArgs};
use io_uring::{EnterFlags, IoUring, Probe, cqueue, opcode, squeue};
use rustix::io::Errno;
use zarpa_kernel::ring::Pool;

use super::message::{self, Message};
use super::{BUFFER, Shard};
use crate::observe::Dropped;
use crate::outbound::MAX_RUNS;

/// These two also number the groups of buffers.
const DEVICE: u64 = 0;
const SOCKET: u64 = 1;
const STOP: u64 = 2;
const SENT: u64 = 3;
const WRITTEN: u64 = 4;
/// For all that one turn can make.
const ENTRIES: u32 = 1024;
const BUFFERS: usize = 32;

pub(super) struct Ring {
    ring: IoUring,
    /// Each buffer is either with the kernel, or named in `input`.
    pools: [Pool<BUFFERS, BUFFER>; 2],
    is_armed: [bool; 2],
    /// Before Linux 6.15, an idle shard shows as waiting for a disk.
    waiting: EnterFlags,
    /// Reads that are done: the side, the buffer and the length.
    input: VecDeque<(usize, u16, usize)>,
    sends: Box<[Message]>,
    /// Tells the kernel how much room to leave before each receive.
    receive: Box<Message>,
}

impl Ring {
    /// On the thread that is to run it.
    pub(super) fn new(shard: &mut Shard) -> io::Result<Self> {
        let (ring, mut probe) = (
            IoUring::builder().setup_single_issuer().setup_defer_taskrun().setup_submit_all().build(ENTRIES)?,
            Probe::new(),
        );
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::ReadMulti::CODE) {
            return Err(io::Error::other("this kernel is older than 6.7"));
        }
        let arena = shard.frames.arena();
        let arena = libc::iovec { iov_base: arena.as_mut_ptr().cast(), iov_len: arena.len() };
        // SAFETY: the arena never moves, and the shard outlives the ring.
        unsafe { ring.submitter().register_buffers(&[arena]) }?;
        // SAFETY: dropping the `Ring` cancels every read.
        let pools = unsafe { [Pool::new(&ring, DEVICE as u16)?, Pool::new(&ring, SOCKET as u16)?] };
        Ok(Self {
            pools,
            is_armed: [false; 2],
            waiting: if ring.params().is_feature_no_iowait() { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() },
            input: VecDeque::with_capacity(2 * BUFFERS),
            sends: (0..MAX_RUNS).map(|_| Message::new()).collect(),
            receive: Message::new().into(),
            ring,
        })
    }

    pub(super) fn run(mut self, shard: &mut Shard) -> io::Result<()> {
        let stop = opcode::PollAdd::new(Fd(shard.shared.stop.as_raw_fd()), libc::POLLIN as u32);
        push(&mut self.ring, &stop.build().user_data(STOP))?;
        loop {
            let unfinished = self.queue_output(shard)?;
            self.arm(shard)?;
            if !self.complete(shard, unfinished)? {
                return Ok(());
            }
            shard.datagrams.clear();
            shard.frames.clear();
            while shard.has_room()
                && let Some((side, id, length)) = self.input.pop_front()
            {
                let filled = &mut self.pools[side].buffer(id)[..length];
                if side as u64 == DEVICE {
                    shard.take_frame(filled);
                } else if let Ok(parts) = RecvMsgOut::parse(filled, self.receive.for_receiving(&mut []))
                    && let Some(origin) = message::origin(parts.name_data(), parts.control_data())
                {
                    shard.take_datagrams(origin, parts.payload_data());
                }
                self.pools[side].give(id);
            }
        }
    }

    fn queue_output(&mut self, shard: &mut Shard) -> io::Result<usize> {
        let (socket, device) = (Fd(shard.socket.as_raw_fd()), Fd(shard.device().as_raw_fd()));
        let sends = shard.datagrams.runs().zip(&mut self.sends).map(|((to, bytes, stride), message)| {
            let header = message.for_sending(shard.shared.is_v6(), to, bytes, stride);
            opcode::SendMsg::new(socket, header).flags(libc::MSG_DONTWAIT as u32).build().user_data(SENT)
        });
        let writes = shard.frames.finish().map(|frame| {
            opcode::WriteFixed::new(device, frame.as_ptr(), frame.len() as u32, 0).build().user_data(WRITTEN)
        });
        sends.chain(writes).try_fold(0, |count, entry| push(&mut self.ring, &entry).map(|()| count + 1))
    }

    /// A read ends when its buffers run out, and starts again once some are back.
    fn arm(&mut self, shard: &Shard) -> io::Result<()> {
        for side in [DEVICE, SOCKET] {
            let held = self.input.iter().filter(|(from, ..)| *from as u64 == side).count();
            if held < BUFFERS && !std::mem::replace(&mut self.is_armed[side as usize], true) {
                let entry = if side == DEVICE {
                    opcode::ReadMulti::new(Fd(shard.device().as_raw_fd()), 0, side as u16).build()
                } else {
                    opcode::RecvMsgMulti::new(
                        Fd(shard.socket.as_raw_fd()),
                        self.receive.for_receiving(&mut []),
                        side as u16,
                    )
                    .build()
                };
                push(&mut self.ring, &entry.user_data(side))?;
            }
        }
        Ok(())
    }

    /// Returns once the kernel is done with all output and there is input; `false` if it is time to stop.
    fn complete(&mut self, shard: &mut Shard, mut unfinished: usize) -> io::Result<bool> {
        while unfinished > 0 || self.input.is_empty() {
            let wanted = unfinished + usize::from(self.input.is_empty());
            match self.ring.submitter().submit_with_args_and_flags(wanted, &SubmitArgs::new(), self.waiting) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            for done in self.ring.completion() {
                let (kind, flags) = (done.user_data(), done.flags());
                let result = usize::try_from(done.result()).map_err(|_| Errno::from_raw_os_error(-done.result()));
                match (kind, result, cqueue::buffer_select(flags)) {
                    (STOP, ..) => return Ok(false),
                    (SENT, Err(error), _) => shard.could_not_send(error),
                    (WRITTEN, Err(_), _) => shard.shared.counters.count(Dropped::Malformed),
                    (_, result, Some(id)) => self.input.push_back((kind as usize, id, result.unwrap_or(0))),
                    (_, Err(error), _) if error != Errno::NOBUFS => return Err(error.into()),
                    _ => {}
                }
                match self.is_armed.get_mut(kind as usize) {
                    Some(is_armed) => *is_armed = cqueue::more(flags),
                    None => unfinished -= 1,
                }
            }
            if unfinished == 0 && self.is_armed != [true; 2] {
                break;
            }
        }
        Ok(true)
    }
}

fn push(ring: &mut IoUring, entry: &squeue::Entry) -> io::Result<()> {
    // SAFETY: an entry points into the shard's output or into `Ring`. `Ring::complete` waits for each write
    // before that memory is used again, and dropping the `Ring` cancels what is left.
    unsafe { ring.submission().push(entry) }.map_err(io::Error::other)
}

impl Drop for Ring {
    fn drop(&mut self) {
        let _ = self.ring.submitter().register_sync_cancel(None, CancelBuilder::any());
    }
}
