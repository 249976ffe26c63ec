//! `zctl apply`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use zarpa_proto::manifest::{Loaded, Source};

use super::change::{self, ChangeFlags};
use super::{Global, ManifestLimits};

#[derive(Args)]
#[command(after_help = "\
A manifest owns what it declares: the next apply removes what it no longer lists, and leaves
alone what others made. When this returns with 0, the change is being served.

Examples:
  zctl apply -f zarpa.toml --dry-run
  zctl apply -f zarpa.toml --environment staging")]
pub(super) struct Apply {
    /// The manifest, or - for standard input
    #[arg(short, long, default_value = "zarpa.toml")]
    file: PathBuf,
    /// Allow removing an app, or more than half of the manifest's routes
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    change: ChangeFlags,
    #[command(flatten)]
    limits: ManifestLimits,
}

impl Apply {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let refuse = |error| change::refuse(global, error);
        let source = Source::read(&self.file, self.limits.into()).map_err(refuse)?;
        let Loaded { manifest, places, .. } = source.load(&global.scope()).map_err(refuse)?;
        let place = (manifest.project.clone(), manifest.environment.clone());

        let outcome = global.client()?.apply(manifest, self.change.options(), self.prune).await?;
        self.change.report(global, Some(&place), &outcome, Some(source.explain(&places, &outcome.problems)))
    }
}
