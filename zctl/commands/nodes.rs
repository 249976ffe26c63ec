//! `zctl nodes`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::name;
use zarpa_proto::units::parse_duration;
use zarpa_proto::v1::{
    CreateJoinTokenRequest, ListNodesRequest, NodeStatus, RemoveNodeRequest, Role, UpdateNodeRequest,
};

use super::Global;
use super::change::ChangeFlags;
use crate::output;

#[derive(Args)]
pub(super) struct Nodes {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print a token with which a node joins: zctl serve --join TOKEN
    Token {
        /// A control node also keeps the state and may vote; run 1, 3 or 5 of them
        #[arg(long, value_parser = ["control", "worker"], default_value = "worker")]
        role: String,
        /// The worker takes no public traffic, and gets no certificate keys
        #[arg(long)]
        no_ingress: bool,
        /// Let any number of nodes join with it, and not just one
        #[arg(long)]
        reusable: bool,
        /// How long it lasts
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
        ttl: Duration,
    },
    /// Set or remove a node's labels
    Label {
        #[command(flatten)]
        node: OneNode,
        /// KEY=VALUE sets one, and KEY- removes one
        #[arg(required = true, value_name = "LABEL", value_parser = parse_label)]
        labels: Vec<(String, Option<String>)>,
    },
    /// Mark a node as not to be given new work; it goes on taking traffic
    Cordon(OneNode),
    /// Cordon a node, and move its instances to others
    Drain(OneNode),
    /// Let a node that is cordoned or drained be given work again
    Uncordon(OneNode),
    /// Remove a node, and lock it out
    Rm {
        #[command(flatten)]
        node: OneNode,
        /// Even if only it dials some app's upstreams
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
struct OneNode {
    #[arg(value_parser = name::parse_node)]
    name: String,
    #[command(flatten)]
    change: ChangeFlags,
}

fn parse_label(text: &str) -> Result<(String, Option<String>), &'static str> {
    match (text.split_once('='), text.strip_suffix('-')) {
        (Some((key, value)), _) => Ok((key.to_owned(), Some(value.to_owned()))),
        (None, Some(key)) => Ok((key.to_ascii_lowercase(), None)),
        (None, None) => Err("write KEY=VALUE, or KEY- to remove one"),
    }
}

impl Nodes {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let mut update = UpdateNodeRequest::default();
        let OneNode { name, change } = match self.command {
            None => return list(global).await.map(|()| ExitCode::SUCCESS),
            Some(Command::Token { role, no_ingress, reusable, ttl }) => {
                let role = if role == Role::Control.word() { Role::Control } else { Role::Worker };
                let request = CreateJoinTokenRequest {
                    role: role.into(),
                    no_ingress,
                    reusable,
                    ttl_ms: ttl.as_millis() as u64,
                    idempotency_key: crate::client::once().idempotency_key,
                };
                let secret = global
                    .client()?
                    .change(Duration::MAX, async |api| api.create_join_token(request.clone()).await)
                    .await?;
                output::secret(&secret.token, global.json);
                return Ok(ExitCode::SUCCESS);
            }
            Some(Command::Rm { node: OneNode { name, change }, force }) => {
                let request = RemoveNodeRequest { name, force, options: change.options() };
                let outcome = change.send(global, async |api| api.remove_node(request.clone()).await).await?;
                return change.report(global, None, &outcome, None).await;
            }
            Some(Command::Label { node, labels }) => {
                for (key, value) in labels {
                    match value {
                        Some(value) => drop(update.set_labels.insert(key, value)),
                        None => update.remove_labels.push(key),
                    }
                }
                node
            }
            Some(Command::Cordon(node)) => {
                update.cordoned = Some(true);
                node
            }
            Some(Command::Drain(node)) => {
                update.drain = true;
                node
            }
            Some(Command::Uncordon(node)) => {
                update.cordoned = Some(false);
                node
            }
        };
        let request = UpdateNodeRequest { name, options: change.options(), ..update };
        let outcome = change.send(global, async |api| api.update_node(request.clone()).await).await?;
        change.report(global, None, &outcome, None).await
    }
}

async fn list(global: &Global) -> Result<()> {
    let mut client = global.client()?;
    let nodes = client.list(async |api, page_token| {
        Ok(api
            .list_nodes(ListNodesRequest { page_size: 0, page_token })
            .await?
            .map(|page| (page.nodes, page.next_page_token)))
    });
    let nodes = nodes.await?.into_iter().filter_map(|mut status| Some((status.node.take()?, status)));
    if global.json {
        let documents = nodes.map(
            |(node, NodeStatus { status, voter, leader, revision, refusals, version, mesh_ip, disk_percent, .. })| {
                json!({
                    "name": node.name,
                    "role": node.role().word(),
                    "status": status,
                    "voter": voter,
                    "leader": leader,
                    "revision": revision,
                    "mesh_ip": output::some(&mesh_ip),
                    "address": node.address,
                    "ingress": node.ingress,
                    "cordoned": node.cordoned,
                    "labels": node.labels,
                    "refusals": refusals,
                    "disk_percent": disk_percent,
                    "version": version,
                })
            },
        );
        output::json(&documents.collect());
        return Ok(());
    }
    let rows = nodes.map(|(node, status)| {
        let part = match (node.role(), status.leader, status.voter) {
            (_, true, _) => "control, leader",
            (_, _, true) => "control, voter",
            (Role::Control, ..) => "control",
            _ if node.ingress => "worker",
            _ => "worker, no ingress",
        };
        let marks =
            [status.status].into_iter().chain(node.cordoned.then(|| "cordoned".to_owned())).chain(status.refusals);
        let labels = node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ");
        [
            node.name,
            part.to_owned(),
            marks.collect::<Vec<_>>().join(", "),
            status.revision.to_string(),
            node.address,
            status.mesh_ip,
            labels,
        ]
    });
    output::table(["NAME", "ROLE", "STATUS", "REVISION", "ADDRESS", "MESH", "LABELS"], rows);
    Ok(())
}
