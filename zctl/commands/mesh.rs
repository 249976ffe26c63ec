//! `zctl mesh`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};
use zarpa_proto::name;
use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{GetMeshRequest, MeshPeer, MeshStatus, PingMeshRequest, SetMeshRangeRequest};

use super::change::ChangeFlags;
use super::{Global, from_one_to};
use crate::output::{self, some};

const PING_EVERY: Duration = Duration::from_millis(250);

#[derive(Args)]
pub(super) struct Mesh {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Probe a node by the path that traffic takes; exits with 0 if it answers at all
    Ping {
        #[arg(value_parser = name::parse_node)]
        node: String,
        /// The number of probes
        #[arg(long, short, value_name = "N", default_value_t = 4, value_parser = from_one_to(100_000))]
        count: usize,
    },
    /// Move the mesh to another range of addresses; connections over it break
    #[command(after_help = "Example:\n  zctl mesh range 10.99.0.0/16")]
    Range {
        #[arg(value_name = "CIDR")]
        range: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

impl Mesh {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        match self.command {
            None => list(global).await?,
            Some(Command::Ping { node, count }) => ping(global, node, count).await?,
            Some(Command::Range { range, change }) => {
                let request = SetMeshRangeRequest { range, options: change.options() };
                let outcome = change.send(global, async |api| api.mesh.set_mesh_range(request.clone()).await).await?;
                return change.report(global, None, &outcome, None).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn list(global: &Global) -> Result<()> {
    let status = global.client()?.read(async |api| api.mesh.get_mesh(GetMeshRequest {}).await).await?;
    let MeshStatus { mesh_ip, range, device, listen, io, io_reason, offloads, peers, dropped, fault, off } = &status;
    if global.json {
        let with_own = |mut peer: Value| {
            (peer["io"], peer["offloads"]) = (json!(some(io)), json!(offloads));
            peer
        };
        output::json(&peers.iter().map(document).map(with_own).collect());
    } else if *off {
        output::line("This node runs with --mesh off, and reaches the others by mutual TLS on their API ports.");
    } else if !mesh_ip.is_empty() {
        let dropped =
            dropped.iter().filter(|(_, count)| **count > 0).map(|(reason, count)| format!("{count} {reason}"));
        output::facts([
            ("address", format!("{mesh_ip} in {range}, on {device}")),
            ("listen", listen.clone()),
            ("io", some(io_reason).map_or(io.clone(), |reason| format!("{io} ({reason})"))),
            ("offloads", some(&offloads.join(", ")).unwrap_or("none").to_owned()),
            ("dropped", dropped.collect::<Vec<_>>().join(", ")),
        ]);
        output::line("");
        output::table(
            ["PEER", "ADDRESS", "PATH", "RTT", "MTU", "HANDSHAKE", "SENT", "RECEIVED"],
            peers.iter().map(row),
        );
    } else if fault.is_empty() {
        output::line(format_args!("The mesh starts, in {range}, once the leader knows of a second node."));
    }
    if fault.is_empty() { Ok(()) } else { bail!("{fault}") }
}

async fn ping(global: &Global, node: String, count: usize) -> Result<()> {
    let (mut client, mut ticks, mut probes) = (global.client()?, interval(PING_EVERY), Vec::new());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let request = PingMeshRequest { node };
    for _ in 0..count {
        ticks.tick().await;
        let peer = client.read(async |api| api.mesh.ping_mesh(request.clone()).await).await?;
        if peer.mesh_ip.is_empty() {
            bail!("node {} is not on the mesh: `zctl mesh` on that node says why", peer.peer);
        }
        if !global.json {
            let outcome = peer.rtt_ms.map_or("no answer".to_owned(), rtt);
            output::line(format_args!("{} ({}), {}: {outcome}", peer.peer, peer.mesh_ip, path(&peer)));
        }
        probes.push(peer);
    }
    if global.json {
        output::json(&probes.iter().map(document).collect());
    }
    if probes.iter().all(|probe| probe.rtt_ms.is_none()) {
        bail!("node {} does not answer: check that it runs, and that both reach a control node's ports", request.node);
    }
    Ok(())
}

fn document(peer: &MeshPeer) -> Value {
    json!({
        "peer": peer.peer,
        "path": peer.path,
        "rtt_ms": peer.rtt_ms,
        "mesh_ip": some(&peer.mesh_ip),
        "transport": some(&peer.transport),
        "via": some(&peer.via),
        "mtu": Some(peer.mtu).filter(|mtu| *mtu > 0),
        "last_handshake": output::time(peer.last_handshake_ms),
        "sent_bytes": peer.sent_bytes,
        "received_bytes": peer.received_bytes,
    })
}

fn row(peer: &MeshPeer) -> [String; 8] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let age = |at: u64| format!("{}s ago", now_ms().saturating_sub(at) / 1000);
    [
        peer.peer.clone(),
        some(&peer.mesh_ip).unwrap_or("-").to_owned(),
        path(peer),
        or_dash(peer.rtt_ms.map(rtt)),
        or_dash((peer.mtu > 0).then(|| peer.mtu.to_string())),
        or_dash(Some(peer.last_handshake_ms).filter(|at| *at > 0).map(age)),
        ByteSize(peer.sent_bytes).to_string(),
        ByteSize(peer.received_bytes).to_string(),
    ]
}

fn path(peer: &MeshPeer) -> String {
    match peer.path.as_str() {
        "direct" => format!("direct to {}", peer.via),
        "relay" => format!("relay by {} over {}", peer.via, peer.transport.to_uppercase()),
        other => other.to_owned(),
    }
}

fn rtt(ms: f64) -> String {
    format!("{ms:.2} ms")
}
