//! An app's upstreams, and the choice of one for a request.

mod budget;
mod health;
mod names;
mod peer;
mod standing;
mod upkeep;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::time::Instant;
use zarpa_proto::v1::{self, UpstreamStatus};

use self::budget::Budget;
use self::health::{Check, Verdict};
use self::peer::Target;
pub(crate) use self::peer::{Address, Peer, Transport};
pub(crate) use self::upkeep::{Nodes, Upkeep};
use crate::answer::Refusal;
use crate::observe::Traffic;

pub(crate) struct App {
    pub(crate) spec: v1::App,
    /// One for each of its upstreams.
    sources: Box<[Source]>,
    roster: ArcSwap<Roster>,
    roster_changed: Notify,
    pub(crate) budget: Budget,
    /// Passed from each version of the app to the next.
    pub(crate) traffic: Arc<Traffic>,
}

#[derive(PartialEq, Eq)]
struct Source {
    /// The node that dials it; empty if that is this one.
    node: String,
    /// Absent if that node can't be reached at all.
    target: Option<Target>,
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
}

impl Member {
    /// `None` while it fails its health check.
    fn rank(&self, now: Instant) -> Option<Rank> {
        match self.check.as_ref().map_or(Verdict::Passing, |check| check.verdict()) {
            Verdict::Failing => None,
            _ if self.peer.standing.is_ejected(now) => Some(Rank::Ejected),
            Verdict::Unknown => Some(Rank::Unchecked),
            Verdict::Passing => Some(Rank::Good),
        }
    }

    /// Why it gets no traffic, if it gets none.
    fn complaint(&self, now: Instant) -> Option<String> {
        match self.rank(now) {
            None => self.check.as_ref().map(|check| check.complaint()),
            Some(Rank::Ejected) => Some(self.peer.standing.complaint()),
            Some(Rank::Good | Rank::Unchecked) => None,
        }
    }
}

impl App {
    /// The less busy of two members drawn at random, leaving out the peers in `tried`. A request
    /// that came through the gateway is `local`, and is never passed to another.
    pub(crate) fn pick(&self, tried: &[u64], local: bool, now: Instant) -> Result<Arc<Peer>, Refusal> {
        let roster = self.roster.load();
        let members = &roster.members;
        let rank = |member: &Member| {
            member.rank(now).filter(|_| !(tried.contains(&member.peer.id) || (local && member.peer.is_gateway)))
        };
        let (first, second) = match draw_two(members).ok_or_else(|| self.why_empty())? {
            (first, second) if rank(first) == Some(Rank::Good) && rank(second) == Some(Rank::Good) => (first, second),
            _ => {
                let ranked: Vec<_> = members.iter().filter_map(|member| Some((rank(member)?, member))).collect();
                let best = ranked.iter().map(|(rank, _)| *rank).min();
                let candidates: Vec<_> = ranked.into_iter().filter(|(rank, _)| Some(*rank) == best).collect();
                draw_two(&candidates).map(|(first, second)| (first.1, second.1)).ok_or(Refusal::NoHealthyUpstream)?
            }
        };
        let load = |member: &Member| member.peer.in_flight.load(Relaxed);
        Ok(if load(second) < load(first) { second } else { first }.peer.clone())
    }

    fn why_empty(&self) -> Refusal {
        if self.sources.iter().all(|source| source.target.is_none()) {
            Refusal::NoHealthyUpstream
        } else {
            Refusal::Unresolved
        }
    }

    /// Whether it reaches any upstream through one of these nodes.
    pub(crate) fn depends_on(&self, nodes: &[&str]) -> bool {
        self.sources.iter().any(|source| nodes.contains(&source.node.as_str()))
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
        let status = |(index, address): (usize, &String)| {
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
                    .filter(|member| !member.peer.is_gateway)
                    .map(|member| member.peer.address.to_string())
                    .filter(|it| it != address)
                    .collect(),
            }
        };
        self.spec.upstreams.iter().enumerate().map(status).collect()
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
