//! Out of a tunnel and towards the device: decrypt, check the addresses, and queue.

use boringtun::noise::errors::WireGuardError;
use boringtun::noise::{Packet, Tunn, TunnResult};

use crate::Shared;
use crate::observe::Dropped;
use crate::packet::{self, Frames};
use crate::path::Route;
use crate::peer::Peer;
use crate::probe::Echo;

/// Where a datagram came from.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) route: Route,
    /// Who the relay says that it is from. Only the way back depends on that.
    pub(crate) node: u64,
}

/// `batch` holds datagrams of `stride` bytes, of which the last may be shorter.
pub(crate) fn receive(shared: &Shared, origin: Origin, batch: &[u8], stride: usize, out: &mut Frames) {
    if batch.is_empty() {
        return shared.counters.count(Dropped::Malformed);
    }
    let (peers, mut datagrams) = (shared.peers.load(), batch.chunks(stride.max(1)).peekable());
    while let Some(first) = datagrams.next() {
        let Some(index) = receiver(first) else {
            shared.door.take(shared, origin, first);
            continue;
        };
        let same = std::iter::from_fn(|| datagrams.next_if(|next| receiver(next) == Some(index)));
        match peers.by_index.get(&index) {
            Some(peer) => decrypt(shared, peer, origin.route, [first].into_iter().chain(same), out),
            None => shared.counters.count(Dropped::Unauthentic),
        }
    }
}

/// The index of the peer, if this is data.
fn receiver(datagram: &[u8]) -> Option<u32> {
    match Tunn::parse_incoming_packet(datagram) {
        Ok(Packet::PacketData(data)) => Some(data.receiver_idx >> 8),
        _ => None,
    }
}

fn decrypt<'a>(
    shared: &Shared,
    peer: &Peer,
    route: Route,
    datagrams: impl Iterator<Item = &'a [u8]>,
    out: &mut Frames,
) {
    let (tunnel, mut is_heard, mut has_news) = (&mut *peer.tunnel.lock(), false, false);
    for datagram in datagrams {
        let open = |room: &mut [u8]| {
            match tunnel.noise.decapsulate(None, datagram, room) {
                TunnResult::WriteToTunnelV4(packet, _) if packet::addresses(packet) == Some((peer.ip, shared.ip)) => {
                    is_heard = true;
                    let Some(echo) = Echo::parse(packet) else {
                        tunnel.received += packet.len() as u64;
                        return Some(packet.len());
                    };
                    peer.take_echo(shared, tunnel, route, echo);
                    has_news = true;
                }
                // A keep-alive, such as the one that completes a handshake.
                TunnResult::Done => (is_heard, has_news) = (true, true),
                TunnResult::Err(error) => shared.counters.count(error.into()),
                _ => shared.counters.count(Dropped::WrongAddress),
            }
            None
        };
        if !out.push(datagram.len(), open) {
            shared.counters.count(Dropped::QueueFull);
        }
    }
    if is_heard {
        tunnel.paths.heard(route);
    }
    if has_news {
        peer.tend(shared, tunnel);
    }
}

impl From<WireGuardError> for Dropped {
    fn from(error: WireGuardError) -> Self {
        use WireGuardError::{DuplicateCounter, InvalidCounter, InvalidPacket, WrongTai64nTimestamp};
        match error {
            DuplicateCounter | InvalidCounter | WrongTai64nTimestamp => Self::Replayed,
            InvalidPacket => Self::Malformed,
            _ => Self::Unauthentic,
        }
    }
}
