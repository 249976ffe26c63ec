//! From the device into a tunnel: split, encrypt, and queue in runs that leave in one send each.

use std::ops::Range;

use boringtun::noise::TunnResult;

use crate::Shared;
use crate::observe::Dropped;
use crate::packet::{self, Offload};
use crate::path::{Endpoints, Route};
use crate::peer::{DATA, MAX_DATAGRAM};

const ARENA: usize = 256 << 10;
pub(crate) const MAX_RUNS: usize = 256;
/// What one read of the device can become, with segments of the least usual size.
const BATCH: (usize, usize) = (96 << 10, 128);
/// The kernel's limits for one send.
const MAX_SEGMENTS: usize = 64;
const MAX_RUN: usize = 65_507;

/// Encrypted datagrams that wait for the socket.
pub(crate) struct Datagrams {
    arena: Box<[u8]>,
    runs: Vec<Run>,
    /// Whether the kernel cuts a run into datagrams. Otherwise each run is one.
    pub(crate) has_gso: bool,
}

struct Run {
    to: Endpoints,
    bytes: Range<usize>,
    /// The size of each datagram but the last, which may be shorter.
    stride: usize,
}

/// `frame` is one read of the device.
pub(crate) fn send(shared: &Shared, frame: &mut [u8], out: &mut Datagrams) {
    let (offload, packet) = match frame.split_first_chunk_mut() {
        Some((prefix, packet)) if shared.offloads.device => (Offload::parse(prefix), packet),
        _ => (Offload::default(), frame),
    };
    // The kernel also solicits IPv6 routers on a new device.
    let Some((_, to)) = packet::addresses(packet) else { return };
    let peers = shared.peers.load();
    let Some(peer) = peers.by_ip.get(&to) else { return shared.counters.count(Dropped::NoPeer) };
    let tunnel = &mut *peer.tunnel.lock();
    let Some((route, size)) = tunnel.paths.current() else { return shared.counters.count(Dropped::NoPath) };
    tunnel.sent += packet.len() as u64;
    packet::split(packet, offload, size.into(), &mut |packet| {
        let Some(room) = out.room() else { return shared.counters.count(Dropped::QueueFull) };
        let TunnResult::WriteToNetwork(datagram) = tunnel.noise.encapsulate(packet, room) else { return };
        match (route, datagram[0], datagram.len()) {
            (Route::Direct(to), DATA, length) => out.keep(to, length),
            _ => peer.send(shared, &tunnel.paths, datagram),
        }
    });
}

impl Datagrams {
    pub(crate) fn new(has_gso: bool) -> Self {
        Self { arena: vec![0; ARENA].into(), runs: Vec::with_capacity(MAX_RUNS), has_gso }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.end() + BATCH.0 <= ARENA && self.runs.len() + BATCH.1 <= MAX_RUNS
    }

    fn end(&self) -> usize {
        self.runs.last().map_or(0, |run| run.bytes.end)
    }

    fn room(&mut self) -> Option<&mut [u8]> {
        let end = self.end();
        self.arena.get_mut(end..end + MAX_DATAGRAM).filter(|_| self.runs.len() < MAX_RUNS)
    }

    /// Queues what has been written into `room`.
    fn keep(&mut self, to: Endpoints, length: usize) {
        let end = self.end();
        let takes = |run: &Run| {
            let (stride, total) = (run.stride, run.bytes.len());
            run.to == to
                && length <= stride
                && total.is_multiple_of(stride)
                && total + length <= MAX_RUN.min(MAX_SEGMENTS * stride)
        };
        match self.runs.last_mut() {
            Some(run) if self.has_gso && takes(run) => run.bytes.end += length,
            _ => self.runs.push(Run { to, bytes: end..end + length, stride: length }),
        }
    }

    /// Each is one send: where to, the bytes, and the stride.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (Endpoints, &[u8], usize)> {
        self.runs.iter().map(|run| (run.to, &self.arena[run.bytes.clone()], run.stride))
    }

    pub(crate) fn clear(&mut self) {
        self.runs.clear();
    }
}
