//! Apps that the cluster runs or discovers: containers on the real Docker engine, and processes.

mod agent;
mod builds;
mod discovery;
mod github;
mod handover;
mod jobs;
mod logs;
mod names;
mod placement;
mod ports;
mod rollouts;
mod sleep;
mod snapshots;
mod volumes;

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;
use tokio::task::JoinSet;

use crate::support::images::{self, Images};
use crate::support::{Client, Cluster, Node, Protocol, Ran, eventually, get, route, run, skip};

const WORKER: &str = "--role worker";
const PASSPHRASE: &str = "a long recovery passphrase";

/// A cluster that runs apps, and leaves none behind.
pub(crate) struct Site {
    cluster: Cluster,
    pub(crate) images: Option<Images>,
    /// Of its containers and networks.
    label: String,
    /// Holds the server, and the files that it is told to watch.
    directory: tempfile::TempDir,
}

fn images() -> Option<Images> {
    Images::new().map_err(|error| skip("Docker", error)).ok()
}

fn docker(arguments: &str) -> String {
    images::docker(arguments).unwrap()
}

impl Site {
    /// `None` if the test has to be skipped.
    pub(crate) async fn with_docker(flags: &str, joiners: &[&str]) -> Option<Self> {
        let images = images()?;
        let mut site = Self::start(&format!("--docker {} {flags}", engine()), joiners).await;
        site.images = Some(images);
        Some(site)
    }

    pub(crate) async fn with_commands(flags: &str, joiners: &[&str]) -> Self {
        let site = Self::start(&format!("--allow-commands {flags}"), joiners).await;
        images::install_server(site.directory.path()).unwrap();
        site
    }

    async fn start(flags: &str, joiners: &[&str]) -> Self {
        let cluster = Cluster::start(&format!("--drain-timeout 1s {flags}"), joiners).await;
        let label = images::cluster_label(&cluster.nodes[0].ca().await).unwrap();
        Self { cluster, label, images: None, directory: tempfile::tempdir().unwrap() }
    }

    /// An image whose server says `tag`.
    pub(crate) fn image(&self, tag: &str) -> String {
        self.images.as_ref().unwrap().make(tag, &format!("SAY={tag}")).unwrap()
    }

    /// As `with_docker`, with a shell in its images.
    async fn with_shell(flags: &str, joiners: &[&str]) -> Option<Self> {
        Self::with_docker(flags, joiners).await.inspect(|site| site.images.as_ref().unwrap().add_shell().unwrap())
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The keys of a server that says `say`. It crashes at start while the file `crash` exists, and waits while `wait` does.
    pub(crate) fn command(&self, say: &str) -> String {
        let [server, crash, wait] = ["server", "crash", "wait"].map(|name| self.file(name).display().to_string());
        format!("command = ['{server}']\nenv = {{ SAY = '{say}', CRASH_IF = '{crash}', WAIT_WHILE = '{wait}' }}\n")
    }

    pub(crate) fn set(&self, file: &str, exists: bool) {
        if exists { std::fs::write(self.file(file), "") } else { std::fs::remove_file(self.file(file)) }.unwrap();
    }

    /// The cluster's own, each in this format.
    fn containers(&self, format: &str) -> Vec<String> {
        docker(&format!("ps -a --filter label={} --format {format}", self.label)).lines().map(str::to_owned).collect()
    }
}

fn engine() -> String {
    std::env::var("DOCKER_HOST").unwrap_or_else(|_| "unix:///var/run/docker.sock".to_owned())
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Site {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.nodes.iter_mut().for_each(Node::stop);
        if self.images.is_some() {
            images::remove_labelled(&self.label);
        }
    }
}

/// The app `web` with these keys, at `web.test`.
pub(crate) fn web(keys: &str) -> String {
    format!("[apps.web]\n{keys}\n{}", route("web.test", "app = 'web'"))
}

impl Node {
    /// Waits until `ps web` lists these, as `NODE STATE`.
    pub(crate) async fn runs(&self, wanted: &[&str]) {
        let look = async || {
            let describe = |it: &Value| format!("{} {}", it["node"].as_str().unwrap(), it["state"].as_str().unwrap());
            let mut seen: Vec<_> = self.listed("ps web").await.iter().map(describe).collect();
            seen.sort();
            seen
        };
        eventually(look, |seen| seen == wanted).await;
    }

    /// The body of a response, which must be a 200.
    pub(crate) async fn page(&self, place: &str) -> String {
        let reply = self.get(place).await;
        assert_eq!(reply.head.status, 200, "{reply:?}");
        reply.body
    }

    /// A command whose last argument is a script.
    async fn script(&self, arguments: &str, script: &str) -> Ran {
        run(self.command(&format!("{arguments} -- sh -c")).arg(script)).await
    }

    /// What `web.test` says, without the number of its start.
    pub(crate) async fn says(&self) -> String {
        said(&self.page("web.test").await)
    }
}

fn said(body: &str) -> String {
    body.split(' ').next().unwrap().to_owned()
}

/// Requests without a break, of which none may fail.
pub(crate) struct Traffic {
    clients: JoinSet<Vec<String>>,
    is_over: Arc<AtomicBool>,
}

impl Traffic {
    /// With this many clients at each node. Every other one POSTs, which is never tried again.
    pub(crate) async fn start(nodes: &[Node], each: usize, target: &'static str) -> Self {
        let (mut clients, is_over) = (JoinSet::new(), Arc::new(AtomicBool::new(false)));
        for (node, number) in nodes.iter().flat_map(|node| (0..each).map(move |number| (node, number))) {
            let (address, is_over) = (node.address("http"), is_over.clone());
            let mut client = Client::plain(address, Protocol::H1).await;
            clients.spawn(async move {
                let (mut bodies, mut head) = (Vec::new(), get("web.test", target));
                if number % 2 == 1 {
                    head = crate::support::post("web.test", target).with("content-length", "0");
                }
                while !is_over.load(Relaxed) {
                    let reply = client.fetch(head.clone()).await;
                    assert_eq!(reply.head.status, 200, "{reply:?}");
                    // As a node that hands over asks.
                    if reply.head.field("connection").is_some() {
                        client = Client::plain(address, Protocol::H1).await;
                    }
                    bodies.push(reply.body);
                }
                bodies
            });
        }
        Self { clients, is_over }
    }

    /// The bodies of all responses.
    pub(crate) async fn end(self) -> Vec<String> {
        self.is_over.store(true, Relaxed);
        self.clients.join_all().await.concat()
    }
}
