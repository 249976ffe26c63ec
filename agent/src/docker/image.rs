//! Pulls images, and finds what a tag stands for.

use std::time::Duration;

use bollard::Docker;
use bollard::auth::DockerCredentials;
use bollard::models::ImageInspect;
use bollard::query_parameters::CreateImageOptions;
use futures_util::TryStreamExt;
use tokio::sync::oneshot;
use tokio::time::timeout;
use zarpa_proto::image;
use zarpa_proto::v1::{Answer, Hidden, Pin, Registry, Resolve};

use super::{Engine, PATIENCE, built, is_missing};
use crate::assignments::Assignment;
use crate::runtime::Failure;
use crate::{Shared, Wanted};

const PULL_PATIENCE: Duration = Duration::from_secs(600);
const UNAVAILABLE: &str = "the app's image can't be pulled";

pub(super) fn credentials(login: Option<&Registry>) -> Option<DockerCredentials> {
    login.filter(|login| !login.username.is_empty()).map(|login| DockerCredentials {
        username: Some(login.username.clone()),
        password: Some(Hidden::text(&login.password).to_owned()),
        serveraddress: Some(login.host.clone()),
        ..DockerCredentials::default()
    })
}

pub(super) async fn inspect(docker: &Docker, reference: &str) -> Result<Option<ImageInspect>, Failure> {
    match docker.inspect_image(reference).await {
        Err(error) if is_missing(&error) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// The image of an instance, with the name that the engine knows it by. If need be it comes from its registry, or from the cluster.
pub(super) async fn obtain(
    docker: &Docker,
    shared: &Shared,
    job: &Assignment,
) -> Result<(String, ImageInspect), Failure> {
    let Pin { image, artifact, .. } = job.release.pin.as_deref().cloned().unwrap_or_default();
    let reference = if artifact.is_empty() { image } else { built::tag(&shared.config, &artifact) };
    if let Some(found) = inspect(docker, &reference).await? {
        return Ok((reference, found));
    }
    let what = if artifact.is_empty() { job.workload().image } else { "its built image".to_owned() };
    shared.board.edit(job.instance.id, |it| it.reason = format!("pulling {what}"));
    let fetch = async {
        if artifact.is_empty() {
            let (given, login) = oneshot::channel();
            let _ = shared.wants.send((job.credentials(), Wanted::Login(given)));
            return pull(docker, &reference, timeout(PATIENCE, login).await.ok().and_then(Result::ok).as_ref()).await;
        }
        let (told, sent) = oneshot::channel();
        let _ = shared.wants.send((job.credentials(), Wanted::Image(told)));
        let why = sent.await.ok().and_then(Result::err).unwrap_or_else(|| "it has not come".to_owned());
        inspect(docker, &reference)
            .await?
            .ok_or_else(|| Failure::new(UNAVAILABLE, format!("{what} can't be had: {why}")))
    };
    let too_slow = |_| Failure::hopeless(UNAVAILABLE, format!("pulling {what} took too long"));
    let found = timeout(PULL_PATIENCE, fetch).await.map_err(too_slow)??;
    Ok((reference, found))
}

async fn pull(docker: &Docker, reference: &str, login: Option<&Registry>) -> Result<ImageInspect, Failure> {
    let failed = |why: &str| Failure::hopeless(UNAVAILABLE, format!("image {reference} can't be pulled: {why}"));
    if image::is_id(reference) {
        return Err(failed("it is in no registry, and this node's engine does not have it"));
    }
    // Without a tag, the engine would pull them all.
    let from_image = Some(if image::repository(reference) == reference {
        format!("{reference}:latest")
    } else {
        reference.to_owned()
    });
    let progress = docker.create_image(
        Some(CreateImageOptions { from_image, ..CreateImageOptions::default() }),
        None,
        credentials(login),
    );
    progress.try_for_each(async |_| Ok(())).await.map_err(|error| failed(&Failure::from(error).detail))?;
    inspect(docker, reference).await?.ok_or_else(|| failed("the engine does not have it afterwards"))
}

/// As `NAME@DIGEST`, in the spelling of `reference`.
fn digest(found: &ImageInspect, reference: &str) -> Option<String> {
    let (name, short) = (image::repository(reference), |name: &str| {
        name.trim_start_matches("docker.io/").trim_start_matches("library/").to_owned()
    });
    let known = found
        .repo_digests
        .iter()
        .flatten()
        .filter_map(|it| it.split_once('@'))
        .find(|(it, _)| short(it) == short(name));
    reference.split_once('@').or(known).map(|(_, digest)| format!("{name}@{digest}"))
}

impl Engine {
    pub(crate) async fn resolve(&self, request: &Resolve) -> Result<Answer, String> {
        self.pin(request).await.map_err(|failure| failure.detail)
    }

    async fn pin(&self, Resolve { image: reference, pull: may_pull, login }: &Resolve) -> Result<Answer, Failure> {
        let docker = self.client().await?;
        let found = if *may_pull {
            Some(pull(docker, reference, login.as_ref()).await?)
        } else {
            // The engine also knows an image by the first digits of its id, which would lead to any project's.
            let digits = reference.trim_start_matches("sha256:");
            let is_guess =
                |id: &String| id.trim_start_matches("sha256:").strip_prefix(digits).is_some_and(|it| !it.is_empty());
            inspect(docker, reference).await?.filter(|it| !it.id.as_ref().is_some_and(is_guess))
        };
        let Some(found) = found else { return Ok(Answer::default()) };
        let (digest, exposed) =
            (digest(&found, reference), found.config.as_ref().and_then(|it| it.exposed_ports.clone()));
        let mut pin = Pin {
            image: digest.clone().filter(|_| *may_pull).or(found.id).unwrap_or_default(),
            architectures: found.architecture.into_iter().collect(),
            port: tcp_ports(exposed).into_iter().min().unwrap_or_default().into(),
            ..Pin::default()
        };
        if *may_pull && let Ok(listed) = docker.inspect_registry_image(&pin.image, credentials(login.as_ref())).await {
            pin.architectures.extend(listed.platforms.into_iter().filter_map(|platform| platform.architecture));
            pin.architectures.sort();
            pin.architectures.dedup();
        }
        Ok(Answer { pin: Some(pin), in_registry: digest.is_some(), ..Answer::default() })
    }
}

pub(super) fn tcp_ports(exposed: Option<Vec<String>>) -> Vec<u16> {
    exposed.into_iter().flatten().filter_map(|port| port.trim_end_matches("/tcp").parse().ok()).collect()
}
