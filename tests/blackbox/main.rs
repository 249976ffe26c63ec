//! Tests of the real `zctl` binary, from outside. They are one binary, since linking is the cost.

// Helpers outside `#[test]` functions fail the way that tests do.
#![allow(clippy::unwrap_used, clippy::panic)]

mod apps;
mod back_ends;
mod balancing;
mod certificates;
mod changes;
mod cli;
mod clients;
mod cluster;
mod default_limits;
mod files;
mod handover;
mod hosts_and_paths;
mod http3;
mod lifecycle;
mod limits;
mod manual;
mod mesh;
mod messages;
mod observing;
mod overload;
mod packages;
mod policies;
mod ports;
mod promises;
mod reliability;
mod routing;
mod streams;
mod support;
mod team;
mod tls;
mod traces;
mod watched_file;
