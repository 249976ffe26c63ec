//! Finds what a rollout's image stands for, by asking the nodes that could run it, or has it built.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use zarpa_proto::image;
use zarpa_proto::key::Key;
use zarpa_proto::v1::errand::Kind;
use zarpa_proto::v1::{Deployment, Node, Phase, Pin, Resolve, object};

use super::errand;
use crate::lead::Leader;
use crate::state::State;

const LOOK_PATIENCE: Duration = Duration::from_secs(15);
const PULL_PATIENCE: Duration = Duration::from_secs(590);

/// A pin, with anything that the user should know about it.
type Resolved = Result<(Pin, String), String>;

/// An app, and its rollout's number and deadline. An app that is made anew numbers its rollouts anew.
type Question = (Key, u64, u64);

/// The work on a question, which ends if the rollout does, and its answer once that is done.
type Inquiry = (AbortOnDropHandle<Option<()>>, Option<Resolved>);

#[derive(Default)]
pub(super) struct Resolutions(Mutex<HashMap<Question, Inquiry>>);

fn key_of(deployment: &Deployment) -> Option<Question> {
    let rollout = deployment.under_way().filter(|it| it.phase() == Phase::Resolving && it.deadline_ms > 0)?;
    Some((deployment.app_key(), rollout.number, rollout.deadline_ms))
}

impl Resolutions {
    pub(super) fn of(&self, deployment: &Deployment) -> Option<Resolved> {
        self.0.lock().get(&key_of(deployment)?)?.1.clone()
    }

    pub(super) fn forget_all_but(&self, state: &State) {
        self.0.lock().retain(|key, _| state.deployment(&key.0).and_then(key_of).as_ref() == Some(key));
    }
}

impl Leader {
    /// Begins, unless it has begun.
    pub(super) fn resolve(self: &Arc<Self>, deployment: &Deployment, nodes: &[Node]) {
        let mut all = self.apps.resolutions.0.lock();
        let Some(key) = key_of(deployment).filter(|key| !all.contains_key(key)) else { return };
        let (leader, deployment, nodes, question) = (self.clone(), deployment.clone(), nodes.to_vec(), key.clone());
        let work = async move {
            let workload = deployment.rollout.as_ref().and_then(|it| it.workload.clone()).unwrap_or_default();
            let resolved = match workload.build {
                Some(build) => leader.build(&deployment, *build, &nodes).await.map(|pin| (pin, String::new())),
                None => leader.pin(&deployment.project, &workload.image, &nodes).await,
            };
            leader.apps.resolutions.0.lock().entry(question).and_modify(|it| it.1 = Some(resolved));
            leader.apps.stir();
        };
        let work = tokio::spawn(self.ended.clone().run_until_cancelled_owned(work));
        all.insert(key, (AbortOnDropHandle::new(work), None));
    }

    /// An image that was made on an engine is not looked for in any registry.
    async fn pin(&self, project: &str, reference: &str, nodes: &[Node]) -> Resolved {
        let look = || Kind::Resolve(Resolve { image: reference.to_owned(), pull: false, login: None });
        let answers = join_all(nodes.iter().map(|node| errand(&self.control, node, look(), LOOK_PATIENCE))).await;
        let mut local: Vec<_> = nodes
            .iter()
            .zip(answers)
            .filter_map(|(node, answer)| answer.ok().and_then(|it| Some((node, it.in_registry, it.pin?))))
            .collect();
        local.sort_by_key(|(_, in_registry, _)| *in_registry);
        let by_id = local.first().map(|(_, _, first)| {
            let holders =
                local.iter().filter(|(_, _, pin)| pin.image == first.image).map(|(node, ..)| node.name.clone());
            Pin { holders: holders.collect(), ..first.clone() }
        });
        if let Some(pin) = by_id.clone().filter(|_| !local[0].1 || image::is_id(reference)) {
            return Ok((pin, String::new()));
        }

        let login = self.login(project, image::registry(reference)).map_err(|status| status.message().to_owned())?;
        let (mut tried, mut failure) = (HashSet::new(), String::new());
        // It may exist for only some of their architectures.
        for node in
            nodes.iter().filter(|node| tried.insert(self.heard_from(node.id).agent.map(|it| it.architecture.clone())))
        {
            let pull = Kind::Resolve(Resolve { image: reference.to_owned(), pull: true, login: login.clone() });
            match errand(&self.control, node, pull, PULL_PATIENCE).await {
                Ok(answer) => return Ok((answer.pin.ok_or("the node's answer is incomplete")?, String::new())),
                Err(why) => failure = why,
            }
        }
        // Some engines give a digest to an image that they have built. But the copy may also be another project's.
        let state = self.state();
        let is_guarded = state
            .under(Key::REGISTRIES, "")
            .any(|it| matches!(it, object::Kind::Registry(it) if it.host == image::registry(reference)));
        by_id
            .filter(|_| !is_guarded)
            .map(|pin| (pin, format!("the engine's own copy of the image is used: {failure}")))
            .ok_or(failure)
    }
}
