//! Several nodes, each with an address of its own: on loopback, or in network namespaces.

use serde_json::Value;

use super::network::{Network, next_number};
use super::{Node, eventually};

/// Node `n1` is at index 0.
pub(crate) struct Cluster {
    pub(crate) nodes: Vec<Node>,
    network: Option<Network>,
    number: u16,
    made: usize,
    flags: String,
}

impl Cluster {
    /// The first node, and one more for each set of flags to `nodes token`. All get `flags`.
    pub(crate) async fn start(flags: &str, joiners: &[&str]) -> Self {
        Self::grow(None, flags, joiners).await
    }

    /// `None` if the test has to be skipped.
    pub(crate) async fn in_namespaces(joiners: &[&str]) -> Option<Self> {
        Some(Self::grow(Some(Network::new()?), "", joiners).await)
    }

    /// With no node yet.
    pub(crate) fn new(network: Option<Network>, flags: &str) -> Self {
        Self { nodes: Vec::new(), network, number: next_number(), made: 0, flags: flags.to_owned() }
    }

    async fn grow(network: Option<Network>, flags: &str, joiners: &[&str]) -> Self {
        let mut cluster = Self::new(network, flags);
        let mut first = cluster.prepare("");
        first.launch().await;
        cluster.nodes.push(first);
        for token_flags in joiners {
            cluster.join(token_flags).await;
        }
        let controls = 1 + joiners.iter().filter(|flags| flags.contains("control")).count();
        cluster.voters_become(0, controls - (1 - controls % 2)).await;
        cluster
    }

    /// An address on loopback that no other test uses. Node `n1` has that of host 1.
    pub(crate) fn loopback(&self, host: usize) -> String {
        format!("127.{}.{}.{host}", 64 + (self.number >> 8 & 127), self.number & 255)
    }

    /// The next node, not yet started.
    pub(crate) fn prepare(&mut self, flags: &str) -> Node {
        self.made += 1;
        let (namespace, ip) = match &mut self.network {
            Some(network) => {
                Some(network.add_host()).map(|(namespace, ip)| (Some(namespace.name.clone()), ip)).unwrap()
            }
            None => (None, self.loopback(self.made)),
        };
        let (name, common) = (self.made, &self.flags);
        let mut node = Node::new(&format!(
            "--name n{name} --api {ip}:17443 --http {ip}:18080 --https {ip}:18443 --threads 1 {common} {flags}"
        ));
        node.namespace = namespace;
        node
    }

    pub(crate) async fn token(&self, flags: &str) -> String {
        self.nodes[0].zctl(&format!("nodes token {flags}")).await.succeeded().trim().to_owned()
    }

    pub(crate) async fn join(&mut self, token_flags: &str) {
        let mut node = self.prepare(&format!("--join {}", self.token(token_flags).await));
        node.launch().await;
        self.nodes.push(node);
    }

    /// What the node at `index` lists.
    pub(crate) async fn listing(&self, index: usize) -> Vec<Value> {
        serde_json::from_value(self.nodes[index].zctl("nodes --json").await.json()).unwrap()
    }

    pub(crate) async fn voters_become(&self, index: usize, count: usize) {
        let voters = |nodes: &Vec<Value>| nodes.iter().filter(|node| node["voter"] == true).count();
        eventually(async || self.listing(index).await, |nodes| voters(nodes) == count).await;
    }

    /// The index of the leader that the node at `index` follows, once it follows one.
    pub(crate) async fn leader(&self, index: usize) -> usize {
        let status =
            eventually(async || self.nodes[index].zctl("status --json").await.json(), |it| it["leader"].is_string())
                .await;
        status["leader"].as_str().unwrap()[1..].parse::<usize>().unwrap() - 1
    }

    /// Waits until every node that is listed is ready, and serves the same revision.
    pub(crate) async fn converges(&self, index: usize) {
        let agree = |nodes: &Vec<Value>| {
            nodes.iter().all(|node| node["status"] == "ready" && node["revision"] == nodes[0]["revision"])
        };
        eventually(async || self.listing(index).await, agree).await;
    }

    /// An address of this process that every node can reach.
    pub(crate) fn own_address(&self) -> String {
        self.network.as_ref().unwrap().own_address()
    }

    pub(crate) fn set_cut(&self, index: usize, cut: bool) {
        self.network.as_ref().unwrap().set_cut(index, cut);
    }
}
