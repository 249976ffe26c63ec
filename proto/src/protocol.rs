//! Words on the wire that two crates must agree on.

/// What one edge offers another's gateway, in place of `h2` and `http/1.1`.
pub const GATEWAY_PROTOCOLS: [&str; 2] = ["zarpa-h2", "zarpa-h1"];
/// Likewise, for a TCP connection or a UDP flow.
pub const STREAM_PROTOCOL: &str = "zarpa-stream";
/// What a node offers another, for a link that carries the mesh's datagrams.
pub const RELAY_PROTOCOL: &str = "zarpa-relay";
/// Where a CA asks by HTTP-01, and the protocol that it asks in by TLS-ALPN-01.
pub const CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";
pub const CHALLENGE_PROTOCOL: &[u8] = b"acme-tls/1";
/// Every edge answers this token with its cluster's name, and this server name with a certificate
/// from the cluster CA. That shows whether an address leads to the cluster.
pub const CHECK_NAME: &str = "check.zarpa";
/// Set on a reply that a node gave from what it has, for lack of a leader.
pub const STALE_HEADER: &str = "zarpa-stale";
/// The message of a failed change holds one of these if the change may have taken effect.
pub const OUTCOME_UNKNOWN: &str = "the outcome is unknown";
pub const STORED: &str = "the change is stored";
