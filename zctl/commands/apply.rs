//! `zctl apply`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use zarpa_proto::manifest::{Loaded, Source};
use zarpa_proto::v1::{ApplyRequest, ChangeOptions, Outcome, Verdict};

use super::change::{self, ChangeFlags};
use super::{Global, ManifestLimits};
use crate::upload;

#[derive(Args)]
#[command(after_help = "\
A manifest owns what it declares: the next apply removes what it no longer lists, and leaves
alone what others made. When this returns with 0, the change is being served.

Examples:
  zctl apply -f zarpa.toml --dry-run
  zctl apply -f zarpa.toml --environment staging")]
pub(super) struct Apply {
    /// The manifest, - for standard input, or a directory for each .toml in it
    #[arg(short, long, default_value = "zarpa.toml")]
    file: PathBuf,
    /// Allow removing an app, or more than half of the manifest's routes
    #[arg(long)]
    prune: bool,
    /// Allow giving an app an empty volume in place of one that has data
    #[arg(long)]
    allow_empty_volumes: bool,
    #[command(flatten)]
    change: ChangeFlags,
    #[command(flatten)]
    limits: ManifestLimits,
}

impl Apply {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let refuse = |error| change::refuse(global, error);
        let mut all = Vec::new();
        for file in self.files()? {
            let source = Source::read(&file, self.limits.into()).map_err(refuse)?;
            all.push((source.load(&global.scope()).map_err(refuse)?, source));
        }
        let (mut client, mut sum, is_alone) = (global.client()?, Outcome::default(), all.len() == 1);
        let (mut place, mut located, mut options) = (None, None, self.change.options());
        for (Loaded { mut manifest, places, .. }, source) in all {
            place = is_alone.then(|| (manifest.project.clone(), manifest.environment.clone()));
            upload::sources(&mut client, &mut manifest, self.change.dry_run).await?;
            let has_builds = manifest.apps.iter().flat_map(|app| &app.workload).any(|it| it.build.is_some());
            let (manifest, prune, allow_empty_volumes) = (Some(manifest), self.prune, self.allow_empty_volumes);
            let request =
                ApplyRequest { manifest, options: options.clone(), prune, allow_empty_volumes, ..Default::default() };
            if has_builds && self.change.may_take_steps() {
                let options = self.change.options();
                let first = client.apply(ApplyRequest { only_new_apps: true, options, ..request.clone() }).await?;
                if let Some(status) = self.change.await_step(global, place.as_ref(), &first).await? {
                    return Ok(status);
                }
                sum.changes.extend(first.changes);
            }
            let mut outcome = client.apply(request).await?;
            // Each file follows on from the one before, and is a request of its own.
            let if_revision = options.and_then(|it| it.if_revision).map(|_| outcome.revision);
            options = self.change.options().map(|it| ChangeOptions { if_revision, ..it });
            for earlier in sum.nodes.iter().filter(|it| it.status == "refused") {
                if let Some(node) = outcome.nodes.iter_mut().find(|it| it.name == earlier.name) {
                    node.status.clone_from(&earlier.status);
                    node.refusals.extend(earlier.refusals.iter().cloned());
                }
            }
            located = Some(source.explain(&places, &outcome.problems));
            sum = Outcome {
                changes: [sum.changes, outcome.changes].concat(),
                warnings: [sum.warnings, outcome.warnings].concat(),
                pending: [sum.pending, outcome.pending].concat(),
                ..outcome
            };
            if sum.verdict() != Verdict::Valid {
                if !sum.changes.is_empty() && !self.change.dry_run {
                    crate::output::note("The files before this one have been applied.");
                }
                break;
            }
        }
        self.change.report(global, place.as_ref(), &sum, located).await
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let Ok(entries) = std::fs::read_dir(&self.file) else { return Ok(vec![self.file.clone()]) };
        let mut files: Vec<_> = entries
            .flatten()
            .map(|entry| entry.path())
            .filter(|it| it.extension().is_some_and(|it| it == "toml"))
            .collect();
        ensure!(!files.is_empty(), "{} is a directory with no .toml file", self.file.display());
        files.sort();
        Ok(files)
    }
}
