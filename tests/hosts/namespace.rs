//! A network namespace, as a host of a test or a benchmark.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// Deleted when dropped.
pub(crate) struct Namespace {
    pub(crate) name: String,
}

/// Killed when dropped.
pub(crate) struct Process(pub(crate) Child);

/// The words of `line` are a program and its arguments.
pub(crate) fn run(line: &str) -> Result<String> {
    let ran = command(line).output().with_context(|| line.to_owned())?;
    let said = String::from_utf8_lossy(&ran.stdout).into_owned();
    ensure!(ran.status.success(), "{line}: {said}{}", String::from_utf8_lossy(&ran.stderr));
    Ok(said)
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).stdin(Stdio::null());
    command
}

impl Namespace {
    pub(crate) fn new(name: String) -> Result<Self> {
        run(&format!("ip netns add {name}"))?;
        let namespace = Self { name };
        namespace.run("ip link set lo up").map(|_| namespace)
    }

    /// What runs the words that follow it in here.
    pub(crate) fn launcher(&self) -> String {
        format!("nsenter --net=/run/netns/{}", self.name)
    }

    /// One command a line. Returns what they have printed.
    pub(crate) fn run(&self, lines: &str) -> Result<String> {
        lines.lines().map(|line| run(&format!("{} {line}", self.launcher()))).collect()
    }

    pub(crate) fn spawn(&self, line: &str) -> Result<Process> {
        let mut command = command(&format!("{} {line}", self.launcher()));
        Ok(Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }

    /// Joins the two with a cable, whose ends get these names.
    pub(crate) fn wire(&self, end: &str, other: &Self, other_end: &str) -> Result<()> {
        self.run(&format!("ip link add {end} up type veth peer name {other_end} netns {}", other.name))?;
        other.run(&format!("ip link set {other_end} up")).map(drop)
    }
}

/// Runs `work` on a thread in the namespace. The sockets that it makes stay there.
pub(crate) fn within<T: Send>(namespace: &str, work: impl FnOnce() -> std::io::Result<T> + Send) -> Result<T> {
    let file = File::open(format!("/run/netns/{namespace}"))?;
    let entered = || {
        move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    };
    Ok(std::thread::scope(|scope| scope.spawn(entered).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = run(&format!("ip netns del {}", self.name));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
