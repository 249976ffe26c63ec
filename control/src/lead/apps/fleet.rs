//! The nodes as the leader knows them now, and the choice of one for an instance.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use zarpa_proto::key::Key;
use zarpa_proto::units::format_size;
use zarpa_proto::v1::{AgentReport, App, Deployment, Found, Instance, InstanceReport, Node, Pin, Volume, Workload};

use crate::lead::builds::is_reserved;
use crate::state::State;

/// The label that replicas are spread over first.
const REGION: &str = "region";
const NODES_NAMED: usize = 5;

#[derive(Default)]
pub(crate) struct Heard {
    pub(crate) is_live: bool,
    /// Silent for so long that its instances are replaced.
    pub(crate) is_dead: bool,
    pub(crate) revision: u64,
    pub(crate) agent: Option<Arc<AgentReport>>,
}

pub(super) struct Member {
    pub(super) node: Node,
    pub(super) heard: Heard,
    /// What each app has claimed on it: instances, thousandths of a core, and bytes.
    claims: BTreeMap<(String, u64), [u64; 3]>,
}

pub(super) struct Fleet {
    members: BTreeMap<String, Member>,
    state: State,
    /// The volumes that a command is at work on. Nothing may mount them.
    held: HashSet<Key>,
    /// Those that have been given a writer since `state`.
    pub(super) taken: HashSet<Key>,
}

/// One more instance of a release, which may not exist yet.
#[derive(Clone, Copy)]
pub(super) struct Need<'a> {
    pub(super) app: &'a App,
    pub(super) release: u64,
    pub(super) workload: &'a Workload,
    pub(super) pin: Option<&'a Pin>,
}

impl Member {
    /// Once it has looked for its engine.
    fn agent(&self) -> Option<&AgentReport> {
        self.heard.agent.as_deref().filter(|agent| self.heard.is_live && !agent.architecture.is_empty())
    }

    /// Why an instance of `app` must not stay on it.
    fn objection(&self, app: &App) -> Option<String> {
        let node = &self.node;
        let has = |label: &str, value: &String| match (node.labels.get(label), label) {
            (Some(own), _) => own == value,
            (None, "node") => node.name == *value,
            (None, "arch") => {
                self.heard.agent.as_ref().is_none_or(|it| [value.as_str(), ""].contains(&it.architecture.as_str()))
            }
            (None, _) => false,
        };
        if self.heard.is_dead {
            Some("is unreachable".to_owned())
        } else if node.drained {
            Some("is drained".to_owned())
        } else if !app.node.is_empty() && app.node != node.name {
            Some(format!("is not {}", app.node))
        } else if is_reserved(node, &app.project) {
            Some("builds for another project".to_owned())
        } else if !node.ingress && app.placement.is_empty() && app.node.is_empty() {
            Some("has no ingress, and runs only apps whose `placement` selects it".to_owned())
        } else {
            app.placement
                .iter()
                .find(|(label, value)| !has(label, value))
                .map(|(label, value)| format!("has no label {label}={value}"))
        }
    }

    /// Why it can't take one more.
    fn refusal(&self, need: Need<'_>, is_alone: bool, home: Option<&Volume>) -> Option<String> {
        let Need { app, release, workload, pin } = need;
        if let Some(volume) = home.filter(|it| it.node != self.node.name) {
            return Some(format!("does not have volume {}", volume.name));
        } else if let Some(objection) = self.objection(app) {
            return Some(objection);
        }
        let Some(agent) = self.agent() else { return Some("has not been heard from".to_owned()) };
        // The release that is being replaced does not count, or a full node could never deploy.
        let key = app.key();
        let others = self.claims.iter().filter(|((other, number), _)| other != key.as_str() || *number == release);
        let [cpu, memory] = [1, 2]
            .map(|index| if app.sleep.is_some() { 0 } else { others.clone().map(|(_, claim)| claim[index]).sum() });
        let (cpu, memory) =
            (u64::from(agent.cpu_millis).saturating_sub(cpu), agent.memory_bytes.saturating_sub(memory));
        Some(match pin {
            _ if self.node.cordoned && home.is_none() => "is cordoned".to_owned(),
            _ if workload.is_command() && !agent.commands => "runs without --allow-commands".to_owned(),
            _ if !workload.is_command() && !agent.docker => "has no Docker engine".to_owned(),
            _ if self.node.address.is_empty() && !is_alone && workload.port != Some(0) => {
                "has no API port for other nodes to reach it by".to_owned()
            }
            Some(pin) if !pin.architectures.is_empty() && !pin.architectures.contains(&agent.architecture) => {
                format!("is {}, and the image is for {}", agent.architecture, pin.architectures.join(" and "))
            }
            Some(pin) if !pin.holders.is_empty() && !pin.holders.contains(&self.node.name) => {
                "lacks the image, which is in no registry".to_owned()
            }
            _ if cpu < workload.cpu_millis.into() => format!("has only {} cores free", cpu as f64 / 1000.0),
            _ if memory < workload.memory_bytes => format!("has only {} of memory free", format_size(memory as usize)),
            _ => return None,
        })
    }
}

impl Fleet {
    pub(super) fn new(state: &State, held: HashSet<Key>, heard: impl Fn(&Node) -> Heard) -> Self {
        let member = |node: &Node| {
            (node.name.clone(), Member { node: node.clone(), heard: heard(node), claims: BTreeMap::new() })
        };
        let mut fleet =
            Self { members: state.nodes().map(member).collect(), state: state.clone(), held, taken: HashSet::new() };
        for deployment in state.deployments() {
            let key = deployment.app_key();
            for instance in deployment.instances.iter().filter(|it| it.duty().is_active()) {
                let workload = state.release(&key, instance.release).and_then(|it| it.workload.as_deref());
                if let Some((app, workload)) = state.app(&key).zip(workload) {
                    fleet.claim(&instance.node, Need { app, release: instance.release, workload, pin: None });
                }
            }
        }
        fleet
    }

    /// An app that sleeps claims nothing: many more of them fit than could all be awake.
    pub(super) fn claim(&mut self, node: &str, Need { app, release, workload, .. }: Need<'_>) {
        let Some(member) = self.members.get_mut(node) else { return };
        let (claim, is_awake) = (
            member.claims.entry((app.key().as_str().to_owned(), release)).or_default(),
            u64::from(app.sleep.is_none()),
        );
        *claim = [
            claim[0] + 1,
            claim[1] + is_awake * u64::from(workload.cpu_millis),
            claim[2] + is_awake * workload.memory_bytes,
        ];
    }

    pub(super) fn get(&self, node: &str) -> Option<&Member> {
        self.members.get(node)
    }

    pub(super) fn is_live(&self, node: &str) -> bool {
        self.get(node).is_some_and(|it| it.heard.is_live)
    }

    pub(super) fn is_dead(&self, node: &str) -> bool {
        self.get(node).is_none_or(|it| it.heard.is_dead)
    }

    /// One with volumes stays where they are, whatever becomes of its node.
    pub(super) fn may_stay(&self, instance: &Instance, app: &App) -> bool {
        self.get(&instance.node).is_some_and(|it| !instance.volumes.is_empty() || it.objection(app).is_none())
    }

    pub(super) fn is_held(&self, volume: &Volume) -> bool {
        volume.awaits_restore || self.held.contains(&volume.key())
    }

    pub(super) fn volumes(&self, Need { app, workload, .. }: Need<'_>) -> Result<Vec<Volume>, String> {
        let find = |name: &String| {
            let found = self.state.volume(&Key::volume(&app.project, &app.environment, name));
            found.cloned().ok_or_else(|| format!("its volume {name} has been removed"))
        };
        workload.volumes.keys().map(find).collect()
    }

    /// One of its volumes that is on a node, if any is. They must all be on the same.
    fn home(&self, need: Need<'_>) -> Result<Option<Volume>, String> {
        let placed: Vec<_> = self.volumes(need)?.into_iter().filter(|it| !it.node.is_empty()).collect();
        if let Some(Volume { name, failure, .. }) = placed.iter().find(|it| it.awaits_restore && !it.failure.is_empty())
        {
            return Err(format!("its volume {name} can't be restored: {failure}"));
        }
        match placed.iter().find(|it| it.node != placed[0].node) {
            Some(apart) => Err(format!(
                "its volumes {} and {} are on different nodes: `zctl volumes move` brings them together",
                placed[0].name, apart.name
            )),
            None => Ok(placed.into_iter().next()),
        }
    }

    /// Whether some node may yet turn out to fit.
    pub(super) fn is_uncertain(&self) -> bool {
        self.members.values().any(|it| !it.heard.is_dead && it.agent().is_none())
    }

    /// Whether some live node has yet to say if it has an engine.
    pub(super) fn is_looking(&self) -> bool {
        self.members.values().any(|it| it.heard.is_live && it.agent().is_none())
    }

    /// Whether every live edge serves `revision`.
    pub(super) fn all_serve(&self, revision: u64) -> bool {
        self.members.values().all(|it| !it.heard.is_live || it.heard.revision >= revision)
    }

    /// The last that its node said of it, however long ago.
    pub(super) fn last_word(&self, instance: &Instance) -> Option<&InstanceReport> {
        let reports = &self.get(&instance.node)?.heard.agent.as_ref()?.instances;
        reports.get(reports.binary_search_by_key(&instance.id, |it| it.id).ok()?)
    }

    /// What its node says of it now, since taking on its present duty.
    pub(super) fn report(&self, instance: &Instance) -> Option<&InstanceReport> {
        self.last_word(instance).filter(|it| it.revision == instance.revision && self.is_live(&instance.node))
    }

    pub(super) fn found(&self) -> impl Iterator<Item = (&str, &Found)> {
        self.members.iter().flat_map(|(name, member)| {
            member.agent().into_iter().flat_map(|agent| &agent.found).map(|found| (name.as_str(), found))
        })
    }

    pub(super) fn unlisted(&self) -> impl Iterator<Item = &str> {
        self.members
            .iter()
            .filter(|(_, member)| member.agent().is_none_or(|agent| !agent.docker))
            .map(|(name, _)| name.as_str())
    }

    /// Why `node` could not take it, even with its volumes there.
    pub(super) fn refusal(&self, node: &str, need: Need<'_>) -> Option<String> {
        self.get(node)?.refusal(need, self.members.len() == 1, None)
    }

    /// The nodes that could take it, the best first: by the fewest of its own in the region, then on the
    /// node, and then by the fewest of any app. An error says why each can't.
    pub(super) fn candidates(&self, need: Need<'_>, deployment: &Deployment) -> Result<Vec<&Member>, String> {
        let (mut fitting, mut refusals, home) = (Vec::new(), Vec::new(), self.home(need)?);
        for member in self.members.values() {
            match member.refusal(need, self.members.len() == 1, home.as_ref()) {
                None => fitting.push(member),
                Some(why) if home.as_ref().is_some_and(|it| it.node == member.node.name) => {
                    return Err(format!("its volumes are on {}, which {why}", member.node.name));
                }
                Some(why) => refusals.push(format!("{} {why}", member.node.name)),
            }
        }
        if fitting.is_empty() {
            let more = Some(refusals.len().saturating_sub(NODES_NAMED))
                .filter(|more| *more > 0)
                .map(|more| format!("; and {more} more"));
            refusals.truncate(NODES_NAMED);
            return Err(format!("no node can run it: {}{}", refusals.join("; "), more.unwrap_or_default()));
        }
        let (mut in_region, mut on_node) = (BTreeMap::new(), BTreeMap::new());
        let is_sibling =
            |it: &&Instance| it.release == need.release && it.duty().is_active() && self.may_stay(it, need.app);
        for node in deployment.instances.iter().filter(is_sibling).filter_map(|it| Some(&self.get(&it.node)?.node)) {
            *in_region.entry(node.labels.get(REGION)).or_insert(0) += 1;
            *on_node.entry(&node.name).or_insert(0) += 1;
        }
        let load = |member: &Member| member.claims.values().map(|claim| claim[0]).sum::<u64>();
        fitting.sort_by_cached_key(|it| {
            (in_region.get(&it.node.labels.get(REGION)).copied(), on_node.get(&it.node.name).copied(), load(it))
        });
        Ok(fitting)
    }
}
