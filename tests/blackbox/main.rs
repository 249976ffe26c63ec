//! Tests of the real `zctl` binary, from outside. They are one binary, since linking is the cost.

// Helpers outside `#[test]` functions fail the way that tests do.
#![allow(clippy::unwrap_used, clippy::panic)]

mod balancing;
mod changes;
mod cli;
mod clients;
mod cluster;
mod default_limits;
mod hosts_and_paths;
mod lifecycle;
mod limits;
mod messages;
mod observing;
mod routing;
mod streams;
mod support;
mod tls;
mod watched_file;
