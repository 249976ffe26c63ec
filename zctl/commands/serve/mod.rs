//! `zctl serve`

mod limits;
mod machine;
mod traces;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};
use ipnet::{IpNet, Ipv4Net};
use tracing::level_filters::LevelFilter;
use zarpa_agent::User;
use zarpa_edge::Settings;
use zarpa_kernel::ring;
use zarpa_proto::fence::parse_range;
use zarpa_proto::name;
use zarpa_proto::units::{parse_duration, parse_size};

use self::limits::LimitFlags;
pub(super) use self::machine::Machine;
use self::traces::TracingFlags;
use super::{Global, ManifestLimits, from_one_to};
use crate::node::{self, AppsConfig, ClusterConfig, Config, MeshConfig, Node, Signals, WatchedFile};

#[derive(Args)]
#[command(after_help = "\
An ADDR is IP:PORT, :PORT for all addresses, or off. Port 0 picks a free one; `zctl status` shows it.
SIGTERM drains and exits. SIGUSR2 hands over to the binary on disk. SIGHUP reopens the access log.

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
    /// Threads for the edge, and up to 8 for the mesh [default: the cores available]
    #[arg(long, env = "ZARPA_THREADS", value_name = "N", value_parser = from_one_to(1024))]
    threads: Option<usize>,
    /// How the edge and the mesh wait for I/O; auto takes io_uring where it works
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
    /// Load balancers in front whose connections begin with a PROXY header, v1 or v2: addresses or ranges
    #[arg(long, env = "ZARPA_PROXY_PROTOCOL", value_name = "CIDR", value_delimiter = ',', value_parser = parse_range)]
    proxy_protocol: Vec<IpNet>,
    /// Name servers for upstreams and containers [default: the system's]
    #[arg(long, env = "ZARPA_RESOLVER", value_name = "IP[:PORT]", value_delimiter = ',', value_parser = parse_resolver)]
    resolver: Vec<SocketAddr>,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    listeners: ListenerFlags,
    #[command(flatten)]
    apps: AppFlags,
    #[command(flatten)]
    tracing: TracingFlags,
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
    /// Also take HTTP/3, on UDP at the address of --https
    #[arg(long, env = "ZARPA_HTTP3", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    http3: bool,
    /// The port that redirects to HTTPS and offers of HTTP/3 name, where it is not that of --https
    #[arg(long, env = "ZARPA_PUBLIC_HTTPS_PORT", value_name = "PORT")]
    public_https_port: Option<u16>,
    /// /metrics, /healthz and /readyz
    #[arg(long, env = "ZARPA_METRICS", value_name = "ADDR", default_value = "127.0.0.1:9180", value_parser = parse_listen)]
    metrics: Listen,
    /// gRPC, REST and traffic between nodes, always over TLS
    #[arg(long, env = "ZARPA_API", value_name = "ADDR", default_value = "[::]:7443", value_parser = parse_listen)]
    api: Listen,
    /// WireGuard between nodes, over UDP, from the second node on; off suits a private network
    #[arg(long, env = "ZARPA_MESH", value_name = "ADDR", default_value = "[::]:51820", value_parser = parse_listen)]
    mesh: Listen,
    /// Let the kernel split and merge the mesh's packets, where it can
    #[arg(long, env = "ZARPA_MESH_OFFLOADS", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    mesh_offloads: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Apps")]
struct AppFlags {
    /// The Docker engine on this machine: unix://PATH, tcp://HOST:PORT or off [default: $DOCKER_HOST, or the usual socket]
    #[arg(long, env = "ZARPA_DOCKER", value_name = "URL", value_parser = parse_engine)]
    docker: Option<String>,
    /// The range that the networks of containers are cut from
    #[arg(long, env = "ZARPA_APP_SUBNETS", value_name = "CIDR", default_value = "10.208.0.0/13")]
    app_subnets: Ipv4Net,
    /// Let admins run `command` apps on this node
    #[arg(long, env = "ZARPA_ALLOW_COMMANDS", value_parser = BoolishValueParser::new())]
    allow_commands: bool,
    /// Whom they run as [default: nobody, or for a node that is not root its own user]
    #[arg(long, env = "ZARPA_COMMAND_USER", value_name = "USER")]
    command_user: Option<String>,
    /// Let containers reach the apps of their environment as APP.internal
    #[arg(long, env = "ZARPA_INTERNAL_NAMES", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    internal_names: bool,
    /// Of each app's log on this node
    #[arg(long, env = "ZARPA_MAX_LOG_SIZE", value_name = "SIZE", default_value = "8MiB", value_parser = parse_size)]
    max_log_size: usize,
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
    /// With off, a control node stores no data key and no route's key in the clear, and must be unsealed at each start
    #[arg(long, env = "ZARPA_KEY_ON_DISK", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    key_on_disk: bool,
    /// Let admins replace this node's binary, by `zctl upgrade`
    #[arg(long, env = "ZARPA_UPGRADES", value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    upgrades: bool,
    /// Entries kept in the audit log, while this node leads
    #[arg(long, env = "ZARPA_MAX_AUDIT_ENTRIES", value_name = "N", default_value_t = 20_000, value_parser = from_one_to(1 << 24))]
    max_audit_entries: usize,
    /// Events kept, while this node leads
    #[arg(long, env = "ZARPA_MAX_EVENTS", value_name = "N", default_value_t = 10_000, value_parser = from_one_to(1 << 24))]
    max_events: usize,
    /// How long events are kept, while this node leads
    #[arg(long, env = "ZARPA_MAX_EVENT_AGE", value_name = "DURATION", default_value = "30d", value_parser = parse_duration)]
    max_event_age: Duration,
    /// How often the keys of TLS session tickets change, while this node leads
    #[arg(long, env = "ZARPA_TICKET_KEY_ROTATION", value_name = "DURATION", default_value = "6h", value_parser = parse_duration)]
    ticket_key_rotation: Duration,
    /// How often the lists that policies name by a URL are fetched, while this node leads
    #[arg(long, env = "ZARPA_LIST_REFRESH", value_name = "DURATION", default_value = "15m", value_parser = parse_duration)]
    list_refresh: Duration,
    /// Until a silent node's instances are replaced, while this node leads
    #[arg(long, env = "ZARPA_DEAD_AFTER", value_name = "DURATION", default_value = "15s", value_parser = parse_duration)]
    dead_after: Duration,
    /// Until the routes of a discovered container that has gone are removed, while this node leads
    #[arg(long, env = "ZARPA_STALE_FOR", value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    stale_for: Duration,
}

#[derive(Clone, Copy)]
struct Listen(Option<SocketAddr>);

const DOCKER_SOCKET: &str = "unix:///var/run/docker.sock";

/// The URL that `--docker` stands for; `None` for off.
fn engine(flag: Option<String>) -> Option<String> {
    let local = || std::env::var("DOCKER_HOST").ok().filter(|url| url.starts_with("unix://"));
    Some(flag.or_else(local).unwrap_or_else(|| DOCKER_SOCKET.to_owned())).filter(|url| url != "off")
}

impl ListenerFlags {
    /// By flag, those for TCP that are not off.
    fn ports(&self) -> impl Iterator<Item = (&str, SocketAddr)> {
        let all = [("http", self.http), ("https", self.https), ("api", self.api), ("metrics", self.metrics)];
        all.into_iter().filter_map(|(flag, listen)| Some((flag, listen.0?)))
    }

    fn has_mesh(&self) -> bool {
        self.mesh.0.is_some()
    }
}

impl Serve {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let mut signals = Signals::catch()?;
        node::log_to_stderr(self.log_level);
        let (listeners, limits) = (&self.listeners, &self.limits);

        let apps = AppsConfig {
            docker: engine(self.apps.docker),
            subnets: self.apps.app_subnets,
            commands: self.apps.allow_commands.then(|| User::named(self.apps.command_user.as_deref())).transpose()?,
            log_size: self.apps.max_log_size as u64,
            internal_names: self.apps.internal_names,
        };
        let cores = || std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let threads = self.threads.and_then(NonZeroUsize::new).unwrap_or_else(cores);
        let io = match self.io {
            Io::Auto => ring::Io::Auto,
            Io::Uring => ring::Io::Uring,
            Io::Epoll => ring::Io::Epoll,
        };
        let mesh = |listen| MeshConfig { listen, threads: threads.get(), io, offloads: listeners.mesh_offloads };
        let (manifest_limits, prune) = (self.manifest_limits.into(), self.prune);
        let file = |path| WatchedFile { path, scope: global.scope(), limits: manifest_limits, prune };
        let config = Config {
            data_dir: global.data_dir()?,
            name: self.name,
            apps,
            http: listeners.http.0,
            https: listeners.https.0,
            http3: listeners.http3,
            metrics: listeners.metrics.0,
            api: listeners.api.0,
            mesh: listeners.mesh.0.map(mesh),
            cluster: ClusterConfig {
                join: self.cluster.join.filter(|token| !token.is_empty()),
                advertise: self.cluster.advertise,
                certificate_lifetime: self.cluster.node_cert_lifetime,
                key_on_disk: self.cluster.key_on_disk,
                max_audit_entries: self.cluster.max_audit_entries as u64,
                max_events: self.cluster.max_events as u64,
                max_event_age: self.cluster.max_event_age,
                list_refresh: self.cluster.list_refresh,
                dead_after: self.cluster.dead_after,
                stale_for: self.cluster.stale_for,
                ticket_key_rotation: self.cluster.ticket_key_rotation.max(Duration::from_secs(1)),
            },
            public_https_port: listeners.public_https_port,
            access_log: Some(self.access_log).filter(|path| path.as_os_str() != "off"),
            file: self.file.map(file),
            hands_over: true,
            takes_upgrades: self.cluster.upgrades,
            edge: Settings {
                threads,
                io,
                trusted_proxies: self.trusted_proxies,
                proxy_protocol: self.proxy_protocol,
                trim_memory: || mimalloc::collect(true),
                tracing: self.tracing.into_settings(),
                resolvers: self.resolver,
                app_subnets: Some(self.apps.app_subnets),
                limits: limits.into(),
                ..Settings::default()
            },
        };
        Node::start(config, &mut signals).await?.run(signals).await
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

fn parse_engine(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        off if off.eq_ignore_ascii_case("off") => Ok("off".to_owned()),
        path if path.starts_with('/') => Ok(format!("unix://{path}")),
        url if ["unix://", "tcp://", "http://"].iter().any(|scheme| url.starts_with(scheme)) => Ok(url.to_owned()),
        _ => Err("write unix://PATH, tcp://HOST:PORT or off"),
    }
}

fn parse_resolver(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim();
    text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53))).map_err(|_| "write IP or IP:PORT")
}
