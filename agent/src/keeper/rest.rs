//! What a keeper does between moves: it answers users, checks health, measures and reports.

use std::time::{Duration, Instant};

use zarpa_proto::gate::{Barred, Closure};
use zarpa_proto::v1::Condition;

use super::{Keeper, Nudged};
use crate::health::{self, Unready, Verdict};
use crate::runtime::{Failure, Rights};
use crate::step::Stage;

/// A new instance has stayed up this long before it gets traffic; and any, before its failures are forgotten.
const PROVEN_AFTER: Duration = Duration::from_millis(500);
const STEADY_AFTER: Duration = Duration::from_secs(10);
/// Failed starts in a row that make a crash loop.
const CRASH_LOOP: u32 = 3;
/// For the requests of an app that is told to sleep to end.
const NUDGE_PATIENCE: Duration = Duration::from_secs(10);

impl Keeper {
    pub(super) fn take_nudge(&mut self, (wanted, done): Nudged) {
        match (wanted, self.runtime.rights()) {
            (Condition::Running, _) if self.stage == Stage::Running => self.gate.touch(),
            (Condition::Running, _) => self.gate.close(Closure::Waking),
            (Condition::Paused, Rights::Pause(_)) | (_, Rights::All) => self.asked = Some(wanted),
            _ => {
                return drop(done.send(Err(
                    "its container is somebody else's: only a label zarpa.sleep allows a pause".to_owned(),
                )));
            }
        }
        self.nudge = Some(((wanted, done), Instant::now() + NUDGE_PATIENCE));
    }

    /// The small duties of a rest. Returns when the next is due.
    pub(super) async fn tend(&mut self, now: Instant) -> Option<Instant> {
        let stage = self.stage;
        let is_done = |wanted| match stage {
            Stage::Running => wanted == Condition::Running,
            Stage::Paused { .. } => wanted == Condition::Paused,
            Stage::Stopped => wanted != Condition::Running,
        };
        if let Some(((wanted, done), _)) = self.nudge.take_if(|((wanted, _), until)| is_done(*wanted) || now >= *until)
        {
            self.publish();
            self.asked.take_if(|_| !is_done(wanted));
            let _ = done.send(if is_done(wanted) {
                Ok(())
            } else {
                Err("it is in use: requests are still open".to_owned())
            });
        }
        let runtime = (self.stage == Stage::Running).then_some(&*self.runtime);
        let measured = self.meter.tick(self.job.scaling.as_ref(), &self.gate, runtime, now).await;
        let mut due: Vec<_> = measured.into_iter().chain(self.nudge.as_ref().map(|(_, until)| *until)).collect();
        if self.stage == Stage::Running {
            self.failures.take_if(|_| now >= self.up_since + STEADY_AFTER);
            due.extend(
                [PROVEN_AFTER, STEADY_AFTER].map(|time| self.up_since + time).into_iter().filter(|at| *at > now),
            );
            if self.check_health(now).await {
                return Some(now);
            }
            due.extend(self.streak.next_due(&self.job, now));
        }
        due.into_iter().min()
    }

    /// Returns whether anything has changed.
    async fn check_health(&mut self, now: Instant) -> bool {
        if self.streak.next_due(&self.job, now).is_none_or(|due| now < due) {
            return false;
        }
        let probed = health::probe(&self.job, &*self.runtime, self.presence.pid, self.address.as_slice()).await;
        if let Err(Unready::Unchecked(_)) = probed {
            self.streak.postpone();
            return false;
        }
        let failure =
            probed.err().map(|why| Failure::new("the app fails its health check", why.explain(&self.presence)));
        match (self.streak.count(&self.job, failure.is_none()), failure) {
            (Verdict::Recovered, _) => {
                self.failure = None;
                self.open();
            }
            (Verdict::Stuck, Some(failure)) if self.runtime.rights() == Rights::All => {
                let _ = self.runtime.stop().await;
                self.fail(failure);
            }
            (Verdict::Unhealthy, Some(failure)) => {
                self.gate.close(Closure::Barred(Barred::Failed(failure.public)));
                self.failure = Some(failure);
            }
            _ => return false,
        }
        true
    }

    pub(super) fn publish(&self) {
        let failures = self.failures.map_or(0, |(count, _)| count);
        self.shared.board.edit(self.job.instance.id, |it| {
            it.set_condition(match (self.stage, &self.failure) {
                (_, Some(_)) => Condition::Failed,
                (Stage::Running, None) => Condition::Running,
                (Stage::Paused { .. }, None) => Condition::Paused,
                (Stage::Stopped, None) => Condition::Stopped,
            });
            (it.revision, it.failures, it.load) = (self.job.instance.revision, failures, self.meter.load);
            it.proven = it.condition() == Condition::Running && self.up_since.elapsed() >= PROVEN_AFTER;
            it.hopeless = self.failure.as_ref().is_some_and(|failure| failure.is_hopeless || failures >= CRASH_LOOP);
            it.reason = match &self.failure {
                Some(failure) if failures >= CRASH_LOOP && !failure.is_hopeless => {
                    format!("it keeps failing: {}", failure.detail)
                }
                failure => failure.as_ref().map(|failure| failure.detail.clone()).unwrap_or_default(),
            };
            it.address = self
                .address
                .filter(|_| self.stage != Stage::Stopped)
                .map(|address| address.to_string())
                .unwrap_or_default();
        });
    }
}
