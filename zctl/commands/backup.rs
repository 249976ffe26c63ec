//! `zctl backup`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zarpa_proto::units::{format_duration, format_size, parse_duration};
use zarpa_proto::v1::{
    self, BackupPlan, CreateBackupRequest, Destination, GetBackupPlanRequest, Hidden, ListBackupsRequest,
    SetBackupPlanRequest, VerifyBackupRequest,
};

use super::Global;
use super::change::ChangeFlags;
use crate::input;
use crate::output::{self, some, time};

#[derive(Args)]
#[command(after_help = "\
Without a command, shows where backups go and how the last one fared.

Example:
  zctl backup set s3://backups/zarpa --every 6h --keep 28")]
pub(super) struct Backup {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Say where backups go. It asks for the recovery passphrase, and sets that if there is none
    Set {
        /// s3://BUCKET[/PREFIX], or a directory of whichever node leads
        destination: String,
        #[command(flatten)]
        s3: S3Flags,
        /// How often; off for on demand only
        #[arg(long, value_name = "DURATION", default_value = "1d", value_parser = parse_every)]
        every: Duration,
        /// How many of the latest stay
        #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
        keep: u32,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Make no more. Those that exist stay
    Off {
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Make one now
    Now,
    /// List those that exist
    List,
    /// Read one back, and check that it would restore
    Verify {
        /// [default: the latest]
        name: Option<String>,
    },
}

#[derive(Args)]
#[command(next_help_heading = "S3, whose keys come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")]
pub(super) struct S3Flags {
    /// Of a server other than AWS
    #[arg(long, env = "AWS_ENDPOINT_URL", value_name = "URL")]
    endpoint: Option<String>,
    /// [default: us-east-1]
    #[arg(long, env = "AWS_REGION")]
    region: Option<String>,
}

fn parse_every(text: &str) -> Result<Duration> {
    if text.trim().eq_ignore_ascii_case("off") { Ok(Duration::ZERO) } else { Ok(parse_duration(text)?) }
}

impl S3Flags {
    pub(super) fn destination(&self, url: &str) -> Result<Destination> {
        if !url.contains("://") {
            return Ok(Destination { url: std::path::absolute(url)?.display().to_string(), ..Destination::default() });
        }
        let [access_key, secret_key] =
            ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| std::env::var(name).unwrap_or_default());
        let (endpoint, region) = (self.endpoint.clone().unwrap_or_default(), self.region.clone().unwrap_or_default());
        Ok(Destination { url: url.to_owned(), endpoint, region, access_key, secret_key: Hidden::of(secret_key) })
    }
}

impl Backup {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let set = async |plan, passphrase, change: ChangeFlags| {
            let request = SetBackupPlanRequest { plan: Some(plan), passphrase, options: change.options() };
            change.make(global, None, async |api| api.operations.set_backup_plan(request.clone()).await).await
        };
        let (mut client, tell) = (global.client()?, |backup: v1::Backup, what: &str| {
            if global.json {
                output::json(&to_json(&backup));
            } else {
                output::line(format_args!("{} {what}.", output::plain(&backup.name)));
            }
        });
        match self.command {
            Some(Command::Set { destination, s3, every, keep, change }) => {
                let (destination, every_ms) = (Some(s3.destination(&destination)?.into()), every.as_millis() as u64);
                let plan = BackupPlan { destination, every_ms, keep, ..BackupPlan::default() };
                return set(plan, input::new_secret("the recovery passphrase")?, change).await;
            }
            Some(Command::Off { change }) => return set(BackupPlan::default(), String::new(), change).await,
            Some(Command::Now) => {
                let made = client.read(async |api| api.operations.create_backup(CreateBackupRequest {}).await).await?;
                let gaps = made.gaps.join("\n");
                tell(made, "is made");
                ensure!(gaps.is_empty(), "it has the cluster's state, but these could not be saved with it:\n{gaps}");
            }
            Some(Command::Verify { name }) => {
                let request = VerifyBackupRequest { name: name.unwrap_or_default() };
                tell(client.read(async |api| api.operations.verify_backup(request.clone()).await).await?, "is whole");
            }
            Some(Command::List) => {
                let backups =
                    client.read(async |api| api.operations.list_backups(ListBackupsRequest {}).await).await?.backups;
                output::listing(global.json, &backups, to_json, ["NAME", "REVISION", "SIZE"], |it| {
                    [it.name.clone(), it.revision.to_string(), format_size(it.size as usize)]
                });
            }
            None => show(
                global,
                client.read(async |api| api.operations.get_backup_plan(GetBackupPlanRequest {}).await).await?,
            ),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn to_json(backup: &v1::Backup) -> Value {
    json!({ "name": backup.name, "time": time(backup.time_ms), "revision": backup.revision, "size": backup.size })
}

fn show(global: &Global, BackupPlan { destination, every_ms, keep, last_success_ms, failure, .. }: BackupPlan) {
    let (url, last) = (destination.map(|it| it.url), time(last_success_ms));
    let every = (every_ms > 0).then(|| format_duration(Duration::from_millis(every_ms)));
    match url {
        _ if global.json => output::json(
            &json!({ "destination": url, "every": every, "keep": keep, "last": last, "failure": some(&failure) }),
        ),
        None => output::line("There are no backups: `zctl backup set` says where they go."),
        Some(url) => output::facts([
            ("destination", url),
            ("every", every.unwrap_or_else(|| "on demand only".into())),
            ("keep", keep.to_string()),
            ("last", last.unwrap_or_else(|| "none yet".into())),
            ("failure", failure),
        ]),
    }
}
