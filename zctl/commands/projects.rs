//! `zctl projects` and `zctl environments`

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::v1::{
    ChangeOptions, EnvironmentStatus, ListProjectsRequest, ProjectStatus, RemovePlaceRequest, SetProjectRequest,
    Verdict,
};

use super::Global;
use super::change::Named;
use crate::client::Api;
use crate::{input, output};

const MAX_LISTED: usize = 200;

#[derive(Args)]
pub(super) struct Projects {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Make an empty project. Applying a manifest or giving somebody a role does that too
    Add(Named),
    /// Let a project point things at loopback, link-local, mesh or other projects' addresses in these ranges
    Allow(Ranges),
    /// Take allowed ranges back
    Disallow(Ranges),
    /// Remove a project with all that is in it
    Rm(Remove),
}

#[derive(Args)]
pub(super) struct Environments {
    #[command(subcommand)]
    command: Option<EnvironmentCommand>,
}

#[derive(Subcommand)]
enum EnvironmentCommand {
    /// Remove an environment of --project with all that is in it
    Rm(Remove),
}

#[derive(Args)]
struct Ranges {
    #[command(flatten)]
    named: Named,
    #[arg(required = true, value_name = "CIDR", value_delimiter = ',')]
    ranges: Vec<String>,
}

#[derive(Args)]
struct Remove {
    #[command(flatten)]
    named: Named,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Projects {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (Named { name, change }, allow, disallow) = match self.command {
            Some(Command::Add(named)) => (named, Vec::new(), Vec::new()),
            Some(Command::Allow(Ranges { named, ranges })) => (named, ranges, Vec::new()),
            Some(Command::Disallow(Ranges { named, ranges })) => (named, Vec::new(), ranges),
            Some(Command::Rm(remove)) => return remove.run(global, remove.named.name.clone(), String::new()).await,
            None => {
                let names = |it: &ProjectStatus| it.environments.iter().map(|it| it.name.clone()).collect::<Vec<_>>();
                let document = |it: &ProjectStatus| json!({ "name": it.name, "role": it.role, "environments": names(it), "allowed": it.allowed });
                let row = |it: &ProjectStatus| {
                    [it.name.clone(), it.role.clone(), names(it).join(", "), it.allowed.join(", ")]
                };
                output::listing(
                    global.json,
                    &fetch(global).await?,
                    document,
                    ["NAME", "YOUR ROLE", "ENVIRONMENTS", "ALLOWED"],
                    row,
                );
                return Ok(ExitCode::SUCCESS);
            }
        };
        let request = SetProjectRequest { name, allow, disallow, options: change.options() };
        change.make(global, None, async |api| api.people.set_project(request.clone()).await).await
    }
}

impl Environments {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        if let Some(EnvironmentCommand::Rm(remove)) = self.command {
            return remove.run(global, global.place().0, remove.named.name.clone()).await;
        }
        let projects = fetch(global).await?;
        let wanted = projects.iter().filter(|it| global.project.as_ref().is_none_or(|name| *name == it.name));
        let all: Vec<_> =
            wanted.flat_map(|project| project.environments.iter().map(move |it| (&project.name, it))).collect();
        let document = |(project, it): &(&String, &EnvironmentStatus)| json!({ "project": project, "name": it.name, "apps": it.apps, "routes": it.routes, "ports": it.ports, "secrets": it.secrets });
        output::listing(
            global.json,
            &all,
            document,
            ["PROJECT", "NAME", "APPS", "ROUTES", "PORTS", "SECRETS"],
            |(project, it)| {
                let [apps, routes, ports, secrets] =
                    [it.apps, it.routes, it.ports, it.secrets].map(|count| count.to_string());
                [(*project).clone(), it.name.clone(), apps, routes, ports, secrets]
            },
        );
        Ok(ExitCode::SUCCESS)
    }
}

pub(super) async fn fetch(global: &Global) -> Result<Vec<ProjectStatus>> {
    let page = async |api: &mut Api, page_token| {
        Ok(api
            .people
            .list_projects(ListProjectsRequest { page_size: 0, page_token })
            .await?
            .map(|it| (it.projects, it.next_page_token)))
    };
    global.client()?.list(page).await
}

impl Remove {
    /// Without an environment, the project.
    async fn run(&self, global: &Global, project: String, environment: String) -> Result<ExitCode> {
        let (Named { name, change }, mut options) = (&self.named, self.named.change.options().unwrap_or_default());
        let remove = async |options: ChangeOptions| {
            let request = RemovePlaceRequest {
                project: project.clone(),
                environment: environment.clone(),
                confirmed: true,
                options: Some(options),
            };
            let call = async |api: &mut Api| match environment.as_str() {
                "" => api.people.remove_project(request.clone()).await,
                _ => api.people.remove_environment(request.clone()).await,
            };
            change.send(global, call).await
        };
        if !self.yes && !change.dry_run {
            let preview = remove(ChangeOptions { dry_run: true, ..options.clone() }).await?;
            if preview.verdict() != Verdict::Valid {
                return change.report(global, None, &preview, None).await;
            }
            output::note(format_args!("This removes {}:", output::count(preview.changes.len(), "thing")));
            preview
                .changes
                .iter()
                .take(MAX_LISTED)
                .for_each(|it| output::note(format_args!("- {} {}", it.kind, output::plain(&it.name))));
            if let Some(more @ 1..) = preview.changes.len().checked_sub(MAX_LISTED) {
                output::note(format_args!("- and {more} more, which --dry-run --json lists"));
            }
            input::confirm(name)?;
            // What was not shown is not removed. Secrets and tokens come without a new revision.
            let again = remove(ChangeOptions { dry_run: true, ..options.clone() }).await?;
            ensure!(
                again.changes == preview.changes,
                "{name} has changed since the list was made: nothing was removed"
            );
            options.if_revision = Some(preview.revision);
        }
        change.report(global, None, &remove(options).await?, None).await
    }
}
