//! `zctl deploy`, `zctl rollback` and `zctl releases`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde_json::json;
use zarpa_proto::v1::{DeployRequest, ListReleasesRequest, RollbackRequest};

use super::Global;
use super::change::ChangeFlags;
use crate::output::{self, time};

#[derive(Args)]
#[command(after_help = "\
The new instances get traffic only once all are healthy. If they fail, the old ones go on serving.

Examples:
  zctl deploy api --image shop/api:1.5
  zctl deploy api --image shop/api:1.6 --canary 10 && zctl deploy api --promote")]
pub(super) struct Deploy {
    app: String,
    /// Use this, until the manifest's `image` changes
    #[arg(long)]
    image: Option<String>,
    /// Make a new release, and build again, even if nothing has changed
    #[arg(long)]
    force: bool,
    /// Give it only this share of the traffic, until it is promoted
    #[arg(long, value_name = "PERCENT", value_parser = parse_share)]
    canary: Option<u32>,
    /// Give the canary all of the traffic
    #[arg(long, conflicts_with_all = ["image", "force", "canary", "cancel"])]
    promote: bool,
    /// End the rollout or the canary that is under way
    #[arg(long, visible_alias = "abort", conflicts_with_all = ["image", "force", "canary"])]
    cancel: bool,
    #[command(flatten)]
    change: ChangeFlags,
}

#[derive(Args)]
pub(super) struct Rollback {
    app: String,
    /// As `zctl releases` numbers them [default: the one that served before]
    #[arg(long, value_name = "RELEASE", value_parser = clap::value_parser!(u64).range(1..))]
    to: Option<u64>,
    #[command(flatten)]
    change: ChangeFlags,
}

fn parse_share(text: &str) -> Result<u32, &'static str> {
    text.trim()
        .trim_end_matches('%')
        .parse()
        .ok()
        .filter(|share| (1..100).contains(share))
        .ok_or("give a percentage from 1 to 99")
}

impl Deploy {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (Self { app, image, force, canary, promote, cancel, change }, place) = (self, global.place());
        let ((project, environment), image, canary) = (place.clone(), image.unwrap_or_default(), canary.unwrap_or(0));
        let request = DeployRequest {
            project,
            environment,
            app,
            image,
            force,
            canary,
            promote,
            cancel,
            options: change.options(),
        };
        let outcome = change.send(global, async |api| api.apps.deploy(request.clone()).await).await?;
        change.report(global, Some(&place), &outcome, None).await
    }
}

impl Rollback {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (Self { app, to, change }, place) = (self, global.place());
        let (project, environment) = place.clone();
        let request =
            RollbackRequest { project, environment, app, release: to.unwrap_or(0), options: change.options() };
        let outcome = change.send(global, async |api| api.apps.rollback(request.clone()).await).await?;
        change.report(global, Some(&place), &outcome, None).await
    }
}

pub(super) async fn releases(global: &Global, app: String) -> Result<()> {
    let (project, environment) = global.place();
    let request = ListReleasesRequest { project, environment, app };
    let listed = global.client()?.read(async |api| api.apps.list_releases(request.clone()).await).await?.releases;
    let releases = listed.into_iter().filter_map(|it| Some((it.release?, it.status)));
    if global.json {
        let documents = releases.map(|(it, status)| {
            let (pinned, commit) = it.pin.as_ref().map(|pin| (&pin.image, output::some(&pin.commit))).unzip();
            json!({ "release": it.number, "status": status, "time": time(it.made_ms), "actor": it.actor, "image": it.source(), "pinned": pinned, "commit": commit.flatten() })
        });
        output::json(&documents.collect());
    } else {
        let rows = releases.map(|(it, status)| {
            let pinned = it.pin.as_ref().map(|pin| output::some(&pin.commit).unwrap_or(&pin.image));
            let digest = pinned.and_then(|it| it.rsplit(':').next()?.get(..12)).unwrap_or_default().to_owned();
            [it.number.to_string(), status, time(it.made_ms).unwrap_or_default(), it.source(), digest, it.actor]
        });
        output::table(["RELEASE", "STATUS", "TIME", "RUNS", "PINNED", "ACTOR"], rows);
    }
    Ok(())
}
