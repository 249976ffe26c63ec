//! Whether this machine is fit for `zctl serve`, for `zctl doctor` where no node runs.

use std::path::Path;

use clap::Args;
use zarpa_proto::v1::Diagnosis;

use super::{ListenerFlags, engine, parse_engine};
use crate::node::checkup;

#[derive(Args)]
pub(in crate::commands) struct Machine {
    /// The Docker engine, as for `zctl serve`
    #[arg(long, env = "ZARPA_DOCKER", value_name = "URL", value_parser = parse_engine)]
    docker: Option<String>,
    #[command(flatten)]
    listeners: ListenerFlags,
}

impl Machine {
    pub(in crate::commands) fn examine(self, directory: &Path) -> Vec<Diagnosis> {
        let docker = engine(self.docker);
        let answers =
            docker.as_deref().and_then(|url| url.split_once("://")).is_some_and(|(scheme, place)| match scheme {
                "unix" => std::os::unix::net::UnixStream::connect(place).is_ok(),
                _ => std::net::TcpStream::connect(place.trim_end_matches('/')).is_ok(),
            });
        let ports = self.listeners.ports().map(|(flag, address)| checkup::port(flag, address));
        let (docker, tun) = (checkup::docker(docker.as_deref(), answers), self.listeners.has_mesh().then(checkup::tun));
        ports.chain(checkup::machine(directory)).chain([docker]).chain(tun).collect()
    }
}
