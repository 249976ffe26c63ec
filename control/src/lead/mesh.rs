//! The leader's part in the mesh: it gives each node its place, publishes its key, and passes calls on.

use std::collections::HashSet;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use tokio::sync::watch;
use tonic::Status;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Cluster, MeshCall, MeshOffer, MeshSeat, Node, Outcome, Report, Update};

use super::change::refuse;
use super::{Cause, Leader, Order};
use crate::state::State;

const KEY_SIZE: usize = 32;
/// Of a call's addresses: how many, and the length of each.
const MAX_CALL: (usize, usize) = (16, 64);
const PRIVATE: [&str; 5] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "198.18.0.0/15"];
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The node with the seat that `offer` calls for, if that is news. A cluster of one has no mesh.
fn reseated(state: &State, name: &str, offer: Option<&MeshOffer>) -> Option<Node> {
    let node = state.node(name)?;
    let mut seat = match (&node.mesh, offer) {
        (Some(seat), _) => MeshSeat { port: 0, ..seat.clone() },
        (None, Some(_)) if state.nodes().nth(1).is_some() => {
            let taken: HashSet<_> = state.nodes().filter_map(|node| Some(node.mesh.as_ref()?.number)).collect();
            MeshSeat { number: (1..).find(|number| !taken.contains(number))?, ..MeshSeat::default() }
        }
        (None, _) => return None,
    };
    // With another's key, a node could cut that one off.
    let is_its_own =
        |key: &[u8]| seat.key == key || state.nodes().all(|other| other.mesh.as_ref().is_none_or(|its| its.key != key));
    if let Some(offer) = offer.filter(|offer| offer.key.len() == KEY_SIZE && is_its_own(&offer.key)) {
        (seat.key, seat.port) = (offer.key.clone(), offer.port);
    }
    (node.mesh.as_ref() != Some(&seat)).then(|| Node { mesh: Some(seat), ..node.clone() })
}

fn parse_range(text: &str, state: &State) -> Result<Ipv4Net, String> {
    let range: Ipv4Net = text.trim().parse().map_err(|_| format!("{text:?} is not a range such as 10.99.0.0/16"))?;
    let is_private = PRIVATE.iter().any(|block| block.parse().is_ok_and(|block: Ipv4Net| block.contains(&range)));
    if !(9..=29).contains(&range.prefix_len()) || !is_private {
        return Err(format!("{range} can't be the mesh's range: choose private addresses, from a /9 to a /29"));
    }
    let is_inside = |node: &&Node| node.address.parse().is_ok_and(|at: SocketAddrV4| range.contains(at.ip()));
    if let Some(node) = state.nodes().find(is_inside) {
        return Err(format!("{range} holds the address of node {} itself: choose another range", node.name));
    }
    match state.nodes().find(|node| node.mesh.is_some() && node.mesh_ip(range).is_none()) {
        Some(node) => Err(format!("{range} has no room for node {}: choose a wider range", node.name)),
        None => Ok(range.trunc()),
    }
}

impl Leader {
    /// Keeps a node's seat true to the reports of one stream, until that ends or a newer one takes its place.
    pub(super) async fn keep_seated(
        self: Arc<Self>,
        Node { id, name, .. }: Node,
        stream: u64,
        mut reports: watch::Receiver<Report>,
    ) {
        let mut states = self.core().applied.latest.subscribe();
        while self.is_newest_stream(id, stream) {
            let offer = reports.borrow_and_update().mesh.clone();
            if reseated(&self.state(), &name, offer.as_ref()).is_some()
                && self.reseat(&name, offer.as_ref()).await.is_err()
            {
                tokio::time::sleep(RETRY_AFTER).await;
            }
            tokio::select! {
                biased;
                reported = reports.changed() => if reported.is_err() { return },
                _ = states.changed() => {}
            }
        }
    }

    async fn reseat(&self, name: &str, offer: Option<&MeshOffer>) -> Result<(), Status> {
        let mut transaction = self.begin(Cause::new(&format!("node:{name}"), "")).await?;
        let Some(node) = reseated(&transaction.state, name, offer) else { return Ok(()) };
        let range = transaction.state.cluster().mesh_net();
        match (transaction.state.node(name).and_then(Node::mesh_port), node.mesh_gateway(range)) {
            (_, Some(at)) => _ = transaction.record("node.updated", name, format!("is on the mesh at {}", at.ip())),
            (Some(_), None) => _ = transaction.record("node.updated", name, "has left the mesh"),
            (None, None) => {}
        }
        transaction.put_upkeep(Kind::Node(node));
        transaction.commit().await.map(drop)
    }

    pub(crate) fn pass_on(&self, from: u64, call: MeshCall) {
        let addresses = call.addresses.into_iter().filter(|it| it.len() <= MAX_CALL.1).take(MAX_CALL.0).collect();
        let passed = MeshCall { node: from, addresses, is_answer: call.is_answer };
        self.send_aside(call.node, Update { call: Some(passed), ..Update::default() });
    }

    pub(crate) async fn set_mesh_range(self: &Arc<Self>, order: &Order, range: &str) -> Result<Outcome, Status> {
        let outcome = self.change(order, |transaction| {
            let cluster = transaction.state.cluster().clone();
            match parse_range(range, &transaction.state) {
                Err(message) => refuse(message),
                Ok(range) if range == cluster.mesh_net() => Ok(Vec::new()),
                Ok(range) => {
                    transaction.record("settings.changed", "mesh range", range.to_string());
                    transaction.put(Kind::Cluster(Cluster { mesh_range: range.to_string(), ..cluster }));
                    Ok(vec![Change::new("update", "mesh", &range.to_string())])
                }
            }
        });
        outcome.await
    }
}
