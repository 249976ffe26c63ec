//! One network for each project and environment, cut from a range of our own: the engine's pools hold only about 30.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{Ipam, IpamConfig, Network, NetworkCreateRequest};
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use zarpa_kernel::estate::Estate;
use zarpa_kernel::routes;
use zarpa_proto::certificate::{hex, sha256};

use super::labels;
use crate::names::{Environment, Station};
use crate::runtime::Failure;
use crate::{Config, Shared};

/// Room for 1,021 containers.
const PREFIX: u8 = 22;
const MAX_TRIES: usize = 20;
const MTU: &str = "com.docker.network.driver.mtu";

#[derive(Default)]
pub(super) struct Networks {
    /// A stopped container does not hold its network on the engine, so each instance holds it here.
    claims: Mutex<HashMap<String, (Weak<str>, Environment)>>,
    /// Held while networks are made or removed.
    stations: tokio::sync::Mutex<Stations>,
}

/// By network; `None` where one could not be opened.
type Stations = HashMap<String, Option<Station>>;

impl Networks {
    /// Its name. The network stays for as long as that is held.
    pub(super) fn claim(&self, config: &Config, project: &str, environment: &str) -> Arc<str> {
        let unique = hex(&sha256(format!("{} {project} {environment}", config.node_id).as_bytes())[..6]);
        let (name, mut claims) = (format!("zarpa-{project}-{environment}-{unique}"), self.claims.lock());
        let claim = claims.get(&name).and_then(|(claim, _)| claim.upgrade()).unwrap_or_else(|| name.as_str().into());
        claims
            .insert(name, (Arc::downgrade(&claim), Environment { project: project.into(), name: environment.into() }));
        claim
    }

    /// Returns the name servers for its containers, where those are not the usual ones.
    pub(super) async fn ensure(
        &self,
        docker: &Docker,
        shared: &Shared,
        name: &str,
    ) -> Result<Option<Vec<String>>, Failure> {
        let (mut stations, networks) = (self.stations.lock().await, docker.list_networks(None).await?);
        let subnet = match networks.iter().find(|network| network.name.as_deref() == Some(name)) {
            Some(network) => subnets(network).next(),
            None => {
                stations.remove(name);
                Some(Self::create(docker, &shared.config, name, &networks).await?)
            }
        };
        let station = self.staff(&mut stations, shared, name, subnet).await;
        Ok(shared.names.as_ref().zip(station).map(|(names, station)| names.servers(station)))
    }

    /// Opens the network's station if it has none, and returns its address.
    async fn staff(
        &self,
        stations: &mut Stations,
        shared: &Shared,
        name: &str,
        subnet: Option<Ipv4Net>,
    ) -> Option<Ipv4Addr> {
        if stations.get(name).is_none_or(Option::is_none) {
            let environment = self.claims.lock().get(name)?.1.clone();
            let opened = shared.names.as_ref()?.open(environment, subnet?, &shared.config.estate).await;
            if let (Err(error), false) = (&opened, stations.contains_key(name)) {
                tracing::warn!(
                    "containers on {name} get no internal names ({error}): run the node as root or with \
                     CAP_NET_ADMIN beside its engine, or pass --internal-names off"
                );
            }
            stations.insert(name.to_owned(), opened.ok());
        }
        stations.get(name)?.as_ref().map(|station| station.address)
    }

    async fn create(docker: &Docker, config: &Config, name: &str, networks: &[Network]) -> Result<Ipv4Net, Failure> {
        // The engine's MTU counts only for its own bridge.
        let bridge = networks.iter().find(|network| network.name.as_deref() == Some("bridge"));
        let options =
            bridge.and_then(|it| it.options.as_ref()?.get(MTU)).map(|mtu| [(MTU.to_owned(), mtu.clone())].into());
        for subnet in free_subnets(config.subnets, networks).into_iter().take(MAX_TRIES) {
            let ipam = Ipam {
                config: Some(vec![IpamConfig { subnet: Some(subnet.to_string()), ..IpamConfig::default() }]),
                ..Ipam::default()
            };
            let (name, labels) = (name.to_owned(), Some(labels::of_own(config, &[])));
            match docker
                .create_network(NetworkCreateRequest {
                    name,
                    ipam: Some(ipam),
                    options: options.clone(),
                    labels,
                    ..Default::default()
                })
                .await
            {
                // Another node on this engine was quicker.
                Err(Error::DockerResponseServerError { message, .. }) if message.contains("overlap") => {}
                created => return Ok(created.map(|_| subnet)?),
            }
        }
        Err(Failure::hopeless(
            "the app can't be started",
            format!("{} has no free subnet: pass a wider --app-subnets", config.subnets),
        ))
    }

    pub(super) async fn bequeath(&self, estate: &Estate) {
        self.stations
            .lock()
            .await
            .drain()
            .filter_map(|(_, station)| station)
            .for_each(|station| station.bequeath(estate));
    }

    /// Removes those that no instance has. Those that have outlasted a restart get their stations again.
    pub(super) async fn sweep(&self, docker: &Docker, shared: &Shared) {
        let mut stations = self.stations.lock().await;
        self.claims.lock().retain(|_, (claim, _)| claim.strong_count() > 0);
        stations.retain(|name, _| self.claims.lock().contains_key(name));
        for network in docker.list_networks(None).await.unwrap_or_default() {
            let subnet = subnets(&network).next();
            let name = network.name.unwrap_or_default();
            if self.claims.lock().contains_key(&name) {
                self.staff(&mut stations, shared, &name, subnet).await;
            } else if labels::is_made_by(&network.labels.unwrap_or_default(), &shared.config) {
                let _ = docker.remove_network(&name).await;
            }
        }
    }
}

fn subnets(network: &Network) -> impl Iterator<Item = Ipv4Net> {
    let configs = network.ipam.iter().filter_map(|ipam| ipam.config.as_ref()).flatten();
    configs.filter_map(|config| config.subnet.as_ref()?.parse().ok())
}

/// In random order. They overlap neither the engine's networks nor this machine's routes.
fn free_subnets(range: Ipv4Net, networks: &[Network]) -> Vec<Ipv4Net> {
    let routes = routes::local().into_iter().map(|(route, _)| route);
    let taken: Vec<_> = networks.iter().flat_map(subnets).chain(routes).collect();
    let subnets = range.subnets(PREFIX.max(range.prefix_len())).into_iter().flatten();
    let mut free: Vec<_> = subnets.filter(|subnet| !taken.iter().any(|other| routes::overlap(subnet, other))).collect();
    fastrand::shuffle(&mut free);
    free
}
