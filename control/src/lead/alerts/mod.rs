//! Alerts. `signs` says what holds now, `review` what fires and resolves, and `channels` tells people.
//!
//! A notice is an event, committed with the alert that it tells of. So a new leader neither repeats nor loses one.

mod channels;
mod deliver;
mod review;
mod settings;
mod signs;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tonic::Status;
use zarpa_proto::v1::object::Kind;

pub(super) use self::channels::checkpoint_of;
use self::review::{Memory, review};
pub(crate) use self::signs::BUILT_IN;
use self::signs::Watch;
pub(super) use self::signs::{expiring_certificates, failing_certificates};
use super::{Cause, Leader};
use crate::access::Place;
use crate::now_ms;

const NAME: &str = "alerts";
const FIRED: &str = "alert.fired";
const RESOLVED: &str = "alert.resolved";
/// The actor of a notice is this, its rule's owner, a slash and the rule.
const ACTOR: &str = "alert:";
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub(super) fn start(leader: &Arc<Leader>) {
    leader.spawn(channels::keep(leader.clone()));
    leader.spawn(run(leader.clone()));
}

async fn run(leader: Arc<Leader>) {
    let (mut watch, mut memory) = (Watch::default(), Memory::after(leader.state().checkpoint(NAME)));
    loop {
        sleep(LOOK_EVERY).await;
        let before = memory.clone();
        if pass(&leader, &mut watch, &mut memory).await.is_err() {
            memory = before;
        }
    }
}

/// Nothing else writes alerts, so they are as they were when the transaction begins.
async fn pass(leader: &Leader, watch: &mut Watch, memory: &mut Memory) -> Result<(), Status> {
    let state = leader.state();
    let verdict = review(&state, &watch.signs(leader, &state).await, memory, now_ms());
    if verdict.is_empty() {
        return Ok(());
    }
    let mut transaction = leader.begin(leader.own_cause()).await?;
    verdict.removed.iter().for_each(|key| transaction.remove(key));
    verdict.put.into_iter().for_each(|alert| transaction.put(Kind::Alert(alert)));
    for (is_firing, alert) in verdict.notices {
        let place = Place::new(&alert.project, &alert.environment);
        transaction.cause = Cause { place, ..Cause::new(&format!("{ACTOR}{}/{}", alert.owner, alert.rule), "") };
        transaction.record(if is_firing { FIRED } else { RESOLVED }, &alert.subject, alert.message);
    }
    transaction.set_checkpoint(NAME, memory.seen);
    // A full disk is something to be told of.
    transaction.is_urgent = true;
    transaction.commit().await.map(drop)
}
