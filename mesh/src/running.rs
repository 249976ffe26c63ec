//! The mesh while it is up: its device, its port and its threads.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Instant;

use arc_swap::ArcSwap;
use boringtun::x25519::StaticSecret;
use ipnet::Ipv4Net;
use rustix::event::{EventfdFlags, eventfd};
use rustls::{ClientConfig, ServerConfig};
use tokio::runtime::{Builder, Handle};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use zarpa_kernel::estate::Estate;
use zarpa_kernel::firewall::Opening;
use zarpa_kernel::ring::Io;
use zarpa_proto::protocol::RELAY_PROTOCOL;

use crate::device::Device;
use crate::handshake::Door;
use crate::io::{Shard, Sockets};
use crate::observe::Counters;
use crate::path::Route;
use crate::punch::OwnAddresses;
use crate::relay::{self, Links};
use crate::roster::{Peers, Roster};
use crate::{Config, Fault, Host, upkeep};

/// More would only be idle: a shard carries gigabits.
const MAX_SHARDS: usize = 8;
const UDP: &str = "mesh udp";
const GATEWAY: &str = "mesh gateway";

/// Dropping it takes the mesh down, and returns when the device and the port are free.
pub(crate) struct Running {
    pub(crate) shared: Arc<Shared>,
    pub(crate) runtime: Handle,
    /// Why the shards are on epoll, if they are.
    pub(crate) no_uring: Option<String>,
    opening: Option<Opening>,
    /// Of its sockets, for a successor.
    copies: Estate,
    upkeep: Option<DropGuard>,
    threads: Vec<JoinHandle<()>>,
}

/// What all its threads see.
pub(crate) struct Shared {
    pub(crate) id: u64,
    pub(crate) ip: Ipv4Addr,
    pub(crate) range: Ipv4Net,
    pub(crate) bound: SocketAddr,
    pub(crate) started: Instant,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) roster: watch::Sender<Roster>,
    pub(crate) peers: ArcSwap<Peers>,
    pub(crate) door: Door,
    pub(crate) own_addresses: OwnAddresses,
    pub(crate) device: Device,
    /// For sending what is no shard's.
    pub(crate) socket: UdpSocket,
    pub(crate) offloads: Offloads,
    pub(crate) links: Links,
    pub(crate) to_links: Arc<ClientConfig>,
    pub(crate) for_links: Arc<ServerConfig>,
    pub(crate) counters: Arc<Counters>,
    /// Readable once the shards are to end.
    pub(crate) stop: OwnedFd,
    /// Why it is to start again.
    pub(crate) failure: OnceLock<String>,
}

pub(crate) struct Offloads {
    pub(crate) device: bool,
    pub(crate) send: AtomicBool,
    pub(crate) receive: bool,
}

impl Running {
    pub(crate) fn start(
        config: &Config,
        secret: StaticSecret,
        (ip, range): (Ipv4Addr, Ipv4Net),
        roster: &Roster,
        counters: Arc<Counters>,
    ) -> Result<Self, Fault> {
        let (udp, mut gateway) = (config.estate.take(UDP), config.estate.take::<TcpListener>(GATEWAY));
        let device = match Device::inherit(&config.estate, ip, range) {
            Some(device) => device,
            None => Device::open(ip, range, config.threads.clamp(1, MAX_SHARDS), config.offloads)?,
        };
        let sockets = Sockets::bind(config.listen, device.queues.len(), config.offloads, udp)
            .map_err(|it| Fault::Port(config.listen, it))?;
        let bound = sockets.handshakes.local_addr()?;
        gateway.retain(|it| it.local_addr().is_ok_and(|at| at.ip() == ip));
        let gateway = gateway
            .pop()
            .map_or_else(|| TcpListener::bind((ip, bound.port())), Ok)
            .map_err(|it| Fault::Port((ip, bound.port()).into(), it))?;
        gateway.set_nonblocking(true)?;
        let copies = Estate::default();
        copies.put_copies(UDP, sockets.all()).and(copies.put_copies(GATEWAY, [&gateway]))?;
        let opening = Opening::new(&format!("-i {} -p tcp --dport {}", device.name, bound.port()));
        let (mut to_links, mut for_links) = ((*config.to_nodes).clone(), (*config.for_nodes).clone());
        (to_links.alpn_protocols, for_links.alpn_protocols) =
            (vec![RELAY_PROTOCOL.into()], vec![RELAY_PROTOCOL.into()]);
        let shared = Arc::new(Shared {
            id: config.node,
            ip,
            range,
            bound,
            started: Instant::now(),
            host: config.host.clone(),
            roster: watch::Sender::new(roster.clone()),
            peers: ArcSwap::default(),
            door: Door::new(secret),
            own_addresses: OwnAddresses::default(),
            socket: sockets.handshakes.try_clone()?,
            offloads: Offloads { device: device.has_offloads, send: sockets.has_gso.into(), receive: sockets.has_gro },
            links: Links::new(device.has_offloads),
            device,
            to_links: to_links.into(),
            for_links: for_links.into(),
            counters,
            stop: eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?,
            failure: OnceLock::new(),
        });

        let (runtime, ended) = (Builder::new_current_thread().enable_all().build()?, CancellationToken::new());
        let (handle, upkeep) = (runtime.handle().clone(), Some(ended.clone().drop_guard()));
        let thread = std::thread::Builder::new().name("mesh".to_owned()).spawn(move || {
            runtime.block_on(ended.cancelled());
            // A name look-up may take long, and is not waited for.
            runtime.shutdown_background();
        })?;
        let no_uring = (config.io == Io::Epoll).then(|| "--io epoll".to_owned());
        let mut running = Self {
            shared: shared.clone(),
            runtime: handle.clone(),
            no_uring,
            opening,
            copies,
            upkeep,
            threads: vec![thread],
        };
        for (queue, socket) in sockets.shards.into_iter().enumerate() {
            let shard = Shard::new(shared.clone(), socket, Some(queue));
            let (thread, refusal) = shard.spawn(format!("mesh-{queue}"), running.no_uring.is_none())?;
            running.threads.push(thread);
            match refusal {
                Some(error) if config.io == Io::Uring => return Err(Fault::NoUring(error)),
                Some(error) => running.no_uring = Some(format!("io_uring is refused: {error}")),
                None => {}
            }
        }
        running
            .threads
            .push(Shard::new(shared.clone(), sockets.handshakes, None).spawn("mesh-keys".to_owned(), false)?.0);

        let _entered = handle.enter();
        relay::listen(shared.clone(), sockets.quic)?;
        tokio::spawn(upkeep::accept_edges(shared.clone(), tokio::net::TcpListener::from_std(gateway)?));
        tokio::spawn(upkeep::run(shared, config.directory.clone()));
        Ok(running)
    }

    pub(crate) fn bequeath(mut self, estate: &Estate) -> io::Result<()> {
        self.opening.take().into_iter().for_each(Opening::leave);
        [UDP, GATEWAY].into_iter().for_each(|name| estate.put(name, self.copies.take(name)));
        self.shared.device.bequeath(estate, self.shared.ip, self.shared.range)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.shared.stop, &1_u64.to_ne_bytes());
        self.upkeep = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    /// One datagram, at once. Only a relay needs to know the `node` that it is for.
    pub(crate) fn send(&self, route: Route, node: u64, datagram: &[u8]) {
        match route {
            Route::Direct(to) => crate::io::send_one(self, to, datagram),
            Route::Relay(via) => relay::send(self, via, node, datagram),
        }
    }

    pub(crate) fn is_v6(&self) -> bool {
        self.bound.is_ipv6()
    }

    pub(crate) fn lose_gso(&self) {
        if self.offloads.send.swap(false, Relaxed) {
            tracing::info!("the network device can't segment UDP, so the mesh sends each packet by itself");
        }
    }

    /// Has the mesh started again.
    pub(crate) fn fail(&self, error: &io::Error) {
        self.failure.get_or_init(|| error.to_string());
    }
}

/// Held by what the mesh can't do without. However that ends, the mesh has then failed.
pub(crate) struct Vital(pub(crate) Arc<Shared>);

impl Drop for Vital {
    fn drop(&mut self) {
        self.0.fail(&io::Error::other("one of its tasks has ended"));
    }
}
