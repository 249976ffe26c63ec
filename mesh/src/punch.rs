//! Where a peer may be reached directly: its advertised address, where it was last, and where it says that it is.
//!
//! Two nodes behind NAT call each other through the leader, with the addresses that their other peers see them
//! at. Each then sends to the other's, which opens its own NAT for the answer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use zarpa_proto::host;
use zarpa_proto::v1::{MeshCall, Node};

use crate::back_off::BackOff;
use crate::path::Route;
use crate::{Shared, device};

const FILE: &str = "mesh.paths";
/// Of each kind: on this machine's devices, and as peers see it.
const MAX_ADDRESSES: usize = 6;
/// Devices that lead to no other node.
const LOCAL_DEVICES: [&str; 5] = [device::NAME, "docker", "br-", "veth", "virbr"];
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Calls the peers that have no direct path.
#[derive(Default)]
pub(crate) struct Caller {
    waiting: HashMap<u64, BackOff>,
    /// Our addresses, as they were last told.
    told: Vec<String>,
}

/// With the time at which they were looked up.
#[derive(Default)]
pub(crate) struct OwnAddresses(Mutex<Option<(Vec<String>, Instant)>>);

impl Caller {
    pub(crate) fn tend(&mut self, shared: &Shared, now: Instant) {
        let peers = shared.peers.load();
        let indirect: BTreeSet<_> =
            peers.by_id.values().filter(|peer| !peer.tunnel.lock().paths.is_direct()).map(|peer| peer.id).collect();
        self.waiting.retain(|id, _| indirect.contains(id));
        if let Some(addresses) = (!indirect.is_empty()).then(|| own_addresses(shared)).filter(|it| *it != self.told) {
            self.told = addresses;
            self.waiting.values_mut().for_each(BackOff::reset);
        }
        for id in indirect {
            // Most peers need no call, and are found within the first pause.
            let back_off = self.waiting.entry(id).or_insert_with(|| {
                let mut back_off = BackOff::new(Duration::from_millis(250), Duration::from_secs(20));
                back_off.is_due(now);
                back_off
            });
            if back_off.is_due(now) {
                shared.host.call(MeshCall { node: id, addresses: self.told.clone(), is_answer: false });
            }
        }
    }
}

pub(crate) fn take_call(shared: &Shared, call: &MeshCall) {
    let Some(peer) = shared.peers.load().by_id.get(&call.node).cloned() else { return };
    let addresses = call.addresses.iter().take(2 * MAX_ADDRESSES).filter_map(|text| text.parse::<SocketAddr>().ok());
    peer.try_routes(shared, addresses.filter(|address| leads_away(shared, address.ip())).map(Route::to));
    if !call.is_answer {
        shared.host.call(MeshCall { node: peer.id, addresses: own_addresses(shared), is_answer: true });
    }
}

fn own_addresses(shared: &Shared) -> Vec<String> {
    let mut known = shared.own_addresses.0.lock();
    known.take_if(|(_, at)| at.elapsed() > LOOK_EVERY);
    known.get_or_insert_with(|| (find_own_addresses(shared), Instant::now())).0.clone()
}

fn find_own_addresses(shared: &Shared) -> Vec<String> {
    let (peers, bound) = (shared.peers.load(), shared.bound);
    let seen = peers.by_id.values().filter_map(|peer| {
        let tunnel = peer.tunnel.lock();
        tunnel.seen_as.filter(|_| tunnel.paths.is_direct())
    });
    let devices = getifaddrs::getifaddrs().into_iter().flatten();
    let local = devices
        .filter(|device| !LOCAL_DEVICES.iter().any(|name| device.name.starts_with(name)))
        .filter_map(|device| device.address.ip_addr())
        .filter(|ip| bound.ip().is_unspecified() || bound.ip() == *ip)
        .map(|ip| SocketAddr::new(ip, bound.port()));
    let some = |all: BTreeSet<SocketAddr>| all.into_iter().filter(|it| leads_away(shared, it.ip())).take(MAX_ADDRESSES);
    let addresses: BTreeSet<_> = some(seen.collect()).chain(some(local.collect())).collect();
    addresses.iter().map(ToString::to_string).collect()
}

/// Whether it can be another machine's, outside the mesh.
fn leads_away(shared: &Shared, ip: IpAddr) -> bool {
    let is_special = match ip.to_canonical() {
        IpAddr::V4(ip) => ip.is_loopback() || ip.is_broadcast() || ip.is_link_local() || shared.range.contains(&ip),
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unicast_link_local(),
    };
    !is_special && !ip.is_unspecified() && !ip.is_multicast()
}

/// The node's mesh port, on the host that it advertises for its API port.
pub(crate) async fn advertised(node: &Node) -> Vec<SocketAddr> {
    let name = host::split_port(&node.address).0.trim_matches(['[', ']']);
    let Some(port) = node.mesh_port().filter(|_| !name.is_empty()) else { return Vec::new() };
    tokio::net::lookup_host((name, port)).await.into_iter().flatten().take(MAX_ADDRESSES).collect()
}

/// Gives a peer the routes that it is advertised at.
pub(crate) async fn look_up(shared: Arc<Shared>, node: Node) {
    let routes = advertised(&node).await.into_iter().map(Route::to);
    if let Some(peer) = shared.peers.load().by_id.get(&node.id) {
        let new: Vec<_> = routes.filter(|route| peer.tunnel.lock().paths.add(*route)).collect();
        if !new.is_empty() {
            peer.try_routes(&shared, new);
        }
    }
}

/// Where each peer was last reached, so that a restart needs no leader. Losing the file costs only that.
pub(crate) struct Memory {
    path: PathBuf,
    saved: BTreeMap<u64, SocketAddr>,
    writing: Option<JoinHandle<std::io::Result<()>>>,
}

impl Memory {
    pub(crate) fn load(directory: &std::path::Path) -> Self {
        let path = directory.join(FILE);
        let parse =
            |line: &str| line.split_once(' ').and_then(|(id, address)| id.parse().ok().zip(address.parse().ok()));
        Self {
            saved: std::fs::read_to_string(&path).unwrap_or_default().lines().filter_map(parse).collect(),
            path,
            writing: None,
        }
    }

    pub(crate) fn route(&self, node: u64) -> Option<Route> {
        self.saved.get(&node).copied().map(Route::to)
    }

    pub(crate) async fn keep(&mut self, shared: &Shared) {
        let has_failed = match self.writing.take_if(|writing| writing.is_finished()) {
            Some(written) => !matches!(written.await, Ok(Ok(()))),
            None if self.writing.is_some() => return,
            None => false,
        };
        let peers = shared.peers.load();
        let last = |(id, peer): (&u64, &Arc<crate::peer::Peer>)| {
            Some((*id, peer.tunnel.lock().last_direct.or(self.saved.get(id).copied())?))
        };
        let now: BTreeMap<_, _> = peers.by_id.iter().filter_map(last).collect();
        if now != self.saved || has_failed {
            let (path, text) =
                (self.path.clone(), now.iter().map(|(id, at)| format!("{id} {at}\n")).collect::<String>());
            self.writing =
                Some(tokio::task::spawn_blocking(move || zarpa_kernel::files::write_whole(&path, text.as_bytes())));
            self.saved = now;
        }
    }
}
