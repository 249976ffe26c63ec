//! What is held while nothing happens: by a connection, and by a node.

use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::client::{self, connect, connect_securely, fetch};
use crate::process::Process;
use crate::proxy::{Bench, Kind, Routes};
use crate::report::Score;

const CONNECTIONS: usize = 10_000;
/// Long enough for an allocator to give back what a start has left over.
pub(crate) const SETTLE: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_secs(30);

pub(crate) fn measure(bench: &Bench, kinds: &[Kind]) -> Result<Vec<Score>> {
    let mut scores = Vec::new();
    for (what, secure, target) in [("KiB an idle connection", false, 2.0), ("KiB an idle TLS connection", true, 12.0)] {
        let peers = kinds.iter().filter(|kind| matches!(kind, Kind::Nginx | Kind::Haproxy));
        let peers = peers.map(|&kind| Ok(format!("{} {:.1}", kind.name(), per_connection(bench, kind, secure)?)));
        let detail = peers.collect::<Result<Vec<_>>>()?.join(", ");
        scores.push(Score { what: what.into(), figure: per_connection(bench, Kind::Zarpa, secure)?, target, detail });
    }
    scores.extend(idle_node(bench)?);
    Ok(scores)
}

/// In KiB, of the process alone. Each connection has made one request.
fn per_connection(bench: &Bench, kind: Kind, secure: bool) -> Result<f64> {
    let (proxy, config) = (bench.launch_with(kind, 0, Routes::Alike)?, Arc::new(client::tls(bench)?));
    sleep(SETTLE);
    let (before, mut held) = (proxy.process.memory()?, Vec::new());
    for _ in 0..CONNECTIONS {
        held.push(if secure {
            let mut stream = connect_securely(&config, proxy.https)?;
            fetch(&mut stream, "/secure").map(|()| stream.sock)?
        } else {
            let mut stream = connect(proxy.http)?;
            fetch(&mut stream, "/plain").map(|()| stream)?
        });
    }
    sleep(SETTLE);
    let grown = proxy.process.memory()?.saturating_sub(before);
    let is_open = |stream: &std::net::TcpStream| stream.set_nonblocking(true).and(stream.peek(&mut [0])).is_err();
    ensure!(held.iter().all(is_open), "{} has closed idle connections", kind.name());
    Ok(grown as f64 / 1024.0 / CONNECTIONS as f64)
}

/// A node as it starts by default, on all cores, but with every listener on loopback and no Docker.
fn idle_node(bench: &Bench) -> Result<[Score; 2]> {
    let mut command = Command::new(Kind::Zarpa.program());
    command.args(["serve", "--docker", "off", "--data-dir"]).arg(bench.directory().join("idle"));
    command
        .args(["--http", "--https", "--api", "--metrics", "--mesh"].into_iter().flat_map(|flag| [flag, "127.0.0.1:0"]));
    let mut node = Process(command.stderr(Stdio::null()).spawn()?);
    sleep(SETTLE);
    let before = node.cpu()?;
    sleep(IDLE);
    ensure!(node.0.try_wait()?.is_none(), "the idle node has ended");
    let share = (node.cpu()? - before).div_duration_f64(IDLE);
    let score = |what: &str, figure, target| Score { what: what.into(), figure, target, detail: String::new() };
    Ok([
        score("MiB of an idle node", node.memory()? as f64 / f64::from(1 << 20), 40.0),
        score("Percent of a core for an idle node", 100.0 * share, 0.5),
    ])
}
