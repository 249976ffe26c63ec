//! Snapshots of volumes: on demand, by their schedules, and with each backup of the cluster.
//!
//! Only the destination knows which there are, so a cluster that is restored also finds those made after its backup.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tonic::Status;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::shelving::{self, Load, Save};
use zarpa_proto::v1::{Exec, Node, Outcome, Snapshot, SnapshotRules, Visit, Volume, VolumeRequest, frame, visit};

use super::{check_confirmed, check_unmounted, find, parse};
use crate::access::{Place, Rank, Rights, console};
use crate::backup::PAUSED;
use crate::lead::chores::refusal;
use crate::lead::{Cause, Leader, Order};
use crate::plan::new_volume;
use crate::state::State;
use crate::{now_ms, visits};

const AT_ONCE: usize = 4;
const LOOK_EVERY: Duration = Duration::from_millis(500);
const RETRY_MS: u64 = 300_000;
const RESTORE_RETRY_MS: u64 = 30_000;
const HOOK_PATIENCE: Duration = Duration::from_secs(1800);
/// Of what a hook that fails has said.
const LAST_WORDS: usize = 300;

pub(super) fn repository(volume: &Volume) -> String {
    format!("volumes/{}", volume.id)
}

fn rules(state: &State, volume: &Volume) -> SnapshotRules {
    let given = state.app_with(volume).and_then(|app| app.routines.as_ref()?.snapshots.get(&volume.name));
    given.cloned().unwrap_or(SnapshotRules { keep: SnapshotRules::DEFAULT_KEEP, ..SnapshotRules::default() })
}

/// A rehearsal of a restore must not write among the real cluster's snapshots.
fn is_due(state: &State, volume: &Volume, now: u64) -> bool {
    if volume.awaits_restore {
        return now >= volume.last_failure_ms + RESTORE_RETRY_MS;
    }
    let (every_ms, is_paused) =
        (rules(state, volume).every_ms, state.backup_plan().is_some_and(|it| it.failure == PAUSED));
    let due =
        (volume.last_scheduled_ms.max(volume.made_ms) + every_ms).max(volume.last_failure_ms + every_ms.min(RETRY_MS));
    volume.exists && every_ms > 0 && !is_paused && now >= due
}

impl Leader {
    pub(in crate::lead) async fn keep_snapshots(self: Arc<Self>) {
        let mut at_work = std::collections::HashMap::<String, tokio::task::JoinHandle<_>>::new();
        self.await_all().await;
        loop {
            // Before the state is read, which then has whatever these have recorded.
            at_work.retain(|_, work| !work.is_finished());
            let state = self.state_when(|state| state.volumes().next().is_some()).await;
            for volume in state.volumes().filter(|it| is_due(&state, it, now_ms())) {
                // No project's hooks take all the room.
                let own = state.volumes().filter(|it| it.project == volume.project && at_work.contains_key(&it.id));
                if at_work.len() < AT_ONCE && !at_work.contains_key(&volume.id) && own.count() < AT_ONCE / 2 {
                    let work = self.ended.clone().run_until_cancelled_owned(self.clone().tend_volume(volume.clone()));
                    at_work.insert(volume.id.clone(), tokio::spawn(work));
                }
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn tend_volume(self: Arc<Self>, volume: Volume) {
        let place = Place::new(&volume.project, &volume.environment);
        if !volume.awaits_restore {
            return drop(self.snapshot(Cause { place, ..self.own_cause() }, &volume, "schedule", None).await);
        }
        let order =
            Order::new("volumes restore", Rights { caller: console(self.control.node()), needs: Rank::Admin }, place);
        let restored = async {
            // Its directory may have been brought over by hand.
            if !self.is_lost(&volume).await? {
                return self.note_volume(&order.cause, &volume, |it| it.awaits_restore = false, None).await;
            }
            let request = VolumeRequest { name: volume.name.clone(), ..VolumeRequest::default() };
            let outcome = self.restore_snapshot(&order, &request).await?;
            outcome.problems.first().map_or(Ok(()), |problem| Err(refusal(&problem.message)))
        };
        if let Err(status) = restored.await {
            let _ = self.note_failure(&order.cause, &volume, &status).await;
        }
    }

    /// Changes the volume as it is now, with an event.
    async fn note_volume(
        &self,
        cause: &Cause,
        volume: &Volume,
        change: impl FnOnce(&mut Volume),
        event: Option<(&str, &str)>,
    ) -> Result<(), Status> {
        let mut transaction = self.begin(cause.clone()).await?;
        let Some(mut now) = transaction.state.volume(&volume.key()).filter(|it| it.id == volume.id).cloned() else {
            return Ok(());
        };
        change(&mut now);
        transaction.put(Kind::Volume(now));
        event.into_iter().for_each(|(kind, message)| _ = transaction.record(kind, &volume.name, message));
        // If this went unrecorded, the next would be due at once.
        transaction.is_urgent = true;
        transaction.commit().await.map(drop)
    }

    async fn note_failure(&self, cause: &Cause, volume: &Volume, status: &Status) -> Result<(), Status> {
        let fail = |it: &mut Volume| (it.last_failure_ms, it.failure) = (now_ms(), status.message().to_owned());
        self.note_volume(cause, volume, fail, Some(("snapshot.failed", status.message()))).await
    }

    /// Those made for one `reason` do not push out those of another. `keep` is by default the volume's own.
    pub(crate) async fn snapshot(
        &self,
        cause: Cause,
        volume: &Volume,
        reason: &str,
        keep: Option<u32>,
    ) -> Result<Snapshot, Status> {
        let rules = rules(&self.state(), volume);
        let made = async {
            let (node, _) = (self.home(volume)?, self.backup_shelf()?);
            let hook = timeout(HOOK_PATIENCE, self.run_hook(&node, volume, rules.before)).await;
            hook.unwrap_or_else(|_| Err("it took over 30 minutes".to_owned()))
                .map_err(|why| refusal(format!("its `before` command failed: {why}")))?;
            let save = Save {
                item: Some(volume.item()),
                cause: reason.to_owned(),
                keep: keep.unwrap_or(rules.keep),
                live: rules.live,
            };
            self.shelve(&node, &repository(volume), Some(shelving::Kind::Save(save)))
                .await?
                .pop()
                .ok_or_else(|| refusal("it is not there afterwards"))
        };
        match made.await {
            Ok(made) => {
                let succeed = |it: &mut Volume| {
                    (it.last_snapshot_ms, it.failure) = (now_ms(), String::new());
                    if reason == "schedule" {
                        it.last_scheduled_ms = it.last_snapshot_ms;
                    }
                };
                self.note_volume(&cause, volume, succeed, Some(("snapshot.made", &made.label))).await.map(|()| made)
            }
            // Whoever has asked for it is told, and needs no alert.
            Err(status) if reason == "manual" => Err(status),
            Err(status) => self.note_failure(&cause, volume, &status).await.and(Err(status)),
        }
    }

    /// In the instance that mounts the volume, if there is one.
    async fn run_hook(&self, node: &Node, volume: &Volume, command: Vec<String>) -> Result<(), String> {
        let state = self.state();
        let writer = state
            .mounter(volume)
            .and_then(|it| it.instances.iter().find(|it| it.duty().is_active() && it.mounts(volume)));
        let Some(instance) = writer.filter(|_| !command.is_empty()).map(|it| it.id) else { return Ok(()) };
        let visit = Visit { instance, kind: Some(visit::Kind::Exec(Exec { command, terminal: None })) };
        let (mut end, mut said) =
            (visits::open(&self.control, node, visit).await.map_err(|it| it.message().to_owned())?, Vec::new());
        let _ = end.outbox.send(frame::Kind::End(true)).await;
        loop {
            match end.inbox.next().await.ok_or("the connection has ended too soon")? {
                frame::Kind::Exit(0) => return Ok(()),
                frame::Kind::Exit(status) => {
                    return Err(format!("it exited with status {status}: {:?}", String::from_utf8_lossy(&said).trim()));
                }
                frame::Kind::Error(why) => return Err(why),
                frame::Kind::Data(data) | frame::Kind::Stderr(data) => said.extend_from_slice(&data),
                _ => {}
            }
            said.drain(..said.len().saturating_sub(LAST_WORDS));
        }
    }

    /// Returns why each that is missing could not be saved.
    pub(in crate::lead) async fn back_up_volumes(&self, keep: u32) -> Vec<String> {
        let state = self.state();
        let is_wanted =
            |it: &&Volume| it.exists && !it.awaits_restore && !state.is_preview(&it.project, &it.environment);
        let save = |volume: Volume| async move {
            let cause = Cause { place: Place::new(&volume.project, &volume.environment), ..self.own_cause() };
            self.snapshot(cause, &volume, "backup", Some(keep))
                .await
                .err()
                .map(|status| format!("{}: {}", volume.key(), status.message()))
        };
        let volumes: Vec<_> = state.volumes().filter(is_wanted).cloned().collect();
        stream::iter(volumes).map(save).buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    pub(crate) async fn snapshots(&self, volume: &Volume) -> Result<Vec<Snapshot>, Status> {
        self.shelve(self.control.node(), &repository(volume), None).await
    }

    /// Whether its node is, or has answered that it lacks the files.
    async fn is_lost(&self, volume: &Volume) -> Result<bool, Status> {
        let Some(node) = self.state().node(&volume.node).cloned() else { return Ok(false) };
        if self.heard_from(node.id).is_dead || !volume.exists {
            return Ok(self.heard_from(node.id).is_dead);
        }
        let silent = |_| {
            refusal(format!("node {} does not answer, but is not yet taken for lost: wait out --dead-after", node.name))
        };
        Ok(!self.stock_of(&node).await.map_err(silent)?.contains(&volume.item()))
    }

    /// Over a volume that is lost, this needs no stop and no confirming: nothing is deleted.
    pub(crate) async fn restore_snapshot(
        self: &Arc<Self>,
        order: &Order,
        request: &VolumeRequest,
    ) -> Result<Outcome, Status> {
        if let Some(outcome) = self.repeat(order).await {
            return outcome;
        }
        let (state, place) = (self.state(), &order.cause.place);
        let source = find(&state, place, &request.name)?;
        let name = if request.into.is_empty() { source.name.clone() } else { parse(&request.into)? };
        let fresh = |_| Volume { node: source.node.clone(), ..new_volume(&place.project, &place.environment, &name) };
        let volumes = [find(&state, place, &name).unwrap_or_else(fresh)];
        let (node, is_lost) = (self.destination(&volumes[0], &request.node)?, self.is_lost(&volumes[0]).await?);
        let check = |state: &_, it: &Volume| match is_lost {
            true => Ok(()),
            false => check_unmounted(state, it)
                .and_then(|()| check_confirmed(it, request.confirmed || order.options.dry_run)),
        };
        let _hold = self.hold(order, &volumes, check).await?;
        let (label, to, from) = (
            if request.snapshot == 0 { String::new() } else { request.snapshot.to_string() },
            &node,
            &repository(&source),
        );
        let load = |_, new: Volume| {
            let load = shelving::Kind::Load(Load { item: Some(new.item()), label: label.clone() });
            async move { self.shelve(to, from, Some(load)).await.map(|_| true) }
        };
        let mut outcome = self.refill(order, &volumes, &node, load).await?;
        if !is_lost {
            return Ok(self.delete_data(order, outcome, &volumes).await);
        }
        // Its node may be back by now, with newer data than the snapshot has.
        let Volume { node, data, .. } = &volumes[0];
        outcome.warnings.push(format!(
            "whatever node {node} still has of volume {name} stays in volumes/{data} of its data directory"
        ));
        Ok(outcome)
    }
}
