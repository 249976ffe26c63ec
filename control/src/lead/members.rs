//! Nodes joining, changing and leaving.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::level::LEVEL;
use zarpa_proto::name;
use zarpa_proto::upstream::Upstream;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    Change, Deployment, Identity, JoinRequest, Node, Outcome, ProbeRequest, RemoveNodeRequest, Role, Tombstone,
    UpdateNodeRequest,
};

use super::change::refuse;
use super::{Cause, Leader, Order};
use crate::state::State;
use crate::{now_ms, pki};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LABELS: usize = 64;

pub(crate) async fn probe(address: &str) -> Result<(), String> {
    if address.is_empty() {
        return Err("it has no API port".to_owned());
    }
    let connected = timeout(PROBE_TIMEOUT, TcpStream::connect(address)).await;
    connected.map_err(std::io::Error::from).flatten().map(drop).map_err(|error| format!("{address}: {error}"))
}

fn is_address(text: &str) -> bool {
    text.is_empty()
        || Upstream::parse(text)
            .is_ok_and(|(parsed, _)| !matches!(parsed, Upstream::Unix(_)) && parsed.to_string() == text)
}

/// The node that the request may become, and its token's key if joining spends it.
fn admit(state: &State, request: &JoinRequest, join_hash: &[u8]) -> Result<(Node, Option<Key>), Status> {
    let key = Key::of(Key::JOIN_TOKENS, &hex(&sha256(&request.secret)));
    let again = "make another with `zctl nodes token`";
    let token = match state.get(&key) {
        Some(Kind::JoinToken(token)) if token.expires_ms > now_ms() => token,
        Some(_) => return Err(Status::unauthenticated(format!("the join token has expired: {again}"))),
        None => {
            return Err(Status::unauthenticated(format!(
                "the join token has been used, has expired or is unknown: {again}"
            )));
        }
    };
    let name = name::parse_node(&request.name).map_err(|error| Status::invalid_argument(error.to_string()))?;
    let address = &request.address;
    if state.node(&name).is_some() {
        return Err(Status::already_exists(format!(
            "the name {name:?} is taken: pass another --name, or remove that node first"
        )));
    }
    if !is_address(address) || (address.is_empty() && token.role() == Role::Control) {
        return Err(Status::invalid_argument(
            "a control node needs an --api port, and an address that others reach it at",
        ));
    }
    if let Some(other) = state.nodes().find(|node| node.role() == Role::Control && node.address == *address) {
        return Err(Status::already_exists(format!("node {} is at {address}: pass another --advertise", other.name)));
    }
    let id = u64::from_le_bytes(pki::random());
    let node = Node {
        name,
        id,
        role: token.role,
        ingress: token.ingress,
        address: address.clone(),
        join_hash: join_hash.into(),
        ..Node::default()
    };
    Ok((node, (!token.reusable).then_some(key)))
}

impl Leader {
    pub(crate) async fn join(&self, request: &JoinRequest) -> Result<Identity, Status> {
        let key = pki::public_key(&request.csr_pem)
            .map_err(|_| Status::invalid_argument("the signing request is not valid"))?;
        let join_hash = sha256(&[key, request.secret.clone()].concat());
        self.core().confirm().await?;
        let state = self.state();
        // A node whose first answer was lost asks again, with a token that is spent by then.
        let asked_before = state.node(&request.name).filter(|node| node.join_hash == join_hash).cloned();
        let node = match asked_before {
            Some(node) => node,
            None => {
                let (node, _) = admit(&state, request, &join_hash)?;
                super::levels::admit(&state, request.level)?;
                if node.role() == Role::Control {
                    if request.level < LEVEL {
                        return Err(Status::failed_precondition(
                            "its version is older than the leader's: upgrade it first",
                        ));
                    }
                    self.check_that_voters_reach(&state, &node).await?;
                }
                let mut transaction = self.begin(Cause::new(&format!("node:{}", node.name), "")).await?;
                let (node, spent) = admit(&transaction.state, request, &join_hash)?;
                spent.inspect(|token| transaction.remove(token));
                transaction.put(Kind::Node(node.clone()));
                transaction.set_level(node.id, request.level);
                transaction.audit("join", &format!("node {}", node.name));
                transaction.record("node.joined", &node.name, format!("as a {} node", node.role().word()));
                transaction.commit().await?;
                node
            }
        };
        let mut identity = self.certify(&node, &request.csr_pem)?;
        // Without a passphrase, nothing could unseal a cluster in which no node has stored the key.
        if node.role() == Role::Control && !(request.keeps_no_key && state.recovery().is_some()) {
            identity.data_key = self.seal.data_key();
        }
        Ok(identity)
    }

    pub(crate) fn certify(&self, node: &Node, csr_pem: &str) -> Result<Identity, Status> {
        let (core, lifetime) = (self.core(), self.control.config.certificate_lifetime);
        pki::certify(&core.applied.state(), &self.seal, node, csr_pem, lifetime)
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }

    /// A voter that the others can't dial would count against the quorum and never for it.
    async fn check_that_voters_reach(&self, state: &State, joiner: &Node) -> Result<(), Status> {
        let voters: Vec<_> = self.core().raft.voter_ids().filter(|id| self.is_live(*id)).collect();
        let asked = state.nodes().filter(|node| voters.contains(&node.id)).map(async |voter| {
            let error = if voter.id == self.control.node().id {
                probe(&joiner.address).await.err()?
            } else {
                let mut client = MembersClient::new(self.control.peers.channel(voter));
                let reply = client.probe(ProbeRequest { address: joiner.address.clone() }).await;
                Some(reply.ok()?.into_inner().error).filter(|error| !error.is_empty())?
            };
            Some(format!(
                "node {} can't reach this one ({error}): open the port, pass --advertise, or join as a worker",
                voter.name
            ))
        });
        join_all(asked)
            .await
            .into_iter()
            .flatten()
            .next()
            .map_or(Ok(()), |complaint| Err(Status::failed_precondition(complaint)))
    }

    /// A node says where it is each time that it attaches.
    pub(super) async fn learn_address(self: Arc<Self>, name: String, address: String) {
        let has_moved =
            |state: &State| state.node(&name).filter(|node| node.address != address && is_address(&address)).cloned();
        if has_moved(&self.state()).is_some()
            && let Ok(mut transaction) = self.begin(Cause::new(&format!("node:{name}"), "")).await
            && let Some(node) = has_moved(&transaction.state)
        {
            transaction.record("node.updated", &name, format!("is now at {address:?}"));
            transaction.put(Kind::Node(Node { address: address.clone(), ..node }));
            let _ = transaction.commit().await;
        }
    }

    pub(crate) async fn update_node(
        self: &Arc<Self>,
        order: &Order,
        request: &UpdateNodeRequest,
    ) -> Result<Outcome, Status> {
        let outcome = self.change(order, |transaction| {
            let Some(before) = transaction.state.node(&request.name).cloned() else {
                return refuse(no_such_node(&request.name));
            };
            if let Some(why) =
                super::volumes::remaining(&transaction.state, |it| request.drain && it.node == before.name)
            {
                return refuse(format!("node {} {why}: `zctl volumes move` takes them elsewhere", before.name));
            }
            let cordoned = request.drain || request.cordoned.unwrap_or(before.cordoned);
            let mut node = Node { cordoned, drained: cordoned && (request.drain || before.drained), ..before.clone() };
            node.labels.retain(|label, _| !request.remove_labels.contains(label));
            for (label, value) in &request.set_labels {
                match (name::parse_node(label), name::parse_node(value)) {
                    (Ok(label), Ok(value)) => drop(node.labels.insert(label, value)),
                    (Err(error), _) | (_, Err(error)) => return refuse(format!("a label is not valid: {error}")),
                }
            }
            if node.labels.len() > MAX_LABELS {
                return refuse(format!("a node has at most {MAX_LABELS} labels"));
            }
            if node == before {
                return Ok(Vec::new());
            }
            transaction.record("node.updated", &node.name, order.command);
            transaction.put(Kind::Node(node));
            Ok(vec![Change::new("update", "node", &request.name)])
        });
        let (outcome, state) = (outcome.await?, self.state());
        let is_there = |it: &&Deployment| {
            request.drain && it.instances.iter().any(|it| it.node == request.name && it.container.is_empty())
        };
        Ok(Outcome { pending: state.deployments().filter(is_there).map(|it| it.pending(0)).collect(), ..outcome })
    }

    pub(crate) async fn remove_node(
        self: &Arc<Self>,
        order: &Order,
        request: &RemoveNodeRequest,
    ) -> Result<Outcome, Status> {
        self.await_voters().await;
        let name = &request.name;
        let judge = |state: &State| {
            let node = state.node(name).ok_or_else(|| no_such_node(name))?;
            let voters: Vec<_> = self.core().raft.voter_ids().collect();
            let live = voters.iter().filter(|&&id| id != node.id && self.can_vote(id)).count();
            if voters.contains(&node.id) && 2 * live <= voters.len() {
                return Err(format!(
                    "removing node {name} would lose the quorum: {live} of the {} voters would be live",
                    voters.len()
                ));
            }
            if let Some(why) = super::volumes::remaining(state, |it| it.node == *name) {
                return Err(format!("node {name} {why}: first `zctl volumes move`, `restore` or `rm` each"));
            }
            match bound_app(state, name).filter(|_| !request.force) {
                Some(app) => Err(format!("node {name} dials the upstreams of {app}: move that first, or pass --force")),
                None => Ok(node.id),
            }
        };
        if !order.options.dry_run && judge(&self.state()) == Ok(self.control.node().id) {
            self.hand_over().await;
            return Err(Status::unavailable("the node was the leader and has handed over: try again"));
        }
        let outcome = self.change(order, |transaction| match judge(&transaction.state) {
            Err(message) => refuse(message),
            Ok(id) => {
                transaction.remove(&Key::of(Key::NODES, name));
                transaction.put(Kind::Tombstone(Tombstone { id, name: name.clone() }));
                transaction.set_level(id, 0);
                transaction.record("node.removed", name, "");
                transaction.is_urgent = true;
                Ok(vec![Change::new("remove", "node", name)])
            }
        });
        let outcome = outcome.await?;
        // The controller would do this too, but the next removal must be judged against the result.
        let _ = self.settle_voters().await;
        Ok(outcome)
    }
}

fn no_such_node(name: &str) -> String {
    format!("there is no node {name:?}: `zctl nodes` lists them")
}

fn bound_app(state: &State, node: &str) -> Option<Key> {
    let Some(Kind::Cluster(cluster)) = state.get(&Key::CLUSTER.into()) else { return None };
    state.under(Key::APPS, "").find_map(|object| {
        let Kind::App(app) = object else { return None };
        let mut upstreams = app.upstreams.iter().filter_map(|text| Upstream::parse(text).ok());
        upstreams.any(|(upstream, _)| app.dialler(&upstream, &cluster.first_node) == Some(node)).then(|| app.key())
    })
}
