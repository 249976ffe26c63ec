//! HTTP/1.0 and 1.1, towards clients and towards upstreams.

mod body;
mod client;
mod engine;
mod plain;
mod scan;
mod server;
mod sizes;

pub(crate) use self::client::Call;
pub(crate) use self::server::{refuse_plain_http, serve};
