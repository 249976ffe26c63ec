//! `zctl audit`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::units::parse_duration;
use zarpa_proto::v1::{Archive, AuditEntry, ListAuditRequest, SetArchiveRequest};

use super::backup::S3Flags;
use super::change::ChangeFlags;
use super::logs::parse_since;
use super::{Global, from_one_to};
use crate::output::{self, some, time};

#[derive(Args)]
#[command(after_help = "Without a command, shows the latest entries that match, those in the archive too.")]
pub(super) struct Audit {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only those of this user, token or node
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only those that hold this text, in any case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only from then on: a duration such as 10m, or a time in UTC
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<u64>,
    /// Only up to then
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    until: Option<u64>,
    /// At most this many
    #[arg(long, short = 'n', value_name = "N", default_value_t = 100, value_parser = from_one_to(1 << 24))]
    limit: usize,
}

#[derive(Subcommand)]
enum Command {
    /// Copy the audit log and the events to S3 from now on
    Archive {
        /// s3://BUCKET[/PREFIX], an absolute path on the leader, or off
        destination: String,
        #[command(flatten)]
        s3: S3Flags,
        /// How often
        #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
        every: Duration,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

impl Audit {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        if let Some(Command::Archive { destination, s3, every, change }) = self.command {
            let destination = (destination != "off").then(|| s3.destination(&destination)).transpose()?.map(Box::new);
            let archive = Some(Archive { destination, every_ms: every.as_millis() as u64 });
            let request = SetArchiveRequest { archive, options: change.options() };
            return change.make(global, None, async |api| api.people.set_archive(request.clone()).await).await;
        }
        let mut request = ListAuditRequest {
            project: global.project.clone().unwrap_or_default(),
            environment: global.environment.clone().unwrap_or_default(),
            actor: self.actor.unwrap_or_default(),
            search: self.search.unwrap_or_default(),
            since_ms: self.since.unwrap_or(0),
            until_ms: self.until.unwrap_or(0),
            ..ListAuditRequest::default()
        };
        let (mut client, mut entries) = (global.client()?, Vec::new());
        while entries.len() < self.limit {
            request.page_size = (self.limit - entries.len()) as u32;
            let page = client.read(async |api| api.people.list_audit(request.clone()).await).await?;
            entries.extend(page.entries);
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                break;
            }
        }
        entries.reverse();
        let document = |it: &AuditEntry| {
            json!({
                "id": it.id,
                "time": time(it.time_ms),
                "actor": it.actor,
                "action": it.action,
                "project": some(&it.project),
                "environment": some(&it.environment),
                "object": it.object,
                "outcome": it.outcome,
                "reason": some(&it.reason),
                "correlation_id": it.correlation_id,
            })
        };
        output::listing(
            global.json,
            &entries,
            document,
            ["TIME", "ACTOR", "ACTION", "PROJECT", "OUTCOME", "OBJECT"],
            |it| {
                let place = format!("{}/{}", it.project, it.environment).trim_end_matches('/').to_owned();
                let object =
                    [&it.object, &it.reason].into_iter().filter_map(|text| some(text)).collect::<Vec<_>>().join(": ");
                [
                    time(it.time_ms).unwrap_or_default(),
                    it.actor.clone(),
                    it.action.clone(),
                    place,
                    it.outcome.clone(),
                    object,
                ]
            },
        );
        Ok(ExitCode::SUCCESS)
    }
}
