//! `zctl restore` and `zctl recover`, which work on the files of a node that is not running.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::json;
use zarpa_control::backup::{self, Shelf};
use zarpa_proto::name;
use zarpa_proto::v1::AcceptRestoreRequest;

use super::Global;
use super::backup::S3Flags;
use super::change::ChangeFlags;
use crate::input;
use crate::output::{self, time};

#[derive(Args)]
#[command(after_help = "\
It asks for the recovery passphrase, and fills an empty --data-dir. `zctl serve` then runs the cluster's only
control node. A worker that holds more than the backup keeps serving that: `zctl restore --accept --dry-run`
lists what it would lose.")]
pub(super) struct Restore {
    /// A backup, or for the latest its directory or s3://BUCKET[/PREFIX]
    #[arg(required_unless_present = "accept")]
    source: Option<String>,
    /// The control node whose place this one takes, or a new name [default: the cluster's first]
    #[arg(long, env = "ZARPA_NAME", value_parser = name::parse_node)]
    name: Option<String>,
    /// On the restored cluster: have the nodes that hold more than the backup give that up
    #[arg(long, conflicts_with = "source")]
    accept: bool,
    #[command(flatten)]
    change: ChangeFlags,
    #[command(flatten)]
    s3: S3Flags,
}

impl Restore {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let Some(source) = &self.source else {
            let request = AcceptRestoreRequest { options: self.change.options() };
            return self
                .change
                .make(global, None, async |api| api.operations.accept_restore(request.clone()).await)
                .await;
        };
        let directory = global.data_dir()?;
        let taken = || format!("the data directory {directory} is not empty: pass another --data-dir");
        ensure!(self.change.dry_run || directory.is_empty(), taken());
        let (file, bytes) = self.fetch(source).await?;
        let opened = backup::open(bytes, &input::secret("the recovery passphrase")?);
        let opened = opened.with_context(|| format!("{file} can't be restored, and nothing was written"))?;
        let (header, mut node) = (opened.header.clone(), None);
        if !self.change.dry_run {
            let claim = directory.claim()?;
            claim.mark_format()?;
            node = Some(backup::restore(directory.path(), opened, self.name.as_deref()).await?);
        }
        let (cluster, revision, time) =
            (output::plain(&header.cluster), header.revision, time(header.time_ms).unwrap_or_default());
        let what = format!("cluster {cluster} as of {time}, at revision {revision}");
        match node {
            _ if global.json => output::json(
                &json!({ "backup": file, "cluster": cluster, "time": time, "revision": revision, "node": node }),
            ),
            Some(node) => output::line(format_args!(
                "Restored {what}, as node {node}. Start it with `zctl serve`, and resume backups with `zctl backup set`."
            )),
            None => output::line(format_args!("This would restore {what}. Nothing was written.")),
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn fetch(&self, source: &str) -> Result<(String, Vec<u8>)> {
        if !source.contains("://") && !Path::new(source).is_dir() {
            return Ok((source.to_owned(), std::fs::read(source).with_context(|| format!("can't read {source}"))?));
        }
        let named = source.rsplit_once('/').filter(|(_, file)| file.ends_with(".backup"));
        let shelf = Shelf::new(&self.s3.destination(named.map_or(source, |(place, _)| place))?)?;
        let file = match named {
            Some((_, file)) => file.to_owned(),
            None => {
                let (mut all, cluster) =
                    (shelf.backups("").await?, |name: &str| name.split('_').next().map(str::to_owned));
                let latest = all.pop().with_context(|| format!("there is no backup in {source}"))?.name;
                if all.iter().any(|it| cluster(&it.name) != cluster(&latest)) {
                    bail!("{source} has backups of several clusters: name one, such as {latest}");
                }
                latest
            }
        };
        let bytes = shelf.get(&file).await?;
        Ok((file, bytes))
    }
}

pub(super) async fn recover(global: &Global) -> Result<()> {
    let directory = global.data_dir()?;
    let _claim = directory.claim()?;
    directory.check_format()?;
    zarpa_control::recover(directory.path()).await?;
    output::line(
        "This node is now the cluster's only control node. Start it with `zctl serve`, and let new ones join.",
    );
    Ok(())
}
