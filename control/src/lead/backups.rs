//! Makes backups, on demand and by the plan, and lets the nodes that have outlived a restore follow again.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Backup, BackupHeader, BackupPlan, Change, Outcome};

use super::change::refuse;
use super::{Cause, Leader, Order};
use crate::backup::{self, Shelf};
use crate::follow::UNACCEPTED;
use crate::now_ms;
use crate::pki::vault::WRONG_PASSPHRASE;
use crate::pki::{Seal, recovery};
use crate::state::State;

const DEFAULT_KEEP: u32 = 30;
const RETRY_MS: u64 = 300_000;
const LOOK_EVERY: Duration = Duration::from_secs(1);

fn retry_ms(plan: &BackupPlan) -> u64 {
    plan.every_ms.min(RETRY_MS)
}

fn is_due(plan: &BackupPlan, now: u64) -> bool {
    plan.every_ms > 0 && now >= (plan.last_success_ms + plan.every_ms).max(plan.last_failure_ms + retry_ms(plan))
}

impl Leader {
    /// Asking for the passphrase makes sure that somebody can open what is to be made.
    pub(crate) async fn set_backup_plan(
        self: &Arc<Self>,
        order: &Order,
        given: BackupPlan,
        passphrase: &str,
    ) -> Result<Outcome, Status> {
        let (known, mut wrapped) = (self.state().recovery().cloned(), None);
        if let Some(destination) = &given.destination {
            match &known {
                None => wrapped = Some(self.wrap_key(passphrase).await?),
                Some(known) if crate::blocking(|| recovery::unwrap(known, passphrase)).await.is_some() => {}
                Some(_) => return Err(Status::invalid_argument(WRONG_PASSPHRASE)),
            }
            if !order.options.dry_run {
                Shelf::make(destination)?.probe().await?;
            }
        }
        self.change(order, |transaction| {
            if transaction.state.recovery() != known.as_ref() {
                return refuse("the recovery passphrase has just been changed");
            }
            if let Some(wrapped) = wrapped {
                transaction
                    .warnings
                    .push("this is now the recovery passphrase: without it, no backup can be restored".into());
                transaction.put(Kind::Recovery(wrapped));
            }
            let (every_ms, keep) =
                (given.every_ms.min(MAX_DURATION.as_millis() as u64), Some(given.keep).filter(|it| *it > 0));
            let plan = BackupPlan {
                destination: given.destination,
                every_ms,
                keep: keep.unwrap_or(DEFAULT_KEEP),
                ..BackupPlan::default()
            };
            if plan.destination.is_some() {
                transaction.put(Kind::BackupPlan(plan));
            } else {
                transaction.remove(&Key::BACKUP_PLAN.into());
            }
            transaction.record("settings.changed", "backups", "");
            Ok(vec![Change::new("update", "setting", "backups")])
        })
        .await
    }

    fn backup_plan(&self) -> Result<BackupPlan, Status> {
        match self.open(&self.state(), &Key::BACKUP_PLAN.into())? {
            Some(Kind::BackupPlan(plan)) => Ok(plan),
            _ => Err(Status::failed_precondition("backups have nowhere to go: run `zctl backup set`")),
        }
    }

    pub(super) fn backup_shelf(&self) -> Result<Shelf, Status> {
        Ok(Shelf::make(&self.backup_plan()?.destination.unwrap_or_default())?)
    }

    pub(super) async fn keep_backups(self: Arc<Self>) {
        let mut states = self.core().applied.latest.subscribe();
        while states.wait_for(|state| state.backup_plan().is_some()).await.is_ok() {
            let due = self.state().backup_plan().filter(|it| is_due(it, now_ms())).cloned();
            if let Some(plan) = due {
                let _ = self.back_up(self.own_cause()).await;
                // Even if the outcome could not be stored, the next try keeps its distance.
                let is_settled = |state: &State| state.backup_plan() != Some(&plan);
                let _ = timeout(Duration::from_millis(retry_ms(&plan)), states.wait_for(is_settled)).await;
            }
            sleep(LOOK_EVERY).await;
        }
    }

    pub(crate) async fn back_up(&self, cause: Cause) -> Result<Backup, Status> {
        let (_alone, plan) = (self.backing_up.lock().await, self.backup_plan()?);
        self.core().confirm().await?;
        let gaps = self.back_up_images().await;
        let mut made = self.write_backup(plan.keep).await;
        // The state waits for no project's hook: a restore finds the snapshots that come after it.
        if let Ok(backup) = &mut made {
            backup.gaps = [self.back_up_volumes(plan.keep).await, gaps].concat();
            self.tidy_images().await;
        }
        let mut transaction = self.begin(cause).await?;
        // If this went unrecorded, the next would be due at once, and would push an older one out.
        transaction.is_urgent = true;
        let Some(mut plan) = transaction.state.backup_plan().cloned() else { return made };
        match &made {
            Ok(backup) => {
                (plan.last_success_ms, plan.failure) = (transaction.now, String::new());
                transaction.record("backup.made", &backup.name, backup.gaps.join("; "));
                transaction.audit("backup", &backup.name);
            }
            Err(status) => {
                tracing::warn!("the backup has failed: {}", status.message());
                (plan.last_failure_ms, plan.failure) = (transaction.now, status.message().to_owned());
                transaction.record("backup.failed", "", status.message());
            }
        }
        transaction.put(Kind::BackupPlan(plan));
        transaction.commit().await.and(made)
    }

    /// Old ones go only once the new one is there.
    async fn write_backup(&self, keep: u32) -> Result<Backup, Status> {
        let (state, shelf) = (self.state(), self.backup_shelf()?);
        let header = BackupHeader {
            cluster: state.cluster_name(),
            time_ms: now_ms(),
            revision: state.revision(),
            term: self.term,
            recovery: state.recovery().cloned(),
        };
        let made =
            shelf.put_backup(&header, crate::blocking(|| backup::pack(&header, &state, &self.seal)).await).await?;
        let others = shelf.backups(&header.cluster).await?.into_iter().filter(|it| it.name != made.name);
        for old in others.rev().skip((keep as usize).saturating_sub(1)) {
            shelf.remove(&old.name).await?;
        }
        Ok(made)
    }

    pub(crate) async fn list_backups(&self) -> Result<Vec<Backup>, Status> {
        Ok(self.backup_shelf()?.backups(&self.state().cluster_name()).await?)
    }

    /// Reads all of it back, as a restore would.
    pub(crate) async fn verify_backup(&self, name: &str) -> Result<Backup, Status> {
        let found = self.list_backups().await?.into_iter().rfind(|backup| name.is_empty() || backup.name == name);
        let found = found.ok_or_else(|| Status::not_found("there is no such backup: `zctl backup list` lists them"))?;
        let bytes = self.backup_shelf()?.get(&found.name).await?;
        match crate::blocking(|| backup::unpack(bytes, |_| Seal::new(&self.seal.data_key()).ok())).await {
            Ok(_) => Ok(found),
            Err(error) => Err(Status::failed_precondition(format!("{} can't be restored: {error}", found.name))),
        }
    }

    pub(crate) async fn accept_restore(self: &Arc<Self>, order: &Order) -> Result<Outcome, Status> {
        self.change(order, |transaction| {
            let (state, mut cluster, mut changes) =
                (transaction.state.clone(), transaction.state.cluster().clone(), Vec::new());
            let Some(restoration) = &mut cluster.restoration else {
                return refuse("this cluster has not been restored");
            };
            for node in state.nodes() {
                if let Some(losses) =
                    self.report_of(node.id, |report| report.refusals.get(UNACCEPTED).cloned()).flatten()
                {
                    let listed = losses.split_once(": ").map_or("", |(_, listed)| listed);
                    changes.push(Change::new("update", "node", &format!("{}: {listed}", node.name)));
                    restoration.accepted.push(node.id);
                    transaction.record("node.updated", &node.name, "gives up what the backup lacks");
                }
            }
            if !changes.is_empty() {
                transaction.put(Kind::Cluster(cluster));
            }
            Ok(changes)
        })
        .await
    }
}
