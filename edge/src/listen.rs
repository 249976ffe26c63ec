//! Listening sockets, and the loop that accepts from them on each thread.

use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use crate::connection;
use crate::worker::Worker;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const MAX_HANDED_OVER: usize = 1024;
/// After `accept` fails for lack of descriptors or memory. Clients wait in the backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Finds peers that vanished from an open stream, and keeps NAT mappings alive.
pub(crate) const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(15)).with_retries(4);

/// For each port, one socket for each thread, or none.
#[derive(Default)]
pub struct Listeners {
    pub http: Vec<net::TcpListener>,
    pub https: Vec<net::TcpListener>,
}

/// Binds `copies` sockets to one address, over which the kernel spreads new connections.
/// `[::]` takes IPv4 too, and only IPv4 on a host without IPv6.
pub fn bind_shared(address: SocketAddr, copies: usize) -> io::Result<Vec<net::TcpListener>> {
    let first = match bind(address, false) {
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
        {
            bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), false)?
        }
        first => first?,
    };
    let address = first.local_addr()?;
    [Ok(first)].into_iter().chain((1..copies).map(|_| bind(address, true))).collect()
}

fn bind(address: SocketAddr, join: bool) -> io::Result<net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    // The first socket opts in to sharing only once it is bound. Otherwise it would quietly join
    // another process on the same port, and take a share of its traffic.
    socket.set_reuse_port(join)?;
    socket.bind(&address.into())?;
    socket.set_reuse_port(true)?;
    // Accepted sockets inherit these.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

pub(crate) struct Accepted<Stream> {
    pub(crate) stream: Stream,
    pub(crate) peer: SocketAddr,
    pub(crate) port: Port,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Port {
    Http,
    Https,
    /// The API port, where other edges reach the upstreams that only this node dials.
    Gateway,
}

/// One thread's share of the listeners.
pub(crate) struct Lane {
    pub(crate) index: usize,
    listeners: Vec<(net::TcpListener, Port)>,
    inbox: mpsc::Receiver<Accepted<net::TcpStream>>,
    doors: Arc<[Door]>,
}

/// How the other threads see a thread.
struct Door {
    connections: AtomicUsize,
    inbox: mpsc::Sender<Accepted<net::TcpStream>>,
}

/// All threads, as seen from outside them.
pub(crate) struct Lanes(Arc<[Door]>);

impl Lanes {
    pub(crate) fn hand_to_lightest(&self, stream: net::TcpStream) {
        let lightest = self.0.iter().min_by_key(|door| door.connections.load(Relaxed));
        if let (Some(door), Ok(peer), Ok(())) = (lightest, stream.peer_addr(), stream.set_nodelay(true))
            && let Ok(place) = door.inbox.try_reserve()
        {
            door.connections.fetch_add(1, Relaxed);
            place.send(Accepted { stream, peer, port: Port::Gateway });
        }
    }
}

/// A connection's part in its thread's load.
struct Load(Arc<[Door]>, usize);

impl Drop for Load {
    fn drop(&mut self) {
        self.0[self.1].connections.fetch_sub(1, Relaxed);
    }
}

impl Lane {
    pub(crate) fn split(mut listeners: Listeners, threads: usize) -> (Vec<Self>, Lanes) {
        let (senders, inboxes): (Vec<_>, Vec<_>) = (0..threads).map(|_| mpsc::channel(MAX_HANDED_OVER)).unzip();
        let doors: Arc<[Door]> = senders.into_iter().map(|inbox| Door { connections: 0.into(), inbox }).collect();
        let lanes = inboxes.into_iter().enumerate().map(|(index, inbox)| {
            let http = listeners.http.pop().map(|listener| (listener, Port::Http));
            let https = listeners.https.pop().map(|listener| (listener, Port::Https));
            Self { index, listeners: http.into_iter().chain(https).collect(), inbox, doors: doors.clone() }
        });
        (lanes.collect(), Lanes(doors))
    }

    /// Returns once the edge is told to stop and every waiting connection has been taken in.
    pub(crate) async fn run(mut self, worker: &Rc<Worker>) -> io::Result<()> {
        let mut loops = Vec::new();
        for (listener, port) in self.listeners {
            let listener = TcpListener::from_std(listener)?;
            loops.push(spawn_local(accept(worker.clone(), self.doors.clone(), listener, port)));
        }
        while let Some(Some(accepted)) = worker.shared.stop.run_until_cancelled(self.inbox.recv()).await {
            adopt(worker, &self.doors, accepted);
        }
        self.inbox.close();
        while let Some(accepted) = self.inbox.recv().await {
            adopt(worker, &self.doors, accepted);
        }
        for accepting in loops {
            accepting.await??;
        }
        Ok(())
    }
}

async fn accept(worker: Rc<Worker>, doors: Arc<[Door]>, listener: TcpListener, port: Port) -> io::Result<()> {
    let mut failing = false;
    while let Some(next) = worker.shared.stop.run_until_cancelled(listener.accept()).await {
        match next {
            Ok((stream, peer)) => {
                failing = false;
                dispatch(&worker, &doors, Accepted { stream, peer, port });
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("can't accept connections: {error}");
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    // Closing the socket would reset the clients that the kernel has already let in.
    let listener = listener.into_std()?;
    while let Ok((stream, peer)) = listener.accept() {
        stream.set_nonblocking(true)?;
        doors[worker.index].connections.fetch_add(1, Relaxed);
        adopt(&worker, &doors, Accepted { stream, peer, port });
    }
    Ok(())
}

/// The kernel spreads connections by a hash, which is even only over many of them.
fn dispatch(worker: &Rc<Worker>, doors: &Arc<[Door]>, accepted: Accepted<TcpStream>) {
    let load = |door: &Door| door.connections.load(Relaxed);
    let own = &doors[worker.index];
    let lightest = doors.iter().min_by_key(|door| load(door)).unwrap_or(own);
    if load(own) > load(lightest) * 9 / 8
        && let Ok(place) = lightest.inbox.try_reserve()
    {
        if let Ok(stream) = accepted.stream.into_std() {
            lightest.connections.fetch_add(1, Relaxed);
            place.send(Accepted { stream, peer: accepted.peer, port: accepted.port });
        }
    } else {
        own.connections.fetch_add(1, Relaxed);
        start(worker, Load(doors.clone(), worker.index), accepted);
    }
}

/// Takes in a connection that is already counted in this thread's load.
fn adopt(worker: &Rc<Worker>, doors: &Arc<[Door]>, Accepted { stream, peer, port }: Accepted<net::TcpStream>) {
    let load = Load(doors.clone(), worker.index);
    if let Ok(stream) = TcpStream::from_std(stream) {
        start(worker, load, Accepted { stream, peer, port });
    }
}

fn start(worker: &Rc<Worker>, load: Load, accepted: Accepted<TcpStream>) {
    let seat = worker.seat();
    spawn_local(async move {
        let _load = load;
        seat.wake_on_drain().await;
        connection::serve(seat.worker(), accepted).await;
    });
}
