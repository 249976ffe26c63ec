//! An app's upstreams, and the choice of one for a request.

mod affinity;
mod ask;
mod budget;
mod fence;
mod health;
mod instances;
mod names;
mod peer;
mod standing;
mod tend;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::time::Instant;
use zarpa_proto::gate::Closure;
use zarpa_proto::upstream::Upstream;
use zarpa_proto::v1::{self, UpstreamStatus};

pub(crate) use self::ask::ask;
use self::budget::Budget;
use self::health::{Check, Verdict};
pub(crate) use self::instances::CANARY;
use self::peer::Target;
pub(crate) use self::peer::{Address, Peer, Peers, Transport};
pub(crate) use self::upkeep::{Nodes, Upkeep};
use crate::answer::Refusal;
use crate::observe::Traffic;
use crate::policy::Policy;

pub(crate) struct App {
    pub(crate) spec: v1::App,
    pub(crate) policy: Option<Arc<Policy>>,
    /// What another node's gateway knows it by.
    pub(crate) name: Box<str>,
    /// The instances of a release that is on trial, and the percentage of requests that they get.
    pub(crate) canary: Option<(u32, Arc<App>)>,
    /// Requests that wait for it to wake. Passed from each version to the next.
    pub(crate) parked: Arc<AtomicUsize>,
    /// Where it has instances both here and elsewhere: the requests in flight that one here takes by preference.
    home_limit: Option<usize>,
    /// One for each of its upstreams or instances.
    sources: Box<[Source]>,
    roster: ArcSwap<Roster>,
    roster_changed: Notify,
    pub(crate) budget: Budget,
    /// Passed from each version of the app to the next.
    pub(crate) traffic: Arc<Traffic>,
}

#[derive(PartialEq, Eq)]
struct Source {
    /// The upstream as it was written, or the instance.
    label: String,
    /// The node that dials it; empty if that is this one.
    node: String,
    /// Absent for an instance on this node, and if the other node can't be reached at all.
    target: Option<Target>,
}

impl Source {
    fn is_name(&self) -> bool {
        matches!(self.target, Some(Target { upstream: Upstream::Name(..), .. }))
    }

    fn out_of_reach(&self) -> Unresolved {
        Unresolved::Failed(format!("node {} has left the cluster, or has no API port", self.node))
    }
}

/// The addresses that an app's upstreams stand for now.
#[derive(Clone, Default)]
struct Roster {
    members: Vec<Member>,
    /// The names that have no address, by their index among the upstreams.
    unresolved: BTreeMap<usize, Unresolved>,
}

#[derive(Clone, PartialEq, Eq)]
enum Unresolved {
    NotYet,
    Failed(String),
}

#[derive(Clone)]
struct Member {
    /// Its index among the app's upstreams. A name gives one member for each of its addresses.
    upstream: usize,
    peer: Arc<Peer>,
    check: Option<Arc<Check>>,
}

/// A request goes to a member of the best rank that there is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Good,
    Unchecked,
    /// Still better than refusing the request without trying.
    Ejected,
    /// Its gate says why it can't be had.
    Barred,
}

impl Member {
    fn load(&self) -> usize {
        self.peer.in_flight.load(Relaxed)
    }

    fn closure(&self) -> Option<Closure> {
        self.peer.gate()?.closure()
    }

    /// `None` while it fails its health check.
    fn rank(&self, now: Instant) -> Option<Rank> {
        match self.closure() {
            Some(Closure::Barred(_)) => return Some(Rank::Barred),
            Some(Closure::Restarting) => return Some(Rank::Unchecked),
            _ => {}
        }
        match self.check.as_ref().map_or(Verdict::Passing, |check| check.verdict()) {
            Verdict::Failing => None,
            _ if self.peer.standing.is_ejected(now) || self.peer.is_cut_off() => Some(Rank::Ejected),
            Verdict::Unknown => Some(Rank::Unchecked),
            Verdict::Passing => Some(Rank::Good),
        }
    }

    /// What is wrong with it, as far as is known.
    fn complaint(&self, now: Instant) -> Option<String> {
        if let Err(why) = self.peer.admit(None) {
            return Some(why);
        }
        match self.rank(now) {
            None => self.check.as_ref().map(|check| check.complaint()),
            Some(Rank::Ejected) if self.peer.is_cut_off() => Some("the mesh has no path to its node".to_owned()),
            Some(Rank::Ejected) => self.peer.standing.complaint(),
            Some(Rank::Barred) => Some("it is down: see `zctl ps`".to_owned()),
            // An ejection that has run out earns it another try, and proves nothing.
            Some(Rank::Good) if self.check.is_none() => self.peer.standing.complaint(),
            Some(Rank::Good | Rank::Unchecked) => None,
        }
    }
}

impl App {
    /// An instance on this node that is awake and has room, or else the less busy of two members drawn at random,
    /// leaving out the peers in `tried`. A request that came through the gateway is `local`, and stays here.
    pub(crate) fn pick(&self, tried: &[u64], local: bool, now: Instant) -> Result<Arc<Peer>, Refusal> {
        let roster = self.roster.load();
        let members = &roster.members;
        let rank = |member: &Member| {
            member.rank(now).filter(|_| !(tried.contains(&member.peer.id) || (local && member.peer.is_gateway)))
        };
        if let Some(limit) = self.home_limit {
            let is_awake = |member: &&Member| member.peer.gate().is_some_and(|gate| gate.is_open());
            let at_home = members.iter().filter(is_awake).filter(|member| rank(member) == Some(Rank::Good));
            if let Some(member) = at_home.min_by_key(|member| member.load()).filter(|member| member.load() < limit) {
                return Ok(member.peer.clone());
            }
        }
        let (first, second) = match draw_two(members).ok_or_else(|| self.why_empty())? {
            (first, second) if rank(first) == Some(Rank::Good) && rank(second) == Some(Rank::Good) => (first, second),
            _ => {
                let ranked: Vec<_> = members.iter().filter_map(|member| Some((rank(member)?, member))).collect();
                let best = ranked.iter().map(|(rank, _)| *rank).min();
                let candidates: Vec<_> = ranked.into_iter().filter(|(rank, _)| Some(*rank) == best).collect();
                draw_two(&candidates).map(|(first, second)| (first.1, second.1)).ok_or(Refusal::NoHealthyUpstream)?
            }
        };
        Ok(if second.load() < first.load() { second } else { first }.peer.clone())
    }

    /// Whether new work could still go to `peer`.
    pub(crate) fn still_has(&self, peer: &Peer, now: Instant) -> bool {
        let is_it = |member: &Member| {
            member.peer.id == peer.id && member.rank(now).is_some_and(|rank| rank < Rank::Barred) && !peer.is_cut_off()
        };
        self.roster.load().members.iter().any(is_it)
            || self.canary.as_ref().is_some_and(|(_, it)| it.still_has(peer, now))
    }

    fn why_empty(&self) -> Refusal {
        if self.sources.is_empty() {
            Refusal::Down("the app has no instance")
        } else if self.sources.iter().all(|source| source.target.is_none()) {
            Refusal::NoHealthyUpstream
        } else {
            Refusal::Unresolved
        }
    }

    /// Whether this node dials any of its upstreams.
    pub(crate) fn is_local(&self) -> bool {
        self.sources.iter().any(|source| source.node.is_empty())
    }

    /// Whether it reaches any upstream through one of these nodes.
    pub(crate) fn depends_on(&self, nodes: &[&str]) -> bool {
        self.sources.iter().any(|source| nodes.contains(&source.node.as_str()))
            || self.canary.as_ref().is_some_and(|(_, it)| it.depends_on(nodes))
    }

    /// Whether it has no address only because its names are still being looked up.
    pub(crate) fn is_resolving(&self) -> bool {
        let roster = self.roster.load();
        roster.members.is_empty() && roster.unresolved.values().any(|state| *state == Unresolved::NotYet)
    }

    pub(crate) async fn resolved(&self) {
        loop {
            let changed = self.roster_changed.notified();
            if !self.is_resolving() {
                return;
            }
            changed.await;
        }
    }

    /// One entry for each upstream as it was written. A name is healthy if any of its addresses is.
    pub(crate) fn status(&self) -> Vec<UpstreamStatus> {
        let (roster, now) = (self.roster.load(), Instant::now());
        let status = |(index, Source { label: address, .. }): (usize, &Source)| {
            let members = || roster.members.iter().filter(move |member| member.upstream == index);
            let complaint = match roster.unresolved.get(&index) {
                Some(Unresolved::NotYet) => Some("the name is being looked up".to_owned()),
                Some(Unresolved::Failed(why)) => Some(why.clone()),
                None => members().map(|member| member.complaint(now)).min().flatten(),
            };
            UpstreamStatus {
                app: self.spec.name.clone(),
                address: address.clone(),
                healthy: complaint.is_none(),
                reason: complaint.unwrap_or_default(),
                node: self.sources[index].node.clone(),
                resolved: members()
                    .filter(|member| !member.peer.is_gateway && member.peer.gate().is_none())
                    .map(|member| member.peer.address.to_string())
                    .filter(|it| it != address)
                    .collect(),
            }
        };
        self.sources
            .iter()
            .enumerate()
            .map(status)
            .chain(self.canary.iter().flat_map(|(_, canary)| canary.status()))
            .collect()
    }
}

/// Two different items where there are two; the only one twice where there is one.
fn draw_two<T>(items: &[T]) -> Option<(&T, &T)> {
    match items {
        [] => None,
        [only] => Some((only, only)),
        _ => {
            let first = fastrand::usize(..items.len());
            let second = (first + fastrand::usize(1..items.len())) % items.len();
            Some((&items[first], &items[second]))
        }
    }
}
