//! An app whose upstreams are its instances: behind their gates on this node, and behind gateways on others.

use std::sync::Arc;

use zarpa_proto::gate::Closure;
use zarpa_proto::upstream::Upstream;
use zarpa_proto::v1::{self, Deployment, Duty};

use super::upkeep::{AppError, members};
use super::{Address, App, Member, Nodes, Peer, Roster, Source, Unresolved, Upkeep};

/// Ends the name by which gateways know an app's canary.
pub(crate) const CANARY: &str = "+canary";

/// For an app that names no concurrency of its own.
const HOME_LIMIT: usize = 8;

pub(super) fn home_limit(spec: &v1::App, sources: &[Source], roster: &Roster) -> Option<usize> {
    let is_here = roster.members.iter().any(|member| member.peer.gate().is_some());
    let wanted = spec.replicas.as_ref().map(|it| it.concurrency as usize).filter(|wanted| *wanted > 0);
    (is_here && sources.iter().any(|source| !source.node.is_empty())).then(|| wanted.unwrap_or(HOME_LIMIT))
}

impl Upkeep {
    /// The agent checks the health of instances, so nothing here does.
    pub(crate) fn build_managed(
        &self,
        spec: &v1::App,
        deployment: &Deployment,
        previous: Option<&App>,
        nodes: &Nodes,
    ) -> Result<Arc<App>, AppError> {
        let mut app = self.with_duty(spec, deployment, Duty::Serving, previous, nodes)?;
        let mut canary = self.with_duty(spec, deployment, Duty::Canary, previous, nodes)?;
        (canary.name, canary.traffic, canary.parked) =
            (format!("{}{CANARY}", app.name).into(), app.traffic.clone(), app.parked.clone());
        let canary = Arc::new(canary);
        self.tend(&canary);
        let share = deployment.rollout.as_ref().map_or(0, |rollout| rollout.canary);
        app.canary = Some((share, canary)).filter(|(_, canary)| !canary.sources.is_empty());
        let app = Arc::new(app);
        self.tend(&app);
        Ok(app)
    }

    fn with_duty(
        &self,
        spec: &v1::App,
        deployment: &Deployment,
        duty: Duty,
        previous: Option<&App>,
        nodes: &Nodes,
    ) -> Result<App, AppError> {
        let (mut sources, mut roster) = (Vec::new(), Roster::default());
        for (index, instance) in deployment.instances.iter().filter(|it| it.duty() == duty).enumerate() {
            let mut source =
                Source { label: format!("instance {:016x}", instance.id), node: String::new(), target: None };
            if self.own.as_ref().is_none_or(|own| *own == instance.node) {
                let peer = self.peers.behind(self.gates.get(instance.id), instance.protocol())?;
                roster.members.push(Member { upstream: index, peer, check: None });
            } else {
                (source.node, source.target) = (instance.node.clone(), nodes.gateway(&instance.node));
                match &source.target {
                    Some(target @ super::Target { upstream: Upstream::Ip(address), .. }) => {
                        roster.members.extend(members(
                            &self.peers,
                            spec,
                            (index, target),
                            vec![Address::Ip(*address)],
                            &[],
                        )?);
                    }
                    Some(_) => drop(roster.unresolved.insert(index, Unresolved::NotYet)),
                    None => drop(roster.unresolved.insert(index, source.out_of_reach())),
                }
            }
            sources.push(source);
        }
        self.assemble(spec, sources, roster, previous)
    }
}

impl App {
    /// Itself or, for that one's share of requests, its canary.
    pub(crate) fn drawn(self: &Arc<Self>) -> &Arc<Self> {
        self.canary.as_ref().filter(|(share, _)| fastrand::u32(..100) < *share).map_or(self, |(_, canary)| canary)
    }

    /// In place of `peer`, whose gate is closed: an instance on this node that is awake, or else one
    /// that is waking. So a burst starts one, and a sleeper is woken only when the others are busy.
    pub(crate) fn stand_in_for(&self, peer: Arc<Peer>) -> Arc<Peer> {
        let roster = self.roster.load();
        let with = |closure| {
            roster.members.iter().find(|member| member.peer.gate().is_some_and(|gate| gate.closure() == closure))
        };
        if let Some(awake) = with(None) {
            if awake.peer.gate().is_some_and(|gate| gate.in_flight() > 0) {
                peer.gate().into_iter().for_each(|gate| gate.rouse());
            }
            return awake.peer.clone();
        }
        with(Some(Closure::Waking)).map_or(peer, |waking| waking.peer.clone())
    }

    /// Whether some other node runs it too.
    pub(crate) fn is_elsewhere_too(&self) -> bool {
        self.sources.iter().any(|source| !source.node.is_empty())
    }
}
