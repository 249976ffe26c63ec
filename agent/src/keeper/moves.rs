//! Takes an instance from one stage to another, and its gate with it.

use std::time::{Duration, Instant};

use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use zarpa_proto::gate::{Barred, Closure, PACE};
use zarpa_proto::v1::{Condition, Duty, Load};

use super::Keeper;
use crate::health::{self, Streak};
use crate::runtime::{Failure, Rights, Seen};
use crate::step::Stage;

const RETRY_AFTER: Duration = Duration::from_secs(1);

impl Keeper {
    pub(super) async fn wake(&mut self) {
        let (started, is_for_request, is_paused) =
            (Instant::now(), self.gate.parked() > 0, self.stage != Stage::Stopped);
        if !self.is_inherited() {
            self.gate.close(if self.failures.is_some() { Closure::Restarting } else { Closure::Waking });
        }
        self.asked = None;
        // It was healthy when it was paused, and has done nothing since.
        let is_resumed = is_paused && self.address.is_some() && self.runtime.resume().await.is_ok();
        if !is_resumed && let Err(failure) = self.start().await {
            let is_up = failure.is_timeout;
            self.fail(failure);
            self.publish();
            if is_up {
                let _ = self.runtime.stop().await;
            }
            return;
        }
        (self.stage, self.failure, self.streak) = (Stage::Running, None, Streak::default());
        self.open();
        if is_for_request {
            self.shared.wakes.count(is_paused, started.elapsed());
        }
    }

    async fn start(&mut self) -> Result<(), Failure> {
        let (id, revision) = (self.job.instance.id, self.job.instance.revision);
        self.stage = Stage::Stopped;
        self.shared
            .board
            .edit(id, |it| (it.condition, it.revision, it.proven) = (Condition::Starting.into(), revision, false));
        let mut seen = self.runtime.start().await?;
        let (started, mut told) = (Instant::now(), Instant::now());
        loop {
            self.presence = match seen.clone() {
                Seen::Running(presence) | Seen::Paused(presence) => presence,
                Seen::Stopped(how) => return Err(Failure::exited(&how)),
            };
            let why = match health::probe(&self.job, &*self.runtime, self.presence.pid, &self.presence.addresses).await
            {
                Ok(address) => {
                    (self.address, self.up_since) = (address, Instant::now());
                    return Ok(());
                }
                Err(why) => why,
            };
            if started.elapsed() >= self.job.patience {
                let detail = format!(
                    "it was not ready in {}: {}",
                    zarpa_proto::units::format_duration(self.job.patience),
                    why.explain(&self.presence)
                );
                return Err(Failure { is_timeout: true, ..Failure::hopeless("the app did not become ready", detail) });
            }
            if told.elapsed() >= RETRY_AFTER {
                // Requests that wait for a slow start are load too.
                let load = self.job.scaling.map(|_| Load { concurrency: self.gate.parked() as f32, ..Load::default() });
                self.shared.board.edit(id, |it| (it.reason, it.load) = (why.explain(&self.presence), load));
                told = Instant::now();
            }
            // Every millisecond at first, and never so late as to add more than a fiftieth.
            let pause = (started.elapsed() / 50).clamp(Duration::from_millis(1), Duration::from_millis(200));
            if timeout(pause, self.stirred.notified()).await.is_ok() {
                seen = self.runtime.look().await.unwrap_or(seen);
            }
        }
    }

    pub(super) fn open(&mut self) {
        match self.address {
            Some(address) => self.gate.open(address),
            None => self.gate.close(Closure::Barred(Barred::Failed("the app has no port"))),
        }
        self.pace();
    }

    /// Lets the line at an open gate in, whatever else the keeper is busy with.
    pub(super) fn pace(&mut self) {
        if self.pacer.as_ref().is_none_or(JoinHandle::is_finished) {
            let gate = self.gate.clone();
            self.pacer = Some(tokio::spawn(async move {
                while gate.admit() {
                    sleep(PACE).await;
                }
            }));
        }
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        let count = self.failures.map_or(1, |(count, _)| count.saturating_add(1));
        if self.failure.as_ref().is_none_or(|last| last.detail != failure.detail) {
            tracing::warn!("an instance of {} has failed: {:?}", self.job.app, failure.detail);
        }
        let why = if failure.is_timeout { Barred::TimedOut } else { Barred::Failed(failure.public) };
        // After a first crash it is started again at once, and requests wait for that. On trial, they wait for the old release.
        if (count == 1 && self.stage == Stage::Running) || self.job.is_on_trial {
            self.gate.close(Closure::Restarting);
        } else if self.sleep().is_some() && self.job.instance.duty() != Duty::Starting {
            self.gate.turn_away(why);
        } else {
            self.gate.close(Closure::Barred(why));
        }
        if let Some(((_, done), _)) = self.nudge.take() {
            let _ = done.send(Err(failure.detail.clone()));
        }
        (self.stage, self.failures, self.failure) = (Stage::Stopped, Some((count, Instant::now())), Some(failure));
    }

    pub(super) async fn pause(&mut self, last_active: Instant) {
        if self.gate.is_open() && !self.gate.close_if_idle(last_active) {
            return sleep(PACE).await;
        }
        self.gate.close(Closure::Asleep);
        // What fails its health check must pass one before it gets a request again.
        if self.failure.take().is_some() {
            self.address = None;
            if self.runtime.rights() == Rights::All {
                return self.stop().await;
            }
        }
        match self.runtime.pause().await {
            Ok(()) => (self.stage, self.failures) = (self.paused(), None),
            Err(failure) => {
                tracing::warn!("can't pause an instance of {}: {:?}", self.job.app, failure.detail);
                self.open();
                self.look().await;
                sleep(RETRY_AFTER).await;
            }
        }
    }

    pub(super) async fn stop(&mut self) {
        self.gate.close(Closure::Asleep);
        match self.runtime.stop().await {
            Ok(()) => self.stage = Stage::Stopped,
            Err(_) => sleep(RETRY_AFTER).await,
        }
    }

    pub(super) async fn remove(&mut self) {
        let (id, revision) = (self.job.instance.id, self.job.instance.revision);
        self.gate.close(Closure::Barred(Barred::Retired));
        self.shared.board.edit(id, |it| (it.revision, it.load) = (revision, None));
        while let Err(failure) = self.runtime.remove().await {
            self.shared.board.edit(id, |it| it.reason = failure.detail);
            sleep(RETRY_AFTER).await;
        }
        self.shared.board.edit(id, |it| it.set_condition(Condition::Gone));
    }
}
