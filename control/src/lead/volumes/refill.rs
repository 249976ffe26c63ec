//! Gives volumes new content, as a move does.
//!
//! That always goes into a new directory, and becomes the volume's in one commit. Only then is the old one
//! deleted, so whatever is interrupted leaves the earlier data whole.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tonic::Status;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Node, Outcome, Volume, VolumeRequest};

use super::find;
use crate::lead::change::refuse;
use crate::lead::chores::refusal;
use crate::lead::{Leader, Order};
use crate::pki;
use crate::state::State;

/// For an app to stop: its drain, and then some.
const STOP_PATIENCE: Duration = Duration::from_secs(120);

impl Leader {
    /// Gives each of `volumes`, which are held, new content on `node`. `fill` gets each as it is and as it is to be,
    /// and says whether there was anything to put there. The old data is left for the caller to delete.
    pub(super) async fn refill<F>(
        self: &Arc<Self>,
        order: &Order,
        volumes: &[Volume],
        node: &Node,
        mut fill: impl FnMut(Volume, Volume) -> F,
    ) -> Result<Outcome, Status>
    where
        F: Future<Output = Result<bool, Status>>,
    {
        let (mut filled, mut failure) = (Vec::new(), None);
        for old in volumes {
            let mut new = Volume {
                node: node.name.clone(),
                data: pki::random_id(),
                exists: true,
                awaits_restore: false,
                ..old.clone()
            };
            match if order.options.dry_run { Ok(true) } else { fill(old.clone(), new.clone()).await } {
                Ok(true) => {}
                Ok(false) => (new.data, new.exists) = Default::default(),
                Err(status) => {
                    failure = Some(status);
                    break;
                }
            }
            filled.push(new);
        }
        let outcome = self.change(order, |transaction| {
            if let Some(status) = failure {
                return refuse(format!("{}; the volume is as it was", status.message()));
            } else if transaction.state.member(node.id, &node.name).is_none_or(|it| it.drained) {
                return refuse(format!("node {} has been drained or removed meanwhile", node.name));
            }
            for new in &filled {
                transaction.record("volume.updated", &new.name, format!("{}, on node {}", order.command, node.name));
                transaction.put(Kind::Volume(Volume { failure: String::new(), ..new.clone() }));
            }
            Ok(filled
                .iter()
                .map(|it| Change::new("update", "volume", &format!("{} on {}", it.name, node.name)))
                .collect())
        });
        let (mut outcome, state) = (outcome.await?, self.state());
        for unused in filled.iter().filter(|it| it.is_used() && !outcome.problems.is_empty()) {
            let _ = self.discard(node, unused.item()).await;
        }
        let app = volumes.first().and_then(|it| state.app_with(it)).filter(|_| outcome.problems.is_empty());
        if let Some((app, why)) = app.and_then(|app| Some((app.key(), self.objection(&state, app, &node.name)?))) {
            outcome
                .warnings
                .push(format!("{app} stays down until its manifest lets it run there: node {} {why}", node.name));
        }
        Ok(outcome)
    }

    /// With the other volumes of its app.
    pub(crate) async fn move_volume(
        self: &Arc<Self>,
        order: &Order,
        request: &VolumeRequest,
    ) -> Result<Outcome, Status> {
        if let Some(outcome) = self.repeat(order).await {
            return outcome;
        }
        let (state, place) = (self.state(), &order.cause.place);
        let asked = find(&state, place, &request.name)?;
        let (node, app) = (self.destination(&asked, &request.node)?, state.app_with(&asked));
        let beside = app
            .iter()
            .flat_map(|app| app.volumes())
            .filter(|name| **name != asked.name)
            .map(|name| find(&state, place, name));
        let mut volumes = beside.chain([Ok(asked.clone())]).collect::<Result<Vec<_>, _>>()?;
        volumes.retain(|it| it.node != node.name);
        if let Some((app, why)) = app.and_then(|app| Some((app.key(), self.objection(&state, app, &node.name)?))) {
            return Err(refusal(format!("{app} could not follow its volumes: node {} {why}", node.name)));
        }
        let is_at_hand = |_: &State, it: &Volume| match self.live_node(&it.node) {
            Err(status) if it.is_used() => {
                Err(refusal(format!("{}: `zctl volumes restore` brings a snapshot back elsewhere", status.message())))
            }
            _ => Ok(()),
        };
        let _hold = self.hold(order, &volumes, is_at_hand).await?;
        let is_free = |state: &State| order.options.dry_run || volumes.iter().all(|it| state.mounter(it).is_none());
        timeout(STOP_PATIENCE, self.state_when(is_free))
            .await
            .map_err(|_| refusal("its app or a job did not stop in time, so nothing was moved"))?;
        let to = &node;
        let copy = |old: Volume, new: Volume| async move {
            let from = if old.is_used() { self.live_node(&old.node)? } else { return Ok(false) };
            // An instance that was placed and never started has made no directory.
            if !old.exists && !self.stock_of(&from).await.map_err(refusal)?.contains(&old.item()) {
                return Ok(false);
            }
            self.copy(&from, old.item(), to, new.item()).await.map(|()| true)
        };
        let outcome = self.refill(order, &volumes, &node, copy).await?;
        let outcome = self.delete_data(order, outcome, &volumes).await;
        let deployment = app.and_then(|app| state.deployment(&app.key())).filter(|_| !outcome.changes.is_empty());
        Ok(Outcome { pending: deployment.iter().map(|it| it.pending(0)).collect(), ..outcome })
    }
}
