//! The mesh: WireGuard between all nodes, by the best path that each pair has.
//!
//! A packet's way out is `device`, `io`, `outbound`, and its way in is `io`, `inbound`, `device`.
//! `path` decides where it goes, from `probe`s of what `punch` and `relay` offer. `upkeep` runs the timers.

mod back_off;
mod device;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod handshake;
mod inbound;
mod io;
mod key;
mod observe;
mod outbound;
mod packet;
mod path;
mod peer;
mod probe;
mod punch;
mod relay;
mod roster;
mod running;
mod upkeep;

use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use boringtun::x25519::{PublicKey, StaticSecret};
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use rustls::{ClientConfig, ServerConfig};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use zarpa_kernel::estate::Estate;
use zarpa_kernel::ring::Io;
use zarpa_proto::v1::{Delta, MeshCall, MeshOffer, MeshPeer, MeshStatus};

#[cfg(feature = "fuzzing")]
pub use self::fuzzing::fuzz_frames;
use self::observe::Counters;
use self::roster::Roster;
use self::running::{Running, Shared};

const RETRY_EVERY: Duration = Duration::from_secs(2);
/// The kernel takes a moment to free the device and the port of a process that has just ended.
const FREEING: Duration = Duration::from_millis(500);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// At a stop, for the kernel to send what closed connections have left: until it is quiet, and at most.
const LINGER: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));

/// The rest of the node, as far as the mesh needs it. None of these may block.
pub trait Host: Send + Sync {
    /// Takes a connection that another node's edge has made to this one's gateway.
    fn adopt(&self, stream: TcpStream);
    fn set_reachable(&self, node: u64, is_reachable: bool);
    /// Has the leader pass this on, if there is one.
    fn call(&self, call: MeshCall);
}

pub struct Config {
    pub directory: PathBuf,
    pub node: u64,
    pub listen: SocketAddr,
    pub threads: usize,
    pub io: Io,
    pub offloads: bool,
    pub to_nodes: Arc<ClientConfig>,
    pub for_nodes: Arc<ServerConfig>,
    pub host: Arc<dyn Host>,
    /// What it may have inherited.
    pub estate: Estate,
}

/// It opens nothing until the cluster has a second node.
pub struct Mesh {
    config: Config,
    state: Mutex<State>,
    offer: watch::Sender<MeshOffer>,
    counters: Arc<Counters>,
}

#[derive(Default)]
struct State {
    roster: Roster,
    secret: Option<StaticSecret>,
    running: Option<Running>,
    is_stopped: bool,
}

/// Why the mesh is down. The node goes on without it, and edges reach it by mutual TLS on its API port.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("this process may not make a TUN device: run it as root or with CAP_NET_ADMIN, or pass --mesh off")]
    NoRight,
    #[error("no TUN device can be made ({0}): provide /dev/net/tun, or pass --mesh off")]
    Device(std::io::Error),
    #[error(
        "its range {range} clashes with the route to {route} on {device}: \
         choose another with `zctl mesh range CIDR`, or pass --mesh off"
    )]
    Clash { range: Ipv4Net, route: Ipv4Net, device: String },
    #[error("another node on this machine has it, on {0}: pass --mesh off")]
    Taken(String),
    #[error("its range {0} has no room for this node: choose a wider one with `zctl mesh range CIDR`")]
    Full(Ipv4Net),
    #[error("containers can't be kept off it ({0}): run Linux 5.12 or later with nf_tables, or pass --mesh off")]
    Guard(std::io::Error),
    #[error("it can't listen on {0} ({1}): free the port, or pass another --mesh")]
    Port(SocketAddr, std::io::Error),
    #[error("io_uring is refused ({0}): pass --io auto")]
    NoUring(std::io::Error),
    #[error("{0}")]
    Other(#[from] std::io::Error),
}

impl Mesh {
    /// Needs a runtime.
    pub fn new(config: Config) -> Arc<Self> {
        let mesh =
            Arc::new(Self { config, state: Mutex::default(), offer: Default::default(), counters: Arc::default() });
        tokio::spawn(keep_trying(Arc::downgrade(&mesh)));
        mesh
    }

    /// Returns once the device is as the change wants it.
    pub fn apply(&self, delta: &Delta) {
        let mut state = self.state.lock();
        if !state.is_stopped && state.roster.apply(delta) {
            self.settle(&mut state);
        }
    }

    fn settle(&self, state: &mut State) {
        let State { roster, running, .. } = state;
        let seated = roster.node(self.config.node).filter(|node| node.mesh.is_some());
        let Some(own) = seated.filter(|_| roster.nodes.len() > 1 || running.is_some()) else { return };
        let (ip, range) = (roster.ip(own), roster.range());
        if let Some(Running { shared, .. }) = running {
            match shared.failure.get() {
                None if (Some(shared.ip), shared.range) == (ip, range) => {
                    return drop(shared.roster.send_replace(roster.clone()));
                }
                None => {}
                Some(failure) => tracing::error!("the mesh has failed, and starts again: {failure}"),
            }
        }
        *running = None;
        let (since, is_first_try) = (Instant::now(), self.offer.borrow().fault.is_empty());
        let started = loop {
            match ip.ok_or(Fault::Full(range)).and_then(|ip| self.start(state, (ip, range))) {
                Err(Fault::Taken(_) | Fault::Port(..)) if is_first_try && since.elapsed() < FREEING => {
                    std::thread::sleep(FREEING / 25);
                }
                started => break started,
            }
        };
        let mut offer = MeshOffer::default();
        match started {
            Ok((running, key)) => {
                let Shared { ip, device, bound, .. } = &*running.shared;
                tracing::info!("the mesh is up: {ip} on {}, over UDP on {bound}", device.name);
                (offer.key, offer.port) = (key.as_bytes().into(), bound.port().into());
                state.running = Some(running);
            }
            Err(fault) => offer.fault = format!("the mesh is down, since {fault}"),
        }
        if self.offer.send_replace(offer.clone()) != offer && !offer.fault.is_empty() {
            tracing::error!("{}. Until then, traffic between nodes takes mutual TLS on their API ports", offer.fault);
        }
    }

    fn start(&self, state: &mut State, place: (std::net::Ipv4Addr, Ipv4Net)) -> Result<(Running, PublicKey), Fault> {
        let secret = state.secret.clone().map_or_else(|| key::load_or_make(&self.config.directory), Ok)?;
        let key = PublicKey::from(&*state.secret.insert(secret.clone()));
        Running::start(&self.config, secret, place, &state.roster, self.counters.clone()).map(|running| (running, key))
    }

    /// What the cluster is to know of this node's mesh.
    pub fn offers(&self) -> watch::Receiver<MeshOffer> {
        self.offer.subscribe()
    }

    /// Takes a connection to the API port that is meant for the relay. Nothing of it has been read.
    pub fn adopt(&self, stream: TcpStream) {
        if let Some(Running { runtime, shared, .. }) = &self.state.lock().running {
            runtime.spawn(relay::accept(shared.clone(), stream));
        }
    }

    pub fn take_call(&self, call: MeshCall) {
        if let Some(Running { runtime, shared, .. }) = &self.state.lock().running {
            let shared = shared.clone();
            runtime.spawn(async move { punch::take_call(&shared, &call) });
        }
    }

    pub fn status(&self) -> MeshStatus {
        let state = self.state.lock();
        let idle = || MeshStatus { range: state.roster.range().to_string(), ..MeshStatus::default() };
        MeshStatus {
            fault: self.offer.borrow().fault.clone(),
            ..state.running.as_ref().map_or_else(idle, observe::status)
        }
    }

    /// The peer as `status` shows it, with the round trip of one new probe. `None` if the mesh is down.
    pub async fn ping(&self, node: u64) -> Option<MeshPeer> {
        let pinged = {
            let state = self.state.lock();
            let Running { runtime, shared, .. } = state.running.as_ref()?;
            let (shared, roster) = (shared.clone(), state.roster.clone());
            runtime.spawn(async move {
                let peer = shared.peers.load().by_id.get(&node).cloned();
                let rtt = timeout(PING_TIMEOUT, async { peer?.ping(&shared).await }).await.ok().flatten();
                let rtt_ms = rtt.map(|rtt| rtt.as_micros() as f64 / 1000.0);
                Some(MeshPeer { rtt_ms, ..observe::peer(&shared, &roster, roster.node(node)?) })
            })
        };
        pinged.await.ok()?
    }

    /// In the Prometheus text format.
    pub fn metrics(&self) -> String {
        observe::metrics(&self.status(), &self.counters)
    }

    /// Ends its threads, and leaves its device and its port in `estate`. Connections through it only stall meanwhile.
    pub fn bequeath(&self, estate: &Estate) -> std::io::Result<()> {
        let state = std::mem::replace(&mut *self.state.lock(), State { is_stopped: true, ..State::default() });
        state.running.map_or(Ok(()), |running| running.bequeath(estate))
    }

    /// Waits until it has nothing more to send, and takes it down.
    pub async fn stop(&self) {
        let (since, mut before) = (Instant::now(), 0);
        loop {
            let sent = self.status().peers.iter().map(|peer| peer.sent_bytes).sum();
            if std::mem::replace(&mut before, sent) == sent || since.elapsed() > LINGER.1 {
                break;
            }
            sleep(LINGER.0).await;
        }
        *self.state.lock() = State { is_stopped: true, ..State::default() };
    }
}

/// For a node that runs without the mesh: if it has been on it, the machine may use that range again.
pub fn leave(directory: &Path) {
    if key::exists(directory) {
        let _ = zarpa_kernel::routes::fence(None);
    }
}

async fn keep_trying(mesh: Weak<Mesh>) {
    loop {
        sleep(RETRY_EVERY).await;
        let Some(mesh) = mesh.upgrade() else { return };
        let retry = move || {
            let mut state = mesh.state.lock();
            if state.running.as_ref().is_none_or(|running| running.shared.failure.get().is_some()) {
                mesh.settle(&mut state);
            }
        };
        let _ = tokio::task::spawn_blocking(retry).await;
    }
}
