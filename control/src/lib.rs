//! The control plane: the nodes agree on the desired state, and each serves it.
//!
//! Control nodes run `raft`. The one that leads runs `lead`, which plans changes and feeds them
//! to every node. Every node, the leader too, runs `follow` to get them, and `api` to take calls.

mod api;
pub mod files;
mod follow;
mod lead;
mod peers;
mod pki;
mod plan;
mod raft;
mod state;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::{Delta, Explanation, Issuer, Node, Role, UpstreamStatus};

use self::follow::Following;
use self::lead::Leader;
use self::peers::Peers;
pub use self::pki::{Credentials, Enrolment, enrol};
use self::raft::Core;
pub use self::raft::recover;
use self::state::State;

const STORE_FILE: &str = "control.redb";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The edge of this node, as far as the control plane needs it.
pub trait LocalEdge: Send + Sync + 'static {
    /// Returns once the change is being served, with the reason for each object that was refused.
    fn apply(&self, delta: &Delta) -> Vec<(Key, String)>;
    fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus>;
    fn explain(&self, url: &str) -> Result<(Explanation, Option<Key>), String>;
    /// Takes over a connection to the API port that is meant for the gateway. Nothing of it has been read.
    fn adopt(&self, stream: std::net::TcpStream);
}

pub struct Config {
    pub directory: PathBuf,
    /// The API port as other nodes reach it; empty if there is none.
    pub address: String,
    /// Bound addresses by flag, for `status`.
    pub listeners: BTreeMap<String, String>,
    /// The rest count on the node that leads.
    pub certificate_lifetime: Duration,
    pub max_events: u64,
    pub max_event_age: Duration,
}

pub struct Control {
    config: Config,
    credentials: Credentials,
    edge: Box<dyn LocalEdge>,
    peers: Arc<Peers>,
    core: Option<Core>,
    following: Following,
    /// Present while this node leads and has a quorum.
    leading: watch::Sender<Option<Arc<Leader>>>,
    ready: AtomicBool,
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
    #[error(
        "this control node has lost its control.redb: remove the node from the cluster, and join with an empty --data-dir"
    )]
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

impl Control {
    /// Hands the edge what this node last served, before anything that needs another node.
    /// Needs a runtime with several threads.
    pub async fn start(
        config: Config,
        credentials: Credentials,
        edge: impl LocalEdge,
    ) -> Result<Arc<Self>, StartError> {
        let (following, replica) = Following::load(&config.directory, &edge, credentials.node.ingress)?;
        let peers = Arc::new(Peers::new(credentials.to_nodes.clone()));
        let mut core = None;
        if credentials.node.role() == Role::Control {
            let path = config.directory.join(STORE_FILE);
            // A voter that forgot its votes could split the cluster, and the first node would found it again.
            if following.served.borrow().revision() > 0 && !path.exists() {
                return Err(StartError::NoStore);
            }
            core = Some(Core::start(&path, &credentials.identity(), credentials.node.id, peers.clone()).await?);
        }
        let (edge, leading) = (Box::new(edge), watch::Sender::default());
        let control =
            Arc::new(Self { config, credentials, edge, peers, core, following, leading, ready: false.into() });
        tokio::spawn(lead::when_elected(control.clone()));
        tokio::spawn(follow::run(control.clone(), replica));
        tokio::spawn(pki::keep_renewed(control.clone()));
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

    pub fn has_routes(&self) -> bool {
        self.served().route_count() > 0
    }

    pub fn ca_pem(&self) -> String {
        self.served().issuer_pem(Issuer::ROOT)
    }

    /// If this node leads, has another take over, so that the cluster needs no election.
    pub async fn hand_over(&self) {
        if let Ok(leader) = self.leading() {
            leader.hand_over().await;
        }
    }

    fn node(&self) -> &Node {
        &self.credentials.node
    }

    /// What this node's edge serves.
    fn served(&self) -> State {
        self.following.served.borrow().clone()
    }

    /// The fullest state that this node has.
    fn state(&self) -> State {
        self.core.as_ref().map_or_else(|| self.served(), |core| core.applied.state())
    }

    /// The one that this node is attached to.
    fn leader(&self) -> Option<Node> {
        self.following.link.borrow().leader.clone()
    }

    fn leading(&self) -> Result<Arc<Leader>, Status> {
        self.leading.borrow().clone().ok_or_else(|| Status::unavailable(raft::NO_QUORUM))
    }
}

fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
