//! `zctl export`

use anyhow::{Context, Result};
use zarpa_proto::v1::{ExportRequest, Manifest};
use zarpa_proto::{manifest, parts};

use super::Global;
use crate::output;

pub(super) async fn run(global: &Global) -> Result<()> {
    let (project, environment) = global.place();
    let mut whole = Manifest { project: project.clone(), environment: environment.clone(), ..Manifest::default() };
    let request = ExportRequest { project, environment };
    let mut stream = global.client()?.read(async |api| api.export(request.clone()).await).await?;
    while let Some(part) = stream.message().await.context("the export was cut short")? {
        parts::join(&mut whole, part);
    }
    if whole.apps.is_empty() && whole.routes.is_empty() {
        let place = format!("{}/{}", whole.project, whole.environment);
        output::note(format_args!("There is nothing in {place}; --project and --environment choose another."));
    }
    let text = manifest::export(&whole);
    if global.json {
        output::json(&serde_json::json!({ "manifest": text }));
    } else {
        output::raw(text);
    }
    Ok(())
}
