//! How fast three nodes take a change and replace their leader, by the method in `docs/performance.md`.

use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const CHANGES: usize = 200;
const FAILOVERS: usize = 5;
const SATURATED: Duration = Duration::from_secs(20);
const PATIENCE: Duration = Duration::from_secs(30);

struct Node {
    index: usize,
    directory: tempfile::TempDir,
    process: Option<Child>,
}

impl Node {
    fn address(&self, port: u16) -> String {
        format!("127.0.77.{}:{port}", self.index + 1)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_zctl"));
        command.env_clear().env("ZARPA_DATA_DIR", self.directory.path()).args(arguments.split_whitespace());
        command
    }

    fn zctl(&self, arguments: &str) -> Result<Value> {
        let ran = self.command(arguments).arg("--json").output()?;
        ensure!(ran.status.success(), "zctl {arguments}: {}", String::from_utf8_lossy(&ran.stderr));
        Ok(serde_json::from_slice(&ran.stdout)?)
    }

    fn start(&mut self, flags: &str) -> Result<()> {
        let (index, api, http) = (self.index, self.address(17443), self.address(18080));
        let serve = format!(
            "serve --name n{index} --api {api} --http {http} --https off --metrics off --mesh off --docker off {flags}"
        );
        self.process = Some(self.command(&serve).stderr(Stdio::null()).spawn()?);
        wait_for("a node to start", || self.zctl("status").is_ok())
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    fn nodes_that(&self, are: impl Fn(&Value) -> bool) -> usize {
        self.zctl("nodes")
            .ok()
            .and_then(|nodes| Some(nodes.as_array()?.iter().filter(|node| are(node)).count()))
            .unwrap_or(0)
    }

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

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

fn wait_for(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !condition() {
        ensure!(started.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

fn settle(node: &Node) -> Result<()> {
    wait_for("three ready voters", || node.nodes_that(|it| it["voter"] == true && it["status"] == "ready") == 3)
}

fn row(what: &str, mut times: Vec<Duration>) -> String {
    times.sort();
    let ms = |time: Duration| time.as_secs_f64() * 1e3;
    format!("| {what} | {} | {:.0} | {:.0} |", times.len(), ms(times[times.len() / 2]), ms(times[times.len() - 1]))
}

fn main() -> Result<()> {
    let mut out = std::io::stdout();
    let mut nodes = Vec::<Node>::new();
    for index in 0..3 {
        let token = nodes.first().map(|first| first.zctl("nodes token --role control")).transpose()?;
        let join = token.and_then(|it| Some(format!("--join {}", it["token"].as_str()?))).unwrap_or_default();
        nodes.push_mut(Node { index, directory: tempfile::tempdir()?, process: None }).start(&join)?;
    }
    settle(&nodes[0])?;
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
