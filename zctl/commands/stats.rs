//! `zctl stats`

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use zarpa_proto::units::{format_duration, format_size, parse_duration};
use zarpa_proto::v1::{GetStatsReply, GetStatsRequest, Point, Series};

use super::Global;
use crate::output::{self, some, time};

const WATCH_EVERY: Duration = Duration::from_secs(2);
const POINTS: u32 = 30;

#[derive(Args)]
pub(super) struct Stats {
    /// Only this app, and also on each node
    app: Option<String>,
    /// How far back, up to 31d
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    since: Duration,
    /// Keep running; with --json, print a document a line
    #[arg(long)]
    watch: bool,
}

pub(super) fn request(global: &Global, period: Duration) -> GetStatsRequest {
    let (project, environment) =
        (global.project.clone().unwrap_or_default(), global.environment.clone().unwrap_or_default());
    GetStatsRequest { project, environment, app: String::new(), period_ms: period.as_millis() as u64, points: POINTS }
}

impl Stats {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let (mut client, request) =
            (global.client()?, GetStatsRequest { app: self.app.unwrap_or_default(), ..request(global, self.since) });
        loop {
            let reply = client.read(async |api| api.operations.get_stats(request.clone()).await).await?;
            match (global.json, self.watch) {
                (true, true) => output::raw(format!("{}\n", reply.series.iter().map(to_json).collect::<Value>())),
                (true, false) => output::json(&reply.series.iter().map(to_json).collect()),
                (false, watch) => {
                    if watch {
                        output::clear();
                    }
                    table(&reply, self.since);
                }
            }
            reply
                .missing
                .iter()
                .for_each(|node| output::note(format_args!("warning: node {node} did not answer, and is left out")));
            if !self.watch {
                return Ok(());
            }
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }
}

fn point_json(Point { time_ms, requests, errors, rate, p50_ms, p99_ms, cpu, memory_bytes }: &Point) -> Value {
    json!({ "time": time(*time_ms), "requests": requests, "errors": errors, "rate": rate, "p50_ms": p50_ms, "p99_ms": p99_ms, "cpu": cpu, "memory_bytes": memory_bytes })
}

fn to_json(series: &Series) -> Value {
    let mut document = point_json(&series.total.unwrap_or_default());
    for (field, name) in [
        ("project", &series.project),
        ("environment", &series.environment),
        ("app", &series.app),
        ("node", &series.node),
    ] {
        document[field] = json!(some(name));
    }
    document["points"] = series.points.iter().map(point_json).collect();
    document
}

fn table(reply: &GetStatsReply, period: Duration) {
    let (nodes, apps): (Vec<_>, Vec<_>) = reply.series.iter().partition(|series| series.app.is_empty());
    let rows = apps.into_iter().chain(nodes).map(|series| {
        let (total, when) =
            (series.total.unwrap_or_default(), |is_known, text| if is_known { text } else { "-".to_owned() });
        let [p50, p99] = [total.p50_ms, total.p99_ms].map(|ms| when(total.requests > 0, format!("{ms:.1} ms")));
        [
            some(&series.app)
                .map_or("all".to_owned(), |app| format!("{}/{}/{app}", series.project, series.environment)),
            some(&series.node).unwrap_or("all").to_owned(),
            total.requests.to_string(),
            sparkline(series.points.iter().map(|point| point.rate)),
            total.errors.to_string(),
            p50,
            p99,
            when(
                total.memory_bytes > 0,
                format!("{:.0}% {}", 100.0 * total.cpu, sparkline(series.points.iter().map(|point| point.cpu))),
            ),
            when(total.memory_bytes > 0, format_size(total.memory_bytes as usize)),
        ]
    });
    output::table(
        [
            "APP",
            "NODE",
            "REQUESTS",
            &format!("LAST {}", format_duration(period)),
            "ERRORS",
            "P50",
            "P99",
            "CPU",
            "MEMORY",
        ],
        rows,
    );
}

fn sparkline(values: impl Iterator<Item = f64> + Clone) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let most = values.clone().fold(f64::MIN_POSITIVE, f64::max);
    values.map(|value| BARS[(value / most * 7.0).ceil() as usize % BARS.len()]).collect()
}
