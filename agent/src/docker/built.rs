//! The images that the cluster builds: made, sent, received and removed, each under a tag of the cluster's own.

use std::io;
use std::pin::pin;
use std::time::{SystemTime, UNIX_EPOCH};

use bollard::body_try_stream;
use bollard::query_parameters::{
    BuildImageOptions, ImportImageOptions, ListImagesOptions, RemoveImageOptions, TagImageOptions,
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::v1::{BuildImage, LogLine, Pin, Resolve};
use zarpa_proto::visit::Inbox;

use super::{filter, image, is_missing, labels};
use crate::logs::MAX_LINE;
use crate::runtime::Failure;
use crate::{Config, Shared, stock};

pub(super) const AT_ONCE: usize = 2;
/// Stands for the environment in the name of the network that a project's builds run on. No real one is named so.
pub(super) const BUILDS: &str = "_builds";

const STAGES: &str = "-stages";
const MAX_STAGES: usize = 100;

fn repository(config: &Config) -> String {
    format!("zarpa-{}", config.cluster_id)
}

pub(super) fn tag(config: &Config, artifact: &str) -> String {
    format!("{}:{artifact}", repository(config))
}

pub(crate) fn data_of(inbox: Inbox) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    stream::try_unfold(inbox, async |mut inbox| Ok(inbox.data().await?.map(|data| (data, inbox))))
}

/// The engine stops when this is dropped.
pub(crate) async fn build(shared: &Shared, order: BuildImage, source: Inbox) -> Result<Pin, Failure> {
    let (Shared { config, engine, .. }, how) = (shared, order.build.unwrap_or_default());
    let (docker, tag, _turn) = (engine.client().await?, tag(config, &order.id), engine.builds.acquire().await);
    let network = engine.networks.claim(config, &order.project, BUILDS);
    engine.networks.ensure(docker, shared, &network).await?;
    let options = BuildImageOptions {
        dockerfile: how.dockerfile,
        t: Some(tag.clone()),
        target: how.target,
        buildargs: Some(how.args.into_iter().collect()),
        labels: Some(labels::of_own(config, &[])),
        networkmode: Some(network.to_string()),
        rm: true,
        forcerm: true,
        ..BuildImageOptions::default()
    };
    // The engine knows Docker Hub by the URL of its first index.
    let server = |host: &str| if host == "docker.io" { "https://index.docker.io/v1/" } else { host }.to_owned();
    let logins = order.logins.iter().filter_map(|it| Some((server(&it.host), image::credentials(Some(it))?)));
    let mut news = pin!(docker.build_image(options, Some(logins.collect()), Some(body_try_stream(data_of(source)))));
    let mut output =
        Output { shared, app: order.app.into(), task: order.task, rest: String::new(), stages: Vec::new() };
    let built = async {
        while let Some(news) = news.try_next().await? {
            let status = news.status.filter(|_| news.progress_detail.is_none()).map(|status| status + "\n");
            output.write(&news.stream.or(status).unwrap_or_default());
        }
        Ok::<_, Failure>(output.stages.pop())
    };
    let built = built.await;
    let _ = keep_stages(shared, &output.app, &order.id, &output.stages).await;
    built?;
    let found =
        engine.resolve(&Resolve { image: tag, ..Resolve::default() }).await.map_err(|why| Failure::new("", why))?;
    found.pin.ok_or_else(|| Failure::new("", "the engine has made no image"))
}

/// Those of the images that `keep_stages` has named.
async fn stage_tags(shared: &Shared) -> Result<Vec<String>, Failure> {
    tags(shared, &format!("{}{STAGES}", repository(&shared.config))).await
}

/// What a build leaves besides its image is the cache of the app's next one, and goes after that.
async fn keep_stages(shared: &Shared, app: &Key, artifact: &str, stages: &[String]) -> Result<(), Failure> {
    let (docker, repo) = (shared.engine.client().await?, format!("{}{STAGES}", repository(&shared.config)));
    let (older, app) = (stage_tags(shared).await?, hex(&sha256(app.as_str().as_bytes())[..8]));
    for (number, image) in stages.iter().enumerate() {
        let options = TagImageOptions { repo: Some(repo.clone()), tag: Some(format!("{artifact}-{app}-{number}")) };
        let _ = docker.tag_image(image, Some(options)).await;
    }
    for tag in older.iter().filter(|tag| tag.split('-').nth(1) == Some(&app)) {
        remove_tag(shared, &format!("{repo}:{tag}")).await?;
    }
    Ok(())
}

/// Cuts what a build says into lines of the app's log.
struct Output<'a> {
    shared: &'a Shared,
    app: Key,
    task: u64,
    rest: String,
    /// The last image of each stage so far.
    stages: Vec<String>,
}

impl Output<'_> {
    fn write(&mut self, text: &str) {
        // The engine paints what a step writes to stderr.
        self.rest += &text.replace("\x1b[91m", "").replace("\x1b[0m", "");
        let next_end = |rest: &str| rest.find('\n').map(|end| end + 1).or((rest.len() >= MAX_LINE).then_some(MAX_LINE));
        let lines = std::iter::from_fn(|| {
            let end = self.rest.floor_char_boundary(next_end(&self.rest)?.min(MAX_LINE));
            let text = self.rest.drain(..end).as_str().trim_end().to_owned();
            let mut words = text.split_whitespace();
            match (words.next(), words.next(), words.nth(1)) {
                (Some("Step"), _, Some(word))
                    if word.eq_ignore_ascii_case("FROM") && self.stages.len() < MAX_STAGES =>
                {
                    self.stages.push(String::new());
                }
                (Some("--->"), Some(id), None) if id.len() == 12 && stock::check_id(id).is_ok() => {
                    self.stages.last_mut().into_iter().for_each(|last| id.clone_into(last));
                }
                _ => {}
            }
            let time_ns = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
            Some(LogLine { time_ns, instance: self.task, text, ..LogLine::default() })
        });
        self.shared.logs.append(&self.app, lines.filter(|line| !line.text.is_empty()));
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        self.write("\n");
    }
}

pub(crate) async fn save(
    shared: &Shared,
    artifact: &str,
) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, Failure> {
    let pieces = shared.engine.client().await?.export_image(&tag(&shared.config, artifact));
    Ok(pieces.map_err(|error| io::Error::other(Failure::from(error).detail)))
}

pub(crate) async fn load(
    shared: &Shared,
    archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Result<(), Failure> {
    let options = ImportImageOptions { quiet: true, ..ImportImageOptions::default() };
    let mut news = pin!(shared.engine.client().await?.import_image_stream(options, archive, None));
    while news.next().await.transpose()?.is_some() {}
    Ok(())
}

async fn tags(shared: &Shared, repository: &str) -> Result<Vec<String>, Failure> {
    let options = ListImagesOptions { filters: filter("reference", &[repository]), ..ListImagesOptions::default() };
    let tags = shared.engine.client().await?.list_images(Some(options)).await?.into_iter().flat_map(|it| it.repo_tags);
    Ok(tags.filter_map(|tag| Some(tag.strip_prefix(repository)?.strip_prefix(':')?.to_owned())).collect())
}

/// The ids of their artifacts.
pub(crate) async fn list(shared: &Shared) -> Result<Vec<String>, Failure> {
    if shared.engine.url.is_some() { tags(shared, &repository(&shared.config)).await } else { Ok(Vec::new()) }
}

/// The engine refuses while a container has it.
pub(crate) async fn remove(shared: &Shared, artifact: &str) -> Result<(), Failure> {
    for stage in stage_tags(shared).await?.iter().filter(|tag| tag.starts_with(artifact)) {
        remove_tag(shared, &format!("{}{STAGES}:{stage}", repository(&shared.config))).await?;
    }
    remove_tag(shared, &tag(&shared.config, artifact)).await
}

async fn remove_tag(shared: &Shared, tag: &str) -> Result<(), Failure> {
    match shared.engine.client().await?.remove_image(tag, None::<RemoveImageOptions>, None).await {
        Err(error) if !is_missing(&error) => Err(error.into()),
        _ => Ok(()),
    }
}
