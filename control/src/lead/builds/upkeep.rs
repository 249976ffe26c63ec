//! Keeps each artifact that is in use on two nodes, sends images where they are needed, and removes the rest.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tonic::Status;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Artifact, Item, Node, Phase, PullLoginRequest, Role, Sort, Workload};

use super::{git, is_reserved};
use crate::lead::Leader;
use crate::lead::chores::refusal;
use crate::now_ms;
use crate::state::State;

/// A checkpoint. Until the cluster has had an artifact, no node is asked what it holds.
pub(super) const HAS_BEGUN: &str = "artifacts";
const COPIES: usize = 2;
const LOOK_EVERY: Duration = Duration::from_millis(500);
const RESYNC_EVERY: Duration = Duration::from_secs(60);

/// By id: the image of every release that is kept, and the source of whatever could be built again.
fn in_use(state: &State) -> HashSet<&str> {
    let mut used = HashSet::new();
    for deployment in state.deployments() {
        let key = deployment.app_key();
        let declared = state.app(&key).and_then(|it| it.workload.as_deref());
        let serving = state.release(&key, deployment.current).and_then(|it| it.workload.as_deref());
        let rolling = deployment.under_way().and_then(|it| it.workload.as_ref());
        let source = |it: &Workload| state.artifact(&deployment.project, &it.build.as_ref()?.source);
        used.extend([declared, serving, rolling].into_iter().flatten().filter_map(source).map(|it| it.id.as_str()));
        used.extend(state.releases(&key).filter_map(|it| Some(it.pin.as_ref()?.artifact.as_str())));
    }
    used
}

/// Those that are to be stored anew, and those that are to go.
fn review(state: &State, now: u64) -> (Vec<Artifact>, Vec<Artifact>) {
    // A rollout that is resolving may be about to take one up.
    let resolving = state.deployments().filter(|it| it.under_way().is_some_and(|it| it.phase() == Phase::Resolving));
    let (busy, used) = (resolving.map(|it| &it.project).collect::<HashSet<_>>(), in_use(state));
    let (used, idle): (Vec<_>, Vec<_>) = state.artifacts().partition(|it| used.contains(it.id.as_str()));
    let claimed =
        used.into_iter().filter(|it| it.spared_until_ms > 0).map(|it| Artifact { spared_until_ms: 0, ..it.clone() });
    (
        claimed.collect(),
        idle.into_iter().filter(|it| it.spared_until_ms < now && !busy.contains(&it.project)).cloned().collect(),
    )
}

impl Leader {
    pub(in crate::lead) async fn keep_artifacts(self: Arc<Self>) {
        let _ = std::fs::remove_dir_all(self.control.config.directory.join(git::FOLDER));
        self.state_when(|state| state.checkpoint(HAS_BEGUN) > 0).await;
        let (mut known, mut reviewed, mut since) = (None, 0, Instant::now());
        loop {
            let (version, is_due) = (self.state().version, since.elapsed() >= RESYNC_EVERY);
            if std::mem::replace(&mut reviewed, version) != version || is_due {
                let _ = self.prune_artifacts().await;
            }
            let state = self.state();
            let nodes =
                state.nodes().filter(|it| self.is_live(it.id)).map(|it| (it.id, it.drained, self.has_engine(it)));
            let now = Some((state.artifacts().map(|it| it.id.clone()).collect::<Vec<_>>(), nodes.collect::<Vec<_>>()));
            if known != now || is_due {
                self.spread_artifacts().await;
                (known, since) = (now, Instant::now());
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn prune_artifacts(&self) -> Result<(), Status> {
        if review(&self.state(), now_ms()) == Default::default() {
            return Ok(());
        }
        let mut transaction = self.begin(self.own_cause()).await?;
        let (claimed, idle) = review(&transaction.state, transaction.now);
        claimed.into_iter().for_each(|it| transaction.put(Kind::Artifact(it)));
        idle.into_iter().for_each(|it| transaction.remove(&Kind::Artifact(it).key()));
        transaction.commit().await.map(drop)
    }

    async fn spread_artifacts(&self) {
        // In this order: whatever a node holds by now is either still coming, or in the state.
        let (stock, coming, state) = (self.stock().await, self.builds.coming.lock().clone(), self.state());
        let wanted: HashSet<_> = state.artifacts().map(|it| &it.id).chain(&coming).collect();
        for (node, items) in &stock {
            for item in items.iter().filter(|it| it.sort() != Sort::Volume && !wanted.contains(&it.id)) {
                let _ = self.discard(node, item.clone()).await;
            }
        }
        for (artifact, item) in state.artifacts().map(|it| (it, it.item())) {
            let holders: Vec<_> =
                stock.iter().filter(|(_, items)| items.contains(&item)).map(|(node, _)| node).collect();
            if holders.iter().filter(|node| !node.drained).count() < COPIES
                && let Some((from, to)) = holders.first().zip(self.next_holder(artifact, &holders))
                && let Err(status) = self.copy(from, item.clone(), &to, item).await
            {
                tracing::warn!(
                    "can't make a second copy of what project {} builds with: {}",
                    artifact.project,
                    status.message()
                );
            }
        }
    }

    fn has_engine(&self, node: &Node) -> bool {
        self.heard_from(node.id).agent.is_some_and(|agent| agent.docker)
    }

    /// The most trusted of the live nodes that lack it.
    pub(super) fn next_holder(&self, artifact: &Artifact, holders: &[&Node]) -> Option<Node> {
        let state = self.state();
        let others = state
            .nodes()
            .filter(|node| self.is_live(node.id) && !node.drained && holders.iter().all(|it| it.id != node.id));
        let able = others.filter(|node| {
            artifact.image.is_none() || (self.has_engine(node) && !is_reserved(node, &artifact.project))
        });
        able.max_by_key(|node| (node.role() == Role::Control, node.ingress, fastrand::u32(..))).cloned()
    }

    /// Sends `node` the built image of one of its instances: from another node, or else from the backups.
    pub(crate) async fn supply_image(&self, node: &Node, request: &PullLoginRequest) -> Result<(), Status> {
        let release = self.state().release_on(&node.name, request)?.clone();
        let item = Item::new(Sort::Image, &release.pin.unwrap_or_default().artifact);
        let _turn = self.turns.take(&format!("{} {}", node.id, item.id)).await;
        let (holders, mut failure) = (self.holders(&item).await, None);
        if holders.iter().any(|it| it.id == node.id) {
            return Ok(());
        }
        for holder in &holders {
            match self.copy(holder, item.clone(), node, item.clone()).await {
                Ok(()) => return Ok(()),
                Err(status) => failure = Some(status),
            }
        }
        let loaded = self.load_image(node, &release.project, item).await;
        loaded.map_err(|status| {
            let step = format!("`zctl deploy {} --force` builds it again", release.app);
            failure.unwrap_or_else(|| {
                refusal(format!("no node that answers has it, nor has a backup ({}): {step}", status.message()))
            })
        })
    }
}
