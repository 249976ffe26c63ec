//! The mesh, between hosts in network namespaces: some on the open network, and some behind NAT.

mod bad_input;
mod inside;
mod membership;
mod packets;
mod paths;
mod wire;

use std::net::SocketAddr;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::namespace::Namespace;
use crate::support::{Network, Node, Origin, connect, eventually, listen, route, soon};

const PORT: u16 = 51820;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Public,
    /// Behind a router that keeps a flow's port where it can, as most at home do.
    Nat,
    /// Behind one that gives each flow another port.
    RandomNat,
    /// Behind one that lets no UDP through.
    NoUdp,
}

/// Node `n1` is at index 0, and is the control node.
struct Land {
    nodes: Vec<Node>,
    /// For each node that is behind a router, its own host. The router is its host in `network`.
    homes: Vec<Option<Namespace>>,
    network: Network,
}

/// Puts a new host behind `router`, on `subnet`.2, and has the router masquerade for it.
fn put_behind(router: &Namespace, subnet: &str, options: &str) -> Namespace {
    let host = Namespace::new(format!("{}h", router.name)).unwrap();
    host.wire("eth0", router, "lan").unwrap();
    host.run(&format!("ip address add {subnet}.2/24 dev eth0 \n ip route add default via {subnet}.1")).unwrap();
    let steps = format!(
        "ip address add {subnet}.1/24 dev lan
         sysctl net.ipv4.ip_forward=1
         nft add table router
         nft add chain router out {{ type nat hook postrouting priority 100 ; }}
         nft add rule router out iifname lan masquerade {options}"
    );
    router.run(&steps).unwrap();
    host
}

/// Drops the packets that match at a hook, until `unblock`.
fn block(host: &Namespace, hook: &str, matching: &str) {
    let chain = format!("inet wall {hook}");
    let add = format!("nft add chain {chain} {{ type filter hook {hook} priority 0 ; }}");
    host.run(&format!("nft add table inet wall \n {add} \n nft add rule {chain} {matching} drop")).unwrap();
}

fn unblock(host: &Namespace) {
    host.run("nft delete table inet wall").unwrap();
}

impl Land {
    /// A public `n1`, and a worker in each of these places. `None` if the test has to be skipped.
    async fn start(places: &[Place]) -> Option<Self> {
        let mut land = Self { network: Network::new()?, nodes: Vec::new(), homes: Vec::new() };
        for place in [Place::Public].iter().chain(places) {
            land.prepare(*place, "").await.launch().await;
        }
        Some(land)
    }

    /// The next node, not yet started.
    async fn prepare(&mut self, place: Place, flags: &str) -> &mut Node {
        let (host, mut address) = self.network.add_host();
        let number = self.nodes.len() + 1;
        let home = (place != Place::Public).then(|| {
            // A packet that the router took for its own would claim the port that its sender is about to need.
            block(host, "input", "iifname eth0");
            if place == Place::NoUdp {
                block(host, "forward", "meta l4proto udp");
            }
            address = format!("192.168.{number}.2");
            put_behind(host, &format!("192.168.{number}"), if place == Place::RandomNat { "fully-random" } else { "" })
        });
        let join = match self.nodes.first() {
            Some(first) => format!("--join {}", first.zctl("nodes token").await.succeeded()),
            None => String::new(),
        };
        let mut node = Node::new(&format!("--name n{number} --api :7443 --advertise {address} {join} {flags}"));
        node.environment.push(("ZARPA_MESH", format!(":{PORT}").into()));
        node.namespace = Some(home.as_ref().unwrap_or(host).name.clone());
        self.homes.push(home);
        self.nodes.push_mut(node)
    }

    fn host(&self, index: usize) -> &Namespace {
        self.homes[index].as_ref().unwrap_or(&self.network.hosts[index])
    }

    /// How one node sees another.
    async fn peer(&self, from: usize, to: usize) -> Value {
        let (peers, name) = (self.nodes[from].zctl("mesh --json").await.json(), format!("n{}", to + 1));
        peers.as_array().unwrap().iter().find(|peer| peer["peer"] == name).cloned().unwrap_or_default()
    }

    /// Waits until one node reaches another by `udp`, which is direct, or over a relay's `quic` or `tls`.
    async fn sends_by(&self, from: usize, to: usize, transport: &str) -> Value {
        let peer = eventually(async || self.peer(from, to).await, |peer| peer["transport"] == transport).await;
        assert_eq!(peer["path"], if transport == "udp" { "direct" } else { "relay" });
        peer
    }

    /// Both ways.
    async fn joined_by(&self, one: usize, other: usize, transport: &str) {
        self.sends_by(one, other, transport).await;
        self.sends_by(other, one, transport).await;
    }

    async fn on_mesh(&self, from: usize, to: usize, port: u16) -> SocketAddr {
        // A mesh that is starting again has its device before it lists its peers.
        let peer = eventually(async || self.peer(from, to).await, |peer| peer["mesh_ip"].is_string()).await;
        (peer["mesh_ip"].as_str().unwrap().parse::<std::net::IpAddr>().unwrap(), port).into()
    }

    /// Makes `origin`, which the node at `index` dials, the app at `nNUMBER.test`.
    async fn publish(&self, index: usize, origin: &Origin) {
        let name = format!("n{}", index + 1);
        let routed = route(&format!("{name}.test"), &format!("app = '{name}'"));
        self.nodes[0].apply(&format!("name = '{name}'\n{}node = '{name}'\n{routed}", origin.app(&name))).await;
    }

    /// An app on the node's loopback.
    async fn greeter(&self, index: usize) -> Origin {
        let origin = Origin::within(&self.host(index).name, "127.0.0.1").saying("hello");
        self.publish(index, &origin).await;
        origin
    }

    /// One node's edge gets an answer from the other's `greeter`, and gets it over the mesh.
    async fn is_greeted(&self, from: usize, to: usize) {
        let before = self.peer(from, to).await["received_bytes"].as_u64().unwrap();
        let reply = self.nodes[from].get(&format!("n{}.test", to + 1)).await;
        assert_eq!((reply.head.status, &*reply.body), (200, "hello"), "{reply:?}");
        assert!(self.peer(from, to).await["received_bytes"].as_u64().unwrap() > before);
    }

    /// Both ends of a connection between processes on two hosts, over the mesh.
    async fn pipe(&self, from: usize, to: usize) -> Pipe {
        let listener = listen(&self.host(to).name);
        let address = self.on_mesh(from, to, listener.local_addr().unwrap().port()).await;
        Pipe(connect(&self.host(from).name, address), listener.accept().await.unwrap().0)
    }
}

struct Pipe(TcpStream, TcpStream);

impl Pipe {
    /// These bytes arrive unchanged, in both directions at once.
    async fn passes(&mut self, bytes: &[u8]) {
        let exchange = async |end: &mut TcpStream| {
            let ((mut reader, mut writer), mut got) = (end.split(), vec![0; bytes.len()]);
            tokio::try_join!(writer.write_all(bytes), reader.read_exact(&mut got)).unwrap();
            assert!(got == bytes, "they were changed");
        };
        soon("bytes to cross the mesh", async { tokio::join!(exchange(&mut self.0), exchange(&mut self.1)) }).await;
    }

    async fn passes_a_megabyte(&mut self) {
        self.passes(&noise(1 << 20)).await;
    }
}

/// A wait with a timeout is cut short by the SIGCHLD of any other test.
fn uninterrupted(read: impl FnMut() -> std::io::Result<usize>) -> usize {
    let is_interrupted = |error: &std::io::Error| error.kind() == std::io::ErrorKind::Interrupted;
    std::iter::repeat_with(read).find(|tried| !tried.as_ref().is_err_and(is_interrupted)).unwrap().unwrap()
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}
