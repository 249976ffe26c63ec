//! HTTP/3, towards clients. Each thread has a socket and an endpoint of its own on the HTTPS port.
//!
//! A connection id names its thread, and the kernel sorts packets by that. So a client may change its address.

mod body;
mod endpoint;
mod frames;
mod server;
mod transport;

pub(crate) use self::endpoint::accept;
pub use self::endpoint::bind_quic;
