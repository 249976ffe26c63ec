//! Links between nodes, for peers that have no direct path. Every node is a relay for those that can dial it.
//!
//! A link is mutual TLS, over QUIC or else over the API port. It carries WireGuard's datagrams as they
//! are, so a relay sees no plaintext. Both ends of a link pass a frame on, or take it in, by one rule.

mod choice;
pub(crate) mod frame;
mod lobby;
mod quic;
mod tls;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use zarpa_proto::trust::NodeCertificate;

pub(crate) use self::choice::Relays;
use self::frame::Heading;
use self::lobby::Lobby;
pub(crate) use self::quic::listen;
pub(crate) use self::tls::accept;
use crate::Shared;
use crate::inbound::{self, Origin};
use crate::observe::Dropped;
use crate::packet::Frames;
use crate::path::Route;
use crate::peer::Peer;

/// Frames that wait for a link, and bytes that wait inside it. More would only delay all that shares a slow one.
const MAX_QUEUED: usize = 512;
const MAX_UNSENT: usize = 256 << 10;
const MAX_LINKS_A_NODE: usize = 4;

pub(crate) struct Links {
    /// By the node at the other end; the newest last.
    all: Mutex<HashMap<u64, Vec<Arc<Link>>>>,
    frames: Mutex<Frames>,
    lobby: Lobby,
}

struct Link {
    transport: Transport,
    is_dialled: bool,
    queue: mpsc::Sender<Bytes>,
    closed: CancellationToken,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Transport {
    Tls,
    Quic,
}

/// A link for as long as it is in the table.
struct Open {
    shared: Arc<Shared>,
    node: u64,
    link: Arc<Link>,
}

impl Links {
    pub(crate) fn new(has_offloads: bool) -> Self {
        Self { all: Mutex::default(), frames: Frames::new(has_offloads).into(), lobby: Lobby::default() }
    }

    fn to(&self, node: u64) -> Option<Arc<Link>> {
        self.all.lock().get(&node)?.iter().max_by_key(|link| link.transport).cloned()
    }

    pub(crate) fn transport(&self, node: u64) -> Option<Transport> {
        self.to(node).map(|link| link.transport)
    }

    fn has_dialled(&self, node: u64) -> bool {
        self.all.lock().get(&node).is_some_and(|links| links.iter().any(|link| link.is_dialled))
    }

    /// The relays that we have dialled, and the peer's own link.
    pub(crate) fn routes_to(&self, peer: &Peer) -> Vec<Route> {
        let all = self.all.lock();
        let useful = all.iter().filter(|(node, links)| **node == peer.id || links.iter().any(|link| link.is_dialled));
        useful.map(|(node, _)| Route::Relay(*node)).collect()
    }

    pub(crate) fn close_unless(&self, is_member: impl Fn(u64) -> bool) {
        let all = self.all.lock();
        all.iter()
            .filter(|(node, _)| !is_member(**node))
            .flat_map(|(_, links)| links)
            .for_each(|it| it.closed.cancel());
    }
}

pub(crate) fn send(shared: &Shared, via: u64, to: u64, datagram: &[u8]) {
    queue(shared, via, Heading::To(to), datagram);
}

fn queue(shared: &Shared, node: u64, heading: Heading, datagram: &[u8]) -> bool {
    let link = shared.links.to(node).ok_or(Dropped::NoPath);
    let queued = link.and_then(|link| link.queue.try_send(heading.frame(datagram)).map_err(|_| Dropped::QueueFull));
    queued.map_err(|why| shared.counters.count(why)).is_ok()
}

/// The member whose certificate TLS has verified.
fn member(shared: &Shared, chain: &[CertificateDer<'_>]) -> Option<u64> {
    let NodeCertificate { id, .. } = NodeCertificate::parse(chain.first()?)?;
    shared.roster.borrow().node(id).map(|_| id)
}

impl Open {
    /// Also returns the frames that are to go out by it.
    fn new(shared: &Arc<Shared>, node: u64, transport: Transport, is_dialled: bool) -> (Self, mpsc::Receiver<Bytes>) {
        let (queue, outgoing) = mpsc::channel(MAX_QUEUED);
        let link = Arc::new(Link { transport, is_dialled, queue, closed: CancellationToken::new() });
        {
            let mut all = shared.links.all.lock();
            let links = all.entry(node).or_default();
            links.push(link.clone());
            links.iter().rev().skip(MAX_LINKS_A_NODE).for_each(|old| old.closed.cancel());
        }
        for peer in shared.peers.load().by_id.values().filter(|peer| is_dialled || peer.id == node) {
            peer.try_routes(shared, [Route::Relay(node)]);
        }
        (Self { shared: shared.clone(), node, link }, outgoing)
    }

    /// Until one of them ends, or the link is closed.
    async fn run(&self, read: impl Future<Output = Option<()>>, write: impl Future<Output = Option<()>>) {
        tokio::select! {
            _ = read => {}
            _ = write => {}
            () = self.link.closed.cancelled() => {}
        }
    }

    fn take(&self, frame: &[u8]) {
        let shared = &*self.shared;
        let (node, datagram) = match Heading::parse(frame) {
            Some((Heading::To(node), datagram)) if node == shared.id => (self.node, datagram),
            Some((Heading::From(node), datagram)) => (node, datagram),
            Some((Heading::To(node), datagram)) => {
                if queue(shared, node, Heading::From(self.node), datagram) {
                    shared.counters.relayed.fetch_add(datagram.len() as u64, Relaxed);
                }
                return;
            }
            None => return shared.counters.count(Dropped::Malformed),
        };
        let (origin, frames) = (Origin { route: Route::Relay(self.node), node }, &mut *shared.links.frames.lock());
        inbound::receive(shared, origin, datagram, datagram.len(), frames);
        crate::io::write_frames(shared, shared.device.queues[0].as_fd(), frames);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        let mut all = self.shared.links.all.lock();
        let links = all.entry(self.node).or_default();
        links.retain(|link| !Arc::ptr_eq(link, &self.link));
        if links.is_empty() {
            all.remove(&self.node);
            drop(all);
            let peers = self.shared.peers.load();
            peers.by_id.values().for_each(|peer| peer.tunnel.lock().paths.remove(Route::Relay(self.node)));
        }
    }
}
