//! What is on the wire: WireGuard, as others speak it, and nothing that can be read.

use std::io::Read;
use std::net::UdpSocket;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use socket2::{Domain, Protocol, Socket, Type};

use super::Place::{NoUdp, Public, RandomNat};
use super::{Land, PORT, noise, uninterrupted};
use crate::support::namespace::{Process, within};
use crate::support::{PATIENCE, eventually};

const END: &[u8] = b"the capture ends here";

/// Of every IP packet that crosses the hub.
pub(super) struct Capture(JoinHandle<Captured>);

pub(super) struct Captured(pub(super) Vec<Vec<u8>>);

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

impl Capture {
    pub(super) fn start(land: &Land) -> Self {
        let all = Protocol::from(i32::from(3_u16.to_be()));
        let mut socket =
            within(&land.network.hub.name, || Socket::new(Domain::PACKET, Type::DGRAM, Some(all))).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(std::thread::spawn(move || {
            let mut room = vec![0; 1 << 17];
            let packets = std::iter::repeat_with(|| {
                let length = uninterrupted(|| socket.read(&mut room));
                room[..length].to_vec()
            });
            Captured(packets.take_while(|packet| !holds(packet, END)).collect())
        }))
    }

    /// It ends on a datagram in plaintext, which shows that it would have seen one.
    pub(super) async fn end(self, land: &Land) -> Captured {
        within(&land.host(0).name, || UdpSocket::bind("0.0.0.0:0")?.send_to(END, (land.network.address(2), 9)))
            .unwrap();
        tokio::task::spawn_blocking(|| self.0.join().unwrap()).await.unwrap()
    }
}

impl Captured {
    pub(super) fn holds(&self, part: &[u8]) -> bool {
        self.0.iter().any(|packet| holds(packet, part))
    }
}

#[tokio::test]
async fn a_capture_holds_no_plaintext_on_any_path() {
    let Some(land) = Land::start(&[RandomNat, NoUdp]).await else { return };
    land.joined_by(0, 1, "udp").await;
    land.sends_by(1, 2, "quic").await;
    let (_app, capture, text) = (land.greeter(1).await, Capture::start(&land), "nobody may read this. ".repeat(20_000));
    land.is_greeted(0, 1).await;
    for (from, to) in [(0, 1), (1, 2)] {
        land.pipe(from, to).await.passes(text.as_bytes()).await;
    }
    let captured = capture.end(&land).await;
    assert!(captured.0.iter().map(Vec::len).sum::<usize>() > 4 * text.len());
    assert!(![&b"may read"[..], b"hello", b"n2.test"].iter().any(|part| captured.holds(part)));
}

/// wireguard-go in the place of a node, with that node's key and address.
struct Stock {
    device: String,
    _process: Process,
}

impl Stock {
    /// Only one that `calls` knows where `n1` is, and `n1` knows only where the other kind is.
    async fn replace(land: &mut Land, index: usize, calls: bool) -> Self {
        let (ip, first) = (land.on_mesh(0, index, 0).await.ip(), land.on_mesh(index, 0, 0).await.ip());
        land.nodes[index].stop();
        let key = |index: usize| STANDARD.encode(std::fs::read(land.nodes[index].path("data/mesh.key")).unwrap());
        let (host, device, file) = (land.host(index), land.host(index).name.clone(), land.nodes[index].path("wg.key"));
        let process = host.spawn(&format!("wireguard-go -f {device}")).unwrap();
        let set_key = |index| {
            std::fs::write(&file, key(index)).unwrap();
            host.run(&format!("wg set {device} private-key {} \n wg show {device} public-key", file.display()))
        };
        let public = eventually(async || set_key(0), Result::is_ok).await.unwrap();
        set_key(index).unwrap();
        let (port, endpoint) = if calls {
            (PORT + 1, format!("endpoint {}:{PORT}", land.network.address(1)))
        } else {
            (PORT, String::new())
        };
        let steps = format!(
            "wg set {device} listen-port {port} peer {} allowed-ips {first} {endpoint}
             ip address add {ip}/16 dev {device}
             ip link set {device} up",
            public.trim()
        );
        host.run(&steps).unwrap();
        if calls {
            host.run(&format!("ping -c 1 -w 30 {first}")).unwrap();
        }
        Self { device, _process: process }
    }

    fn last_handshake(&self, land: &Land, index: usize) -> u64 {
        let shown = land.host(index).run(&format!("wg show {} latest-handshakes", self.device)).unwrap();
        shown.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

/// WireGuard has the side that began a session begin the next one, two minutes later.
#[tokio::test]
async fn it_exchanges_traffic_with_wireguard_go_across_a_rekey_by_either_side() {
    let Some(mut land) = Land::start(&[Public, Public]).await else { return };
    let mut peers = Vec::new();
    for (index, calls) in [(1, false), (2, true)] {
        land.joined_by(0, index, "udp").await;
        let stock = Stock::replace(&mut land, index, calls).await;
        eventually(async || stock.last_handshake(&land, index), |time| *time > 0).await;
        let mut pipe = land.pipe(0, index).await;
        pipe.passes_a_megabyte().await;
        land.sends_by(0, index, "udp").await;
        peers.push((index, stock.last_handshake(&land, index), stock, pipe));
    }
    let (started, mut ticks) = (Instant::now(), tokio::time::interval(Duration::from_millis(250)));
    while peers.iter().any(|(index, first, stock, _)| stock.last_handshake(&land, *index) < first + 100) {
        assert!(started.elapsed() < Duration::from_secs(170), "a session has not been replaced in time");
        ticks.tick().await;
        for (.., pipe) in &mut peers {
            pipe.passes(&noise(10_000)).await;
        }
    }
    for (.., pipe) in &mut peers {
        pipe.passes_a_megabyte().await;
    }

    // A peer may speak only for its own address.
    let (host, device, first) = (land.host(1), &peers[0].2.device, land.on_mesh(0, 2, 0).await.ip());
    let own = land.nodes[0].zctl("nodes --json").await.json()[0]["mesh_ip"].as_str().unwrap().to_owned();
    host.run(&format!("ip address add {first}/32 dev {device}")).unwrap();
    within(&host.name, || UdpSocket::bind((first, 0))?.send_to(b"forged", (own, 9))).unwrap();
    land.nodes[0].metric_becomes("zarpa_mesh_dropped_total{reason=\"wrong_address\"}", 1).await;
}
