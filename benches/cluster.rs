//! How fast three nodes take a change and replace their leader, by the method in `docs/performance.md`.

#[expect(dead_code, reason = "this benchmark sorts its own times")]
mod support;

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::support::{Node, settle, start_three};

const CHANGES: usize = 200;
const FAILOVERS: usize = 5;
const SATURATED: Duration = Duration::from_secs(20);

impl Node {
    fn elections(&self) -> Result<usize> {
        Ok(self
            .zctl("events")?
            .as_array()
            .context("a list")?
            .iter()
            .filter(|event| event["type"] == "leader.elected")
            .count())
    }

    /// From starting the command to its return, by which time `serving` nodes must have confirmed.
    fn time_change(&self, host: &str, serving: usize) -> Result<Duration> {
        let started = Instant::now();
        let outcome = self.zctl(&format!("routes add {host} --to 127.0.0.1:1"))?;
        let took = started.elapsed();
        let confirmed =
            outcome["nodes"].as_array().context("a list")?.iter().filter(|node| node["status"] == "serving");
        ensure!(confirmed.count() == serving, "not every live node confirmed: {outcome}");
        Ok(took)
    }
}

fn row(what: &str, mut times: Vec<Duration>) -> String {
    times.sort();
    let ms = |time: Duration| time.as_secs_f64() * 1e3;
    format!("| {what} | {} | {:.0} | {:.0} |", times.len(), ms(times[times.len() / 2]), ms(times[times.len() - 1]))
}

fn main() -> Result<()> {
    let mut out = std::io::stdout();
    let mut nodes = start_three()?;
    writeln!(out, "\n### Three nodes\n\n| `zctl routes add` | Times | Median, ms | Longest, ms |\n|---|--:|--:|--:|")?;

    let changes = (0..CHANGES).map(|change| nodes[change % 3].time_change(&format!("quiet-{change}.test"), 3));
    writeln!(out, "{}", row("Until it is served everywhere", changes.collect::<Result<_>>()?))?;

    let mut failovers = Vec::new();
    for round in 0..FAILOVERS {
        let leader: usize = nodes[0].zctl("status")?["leader"].as_str().context("there is no leader")?[1..].parse()?;
        nodes[leader].kill();
        failovers.push(nodes[(leader + 1) % 3].time_change(&format!("failover-{round}.test"), 2)?);
        nodes[leader].start("")?;
        settle(&nodes[leader])?;
    }
    writeln!(out, "{}", row("Begun as the leader is killed", failovers))?;

    let manifest = nodes[0].directory.path().join("load.toml");
    std::fs::write(&manifest, "[[routes]]\nhost = '*'\nrespond = 'hello'\ntls = 'off'\n")?;
    nodes[0].zctl(&format!("apply -f {}", manifest.display()))?;
    let (before, started) = (nodes[0].elections()?, Instant::now());
    let wrk = |node: &Node| {
        let (duration, url) = (format!("-d{}s", SATURATED.as_secs()), format!("http://{}/", node.address(18080)));
        Command::new("wrk").args(["-t1", "-c64", &duration, &url]).stdout(Stdio::null()).spawn()
    };
    let load = nodes.iter().map(wrk).collect::<Result<Vec<_>, _>>()?;
    let rounds = (0..).take_while(|_| started.elapsed() < SATURATED);
    let changes =
        rounds.map(|change| nodes[change % 3].time_change(&format!("busy-{change}.test"), 3)).collect::<Result<_>>();
    for mut wrk in load {
        ensure!(wrk.wait()?.success(), "wrk failed");
    }
    writeln!(out, "{}", row("While wrk saturates all three edges", changes?))?;
    writeln!(out, "\nChanges of leader while saturated: {}.", nodes[0].elections()? - before)?;
    Ok(())
}
