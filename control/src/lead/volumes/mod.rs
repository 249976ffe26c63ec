//! The commands for volumes: what all of them check and hold, and adding and removing one.

mod content;
mod refill;
mod snapshots;

use std::collections::HashSet;
use std::sync::Arc;

use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::name;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Node, Outcome, Volume, VolumeRequest, VolumeStatus};
use zarpa_proto::words::first_few;

use super::change::refuse;
use super::chores::refusal;
use super::{Leader, Order};
use crate::access::{Place, Trust};
use crate::plan::new_volume;
use crate::state::State;

const NAMED: usize = 10;

fn parse(name: &str) -> Result<String, Status> {
    name::parse(name).map_err(|error| Status::invalid_argument(error.to_string()))
}

pub(crate) fn find(state: &State, place: &Place, name: &str) -> Result<Volume, Status> {
    let found = state.volume(&Key::volume(&place.project, &place.environment, &parse(name)?)).cloned();
    found.ok_or_else(|| {
        Status::not_found(format!(
            "there is no volume {name} in this project and environment: `zctl volumes` lists them"
        ))
    })
}

/// Words that name the volumes which stand in the way, if there are any.
pub(super) fn remaining(state: &State, is_meant: impl Fn(&Volume) -> bool) -> Option<String> {
    let all: Vec<_> = state
        .volumes()
        .filter(|it| is_meant(it))
        .map(|it| format!("{}/{}/{}", it.project, it.environment, it.name))
        .collect();
    (!all.is_empty()).then(|| format!("still has volumes ({})", first_few(&all, all.len(), NAMED)))
}

fn check_unmounted(state: &State, volume: &Volume) -> Result<(), Status> {
    let Some(app) = state.mounter(volume).map(|it| &it.app) else { return Ok(()) };
    Err(refusal(format!(
        "volume {} is mounted by app {app}: first stop that, as with `zctl apps scale {app} 0`",
        volume.name
    )))
}

fn check_confirmed(volume: &Volume, is_confirmed: bool) -> Result<(), Status> {
    if volume.is_used() && !is_confirmed {
        return Err(refusal(format!(
            "this would delete the data that volume {} has: add --yes if that is meant",
            volume.name
        )));
    }
    Ok(())
}

/// While this is held, nothing mounts these volumes, and what has them mounted is stopped.
struct Hold<'a>(&'a Leader, Vec<Key>);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.held_volumes.lock().retain(|key| !self.1.contains(key));
        self.0.apps.stir();
    }
}

impl Leader {
    pub(super) fn held_volumes(&self) -> HashSet<Key> {
        self.held_volumes.lock().clone()
    }

    pub(crate) fn describe_volume(&self, state: &State, volume: &Volume) -> VolumeStatus {
        let mounter = state.mounter(volume).map(|it| &it.app);
        let status = match state.node(&volume.node) {
            Some(node) if !self.is_live(node.id) => "unreachable",
            _ if volume.awaits_restore || self.held_volumes.lock().contains(&volume.key()) => "busy",
            _ if mounter.is_some() => "mounted",
            _ if volume.is_used() => "unmounted",
            _ => "empty",
        };
        let app = mounter.or(state.app_with(volume).map(|it| &it.name)).cloned().unwrap_or_default();
        VolumeStatus { volume: Some(volume.clone()), status: status.to_owned(), app }
    }

    /// No plan is being made meanwhile, so `check` sees every instance that there will be. A dry run holds nothing.
    async fn hold(
        &self,
        order: &Order,
        volumes: &[Volume],
        check: impl Fn(&State, &Volume) -> Result<(), Status>,
    ) -> Result<Hold<'_>, Status> {
        let (transaction, mut held) = (self.begin(self.own_cause()).await?, self.held_volumes.lock());
        for volume in volumes {
            let now = transaction.state.volume(&volume.key()).map(|it| &it.data);
            if held.contains(&volume.key()) || now.is_some_and(|data| *data != volume.data) {
                return Err(refusal(format!(
                    "another command is at work on volume {}: try again when that is done",
                    volume.name
                )));
            }
            let app = transaction.state.app_with(volume).filter(|_| order.rights.trust() < Trust::Admin);
            if let Some(app) = app.filter(|app| app.workload.as_ref().is_some_and(|it| it.reaches_node())) {
                let why = format!("only an admin of the cluster may change the volumes of {}", app.key());
                return Err(refusal(format!("{why}, which mounts a path of a node")));
            }
            check(&transaction.state, volume)?;
        }
        let keys: Vec<_> = volumes.iter().map(Volume::key).filter(|_| !order.options.dry_run).collect();
        held.extend(keys.clone());
        self.apps.stir();
        Ok(Hold(self, keys))
    }

    fn live_node(&self, name: &str) -> Result<Node, Status> {
        match self.state().node(&name.trim().to_ascii_lowercase()) {
            Some(node) if self.is_live(node.id) => Ok(node.clone()),
            Some(_) => Err(refusal(format!("node {name} does not answer"))),
            None => Err(refusal(format!("there is no node {name:?}: `zctl nodes` lists them"))),
        }
    }

    /// The node that new content for `volume` goes to: the one asked for, its own, or else the only one that could run its app.
    fn destination(&self, volume: &Volume, asked: &str) -> Result<Node, Status> {
        let (state, hint) = (self.state(), |why: &str| {
            refusal(format!("{why}: say with --node where volume {} is to be", volume.name))
        });
        let mut engines = state.nodes().filter(|it| self.heard_from(it.id).agent.is_some_and(|it| it.docker));
        let node = match (asked, volume.node.as_str()) {
            ("", "") => engines
                .next()
                .filter(|_| engines.next().is_none())
                .cloned()
                .ok_or_else(|| hint("it is on no node yet"))?,
            ("", own) => self.live_node(own).map_err(|status| hint(status.message()))?,
            (asked, _) => self.live_node(asked)?,
        };
        match node {
            _ if node.drained => Err(refusal(format!("node {} is drained", node.name))),
            _ if node.cordoned && node.name != volume.node => Err(refusal(format!("node {} is cordoned", node.name))),
            node => Ok(node),
        }
    }

    pub(crate) async fn add_volume(
        self: &Arc<Self>,
        order: &Order,
        request: &VolumeRequest,
    ) -> Result<Outcome, Status> {
        let mut volume = new_volume(&order.cause.place.project, &order.cause.place.environment, &parse(&request.name)?);
        if !request.node.is_empty() {
            volume.node = self.destination(&volume, &request.node)?.name;
        }
        self.change(order, |transaction| {
            if transaction.state.volume(&volume.key()).is_some() {
                return refuse(format!("there is a volume {} already", volume.name));
            }
            transaction.record("volume.added", &volume.name, "");
            transaction.put(Kind::Volume(volume.clone()));
            Ok(vec![Change::new("add", "volume", &volume.name)])
        })
        .await
    }

    /// What an earlier try of this order did, if one was stored. Its data has then been dealt with.
    async fn repeat(self: &Arc<Self>, order: &Order) -> Option<Result<Outcome, Status>> {
        order.receipt(&self.state()).transpose()?.ok()?;
        Some(self.change(order, |_| Ok(Vec::new())).await)
    }

    pub(crate) async fn remove_volume(
        self: &Arc<Self>,
        order: &Order,
        request: &VolumeRequest,
    ) -> Result<Outcome, Status> {
        if let Some(outcome) = self.repeat(order).await {
            return outcome;
        }
        let volume = find(&self.state(), &order.cause.place, &request.name)?;
        let (name, is_away) = (&volume.name, volume.is_used() && self.live_node(&volume.node).is_err());
        let check = |state: &State, volume: &Volume| match is_away {
            true if request.force => Ok(()),
            true => Err(refusal(format!(
                "node {} does not answer: with --force, volume {name} goes and its files stay there",
                volume.node
            ))),
            false => check_unmounted(state, volume),
        };
        let judge = |state: &State| match state.app_with(&volume) {
            Some(app) => {
                Err(refusal(format!("the manifest of {} names volume {name}: drop it there first", app.key())))
            }
            None => check_confirmed(&volume, request.confirmed || order.options.dry_run),
        };
        let _hold = self
            .hold(order, std::slice::from_ref(&volume), |state, it| check(state, it).and_then(|()| judge(state)))
            .await?;
        let outcome = self.change(order, |transaction| {
            if let Err(status) = judge(&transaction.state) {
                return refuse(status.message());
            } else if volume.last_snapshot_ms > 0 {
                let path = self.shelf_path(&snapshots::repository(&volume));
                transaction.warnings.push(format!("its snapshots stay at the backup destination, under {path}"));
            }
            transaction.remove(&volume.key());
            transaction.record("volume.removed", name, "");
            Ok(vec![Change::new("remove", "volume", name)])
        });
        Ok(self.delete_data(order, outcome.await?, std::slice::from_ref(&volume)).await)
    }

    /// That which `volumes` had before `outcome`.
    async fn delete_data(&self, order: &Order, mut outcome: Outcome, volumes: &[Volume]) -> Outcome {
        let is_done = outcome.problems.is_empty() && !order.options.dry_run;
        for volume in volumes.iter().filter(|it| is_done && it.is_used()) {
            // A snapshot that is under way must not see its files go.
            let _turn = self.turns.take(&snapshots::repository(volume)).await;
            let deleted = async {
                self.discard(&self.live_node(&volume.node).map_err(|it| it.message().to_owned())?, volume.item()).await
            };
            let warning = |why| {
                format!(
                    "the old files of volume {} stay in volumes/{} of that node's data directory: {why}",
                    volume.name, volume.data
                )
            };
            outcome.warnings.extend(deleted.await.err().map(warning));
        }
        outcome
    }
}
