//! `zctl export`

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use zarpa_proto::v1::{ExportRequest, Manifest};
use zarpa_proto::{manifest, parts};

use super::{Global, projects};
use crate::client::Client;
use crate::output;

#[derive(Args)]
pub(super) struct Export {
    /// Write every environment to a file of its own in this empty directory, which `zctl apply -f DIR` takes
    #[arg(long, value_name = "DIR")]
    all: Option<PathBuf>,
}

impl Export {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        if let Some(directory) = self.all {
            return everything(global, &directory).await;
        }
        let (project, environment) = global.place();
        let whole = fetch(&mut global.client()?, ExportRequest { project, environment }).await?;
        if whole.apps.is_empty() && whole.routes.is_empty() && whole.ports.is_empty() {
            let place = format!("{}/{}", whole.project, whole.environment);
            output::note(format_args!("There is nothing in {place}; --project and --environment choose another."));
        }
        let text = manifest::export(&whole);
        if global.json {
            output::json(&json!({ "manifest": text }));
        } else {
            output::raw(text);
        }
        Ok(())
    }
}

async fn fetch(client: &mut Client, request: ExportRequest) -> Result<Manifest> {
    let mut stream = client.read(async |api| api.export(request.clone()).await).await?;
    let mut whole = Manifest { project: request.project, environment: request.environment, ..Manifest::default() };
    while let Some(part) = stream.message().await.context("the export was cut short")? {
        parts::join(&mut whole, part);
    }
    Ok(whole)
}

async fn everything(global: &Global, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory).with_context(|| format!("can't make {}", directory.display()))?;
    // A file from an earlier export would bring back what has gone since.
    let is_manifest = |entry: fs::DirEntry| entry.path().extension().is_some_and(|it| it == "toml");
    ensure!(
        !fs::read_dir(directory)?.flatten().any(is_manifest),
        "{} has manifests already: name an empty directory",
        directory.display()
    );
    let (mut client, mut files) = (global.client()?, Vec::new());
    for project in projects::fetch(global)
        .await?
        .into_iter()
        .filter(|it| global.project.as_ref().is_none_or(|name| *name == it.name))
    {
        for environment in project.environments.into_iter().filter(|it| it.apps + it.routes + it.ports > 0) {
            let file = directory.join(format!("{}.{}.toml", project.name, environment.name));
            let whole =
                fetch(&mut client, ExportRequest { project: project.name.clone(), environment: environment.name })
                    .await?;
            fs::write(&file, manifest::export(&whole)).with_context(|| format!("can't write {}", file.display()))?;
            files.push(file.display().to_string());
        }
    }
    if global.json {
        output::json(&json!({ "files": files }));
    } else {
        files.iter().for_each(output::line);
    }
    Ok(())
}
