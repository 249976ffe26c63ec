//! What a node is told when it starts.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ipnet::Ipv4Net;
use zarpa_agent::User;
use zarpa_control::{Credentials, Enrolment};
use zarpa_edge::Settings;

use super::{MeshConfig, WatchedFile};
use crate::data_dir::DataDir;

pub(crate) struct Config {
    pub(crate) data_dir: DataDir,
    pub(crate) name: Option<String>,
    pub(crate) http: Option<SocketAddr>,
    pub(crate) https: Option<SocketAddr>,
    pub(crate) http3: bool,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) api: Option<SocketAddr>,
    pub(crate) mesh: Option<MeshConfig>,
    pub(crate) cluster: ClusterConfig,
    pub(crate) public_https_port: Option<u16>,
    pub(crate) access_log: Option<PathBuf>,
    pub(crate) file: Option<WatchedFile>,
    pub(crate) edge: Settings,
    pub(crate) apps: AppsConfig,
    /// Whether it takes part in handovers.
    pub(crate) hands_over: bool,
    pub(crate) takes_upgrades: bool,
}

pub(crate) struct AppsConfig {
    pub(crate) docker: Option<String>,
    pub(crate) subnets: Ipv4Net,
    pub(crate) commands: Option<User>,
    pub(crate) log_size: u64,
    pub(crate) internal_names: bool,
}

pub(crate) struct ClusterConfig {
    pub(crate) join: Option<String>,
    pub(crate) advertise: Option<String>,
    pub(crate) certificate_lifetime: Duration,
    pub(crate) key_on_disk: bool,
    pub(crate) max_audit_entries: u64,
    pub(crate) max_events: u64,
    pub(crate) max_event_age: Duration,
    pub(crate) ticket_key_rotation: Duration,
    pub(crate) list_refresh: Duration,
    pub(crate) dead_after: Duration,
    pub(crate) stale_for: Duration,
}

impl Config {
    /// A node keeps the name that it was first started under.
    pub(super) async fn credentials(&self, address: &str) -> Result<Credentials> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = zarpa_proto::name::parse_node(self.name.as_ref().unwrap_or(&host))
            .context("can't name the node: pass --name")?;
        let (join_token, certificate_lifetime) = (self.cluster.join.as_deref(), self.cluster.certificate_lifetime);
        let enrolment =
            Enrolment { name: &name, address, join_token, certificate_lifetime, key_on_disk: self.cluster.key_on_disk };
        let credentials = zarpa_control::enrol(self.data_dir.path(), &enrolment).await?;
        let (directory, known) = (&self.data_dir, &credentials.node.name);
        if self.name.is_some() && *known != name {
            bail!(
                "the data directory {directory} belongs to node {known:?}, not {name:?}: drop --name, or pass another --data-dir"
            );
        }
        Ok(credentials)
    }
}
