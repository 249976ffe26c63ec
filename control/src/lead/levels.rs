//! Keeps out of the log what a node's version could not apply. Each node's level is stored, so that it counts while the node is down.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::level::LEVEL;
use zarpa_proto::v1::{Delta, Node, Role};

use super::Leader;
use super::transaction::Transaction;
use crate::state::State;

fn name(node: u64) -> String {
    format!("level {node:016x}")
}

/// A worker matters only for what it is sent.
pub(super) fn behind(state: &State, level: u32, is_served: bool) -> Option<&Node> {
    let mut concerned = state.nodes().filter(|node| is_served || node.role() == Role::Control);
    concerned.find(|node| state.checkpoint(&name(node.id)) < level.into())
}

pub(super) fn check(state: &State, delta: &Delta) -> Result<(), Status> {
    let new = || delta.put.iter().filter_map(|object| object.kind.as_ref()).filter(|object| object.level() > 0);
    let lacking = [true, false].into_iter().find_map(|is_served| {
        behind(
            state,
            new().filter(|it| it.key().is_served() == is_served).map(zarpa_proto::v1::object::Kind::level).max()?,
            is_served,
        )
    });
    lacking.map_or(Ok(()), |Node { name, .. }| {
        Err(Status::failed_precondition(format!(
            "node {name} runs a version that does not know this yet: upgrade it first"
        )))
    })
}

/// A node below `level` would drop what it does not know of an app, and start it without its secrets or its fence.
pub(super) fn admit(state: &State, level: u32) -> Result<(), Status> {
    if level < LEVEL && state.under("", "").any(|it| it.level() > level && it.key().is_served()) {
        return Err(Status::failed_precondition(
            "its version is too old for what the cluster serves: upgrade it first",
        ));
    }
    Ok(())
}

impl Transaction<'_> {
    pub(super) fn set_level(&mut self, node: u64, level: u32) {
        match u64::from(level) {
            level if level == self.state.checkpoint(&name(node)) => {}
            0 => self.remove(&Key::checkpoint(&name(node))),
            level => self.set_checkpoint(&name(node), level),
        }
    }
}

impl Leader {
    pub(super) async fn learn_level(self: Arc<Self>, node: u64, level: u32) {
        if self.state().checkpoint(&name(node)) != u64::from(level)
            && let Ok(mut transaction) = self.begin(self.own_cause()).await
        {
            transaction.set_level(node, level);
            let _ = transaction.commit().await;
        }
    }
}
