//! The ports that manifests open. They come and go with the snapshot, and connections outlast them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use socket2::{Socket, Type};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;
use zarpa_kernel::estate::Estate;
use zarpa_proto::port::Listen;
use zarpa_proto::v1;

use super::{Door, Port, accept, bind};
use crate::route::{Refused, Snapshot};
use crate::settings::Settings;
use crate::stream;
use crate::worker::Worker;

/// For the threads to let go of a socket.
const CLOSING: Duration = Duration::from_secs(1);

/// An address, and whether it is one of UDP.
type Place = (SocketAddr, bool);

#[derive(Default)]
pub(crate) struct Ports(watch::Sender<BTreeMap<Place, Arc<Opened>>>);

pub(crate) struct Opened {
    /// One for each thread, or in a range just one.
    sockets: Vec<Socket>,
    pub(crate) spec: ArcSwap<v1::Port>,
}

fn heirloom((address, is_udp): Place) -> String {
    format!("port {} {address}", if is_udp { "udp" } else { "tcp" })
}

impl Ports {
    /// Returns once exactly those of `snapshot` are open, but for the ones that are refused. One caller at a time.
    pub(crate) fn settle(&self, snapshot: &Snapshot, settings: &Settings) -> Vec<Refused> {
        let places = |(spec, is_udp): (&Arc<v1::Port>, bool)| {
            Some((
                spec.clone(),
                Listen::parse(&spec.listen).ok()?.addresses().map(|it| (it, is_udp)).collect::<Vec<_>>(),
            ))
        };
        let wanted: Vec<_> = snapshot.ports().filter_map(places).collect();
        let mut before = self.0.borrow().clone();
        let mut open: BTreeMap<_, _> =
            wanted.iter().flat_map(|(_, places)| places).filter_map(|place| before.remove_entry(place)).collect();
        // First, since a new address may overlap an old one.
        self.0.send_replace(open.clone());
        close(before.into_values().collect());

        let mut refused = Vec::new();
        for (spec, places) in wanted {
            let copies = if places.len() == 1 { settings.threads.get() } else { 1 };
            let opened = places.iter().map(|&place @ (address, is_udp)| {
                if let Some(opened) = open.get(&place) {
                    opened.spec.store(spec.clone());
                    return Ok((place, opened.clone()));
                }
                let mut sockets = settings.estate.take(&heirloom(place));
                if sockets.is_empty() {
                    // In a cluster, an address is most likely one node's alone.
                    let bound = bind(
                        address,
                        if is_udp { Type::DGRAM } else { Type::STREAM },
                        copies,
                        snapshot.has_other_nodes(),
                    );
                    sockets = bound.map_err(|error| explain(address, &error))?;
                }
                Ok((place, Arc::new(Opened { sockets, spec: spec.clone().into() })))
            });
            match opened.collect::<Result<Vec<_>, String>>() {
                Ok(opened) => open.extend(opened),
                Err(reason) => refused.push(Refused { key: spec.key(), reason }),
            }
        }
        self.0.send_replace(open);
        refused
    }

    /// Whether what is sent to `address` would come back here. `local` is one more address of this machine.
    pub(crate) fn is_own(&self, address: SocketAddr, is_udp: bool, local: Option<IpAddr>) -> bool {
        let (open, ip) = (self.0.borrow(), address.ip());
        let has = |ip: IpAddr| open.contains_key(&((ip, address.port()).into(), is_udp));
        let is_local = ip.is_loopback() || ip.is_unspecified() || Some(ip) == local;
        is_local
            && (has(ip) || has(Ipv6Addr::UNSPECIFIED.into()) || (ip.is_ipv4() && has(Ipv4Addr::UNSPECIFIED.into())))
    }

    pub(crate) fn bequeath(&self, estate: &Estate) -> io::Result<()> {
        self.0.borrow().iter().try_for_each(|(place, opened)| estate.put_copies(&heirloom(*place), &opened.sockets))
    }

    pub(crate) fn close(&self) {
        self.0.send_replace(BTreeMap::new());
    }
}

/// Closes them on this thread, once the others have let go. A count of zero would not show that another has finished closing.
fn close(mut left: Vec<Arc<Opened>>) {
    let since = Instant::now();
    while !left.is_empty() && since.elapsed() < CLOSING {
        std::thread::sleep(Duration::from_millis(1));
        left = left.into_iter().filter_map(|opened| Arc::try_unwrap(opened).err()).collect();
    }
}

fn explain(address: SocketAddr, error: &io::Error) -> String {
    let cause = match error.kind() {
        io::ErrorKind::AddrInUse => "the address is already in use; stop what holds it".to_owned(),
        io::ErrorKind::PermissionDenied => {
            "permission denied; run the node as root or with CAP_NET_BIND_SERVICE".to_owned()
        }
        io::ErrorKind::AddrNotAvailable => "this machine has no such address; add it".to_owned(),
        _ => format!("{error}; mend that"),
    };
    format!("can't listen on {address}: {cause}, or choose another `listen`")
}

/// Keeps a task at each socket that is this thread's. Returns once the edge is told to stop, and those have ended.
pub(super) async fn follow(worker: Rc<Worker>, doors: Arc<[Door]>) -> io::Result<()> {
    let (mut changes, mut tasks) = (worker.shared.ports.0.subscribe(), HashMap::new());
    while !worker.shared.stop.is_cancelled() {
        let mut before = std::mem::take(&mut tasks);
        for (&(address, is_udp), opened) in changes.borrow_and_update().iter() {
            let is_own = |copy: &usize| (usize::from(address.port()) + copy) % doors.len() == worker.index;
            for copy in (0..opened.sockets.len()).filter(is_own) {
                let start = || {
                    AbortOnDropHandle::new(spawn_local(take(
                        worker.clone(),
                        doors.clone(),
                        opened.clone(),
                        copy,
                        is_udp,
                    )))
                };
                let id = (Arc::as_ptr(opened), copy);
                tasks.insert(id, before.remove(&id).unwrap_or_else(start));
            }
        }
        drop(before);
        worker.shared.stop.run_until_cancelled(changes.changed()).await;
    }
    for task in tasks.into_values() {
        let _ = task.await;
    }
    Ok(())
}

async fn take(worker: Rc<Worker>, doors: Arc<[Door]>, opened: Arc<Opened>, copy: usize, is_udp: bool) {
    let once = async || {
        let (worker, socket) = (worker.clone(), opened.sockets[copy].try_clone()?);
        if is_udp {
            return stream::serve_datagrams(&worker, socket.into(), &opened).await;
        }
        accept(worker, doors.clone(), socket.into(), || Port::Declared(opened.spec.load_full())).await
    };
    // Most likely there are no descriptors for the moment.
    while let Err(error) = once().await {
        tracing::warn!("{} takes nothing, and will try again: {error}", opened.spec.load().key());
        let Some(()) = worker.shared.stop.run_until_cancelled(tokio::time::sleep(CLOSING)).await else { return };
    }
}
