//! The service for the mesh.

use std::sync::Arc;

use tonic::{Request, Response, Status};
use zarpa_proto::v1::{self, MeshPeer, MeshStatus, Outcome, mesh_server};

use super::call::{Call, Reply, ordered};
use crate::{Control, LocalMesh};

pub(super) struct Service(pub(super) Arc<Control>);

#[tonic::async_trait]
impl mesh_server::Mesh for Service {
    async fn get_mesh(&self, _: Request<v1::GetMeshRequest>) -> Reply<MeshStatus> {
        let (state, off) = (self.0.served(), || MeshStatus { off: true, ..MeshStatus::default() });
        let mut status = self.0.local.mesh().map_or_else(off, LocalMesh::status);
        status.range = state.cluster().mesh_net().to_string();
        if status.mesh_ip.is_empty() {
            let others = state.nodes().filter(|node| node.id != self.0.node().id);
            let apart =
                |node: &v1::Node| MeshPeer { peer: node.name.clone(), path: "none".into(), ..MeshPeer::default() };
            status.peers = others.map(apart).collect();
        }
        Ok(Response::new(status))
    }

    async fn ping_mesh(&self, request: Request<v1::PingMeshRequest>) -> Reply<MeshPeer> {
        let (name, state) = (request.get_ref().node.trim().to_ascii_lowercase(), self.0.served());
        let node = state.node(&name).filter(|node| node.id != self.0.node().id);
        let node =
            node.ok_or_else(|| Status::not_found(format!("there is no peer {name:?}: `zctl mesh` lists them")))?;
        let mesh = self.0.local.mesh().ok_or_else(|| Status::failed_precondition("this node runs with --mesh off"))?;
        let down = || Status::failed_precondition("this node's mesh is down: `zctl mesh` says why");
        mesh.ping(node.id).await.map(Response::new).ok_or_else(down)
    }

    async fn set_mesh_range(&self, request: Request<v1::SetMeshRangeRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "mesh range");
        self.0.leading()?.set_mesh_range(&order, &call.message.range).await.map(Response::new)
    }
}
