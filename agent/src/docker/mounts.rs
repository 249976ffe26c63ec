//! What a container mounts. A new volume starts as a copy of what its image has there, owner included, as Docker's own do.

use std::io;
use std::path::PathBuf;

use bollard::Docker;
use bollard::models::{ContainerCreateBody, Mount, MountType};
use bollard::query_parameters::{CreateContainerOptions, DownloadFromContainerOptions};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::io::StreamReader;
use zarpa_proto::visit;

use super::container::discard;
use super::{is_missing, labels};
use crate::assignments::Assignment;
use crate::runtime::Failure;
use crate::volumes::{self, Draft};
use crate::{Config, chores};

const PUBLIC: &str = "the app can't be started";

fn bind(source: &str, target: &str, read_only: bool) -> Mount {
    let (source, target) = (Some(source.to_owned()), Some(target.to_owned()));
    Mount { source, target, typ: Some(MountType::BIND), read_only: Some(read_only), ..Mount::default() }
}

/// The instance must have no container yet.
pub(super) async fn prepare(
    docker: &Docker,
    config: &Config,
    job: &Assignment,
    image: &str,
) -> Result<Vec<Mount>, Failure> {
    let (workload, mut mounts) = (job.workload(), Vec::new());
    for (name, target) in &workload.volumes {
        let failed = |error: io::Error| Failure::hopeless(PUBLIC, format!("volume {name}: {error}"));
        let mounted = job.instance.volumes.get(name).cloned().unwrap_or_default();
        let directory = volumes::directory(config, &mounted.data).map_err(failed)?;
        if !directory.exists() {
            if !mounted.is_new {
                let why = format!(
                    "the files of volume {name} are not on this node: `zctl volumes restore {name}` brings a snapshot back"
                );
                return Err(Failure::hopeless(PUBLIC, why));
            }
            let (name, labels) = (job.container(), labels::of_own(config, &[("name", &job.container())]));
            let (image, cmd) = (Some(image.to_owned()), Some(vec!["never-started".to_owned()]));
            let body = ContainerCreateBody { image, cmd, labels: Some(labels), ..ContainerCreateBody::default() };
            docker
                .create_container(Some(CreateContainerOptions { name: Some(name.clone()), ..Default::default() }), body)
                .await?;
            let seeded = seed(docker, &name, target, directory.clone()).await;
            discard(docker, &name).await?;
            seeded.map_err(failed)?;
        }
        mounts.push(bind(&directory.to_string_lossy(), target, false));
    }
    for mut parts in workload.mounts.iter().map(|mount| mount.split(':')) {
        mounts.push(bind(parts.next().unwrap_or_default(), parts.next().unwrap_or_default(), parts.next().is_some()));
    }
    Ok(mounts)
}

async fn seed(docker: &Docker, container: &str, path: &str, directory: PathBuf) -> io::Result<()> {
    let options = DownloadFromContainerOptions { path: format!("{path}/.") };
    let mut archive = Box::pin(docker.download_from_container(container, Some(options)));
    let first = match archive.next().await {
        Some(Err(error)) if is_missing(&error) => {
            return chores::blocking(move || Draft::new(directory)?.finish()).await;
        }
        first => stream::iter(first),
    };
    let archive = first.chain(archive).map_err(|error| io::Error::other(Failure::from(error).detail));
    let (near, mut far) = visit::pair();
    let unpacked = chores::blocking(move || volumes::unpack(far.inbox.reader(), directory, true));
    let poured = async move { near.outbox.pour_all(StreamReader::new(archive)).await };
    let (unpacked, poured) = tokio::join!(unpacked, poured);
    unpacked.and(poured)
}
