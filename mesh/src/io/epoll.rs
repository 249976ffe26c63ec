//! A shard on epoll, with a system call for each read and each write.

use std::io;
use std::mem::MaybeUninit;
use std::net::UdpSocket;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, read, retry_on_intr, write};

use super::message::Message;
use super::{BUFFER, Shard};
use crate::Shared;
use crate::observe::Dropped;
use crate::packet::Frames;
use crate::path::Endpoints;

const DEVICE: u64 = 0;
const SOCKET: u64 = 1;
const STOP: u64 = 2;
/// Reads of one side, before the other gets its turn.
const TURN: usize = 64;

pub(super) fn run(shard: &mut Shard) -> io::Result<()> {
    let poller = epoll::create(CreateFlags::CLOEXEC)?;
    let device = shard.queue.map(|_| (shard.device(), DEVICE));
    for (source, token) in [(shard.socket.as_fd(), SOCKET), (shard.shared.stop.as_fd(), STOP)].into_iter().chain(device)
    {
        epoll::add(&poller, source, EventData::new_u64(token), EventFlags::IN)?;
    }
    let (mut buffer, mut events) = (vec![0; BUFFER], [MaybeUninit::uninit(); 3]);
    loop {
        let ready = match epoll::wait(&poller, &mut events, None) {
            Err(Errno::INTR) => continue,
            ready => ready?.0,
        };
        for token in ready.iter().map(|event| event.data.u64()) {
            let take = match token {
                DEVICE => take_frame,
                SOCKET => take_datagrams,
                _ => return Ok(()),
            };
            for _ in 0..TURN {
                match take(shard, &mut buffer) {
                    Ok(()) if shard.has_room() => {}
                    Ok(()) | Err(Errno::AGAIN | Errno::INTR) => break,
                    Err(error) => return Err(error.into()),
                }
            }
            flush(shard);
        }
    }
}

fn take_frame(shard: &mut Shard, buffer: &mut [u8]) -> Result<(), Errno> {
    let length = read(shard.device(), &mut *buffer)?;
    shard.take_frame(&mut buffer[..length]);
    Ok(())
}

fn take_datagrams(shard: &mut Shard, buffer: &mut [u8]) -> Result<(), Errno> {
    let mut message = Message::new();
    // SAFETY: the header points into `message` and `buffer`, which outlive the call.
    let length = count(unsafe { libc::recvmsg(shard.socket.as_raw_fd(), message.for_receiving(buffer), 0) })?;
    message.received().into_iter().for_each(|origin| shard.take_datagrams(origin, &buffer[..length]));
    Ok(())
}

fn flush(shard: &mut Shard) {
    let mut failure = None;
    for (to, bytes, stride) in shard.datagrams.runs() {
        failure = send(&shard.socket, shard.shared.is_v6(), to, bytes, stride).err().or(failure);
    }
    shard.datagrams.clear();
    failure.into_iter().for_each(|error| shard.could_not_send(error));
    write_frames(&shard.shared, shard.shared.device.queues[shard.queue.unwrap_or(0)].as_fd(), &mut shard.frames);
}

pub(crate) fn write_frames(shared: &Shared, device: BorrowedFd<'_>, frames: &mut Frames) {
    for frame in frames.finish() {
        if retry_on_intr(|| write(device, frame)).is_err() {
            shared.counters.count(Dropped::Malformed);
        }
    }
    frames.clear();
}

/// For what is rare, from any thread. A failure shows in the answer that does not come.
pub(crate) fn send_one(shared: &Shared, to: Endpoints, datagram: &[u8]) {
    let _ = send(&shared.socket, shared.is_v6(), to, datagram, datagram.len());
}

fn send(socket: &UdpSocket, is_v6: bool, to: Endpoints, bytes: &[u8], stride: usize) -> Result<usize, Errno> {
    let mut message = Message::new();
    // SAFETY: the header points into `message` and `bytes`, which outlive the call and are only read.
    count(unsafe { libc::sendmsg(socket.as_raw_fd(), message.for_sending(is_v6, to, bytes, stride), 0) })
}

fn count(result: isize) -> Result<usize, Errno> {
    usize::try_from(result).map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::INVAL))
}
