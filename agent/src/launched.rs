//! The processes that this node has launched: their ports, and what lets another process of the node find them.
//!
//! A successor inherits their output and takes them up. After a crash that has nowhere to go, so they are ended.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use zarpa_kernel::estate::Estate;

use crate::{Config, machine};

/// Holds a file for each process that runs.
const DIRECTORY: &str = "processes";
/// The instance and the port follow, and the descriptors are those of its output.
const HEIRLOOM: &str = "process ";

/// By instance.
#[derive(Default)]
pub(crate) struct Launched(Mutex<HashMap<u64, Entry>>);

#[derive(Default)]
struct Entry {
    /// Zero for none. It may not have bound it yet.
    port: u16,
    output: Vec<OwnedFd>,
}

pub(crate) struct Child {
    pub(crate) pid: u32,
    pub(crate) port: u16,
    pub(crate) output: Vec<OwnedFd>,
}

pub(crate) fn signal(group: u32, signal: Signal) {
    if let Some(group) = Pid::from_raw(group.cast_signed()) {
        let _ = kill_process_group(group, signal);
    }
}

pub(crate) fn address(port: u16) -> Option<SocketAddr> {
    (port > 0).then(|| (Ipv4Addr::LOCALHOST, port).into())
}

fn mark(config: &Config, instance: u64) -> PathBuf {
    config.directory.join(DIRECTORY).join(format!("{instance:016x}"))
}

/// `None` if that process has gone.
fn marked(path: &Path) -> Option<u32> {
    let mark = fs::read_to_string(path).ok()?;
    mark.split(' ').next()?.parse().ok().filter(|pid| machine::birthmark(*pid).as_ref() == Some(&mark))
}

/// Of an instance that is running.
pub(crate) fn group(config: &Config, instance: u64) -> Option<u32> {
    marked(&mark(config, instance))
}

fn end(mark: &Path) {
    marked(mark).into_iter().for_each(|pid| signal(pid, Signal::KILL));
    let _ = fs::remove_file(mark);
}

pub(crate) fn end_leftovers(config: &Config) {
    let names = config.estate.names();
    for file in fs::read_dir(config.directory.join(DIRECTORY)).into_iter().flatten().flatten() {
        let heirloom = format!("{HEIRLOOM}{} ", file.file_name().display());
        if !names.iter().any(|name| name.starts_with(&heirloom)) {
            end(&file.path());
        }
    }
}

/// Those that were inherited, and that no instance has taken up.
pub(crate) fn end_unclaimed(config: &Config) {
    for (name, _) in config.estate.take_all(HEIRLOOM) {
        end(&config.directory.join(DIRECTORY).join(name.split(' ').next().unwrap_or_default()));
    }
}

pub(crate) fn inherit(config: &Config, instance: u64) -> Option<Child> {
    let (port, output) = config.estate.take_all(&format!("{HEIRLOOM}{instance:016x} ")).pop()?;
    Some(Child { pid: marked(&mark(config, instance))?, port: port.parse().ok()?, output })
}

impl Launched {
    /// `wanted`, or else any that is free: an old release may still have it. It is to be added before the next is chosen.
    pub(crate) fn choose_port(&self, wanted: u16) -> io::Result<u16> {
        let free = |port| Some(TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?.local_addr().ok()?.port());
        let (all, mut candidates) = (self.0.lock(), [wanted].into_iter().chain([0; 100]).filter_map(free));
        candidates.find(|port| all.values().all(|it| it.port != *port)).ok_or(io::ErrorKind::AddrInUse.into())
    }

    pub(crate) fn add(&self, config: &Config, instance: u64, Child { pid, port, output }: Child) {
        let mark = mark(config, instance);
        let _ = fs::create_dir_all(mark.with_file_name(""))
            .and_then(|()| fs::write(&mark, machine::birthmark(pid).unwrap_or_default()));
        self.0.lock().insert(instance, Entry { port, output });
    }

    pub(crate) fn remove(&self, config: &Config, instance: u64) {
        self.0.lock().remove(&instance);
        let _ = fs::remove_file(mark(config, instance));
    }

    pub(crate) fn bequeath(&self, estate: &Estate) {
        for (instance, Entry { port, output }) in self.0.lock().drain() {
            estate.put(&format!("{HEIRLOOM}{instance:016x} {port}"), output);
        }
    }
}
