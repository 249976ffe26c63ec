//! Listening sockets, and the loop that accepts from them on each thread.

mod bind;
mod ports;

use std::io;
use std::net::{self, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::{SocketFlags, acceptfrom_with};
use socket2::SockRef;

use tokio::io::Interest;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use zarpa_proto::key::Key;
use zarpa_proto::v1;

pub use self::bind::bind_shared;
pub(crate) use self::bind::{KEEPALIVE, bind};
pub(crate) use self::ports::{Opened, Ports};
use crate::worker::Worker;
use crate::{connection, http3};

const MAX_HANDED_OVER: usize = 1024;
/// After `accept` fails for lack of descriptors or memory. Clients wait in the backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// For each port, one socket for each thread, or none.
#[derive(Default)]
pub struct Listeners {
    pub http: Vec<net::TcpListener>,
    pub https: Vec<net::TcpListener>,
    pub http3: Vec<net::UdpSocket>,
}

/// No thread has taken it up yet.
pub(crate) struct Accepted {
    pub(crate) stream: net::TcpStream,
    pub(crate) peer: SocketAddr,
    pub(crate) port: Port,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Port {
    Http,
    Https,
    /// On the mesh or the API port, where other edges reach the upstreams that only this node dials.
    Gateway,
    /// The internal name of this app.
    Internal(Key),
    /// One that a manifest has opened.
    Declared(Arc<v1::Port>),
}

/// One thread's share of the listeners.
pub(crate) struct Lane {
    pub(crate) index: usize,
    listeners: Vec<(net::TcpListener, Port)>,
    http3: Option<net::UdpSocket>,
    inbox: mpsc::Receiver<Accepted>,
    doors: Arc<[Door]>,
}

/// How the other threads see a thread.
struct Door {
    connections: AtomicUsize,
    inbox: mpsc::Sender<Accepted>,
}

/// All threads, as seen from outside them.
pub(crate) struct Lanes(Arc<[Door]>);

impl Lanes {
    pub(crate) fn hand_to_lightest(&self, stream: net::TcpStream, port: Port) {
        let lightest =
            self.0.iter().filter(|door| !door.inbox.is_closed()).min_by_key(|door| door.connections.load(Relaxed));
        let tuned = stream.set_nodelay(true).and(SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE));
        if let (Some(door), Ok(peer), Ok(())) = (lightest, stream.peer_addr(), tuned)
            && let Ok(place) = door.inbox.try_reserve()
        {
            door.connections.fetch_add(1, Relaxed);
            place.send(Accepted { stream, peer, port });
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
        let mut http3 = std::mem::take(&mut listeners.http3).into_iter();
        let lanes = inboxes.into_iter().enumerate().map(|(index, inbox)| {
            let http = listeners.http.pop().map(|listener| (listener, Port::Http));
            let https = listeners.https.pop().map(|listener| (listener, Port::Https));
            Self {
                index,
                listeners: http.into_iter().chain(https).collect(),
                http3: http3.next(),
                inbox,
                doors: doors.clone(),
            }
        });
        (lanes.collect(), Lanes(doors))
    }

    /// Returns once the edge is told to stop and every waiting connection has been taken in.
    pub(crate) async fn run(mut self, worker: &Rc<Worker>) -> io::Result<()> {
        let mut loops = Vec::new();
        for (listener, port) in self.listeners {
            loops.push(spawn_local(accept(worker.clone(), self.doors.clone(), listener, move || port.clone())));
        }
        loops.push(spawn_local(ports::follow(worker.clone(), self.doors.clone())));
        loops.extend(self.http3.take().map(|socket| spawn_local(http3::accept(worker.clone(), socket))));
        while let Some(Some(accepted)) = worker.shared.stop.run_until_cancelled(self.inbox.recv()).await {
            adopt(worker, &self.doors, accepted);
        }
        while let Ok(accepted) = self.inbox.try_recv() {
            adopt(worker, &self.doors, accepted);
        }
        // The requests that a drain waits for may call other apps by their internal names.
        let draining = worker.clone();
        spawn_local(async move {
            while let Some(accepted) = self.inbox.recv().await {
                adopt(&draining, &self.doors, accepted);
            }
        });
        for accepting in loops {
            accepting.await??;
        }
        Ok(())
    }
}

async fn accept(
    worker: Rc<Worker>,
    doors: Arc<[Door]>,
    listener: net::TcpListener,
    port: impl Fn() -> Port,
) -> io::Result<()> {
    let (listener, mut failing) = (zarpa_kernel::socket::watch(listener.into())?, false);
    let take = |listener: &OwnedFd| {
        let (stream, peer) = acceptfrom_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)?;
        let peer = peer.and_then(|peer| peer.try_into().ok()).ok_or(io::ErrorKind::ConnectionAborted)?;
        Ok(Accepted { stream: stream.into(), peer, port: port() })
    };
    while let Some(next) = worker.shared.stop.run_until_cancelled(listener.async_io(Interest::READABLE, take)).await {
        match next {
            Ok(accepted) => {
                failing = false;
                dispatch(&worker, &doors, accepted);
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
    // Closing the socket would reset the clients that the kernel has already let in. A successor keeps it open.

    while !worker.shared.has_successor.load(Relaxed)
        && let Ok(accepted) = take(listener.get_ref())
    {
        doors[worker.index].connections.fetch_add(1, Relaxed);
        adopt(&worker, &doors, accepted);
    }
    Ok(())
}

/// The kernel spreads connections by a hash, which is even only over many of them.
fn dispatch(worker: &Rc<Worker>, doors: &Arc<[Door]>, accepted: Accepted) {
    let load = |door: &Door| door.connections.load(Relaxed);
    let own = &doors[worker.index];
    let lightest = doors.iter().min_by_key(|door| load(door)).unwrap_or(own);
    if load(own) > load(lightest) * 9 / 8
        && let Ok(place) = lightest.inbox.try_reserve()
    {
        lightest.connections.fetch_add(1, Relaxed);
        place.send(accepted);
    } else {
        own.connections.fetch_add(1, Relaxed);
        adopt(worker, doors, accepted);
    }
}

/// Takes in a connection that is already counted in this thread's load.
fn adopt(worker: &Rc<Worker>, doors: &Arc<[Door]>, accepted: Accepted) {
    let (load, seat) = (Load(doors.clone(), worker.index), worker.seat());
    spawn_local(async move {
        let _load = load;
        seat.wake_when_hurried().await;
        connection::serve(seat.worker(), accepted).await;
    });
}
