//! What `/proc` and `/sys` say of this machine and its processes.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use zarpa_proto::v1::Process;

use crate::runtime::Usage;

/// Docker's own resolver, which listens in every container.
const ENGINE_RESOLVER: [u8; 4] = [127, 0, 0, 11];
const LISTEN: &str = "0A";
const UNCONNECTED: &str = "07";

/// As images name it.
pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        other => other,
    }
}

/// In thousandths of a core, and in bytes.
pub(crate) fn capacity() -> (u32, u64) {
    let (cores, system) = (std::thread::available_parallelism().map_or(1, usize::from), rustix::system::sysinfo());
    (cores as u32 * 1000, system.totalram.saturating_mul(system.mem_unit.into()))
}

/// The TCP sockets that listen in the network namespace of `pid`.
pub(crate) fn listeners(pid: u32) -> impl Iterator<Item = SocketAddr> {
    sockets(pid, "tcp", LISTEN).into_iter().flatten().take(8)
}

/// Whether a datagram to `address` finds a socket there. `None` if that can't be seen from here.
pub(crate) fn takes_datagrams(pid: u32, address: SocketAddr) -> Option<bool> {
    let takes = |bound: &SocketAddr| {
        bound.port() == address.port() && (bound.ip().is_unspecified() || bound.ip().to_canonical() == address.ip())
    };
    Some(sockets(pid, "udp", UNCONNECTED)?.iter().any(takes))
}

fn sockets(pid: u32, table: &str, state: &str) -> Option<Vec<SocketAddr>> {
    let parse = |line: &str| {
        let mut columns = line.split_whitespace();
        let (ip, port) = columns.nth(1).filter(|_| columns.nth(1) == Some(state))?.split_once(':')?;
        let words = (0..ip.len() / 8)
            .map(|index| Some(u32::from_str_radix(ip.get(index * 8..index * 8 + 8)?, 16).ok()?.to_ne_bytes()));
        let bytes = words.collect::<Option<Vec<_>>>()?.concat();
        let ip = <[u8; 4]>::try_from(&bytes[..])
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from))
            .ok()?;
        Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?)).filter(|_| ip != IpAddr::from(ENGINE_RESOLVER))
    };
    let read = |family| fs::read_to_string(format!("/proc/{pid}/net/{table}{family}"));
    Some((read("").ok()? + &read("6").unwrap_or_default()).lines().filter_map(parse).collect())
}

/// By a signal.
pub(crate) fn is_paused(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .is_ok_and(|stat| stat.rsplit_once(')').is_some_and(|it| it.1.starts_with(" T")))
}

/// The fields of `/proc/PID/stat` from the third on, which follow the name.
fn stat(pid: &str) -> Option<Vec<u64>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.split_whitespace().map(|field| field.parse().unwrap_or(0)).collect())
}

/// Tells a process from any other that has had its id, or will.
pub(crate) fn birthmark(pid: u32) -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Some(format!("{pid} {} {}", stat(&pid.to_string())?.get(19)?, boot.trim()))
}

/// Each process of a group, with what it and its ended children have used.
fn members(group: u32) -> impl Iterator<Item = (u32, Usage)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = stat(&pid.to_string()).filter(|stat| stat.len() > 21 && stat[2] == u64::from(group))?;
        let memory_bytes = stat[21] * rustix::param::page_size() as u64;
        Some((pid, Usage { cpu_ns: nanoseconds(stat[11..15].iter().sum()), memory_bytes }))
    })
}

fn nanoseconds(ticks: u64) -> u64 {
    ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second())
}

pub(crate) fn group_usage(group: u32) -> Option<Usage> {
    let add = |a: Usage, b: Usage| Usage { cpu_ns: a.cpu_ns + b.cpu_ns, memory_bytes: a.memory_bytes + b.memory_bytes };
    members(group).map(|(_, usage)| usage).reduce(add)
}

pub(crate) fn group_processes(group: u32) -> Vec<Process> {
    let describe = |(pid, Usage { cpu_ns, memory_bytes })| {
        let words = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let command = String::from_utf8_lossy(&words).trim_end_matches('\0').replace('\0', " ");
        let user = fs::metadata(format!("/proc/{pid}")).ok()?.uid().to_string();
        Some(Process { pid, user, cpu_seconds: cpu_ns / 1_000_000_000, memory_bytes, command, ..Process::default() })
    };
    members(group).filter_map(describe).collect()
}

/// Memory that the kernel could hand out at once counts as free.
pub(crate) fn machine_usage() -> Option<Usage> {
    let (stat, memory) = (fs::read_to_string("/proc/stat").ok()?, fs::read_to_string("/proc/meminfo").ok()?);
    let ticks: Vec<u64> = stat.lines().next()?.split_whitespace().filter_map(|field| field.parse().ok()).collect();
    let [user, nice, system, _idle, _waiting, irq, soft_irq, ..] = ticks[..] else { return None };
    let kib =
        |name| memory.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
    let memory_bytes = kib("MemTotal:")?.saturating_sub(kib("MemAvailable:")?) << 10;
    Some(Usage { cpu_ns: nanoseconds(user + nice + system + irq + soft_irq), memory_bytes })
}

/// Drops the container's caches, and swaps the rest out if there is swap. It blocks until that is done.
///
/// Only under cgroup v2. The first version has just `memory.force_empty`, which is meant for a group that is about to
/// be removed.
pub(crate) fn reclaim(pid: u32, container: &str) -> Option<()> {
    let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    // The engine's process ids may not be this machine's.
    let path = groups.lines().find_map(|line| line.strip_prefix("0::")).filter(|path| path.contains(container))?;
    let amount = fs::read(format!("/sys/fs/cgroup{path}/memory.current")).ok()?;
    // It fails wherever not all could be had, which is nearly always.
    fs::write(format!("/sys/fs/cgroup{path}/memory.reclaim"), amount).ok()
}
