//! Builds apps, and hands them to `tend`.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use arc_swap::ArcSwap;
use ipnet::Ipv4Net;
use tokio::sync::{Notify, mpsc, oneshot};
use zarpa_proto::gate::Gates;
use zarpa_proto::key::Key;
use zarpa_proto::upstream::{Upstream, UpstreamError};
use zarpa_proto::v1;

use super::names::Names;
use super::peer::{Gateway, PeerError, Peers, Target};
use super::tend::{Question, follow, put_questions};
use super::{Address, App, Budget, Member, Roster, Source, Unresolved, instances};
use crate::observe::Traffic;
use crate::policy::{Meters, Owner, Policy};
use crate::route::Alike;
use crate::settings::Settings;
use crate::worker::local_runtime;

pub(crate) struct Upkeep {
    pub(crate) peers: Arc<Peers>,
    pub(super) gates: Gates,
    pub(crate) meters: Arc<Meters>,
    pub(crate) alike: RefCell<Alike>,
    threads: usize,
    pub(crate) list_size: usize,
    /// The name of this node.
    pub(super) own: Option<String>,
    /// Each order replaces whatever is being done for that app.
    orders: mpsc::UnboundedSender<(Key, Option<Arc<App>>)>,
    questions: mpsc::UnboundedSender<Question>,
}

/// The nodes of the cluster.
#[derive(Clone, Default)]
pub(crate) struct Nodes {
    pub(crate) first: String,
    pub(crate) by_name: imbl::OrdMap<String, v1::Node>,
    /// The mesh's range, while this node is on it.
    pub(crate) mesh: Option<Ipv4Net>,
}

impl Nodes {
    pub(super) fn gateway(&self, name: &str) -> Option<Target> {
        let node = self.by_name.get(name)?;
        let on_mesh = self.mesh.and_then(|range| node.mesh_gateway(range)).map(Upstream::Ip);
        let gateway = Some(Gateway { node: node.id, detour: on_mesh.as_ref().map(|_| node.address.clone()) });
        Some(Target { upstream: on_mesh.or_else(|| Some(Upstream::parse(&node.address).ok()?.0))?, gateway })
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum AppError {
    #[error(transparent)]
    Upstream(#[from] UpstreamError),
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error("its policy can't be used: {0}")]
    Policy(String),
    #[error("the directory {0} can't be read on this node: {1}")]
    Directory(String, io::Error),
}

impl Upkeep {
    pub(crate) fn start(settings: &Settings) -> io::Result<Self> {
        let ((orders, inbox), (questions, asked)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let peers = Arc::new(Peers::new(settings));
        let (their_peers, servers) = (peers.clone(), settings.resolvers.clone());
        std::thread::Builder::new().name("upkeep".to_owned()).spawn(move || match local_runtime() {
            Ok(runtime) => {
                runtime.spawn_local(put_questions(asked));
                runtime.block_on(follow(inbox, their_peers, Rc::new(Names::new(servers))));
            }
            Err(error) => tracing::error!("health checks and name look-ups can't start: {error}"),
        })?;
        Ok(Self {
            peers,
            threads: settings.threads.get(),
            list_size: settings.limits.list_size,
            gates: settings.gates.clone(),
            meters: Arc::default(),
            alike: RefCell::default(),
            own: settings.member.as_ref().map(|member| member.name.clone()),
            orders,
            questions,
        })
    }

    /// The app that `spec` describes. It takes over all that still holds of its `previous` version:
    /// counters, resolved addresses and health.
    pub(crate) fn build(&self, spec: &v1::App, previous: Option<&App>, nodes: &Nodes) -> Result<Arc<App>, AppError> {
        let mut roster = Roster::default();
        let parsed =
            spec.upstreams.iter().map(|text| Upstream::parse(text).map(|(upstream, _)| (text.clone(), upstream)));
        // A directory is one node's, just as a socket is.
        let directory =
            spec.files.iter().map(|it| Ok((format!("files:{}", it.root), Upstream::Unix(it.root.clone().into()))));
        let sources =
            parsed.chain(directory).map(|it| it.map(|(label, upstream)| self.source(spec, label, upstream, nodes)));
        let sources = sources.collect::<Result<Vec<_>, _>>()?;
        let before = previous.map(|app| (app, app.roster.load()));
        for (index, source) in sources.iter().enumerate() {
            let Some(target) = &source.target else {
                roster.unresolved.insert(index, source.out_of_reach());
                continue;
            };
            let (mut old, mut same_check) = (Vec::new(), false);
            if let Some((old_app, old_roster)) = &before {
                old.extend(
                    old_roster.members.iter().filter(|member| old_app.sources[member.upstream] == *source).cloned(),
                );
                old.dedup_by_key(|member| member.peer.id);
                same_check = old_app.spec.health == spec.health;
            }
            let addresses = match &target.upstream {
                Upstream::Ip(address) => vec![Address::Ip(*address)],
                Upstream::Unix(path) => match spec.files.as_deref() {
                    Some(files) => {
                        std::fs::read_dir(path).map_err(|error| AppError::Directory(files.root.clone(), error))?;
                        vec![Address::Files(files.clone().into())]
                    }
                    None => vec![Address::Unix(path.clone())],
                },
                Upstream::Name(..) => old.iter().map(|member| member.peer.address.clone()).collect(),
            };
            if addresses.is_empty() {
                roster.unresolved.insert(index, Unresolved::NotYet);
            }
            let old = if same_check { &old[..] } else { &[] };
            roster.members.extend(members(&self.peers, spec, (index, target), addresses, old)?);
        }
        let has_names = sources.iter().any(Source::is_name);
        let app = Arc::new(self.assemble(spec, sources, roster, previous)?);
        if spec.health.is_some() || has_names {
            let _ = self.orders.send((spec.key(), Some(app.clone())));
        } else if previous.is_some() {
            self.forget(spec.key());
        }
        Ok(app)
    }

    pub(super) fn assemble(
        &self,
        spec: &v1::App,
        sources: Vec<Source>,
        roster: Roster,
        previous: Option<&App>,
    ) -> Result<App, AppError> {
        let owner = Owner { key: spec.key(), project: &spec.project, environment: &spec.environment };
        let policy = match previous.filter(|app| app.spec.policy == spec.policy) {
            Some(app) => app.policy.clone(),
            None => spec
                .policy
                .as_ref()
                .map(|it| Policy::new(it, &owner, &self.meters))
                .transpose()
                .map_err(AppError::Policy)?,
        };
        Ok(App {
            policy,
            spec: spec.clone(),
            name: spec.key().as_str().into(),
            canary: None,
            home_limit: instances::home_limit(spec, &sources, &roster),
            parked: previous.map(|app| app.parked.clone()).unwrap_or_default(),
            sources: sources.into(),
            roster: ArcSwap::from_pointee(roster),
            roster_changed: Notify::new(),
            budget: Budget::default(),
            traffic: previous.map_or_else(|| Arc::new(Traffic::new(self.threads)), |app| app.traffic.clone()),
        })
    }

    /// How this node reaches an upstream: by itself, or through the gateway of the node that dials it.
    fn source(&self, spec: &v1::App, label: String, upstream: Upstream, nodes: &Nodes) -> Source {
        let other =
            spec.dialler(&upstream, &nodes.first).filter(|node| self.own.as_ref().is_some_and(|own| own != node));
        let Some(name) = other else {
            return Source { label, node: String::new(), target: Some(Target { upstream, gateway: None }) };
        };
        Source { label, node: name.to_owned(), target: nodes.gateway(name) }
    }

    pub(crate) fn ask(&self, app: Arc<App>, path: Box<str>, host: &str) -> oneshot::Receiver<Result<bool, String>> {
        let (answer, receiver) = oneshot::channel();
        let _ = self.questions.send((app, path, host.to_owned(), answer));
        receiver
    }

    /// Has the names of its gateways looked up, if they have any.
    pub(super) fn tend(&self, app: &Arc<App>) {
        let has_names = app.sources.iter().any(Source::is_name);
        let _ = self.orders.send((Key::from(&*app.name), has_names.then(|| app.clone())));
    }

    pub(crate) fn forget(&self, app: Key) {
        let _ = self.orders.send((app, None));
    }
}

/// The members for one upstream. Those among `old` keep what their checks have found.
/// A gateway is not checked: its own node checks the upstreams behind it.
pub(super) fn members(
    peers: &Peers,
    spec: &v1::App,
    (index, target): (usize, &Target),
    addresses: Vec<Address>,
    old: &[Member],
) -> Result<Vec<Member>, PeerError> {
    let member = |address| {
        let peer = peers.get(spec, target, address)?;
        let known = old.iter().find(|member| member.peer.id == peer.id).and_then(|member| member.check.clone());
        Ok(Member {
            upstream: index,
            check: (spec.health.is_some() && !peer.is_gateway).then(|| known.unwrap_or_default()),
            peer,
        })
    };
    addresses.into_iter().map(member).collect()
}
