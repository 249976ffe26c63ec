//! What an edge is told once, when it starts.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net};
use rustls::{ClientConfig, ServerConfig};
use zarpa_kernel::estate::Estate;
use zarpa_kernel::ring::Io;
use zarpa_proto::gate::Gates;

#[derive(Clone, Debug)]
pub struct Settings {
    pub threads: NonZeroUsize,
    pub io: Io,
    /// The port in a redirect to HTTPS, and in an offer of HTTP/3.
    pub https_port: u16,
    pub offers_http3: bool,
    /// Senders whose `X-Forwarded-*` fields and request ids are believed.
    pub trusted_proxies: Vec<IpNet>,
    /// Senders whose connections begin with a PROXY header.
    pub proxy_protocol: Vec<IpNet>,
    /// Whether it opens the ports that manifests declare.
    pub has_ingress: bool,
    pub tracing: Option<Tracing>,
    /// Has the allocator give back to the system what is free, the calling thread's own share too.
    pub trim_memory: fn(),
    /// What it may have inherited.
    pub estate: Estate,
    /// Name servers for upstream names; the system's when empty.
    pub resolvers: Vec<SocketAddr>,
    pub limits: Limits,
    /// Without it, the edge dials every upstream itself.
    pub member: Option<Member>,
    /// Shared with the agent.
    pub gates: Gates,
    /// Where containers have their addresses.
    pub app_subnets: Option<Ipv4Net>,
}

/// Where sampled spans go, by OTLP over HTTP.
#[derive(Clone, Debug)]
pub struct Tracing {
    /// A URL without its path.
    pub collector: String,
    pub path: String,
    pub headers: Vec<(String, String)>,
    /// The share of the requests that come without a trace.
    pub sample: f64,
}

/// This node as a member of its cluster, with the mutual TLS that gateways speak.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub to_nodes: Arc<ClientConfig>,
    pub for_nodes: Arc<ServerConfig>,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes in a request head.
    pub head_size: usize,
    pub head_fields: usize,
    /// For a TLS handshake or a request head, in all.
    pub head_timeout: Duration,
    /// Between the requests of a client connection.
    pub idle_timeout: Duration,
    pub connect_timeout: Duration,
    /// Without progress in an ordinary exchange.
    pub upstream_timeout: Duration,
    /// Without progress once upgraded or streaming.
    pub stream_timeout: Duration,
    pub drain_timeout: Duration,
    pub handover_timeout: Duration,
    /// Of a UDP flow without a datagram.
    pub flow_timeout: Duration,
    /// For a sleeping app to wake, and the requests that may wait for one.
    pub wake_timeout: Duration,
    pub parked: usize,
    /// On one HTTP/2 or HTTP/3 connection.
    pub streams: u32,
    /// Streams that a client may cancel in a burst; a tenth of it comes back each second.
    pub resets: u32,
    /// Requests being forwarded at once.
    pub requests: usize,
    /// Of the public, in all and from one address.
    pub connections: usize,
    pub client_connections: usize,
    pub flows: usize,
    /// In bytes.
    pub memory: u64,
    pub list_size: usize,
}

impl Limits {
    /// Pingora's parser stops at these by itself.
    pub const MAX_HEAD_SIZE: usize = 1000 << 10;
    pub const MAX_HEAD_FIELDS: usize = 256;

    pub const DEFAULT: Self = Self {
        head_size: 64 << 10,
        head_fields: 128,
        head_timeout: Duration::from_secs(10),
        // Longer than the 60 s after which load balancers in front commonly close.
        idle_timeout: Duration::from_secs(75),
        // Room for one lost SYN, which Linux sends again after a second.
        connect_timeout: Duration::from_secs(3),
        upstream_timeout: Duration::from_secs(60),
        stream_timeout: Duration::from_secs(3600),
        drain_timeout: Duration::from_secs(30),
        handover_timeout: Duration::from_secs(300),
        // Longer than the 25 s at which games and VPNs keep their NAT mappings alive.
        flow_timeout: Duration::from_secs(60),
        wake_timeout: Duration::from_secs(60),
        parked: 1024,
        streams: 128,
        resets: 1000,
        requests: 65_536,
        connections: 500_000,
        // A campus or a carrier may be behind one address.
        client_connections: 20_000,
        flows: 16_384,
        memory: u64::MAX,
        list_size: zarpa_proto::list::MAX_SIZE,
    };
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            threads: NonZeroUsize::MIN,
            io: Io::Auto,
            https_port: 443,
            offers_http3: false,
            trusted_proxies: Vec::new(),
            proxy_protocol: Vec::new(),
            has_ingress: true,
            tracing: None,
            trim_memory: || {},
            estate: Estate::default(),
            resolvers: Vec::new(),
            limits: Limits::DEFAULT,
            member: None,
            gates: Gates::default(),
            app_subnets: None,
        }
    }
}
