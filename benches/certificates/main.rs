//! Many domains and many certificates, by the method in `docs/performance.md`.

mod holding;
mod issuing;
// It is written for the tests, which use more of it and fail by panicking.
#[allow(dead_code, clippy::unwrap_used, clippy::panic)]
#[path = "../../tests/blackbox/support/pebble.rs"]
mod pebble;
#[path = "../support/mod.rs"]
mod support;

use std::io::Write;

use anyhow::Result;

use self::support::Node;

fn row(what: &str, result: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "| {what} | {result} |")?)
}

/// The app `web`, which nothing answers for, and `more`.
fn apply(node: &Node, more: &str) -> Result<()> {
    let manifest = node.directory.path().join("zarpa.toml");
    std::fs::write(&manifest, format!("[apps.web]\nupstreams = ':1'\n[[routes]]\nhost = 'shop.test'\n{more}\n"))?;
    node.zctl(&format!("apply -f {}", manifest.display())).map(drop)
}

fn main() -> Result<()> {
    writeln!(std::io::stdout(), "\n### Certificates\n\n| What | Result |\n|---|---|")?;
    issuing::run()?;
    holding::run()
}
