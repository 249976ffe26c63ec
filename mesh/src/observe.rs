//! What the mesh counts, and how it shows itself: to `zctl mesh`, and to Prometheus.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{MeshPeer, MeshStatus, Node};

use crate::path::Route;
use crate::relay::Transport;
use crate::roster::Roster;
use crate::running::{Running, Shared};

#[derive(Clone, Copy)]
pub(crate) enum Dropped {
    Malformed,
    Unauthentic,
    Replayed,
    Flood,
    WrongAddress,
    NoPeer,
    NoPath,
    QueueFull,
}

const REASONS: [&str; 8] =
    ["malformed", "unauthentic", "replayed", "flood", "wrong_address", "no_peer", "no_path", "queue_full"];

/// None of these is touched for a packet that takes a direct path and arrives.
#[derive(Default)]
pub(crate) struct Counters {
    dropped: [AtomicU64; REASONS.len()],
    pub(crate) handshakes: AtomicU64,
    pub(crate) cookies: AtomicU64,
    pub(crate) relayed: AtomicU64,
}

impl Counters {
    pub(crate) fn count(&self, why: Dropped) {
        self.dropped[why as usize].fetch_add(1, Relaxed);
    }
}

pub(crate) fn status(running: &Running) -> MeshStatus {
    let shared = &running.shared;
    let (roster, offloads) = (shared.roster.borrow().clone(), &shared.offloads);
    let offloads = [("tun", offloads.device), ("gso", offloads.send.load(Relaxed)), ("gro", offloads.receive)];
    let dropped = REASONS.iter().zip(&shared.counters.dropped);
    MeshStatus {
        mesh_ip: shared.ip.to_string(),
        range: shared.range.to_string(),
        device: shared.device.name.clone(),
        listen: shared.bound.to_string(),
        io: if running.no_uring.is_some() { "epoll" } else { "io_uring" }.to_owned(),
        io_reason: running.no_uring.clone().unwrap_or_default(),
        offloads: offloads.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name.to_owned()).collect(),
        peers: roster.nodes.values().filter(|node| node.id != shared.id).map(|it| peer(shared, &roster, it)).collect(),
        dropped: dropped.map(|(reason, count)| ((*reason).to_owned(), count.load(Relaxed))).collect(),
        ..MeshStatus::default()
    }
}

pub(crate) fn peer(shared: &Shared, roster: &Roster, node: &Node) -> MeshPeer {
    let mut status = MeshPeer { peer: node.name.clone(), path: "none".to_owned(), ..MeshPeer::default() };
    let Some(peer) = shared.peers.load().by_id.get(&node.id).cloned() else { return status };
    let tunnel = peer.tunnel.lock();
    (status.mesh_ip, status.sent_bytes, status.received_bytes) = (peer.ip.to_string(), tunnel.sent, tunnel.received);
    status.last_handshake_ms =
        tunnel.noise.time_since_last_handshake().map_or(0, |age| now_ms() - age.as_millis() as u64);
    let Some(((route, size), (_, rtt))) = tunnel.paths.current().zip(tunnel.paths.proven()) else { return status };
    let (path, transport, via) = match route {
        Route::Direct(endpoints) => ("direct", "udp", endpoints.remote.to_string()),
        Route::Relay(relay) => {
            let transport = if shared.links.transport(relay) == Some(Transport::Quic) { "quic" } else { "tls" };
            ("relay", transport, roster.node(relay).map(|relay| relay.name.clone()).unwrap_or_default())
        }
    };
    let rtt_ms = Some(rtt.as_micros() as f64 / 1000.0);
    MeshPeer { path: path.to_owned(), transport: transport.to_owned(), via, rtt_ms, mtu: size.into(), ..status }
}

/// A node's name has no character that a label would have to escape.
pub(crate) fn metrics(status: &MeshStatus, counters: &Counters) -> String {
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP zarpa_mesh_{name} {help}\n# TYPE zarpa_mesh_{name} {kind}");
        samples.iter().for_each(|(labels, value)| _ = writeln!(text, "zarpa_mesh_{name}{labels} {value}"));
    };
    let one = |value: &AtomicU64| vec![(String::new(), value.load(Relaxed) as f64)];
    let by_peer = |value: fn(&MeshPeer) -> Option<f64>| {
        status.peers.iter().filter_map(|it| Some((format!("{{peer=\"{}\"}}", it.peer), value(it)?))).collect()
    };
    let by_path =
        |path| (format!("{{path=\"{path}\"}}"), status.peers.iter().filter(|it| it.path == path).count() as f64);
    let dropped = status.dropped.iter().map(|(reason, count)| (format!("{{reason=\"{reason}\"}}"), *count as f64));
    let is_up = vec![(String::new(), f64::from(status.fault.is_empty()))];
    family("up", "Zero while the mesh is needed and can't start.", is_up);
    family("peers", "Other nodes, by the path to them.", ["direct", "relay", "none"].map(by_path).into());
    family("rtt_seconds", "The round trip to a peer.", by_peer(|it| Some(it.rtt_ms? / 1000.0)));
    family("sent_bytes_total", "Of packets to a peer.", by_peer(|it| Some(it.sent_bytes as f64)));
    family("received_bytes_total", "Of packets from a peer.", by_peer(|it| Some(it.received_bytes as f64)));
    family("relayed_bytes_total", "Passed on between other nodes.", one(&counters.relayed));
    family("handshakes_total", "Answered or completed.", one(&counters.handshakes));
    family("cookies_total", "Handshakes that were sent back for a cookie.", one(&counters.cookies));
    family("dropped_total", "Datagrams and packets that were dropped.", dropped.collect());
    text
}
