//! Builds apps, and keeps their rosters true on a thread that takes no traffic.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use zarpa_proto::key::Key;
use zarpa_proto::upstream::{Upstream, UpstreamError};
use zarpa_proto::v1;

use super::names::{Lookup, Names};
use super::peer::{PeerError, Peers};
use super::{Address, App, Budget, Member, Roster, Unresolved, health};
use crate::observe::Traffic;
use crate::settings::Settings;
use crate::worker::local_runtime;

pub(crate) struct Upkeep {
    peers: Arc<Peers>,
    threads: usize,
    /// Each order replaces whatever is being done for that app.
    orders: mpsc::UnboundedSender<(Key, Option<Order>)>,
}

struct Order {
    app: Arc<App>,
    upstreams: Vec<Upstream>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum AppError {
    #[error(transparent)]
    Upstream(#[from] UpstreamError),
    #[error(transparent)]
    Peer(#[from] PeerError),
}

impl Upkeep {
    pub(crate) fn start(settings: &Settings) -> io::Result<Self> {
        let (orders, inbox) = mpsc::unbounded_channel();
        let peers = Arc::<Peers>::default();
        let (their_peers, servers) = (peers.clone(), settings.resolvers.clone());
        std::thread::Builder::new().name("upkeep".to_owned()).spawn(move || match local_runtime() {
            Ok(runtime) => runtime.block_on(follow(inbox, their_peers, Rc::new(Names::new(servers)))),
            Err(error) => tracing::error!("health checks and name look-ups can't start: {error}"),
        })?;
        Ok(Self { peers, threads: settings.threads.get(), orders })
    }

    /// The app that `spec` describes. It takes over all that still holds of its `previous` version:
    /// counters, resolved addresses and health.
    pub(crate) fn build(&self, spec: &v1::App, previous: Option<&App>) -> Result<Arc<App>, AppError> {
        let upstreams =
            spec.upstreams.iter().map(|text| Ok(Upstream::parse(text)?.0)).collect::<Result<Vec<_>, AppError>>()?;
        let before = previous.map(|app| (&app.spec, app.roster.load()));
        let mut roster = Roster::default();
        for (index, upstream) in upstreams.iter().enumerate() {
            let (mut old, mut same_check) = (Vec::new(), false);
            if let Some((old_spec, old_roster)) = &before {
                let same = |member: &&Member| old_spec.upstreams[member.upstream] == spec.upstreams[index];
                old.extend(old_roster.members.iter().filter(same).cloned());
                same_check = old_spec.health == spec.health;
            }
            let addresses = match upstream {
                Upstream::Ip(address) => vec![Address::Ip(*address)],
                Upstream::Unix(path) => vec![Address::Unix(path.clone())],
                Upstream::Name(..) => old.iter().map(|member| member.peer.address.clone()).collect(),
            };
            if addresses.is_empty() {
                roster.unresolved.insert(index, Unresolved::NotYet);
            }
            let old = if same_check { &old[..] } else { &[] };
            roster.members.extend(members(&self.peers, spec, (index, upstream), addresses, old)?);
        }
        let app = Arc::new(App {
            spec: spec.clone(),
            roster: ArcSwap::from_pointee(roster),
            roster_changed: Notify::new(),
            budget: Budget::default(),
            traffic: previous.map_or_else(|| Arc::new(Traffic::new(self.threads)), |app| app.traffic.clone()),
        });
        if spec.health.is_some() || upstreams.iter().any(|upstream| matches!(upstream, Upstream::Name(..))) {
            let _ = self.orders.send((spec.key(), Some(Order { app: app.clone(), upstreams })));
        } else if previous.is_some() {
            self.forget(spec.key());
        }
        Ok(app)
    }

    pub(crate) fn forget(&self, app: Key) {
        let _ = self.orders.send((app, None));
    }
}

/// The members for one upstream. Those among `old` keep what their checks have found.
fn members(
    peers: &Peers,
    spec: &v1::App,
    (index, upstream): (usize, &Upstream),
    addresses: Vec<Address>,
    old: &[Member],
) -> Result<Vec<Member>, PeerError> {
    let member = |address| {
        let peer = peers.get(spec, upstream, address)?;
        let known = old.iter().find(|member| member.peer.id == peer.id).and_then(|member| member.check.clone());
        Ok(Member { upstream: index, check: spec.health.is_some().then(|| known.unwrap_or_default()), peer })
    };
    addresses.into_iter().map(member).collect()
}

async fn follow(mut orders: mpsc::UnboundedReceiver<(Key, Option<Order>)>, peers: Arc<Peers>, names: Rc<Names>) {
    // Dropping a set ends its tasks.
    let mut running = HashMap::new();
    while let Some((key, order)) = orders.recv().await {
        let mut tasks = JoinSet::new();
        let Some(Order { app, upstreams }) = order else {
            running.remove(&key);
            continue;
        };
        for (index, upstream) in upstreams.into_iter().enumerate() {
            tasks.spawn_local(Tended { app: app.clone(), index, upstream, peers: peers.clone() }.run(names.clone()));
        }
        // Requests may be waiting for the old version's first look-up, which must still end.
        if let Some((old, mut tasks)) = running.insert(key, (app, tasks))
            && old.is_resolving()
        {
            tokio::task::spawn_local(async move {
                old.resolved().await;
                tasks.abort_all();
            });
        }
    }
}

/// One upstream of one app.
struct Tended {
    app: Arc<App>,
    index: usize,
    upstream: Upstream,
    peers: Arc<Peers>,
}

impl Tended {
    async fn run(self, names: Rc<Names>) {
        let mut probes = self.probe();
        let Upstream::Name(name, port) = &self.upstream else { return drop(probes.join_all().await) };
        loop {
            let (lookup, again) = names.lookup(name).await;
            if self.learn(name, *port, lookup) {
                probes.abort_all();
                probes = self.probe();
            }
            tokio::time::sleep_until(again).await;
        }
    }

    fn members(&self) -> Vec<Member> {
        self.app.roster.load().members.iter().filter(|member| member.upstream == self.index).cloned().collect()
    }

    fn probe(&self) -> JoinSet<()> {
        let mut probes = JoinSet::new();
        for member in self.members().into_iter().filter(|member| member.check.is_some()) {
            probes.spawn_local(health::watch(self.app.clone(), member));
        }
        probes
    }

    /// Returns whether the roster changed. Only this thread writes it.
    fn learn(&self, name: &str, port: u16, lookup: Lookup) -> bool {
        let old = self.members();
        let found = match lookup {
            Lookup::Found(ips) => {
                let addresses: Vec<_> = ips.into_iter().map(|ip| Address::Ip(SocketAddr::new(ip, port))).collect();
                if addresses.iter().eq(old.iter().map(|member| &member.peer.address)) {
                    return false;
                }
                members(&self.peers, &self.app.spec, (self.index, &self.upstream), addresses, &old)
                    .map_err(|error| error.to_string())
            }
            Lookup::Failed(_) if !old.is_empty() => return false,
            Lookup::Failed(why) => Err(format!("looking up {name} failed: {why}")),
            Lookup::Absent => Err(format!("{name} does not resolve")),
        };

        let mut roster = Roster::clone(&self.app.roster.load());
        roster.members.retain(|member| member.upstream != self.index);
        let before = roster.unresolved.remove(&self.index);
        match found {
            Ok(members) => roster.members.extend(members),
            Err(why) => {
                if !matches!(before, Some(Unresolved::Failed(_))) {
                    tracing::warn!("an upstream of app {} is unusable: {why}", self.app.spec.name);
                }
                roster.unresolved.insert(self.index, Unresolved::Failed(why));
            }
        }
        self.app.roster.store(Arc::new(roster));
        self.app.roster_changed.notify_waiters();
        true
    }
}
