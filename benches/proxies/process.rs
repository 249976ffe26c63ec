//! Processes that are pinned to a core, and what the kernel says that they have used.

use std::ffi::OsStr;
use std::fs;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The proxy has one core to itself. The load generator and the origin share another.
pub(crate) const PROXY_CORE: u32 = 0;
pub(crate) const LOAD_CORE: u32 = 1;

/// Stopped when dropped.
pub(crate) struct Process(pub(crate) Child);

pub(crate) fn pinned(core: u32, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", &core.to_string()]).arg(program);
    command
}

pub(crate) fn on_load_core<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pinned = || {
        let mut core = CpuSet::new();
        core.set(LOAD_CORE as usize);
        sched_setaffinity(None, &core)?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(pinned).join()).ok().context("the load generator has panicked")?
}

impl Process {
    /// User and system time, of all threads.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        let ticks = self.read("stat", |stat| {
            let mut after_name = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
            Some(after_name.next()?.parse::<u64>().ok()? + after_name.next()?.parse::<u64>().ok()?)
        })?;
        Ok(Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32)
    }

    /// Resident, in bytes.
    pub(crate) fn memory(&self) -> Result<u64> {
        let kib = self.read("status", |status| {
            status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?.parse().ok()
        })?;
        Ok(kib << 10)
    }

    fn read(&self, file: &str, parse: impl Fn(&str) -> Option<u64>) -> Result<u64> {
        parse(&fs::read_to_string(format!("/proc/{}/{file}", self.0.id()))?).context("unexpected content in /proc")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if matches!(self.0.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

pub(crate) fn machine() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let cores = std::thread::available_parallelism().map_or(0, usize::from);
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    format!("{}, {cores} cores, Linux {kernel}", model.unwrap_or("unknown CPU"))
}
