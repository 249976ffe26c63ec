//! Puts the nodes' histories together, by app and by node.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use zarpa_proto::v1::{GetStatsReply, Node, Point, ReadStats, Sample, Series, errand};

use super::{HOUR_MS, MINUTE_MS, RECENT_MS, SLOT_MS};
use crate::{Control, lead, now_ms};

const PATIENCE: Duration = Duration::from_secs(8);
const DAY_MS: u64 = 24 * HOUR_MS;
const MAX_POINTS: u32 = 120;
/// Keeps a reply within what a gRPC client takes by default.
const MAX_POINTS_IN_ALL: usize = 50_000;

/// `by_node` also gives each app on each node.
pub(crate) async fn gather(
    control: &Control,
    (period_ms, points): (u64, u32),
    prefixes: Vec<String>,
    by_node: bool,
) -> GetStatsReply {
    let period_ms = if period_ms == 0 { 5 * MINUTE_MS } else { period_ms.min(31 * DAY_MS) };
    let step_ms = period_ms.div_ceil(if points == 0 { 30 } else { points.min(MAX_POINTS).into() });
    let unit_ms = match period_ms {
        _ if period_ms > DAY_MS || step_ms >= HOUR_MS => HOUR_MS,
        _ if period_ms > RECENT_MS || step_ms >= MINUTE_MS => MINUTE_MS,
        _ => SLOT_MS,
    };
    let (step_ms, now, state) = (step_ms.next_multiple_of(unit_ms), now_ms(), control.state());
    let from_ms = (now - period_ms) / step_ms * step_ms;
    let request = errand::Kind::ReadStats(ReadStats { from_ms, step_ms, prefixes });
    let ask = async |node: &Node| (node.name.clone(), lead::errand(control, node, request.clone(), PATIENCE).await);

    let (mut all, mut missing) = (BTreeMap::<_, BTreeMap<u64, Sample>>::new(), Vec::new());
    for (node, answer) in join_all(state.nodes().map(ask)).await {
        let Ok(answer) = answer else {
            missing.push(node);
            continue;
        };
        for (time_ms, (app, sample)) in
            answer.ticks.iter().flat_map(|it| it.samples.iter().map(|each| (it.time_ms, each)))
        {
            let rows = [(!app.is_empty()).then_some(""), (app.is_empty() || by_node).then_some(node.as_str())];
            for node in rows.into_iter().flatten() {
                all.entry((app.clone(), node.to_owned())).or_default().entry(time_ms).or_default().add(sample);
            }
        }
    }
    let (times, now): (Vec<_>, _) = ((from_ms..=now).step_by(step_ms as usize).collect(), now_ms());
    let series = all.into_iter().take(MAX_POINTS_IN_ALL / times.len()).map(|((app, node), samples)| {
        let (mut names, mut total, none) =
            (app.split('/').skip(1).map(str::to_owned), Sample::default(), Sample::default());
        samples.values().for_each(|sample| total.extend(sample));
        // The step that has just begun may have no reading yet.
        let last = samples.range(times[times.len().saturating_sub(2)]..).next_back();
        total.memory_bytes = last.map_or(0, |(_, sample)| sample.memory_bytes);
        let at = |time_ms: &u64| {
            point(*time_ms, step_ms.min(now.saturating_sub(*time_ms)), samples.get(time_ms).unwrap_or(&none))
        };
        let [project, environment, app] = [(); 3].map(|()| names.next().unwrap_or_default());
        let (total, points) =
            (Some(point(from_ms, now.saturating_sub(from_ms), &total)), times.iter().map(at).collect());
        Series { project, environment, app, node, total, points }
    });
    GetStatsReply { series: series.collect(), step_ms, missing }
}

fn point(time_ms: u64, span_ms: u64, sample: &Sample) -> Point {
    let span_ms = span_ms.max(1000) as f64;
    Point {
        time_ms,
        requests: sample.requests(),
        errors: sample.errors,
        rate: sample.requests() as f64 * 1000.0 / span_ms,
        p50_ms: sample.quantile(0.5),
        p99_ms: sample.quantile(0.99),
        cpu: sample.cpu_ms as f64 / span_ms,
        memory_bytes: sample.memory_bytes,
    }
}
