//! Looks after one instance for its whole life. But for a handover, it alone opens and closes that instance's gate.

mod moves;
mod rest;
mod writer;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, sleep_until};
use zarpa_proto::gate::{Barred, Closure, Gate};
use zarpa_proto::v1::{Condition, Duty, Sleep};

pub(crate) use self::writer::hold_still;
use crate::Shared;
use crate::assignments::Assignment;
use crate::health::Streak;
use crate::load::Meter;
use crate::runtime::{self, Failure, Presence, Rights, Runtime, Seen};
use crate::step::{self, Facts, Stage, Step};

/// What a user wants it to be, and where to say how that went.
pub(crate) type Nudged = (Condition, oneshot::Sender<Result<(), String>>);

pub(crate) type Frozen = oneshot::Sender<Result<oneshot::Sender<()>, String>>;

pub(crate) enum Plea {
    Become(Nudged),
    /// That it writes nothing for as long as the answer is held, and is not closed.
    Freeze(Frozen),
}

struct Keeper {
    shared: Arc<Shared>,
    job: Assignment,
    gate: Arc<Gate>,
    runtime: Box<dyn Runtime>,
    /// Told when the instance may have changed by itself.
    stirred: Arc<Notify>,
    stage: Stage,
    duty_since: Instant,
    presence: Presence,
    /// The one of its addresses that has answered.
    address: Option<SocketAddr>,
    /// When it last came up from stopped.
    up_since: Instant,
    failures: Option<(u32, Instant)>,
    failure: Option<Failure>,
    asked: Option<Condition>,
    nudge: Option<(Nudged, Instant)>,
    streak: Streak,
    meter: Meter,
    pacer: Option<JoinHandle<()>>,
}

/// Not `async`: a container must be known as somebody's before the engine is next swept.
pub(crate) fn keep(
    shared: Arc<Shared>,
    mut orders: watch::Receiver<Assignment>,
    mut nudges: mpsc::Receiver<Plea>,
) -> impl Future<Output = ()> {
    let (job, stirred, now) = (orders.borrow_and_update().clone(), Arc::new(Notify::new()), Instant::now());
    let runtime = runtime::of(&shared, &job, &stirred);
    let mut keeper = Keeper {
        gate: shared.config.gates.get(job.instance.id),
        stage: Stage::Stopped,
        duty_since: now,
        presence: Presence::default(),
        address: None,
        up_since: now,
        failures: None,
        failure: None,
        asked: None,
        nudge: None,
        streak: Streak::default(),
        meter: Meter::default(),
        pacer: None,
        shared,
        job,
        runtime,
        stirred,
    };
    async move {
        let shared = keeper.shared.clone();
        if shared.stop.run_until_cancelled(keeper.run(&mut orders, &mut nudges)).await.is_none() {
            return keeper.runtime.let_go().await;
        }
        let id = keeper.job.instance.id;
        drop(keeper);
        shared.secrets.forget(id);
        // The leader must see that it is gone.
        shared.stop.run_until_cancelled(orders.wait_for(|_| false)).await;
        shared.board.erase(id);
    }
}

impl Keeper {
    async fn run(&mut self, orders: &mut watch::Receiver<Assignment>, nudges: &mut mpsc::Receiver<Plea>) {
        if !self.is_inherited() {
            self.gate.close(Closure::Asleep);
        }
        self.look().await;
        loop {
            let job = orders.borrow_and_update().clone();
            if self.is_superseded_by(&job) {
                self.change_release(job, orders).await;
                continue;
            }
            self.take_orders(&job);
            let (facts, now) = (self.facts(), Instant::now());
            let (step, shared) = (step::next(&facts, now), self.shared.clone());
            let _moving = if matches!(step, Step::Pause | Step::Stop | Step::Remove) {
                Some(shared.moves.read().await)
            } else {
                None
            };
            match step {
                Step::Wake => {
                    // A start may take minutes, and is not finished for an instance that nobody wants.
                    let (gate, since) = (self.gate.clone(), (facts.duty == Duty::Leaving).then_some(facts.duty_since));
                    let release = job.release.number;
                    let dismissed = async {
                        let is_over =
                            |job: &Assignment| job.instance.duty() == Duty::Leaving || job.release.number != release;
                        if !orders.wait_for(is_over).await.is_ok_and(|job| job.instance.duty() == Duty::Leaving) {
                            return false;
                        }
                        let until = since.unwrap_or_else(Instant::now) + facts.drain;
                        while gate.parked() > 0 && Instant::now() < until {
                            sleep(step::LOOK_AGAIN).await;
                        }
                        true
                    };
                    tokio::select! {
                        () = self.wake() => {}
                        is_leaving = dismissed => if is_leaving {
                            self.gate.close(Closure::Barred(Barred::Retired));
                        },
                    }
                }
                Step::Pause => self.pause(facts.last_active).await,
                Step::Reclaim => {
                    self.stage = Stage::Paused { reclaim_at: None };
                    self.runtime.reclaim().await;
                }
                Step::Stop => self.stop().await,
                Step::Remove => return self.remove().await,
                Step::Rest(until) => {
                    let due = until.into_iter().chain(self.tend(now).await).min();
                    self.publish();
                    tokio::select! {
                        Ok(()) = orders.changed() => {}
                        () = self.gate.wanted() => self.pace(),
                        () = self.stirred.notified() => self.look().await,
                        Some(plea) = nudges.recv(), if self.nudge.is_none() => match plea {
                            Plea::Become(nudged) => self.take_nudge(nudged),
                            Plea::Freeze(answer) => self.freeze(answer).await,
                        },
                        () = sleep_until(due.unwrap_or(now).into()), if due.is_some() => {}
                    }
                }
            }
        }
    }

    fn take_orders(&mut self, job: &Assignment) {
        if job.is_on_trial != self.job.is_on_trial {
            self.gate.touch();
        }
        if job.instance.duty != self.job.instance.duty {
            (self.duty_since, self.asked) = (Instant::now(), None);
            if job.instance.duty().is_active() {
                self.gate.touch();
            }
        }
        if *job != self.job {
            self.job = job.clone();
        }
    }

    /// A container's label is the only permission to pause it, and none to stop it.
    fn sleep(&self) -> Option<Sleep> {
        let usual = || Sleep {
            after_ms: Sleep::DEFAULT_AFTER_MS,
            reclaim_after_ms: Sleep::DEFAULT_RECLAIM_MS,
            ..Sleep::default()
        };
        match self.runtime.rights() {
            Rights::All => self.job.sleep.clone(),
            Rights::Pause(after) => {
                let sleep = self.job.sleep.clone().unwrap_or_else(usual);
                Some(Sleep { after_ms: after.unwrap_or(sleep.after_ms), stop_after_ms: 0, ..sleep })
            }
            Rights::None => None,
        }
    }

    fn facts(&self) -> Facts {
        Facts {
            stage: self.stage,
            duty: if self.job.is_on_trial { Duty::Starting } else { self.job.instance.duty() },
            duty_since: self.duty_since,
            drain: self.job.drain,
            sleep: self.sleep(),
            asked: self.asked,
            is_wanted: self.gate.parked() > 0
                || self.is_inherited()
                || matches!(self.gate.closure(), Some(Closure::Waking | Closure::Restarting)),
            in_flight: self.gate.in_flight(),
            last_active: self.gate.last_active(),
            failures: self.failures,
        }
    }

    /// Takes in whatever has happened to it without the keeper's doing.
    async fn look(&mut self) {
        let Ok(seen) = self.runtime.look().await else { return };
        match (self.stage, seen) {
            (Stage::Running, Seen::Running(presence)) if presence == self.presence => {}
            (_, Seen::Running(_)) if self.is_inherited() => {}
            (_, Seen::Stopped(_)) if self.is_inherited() => self.gate.close(Closure::Waking),
            (Stage::Running, Seen::Stopped(how)) => self.fail(Failure::exited(&how)),
            (Stage::Paused { .. }, Seen::Paused(_)) | (Stage::Stopped, Seen::Stopped(_)) => {}
            (Stage::Paused { .. }, Seen::Stopped(_)) => self.stage = Stage::Stopped,
            (_, Seen::Paused(presence)) => {
                self.gate.close(Closure::Asleep);
                (self.presence, self.stage) = (presence, self.paused());
            }
            (_, Seen::Running(_)) => {
                self.gate.close(Closure::Waking);
                self.stage = Stage::Stopped;
            }
        }
    }

    /// A handover has opened its gate, which stays so while the keeper finds it running.
    fn is_inherited(&self) -> bool {
        self.stage == Stage::Stopped && self.gate.is_open()
    }

    fn paused(&self) -> Stage {
        let after = self.sleep().map_or(Sleep::DEFAULT_RECLAIM_MS, |sleep| sleep.reclaim_after_ms);
        Stage::Paused { reclaim_at: Some(Instant::now() + Duration::from_millis(after)) }
    }
}
