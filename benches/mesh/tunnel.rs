//! Two hosts on one cable, with a tunnel between them. Host 0 runs on core 0, and host 1 on core 1.

use anyhow::{Context, Result};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::namespace::{Namespace, Process, run};
use crate::support::wait_for;

const ZCTL: &str = env!("CARGO_BIN_EXE_zctl");
const ON_CABLE: [&str; 2] = ["198.18.0.1", "198.18.0.2"];
const IN_TUNNEL: [&str; 2] = ["198.19.0.1", "198.19.0.2"];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Kind {
    /// The cable alone
    Bare,
    Uring,
    Epoll,
    NoOffloads,
    Boringtun,
    Gotatun,
    WireguardGo,
}

pub(crate) struct Tunnel {
    pub(crate) kind: Kind,
    pub(crate) far_end: String,
    processes: Vec<Process>,
    pub(crate) hosts: [Namespace; 2],
    directory: TempDir,
}

impl Kind {
    /// Of another implementation, with its flags.
    pub(crate) fn program(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Boringtun => Some(("boringtun-cli", "--threads 1 --disable-drop-privileges")),
            Self::Gotatun => Some(("gotatun", "--verbosity error --disable-drop-privileges")),
            Self::WireguardGo => Some(("wireguard-go", "")),
            _ => None,
        }
    }
}

impl Tunnel {
    pub(crate) fn start(kind: Kind) -> Result<Self> {
        let host = |side| Namespace::new(format!("zb{:x}-{}{side}", std::process::id(), kind as u8));
        let hosts = [host('a').context("this benchmark needs root")?, host('b')?];
        hosts[0].wire("eth0", &hosts[1], "eth0")?;
        for (host, address) in hosts.iter().zip(ON_CABLE) {
            host.run(&format!("ip address add {address}/24 dev eth0"))?;
        }
        let mut tunnel =
            Self { kind, far_end: String::new(), processes: Vec::new(), hosts, directory: tempfile::tempdir()? };
        tunnel.far_end = match (kind, kind.program()) {
            (_, Some((program, flags))) => tunnel.start_other(program, flags)?,
            (Kind::Uring, _) => tunnel.start_nodes("--io uring")?,
            (Kind::Epoll, _) => tunnel.start_nodes("--io epoll")?,
            (Kind::NoOffloads, _) => tunnel.start_nodes("--io uring --mesh-offloads off")?,
            _ => ON_CABLE[1].to_owned(),
        };
        let ping = format!("ping -c 1 -W 1 {}", tunnel.far_end);
        wait_for("the tunnel", || tunnel.hosts[0].run(&ping).is_ok()).map(|()| tunnel)
    }

    /// Whole nodes, that form a cluster as any would.
    fn start_nodes(&mut self, flags: &str) -> Result<String> {
        let zctl = |side| format!("{ZCTL} --data-dir {}/{side}", self.directory.path().display());
        let mut join = String::new();
        for (side, host) in self.hosts.iter().enumerate() {
            let own = format!("--name n{side} --advertise {} --docker off {join} {flags}", ON_CABLE[side]);
            self.processes.push(host.spawn(&format!("taskset -c {side} {} serve {own}", zctl(side)))?);
            wait_for("a node to start", || run(&format!("{} status", zctl(side))).is_ok())?;
            join = format!("--join {}", run(&format!("{} nodes token", zctl(0)))?);
        }
        let peer = || serde_json::from_str::<serde_json::Value>(&run(&format!("{} mesh --json", zctl(0))).ok()?).ok();
        wait_for("a direct path", || peer().is_some_and(|peers| peers[0]["path"] == "direct"))?;
        peer().and_then(|peers| Some(peers[0]["mesh_ip"].as_str()?.to_owned())).context("the peer has gone")
    }

    fn start_other(&mut self, program: &str, flags: &str) -> Result<String> {
        let mut keys = Vec::new();
        for (side, host) in self.hosts.iter().enumerate() {
            let (device, file) = (&host.name, self.directory.path().join(side.to_string()));
            self.processes.push(host.spawn(&format!("taskset -c {side} {program} -f {flags} {device}"))?);
            std::fs::write(&file, run("wg genkey")?)?;
            let set = format!("wg set {device} listen-port 51820 private-key {}", file.display());
            wait_for(program, || host.run(&set).is_ok())?;
            let public = std::process::Command::new("wg").arg("pubkey").stdin(std::fs::File::open(file)?).output()?;
            keys.push(String::from_utf8(public.stdout)?.trim().to_owned());
        }
        for (side, other) in [(0, 1), (1, 0)] {
            let (device, own) = (&self.hosts[side].name, IN_TUNNEL[side]);
            self.hosts[side].run(&format!(
                "wg set {device} peer {} allowed-ips {}/32 endpoint {}:51820
                 ip address add {own}/24 dev {device}
                 ip link set {device} mtu 1420 up",
                keys[other], IN_TUNNEL[other], ON_CABLE[other]
            ))?;
        }
        Ok(IN_TUNNEL[1].to_owned())
    }

    pub(crate) fn title(&self) -> Result<String> {
        Ok(match (self.kind, self.kind.program()) {
            (_, Some((program, _))) => {
                run(&format!("{program} --version"))?.lines().next().unwrap_or(program).to_owned()
            }
            (Kind::Uring, _) => "Zarpa, io_uring".to_owned(),
            (Kind::Epoll, _) => "Zarpa, epoll".to_owned(),
            (Kind::NoOffloads, _) => "Zarpa, io_uring without offloads".to_owned(),
            _ => "None".to_owned(),
        })
    }
}
