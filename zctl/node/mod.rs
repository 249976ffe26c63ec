//! The wiring of a node: an edge, a control plane, and the sockets that they are reached by.

mod admin;
mod listen;
mod signals;
mod watch;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio_stream::wrappers::UnixListenerStream;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use zarpa_control::{Control, LocalEdge, NodeInfo};
use zarpa_edge::{AccessLog, Edge, Listeners, Settings};
use zarpa_proto::key::Key;
use zarpa_proto::v1::{Delta, Explanation, UpstreamStatus};

pub(crate) use self::signals::Signals;
use self::signals::Wish;
pub(crate) use self::watch::WatchedFile;
use crate::data_dir::{Claim, DataDir};

pub(crate) struct Config {
    pub(crate) data_dir: DataDir,
    pub(crate) name: Option<String>,
    pub(crate) http: Option<SocketAddr>,
    pub(crate) https: Option<SocketAddr>,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) public_https_port: Option<u16>,
    pub(crate) access_log: Option<PathBuf>,
    pub(crate) file: Option<WatchedFile>,
    pub(crate) edge: Settings,
}

pub(crate) struct Node {
    pub(crate) control: Arc<Control>,
    /// As bound, by flag.
    pub(crate) addresses: BTreeMap<&'static str, SocketAddr>,
    edge: Arc<Edge>,
    _claim: Claim,
}

impl Node {
    /// Whatever can fail does so before any traffic is taken. The socket comes last, so a node
    /// that answers `status` is serving.
    pub(crate) fn start(mut config: Config) -> Result<Self> {
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let claim = config.data_dir.claim()?;

        let mut addresses = BTreeMap::new();
        let mut bind = |flag, address, copies| -> Result<_> {
            let sockets = listen::tcp(flag, address, copies)?;
            addresses
                .extend(sockets.first().map(std::net::TcpListener::local_addr).transpose()?.map(|bound| (flag, bound)));
            Ok(sockets)
        };
        let threads = config.edge.threads.get();
        let listeners =
            Listeners { http: bind("http", config.http, threads)?, https: bind("https", config.https, threads)? };
        let metrics = bind("metrics", config.metrics, 1)?.pop();
        if let Some(port) = config.public_https_port.or(addresses.get("https").map(SocketAddr::port)) {
            config.edge.https_port = port;
        }
        let open_log = |path: &PathBuf| {
            AccessLog::open(path).with_context(|| format!("can't open the access log {}", path.display()))
        };
        let access_log = config.access_log.as_ref().map(open_log).transpose()?;

        let name = claim.node_name(config.name.as_deref())?;
        let edge = Arc::new(Edge::new(config.edge, access_log).context("can't start the edge")?);
        let bound = addresses.iter().map(|(flag, address)| ((*flag).to_owned(), address.to_string()));
        let info = NodeInfo { name: name.clone(), listeners: bound.collect() };
        let control = Arc::new(Control::open(&config.data_dir.store(), info, OwnEdge(edge.clone()))?);
        if let Some(file) = config.file {
            file.follow(control.clone())?;
        }

        edge.serve(listeners).context("can't start the edge threads")?;
        if let Some(listener) = metrics {
            tokio::spawn(admin::serve(tokio::net::TcpListener::from_std(listener)?, edge.clone()));
        }
        let socket = UnixListenerStream::new(listen::socket(&config.data_dir)?);
        tokio::spawn(
            tonic::transport::Server::builder().serve_with_incoming(zarpa_control::service(control.clone()), socket),
        );

        let bound: String = addresses.iter().map(|(flag, address)| format!(", {flag} on {address}")).collect();
        tracing::info!("node {name} is serving revision {}{bound}", edge.snapshot().revision());
        Ok(Self { control, addresses, edge, _claim: claim })
    }

    /// Serves until it is told to stop, then drains. Being told twice ends the drain.
    pub(crate) async fn run(self, mut signals: Signals) -> Result<()> {
        self.until_told_to_stop(&mut signals).await;
        tracing::info!("draining");
        tokio::select! {
            () = self.edge.drain() => tracing::info!("stopped"),
            () = self.until_told_to_stop(&mut signals) => tracing::warn!("stopped without finishing the drain"),
        }
        Ok(())
    }

    async fn until_told_to_stop(&self, signals: &mut Signals) {
        loop {
            match signals.next().await {
                Wish::Stop => return,
                Wish::ReopenLog => self.edge.access_log().into_iter().for_each(AccessLog::reopen),
                Wish::HandOver => tracing::warn!("SIGUSR2 is ignored: this version can't hand over to a new binary"),
            }
        }
    }
}

/// Libraries stay silent: what they have to say reaches us as errors.
pub(crate) fn log_to_stderr(level: LevelFilter) {
    let colour = anstream::AutoStream::choice(&std::io::stderr()) != anstream::ColorChoice::Never;
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(colour).with_target(false);
    let ours = Targets::new().with_target("zctl", level).with_target("zarpa", level);
    tracing_subscriber::registry().with(format.log_internal_errors(false)).with(ours).init();
}

struct OwnEdge(Arc<Edge>);

impl LocalEdge for OwnEdge {
    fn apply(&self, delta: &Delta) -> Vec<String> {
        self.0.apply(delta).iter().map(ToString::to_string).collect()
    }

    fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus> {
        self.0.upstreams(app)
    }

    fn explain(&self, url: &str) -> Result<(Explanation, Option<Key>), String> {
        self.0.explain(url).map_err(|error| error.to_string())
    }
}
