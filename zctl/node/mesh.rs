//! Joins the mesh to the edge and to the control plane.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use tokio::runtime::Handle;
use tokio::sync::watch;
use zarpa_control::{Control, Credentials, LocalMesh};
use zarpa_edge::Edge;
use zarpa_kernel::estate::Estate;
use zarpa_kernel::ring::Io;
use zarpa_mesh::{Host, Mesh};
use zarpa_proto::v1::{Delta, MeshCall, MeshOffer, MeshPeer, MeshStatus};

pub(crate) struct MeshConfig {
    pub(crate) listen: SocketAddr,
    pub(crate) threads: usize,
    pub(crate) io: Io,
    pub(crate) offloads: bool,
}

#[derive(Clone)]
pub(super) struct Wired {
    pub(super) mesh: Arc<Mesh>,
    rest: Arc<Rest>,
}

/// The rest of the node.
struct Rest {
    edge: Arc<Edge>,
    /// The mesh starts before it, from what the node last served.
    control: OnceLock<Arc<Control>>,
    runtime: Handle,
}

impl Wired {
    pub(super) fn new(
        config: &MeshConfig,
        directory: &Path,
        credentials: &Credentials,
        edge: Arc<Edge>,
        estate: Estate,
    ) -> Self {
        let rest = Arc::new(Rest { edge, control: OnceLock::new(), runtime: Handle::current() });
        let mesh = Mesh::new(zarpa_mesh::Config {
            directory: directory.into(),
            node: credentials.node.id,
            listen: config.listen,
            threads: config.threads,
            io: config.io,
            offloads: config.offloads,
            to_nodes: credentials.to_nodes.clone(),
            for_nodes: credentials.for_nodes.clone(),
            host: rest.clone(),
            estate,
        });
        Self { mesh, rest }
    }

    pub(super) fn connect(&self, control: Arc<Control>) {
        let _ = self.rest.control.set(control);
        let (wired, mut offers) = (self.clone(), self.mesh.offers());
        // It also comes up by itself, once its fault is mended.
        tokio::spawn(async move {
            loop {
                let wired = wired.clone();
                let _ = tokio::task::spawn_blocking(move || wired.tell_edge()).await;
                let Ok(()) = offers.changed().await else { return };
            }
        });
    }

    pub(super) fn apply(&self, delta: &Delta) {
        self.mesh.apply(delta);
        self.tell_edge();
    }

    fn tell_edge(&self) {
        // The offer can't change while it is borrowed, so the edge is never told an older one last.
        self.rest.edge.set_on_mesh(self.mesh.offers().borrow().port > 0);
    }
}

impl Host for Rest {
    fn adopt(&self, stream: TcpStream) {
        self.edge.adopt(stream);
    }

    fn set_reachable(&self, node: u64, is_reachable: bool) {
        self.edge.set_reachable(node, is_reachable);
    }

    fn call(&self, call: MeshCall) {
        if let Some(control) = self.control.get().cloned() {
            self.runtime.spawn(async move { control.call(call).await });
        }
    }
}

#[tonic::async_trait]
impl LocalMesh for Wired {
    fn offers(&self) -> watch::Receiver<MeshOffer> {
        self.mesh.offers()
    }

    fn take_call(&self, call: MeshCall) {
        self.mesh.take_call(call);
    }

    fn adopt(&self, stream: TcpStream) {
        self.mesh.adopt(stream);
    }

    fn status(&self) -> MeshStatus {
        self.mesh.status()
    }

    async fn ping(&self, node: u64) -> Option<MeshPeer> {
        self.mesh.ping(node).await
    }
}
