//! Sends data to the cluster: the directories that a manifest builds, and an archive for a volume.

use std::collections::HashMap;
use std::io::Seek;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncRead;
use zarpa_proto::source;
use zarpa_proto::units::format_size;
use zarpa_proto::v1::frame::Kind;
use zarpa_proto::v1::{Manifest, Opening, Transfer};
use zarpa_proto::visit::End;

use crate::client::Client;
use crate::output;

/// Puts a digest in the place of each directory. All are packed before any is sent, and in a dry run none is.
pub(crate) async fn sources(client: &mut Client, manifest: &mut Manifest, is_dry: bool) -> Result<()> {
    let mut packed = HashMap::new();
    for app in &mut manifest.apps {
        let Some(build) = app.workload.as_mut().and_then(|it| it.build.as_mut()).filter(|it| it.is_local()) else {
            continue;
        };
        let (directory, mut file) = (std::mem::take(&mut build.context), tempfile::tempfile()?);
        let digest = source::pack(directory.as_ref(), &build.dockerfile, source::Modes::Own, &file);
        build.source = digest.with_context(|| format!("app {} can't be built from {directory}", app.name))?;
        file.rewind()?;
        packed.entry(build.source.clone()).or_insert((&app.name, file));
    }
    for (name, (app, file)) in packed.into_iter().filter(|_| !is_dry) {
        let (project, environment) = (manifest.project.clone(), manifest.environment.clone());
        let opening = Opening {
            project,
            environment,
            transfer: Some(Transfer { name, ..Transfer::default() }),
            ..Opening::default()
        };
        let size = format_size(file.metadata()?.len() as usize);
        let announce = || output::note(format_args!("{app}: uploading {size} of source"));
        send(client, opening, tokio::fs::File::from(file), announce)
            .await
            .with_context(|| format!("the source of app {app}"))?;
    }
    Ok(())
}

/// `begin` is called if the cluster turns out to want the data.
pub(crate) async fn send(
    client: &mut Client,
    opening: Opening,
    data: impl AsyncRead + Unpin,
    begin: impl FnOnce(),
) -> Result<()> {
    let End { mut inbox, outbox } = client.visit(opening).await?;
    let mut last = inbox.next().await;
    if let Some(Kind::End(_)) = last {
        begin();
        // If the cluster stops listening, its last frame says why.
        let pour = async { outbox.pour_all(data).await.err().filter(|_| !outbox.0.is_closed()) };
        last = tokio::select! {
            last = inbox.next() => last,
            Some(error) = pour => bail!("can't read it: {error}"),
        };
    }
    match last {
        Some(Kind::Exit(_)) => Ok(()),
        Some(Kind::Error(why)) => bail!(why),
        _ => bail!("the connection has ended too soon, so the outcome is unknown"),
    }
}
