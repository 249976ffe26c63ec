//! `zctl login` and `zctl whoami`

use anyhow::Result;
use clap::Args;
use serde_json::json;
use zarpa_proto::v1::{Caller, WhoAmIRequest};

use super::Global;
use crate::client::{Client, Destination};
use crate::output;

/// Enough to outlast any likely outage, and few enough to try in turn.
const MAX_SERVERS: usize = 8;

#[derive(Args)]
#[command(after_help = "\
The token names its cluster's CA, so no other cluster is ever shown it. The addresses of the control
nodes are saved too, and later commands fail over between them.

Example:
  zctl login --server n1.example.com:7443 --token \"$TOKEN\"")]
pub(super) struct Login {
    /// Accept only the cluster CA with this SHA-256, in hex
    #[arg(long, value_name = "HEX")]
    fingerprint: Option<String>,
}

impl Login {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let mut context = global.given_context(self.fingerprint.as_deref())?;
        let caller = ask(Client::new(Destination::Cluster(context.clone()))).await?;
        let others: Vec<_> =
            caller.servers.iter().filter(|server| !context.servers.contains(server)).cloned().collect();
        context.servers.extend(others.into_iter().take(MAX_SERVERS));
        let name = global.context.as_deref().unwrap_or(&caller.cluster);
        let said = format!("Saved as context {name}, with the CA sha256:{}.", context.ca);
        context.save(name)?;
        output::note(said);
        show(global, caller);
        Ok(())
    }
}

pub(super) async fn whoami(global: &Global) -> Result<()> {
    show(global, ask(global.client()?).await?);
    Ok(())
}

async fn ask(mut client: Client) -> Result<Caller> {
    client.read(async |api| api.who_am_i(WhoAmIRequest {}).await).await
}

fn show(global: &Global, Caller { name, role, project, cluster, .. }: Caller) {
    if global.json {
        output::json(
            &json!({ "name": name, "role": role, "project": Some(project).filter(|it| !it.is_empty()), "cluster": cluster }),
        );
    } else {
        output::facts([("name", name), ("role", role), ("project", project), ("cluster", cluster)]);
    }
}
