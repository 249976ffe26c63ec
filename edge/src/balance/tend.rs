//! Keeps apps' rosters true, on a thread that takes no traffic.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use zarpa_proto::key::Key;
use zarpa_proto::upstream::Upstream;

use super::names::{Lookup, Names};
use super::peer::{Peers, Target};
use super::upkeep::members;
use super::{Address, App, Member, Roster, Unresolved, health};

/// An app, the path to ask it at, the host to ask about, and where the answer goes.
pub(super) type Question = (Arc<App>, Box<str>, String, oneshot::Sender<Result<bool, String>>);

pub(super) async fn put_questions(mut questions: mpsc::UnboundedReceiver<Question>) {
    while let Some((app, path, host, answer)) = questions.recv().await {
        tokio::task::spawn_local(async move { answer.send(super::ask(&app, &path, &host).await) });
    }
}

pub(super) async fn follow(
    mut orders: mpsc::UnboundedReceiver<(Key, Option<Arc<App>>)>,
    peers: Arc<Peers>,
    names: Rc<Names>,
) {
    // Dropping a set ends its tasks.
    let mut running = HashMap::new();
    while let Some((key, order)) = orders.recv().await {
        let mut tasks = JoinSet::new();
        let Some(app) = order else {
            running.remove(&key);
            continue;
        };
        for (index, target) in
            app.sources.iter().enumerate().filter_map(|(index, source)| Some((index, source.target.clone()?)))
        {
            tasks.spawn_local(Tended { app: app.clone(), index, target, peers: peers.clone() }.run(names.clone()));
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
    target: Target,
    peers: Arc<Peers>,
}

impl Tended {
    async fn run(self, names: Rc<Names>) {
        let mut probes = self.probe();
        let Upstream::Name(name, port) = &self.target.upstream else { return drop(probes.join_all().await) };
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
                members(&self.peers, &self.app.spec, (self.index, &self.target), addresses, &old)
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
