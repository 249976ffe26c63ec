//! Internal names: how a container reaches the other apps of its environment.
//!
//! Each network has a `Station` on its bridge's address. Packet rules send it the containers' DNS queries, and
//! their connections to the addresses that it gives out. It hands those to the edge, and serves no other network.

mod directory;
mod dns;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use parking_lot::RwLock;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::JoinSet;
use zarpa_kernel::estate::Estate;
use zarpa_kernel::firewall::Opening;
use zarpa_kernel::netfilter::{Hook, Protocol, Step, Table};
use zarpa_proto::key::Key;
use zarpa_proto::v1::Delta;
use zarpa_proto::v1::object::Kind;

pub(crate) use self::directory::Environment;
use self::directory::{ADDRESSES, Directory};
use self::dns::UsualServers;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct NamesConfig {
    /// For all other names; the system's when empty.
    pub resolvers: Vec<SocketAddr>,
    pub deliver: Deliver,
}

/// Takes a connection to an app, and must not block.
type Deliver = Box<dyn Fn(std::net::TcpStream, Key) + Send + Sync>;

pub(crate) struct Names {
    deliver: Deliver,
    directory: RwLock<Directory>,
    usual: UsualServers,
}

/// It serves one network until it is dropped.
pub(crate) struct Station {
    pub(crate) address: Ipv4Addr,
    /// Its three sockets, and what owns its rules.
    descriptors: [OwnedFd; 4],
    opening: Option<Opening>,
    _tasks: JoinSet<()>,
}

/// What a station's tasks see.
struct Scope {
    names: Arc<Names>,
    environment: Environment,
    subnet: Ipv4Net,
}

impl Names {
    pub(crate) fn new(config: NamesConfig) -> Arc<Self> {
        Arc::new(Self {
            deliver: config.deliver,
            directory: RwLock::default(),
            usual: UsualServers::new(config.resolvers),
        })
    }

    pub(crate) fn apply(&self, delta: &Delta) {
        let mut directory = self.directory.write();
        delta.removed.iter().for_each(|key| directory.remove(key));
        for object in &delta.put {
            if let Some(Kind::App(app)) = &object.kind {
                directory.add(app.key());
            }
        }
    }

    /// The name servers of a container. The engine asks the later ones while this node is down.
    pub(crate) fn servers(&self, station: Ipv4Addr) -> Vec<String> {
        let usual = self.usual.now().into_iter();
        let reachable = usual.filter(|it| it.port() == dns::PORT && it.is_ipv4() && !it.ip().is_loopback());
        [station.to_string()].into_iter().chain(reachable.map(|it| it.ip().to_string())).collect()
    }

    /// The engine gives a bridge the first address of its subnet.
    pub(crate) async fn open(
        self: &Arc<Self>,
        environment: Environment,
        subnet: Ipv4Net,
        estate: &Estate,
    ) -> io::Result<Station> {
        let address = subnet.hosts().next().ok_or(io::ErrorKind::AddrNotAvailable)?;
        let descriptors = match estate.take(&heirloom(address)).try_into() {
            Ok(inherited) => inherited,
            Err(_) => bind(address, subnet)?,
        };
        let [datagrams, streams, apps, _] = &descriptors;
        let datagrams = UdpSocket::from_std(datagrams.try_clone()?.into())?;
        let (streams, apps) =
            (TcpListener::from_std(streams.try_clone()?.into())?, TcpListener::from_std(apps.try_clone()?.into())?);
        let redirected = format!("-s {subnet} -d {address} -m conntrack --ctstate DNAT");
        let opening = tokio::task::spawn_blocking(move || Opening::new(&redirected)).await?;
        let (scope, mut tasks) = (Arc::new(Scope { names: self.clone(), environment, subnet }), JoinSet::new());
        tasks.spawn(dns::serve_datagrams(scope.clone(), datagrams));
        tasks.spawn(dns::serve_streams(scope.clone(), streams));
        tasks.spawn(async move {
            loop {
                scope.deliver(scope.accept(&apps).await);
            }
        });
        Ok(Station { address, descriptors, opening, _tasks: tasks })
    }
}

fn bind(address: Ipv4Addr, subnet: Ipv4Net) -> io::Result<[OwnedFd; 4]> {
    let (any_port, listen) = ((address, 0), std::net::TcpListener::bind);
    let (datagrams, streams, apps) = (std::net::UdpSocket::bind(any_port)?, listen(any_port)?, listen(any_port)?);
    datagrams.set_nonblocking(true).and(streams.set_nonblocking(true)).and(apps.set_nonblocking(true))?;
    let redirect = |bound: SocketAddr| Step::RedirectTo(SocketAddrV4::new(address, bound.port()));
    let (from, to_dns) = (Step::From(subnet), Step::To(address.into()));
    let query = |protocol, bound| [from, to_dns, Step::Is(protocol), Step::ToPort(dns::PORT), redirect(bound)];
    let rules: [&[Step]; _] = [
        &query(Protocol::Udp, datagrams.local_addr()?),
        &query(Protocol::Tcp, streams.local_addr()?),
        &[from, Step::To(ADDRESSES), Step::Is(Protocol::Tcp), redirect(apps.local_addr()?)],
    ];
    let Table(rules) = Table::new(&format!("zarpa-names-{address}"), Hook::Redirect, &rules)?;
    Ok([datagrams.into(), streams.into(), apps.into(), rules])
}

fn heirloom(address: Ipv4Addr) -> String {
    format!("station {address}")
}

impl Station {
    pub(crate) fn bequeath(self, estate: &Estate) {
        self.opening.into_iter().for_each(Opening::leave);
        estate.put(&heirloom(self.address), self.descriptors);
    }
}

impl Scope {
    /// Every network on this machine can reach the station's address.
    fn holds(&self, peer: SocketAddr) -> bool {
        matches!(peer.ip(), IpAddr::V4(ip) if self.subnet.contains(&ip))
    }

    async fn accept(&self, listener: &TcpListener) -> TcpStream {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) if self.holds(peer) => return stream,
                Ok(_) => {}
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    fn deliver(&self, stream: TcpStream) -> Option<()> {
        let dialled = rustix::net::sockopt::ip_original_dst(&stream).ok()?;
        let app = self.names.directory.read().app_at(&self.environment, *dialled.ip())?;
        (self.names.deliver)(stream.into_std().ok()?, app);
        Some(())
    }
}
