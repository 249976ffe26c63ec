//! The wiring of a node: an edge, a control plane, and the sockets that they are reached by.

mod admin;
mod listen;
mod signals;
mod watch;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use zarpa_control::{Control, Credentials, Enrolment, LocalEdge};
use zarpa_edge::{AccessLog, Edge, Listeners, Member, Settings};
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
    pub(crate) api: Option<SocketAddr>,
    pub(crate) cluster: ClusterConfig,
    pub(crate) public_https_port: Option<u16>,
    pub(crate) access_log: Option<PathBuf>,
    pub(crate) file: Option<WatchedFile>,
    pub(crate) edge: Settings,
}

pub(crate) struct ClusterConfig {
    pub(crate) join: Option<String>,
    pub(crate) advertise: Option<String>,
    pub(crate) certificate_lifetime: Duration,
    pub(crate) max_events: u64,
    pub(crate) max_event_age: Duration,
}

impl Config {
    /// A node keeps the name that it was first started under.
    async fn credentials(&self, address: &str) -> Result<Credentials> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = zarpa_proto::name::parse_node(self.name.as_ref().unwrap_or(&host))
            .context("can't name the node: pass --name")?;
        let (join_token, certificate_lifetime) = (self.cluster.join.as_deref(), self.cluster.certificate_lifetime);
        let enrolment = Enrolment { name: &name, address, join_token, certificate_lifetime };
        let credentials = zarpa_control::enrol(self.data_dir.path(), &enrolment).await?;
        let (directory, known) = (&self.data_dir, &credentials.node.name);
        if self.name.is_some() && *known != name {
            bail!(
                "the data directory {directory} belongs to node {known:?}, not {name:?}: drop --name, or pass another --data-dir"
            );
        }
        Ok(credentials)
    }
}

pub(crate) struct Node {
    pub(crate) control: Arc<Control>,
    /// As bound, by flag.
    pub(crate) addresses: BTreeMap<&'static str, SocketAddr>,
    edge: Arc<Edge>,
    _claim: Claim,
}

impl Node {
    /// A node that has served before serves again from its own files, without waiting for any other.
    pub(crate) async fn start(config: Config, signals: &mut Signals) -> Result<Self> {
        tokio::select! {
            node = Self::assemble(config) => node,
            () = signals.stop() => bail!("told to stop before the node was serving"),
        }
    }

    async fn assemble(mut config: Config) -> Result<Self> {
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let claim = config.data_dir.claim()?;
        claim.check_format()?;

        let mut addresses = BTreeMap::new();
        let mut bind = |flag, address, copies| -> Result<_> {
            let sockets = listen::tcp(flag, address, copies)?;
            addresses.extend(sockets.first().map(TcpListener::local_addr).transpose()?.map(|bound| (flag, bound)));
            Ok(sockets)
        };
        let threads = config.edge.threads.get();
        // Before joining, so that a port in use does not spend the token.
        let mut listeners =
            Listeners { http: bind("http", config.http, threads)?, https: bind("https", config.https, threads)? };
        let (metrics, api) = (bind("metrics", config.metrics, 1)?.pop(), bind("api", config.api, 1)?.pop());
        if let Some(port) = config.public_https_port.or(addresses.get("https").map(SocketAddr::port)) {
            config.edge.https_port = port;
        }
        let open_log = |path: &PathBuf| {
            AccessLog::open(path).with_context(|| format!("can't open the access log {}", path.display()))
        };
        let access_log = config.access_log.as_ref().map(open_log).transpose()?;

        let address = listen::advertised(addresses.get("api").copied(), config.cluster.advertise.as_deref())?;
        let credentials = config.credentials(&address).await?;
        claim.mark_format()?;
        let name = credentials.node.name.clone();
        if !credentials.node.ingress {
            listeners = Listeners::default();
            addresses.retain(|flag, _| !flag.starts_with("http"));
        }
        let (to_nodes, for_nodes) = (credentials.to_nodes.clone(), credentials.for_nodes.clone());
        config.edge.member = Some(Member { name: name.clone(), to_nodes, for_nodes });
        let edge = Arc::new(Edge::new(config.edge, access_log).context("can't start the edge")?);
        let settings = zarpa_control::Config {
            directory: config.data_dir.path().into(),
            address,
            listeners: addresses.iter().map(|(flag, address)| ((*flag).to_owned(), address.to_string())).collect(),
            certificate_lifetime: config.cluster.certificate_lifetime,
            max_events: config.cluster.max_events,
            max_event_age: config.cluster.max_event_age,
        };
        let control = Control::start(settings, credentials, OwnEdge(edge.clone())).await?;
        control.serve(listen::socket(&config.data_dir)?, api.map(tokio::net::TcpListener::from_std).transpose()?)?;
        if let Some(listener) = metrics {
            tokio::spawn(admin::serve(tokio::net::TcpListener::from_std(listener)?, edge.clone(), control.clone()));
        }

        // Clients of a node with nothing to serve yet wait in the backlog, and get no 404.
        control.has_state().await;
        let mut listeners = Some(listeners);
        let mut take_traffic =
            || listeners.take().map_or(Ok(()), |it| edge.serve(it)).context("can't start the edge threads");
        if control.has_routes() {
            take_traffic()?;
        }
        if let Some(file) = config.file {
            file.follow(control.clone(), config.data_dir).await?;
        }
        take_traffic()?;
        control.set_ready();

        let bound: String = addresses.iter().map(|(flag, address)| format!(", {flag} on {address}")).collect();
        tracing::info!("node {name} is serving revision {}{bound}", edge.snapshot().revision());
        Ok(Self { control, addresses, edge, _claim: claim })
    }

    /// Serves until it is told to stop, then drains. Being told twice ends the drain.
    pub(crate) async fn run(self, mut signals: Signals) -> Result<()> {
        self.until_told_to_stop(&mut signals).await;
        tracing::info!("draining");
        tokio::select! {
            _ = async { tokio::join!(self.control.hand_over(), self.edge.drain()) } => tracing::info!("stopped"),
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
    fn apply(&self, delta: &Delta) -> Vec<(Key, String)> {
        self.0.apply(delta).into_iter().map(|refused| (refused.key, refused.reason)).collect()
    }

    fn adopt(&self, stream: std::net::TcpStream) {
        self.0.adopt(stream);
    }

    fn upstreams(&self, app: &Key) -> Vec<UpstreamStatus> {
        self.0.upstreams(app)
    }

    fn explain(&self, url: &str) -> Result<(Explanation, Option<Key>), String> {
        self.0.explain(url).map_err(|error| error.to_string())
    }
}
