//! Seeded runs of deploys, commands and lost nodes, with agents that are slow to act, held against a rollout's invariants.

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    AgentReport, App, Condition, Delta, Deployment, Duty, Instance, InstanceReport, Manifest, Node, Pin, Replicas,
    Workload,
};

use super::fleet::{Fleet, Heard};
use super::reconcile::Planner;
use crate::plan::{self, Author, Command, Proposal};
use crate::state::State;

const NODES: [&str; 3] = ["n1", "n2", "n3"];

#[derive(Default)]
struct World {
    state: State,
    now: u64,
    /// What the nodes have last said, by instance.
    reports: BTreeMap<u64, (String, InstanceReport)>,
    dead: Option<&'static str>,
}

fn key() -> Key {
    Key::app("default", "production", "web")
}

impl World {
    fn commit(&mut self, put: Vec<Kind>, removed: &[Key]) {
        let (put, removed) =
            (put.into_iter().map(Into::into).collect(), removed.iter().map(|it| it.as_str().into()).collect());
        self.state.apply(&Delta { revision: self.state.revision() + 1, put, removed });
    }

    fn propose(&mut self, proposal: Proposal) -> bool {
        let revision = self.state.revision() + 1;
        plan::plan(&self.state, proposal, Author::default())
            .map(|it| self.state.apply(&Delta { revision, ..it.delta }))
            .is_ok()
    }

    /// It may be refused.
    fn command(&mut self, command: Command) {
        self.propose(Proposal::App(key(), command));
    }

    /// An image whose name starts with `bad` never becomes healthy.
    fn apply(&mut self, image: String, replicas: u32, has_volume: bool) -> bool {
        let volumes = has_volume.then(|| ("data".into(), "/data".into())).into_iter().collect();
        let app = App {
            name: "web".into(),
            workload: Some(Workload { image, volumes, ..Workload::default() }.into()),
            replicas: Some(Replicas { min: replicas, max: replicas, ..Replicas::default() }.into()),
            ..App::default()
        };
        let manifest = Manifest { name: "main".into(), apps: vec![app], ..Manifest::default() };
        self.propose(Proposal::Apply { manifest, prune: false, allow_empty_volumes: false, only_new_apps: false })
    }

    fn deployment(&self) -> &Deployment {
        self.state.deployment(&key()).unwrap()
    }

    fn is_bad(&self, release: u64) -> bool {
        self.state
            .release(&key(), release)
            .and_then(|it| it.workload.as_ref())
            .is_some_and(|it| it.image.starts_with("bad"))
    }

    /// Its node has done what it is to.
    fn act(&mut self, instance: &Instance) {
        let is_bad = self.is_bad(instance.release);
        let condition = match instance.duty() {
            Duty::Leaving => Condition::Gone,
            Duty::Standby => Condition::Paused,
            _ if is_bad => Condition::Failed,
            _ => Condition::Running,
        };
        let (id, revision, condition) = (instance.id, instance.revision, condition.into());
        let report =
            InstanceReport { id, revision, condition, proven: !is_bad, hopeless: is_bad, ..Default::default() };
        self.reports.insert(id, (instance.node.clone(), report));
    }

    /// Whether that has changed anything.
    fn plan(&mut self) -> bool {
        let heard = |node: &Node| {
            let instances =
                self.reports.values().filter(|(at, _)| *at == node.name).map(|(_, it)| it.clone()).collect();
            let agent = AgentReport { docker: true, architecture: "amd64".into(), instances, ..AgentReport::default() };
            let is_dead = self.dead == Some(&node.name);
            Heard { is_live: !is_dead, is_dead, revision: self.state.revision(), agent: Some(agent.into()) }
        };
        let mut fleet = Fleet::new(&self.state, HashSet::new(), heard);
        let mut planner = Planner::new(&self.state, &mut fleet, self.deployment(), self.now);
        planner.run(None, Some(Ok((Pin { image: "pinned".into(), ..Pin::default() }, String::new()))));
        planner.finish(self.deployment()).map(|it| self.commit(it.put, &it.removed)).is_some()
    }

    /// Plans until nothing changes, and checks each state on the way.
    fn settle(&mut self, seed: u64) {
        for _ in 0..10 {
            let before = self.deployment().clone();
            if !self.plan() {
                return;
            }
            let now = self.deployment();
            let serving = |it: &Deployment| it.instances.iter().filter(|it| it.duty() == Duty::Serving).count();
            let (writers, others): (Vec<_>, Vec<_>) = now.instances.iter().partition(|it| !it.volumes.is_empty());
            let let_go = |old: &Instance| {
                writers.iter().any(|it| it.id == old.id)
                    || self.reports.get(&old.id).is_some_and(|(_, it)| it.condition() == Condition::Gone)
            };
            let broken = [
                ("a bad release is current", self.is_bad(now.current)),
                ("a bad release has traffic", others.iter().any(|it| it.duty().is_routed() && self.is_bad(it.release))),
                ("nothing serves any more", serving(&before) > 0 && serving(now) == 0),
                ("two instances write", writers.len() > 1),
                ("a writer was given up", !before.instances.iter().filter(|it| !it.volumes.is_empty()).all(let_go)),
            ];
            assert_eq!(broken.iter().find(|it| it.1), None, "seed {seed}: from {before:#?} to {now:#?}");
        }
        panic!("seed {seed}: planning never ends: {:#?}", self.deployment());
    }
}

#[test]
fn a_bad_release_gets_no_traffic_a_volume_has_one_writer_and_all_comes_to_rest() {
    for seed in 0..100 {
        fastrand::seed(seed);
        let (mut rng, mut world, has_volume) = (Rng::with_seed(seed), World::default(), seed % 3 == 0);
        let node = |(id, name): (u64, &str)| Node {
            id,
            name: name.into(),
            address: "a:1".into(),
            ingress: true,
            ..Node::default()
        };
        world.commit((1..).zip(NODES).map(node).map(Kind::Node).collect(), &[]);
        assert!(world.apply("first".into(), 1, has_volume));
        for step in 0..300 {
            let (image, replicas) = (format!("{}{step}", ["bad", "good", "good"][rng.usize(..3)]), rng.u32(1..4));
            // The last steps have no faults and no commands, and time goes by.
            let is_calm = step >= 280;
            match rng.u8(..40) {
                _ if is_calm => {}
                0 => world.command(Command::Deploy { image, force: false, canary: 50 * rng.u32(..2) }),
                1 => world.command(Command::Rollback(rng.u64(..4))),
                2 => world.command(Command::Cancel),
                3 | 4 => world.command(Command::Promote),
                5 => world.command(Command::Scale(Some(replicas))),
                6 | 7 => _ = world.apply(image, if has_volume { 1 } else { replicas }, has_volume),
                8 => world.dead = NODES.get(rng.usize(..6)).copied(),
                _ => {}
            }
            world.dead = world.dead.filter(|_| !is_calm);
            world.now += if is_calm { 10_000_000 } else { rng.u64(..3000) };
            for instance in world.deployment().instances.clone() {
                if world.dead != Some(&instance.node) && (is_calm || rng.bool()) {
                    world.act(&instance);
                }
            }
            world.settle(seed);
        }
        let (app, last) = (world.state.app(&key()).unwrap(), world.deployment());
        let wanted = if last.current == 0 { 0 } else { last.replicas(app) as usize };
        let is_settled = last.instances.iter().all(|it| (it.release, it.duty()) == (last.current, Duty::Serving));
        assert!(last.under_way().is_none() && is_settled && last.instances.len() == wanted, "seed {seed}: {last:#?}");
    }
}
