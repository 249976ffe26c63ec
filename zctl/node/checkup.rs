//! What `zctl doctor` finds out about one machine, whether or not a node runs on it.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use zarpa_kernel::{files, process, ring};
use zarpa_proto::v1::Diagnosis;

use super::listen;

/// Each client and each connection to an upstream takes one.
const FILES: u64 = 65_536;
const BACKLOG: u64 = 1024;
const DISK_PERCENT: u32 = 90;

pub(crate) fn machine(directory: &Path) -> Vec<Diagnosis> {
    vec![open_files(), backlog(), disk(directory), clock(), io_uring()]
}

fn open_files() -> Diagnosis {
    match getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) {
        limit @ FILES.. => Diagnosis::ok("limits", format!("it may open {limit} files")),
        limit => Diagnosis::warning(
            "limits",
            format!("it may open only {limit} files"),
            "set LimitNOFILE=1048576 in its systemd unit, or raise `ulimit -Hn`",
        ),
    }
}

fn backlog() -> Diagnosis {
    match std::fs::read_to_string("/proc/sys/net/core/somaxconn").ok().and_then(|text| text.trim().parse().ok()) {
        Some(length @ ..BACKLOG) => Diagnosis::warning(
            "limits",
            format!("only {length} connections can wait to be accepted"),
            "run `sysctl -w net.core.somaxconn=4096`",
        ),
        _ => Diagnosis::ok("limits", "a burst of connections can wait to be accepted"),
    }
}

fn disk(directory: &Path) -> Diagnosis {
    let existing = directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let (percent, fix) = (files::percent_used(existing), "free some space, or move --data-dir");
    let detail = format!("that of {} is {percent}% full", directory.display());
    match percent {
        _ if !files::has_room(existing, 0) => Diagnosis::error("disk", detail + ", and takes no more changes", fix),
        DISK_PERCENT.. => Diagnosis::warning("disk", detail, fix),
        _ => Diagnosis::ok("disk", detail),
    }
}

fn clock() -> Diagnosis {
    match process::is_clock_kept() {
        true => Diagnosis::ok("clock", "it is kept in time"),
        false => Diagnosis::warning("clock", "nothing keeps it in time", "run an NTP client, such as chrony"),
    }
}

fn io_uring() -> Diagnosis {
    match ring::probe() {
        Ok(()) => Diagnosis::ok("io_uring", "it works"),
        Err(error) => Diagnosis::warning(
            "io_uring",
            format!("it can't be had ({error}), so the slower epoll is used"),
            "run Linux 6.0 or later, with kernel.io_uring_disabled=0 and no seccomp filter against it",
        ),
    }
}

pub(crate) fn tun() -> Diagnosis {
    use rustix::thread::{CapabilitySet, capabilities};
    let is_entitled = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_ADMIN));
    match File::options().read(true).write(true).open("/dev/net/tun") {
        Ok(_) if is_entitled => Diagnosis::ok("tun", "the mesh can make its device"),
        Ok(_) => Diagnosis::warning(
            "tun",
            "the mesh may not make its device",
            "run as root or with CAP_NET_ADMIN, or pass --mesh off",
        ),
        Err(error) => Diagnosis::warning(
            "tun",
            format!("/dev/net/tun can't be opened: {error}"),
            "run `modprobe tun`, give a container that device, or pass --mesh off",
        ),
    }
}

pub(crate) fn docker(url: Option<&str>, answers: bool) -> Diagnosis {
    match url {
        None => Diagnosis::ok("docker", "it is off"),
        Some(url) if answers => Diagnosis::ok("docker", format!("the engine answers at {url}")),
        Some(url) => Diagnosis::warning(
            "docker",
            format!("no engine answers at {url}, so no image can run here"),
            "start Docker and let this user open its socket, or pass --docker off",
        ),
    }
}

/// For a node that has yet to start.
pub(crate) fn port(flag: &str, address: SocketAddr) -> Diagnosis {
    match listen::tcp(flag, Some(address), 1).map_err(|error| error.to_string()) {
        Ok(_) => Diagnosis::ok("ports", format!("{address} is free for --{flag}")),
        Err(complaint) => {
            let (detail, fix) = complaint.split_once("; ").unwrap_or((&complaint, "pass another address"));
            Diagnosis::error("ports", detail, fix)
        }
    }
}
