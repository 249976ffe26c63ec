//! What an edge is told once, when it starts.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use rustls::{ClientConfig, ServerConfig};

#[derive(Clone, Debug)]
pub struct Settings {
    pub threads: NonZeroUsize,
    /// The port in a redirect to HTTPS.
    pub https_port: u16,
    /// Senders whose `X-Forwarded-*` fields and request ids are believed.
    pub trusted_proxies: Vec<IpNet>,
    /// Name servers for upstream names; the system's when empty.
    pub resolvers: Vec<SocketAddr>,
    pub limits: Limits,
    /// Without it, the edge dials every upstream itself.
    pub member: Option<Member>,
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
    /// On one HTTP/2 connection.
    pub streams: u32,
    /// Streams that a client may cancel in a burst; a tenth of it comes back each second.
    pub resets: u32,
    /// Requests being forwarded at once.
    pub requests: usize,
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
        streams: 128,
        resets: 1000,
        requests: 65_536,
    };
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            threads: NonZeroUsize::MIN,
            https_port: 443,
            trusted_proxies: Vec::new(),
            resolvers: Vec::new(),
            limits: Limits::DEFAULT,
            member: None,
        }
    }
}
