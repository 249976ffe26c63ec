//! Puts a node together. A successor does the same, but its edge serves before the rest exists.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::runtime::Builder;
use zarpa_agent::{Agent, NamesConfig};
use zarpa_control::{Control, Credentials};
use zarpa_edge::{AccessLog, Edge, Listeners, Member};
use zarpa_proto::certificate::hex;

use super::handover::{LOCK, Lineage, Predecessor};
use super::listen::{self, Sockets};
use super::local::{Local, Preloaded, Setup};
use super::mesh::Wired;
use super::upgrade::Upgrades;
use super::{Config, ControlThreads, Node, admin};

/// A node's sockets, and their addresses by flag.
struct Bound {
    public: Listeners,
    metrics: Option<TcpListener>,
    api: Option<TcpListener>,
    addresses: BTreeMap<&'static str, SocketAddr>,
}

pub(super) async fn start(mut config: Config) -> Result<Node> {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let predecessor = Predecessor::greet(&mut config).await?;
    let mut lineage = Lineage::new(&config);
    let mut claim = match lineage.sockets.inherited.take(LOCK).pop() {
        Some(lock) => config.data_dir.share(lock),
        None => config.data_dir.claim()?,
    };
    config.data_dir.check_format()?;

    // Before joining, so that a port in use does not spend the token.
    let mut bound = Bound::open(&config, &lineage.sockets)?;
    let open_log =
        |path: &PathBuf| AccessLog::open(path).with_context(|| format!("can't open the access log {}", path.display()));
    let access_log = config.access_log.as_ref().map(open_log).transpose()?;
    let address = listen::advertised(bound.addresses.get("api").copied(), config.cluster.advertise.as_deref())?;
    let mut builder = Builder::new_multi_thread();
    let threads = ControlThreads(Some(builder.worker_threads(2).thread_name("control").enable_all().build()?));
    let credentials = config.credentials(&address).await?;
    bound.fit(&mut config, &credentials, &lineage.sockets)?;
    let edge = Arc::new(Edge::new(config.edge.clone(), access_log).context("can't start the edge")?);
    let mut public = Some(std::mem::take(&mut bound.public));
    let mut take_traffic = || public.take().map_or(Ok(()), |it| edge.serve(it)).context("can't start the edge threads");

    let (mut preloaded, mut succession) = (None, None);
    let needs_store = predecessor.as_ref().is_some_and(|it| it.offer.has_store);
    if let Some(predecessor) = predecessor {
        credentials.take_key(&predecessor.offer.data_key);
        let served = zarpa_control::read_served(config.data_dir.path(), &credentials)?;
        ensure!(
            served.revision >= predecessor.offer.revision,
            "the node's files lack some of what it serves, or can't be read"
        );
        edge.set_on_mesh(predecessor.offer.on_mesh);
        preloaded = Some((served.revision, edge.apply(&served)));
        predecessor.open_gates(&lineage);
        take_traffic()?;
        succession = Some(predecessor.await_release(&mut lineage, edge.clone()).await?);
    } else {
        edge.take_quic();
        claim.mark_format()?;
    }

    let socket = lineage.sockets.get("socket", || Ok(vec![listen::socket(&config.data_dir)?]))?.remove(0);
    let (name, addresses) = (credentials.node.name.clone(), bound.addresses.clone());
    let (file, directory) = (config.file.take(), config.data_dir.clone());
    let upgrades = Upgrades::new(lineage.binary.clone().filter(|_| config.takes_upgrades));
    let rest =
        Rest { upgrades, config, credentials, edge: edge.clone(), preloaded, bound, address, socket, needs_store };
    let started = threads.0.as_ref().context("there is no runtime")?.spawn(rest.start()).await?;
    match (&succession, &started) {
        (Some(succession), Ok(_)) => {
            claim.own();
            succession.complete().await;
        }
        (Some(succession), Err(_)) => succession.retreat(&edge).await,
        (None, _) => {}
    }
    let (control, local) = started?;
    // Clients of a node with nothing to serve yet wait in the backlog, and get no 404.
    control.has_state().await;
    if control.has_routes() {
        take_traffic()?;
    }
    if let Some(file) = file {
        file.follow(control.clone(), directory, succession.is_some()).await?;
    }
    take_traffic()?;
    control.set_ready();
    if succession.is_none() {
        let _ = sd_notify::notify(&[NotifyState::Ready]);
    }
    let bound: String = addresses.iter().map(|(flag, address)| format!(", {flag} on {address}")).collect();
    tracing::info!("node {name} is serving revision {}{bound}", edge.snapshot().revision());
    Ok(Node { control, addresses, local, threads, lineage, claim: Some(claim) })
}

impl Bound {
    fn open(config: &Config, sockets: &Sockets) -> Result<Self> {
        let (mut addresses, threads) = (BTreeMap::new(), config.edge.threads.get());
        let mut bind = |flag, address, copies| -> Result<_> {
            let sockets = sockets.get(flag, || listen::tcp(flag, address, copies))?;
            addresses.extend(sockets.first().map(TcpListener::local_addr).transpose()?.map(|bound| (flag, bound)));
            Ok(sockets)
        };
        let public = Listeners {
            http: bind("http", config.http, threads)?,
            https: bind("https", config.https, threads)?,
            http3: Vec::new(),
        };
        Ok(Self {
            public,
            metrics: bind("metrics", config.metrics, 1)?.pop(),
            api: bind("api", config.api, 1)?.pop(),
            addresses,
        })
    }

    /// Makes these and the edge's settings what the node's place in its cluster calls for.
    fn fit(&mut self, config: &mut Config, credentials: &Credentials, sockets: &Sockets) -> Result<()> {
        let (edge, Credentials { node, to_nodes, for_nodes, .. }) = (&mut config.edge, credentials);
        if let Some(port) = config.public_https_port.or(self.addresses.get("https").map(SocketAddr::port)) {
            edge.https_port = port;
        }
        if !node.ingress {
            self.public = Listeners::default();
            self.addresses.retain(|flag, _| !flag.starts_with("http"));
            sockets.copies.take_all("http");
        }
        if let Some(https) = self.addresses.get("https").filter(|_| config.http3) {
            self.public.http3 = sockets.get("http3", || Ok(listen::quic(*https, edge.threads.get())))?;
        }
        (edge.has_ingress, edge.offers_http3) = (node.ingress, !self.public.http3.is_empty());
        edge.member =
            Some(Member { name: node.name.clone(), to_nodes: to_nodes.clone(), for_nodes: for_nodes.clone() });
        Ok(())
    }
}

/// What it takes to start all but the edge.
struct Rest {
    config: Config,
    credentials: Credentials,
    edge: Arc<Edge>,
    preloaded: Option<Preloaded>,
    bound: Bound,
    /// Of the API port, as other nodes reach it.
    address: String,
    socket: UnixListener,
    needs_store: bool,
    upgrades: Upgrades,
}

impl Rest {
    /// On the control plane's runtime.
    async fn start(self) -> Result<(Arc<Control>, Local)> {
        let Self {
            config: Config { data_dir, apps, cluster, mesh, edge: settings, .. },
            credentials,
            edge,
            preloaded,
            bound,
            address,
            socket,
            needs_store,
            upgrades,
        } = self;
        let (directory, for_names, is_successor) = (data_dir.path(), edge.clone(), preloaded.is_some());
        let names = NamesConfig {
            resolvers: settings.resolvers,
            deliver: Box::new(move |stream, app| for_names.adopt_internal(stream, app)),
        };
        let setup =
            Setup { directory: directory.into(), docker: apps.docker.clone(), addresses: bound.addresses.clone() };
        let agent = zarpa_agent::Config {
            directory: directory.into(),
            node: credentials.node.name.clone(),
            node_id: credentials.node.id,
            cluster_id: hex(&credentials.fingerprint[..8]),
            docker: apps.docker,
            subnets: apps.subnets,
            commands: apps.commands,
            log_size: apps.log_size,
            gates: settings.gates,
            estate: settings.estate.clone(),
        };
        let agent = Agent::start(agent, apps.internal_names.then_some(names)).context("can't start the agent")?;
        if mesh.is_none() {
            zarpa_mesh::leave(directory);
        }
        let mesh = mesh.map(|mesh| Wired::new(&mesh, directory, &credentials, edge.clone(), settings.estate));
        let local = Local {
            edge,
            agent: agent.into(),
            mesh,
            preloaded: Mutex::new(preloaded).into(),
            upgrades: upgrades.into(),
            setup: setup.into(),
        };
        let settings = zarpa_control::Config {
            directory: directory.into(),
            address,
            listeners: bound
                .addresses
                .iter()
                .map(|(flag, address)| ((*flag).to_owned(), address.to_string()))
                .collect(),
            certificate_lifetime: cluster.certificate_lifetime,
            key_on_disk: cluster.key_on_disk,
            app_subnets: settings.app_subnets,
            max_audit_entries: cluster.max_audit_entries,
            max_events: cluster.max_events,
            max_event_age: cluster.max_event_age,
            ticket_key_rotation: cluster.ticket_key_rotation,
            list_refresh: cluster.list_refresh,
            dead_after: cluster.dead_after,
            stale_for: cluster.stale_for,
        };
        let control = Control::start(settings, credentials, local.clone()).await?;
        ensure!(control.has_store() || !needs_store, "it can't open the raft store, which the old process could");
        if is_successor {
            control.set_ready();
        }
        control.serve(
            tokio::net::UnixListener::from_std(socket)?,
            bound.api.map(tokio::net::TcpListener::from_std).transpose()?,
        )?;
        local.connect(&control);
        if let Some(listener) = bound.metrics {
            tokio::spawn(admin::serve(tokio::net::TcpListener::from_std(listener)?, local.clone(), control.clone()));
        }
        Ok((control, local))
    }
}
