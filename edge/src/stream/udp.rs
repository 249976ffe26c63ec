//! One UDP socket of a port: it sorts datagrams into flows, by who sent them and to which address.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use indexmap::IndexMap;
use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::task::spawn_local;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::flow::{Datagrams, ROOM, carry};
use super::{Destination, reach};
use crate::attempt::InFlight;
use crate::balance::App;
use crate::connection::Client;
use crate::listen::Opened;
use crate::observe::Record;
use crate::policy;
use crate::proxy_protocol::Ends;
use crate::worker::Worker;
use zarpa_proto::v1;

/// What may wait in one flow, as while its app wakes. Each datagram counts as this much more than it is.
const MAX_QUEUED: usize = 128 << 10;
const OVERHEAD: usize = 64;
/// A socket may have these whatever the others have.
const MIN_FLOWS: usize = 8;
/// The flow that makes way is the least recently used of this many.
const SAMPLE: usize = 8;
/// After a handover, for the answers that are on their way.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

type FlowId = (SocketAddr, Option<IpAddr>);
type Running = (Rc<Queue>, AbortOnDropHandle<()>);

struct Port {
    socket: UdpSocket,
    state: UdpSocketState,
    flows: RefCell<IndexMap<FlowId, Running>>,
}

/// From a client.
struct Queue {
    datagrams: RefCell<VecDeque<Bytes>>,
    size: Cell<usize>,
    last_heard: Cell<Instant>,
    reader: Cell<Option<Waker>>,
}

/// The client's side of a flow.
struct Flow {
    id: FlowId,
    port: Weak<Port>,
    queue: Rc<Queue>,
}

/// Returns once the edge is told to stop. Its flows end with it.
pub(crate) async fn serve_datagrams(
    worker: &Rc<Worker>,
    socket: std::net::UdpSocket,
    opened: &Arc<Opened>,
) -> io::Result<()> {
    let (state, bound) = (UdpSocketState::new((&socket).into())?, socket.local_addr()?);
    zarpa_kernel::socket::allow_fragments(&socket);
    let port = Rc::new(Port { socket: UdpSocket::from_std(socket)?, state, flows: RefCell::default() });
    let receive = || {
        ROOM.with_borrow_mut(|room| {
            let mut about = [RecvMeta::default()];
            port.state.recv((&port.socket).into(), &mut [IoSliceMut::new(room)], &mut about)?;
            let [RecvMeta { addr, dst_ip, len, stride, .. }] = about;
            let queue = port.queue_of(worker, (addr, dst_ip), bound, opened);
            // An empty datagram is one too.
            (0..len.max(1)).step_by(stride.max(1)).for_each(|at| queue.push(&room[at..len.min(at + stride)]));
            Ok(())
        })
    };
    while worker.shared.stop.run_until_cancelled(port.socket.async_io(Interest::READABLE, receive)).await.is_some() {}
    if worker.shared.has_successor.load(Relaxed) && !port.flows.borrow().is_empty() {
        let seat = worker.seat();
        spawn_local(async move {
            tokio::time::sleep(LAST_ANSWERS).await;
            drop((port, seat));
        });
    }
    Ok(())
}

impl Port {
    fn queue_of(
        self: &Rc<Self>,
        worker: &Rc<Worker>,
        id: FlowId,
        bound: SocketAddr,
        opened: &Arc<Opened>,
    ) -> Rc<Queue> {
        let mut flows = self.flows.borrow_mut();
        if let Some((queue, _)) = flows.get(&id) {
            return queue.clone();
        }
        let queue = Rc::new(Queue {
            datagrams: RefCell::default(),
            size: 0.into(),
            last_heard: Instant::now().into(),
            reader: None.into(),
        });
        let flow = Flow { id, port: Rc::downgrade(self), queue: queue.clone() };
        let (worker, spec, opened) = (worker.clone(), opened.spec.load_full(), Arc::downgrade(opened));
        let ends = Ends::new(id.0, (id.1.unwrap_or(bound.ip()), bound.port()).into());
        let task = spawn_local(async move {
            let _counted = InFlight::enter(&worker.shared.flows);
            let destination = Destination::of_port(&worker.shared.snapshot.load(), &spec, bound.port());
            if let Some(destination) = destination {
                let client = Client::at(&worker, ends);
                let leads_there = |now: &v1::Port| (now.app_key(), now.keep_port) == (spec.app_key(), spec.keep_port);
                let is_welcome = |app: &App| {
                    opened.upgrade().is_none_or(|it| leads_there(&it.spec.load()))
                        && policy::lets_in(&worker, &client, app.policy.as_deref())
                };
                flow.run(&worker, &client, destination, is_welcome).await;
            }
        });
        flows.insert(id, (queue.clone(), AbortOnDropHandle::new(task)));
        queue
    }
}

impl Queue {
    fn push(&self, datagram: &[u8]) {
        self.last_heard.set(Instant::now());
        if self.size.get() + datagram.len() + OVERHEAD <= MAX_QUEUED {
            self.size.update(|size| size + datagram.len() + OVERHEAD);
            self.datagrams.borrow_mut().push_back(Bytes::copy_from_slice(datagram));
            self.reader.take().into_iter().for_each(Waker::wake);
        }
    }
}

/// Counts and logs a flow however it ends, which may be by making way.
struct Tally<'a>(Record, &'a Worker, &'a Client, &'a Destination);

impl Drop for Tally<'_> {
    fn drop(&mut self) {
        self.0.finish_stream(self.1, self.2, &self.3.app);
    }
}

impl Flow {
    /// Only for one that will be served, so that a sender who is refused ends nobody's flow.
    fn make_room(&self, worker: &Worker) {
        let (most, overload) = (worker.limits().flows, &worker.shared.overload);
        let is_full = worker.shared.flows.load(Relaxed) > most || overload.is_tight();
        let Some(port) = self.port.upgrade().filter(|_| is_full && !overload.sheds_streams()) else { return };
        let mut flows = port.flows.borrow_mut();
        if flows.len() > MIN_FLOWS.min(most) {
            let sample = std::iter::repeat_with(|| fastrand::usize(..flows.len())).take(SAMPLE);
            let oldest = sample.min_by_key(|index| flows[*index].0.last_heard.get());
            flows.swap_remove_index(oldest.unwrap_or(0));
        }
    }

    async fn run(
        mut self,
        worker: &Worker,
        client: &Client,
        destination: Destination,
        is_welcome: impl Fn(&App) -> bool,
    ) {
        let mut tally = Tally(Record::new(), worker, client, &destination);
        let record = &mut tally.0;
        let ran = async {
            let (terms, _counted) = destination.admit(worker, client)?;
            self.make_room(worker);
            let mut app = destination.app.clone();
            loop {
                let reached = reach(worker, &app, &terms, record).await?;
                // Only a datagram that is waiting is worth another upstream.
                if !carry(worker, &mut self, reached, &app, &terms, record, &is_welcome).await
                    || self.queue.size.get() == 0
                {
                    return Ok(());
                }
                let Some(current) = worker.shared.snapshot.load().app(app.spec.key().as_str()).cloned() else {
                    return Ok(());
                };
                app = current;
            }
        };
        if let Err(refusal) = ran.await {
            tally.0.refusal = Some(refusal);
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        let Some(port) = self.port.upgrade() else { return };
        let mut flows = port.flows.borrow_mut();
        if flows.get(&self.id).is_some_and(|(queue, _)| Rc::ptr_eq(queue, &self.queue)) {
            flows.swap_remove(&self.id);
        }
    }
}

impl Datagrams for Flow {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let Some(datagram) = self.queue.datagrams.borrow_mut().pop_front() else {
            self.queue.reader.set(Some(cx.waker().clone()));
            return Poll::Pending;
        };
        self.queue.size.update(|size| size - datagram.len() - OVERHEAD);
        Poll::Ready(Ok(datagram))
    }

    /// From the address that the client sent to, which on a host with several need not be the usual one.
    fn send(&mut self, _: &mut Context<'_>, datagram: Bytes) -> io::Result<()> {
        let (port, (destination, src_ip)) = (self.port.upgrade().ok_or(io::ErrorKind::NotConnected)?, self.id);
        let _ = port.state.try_send(
            (&port.socket).into(),
            &Transmit { destination, ecn: None, contents: &datagram, segment_size: None, src_ip },
        );
        Ok(())
    }
}
