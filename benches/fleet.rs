//! How delivery grows with the number of nodes, by the method in `docs/performance.md`.
//!
//! The control node is real. Each worker is simulated: it has an identity, a TLS connection and a stream of its
//! own, and confirms each change with the right digest, but it stores and serves nothing.

#[expect(dead_code, reason = "this benchmark has one real node")]
mod support;

use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{IntervalStream, WatchStream};
use zarpa_control::{Credentials, Enrolment, enrol};
use zarpa_proto::key::Key;
use zarpa_proto::trust::{self, NodeCertificate};
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::{Report, Update};

use self::support::{Node, median, wait_for};

const SIZES: [usize; 5] = [1, 10, 100, 300, 1000];
const CHANGES: usize = 41;
const HEARTBEAT: Duration = Duration::from_millis(400);
const IDLE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Replica {
    digests: HashMap<Key, u128>,
    digest: u128,
}

impl Replica {
    /// Returns the report that a whole change calls for.
    fn take(&mut self, update: Update) -> Option<Report> {
        let part = update.part?;
        let removed = part.removed.iter().map(|key| self.digests.remove(key.as_str()));
        self.digest = removed.flatten().fold(self.digest, |sum, old| sum ^ old);
        for object in part.put.iter().filter_map(|object| object.kind.as_ref()) {
            let new = u128::from_le_bytes(object.digest());
            self.digest ^= new ^ self.digests.insert(object.key(), new).unwrap_or(0);
        }
        let digest = self.digest.to_le_bytes().into();
        (!update.more).then(|| Report {
            sequence: update.sequence,
            revision: part.revision,
            digest,
            ..Report::default()
        })
    }
}

async fn follow(credentials: Credentials, leader: u64, address: String) -> Result<()> {
    let connection = trust::dial(credentials.to_nodes, &address, &NodeCertificate::server_name(leader)).await?;
    let (report, latest) = watch::channel(Report::default());
    let changes = WatchStream::new(latest.clone());
    let beats = IntervalStream::new(tokio::time::interval(HEARTBEAT)).map(move |_| latest.borrow().clone());
    let mut members = MembersClient::new(trust::channel_over(connection).await?);
    let (mut updates, mut replica) = (members.attach(changes.merge(beats)).await?.into_inner(), Replica::default());
    loop {
        if let Some(next) = replica.take(updates.message().await?.context("the leader has ended a stream")?) {
            report.send_replace(next);
        }
    }
}

/// The seconds of CPU that a process has used, and its resident pages.
fn usage(node: &Node) -> Result<(f64, f64)> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", node.process.as_ref().context("a process")?.id()))?;
    let field = |index| stat.split(' ').nth(index).and_then(|it| it.parse::<f64>().ok()).context("a field of stat");
    Ok(((field(13)? + field(14)?) / rustix::param::clock_ticks_per_second() as f64, field(23)?))
}

fn main() -> Result<()> {
    let (mut out, mut leader) = (std::io::stdout(), Node::new(0)?);
    leader.start("--threads 1")?;
    let token = leader.zctl("nodes token --reusable")?["token"].as_str().context("a token")?.to_owned();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let (_entered, mut workers) = (runtime.enter(), JoinSet::new());
    writeln!(
        out,
        "\n| Workers | Delivery, median ms | Longest | Leader's CPU a change, ms | Leader when idle, % of a core | Leader's memory, MiB |"
    )?;
    writeln!(out, "|--:|--:|--:|--:|--:|--:|")?;
    for size in SIZES {
        while workers.len() < size {
            let (directory, name) = (tempfile::tempdir()?, format!("w{}", workers.len()));
            let enrolment = Enrolment {
                name: &name,
                address: "",
                join_token: Some(&token),
                certificate_lifetime: IDLE,
                key_on_disk: true,
            };
            let credentials = runtime.block_on(enrol(directory.path(), &enrolment))?;
            let id = credentials.identity().controls.first().context("a control node")?.id;
            workers.spawn(follow(credentials, id, leader.address(17443)));
        }
        wait_for("every worker", || leader.nodes_that(|node| node["status"] == "ready") == size + 1)?;
        let (mut times, at_first) = (Vec::new(), usage(&leader)?.0);
        for change in 0..CHANGES {
            let outcome = leader.zctl(&format!("routes add fleet-{size}-{change}.test --to 127.0.0.1:1"))?;
            let serving = outcome["nodes"].as_array().context("a list")?.iter().filter(|it| it["status"] == "serving");
            ensure!(serving.count() == size + 1, "not every node has confirmed: {:?}", workers.try_join_next());
            times.push(outcome["phases_ms"]["deliver"].as_f64().context("the time of delivery")?);
        }
        let before = usage(&leader)?.0;
        std::thread::sleep(IDLE);
        let (after, pages) = usage(&leader)?;
        writeln!(
            out,
            "| {size} | {:.1} | {:.1} | {:.1} | {:.1} | {:.0} |",
            median(times.iter().copied()),
            times.iter().copied().fold(0.0, f64::max),
            1000.0 * (before - at_first) / CHANGES as f64,
            100.0 * (after - before) / IDLE.as_secs_f64(),
            pages * rustix::param::page_size() as f64 / f64::from(1 << 20),
        )?;
    }
    Ok(())
}
