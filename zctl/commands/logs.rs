//! `zctl logs`

use std::collections::HashSet;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use clap::Args;
use serde_json::{Value, json};
use zarpa_proto::units::{now_ms, parse_duration};
use zarpa_proto::v1::{LogLine, ReadLogsRequest};

use super::Global;
use crate::client::Client;
use crate::output::{self, time};

const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(super) struct Logs {
    app: String,
    /// Keep running, and show lines as they come
    #[arg(long, short)]
    follow: bool,
    /// Only from then on: a duration such as 10m, or a time in UTC such as 2030-01-31T12:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<u64>,
    /// Only this many lines from the end
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tail: Option<u32>,
}

pub(super) fn parse_since(text: &str) -> Result<u64> {
    let ago = parse_duration(text).ok().map(|ago| now_ms().saturating_sub(ago.as_millis() as u64));
    let at =
        || Some(humantime::parse_rfc3339_weak(text.trim()).ok()?.duration_since(UNIX_EPOCH).ok()?.as_millis() as u64);
    ago.or_else(at).ok_or_else(|| anyhow!("give a duration such as 10m, or a time such as 2030-01-31T12:00:00Z"))
}

/// What there is by now, in order. `request` then asks for what follows. Each node in `missed` has been warned of.
pub(super) async fn fetch(
    client: &mut Client,
    request: &mut ReadLogsRequest,
    missed: &mut HashSet<String>,
) -> Result<Vec<LogLine>> {
    // One node's next page may be older than another's last, so all are fetched before any is shown.
    let (mut lines, mut more, began) = (Vec::new(), true, now_ms());
    while more {
        let page = client.read(async |api| api.apps.read_logs(request.clone()).await).await?;
        for node in page.missing.into_iter().filter(|node| missed.insert(node.clone())) {
            output::note(format_args!("warning: node {node} does not answer, so its lines are missing"));
        }
        // An app may write faster than this reads.
        more = page.more && (page.lines.is_empty() || page.lines.iter().any(|line| line.time_ns / 1_000_000 < began));
        lines.extend(page.lines);
        (request.cursors, request.tail) = (page.cursors, 0);
    }
    lines.sort_by_key(|line| line.time_ns);
    Ok(lines)
}

impl Logs {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let ((project, environment), mut client, mut missed) = (global.place(), global.client()?, HashSet::new());
        let (since_ms, tail) = (self.since.unwrap_or(0), self.tail.unwrap_or(0));
        let mut request =
            ReadLogsRequest { project, environment, app: self.app, since_ms, tail, ..ReadLogsRequest::default() };
        loop {
            let tail = request.tail as usize;
            let lines = fetch(&mut client, &mut request, &mut missed).await?;
            let lines = lines[if tail == 0 { 0 } else { lines.len().saturating_sub(tail) }..].iter();
            match (global.json, self.follow) {
                (true, false) => output::json(&lines.map(to_json).collect()),
                (true, true) => output::raw(lines.map(|line| format!("{}\n", to_json(line))).collect::<String>()),
                (false, _) => output::raw(lines.map(to_text).collect::<String>()),
            }
            if !self.follow {
                return Ok(());
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

fn to_json(line: &LogLine) -> Value {
    json!({
        "time": time(line.time_ns / 1_000_000),
        "node": line.node,
        "instance": format!("{:016x}", line.instance),
        "release": line.release,
        "stream": if line.stderr { "stderr" } else { "stdout" },
        "text": line.text,
    })
}

fn to_text(line: &LogLine) -> String {
    let text: Vec<_> = line.text.split('\t').map(output::plain).collect();
    format!(
        "{} {} {:06x}  {}\n",
        time(line.time_ns / 1_000_000).unwrap_or_default(),
        line.node,
        line.instance >> 40,
        text.join("\t")
    )
}
