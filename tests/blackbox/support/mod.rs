//! What the tests are written with: a node, and both ends of the requests that pass through it.

mod client;
mod cluster;
mod disk;
mod engine;
mod front;
mod github;
#[path = "../../apps/images.rs"]
pub(crate) mod images;
mod knot;
mod message;
mod name_server;
#[path = "../../hosts/namespace.rs"]
pub(crate) mod namespace;
mod network;
mod node;
mod origin;
mod pebble;
mod pki;
mod plain;
mod process;
mod quic;
mod rest;
mod rig;
mod seaweed;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub(crate) use self::client::{Client, Reply, connect, listen, raw};
pub(crate) use self::cluster::Cluster;
pub(crate) use self::disk::SmallDisk;
pub(crate) use self::engine::{Engine, import_postgres};
pub(crate) use self::front::Front;
pub(crate) use self::github::{GitHub, Repository};
pub(crate) use self::knot::Knot;
pub(crate) use self::message::{Head, Protocol, Side, get, post};
pub(crate) use self::name_server::name_server;
pub(crate) use self::network::Network;
pub(crate) use self::node::{Node, Ran, run, run_on, zctl};
pub(crate) use self::origin::{Origin, Unreachable};
pub(crate) use self::pebble::{Pebble, Settings as PebbleSettings};
pub(crate) use self::pki::Authority;
pub(crate) use self::plain::{Echo, ask, bounce, datagram_echo, loopback, port, speak};
pub(crate) use self::process::{browser, is_alive, python};
pub(crate) use self::rest::{rest, token};
pub(crate) use self::rig::{Pair, Rig};
pub(crate) use self::seaweed::Seaweed;

/// A launcher under which the kernel refuses a ring.
pub(crate) const WITHOUT_IO_URING: &str =
    concat!("python3 ", env!("CARGO_MANIFEST_DIR"), "/tests/clients/without.py io_uring");

/// How long anything may take that should happen at once. It only bounds a failing test.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// Says that this test is skipped. In CI that is a failure.
pub(crate) fn skip(lacking: &str, error: impl std::fmt::Display) {
    assert!(std::env::var_os("CI").is_none(), "this test needs {lacking}: {error}");
    // Not `eprintln!`, which the harness hides for a test that passes.
    let said = format!("SKIPPED, for lack of {lacking}: {}\n", std::thread::current().name().unwrap_or_default());
    std::io::Write::write_all(&mut std::io::stderr(), said.as_bytes()).unwrap();
}

pub(crate) async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Looks until what it sees is `wanted`, and returns that. A timeout shows the last thing seen.
pub(crate) async fn eventually<T: Debug>(look: impl AsyncFnMut() -> T, wanted: impl Fn(&T) -> bool) -> T {
    within(PATIENCE, look, wanted).await
}

/// Likewise, for what takes many steps.
pub(crate) async fn within<T: Debug>(
    patience: Duration,
    mut look: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> T {
    let started = Instant::now();
    loop {
        let seen = look().await;
        if wanted(&seen) {
            return seen;
        }
        assert!(started.elapsed() < patience, "timed out; last seen: {seen:?}");
        // A look often starts a process, which takes its time from what is awaited.
        tokio::time::sleep((started.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(200))).await;
    }
}

#[track_caller]
pub(crate) fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// A manifest's route for `host` and `path`, over plain HTTP, with `keys` for the rest.
pub(crate) fn route(place: &str, keys: &str) -> String {
    let (host, path) = place.split_at(place.find('/').unwrap_or(place.len()));
    let tls = if keys.contains("tls =") { "" } else { "tls = 'off'\n" };
    format!("[[routes]]\nhost = '{host}'\npath = '{path}'\n{tls}{keys}\n")
}
