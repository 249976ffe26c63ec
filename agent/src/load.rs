//! Measures an instance for the autoscaler.

use std::time::{Duration, Instant};

use zarpa_proto::gate::Gate;
use zarpa_proto::v1::{Load, Replicas};

use crate::runtime::Runtime;

const SAMPLE_EVERY: Duration = Duration::from_millis(100);
const SAMPLES: u32 = 10;

#[derive(Default)]
pub(crate) struct Meter {
    /// Over the last whole second.
    pub(crate) load: Option<Load>,
    period: Option<Period>,
    /// The CPU time used, and when that was read.
    cpu: Option<(u64, Instant)>,
}

struct Period {
    began: Instant,
    arrivals: u64,
    /// Of the requests in flight and parked.
    sum: u64,
    samples: u32,
    due: Instant,
}

impl Meter {
    /// `runtime` is absent while the instance sleeps. Returns when to call again.
    pub(crate) async fn tick(
        &mut self,
        scaling: Option<&Replicas>,
        gate: &Gate,
        runtime: Option<&dyn Runtime>,
        now: Instant,
    ) -> Option<Instant> {
        let Some(scaling) = scaling else {
            *self = Self::default();
            return None;
        };
        let begin = || Period { began: now, arrivals: gate.arrivals(), sum: 0, samples: 0, due: now + SAMPLE_EVERY };
        let Some(runtime) = runtime else {
            let idle =
                Load { concurrency: gate.parked() as f32, rps: 0.0, cpu_millis: Some(0.0), memory_bytes: Some(0) };
            *self = Self { load: Some(idle), ..Self::default() };
            return None;
        };
        let period = self.period.get_or_insert_with(begin);
        if now >= period.due {
            period.sum += gate.in_flight() + gate.parked() as u64;
            (period.samples, period.due) = (period.samples + 1, now + SAMPLE_EVERY);
        }
        if period.samples >= SAMPLES {
            let usage = if scaling.cpu > 0 || scaling.memory > 0 { runtime.usage().await } else { None };
            let before = std::mem::replace(&mut self.cpu, usage.as_ref().map(|usage| (usage.cpu_ns, Instant::now())));
            let used = before
                .zip(self.cpu)
                .and_then(|(before, after)| Some((after.0.checked_sub(before.0)?, after.1 - before.1)));
            self.load = Some(Load {
                concurrency: period.sum as f32 / period.samples as f32,
                rps: (gate.arrivals() - period.arrivals) as f32 / (now - period.began).as_secs_f32(),
                cpu_millis: used.map(|(ns, during)| ns as f32 / 1e6 / during.as_secs_f32()),
                memory_bytes: usage.map(|usage| usage.memory_bytes),
            });
            *period = begin();
        }
        Some(period.due)
    }
}
