//! `zctl upgrade`. It keeps no state: each node says what it runs, so doing it again resumes.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::{Value, json};
use zarpa_proto::name;
use zarpa_proto::v1::frame::Kind;
use zarpa_proto::v1::{Binary, GetBinaryRequest, Install, ListNodesRequest, NodeStatus, Opening, Role, Visit, visit};
use zarpa_proto::visit::End;

use super::Global;
use crate::checksum::checksum;
use crate::client::{Api, Client};
use crate::output;

/// Longer than a handover takes to fail.
const PATIENCE: Duration = Duration::from_secs(150);
const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Args)]
#[command(after_help = "\
Workers go first, then followers, and the leader last. It stops at the first failure, with that node on its
old binary. Run it again to resume.")]
pub(super) struct Upgrade {
    /// The new zctl
    binary: PathBuf,
    /// Refuse it unless it has this checksum, in hex
    #[arg(long, value_name = "HEX")]
    sha256: Option<String>,
    /// Leave these nodes as they are
    #[arg(long, value_name = "NODE", value_delimiter = ',', value_parser = name::parse_node)]
    skip: Vec<String>,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
}

struct Step {
    node: String,
    part: &'static str,
    running: Binary,
    /// "pending", "current", "upgraded" or "failed".
    status: &'static str,
}

fn name_of(status: &NodeStatus) -> &str {
    status.node.as_ref().map_or("", |node| &node.name)
}

/// Its place in the order, and the word for that.
fn part(status: &NodeStatus) -> (u8, &'static str) {
    match status.node.as_ref().map(zarpa_proto::v1::Node::role) {
        _ if status.leader => (2, "leader"),
        Some(Role::Control) => (1, "follower"),
        _ => (0, "worker"),
    }
}

async fn identify(client: &mut Client, node: &str) -> Result<Binary> {
    client.read(async |api| api.operations.get_binary(GetBinaryRequest { node: node.to_owned() }).await).await
}

impl Upgrade {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let sha256 = checksum(&self.binary).with_context(|| format!("can't read {}", self.binary.display()))?;
        let expected =
            self.sha256.as_ref().map(|text| text.trim().to_lowercase().trim_start_matches("sha256:").to_owned());
        ensure!(
            expected.is_none_or(|it| it == sha256),
            "{} has the checksum {sha256}, not the one given",
            self.binary.display()
        );
        let (mut client, mut steps) = (global.client()?, Vec::new());
        for status in self.ready_nodes(&mut client, Duration::from_secs(5)).await? {
            let (node, running) = (name_of(&status).to_owned(), identify(&mut client, name_of(&status)).await?);
            let is_current = running.sha256 == sha256;
            ensure!(
                is_current || running.obstacle.is_empty(),
                "node {node} can't be upgraded, since {}: pass --skip {node}",
                running.obstacle
            );
            steps.push(Step {
                node,
                part: part(&status).1,
                running,
                status: if is_current { "current" } else { "pending" },
            });
        }
        if !global.json {
            output::line(format_args!("The plan for sha256:{sha256}"));
            let rows = steps.iter().map(|it| {
                let running = format!("{} {:.12}", it.running.version, it.running.sha256);
                [it.node.clone(), it.part.to_owned(), running, it.status.to_owned()]
            });
            output::table(["NODE", "ROLE", "RUNS", "STATUS"], rows);
        }
        let rolled = if self.dry_run { Ok(()) } else { self.roll(&mut client, &mut steps, &sha256).await };
        if global.json {
            let nodes = steps.iter().map(
                |it| json!({ "name": it.node, "role": it.part, "version": it.running.version, "status": it.status }),
            );
            output::json(&json!({ "sha256": sha256, "nodes": nodes.collect::<Value>() }));
        }
        rolled
    }

    /// In the order of the upgrade, once all are ready.
    async fn ready_nodes(&self, client: &mut Client, patience: Duration) -> Result<Vec<NodeStatus>> {
        let page = async |api: &mut Api, page_token| {
            Ok(api
                .list_nodes(ListNodesRequest { page_size: 0, page_token })
                .await?
                .map(|page| (page.nodes, page.next_page_token)))
        };
        let started = Instant::now();
        loop {
            let mut nodes = client.list(page).await?;
            nodes.retain(|status| !self.skip.iter().any(|name| name == name_of(status)));
            nodes.sort_by_key(part);
            let Some(late) = nodes.iter().find(|status| status.status != "ready").map(name_of) else {
                return Ok(nodes);
            };
            ensure!(started.elapsed() < patience, "node {late} is not ready: mend that, or pass --skip {late}");
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// The order is worked out anew for each node, since another may have come to lead.
    async fn roll(&self, client: &mut Client, steps: &mut [Step], sha256: &str) -> Result<()> {
        loop {
            let order = self.ready_nodes(client, PATIENCE).await?;
            let pending = steps.iter_mut().filter(|step| step.status == "pending");
            let placed = pending.filter_map(|step| Some((order.iter().position(|it| name_of(it) == step.node)?, step)));
            let Some((_, step)) = placed.min_by_key(|(place, _)| *place) else { return Ok(()) };
            step.status = "failed";
            let installed = self.install(client, step, sha256).await;
            step.running = installed.with_context(|| format!("the upgrade has stopped at node {}", step.node))?;
            step.status = "upgraded";
            output::note(format_args!("Node {} runs version {} now.", step.node, output::plain(&step.running.version)));
        }
    }

    async fn install(&self, client: &mut Client, step: &Step, sha256: &str) -> Result<Binary> {
        let (file, kind) =
            (tokio::fs::File::open(&self.binary).await?, visit::Kind::Install(Install { sha256: sha256.to_owned() }));
        let opening = Opening {
            node: step.node.clone(),
            visit: Some(Visit { instance: 0, kind: Some(kind) }),
            ..Opening::default()
        };
        let End { mut inbox, outbox } = client.visit(opening).await?;
        let (sent, last) = tokio::join!(outbox.pour_all(file), inbox.next());
        match last {
            Some(Kind::Error(why)) => bail!("it stays on its old binary: {why}"),
            _ => sent.context("it stays on its old binary: the new one was cut short")?,
        }
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            match identify(client, &step.node).await {
                Ok(running) if running.sha256 == sha256 => return Ok(running),
                Ok(running) if running.pid != step.running.pid => {
                    bail!("it has gone back to its old binary, and its log says why")
                }
                _ => tokio::time::sleep(LOOK_EVERY).await,
            }
        }
        bail!("it has not come back with the new binary, and its log may say why")
    }
}
