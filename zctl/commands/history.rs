//! `zctl history` and `zctl revert`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use zarpa_proto::v1::{ListHistoryRequest, RevertRequest, Revision};
use zarpa_proto::words::first_few;

use super::Global;
use super::change::ChangeFlags;
use crate::output::{self, time};

const CHANGES_SHOWN: usize = 3;

#[derive(Args)]
pub(super) struct Revert {
    /// As `zctl history` lists it
    revision: u64,
    #[command(flatten)]
    change: ChangeFlags,
}

impl Revert {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let request = RevertRequest { revision: self.revision, options: self.change.options() };
        let outcome = self.change.send(global, async |api| api.revert(request.clone()).await).await?;
        self.change.report(global, None, &outcome, None).await
    }
}

pub(super) async fn list(global: &Global) -> Result<()> {
    let mut client = global.client()?;
    let revisions = client.list(async |api, page_token| {
        Ok(api
            .list_history(ListHistoryRequest { page_size: 0, page_token })
            .await?
            .map(|page| (page.revisions, page.next_page_token)))
    });
    let revisions = revisions.await?.into_iter();
    if global.json {
        let documents = revisions.map(
            |Revision {
                 revision,
                 time_ms,
                 actor,
                 command,
                 project,
                 environment,
                 changes,
                 change_count,
                 revertible,
                 ..
             }| {
                let changes: Value =
                    changes.iter().map(|it| json!({ "action": it.action, "kind": it.kind, "name": it.name })).collect();
                json!({
                    "revision": revision,
                    "time": time(time_ms),
                    "actor": actor,
                    "command": command,
                    "project": project,
                    "environment": environment,
                    "changes": changes,
                    "change_count": change_count,
                    "revertible": revertible,
                })
            },
        );
        output::json(&documents.collect());
        return Ok(());
    }
    let rows = revisions.map(|it| {
        let changes = first_few(&it.changes, it.change_count as usize, CHANGES_SHOWN);
        let place = format!("{}/{}", it.project, it.environment);
        [it.revision.to_string(), time(it.time_ms).unwrap_or_default(), it.actor, it.command, place, changes]
    });
    output::table(["REVISION", "TIME", "ACTOR", "COMMAND", "PROJECT", "CHANGES"], rows);
    Ok(())
}
