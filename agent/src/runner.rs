//! Sees one attempt of a job's run through. A file says how far it has come, so that no restart begins it again.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use zarpa_kernel::files;
use zarpa_proto::units::format_duration;
use zarpa_proto::v1::{Condition, Duty, InstanceReport};

use crate::assignments::Assignment;
use crate::keeper::{Plea, hold_still};
use crate::runtime::{self, Failure, Runtime, Seen};
use crate::{Config, Shared};

const DIRECTORY: &str = "runs";
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// As `timeout` has it.
const OUT_OF_TIME: i32 = 124;

struct Runner {
    shared: Arc<Shared>,
    job: Assignment,
    runtime: Box<dyn Runtime>,
    stirred: Arc<Notify>,
    pleas: mpsc::Receiver<Plea>,
    /// Holds an `InstanceReport`.
    file: PathBuf,
}

fn report(condition: Condition, reason: String, exit_status: Option<i32>) -> InstanceReport {
    InstanceReport { condition: condition.into(), reason, exit_status, ..InstanceReport::default() }
}

/// Not `async`: a container must be known as somebody's before the engine is next swept.
pub(crate) fn run(
    shared: Arc<Shared>,
    mut orders: watch::Receiver<Assignment>,
    pleas: mpsc::Receiver<Plea>,
) -> impl Future<Output = ()> {
    let (job, stirred) = (orders.borrow_and_update().clone(), Arc::new(Notify::new()));
    let file = shared.config.directory.join(DIRECTORY).join(format!("{:016x}", job.instance.id));
    let mut runner =
        Runner { runtime: runtime::of(&shared, &job, &stirred), shared: shared.clone(), job, stirred, pleas, file };
    async move {
        if shared.stop.run_until_cancelled(runner.follow(&mut orders)).await.is_none() {
            runner.runtime.let_go().await;
        }
    }
}

/// Removes the files of the attempts that have ended while the node was down.
pub(crate) fn forget_all_but(config: &Config, is_known: impl Fn(u64) -> bool) {
    for file in fs::read_dir(config.directory.join(DIRECTORY)).into_iter().flatten().flatten() {
        if !u64::from_str_radix(&file.file_name().to_string_lossy(), 16).is_ok_and(&is_known) {
            let _ = fs::remove_file(file.path());
        }
    }
}

fn keep(file: &Path, report: &InstanceReport) -> Result<(), Failure> {
    let kept =
        fs::create_dir_all(file.with_file_name("")).and_then(|()| files::write_whole(file, &report.encode_to_vec()));
    kept.map_err(|error| Failure::new("", format!("{} can't be written: {error}", file.display())))
}

impl Runner {
    async fn follow(&mut self, orders: &mut watch::Receiver<Assignment>) {
        let attempt = async {
            self.attempt().await;
            std::future::pending::<()>().await;
        };
        tokio::select! {
            biased;
            _ = orders.wait_for(|job| job.instance.duty() == Duty::Leaving) => {}
            () = attempt => {}
        }
        self.job = orders.borrow().clone();
        while self.runtime.remove().await.is_err() {
            sleep(RETRY_AFTER).await;
        }
        self.publish(report(Condition::Gone, String::new(), None));
        self.refuse_pleas();
        let _ = orders.wait_for(|_| false).await;
        let _ = fs::remove_file(&self.file);
        self.shared.secrets.forget(self.job.instance.id);
        self.shared.board.erase(self.job.instance.id);
    }

    /// It writes nothing any more, so nobody need wait for it to hold still.
    fn refuse_pleas(&mut self) {
        self.pleas = mpsc::channel(1).1;
    }

    fn publish(&self, report: InstanceReport) {
        let (id, revision) = (self.job.instance.id, self.job.instance.revision);
        self.shared.board.edit(id, |it| *it = InstanceReport { id, revision, ..report });
    }

    async fn attempt(&mut self) {
        let kept = fs::read(&self.file).ok().and_then(|bytes| InstanceReport::decode(&bytes[..]).ok());
        let ended = match kept {
            Some(ended) if ended.condition() != Condition::Running => ended,
            kept => {
                let ended = self.await_end(kept.is_some()).await;
                let ended = ended.unwrap_or_else(|failure| report(Condition::Failed, failure.detail, None));
                let _ = keep(&self.file, &ended);
                ended
            }
        };
        // This also waits for its last lines.
        let _ = self.runtime.remove().await;
        self.publish(ended);
        self.refuse_pleas();
    }

    async fn await_end(&mut self, has_begun: bool) -> Result<InstanceReport, Failure> {
        let running = report(Condition::Running, String::new(), None);
        let (limit, since) =
            (Duration::from_millis(self.job.run.as_ref().map_or(0, |job| job.timeout_ms)), Instant::now());
        let mut seen = loop {
            match self.runtime.look().await {
                Ok(seen) => break seen,
                Err(failure) if !has_begun && since.elapsed() >= limit => return Err(failure),
                Err(failure) => self.publish(report(Condition::Starting, failure.detail, None)),
            }
            sleep(RETRY_AFTER).await;
        };
        if !has_begun {
            // An engine remembers that a container has run. Nothing but the file does that for a process.
            if self.job.workload().is_command() {
                keep(&self.file, &running)?;
            }
            if matches!(seen, Seen::Stopped(_)) && self.runtime.exit_status().is_none() {
                self.publish(report(Condition::Starting, String::new(), None));
                seen = self.runtime.start().await?;
            }
            keep(&self.file, &running)?;
        }
        self.publish(running);
        let spent = fs::metadata(&self.file).and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        let deadline = Instant::now() + limit.saturating_sub(spent.unwrap_or_default());
        loop {
            if let Seen::Stopped(how) = seen {
                let lost = || {
                    Failure::new("", "its outcome is unknown: its node has restarted or handed over, or it was removed")
                };
                return Ok(report(
                    Condition::Stopped,
                    format!("it {how}"),
                    Some(self.runtime.exit_status().ok_or_else(lost)?),
                ));
            }
            tokio::select! {
                biased;
                () = self.stirred.notified() => {}
                () = sleep_until(deadline) => {
                    let _ = self.runtime.stop().await;
                    let why = format!("it was stopped at its time limit of {}", format_duration(limit));
                    return Ok(report(Condition::Stopped, why, Some(OUT_OF_TIME)));
                }
                Some(Plea::Freeze(answer)) = self.pleas.recv() => drop(hold_still(&mut *self.runtime, true, answer).await),
            }
            seen = self.runtime.look().await.unwrap_or(seen);
        }
    }
}
