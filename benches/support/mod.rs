//! Nodes on loopback, for the benchmarks of the control plane.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Node {
    index: usize,
    pub(crate) directory: tempfile::TempDir,
    pub(crate) process: Option<Child>,
}

impl Node {
    pub(crate) fn new(index: usize) -> Result<Self> {
        Ok(Self { index, directory: tempfile::tempdir()?, process: None })
    }

    pub(crate) fn address(&self, port: u16) -> String {
        format!("127.0.77.{}:{port}", self.index + 1)
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_zctl"));
        command.env_clear().env("ZARPA_DATA_DIR", self.directory.path()).args(arguments.split_whitespace());
        command
    }

    pub(crate) fn zctl(&self, arguments: &str) -> Result<Value> {
        let ran = self.command(arguments).arg("--json").output()?;
        ensure!(ran.status.success(), "zctl {arguments:.80}: {}", String::from_utf8_lossy(&ran.stderr));
        Ok(serde_json::from_slice(&ran.stdout)?)
    }

    pub(crate) fn start(&mut self, flags: &str) -> Result<()> {
        self.spawn(flags)?;
        wait_for("a node to start", || self.zctl("status").is_ok())
    }

    pub(crate) fn spawn(&mut self, flags: &str) -> Result<()> {
        let (index, [api, http, https]) = (self.index, [17443, 18080, 18443].map(|port| self.address(port)));
        let serve =
            format!("serve --name n{index} --api {api} --http {http} --https {https} --metrics off --mesh off {flags}");
        self.process = Some(self.command(&serve).env("ZARPA_DOCKER", "off").stderr(Stdio::null()).spawn()?);
        Ok(())
    }

    pub(crate) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    pub(crate) fn nodes_that(&self, are: impl Fn(&Value) -> bool) -> usize {
        self.zctl("nodes")
            .ok()
            .and_then(|nodes| Some(nodes.as_array()?.iter().filter(|node| are(node)).count()))
            .unwrap_or(0)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(crate) fn wait_for(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !condition() {
        ensure!(started.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

pub(crate) fn settle(node: &Node) -> Result<()> {
    wait_for("three ready voters", || node.nodes_that(|it| it["voter"] == true && it["status"] == "ready") == 3)
}

pub(crate) fn start_three() -> Result<Vec<Node>> {
    let mut nodes = Vec::<Node>::new();
    for index in 0..3 {
        let token = nodes.first().map(|first| first.zctl("nodes token --role control")).transpose()?;
        let join = token.and_then(|it| Some(format!("--join {}", it["token"].as_str()?))).unwrap_or_default();
        nodes.push_mut(Node::new(index)?).start(&join)?;
    }
    settle(&nodes[0])?;
    Ok(nodes)
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
