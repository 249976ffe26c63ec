//! What each app's instances use of this machine, for its history.

use std::collections::HashMap;

use futures_util::future::join_all;
use tokio::sync::Mutex;
use zarpa_proto::v1::{Condition, Sample, Tick};

use crate::assignments::Assignment;
use crate::{Shared, docker, launched, machine};

/// The CPU time of each instance when it was last read. The machine's is under zero.
#[derive(Default)]
pub(crate) struct Readings(Mutex<HashMap<u64, u64>>);

/// Since the last call. CPU time counts from an instance's first reading.
pub(crate) async fn measure(shared: &Shared, jobs: Vec<Assignment>) -> Tick {
    let mut readings = shared.readings.0.lock().await;
    let is_up = |job: &Assignment| {
        let report = shared.board.subscribe();
        let condition = report
            .borrow()
            .instances
            .iter()
            .find(|it| it.id == job.instance.id)
            .map(zarpa_proto::v1::InstanceReport::condition);
        matches!(condition, Some(Condition::Starting | Condition::Running | Condition::Paused))
    };
    let measured = jobs.into_iter().filter(is_up).map(async |job| {
        let usage = if job.workload().is_command() {
            let group = launched::group(&shared.config, job.instance.id)?;
            tokio::task::spawn_blocking(move || machine::group_usage(group)).await.ok()?
        } else {
            docker::usage(shared, &job).await
        };
        Some((job.instance.id, job.app.as_str().to_owned(), usage?))
    });
    let (measured, machine) = (join_all(measured).await, machine::machine_usage().map(|it| (0, String::new(), it)));
    let (before, mut tick) = (std::mem::take(&mut *readings), Tick::default());
    for (id, key, usage) in measured.into_iter().flatten().chain(machine) {
        let used = before.get(&id).map_or(0, |earlier| usage.cpu_ns.checked_sub(*earlier).unwrap_or(usage.cpu_ns));
        readings.insert(id, usage.cpu_ns);
        let sample = Sample { cpu_ms: used / 1_000_000, memory_bytes: usage.memory_bytes, ..Sample::default() };
        tick.samples.entry(key).or_default().add(&sample);
    }
    tick
}
