//! `zctl secrets` and `zctl unseal`

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::v1::{
    ListSecretsRequest, RemoveSecretRequest, RevealSecretRequest, SecretStatus, SetPassphraseRequest,
    SetSecretsRequest, UnsealRequest,
};
use zarpa_proto::{dotenv, name};

use super::Global;
use super::change::ChangeFlags;
use crate::input;
use crate::output::{self, time};

#[derive(Args)]
#[command(after_help = "\
A secret belongs to one environment. An app gets it by env = { DB_URL = { secret = \"db-url\" } }.

Examples:
  zctl secrets set db-url < url.txt
  zctl secrets import .env --deploy")]
pub(super) struct Secrets {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Set one, from standard input
    Set {
        name: String,
        #[command(flatten)]
        setting: Setting,
    },
    /// Set each NAME=VALUE of a .env file, all or none
    Import {
        /// Or - for standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        #[command(flatten)]
        setting: Setting,
    },
    /// Print one, and note that in the audit log
    Reveal { name: String },
    /// Remove one that no app uses
    Rm {
        name: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Set the recovery passphrase, which unseals nodes and opens backups, from standard input
    Passphrase {
        #[command(flatten)]
        change: ChangeFlags,
    },
}

#[derive(Args)]
struct Setting {
    /// Also roll out the apps that run an old value
    #[arg(long)]
    deploy: bool,
    #[command(flatten)]
    change: ChangeFlags,
}

impl Secrets {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let place = global.place();
        let (project, environment) = place.clone();
        let (values, Setting { deploy, change }) = match self.command {
            Some(Command::Set { name, setting }) => {
                let name = name::parse_secret(&name)
                    .ok()
                    .context("give the secret's name alone, and its value on standard input")?;
                ([(name, input::value("its value")?)].into(), setting)
            }
            Some(Command::Import { file, setting }) => {
                (read(&file).with_context(|| file.display().to_string())?, setting)
            }
            Some(Command::Rm { name, change }) => {
                let request = RemoveSecretRequest { project, environment, name, options: change.options() };
                return change
                    .make(global, Some(&place), async |api| api.secrets.remove_secret(request.clone()).await)
                    .await;
            }
            Some(Command::Passphrase { change }) => {
                let request = SetPassphraseRequest {
                    passphrase: input::new_secret("a new recovery passphrase")?,
                    options: change.options(),
                };
                return change.make(global, None, async |api| api.secrets.set_passphrase(request.clone()).await).await;
            }
            Some(Command::Reveal { name }) => {
                let request = RevealSecretRequest { project, environment, name };
                let value =
                    global.client()?.read(async |api| api.secrets.reveal_secret(request.clone()).await).await?.value;
                if global.json {
                    output::json(&json!({ "value": value }));
                } else {
                    output::value(&value);
                }
                return Ok(ExitCode::SUCCESS);
            }
            None => return list(global).await.map(|()| ExitCode::SUCCESS),
        };
        let request = SetSecretsRequest { project, environment, values, deploy, options: change.options() };
        change.make(global, Some(&place), async |api| api.secrets.set_secrets(request.clone()).await).await
    }
}

fn read(file: &Path) -> Result<BTreeMap<String, String>> {
    let values =
        dotenv::parse(if file == "-" { input::all(std::io::stdin()) } else { input::all(File::open(file)?) }?)?;
    ensure!(!values.is_empty(), "it has no NAME=VALUE");
    Ok(values)
}

async fn list(global: &Global) -> Result<()> {
    let (mut client, flag) = (global.client()?, |flag: &Option<String>| flag.clone().unwrap_or_default());
    let secrets = client.list(async |api, page_token| {
        let request = ListSecretsRequest {
            project: flag(&global.project),
            environment: flag(&global.environment),
            page_size: 0,
            page_token,
        };
        Ok(api.secrets.list_secrets(request).await?.map(|page| (page.secrets, page.next_page_token)))
    });
    let document = |SecretStatus { project, environment, name, updated_ms, actor, apps, stale }: &_| json!({ "project": project, "environment": environment, "name": name, "updated": time(*updated_ms), "actor": actor, "apps": apps, "stale": stale });
    output::listing(global.json, &secrets.await?, document, ["PROJECT", "NAME", "UPDATED", "BY", "USED BY"], |it| {
        let apps: Vec<_> = it
            .apps
            .iter()
            .map(|app| if it.stale.contains(app) { format!("{app} (old value)") } else { app.clone() })
            .collect();
        [
            format!("{}/{}", it.project, it.environment),
            it.name.clone(),
            time(it.updated_ms).unwrap_or_default(),
            it.actor.clone(),
            apps.join(", "),
        ]
    });
    Ok(())
}

pub(super) async fn unseal(global: &Global) -> Result<()> {
    let request = UnsealRequest { passphrase: input::secret("the recovery passphrase")? };
    let was_sealed = global.client()?.read(async |api| api.secrets.unseal(request.clone()).await).await?.was_sealed;
    match (global.json, was_sealed) {
        (true, _) => output::json(&json!({ "was_sealed": was_sealed })),
        (_, true) => output::line("The node is unsealed, and gives the key to the other control nodes."),
        (_, false) => output::line("The passphrase is right. The node was not sealed."),
    }
    Ok(())
}
