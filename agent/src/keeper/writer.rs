//! What is special about an instance with volumes. It is their only writer, so a new release takes its place behind
//! the same gate, and it holds still for a snapshot.

use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use zarpa_proto::gate::Closure;
use zarpa_proto::v1::{Condition, Duty, InstanceReport};

use super::{Frozen, Keeper};
use crate::assignments::Assignment;
use crate::runtime::{self, Failure, Runtime};
use crate::step::{LOOK_AGAIN, Stage};

/// New requests wait for as long as the old ones take.
const MAX_DRAIN: Duration = Duration::from_secs(10);
const MAX_FREEZE: Duration = Duration::from_secs(120);
const RETRY_AFTER: Duration = Duration::from_secs(1);

impl Keeper {
    pub(super) fn is_superseded_by(&self, job: &Assignment) -> bool {
        job.release.number != self.job.release.number
            && job.release.has_volumes()
            && job.instance.duty() == Duty::Serving
    }

    /// The old release serves until all that the new one needs is here. If that fails, it goes on serving.
    pub(super) async fn change_release(&mut self, job: Assignment, orders: &mut watch::Receiver<Assignment>) {
        let (shared, id, revision) = (self.shared.clone(), job.instance.id, job.instance.revision);
        let next = runtime::of(&shared, &job, &self.stirred);
        shared.secrets.forget(id);
        // On the way back from a failed trial there is nothing to keep serving, and a start reports what is missing.
        let prepared = tokio::select! {
            prepared = next.prepare(), if job.is_on_trial => prepared,
            () = std::future::ready(()), if !job.is_on_trial => Ok(()),
            _ = orders.wait_for(|it| it.instance.revision != revision) => return shared.secrets.forget(id),
        };
        if let Err(Failure { detail, .. }) = prepared {
            shared.secrets.forget(id);
            shared.board.edit(id, |it| {
                (it.revision, it.proven, it.hopeless, it.reason) = (revision, false, true, detail);
            });
            return drop(timeout(10 * RETRY_AFTER, orders.changed()).await);
        }
        self.gate.close(Closure::Waking);
        // A connection that is not HTTP shows no end of its work, so it is for the app to close.
        let drain = if self.job.instance.protocol().is_http() { job.drain.min(MAX_DRAIN) } else { Duration::ZERO };
        let until = Instant::now() + drain;
        while self.gate.in_flight() > 0 && Instant::now() < until {
            sleep(LOOK_AGAIN).await;
        }
        while let Err(failure) = self.runtime.remove().await {
            shared.board.edit(id, |it| it.reason = failure.detail);
            sleep(RETRY_AFTER).await;
        }
        shared.board.edit(id, |it| {
            *it = InstanceReport { id, revision, condition: Condition::Starting.into(), ..InstanceReport::default() };
        });
        (self.runtime, self.job, self.stage, self.address) = (next, job, Stage::Stopped, None);
        (self.failure, self.failures, self.asked) = (None, None, None);
    }

    /// Its gate stays as it is, so requests are only delayed.
    pub(super) async fn freeze(&mut self, answer: Frozen) {
        let (shared, is_running) = (self.shared.clone(), self.stage == Stage::Running);
        let _moving = shared.moves.read().await;
        if hold_still(&mut *self.runtime, is_running, answer).await.is_err() {
            self.look().await;
        }
    }
}

/// Pauses what is running for as long as the answer is held. An error is that of its resuming.
pub(crate) async fn hold_still(runtime: &mut dyn Runtime, is_running: bool, answer: Frozen) -> Result<(), Failure> {
    if is_running && let Err(failure) = runtime.pause().await {
        let _ = answer.send(Err(failure.detail));
        return Ok(());
    }
    let (hold, released) = oneshot::channel();
    let _ = answer.send(Ok(hold));
    let _ = timeout(MAX_FREEZE, released).await;
    if is_running { runtime.resume().await } else { Ok(()) }
}
