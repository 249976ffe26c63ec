//! The edge: it accepts public traffic, routes each request, and forwards it.
//!
//! A request's way through the modules is `listen`, `connection`, `tls`, `http1`, `http2` or `http3`,
//! `request`, `route`, `policy`, `attempt`, `balance`, `activate`, `upstream`, `forward`. All of it happens on one thread.
//! What is not HTTP goes from `connection` to `stream`.

mod activate;
mod answer;
mod attempt;
mod balance;
mod connection;
mod deadline;
mod files;
mod forward;
mod http1;
mod http2;
mod http3;
mod linger;
mod listen;
mod message;
mod observe;
mod overload;
mod pipe;
mod policy;
mod provenance;
mod proxy_protocol;
mod pump;
mod request;
mod route;
mod settings;
mod stream;
mod tls;
mod upstream;
mod wire;
mod worker;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use zarpa_kernel::estate::Estate;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Delta, ExplainRouteRequest, Explanation, Tick, UpstreamStatus};

use self::balance::{Peers, Upkeep};
pub use self::http3::bind_quic;
use self::listen::{Lane, Lanes, Port, Ports};
pub use self::listen::{Listeners, bind_shared};
pub use self::observe::AccessLog;
use self::observe::Metrics;
use self::overload::Overload;
pub use self::policy::Meters;
pub use self::route::{Refused, Snapshot, UrlError};
pub use self::settings::{Limits, Member, Settings, Tracing};

/// One node's edge. It starts with no routes and takes no traffic until [`Edge::serve`].
pub struct Edge {
    shared: Arc<Shared>,
    /// Held while a snapshot is built, so that changes apply one after another.
    upkeep: Mutex<Upkeep>,
    peers: Arc<Peers>,
    meters: Arc<Meters>,
    threads: TaskTracker,
    lanes: OnceLock<Lanes>,
    unparsed: std::sync::mpsc::Sender<String>,
    demands: tokio::sync::Mutex<mpsc::Receiver<String>>,
}

/// What all edge threads see.
struct Shared {
    settings: Settings,
    snapshot: ArcSwap<Snapshot>,
    /// Told after each new snapshot.
    changed: Notify,
    acceptor: tls::Acceptor,
    on_demand: tls::OnDemand,
    metrics: Metrics,
    access_log: Option<AccessLog>,
    /// Requests being forwarded, on all threads.
    in_flight: AtomicUsize,
    /// Of UDP.
    flows: AtomicUsize,
    overload: Arc<Overload>,
    ports: Ports,
    /// What spans are sent to.
    collector: Option<Arc<balance::App>>,
    stop: CancellationToken,
    has_successor: AtomicBool,
    /// Only one process can read the sockets of HTTP/3: a packet belongs to a connection in its memory.
    quic_is_free: CancellationToken,
    quic_readers: TaskTracker,
}

impl Edge {
    pub fn new(settings: Settings, access_log: Option<AccessLog>) -> io::Result<Self> {
        let upkeep = Upkeep::start(&settings)?;
        let (on_demand, demands) = tls::OnDemand::new();
        let shared = Shared {
            on_demand,
            snapshot: ArcSwap::default(),
            changed: Notify::new(),
            acceptor: tls::Acceptor::new(settings.member.as_ref()).map_err(io::Error::other)?,
            metrics: Metrics::new(settings.threads.get()),
            access_log,
            in_flight: AtomicUsize::new(0),
            stop: CancellationToken::new(),
            flows: AtomicUsize::new(0),
            overload: Overload::start(settings.limits, settings.trim_memory)?,
            ports: Ports::default(),
            collector: settings.tracing.as_ref().map(|it| observe::collector(it, &upkeep)).transpose()?,
            has_successor: false.into(),
            quic_is_free: CancellationToken::new(),
            quic_readers: TaskTracker::new(),
            settings,
        };
        let shared = Arc::new(shared);
        Ok(Self {
            unparsed: tls::parse_in_background(Arc::downgrade(&shared))?,
            shared,
            peers: upkeep.peers.clone(),
            meters: upkeep.meters.clone(),
            upkeep: Mutex::new(upkeep),
            threads: TaskTracker::new(),
            lanes: OnceLock::new(),
            demands: demands.into(),
        })
    }

    /// Starts one thread for each of `settings.threads`.
    pub fn serve(&self, listeners: Listeners) -> io::Result<()> {
        let (lanes, all) = Lane::split(listeners, self.shared.settings.threads.get());
        let _ = self.lanes.set(all);
        for lane in lanes {
            worker::spawn(self.shared.clone(), lane, self.threads.token())?;
        }
        Ok(())
    }

    /// It takes HTTP/3 from now on.
    pub fn take_quic(&self) {
        self.shared.quic_is_free.cancel();
    }

    /// Puts copies of the sockets of its ports into `estate`.
    pub fn bequeath(&self, estate: &Estate) -> io::Result<()> {
        self.shared.ports.bequeath(estate)
    }

    /// The drain that follows leaves the sockets to another process, and may take `limits.handover_timeout`.
    pub fn yield_to_successor(&self) {
        self.shared.has_successor.store(true, Relaxed);
    }

    /// Returns once a drain has let go of the sockets of HTTP/3.
    pub async fn has_left_quic(&self) {
        self.shared.stop.cancelled().await;
        // The process before this one may still have them.
        self.shared.quic_is_free.cancelled().await;
        self.shared.quic_readers.close();
        self.shared.quic_readers.wait().await;
    }

    pub fn is_on_mesh(&self) -> bool {
        self.shared.snapshot.load().is_on_mesh
    }

    /// Takes a connection from another node's edge to this one's gateway, before its handshake.
    pub fn adopt(&self, stream: std::net::TcpStream) {
        self.lanes.get().filter(|_| !self.is_draining()).inspect(|lanes| lanes.hand_to_lightest(stream, Port::Gateway));
    }

    /// Takes a connection that a container has made to the internal name of `app`.
    pub fn adopt_internal(&self, stream: std::net::TcpStream, app: Key) {
        self.lanes.get().inspect(|lanes| lanes.hand_to_lightest(stream, Port::Internal(app)));
    }

    /// While this node is on the mesh, it reaches the gateways of those that are too at their mesh addresses.
    pub fn set_on_mesh(&self, is_on_mesh: bool) {
        let upkeep = self.upkeep.lock();
        if self.shared.snapshot.load().is_on_mesh != is_on_mesh {
            let mut next = Snapshot::clone(&self.shared.snapshot.load());
            next.is_on_mesh = is_on_mesh;
            next.apply(&Delta { revision: next.revision(), ..Delta::default() }, &upkeep);
            self.shared.snapshot.store(Arc::new(next));
        }
    }

    /// A gateway that the mesh has no path to is tried last.
    pub fn set_reachable(&self, node: u64, is_reachable: bool) {
        self.peers.reach(node).store(is_reachable, Relaxed);
    }

    /// Every request that starts after this returns sees the change.
    pub fn apply(&self, delta: &Delta) -> Vec<Refused> {
        let upkeep = self.upkeep.lock();
        let mut next = Snapshot::clone(&self.shared.snapshot.load());
        let mut refused = next.apply(delta, &upkeep);
        let (before, next) = (self.shared.snapshot.load_full(), Arc::new(next));
        self.shared.snapshot.store(next.clone());
        self.shared.changed.notify_waiters();
        // A port that was refused is put again, to be tried again.
        let has_ports = delta.put.iter().any(|object| matches!(object.kind, Some(Kind::Port(_))));
        let is_about_apps = delta.put.iter().any(|object| matches!(object.kind, Some(Kind::App(_))));
        let may_differ = is_about_apps || delta.removed.iter().any(|key| key.starts_with(Key::PORTS));
        if self.shared.settings.has_ingress
            && !self.is_draining()
            && (has_ports || (may_differ && !before.ports().eq(next.ports())))
        {
            refused.extend(self.shared.ports.settle(&next, &self.shared.settings));
        }
        for object in &delta.put {
            if let Some(Kind::Held(held)) = &object.kind {
                let _ = self.unparsed.send(held.host.clone());
            }
        }
        refused
    }

    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot.load_full()
    }

    /// The upstreams of an app, as this node sees them now.
    pub fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus> {
        self.shared.snapshot.load().app(app.as_str()).map(|app| app.status()).unwrap_or_default()
    }

    /// What a request would meet, and the key of the route that it matches.
    pub fn explain(&self, asked: &ExplainRouteRequest) -> Result<(Explanation, Option<Key>), UrlError> {
        route::explain(&self.shared.snapshot.load(), asked, self.shared.settings.https_port)
    }

    /// The next name that a handshake is waiting for a certificate for, and that its app allows.
    pub async fn next_demand(&self) -> Option<String> {
        self.demands.lock().await.recv().await
    }

    /// Asks the app behind `host` whether that may have a certificate. `None` if no route says to ask.
    pub fn ask(&self, host: &str) -> Option<oneshot::Receiver<Result<bool, String>>> {
        let (app, path) = self.shared.snapshot.load().asker(host)?;
        Some(self.upkeep.lock().ask(app, path, host))
    }

    /// In the Prometheus text format.
    pub fn metrics(&self) -> String {
        observe::render(&self.shared)
    }

    /// The requests so far, by the app's key. Those that reached no app are under the empty one.
    pub fn traffic(&self) -> Tick {
        let snapshot = self.snapshot();
        let all = snapshot.apps().map(|app| (&*app.name, &*app.traffic)).chain([("", &self.shared.metrics.own)]);
        Tick { time_ms: 0, samples: all.filter_map(|(key, it)| it.sample().map(|it| (key.to_owned(), it))).collect() }
    }

    pub fn access_log(&self) -> Option<&AccessLog> {
        self.shared.access_log.as_ref()
    }

    pub fn is_draining(&self) -> bool {
        self.shared.stop.is_cancelled()
    }

    /// Stops accepting, and returns when the open work is done or `limits.drain_timeout` has passed.
    pub async fn drain(&self) {
        self.shared.stop.cancel();
        self.shared.ports.close();
        self.threads.close();
        self.threads.wait().await;
        if let Some(log) = &self.shared.access_log {
            log.settle().await;
        }
    }
}
