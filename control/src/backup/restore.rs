//! Makes a data directory from a backup: that of a cluster's only control node.

use std::path::Path;

use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{
    BackupPlan, Cluster, Delta, Deployment, Duty, Event, Node, Restoration, Role, Tombstone, Volume,
};

use super::Opened;
use crate::state::State;
use crate::{StartError, now_ms, pki, raft};

pub(crate) const PAUSED: &str = "the restore has paused the schedule: `zctl backup set` resumes it";

/// The node takes the place of the one of that name, by default the first, where the other nodes still look for it. Returns the name.
pub async fn restore(directory: &Path, backup: Opened, name: Option<&str>) -> Result<String, StartError> {
    let Opened { header, seal, mut state } = backup;
    let node = heir(&state, name);
    let mut delta = Delta { revision: state.revision() + 1, ..Delta::default() };
    // The files that were on any control node are gone with it.
    for volume in state
        .volumes()
        .filter(|it| state.node(&it.node).is_some_and(|it| it.role() == Role::Control || it.name == node.name))
    {
        let moved = Volume { node: node.name.clone(), awaits_restore: volume.exists, ..volume.clone() };
        delta.put.push(Kind::Volume(Volume { failure: String::new(), last_failure_ms: 0, ..moved }).into());
    }
    for other in state.nodes().filter(|it| it.id != node.id && (it.role() == Role::Control || it.name == node.name)) {
        delta.removed.push(Key::of(Key::NODES, &other.name).as_str().to_owned());
        delta.put.push(Kind::Tombstone(Tombstone { id: other.id, name: other.name.clone() }).into());
    }
    delta.put.extend(state.deployments().filter_map(|it| without_jobs(it, delta.revision)).map(Into::into));
    let restoration = Restoration { time_ms: now_ms(), revision: state.revision(), accepted: Vec::new() };
    let event = Event {
        id: state.last_event_id() + 1,
        revision: delta.revision,
        time_ms: restoration.time_ms,
        r#type: "cluster.restored".to_owned(),
        actor: format!("node:{}", node.name),
        message: format!("from a backup of revision {}", restoration.revision),
        ..Event::default()
    };
    let cluster = Cluster { restoration: Some(restoration.into()), ..state.cluster().clone() };
    delta.put.extend([Kind::Node(node.clone()), Kind::Cluster(cluster), Kind::Event(event)].map(Into::into));
    // A rehearsal must not write its old state among the real cluster's backups, and push those out.
    let paused = |plan: &BackupPlan| BackupPlan { every_ms: 0, failure: PAUSED.to_owned(), ..plan.clone() };
    let has_snapshots =
        state.apps().flat_map(|it| &it.routines).flat_map(|it| it.snapshots.values()).any(|it| it.every_ms > 0);
    delta.put.extend(
        state.backup_plan().filter(|it| it.every_ms > 0 || has_snapshots).map(|it| Kind::BackupPlan(paused(it)).into()),
    );
    state.apply(&delta);
    raft::found_store(directory, node.id, header.term, state.everything()).await?;
    pki::enrol_restored(directory, &state, &seal, &node)?;
    Ok(node.name)
}

/// Runs and slots from the time of the backup have most likely had their turn since.
fn without_jobs(deployment: &Deployment, revision: u64) -> Option<Kind> {
    let mut next = Deployment { slots: Default::default(), ..deployment.clone() };
    for run in &mut next.runs {
        (run.is_cancelled, run.reason) = (true, "the cluster was restored, so its outcome is unknown".to_owned());
        run.attempt.iter_mut().for_each(|it| (it.duty, it.revision) = (Duty::Leaving.into(), revision));
    }
    (next != *deployment).then_some(Kind::Deployment(next))
}

fn heir(state: &State, name: Option<&str>) -> Node {
    let controls =
        state.nodes().filter(|node| node.role() == Role::Control && name.is_none_or(|name| name == node.name));
    controls.min_by_key(|node| node.name != state.cluster().first_node).cloned().unwrap_or_else(|| Node {
        name: name.unwrap_or_default().to_owned(),
        id: u64::from_le_bytes(pki::random()),
        role: Role::Control.into(),
        ingress: true,
        ..Node::default()
    })
}
