//! The control plane: the nodes agree on the desired state, and each serves it.
//!
//! Control nodes run `raft`. The one that leads runs `lead`, which plans changes and feeds them
//! to every node. Every node, the leader too, runs `follow` to get them, and `api` to take calls.

mod access;
mod acme;
mod api;
mod ask_leader;
pub mod backup;
mod follow;
mod lead;
mod local;
mod outbound;
mod peers;
mod pki;
mod plan;
mod raft;
mod state;
mod stats;
mod visits;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ipnet::Ipv4Net;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;
use zarpa_proto::fence::Grounds;
use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{Answer, Errand, Issuer, Node, Role, errand};

use self::follow::Following;
#[cfg(feature = "fuzzing")]
pub use self::follow::fuzz_files;
pub use self::follow::read_served;
use self::lead::Leader;
pub use self::local::{LocalMesh, LocalNode};
use self::peers::Peers;
pub use self::pki::{Credentials, Enrolment, enrol};
use self::raft::Core;
pub use self::raft::recover;
use self::state::State;

const STORE_FILE: &str = "control.redb";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Config {
    pub directory: PathBuf,
    /// The API port as other nodes reach it; empty if there is none.
    pub address: String,
    /// Bound addresses by flag, for `status`.
    pub listeners: BTreeMap<String, String>,
    /// Whether a control node may store the data key, and the keys of routes in the clear.
    pub key_on_disk: bool,
    /// The rest count on the node that leads.
    pub app_subnets: Option<Ipv4Net>,
    pub max_audit_entries: u64,
    pub certificate_lifetime: Duration,
    pub max_events: u64,
    pub max_event_age: Duration,
    pub ticket_key_rotation: Duration,
    pub list_refresh: Duration,
    /// Until a silent node's instances are replaced, and until the routes of a container that has gone are removed.
    pub dead_after: Duration,
    pub stale_for: Duration,
}

pub struct Control {
    config: Config,
    credentials: Credentials,
    local: Box<dyn LocalNode>,
    peers: Arc<Peers>,
    core: Option<Core>,
    /// Why a control node has no `core`.
    store_fault: Option<String>,
    following: Following,
    /// Present while this node leads and has a quorum.
    leading: watch::Sender<Option<Arc<Leader>>>,
    ready: AtomicBool,
    /// Cancelled once the API is to accept nothing more.
    closing: CancellationToken,
    handshakes: TaskTracker,
    stats: stats::Recorder,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("the join token is not valid: copy all of what `zctl nodes token` printed")]
    MalformedToken,
    #[error("can't join the cluster: {0}")]
    Join(String),
    #[error("the data directory belongs to another cluster than the join token does: pass another --data-dir")]
    Foreign,
    #[error("the data directory has a store but no identity file: restore it, or pass another --data-dir")]
    NoIdentity,
    #[error("this control node has lost its control.redb")]
    NoStore,
    #[error("the data directory is not that of a control node with a copy of the state")]
    NotControl,
    #[error("can't use {}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
    #[error("the API method {0} has no entry in the policy table")]
    NoPolicy(String),
    #[error("can't start raft: {0}")]
    Raft(String),
    #[error(transparent)]
    Store(#[from] raft::StoreError),
    #[error(transparent)]
    Pki(#[from] pki::PkiError),
}

/// Long work on the calling task. The task has lost its worker meanwhile, so the runtime may have been shut down: the
/// yield then ends it, where its next timer would panic.
fn blocking<T>(work: impl FnOnce() -> T) -> impl Future<Output = T> {
    let done = tokio::task::block_in_place(work);
    async move {
        tokio::task::yield_now().await;
        done
    }
}

impl Control {
    /// Hands the edge what this node last served, before anything that needs another node.
    /// Needs a runtime with several threads.
    pub async fn start(
        config: Config,
        credentials: Credentials,
        local: impl LocalNode,
    ) -> Result<Arc<Self>, StartError> {
        let (following, replica) = Following::load(&config, &credentials, &local)?;
        let peers = Arc::new(Peers::new(credentials.to_nodes.clone()));
        let (mut core, mut store_fault) = (None, None);
        if credentials.node.role() == Role::Control {
            let has_served = following.served.borrow().revision() > 0;
            match Core::start(&config.directory, &credentials.identity(), has_served, peers.clone()).await {
                Ok(started) => core = Some(started),
                Err(StartError::Store(error)) if error.is_from_newer_version() => return Err(error.into()),
                Err(error) if has_served => {
                    let fault = format!(
                        "{error}, so it serves without a vote: mend that and restart it, or else replace the node"
                    );
                    tracing::error!("{}", store_fault.insert(fault));
                }
                Err(error) => return Err(error),
            }
        }
        let (local, leading) = (Box::new(local), watch::Sender::default());
        let control = Arc::new(Self {
            config,
            credentials,
            local,
            peers,
            core,
            store_fault,
            following,
            leading,
            ready: false.into(),
            closing: CancellationToken::new(),
            handshakes: TaskTracker::new(),
            stats: stats::Recorder::default(),
        });
        tokio::spawn(lead::when_elected(control.clone()));
        tokio::spawn(follow::run(control.clone(), replica));
        tokio::spawn(follow::share_spending(control.clone()));
        tokio::spawn(pki::keep_renewed(control.clone()));
        tokio::spawn(pki::vault::keep_key(control.clone()));
        tokio::spawn(stats::keep_recording(control.clone()));
        Ok(control)
    }

    /// Serves the API on the node's socket and on its port.
    pub fn serve(self: &Arc<Self>, socket: UnixListener, port: Option<TcpListener>) -> Result<(), StartError> {
        api::serve(self, socket, port)
    }

    /// From now on `status` succeeds.
    pub fn set_ready(&self) {
        self.ready.store(true, Relaxed);
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Relaxed)
    }

    /// Returns once the node has something to serve, which a new one must first get from the leader.
    pub async fn has_state(&self) {
        let _ = self.following.served.subscribe().wait_for(|state| state.revision() > 0).await;
    }

    /// Ports count too.
    pub fn has_routes(&self) -> bool {
        self.served().route_count() > 0 || self.served().ports("").next().is_some()
    }

    pub fn ca_pem(&self) -> String {
        self.served().issuer_pem(Issuer::ROOT)
    }

    /// For a successor; empty if there is none.
    pub fn data_key(&self) -> Vec<u8> {
        self.credentials.data_key()
    }

    async fn answer(&self, errand: Errand) -> Option<Answer> {
        match errand.kind {
            Some(errand::Kind::ReadStats(request)) => {
                Some(Answer { id: errand.id, ticks: stats::read(self, request).await, ..Answer::default() })
            }
            _ => self.local.run(errand).await.ok(),
        }
    }

    /// If this node leads, has another take over, so that the cluster needs no election.
    pub async fn hand_over(&self) {
        if let Ok(leader) = self.leading() {
            leader.hand_over().await;
        }
    }

    /// While this is held, the node's files stand still at the revision that comes with it, and no change is confirmed.
    pub async fn hold(&self) -> (OwnedMutexGuard<()>, u64) {
        (self.following.hold_files().await, self.served().revision())
    }

    /// Leaves the API's listeners to whoever else has them. A handshake that is under way may be one for the gateway.
    pub async fn stop_accepting(&self) {
        const PATIENCE: Duration = Duration::from_millis(500);
        self.closing.cancel();
        self.handshakes.close();
        let _ = tokio::time::timeout(PATIENCE, self.handshakes.wait()).await;
    }

    pub fn has_store(&self) -> bool {
        self.core.is_some()
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_cancelled()
    }

    /// For after its runtime has been shut down. Returns once another process can open the store.
    pub async fn close_store(&self) {
        if let Some(core) = &self.core {
            core.close_store().await;
        }
    }

    fn node(&self) -> &Node {
        &self.credentials.node
    }

    fn is_sealed(&self) -> bool {
        self.node().role() == Role::Control && self.credentials.seal().is_none()
    }

    /// At every address that this node knows for them.
    fn other_controls(&self) -> Vec<Node> {
        let (issued, state) = (self.credentials.identity().controls, self.state());
        let controls =
            issued.iter().chain(state.nodes()).filter(|it| it.role() == Role::Control && it.id != self.node().id);
        controls.map(|it| ((it.id, &it.address), it.clone())).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    fn grounds(&self, state: &State) -> Grounds {
        Grounds { mesh: Some(state.cluster().mesh_net()), containers: self.config.app_subnets }
    }

    /// What this node's edge serves.
    fn served(&self) -> State {
        self.following.served.borrow().clone()
    }

    /// The fullest state that this node has.
    fn state(&self) -> State {
        self.core.as_ref().map_or_else(|| self.served(), |core| core.applied.state())
    }

    /// For what only control nodes keep.
    fn whole_state(&self) -> Result<State, Status> {
        self.core.as_ref().map(|core| core.applied.state()).ok_or_else(|| Status::unavailable(raft::NO_QUORUM))
    }

    /// The one that this node is attached to.
    fn leader(&self) -> Option<Node> {
        self.following.link.borrow().leader.clone()
    }

    fn leading(&self) -> Result<Arc<Leader>, Status> {
        self.leading.borrow().clone().ok_or_else(|| Status::unavailable(raft::NO_QUORUM))
    }
}
