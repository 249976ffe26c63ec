//! Certificates from ACME, and the domains that they are for.

mod customers;
mod issuance;
mod own;
mod renewal;
mod trouble;
mod wildcards;

use serde_json::Value;

use crate::support::Protocol::H1;
use crate::support::{Client, Cluster, Node, Origin, Pebble, PebbleSettings, eventually};

/// A cluster with the app `web`, which says "web", and a CA that it has not been told of yet.
struct Site {
    cluster: Cluster,
    pebble: Pebble,
    web: Origin,
}

impl Site {
    /// Every name resolves to the last node.
    async fn new(joiners: &[&str], settings: PebbleSettings) -> Self {
        Self::around(Cluster::start("", joiners).await, settings).await
    }

    async fn around(cluster: Cluster, settings: PebbleSettings) -> Self {
        let (pebble, web) = (Pebble::start(&cluster.loopback(200), settings), Origin::start(H1).await.saying("web"));
        pebble.point_all_at(&cluster.loopback(cluster.nodes.len()));
        let site = Self { cluster, pebble, web };
        site.apply("").await;
        site
    }

    /// One node, with ACME on.
    async fn ready() -> Self {
        let site = Self::new(&[], PebbleSettings::default()).await;
        site.set_acme(&site.pebble.flags()).await;
        site
    }

    fn node(&self) -> &Node {
        self.cluster.nodes.last().unwrap()
    }

    /// `more` follows the app `web`.
    async fn apply(&self, more: &str) {
        self.node().apply(&format!("{}node = '*'\n{more}", self.web.app("web"))).await;
    }

    async fn set_acme(&self, flags: &str) {
        self.cluster.nodes[0].zctl(&format!("acme set {flags}")).await.succeeded();
    }

    async fn zctl(&self, arguments: &str) -> String {
        self.node().zctl(arguments).await.succeeded()
    }

    async fn domain(&self, host: &str) -> Value {
        self.node().zctl(&format!("domains --json --host {host}")).await.json()[0].clone()
    }

    async fn issued(&self, host: &str) -> Value {
        eventually(async || self.domain(host).await, |it| it["status"] == "issued").await
    }

    async fn says(&self, host: &str, reason: &str) -> Value {
        eventually(async || self.domain(host).await, |it| it["reason"].as_str().is_some_and(|it| it.contains(reason)))
            .await
    }

    /// A connection that has verified a certificate from Pebble.
    async fn connect(&self, node: &Node, host: &str) -> std::io::Result<Client> {
        Client::secure(node.address("https"), H1, host, &self.pebble.root).await
    }

    async fn certificate(&self, host: &str) -> Vec<u8> {
        self.connect(self.node(), host).await.unwrap().certificate.unwrap().to_vec()
    }
}
