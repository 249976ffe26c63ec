//! What the tests are written with: a node, and both ends of the requests that pass through it.

mod client;
mod cluster;
mod message;
mod network;
mod node;
mod origin;
mod pki;
mod rig;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub(crate) use self::client::{Client, Reply, raw};
pub(crate) use self::cluster::Cluster;
pub(crate) use self::message::{Head, Protocol, Side, get, post};
pub(crate) use self::node::{Node, run, zctl};
pub(crate) use self::origin::{Origin, Unreachable};
pub(crate) use self::pki::Authority;
pub(crate) use self::rig::{Pair, Rig};

/// How long anything may take that should happen at once. It only bounds a failing test.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) async fn soon<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Looks until what it sees is `wanted`, and returns that. A timeout shows the last thing seen.
pub(crate) async fn eventually<T: Debug>(mut look: impl AsyncFnMut() -> T, wanted: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    loop {
        let seen = look().await;
        if wanted(&seen) {
            return seen;
        }
        assert!(started.elapsed() < PATIENCE, "timed out; last seen: {seen:?}");
        tokio::time::sleep(Duration::from_millis(10)).await;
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
