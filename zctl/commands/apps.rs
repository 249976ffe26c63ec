//! `zctl apps` and `zctl ps`

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::v1::{
    AppStatus, Complaint, Condition, ListAppsRequest, NudgeAppRequest, RemoveAppRequest, ScaleRequest,
};

use super::Global;
use super::change::ChangeFlags;
use crate::client::Client;
use crate::output::{self, some};

#[derive(Args)]
#[command(after_help = "Without a command, lists the apps of all projects, or of --project and --environment.")]
pub(super) struct Apps {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Set the number of replicas, until the manifest's `replicas` changes
    Scale {
        app: String,
        /// With 0 it stays down, and keeps its settings
        #[arg(required_unless_present = "reset")]
        replicas: Option<u32>,
        /// Go back to what the manifest says
        #[arg(long, conflicts_with = "replicas")]
        reset: bool,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Pause an app now, until its next request
    Sleep {
        app: String,
        /// Stop it, which frees all of its memory
        #[arg(long)]
        stop: bool,
    },
    /// Wake an app, and wait until it is ready
    Wake { app: String },
    /// Remove an app that no route uses, and wait until its instances are gone
    Rm {
        app: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

#[derive(Args)]
pub(super) struct Ps {
    app: Option<String>,
    /// Also those that stand by for a rollback, or are on their way out
    #[arg(long, short)]
    all: bool,
}

pub(super) async fn fetch(client: &mut Client, request: &ListAppsRequest) -> Result<(Vec<AppStatus>, Vec<Complaint>)> {
    let pages = client.list(async |api, page_token| {
        let page = api.apps.list_apps(ListAppsRequest { page_token, ..request.clone() }).await?;
        Ok(page.map(|page| (vec![(page.apps, page.complaints)], page.next_page_token)))
    });
    let (apps, complaints): (Vec<_>, Vec<_>) = pages.await?.into_iter().unzip();
    Ok((apps.concat(), complaints.concat()))
}

async fn in_scope(global: &Global, app: Option<&str>) -> Result<(Vec<AppStatus>, Vec<Complaint>)> {
    let [project, environment, app] =
        [global.project.as_deref(), global.environment.as_deref(), app].map(|it| it.unwrap_or_default().to_owned());
    fetch(&mut global.client()?, &ListAppsRequest { project, environment, app, ..ListAppsRequest::default() }).await
}

impl Apps {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let place = global.place();
        let (project, environment) = place.clone();
        let (app, wanted) = match self.command {
            None => return list(global).await.map(|()| ExitCode::SUCCESS),
            Some(Command::Scale { app, replicas, change, .. }) => {
                let request = ScaleRequest { project, environment, app, replicas, options: change.options() };
                let outcome = change.send(global, async |api| api.apps.scale(request.clone()).await).await?;
                return change.report(global, Some(&place), &outcome, None).await;
            }
            Some(Command::Rm { app, change }) => {
                let request = RemoveAppRequest { project, environment, app, options: change.options() };
                let outcome = change.send(global, async |api| api.apps.remove_app(request.clone()).await).await?;
                return change.report(global, Some(&place), &outcome, None).await;
            }
            Some(Command::Sleep { app, stop }) => (app, if stop { Condition::Stopped } else { Condition::Paused }),
            Some(Command::Wake { app }) => (app, Condition::Running),
        };
        let request = NudgeAppRequest { project, environment, app, wanted: wanted.into() };
        let nodes = global.client()?.read(async |api| api.apps.nudge_app(request.clone()).await).await?.nodes;
        if global.json {
            output::json(&json!({ "app": request.app, "state": wanted.word(), "nodes": nodes }));
        } else {
            output::line(format_args!(
                "App {} is {} on {}.",
                output::plain(&request.app),
                wanted.word(),
                nodes.join(", ")
            ));
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn warn_of(complaints: &[Complaint]) {
    for Complaint { container, node, reason, .. } in complaints {
        output::note(output::plain(&format!("warning: container {container} on {node}: {reason}")));
    }
}

async fn list(global: &Global) -> Result<()> {
    let (mut apps, complaints) = in_scope(global, None).await?;
    for it in &mut apps {
        let is_its = |other: &&Complaint| {
            (&other.project, &other.environment, &other.app) == (&it.project, &it.environment, &it.name)
        };
        it.reason = complaints.iter().find(is_its).map_or(it.reason.clone(), |complaint| complaint.reason.clone());
    }
    if global.json {
        let document = |it: &AppStatus| {
            json!({
                "project": it.project,
                "environment": it.environment,
                "name": it.name,
                "kind": some(&it.kind),
                "status": it.status,
                "reason": some(&it.reason),
                "replicas": it.replicas,
                "ready": it.ready,
                "release": Some(it.release).filter(|release| *release > 0),
                "image": some(&it.image),
                "held": it.held,
                "rollout": it.rollout.as_ref().map(|it| it.phase().word()),
                "owner": some(&it.owner),
            })
        };
        output::json(&apps.iter().map(document).collect());
    } else if apps.is_empty() {
        output::note("There are no apps. Declare one in a manifest, and run `zctl apply`.");
    } else {
        let row = |it: AppStatus| {
            let ready = if it.status == "external" { String::new() } else { format!("{}/{}", it.ready, it.replicas) };
            let release = if it.release == 0 { String::new() } else { format!("{} {}", it.release, it.image) };
            [format!("{}/{}", it.project, it.environment), it.name, it.status, ready, release, it.reason]
        };
        output::table(["PROJECT", "APP", "STATUS", "READY", "RELEASE", "NOTE"], apps.into_iter().map(row));
    }
    warn_of(&complaints);
    Ok(())
}

impl Ps {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let (apps, complaints) = in_scope(global, self.app.as_deref()).await?;
        if let Some(app) = self.app.as_ref().filter(|_| apps.is_empty() && !global.json) {
            bail!("there is no app {app:?}: `zctl apps` lists them");
        }
        let instances = apps.iter().flat_map(|app| app.instances.iter().map(move |it| (app, it)));
        let instances = instances.filter(|(_, it)| self.all || !["standby", "leaving"].contains(&it.duty.as_str()));
        if global.json {
            let documents = instances.map(|(app, it)| {
                json!({
                    "project": app.project,
                    "environment": app.environment,
                    "app": app.name,
                    "id": it.id,
                    "node": it.node,
                    "state": it.state,
                    "duty": it.duty,
                    "release": Some(it.release).filter(|release| *release > 0),
                    "address": some(&it.address),
                    "reason": some(&it.reason),
                })
            });
            output::json(&documents.collect());
        } else {
            let rows = instances.map(|(app, it)| {
                let release = if it.release == 0 { String::new() } else { it.release.to_string() };
                let place = format!("{}/{}", app.project, app.environment);
                [&place, &app.name, &it.id, &it.node, &it.state, &it.duty, &release, &it.reason].map(String::clone)
            });
            output::table(["PROJECT", "APP", "INSTANCE", "NODE", "STATE", "DUTY", "RELEASE", "NOTE"], rows);
        }
        warn_of(&complaints);
        Ok(())
    }
}
