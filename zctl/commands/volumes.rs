//! `zctl volumes`

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use zarpa_proto::name;
use zarpa_proto::units::format_size;
use zarpa_proto::v1::transfer::Kind;
use zarpa_proto::v1::{
    FileEntry, ListFilesRequest, ListVolumesRequest, Opening, Snapshot, Transfer, VolumeRequest, VolumeStatus,
};

use super::Global;
use super::change::Named;
use crate::client::Api;
use crate::output::{self, some, time};
use crate::upload;

#[derive(Args)]
#[command(after_help = "A manifest's `volumes` makes them, and only `zctl volumes rm` removes one.")]
pub(super) struct Volumes {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Make an empty volume ahead of its app, to choose its node or to fill it
    Add {
        #[command(flatten)]
        named: Named,
        /// [default: wherever its app is first placed]
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
    },
    /// Delete a volume with its data
    Rm {
        #[command(flatten)]
        named: Named,
        /// Confirm that its data is to go
        #[arg(long, short)]
        yes: bool,
        /// Even if its node does not answer, where its files then stay
        #[arg(long)]
        force: bool,
    },
    /// List a directory of a volume
    Files {
        name: String,
        #[arg(default_value = "/")]
        path: String,
    },
    /// Print a file of a volume
    Cat { name: String, path: String },
    /// Write all of a volume as a tar archive
    Export {
        name: String,
        /// - for standard output
        #[arg(default_value = "-")]
        file: PathBuf,
    },
    /// Replace all that a volume has with a tar archive, gzipped or not
    Import {
        name: String,
        /// - for standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        #[command(flatten)]
        over: Over,
        /// Keep links that lead outside the archive. They are never followed on the node
        #[arg(long)]
        any_links: bool,
    },
    /// Take an app's volumes to another node. The app is down meanwhile
    Move {
        #[command(flatten)]
        named: Named,
        #[arg(long, visible_alias = "to", value_name = "NAME")]
        node: String,
    },
    /// Save a volume to the backup destination
    Snapshot { name: String },
    /// List a volume's snapshots
    Snapshots { name: String },
    /// Bring a snapshot back
    #[command(after_help = "\
Examples:
  zctl volumes restore data --node n2           After the loss of its node
  zctl volumes restore data 12 --into data-old  Beside the volume, to look at")]
    Restore {
        #[command(flatten)]
        named: Named,
        /// As `zctl volumes snapshots` numbers them [default: the latest]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        snapshot: Option<u64>,
        /// Another volume, which is made if need be
        #[arg(long, value_name = "NAME", value_parser = name::parse)]
        into: Option<String>,
        #[command(flatten)]
        over: Over,
    },
}

#[derive(Args)]
struct Over {
    /// Where the volume is to be [default: where it is]
    #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
    node: String,
    /// Confirm that the data which it has is to go
    #[arg(long, short)]
    yes: bool,
}

impl Volumes {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (place @ (project, environment), mut client) = (&global.place(), global.client()?);
        let plain = |name: &str| VolumeRequest {
            project: project.clone(),
            environment: environment.clone(),
            name: name.to_owned(),
            ..Default::default()
        };
        let change = |named: &Named| VolumeRequest { options: named.change.options(), ..plain(&named.name) };
        let opening = |kind: Kind, transfer| {
            let transfer = Some(Transfer { kind: kind.into(), ..transfer });
            Opening { project: project.clone(), environment: environment.clone(), transfer, ..Opening::default() }
        };
        match self.command {
            None => list(global).await?,
            Some(Command::Add { named, node }) => {
                let request = VolumeRequest { node: node.unwrap_or_default(), ..change(&named) };
                return named
                    .change
                    .make(global, Some(place), async |api| api.volumes.add_volume(request.clone()).await)
                    .await;
            }
            Some(Command::Rm { named, yes, force }) => {
                let request = VolumeRequest { confirmed: yes, force, ..change(&named) };
                return named
                    .change
                    .make(global, Some(place), async |api| api.volumes.remove_volume(request.clone()).await)
                    .await;
            }
            Some(Command::Move { named, node }) => {
                let request = VolumeRequest { node, ..change(&named) };
                return named
                    .change
                    .make(global, Some(place), async |api| api.volumes.move_volume(request.clone()).await)
                    .await;
            }
            Some(Command::Restore { named, snapshot, into, over: Over { node, yes } }) => {
                let (snapshot, into) = (snapshot.unwrap_or(0), into.unwrap_or_default());
                let request = VolumeRequest { node, snapshot, into, confirmed: yes, ..change(&named) };
                return named
                    .change
                    .make(global, Some(place), async |api| api.volumes.restore_snapshot(request.clone()).await)
                    .await;
            }
            Some(Command::Files { name, path }) => files(global, name, path).await?,
            Some(Command::Cat { name, path }) => {
                download(
                    global,
                    opening(Kind::ReadFile, Transfer { name, path, ..Transfer::default() }),
                    tokio::io::stdout(),
                )
                .await?;
            }
            Some(Command::Export { name, file }) => {
                export(global, opening(Kind::ExportVolume, Transfer { name, ..Transfer::default() }), &file).await?;
            }
            Some(Command::Import { name, file, over: Over { node, yes }, any_links }) => {
                let archive: Box<dyn AsyncRead + Unpin> = match file.to_str() {
                    Some("-") => Box::new(tokio::io::stdin()),
                    _ => Box::new(
                        tokio::fs::File::open(&file).await.with_context(|| format!("can't read {}", file.display()))?,
                    ),
                };
                let transfer = Transfer { name: name.clone(), confirmed: yes, any_links, ..Transfer::default() };
                upload::send(&mut client, Opening { node, ..opening(Kind::ImportVolume, transfer) }, archive, || {})
                    .await?;
                tell(global, &json!({ "volume": name }), &format!("Volume {name} now has what the archive has."));
            }
            Some(Command::Snapshot { name }) => {
                let made =
                    client.change(Duration::MAX, async |api| api.volumes.create_snapshot(plain(&name)).await).await?;
                let [size, uploaded] = [made.size, made.uploaded].map(|bytes| format_size(bytes as usize));
                tell(
                    global,
                    &snapshot_json(&made),
                    &format!("Snapshot {} holds {size}, and has added {uploaded} to the destination.", made.label),
                );
            }
            Some(Command::Snapshots { name }) => {
                let all = client.read(async |api| api.volumes.list_snapshots(plain(&name)).await).await?.snapshots;
                let row = |it: &Snapshot| {
                    let [size, uploaded] = [it.size, it.uploaded].map(|bytes| format_size(bytes as usize));
                    [
                        it.label.clone(),
                        time(it.time_ms).unwrap_or_default(),
                        it.cause.clone(),
                        it.files.to_string(),
                        size,
                        uploaded,
                    ]
                };
                output::listing(
                    global.json,
                    &all,
                    snapshot_json,
                    ["SNAPSHOT", "TIME", "CAUSE", "FILES", "SIZE", "UPLOADED"],
                    row,
                );
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn tell(global: &Global, document: &Value, text: &str) {
    if global.json { output::json(document) } else { output::line(output::plain(text)) }
}

fn snapshot_json(Snapshot { label, time_ms, cause, files, size, uploaded }: &Snapshot) -> Value {
    let number = label.parse::<u64>().ok();
    json!({ "snapshot": number, "time": time(*time_ms), "cause": cause, "files": files, "size": size, "uploaded": uploaded })
}

async fn download(global: &Global, opening: Opening, sink: impl AsyncWrite + Unpin) -> Result<()> {
    let (mut client, mut sink) = (global.client()?, sink);
    let mut end = client.visit(opening).await?;
    end.inbox.drain(&mut sink, drop).await?;
    Ok(tokio::io::AsyncWriteExt::flush(&mut sink).await?)
}

/// A file gets its name only once it is whole.
async fn export(global: &Global, opening: Opening, file: &Path) -> Result<()> {
    if file == Path::new("-") {
        ensure!(!std::io::stdout().is_terminal(), "an archive is not for a terminal: name a file, or redirect it");
        return download(global, opening, tokio::io::stdout()).await;
    }
    let failed = || format!("can't write {}", file.display());
    let draft = tempfile::NamedTempFile::new_in(std::path::absolute(file)?.with_file_name("")).with_context(failed)?;
    download(global, opening, tokio::fs::File::from(draft.reopen()?)).await?;
    draft.persist(file).map(drop).with_context(failed)
}

async fn list(global: &Global) -> Result<()> {
    let [project, environment] = [&global.project, &global.environment].map(|flag| flag.clone().unwrap_or_default());
    let request = ListVolumesRequest { project, environment, ..ListVolumesRequest::default() };
    let page = async |api: &mut Api, page_token| {
        Ok(api
            .volumes
            .list_volumes(ListVolumesRequest { page_token, ..request.clone() })
            .await?
            .map(|it| (it.volumes, it.next_page_token)))
    };
    let document = |VolumeStatus { volume, status, app }: &_| {
        let it = volume.clone().unwrap_or_default();
        json!({
            "project": it.project,
            "environment": it.environment,
            "name": it.name,
            "status": status,
            "node": some(&it.node),
            "app": some(app),
            "directory": some(&it.data).map(|data| format!("volumes/{data}")),
            "last_snapshot": time(it.last_snapshot_ms),
            "reason": some(&it.failure),
        })
    };
    let row = |VolumeStatus { volume, status, app }: &_| {
        let it = volume.clone().unwrap_or_default();
        let (place, saved) =
            (format!("{}/{}", it.project, it.environment), time(it.last_snapshot_ms).unwrap_or_default());
        [place, it.name, String::clone(status), it.node, String::clone(app), saved, it.failure]
    };
    let heading = ["PROJECT", "VOLUME", "STATUS", "NODE", "APP", "LAST SNAPSHOT", "NOTE"];
    output::listing(global.json, &global.client()?.list(page).await?, document, heading, row);
    Ok(())
}

async fn files(global: &Global, name: String, path: String) -> Result<()> {
    let (project, environment) = global.place();
    let request = ListFilesRequest { project, environment, name, path, page_token: String::new() };
    let page = async |api: &mut Api, page_token| {
        Ok(api
            .volumes
            .list_files(ListFilesRequest { page_token, ..request.clone() })
            .await?
            .map(|it| (it.files, it.next_page_token)))
    };
    let document = |FileEntry { name, kind, size, mode, uid, gid, modified_ms, target }: &_| {
        let (mode, modified) = (format!("{mode:04o}"), time(*modified_ms));
        json!({ "name": name, "kind": kind, "size": size, "mode": mode, "uid": uid, "gid": gid, "modified": modified, "target": some(target) })
    };
    let row = |it: &FileEntry| {
        let (name, size) = match it.kind.as_str() {
            "directory" => (format!("{}/", it.name), String::new()),
            "link" => (format!("{} -> {}", it.name, it.target), String::new()),
            _ => (it.name.clone(), format_size(it.size as usize)),
        };
        [
            format!("{:04o}", it.mode),
            format!("{}:{}", it.uid, it.gid),
            size,
            time(it.modified_ms).unwrap_or_default(),
            name,
        ]
    };
    output::listing(
        global.json,
        &global.client()?.list(page).await?,
        document,
        ["MODE", "OWNER", "SIZE", "MODIFIED", "NAME"],
        row,
    );
    Ok(())
}
