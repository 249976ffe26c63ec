//! Each node's history of its own traffic and load. The last minutes are in memory, and the rest is in `files`.

mod files;
mod report;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use zarpa_proto::v1::{Errand, ReadStats, Sample, Tick, errand};

pub(crate) use self::report::gather;
use crate::{Control, now_ms};

const SLOT_MS: u64 = 10_000;
const MINUTE_MS: u64 = 60_000;
const HOUR_MS: u64 = 60 * MINUTE_MS;
const RECENT_MS: u64 = 10 * MINUTE_MS;
/// However often somebody asks, the engine is asked no more than this.
const USAGE_EVERY_MS: u64 = 2000;
const USAGE_PATIENCE: Duration = Duration::from_secs(3);
/// The busiest apps that a tick keeps, and the samples that an answer holds.
const MAX_APPS: usize = 500;
const MAX_SAMPLES: usize = 24_000;

#[derive(Default)]
pub(crate) struct Recorder(Mutex<Record>);

#[derive(Default)]
struct Record {
    /// The edge's counters, and the agent's last reading, each with its time.
    counted: Tick,
    used: Tick,
    recent: VecDeque<Tick>,
    /// It is not in the files yet.
    minute: Tick,
}

pub(crate) async fn keep_recording(control: Arc<Control>) {
    /// So that a reading is surely in the new slot.
    const MARGIN_MS: u64 = 20;
    loop {
        control.stats.0.lock().await.update(&control).await;
        sleep(Duration::from_millis(SLOT_MS - now_ms() % SLOT_MS + MARGIN_MS)).await;
    }
}

/// One tick for each step that has anything, up to this moment.
pub(crate) async fn read(control: &Control, request: ReadStats) -> Vec<Tick> {
    let (from_ms, step_ms) = (request.from_ms, request.step_ms.max(SLOT_MS));
    let mut steps = BTreeMap::<u64, Tick>::new();
    let mut take = |mut tick: Tick| {
        tick.samples.retain(|key, _| request.prefixes.iter().any(|prefix| is_under(key, prefix)));
        let time_ms = tick.time_ms - tick.time_ms % step_ms;
        if time_ms >= from_ms {
            steps.entry(time_ms).or_insert_with(|| Tick::at(time_ms)).extend(&tick);
        }
    };
    let mut record = control.stats.0.lock().await;
    record.update(control).await;
    if step_ms < MINUTE_MS {
        record.recent.iter().cloned().for_each(&mut take);
    } else {
        let minute = record.minute.clone();
        crate::blocking(|| files::read(&control.config.directory, from_ms, step_ms >= HOUR_MS, &mut take)).await;
        take(minute);
    }
    let mut ticks: Vec<_> = steps.into_values().collect();
    let most = MAX_SAMPLES / ticks.len().max(1);
    keep_busiest(&mut ticks, most);
    ticks
}

/// A prefix is all of a key, or ends at a slash.
fn is_under(key: &str, prefix: &str) -> bool {
    key.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || prefix.is_empty() || prefix.ends_with('/'))
}

fn keep_busiest(ticks: &mut [Tick], most: usize) {
    if ticks.iter().map(|tick| tick.samples.len()).sum::<usize>() <= most {
        return;
    }
    let mut total = Tick::default();
    ticks.iter().for_each(|tick| total.extend(tick));
    let mut ranked: Vec<_> = total.samples.into_iter().collect();
    ranked.sort_by_key(|(key, sample)| Reverse((key.is_empty(), sample.requests(), sample.cpu_ms)));
    let kept: HashSet<_> = ranked.into_iter().take(most).map(|(key, _)| key).collect();
    ticks.iter_mut().for_each(|tick| tick.samples.retain(|key, _| kept.contains(key)));
}

impl Record {
    /// What has happened since the last reading goes to that reading's slot.
    async fn update(&mut self, control: &Control) {
        let (now, counted, none) = (now_ms(), control.local.traffic(), Sample::default());
        let since = if self.counted.time_ms == 0 { now } else { self.counted.time_ms };
        let mut tick = Tick::at(since - since % SLOT_MS);
        for (key, sample) in &counted.samples {
            let new = sample.since(self.counted.samples.get(key).unwrap_or(&none));
            for key in HashSet::from([key.as_str(), ""]).into_iter().filter(|_| new.requests() > 0) {
                tick.samples.entry(key.to_owned()).or_default().add(&new);
            }
        }
        self.counted = Tick { time_ms: now, ..counted };
        if now.abs_diff(self.used.time_ms) >= USAGE_EVERY_MS {
            let asked = control.local.run(Errand { id: 0, kind: Some(errand::Kind::Usage(true)) });
            let answer = timeout(USAGE_PATIENCE, asked).await.ok().and_then(Result::ok).unwrap_or_default();
            self.used = Tick { time_ms: now, ..answer.ticks.into_iter().next().unwrap_or_default() };
        }
        tick.extend(&self.used);
        self.used.samples.values_mut().for_each(|sample| sample.cpu_ms = 0);
        keep_busiest(std::slice::from_mut(&mut tick), MAX_APPS);

        let minute = |time_ms| time_ms - time_ms % MINUTE_MS;
        self.minute.time_ms = minute(tick.time_ms);
        self.minute.extend(&tick);
        if minute(now) != self.minute.time_ms {
            let over = std::mem::replace(&mut self.minute, Tick::at(minute(now)));
            // History is not worth a complaint each minute. A full disk has its own.
            let _ = crate::blocking(|| files::append(&control.config.directory, over)).await;
        }
        match self.recent.back_mut().filter(|last| last.time_ms == tick.time_ms) {
            Some(last) => last.extend(&tick),
            None => self.recent.push_back(tick),
        }
        self.recent.retain(|tick| now.abs_diff(tick.time_ms) <= RECENT_MS + MINUTE_MS);
    }
}
