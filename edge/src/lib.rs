//! The edge: it accepts public traffic, routes each request, and forwards it.
//!
//! A request's way through the modules is `listen`, `connection`, `tls`, `http1` or `http2`,
//! `request`, `route`, `attempt`, `balance`, `upstream`, `forward`. All of it happens on one thread.

mod answer;
mod attempt;
mod balance;
mod connection;
mod deadline;
mod forward;
mod http1;
mod http2;
mod linger;
mod listen;
mod message;
mod observe;
mod provenance;
mod request;
mod route;
mod settings;
mod tls;
mod upstream;
mod wire;
mod worker;

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{Delta, Explanation, UpstreamStatus};

use self::balance::Upkeep;
use self::listen::{Lane, Lanes};
pub use self::listen::{Listeners, bind_shared};
pub use self::observe::AccessLog;
use self::observe::Metrics;
pub use self::route::{Refused, Snapshot, UrlError};
pub use self::settings::{Limits, Member, Settings};

/// One node's edge. It starts with no routes and takes no traffic until [`Edge::serve`].
pub struct Edge {
    shared: Arc<Shared>,
    /// Held while a snapshot is built, so that changes apply one after another.
    upkeep: Mutex<Upkeep>,
    threads: TaskTracker,
    lanes: OnceLock<Lanes>,
}

/// What all edge threads see.
struct Shared {
    settings: Settings,
    snapshot: ArcSwap<Snapshot>,
    acceptor: tls::Acceptor,
    metrics: Metrics,
    access_log: Option<AccessLog>,
    /// Requests being forwarded, on all threads.
    in_flight: AtomicUsize,
    stop: CancellationToken,
}

impl Edge {
    pub fn new(settings: Settings, access_log: Option<AccessLog>) -> io::Result<Self> {
        let upkeep = Upkeep::start(&settings)?;
        let shared = Shared {
            snapshot: ArcSwap::default(),
            acceptor: tls::Acceptor::new(settings.member.as_ref()).map_err(io::Error::other)?,
            metrics: Metrics::new(settings.threads.get()),
            access_log,
            in_flight: AtomicUsize::new(0),
            stop: CancellationToken::new(),
            settings,
        };
        Ok(Self {
            shared: Arc::new(shared),
            upkeep: Mutex::new(upkeep),
            threads: TaskTracker::new(),
            lanes: OnceLock::new(),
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

    /// Takes a connection from another node's edge to this one's gateway, before its handshake.
    pub fn adopt(&self, stream: std::net::TcpStream) {
        if let Some(lanes) = self.lanes.get() {
            lanes.hand_to_lightest(stream);
        }
    }

    /// Every request that starts after this returns sees the change.
    pub fn apply(&self, delta: &Delta) -> Vec<Refused> {
        let upkeep = self.upkeep.lock();
        let mut next = Snapshot::clone(&self.shared.snapshot.load());
        let refused = next.apply(delta, &upkeep);
        self.shared.snapshot.store(Arc::new(next));
        refused
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.shared.snapshot.load_full()
    }

    /// The upstreams of an app, as this node sees them now.
    pub fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus> {
        self.shared.snapshot.load().app(app.as_str()).map(|app| app.status()).unwrap_or_default()
    }

    /// What a request for `url` would meet, and the key of the route that it matches.
    pub fn explain(&self, url: &str) -> Result<(Explanation, Option<Key>), UrlError> {
        route::explain(&self.shared.snapshot.load(), url, self.shared.settings.https_port)
    }

    /// In the Prometheus text format.
    pub fn metrics(&self) -> String {
        observe::render(&self.shared)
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
        self.threads.close();
        self.threads.wait().await;
        if let Some(log) = &self.shared.access_log {
            log.settle().await;
        }
    }
}
