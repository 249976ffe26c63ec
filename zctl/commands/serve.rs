//! `zctl serve`

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;
use zarpa_edge::{Limits, Settings};
use zarpa_proto::name;
use zarpa_proto::units::{format_duration, format_size, parse_duration, parse_size};

use super::{Global, ManifestLimits, from_one_to};
use crate::node::{self, ClusterConfig, Config, Node, Signals, WatchedFile};

#[derive(Args)]
#[command(after_help = "\
An ADDR is IP:PORT, :PORT for all addresses, or off. Port 0 picks a free one; `zctl status` shows it.
SIGTERM drains and exits. SIGHUP reopens the access log.

Example:
  zctl serve --data-dir ./data --http :8080 --https :8443 --file zarpa.toml")]
pub(super) struct Serve {
    /// The node's name, kept from its first start [default: the host name]
    #[arg(long, env = "ZARPA_NAME", value_parser = name::parse_node)]
    name: Option<String>,
    /// Apply this manifest at start, and whenever it has changed and settled
    #[arg(short, long, env = "ZARPA_FILE")]
    file: Option<PathBuf>,
    /// Let --file remove an app, or more than half of its routes
    #[arg(long, env = "ZARPA_PRUNE", value_parser = BoolishValueParser::new())]
    prune: bool,
    /// Edge threads [default: the cores available]
    #[arg(long, env = "ZARPA_THREADS", value_name = "N", value_parser = from_one_to(1024))]
    threads: Option<usize>,
    /// How the edge waits for I/O
    #[arg(long, env = "ZARPA_IO", value_enum, default_value_t = Io::Auto)]
    io: Io,
    /// Write a JSON line for each request to a file, or - for stdout
    #[arg(long, env = "ZARPA_ACCESS_LOG", value_name = "FILE", default_value = "off")]
    access_log: PathBuf,
    /// How much the node says on stderr: error, warn, info or debug
    #[arg(long, env = "ZARPA_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
    /// Proxies in front whose X-Forwarded-* fields are believed: addresses or ranges
    #[arg(long, env = "ZARPA_TRUSTED_PROXIES", value_name = "CIDR", value_delimiter = ',', value_parser = parse_range)]
    trusted_proxies: Vec<IpNet>,
    /// Name servers for upstream names [default: the system's]
    #[arg(long, env = "ZARPA_RESOLVER", value_name = "IP[:PORT]", value_delimiter = ',', value_parser = parse_resolver)]
    resolver: Vec<SocketAddr>,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    listeners: ListenerFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    manifest_limits: ManifestLimits,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Io {
    Auto,
    Uring,
    Epoll,
}

#[derive(Args)]
#[command(next_help_heading = "Listeners")]
struct ListenerFlags {
    /// Plain HTTP
    #[arg(long, env = "ZARPA_HTTP", value_name = "ADDR", default_value = "[::]:80", value_parser = parse_listen)]
    http: Listen,
    /// HTTPS
    #[arg(long, env = "ZARPA_HTTPS", value_name = "ADDR", default_value = "[::]:443", value_parser = parse_listen)]
    https: Listen,
    /// The port that redirects to HTTPS name, where it is not that of --https
    #[arg(long, env = "ZARPA_PUBLIC_HTTPS_PORT", value_name = "PORT")]
    public_https_port: Option<u16>,
    /// /metrics, /healthz and /readyz
    #[arg(long, env = "ZARPA_METRICS", value_name = "ADDR", default_value = "127.0.0.1:9180", value_parser = parse_listen)]
    metrics: Listen,
    /// gRPC, REST and traffic between nodes, always over TLS
    #[arg(long, env = "ZARPA_API", value_name = "ADDR", default_value = "[::]:7443", value_parser = parse_listen)]
    api: Listen,
    /// Reserved for the mesh; this version opens no such port
    #[arg(long, env = "ZARPA_MESH", value_name = "ADDR", default_value = "off", value_parser = parse_listen)]
    mesh: Listen,
    /// Reserved for the Docker engine; this version uses none
    #[arg(long, env = "ZARPA_DOCKER", value_name = "URL", default_value = "off")]
    docker: String,
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
struct ClusterFlags {
    /// Join a cluster, with a token from `zctl nodes token` [default: start one]
    #[arg(long, env = "ZARPA_JOIN", value_name = "TOKEN", hide_env_values = true)]
    join: Option<String>,
    /// Where other nodes reach this one [default: the --api address, or else the default route's]
    #[arg(long, env = "ZARPA_ADVERTISE", value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// Of the node certificates that this node issues; each is renewed halfway
    #[arg(long, env = "ZARPA_NODE_CERT_LIFETIME", value_name = "DURATION", default_value = "365d", value_parser = parse_duration)]
    node_cert_lifetime: Duration,
    /// Events kept, while this node leads
    #[arg(long, env = "ZARPA_MAX_EVENTS", value_name = "N", default_value_t = 10_000, value_parser = from_one_to(1 << 24))]
    max_events: usize,
    /// How long events are kept, while this node leads
    #[arg(long, env = "ZARPA_MAX_EVENT_AGE", value_name = "DURATION", default_value = "30d", value_parser = parse_duration)]
    max_event_age: Duration,
}

#[derive(Clone, Copy)]
struct Listen(Option<SocketAddr>);

const DEFAULT: Limits = Limits::DEFAULT;

#[derive(Args)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// A larger request head gets 431
    #[arg(long, env = "ZARPA_MAX_HEAD_SIZE", value_name = "SIZE", value_parser = parse_head_size)]
    #[arg(default_value = format_size(DEFAULT.head_size).replace(' ', ""))]
    max_head_size: usize,
    /// A request head with more fields gets 431
    #[arg(long, env = "ZARPA_MAX_HEAD_FIELDS", value_name = "N", value_parser = from_one_to(Limits::MAX_HEAD_FIELDS))]
    #[arg(default_value_t = DEFAULT.head_fields)]
    max_head_fields: usize,
    /// Requests being forwarded at once; more get 503
    #[arg(long, env = "ZARPA_MAX_REQUESTS", value_name = "N", value_parser = from_one_to(1 << 30))]
    #[arg(default_value_t = DEFAULT.requests)]
    max_requests: usize,
    /// Open streams on one HTTP/2 connection
    #[arg(long, env = "ZARPA_MAX_STREAMS", value_name = "N", value_parser = from_one_to(1 << 16))]
    #[arg(default_value_t = DEFAULT.streams as usize)]
    max_streams: usize,
    /// Streams that an HTTP/2 client may cancel in a burst before its connection is closed
    #[arg(long, env = "ZARPA_MAX_RESETS", value_name = "N", value_parser = from_one_to(1 << 20))]
    #[arg(default_value_t = DEFAULT.resets as usize)]
    max_resets: usize,
    /// For a TLS handshake or a request head, in all
    #[arg(long, env = "ZARPA_HEAD_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.head_timeout))]
    head_timeout: Duration,
    /// Until an idle client connection is closed
    #[arg(long, env = "ZARPA_IDLE_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.idle_timeout))]
    idle_timeout: Duration,
    /// For connecting to an upstream
    #[arg(long, env = "ZARPA_CONNECT_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.connect_timeout))]
    connect_timeout: Duration,
    /// Without progress in a request or its response
    #[arg(long, env = "ZARPA_UPSTREAM_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.upstream_timeout))]
    upstream_timeout: Duration,
    /// Without progress in a WebSocket, a gRPC call or a response of unknown length
    #[arg(long, env = "ZARPA_STREAM_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.stream_timeout))]
    stream_timeout: Duration,
    /// For open work to end after SIGTERM
    #[arg(long, env = "ZARPA_DRAIN_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[arg(default_value = format_duration(DEFAULT.drain_timeout))]
    drain_timeout: Duration,
}

impl Serve {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let mut signals = Signals::catch()?;
        node::log_to_stderr(self.log_level);
        let (listeners, limits) = (&self.listeners, &self.limits);
        if self.io == Io::Uring {
            bail!("--io uring is not available in this version: use auto or epoll");
        }
        let docker = !listeners.docker.eq_ignore_ascii_case("off");
        for (flag, given) in [("mesh", listeners.mesh.0.is_some()), ("docker", docker)] {
            if given {
                tracing::warn!("--{flag} has no effect in this version");
            }
        }
        let cores = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let (manifest_limits, prune) = (self.manifest_limits.into(), self.prune);
        let file = |path| WatchedFile { path, scope: global.scope(), limits: manifest_limits, prune };
        let config = Config {
            data_dir: global.data_dir()?,
            name: self.name,
            http: listeners.http.0,
            https: listeners.https.0,
            metrics: listeners.metrics.0,
            api: listeners.api.0,
            cluster: ClusterConfig {
                join: self.cluster.join.filter(|token| !token.is_empty()),
                advertise: self.cluster.advertise,
                certificate_lifetime: self.cluster.node_cert_lifetime,
                max_events: self.cluster.max_events as u64,
                max_event_age: self.cluster.max_event_age,
            },
            public_https_port: listeners.public_https_port,
            access_log: Some(self.access_log).filter(|path| path.as_os_str() != "off"),
            file: self.file.map(file),
            edge: Settings {
                threads: self.threads.and_then(NonZeroUsize::new).unwrap_or_else(cores),
                trusted_proxies: self.trusted_proxies,
                resolvers: self.resolver,
                limits: limits.into(),
                ..Settings::default()
            },
        };
        Node::start(config, &mut signals).await?.run(signals).await
    }
}

impl From<&LimitFlags> for Limits {
    fn from(flags: &LimitFlags) -> Self {
        Self {
            head_size: flags.max_head_size,
            head_fields: flags.max_head_fields,
            head_timeout: flags.head_timeout,
            idle_timeout: flags.idle_timeout,
            connect_timeout: flags.connect_timeout,
            upstream_timeout: flags.upstream_timeout,
            stream_timeout: flags.stream_timeout,
            drain_timeout: flags.drain_timeout,
            streams: flags.max_streams as u32,
            resets: flags.max_resets as u32,
            requests: flags.max_requests,
        }
    }
}

fn parse_listen(text: &str) -> Result<Listen, &'static str> {
    let text = text.trim();
    let on = |ip: IpAddr, port: &str| port.parse().ok().map(|port| SocketAddr::new(ip, port));
    let address = match text.rsplit_once(':').unwrap_or(("", text)) {
        _ if text.eq_ignore_ascii_case("off") => return Ok(Listen(None)),
        ("", port) => on(Ipv6Addr::UNSPECIFIED.into(), port),
        ("localhost", port) => on(Ipv4Addr::LOCALHOST.into(), port),
        _ => text.parse().ok(),
    };
    address.map(|address| Listen(Some(address))).ok_or("write IP:PORT, :PORT or off")
}

fn parse_range(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| "write an address, or a range such as 10.0.0.0/8")
}

fn parse_resolver(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53))).map_err(|_| "write IP or IP:PORT")
}

fn parse_head_size(text: &str) -> Result<usize> {
    let size = parse_size(text)?;
    if size > Limits::MAX_HEAD_SIZE {
        bail!("the most is {}", format_size(Limits::MAX_HEAD_SIZE));
    }
    Ok(size)
}
