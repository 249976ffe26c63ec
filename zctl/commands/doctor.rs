//! `zctl doctor`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde_json::json;
use zarpa_proto::v1::{Diagnosis, ExamineRequest};

use super::Global;
use crate::output::{self, count, some};

#[derive(Args)]
#[command(after_help = "\
It examines every node and the cluster. Where no node runs, it examines this machine for `zctl serve` with the
flags above. It exits with 1 if it finds an error.")]
pub(super) struct Doctor {
    #[cfg(feature = "node")]
    #[command(flatten)]
    machine: super::serve::Machine,
}

impl Doctor {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let mut client = global.client()?;
        let found = match client.vacant().await {
            #[cfg(feature = "node")]
            Some(directory) => {
                output::note(format_args!("No node runs in {directory}, so this examines the machine."));
                self.machine.examine(directory.path())
            }
            _ => client.read(async |api| api.operations.examine(ExamineRequest {}).await).await?.diagnoses,
        };
        let [warnings, errors] = ["warning", "error"].map(|level| found.iter().filter(|it| it.level == level).count());
        if global.json {
            let document = |it: &Diagnosis| json!({ "node": some(&it.node), "check": it.check, "level": it.level, "detail": it.detail, "fix": some(&it.fix) });
            output::json(&found.iter().map(document).collect());
        } else {
            let rows = found.into_iter().flat_map(|Diagnosis { node, check, level, detail, fix }| {
                let fix = some(&fix).map(|fix| [String::new(), String::new(), String::new(), format!("fix: {fix}")]);
                [Some([node, check, level, detail]), fix]
            });
            output::table(["NODE", "CHECK", "RESULT", "DETAIL"], rows.flatten());
            output::line(format_args!("{} and {}.", count(errors, "error"), count(warnings, "warning")));
        }
        Ok(if errors > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
