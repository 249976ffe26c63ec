//! `zctl registries`

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::v1::{Hidden, ListRegistriesRequest, Registry, SetRegistryRequest};

use super::Global;
use super::change::ChangeFlags;
use crate::{input, output};

#[derive(Args)]
pub(super) struct Registries {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Give the project a login, with the password on standard input
    #[command(after_help = "Example:\n  zctl registries add registry.example.com --username ci < token.txt")]
    Add {
        /// As images name it, or docker.io
        host: String,
        #[arg(long, short)]
        username: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Remove a login
    Rm {
        host: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

impl Registries {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let project = global.place().0;
        let (registry, change) = match self.command {
            None => return list(global).await.map(|()| ExitCode::SUCCESS),
            Some(Command::Add { host, username, change }) => {
                (Registry { project, host, username, password: Hidden::of(input::value("the password")?) }, change)
            }
            Some(Command::Rm { host, change }) => (Registry { project, host, ..Registry::default() }, change),
        };
        let request = SetRegistryRequest { registry: Some(registry), options: change.options() };
        let outcome = change.send(global, async |api| api.apps.set_registry(request.clone()).await).await?;
        change.report(global, None, &outcome, None).await
    }
}

async fn list(global: &Global) -> Result<()> {
    let request = ListRegistriesRequest { project: global.project.clone().unwrap_or_default() };
    let registries = global
        .client()?
        .read(async |api| api.apps.list_registries(request.clone()).await)
        .await?
        .registries
        .into_iter();
    if global.json {
        output::json(
            &registries.map(|it| json!({ "project": it.project, "host": it.host, "username": it.username })).collect(),
        );
    } else {
        output::table(["PROJECT", "REGISTRY", "USER"], registries.map(|it| [it.project, it.host, it.username]));
    }
    Ok(())
}
