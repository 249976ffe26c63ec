//! `zctl github`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zarpa_proto::certificate::hex;
use zarpa_proto::name::DEFAULT_ENVIRONMENT;
use zarpa_proto::units::parse_duration;
use zarpa_proto::v1::{
    ApprovePullRequest, Hidden, ListRepositoriesReply, ListRepositoriesRequest, Previews, RemoveRepositoryRequest,
    Repository, SetRepositoryRequest, Track,
};

use super::Global;
use super::change::ChangeFlags;
use crate::input;
use crate::output::{self, some, time};

#[derive(Args)]
#[command(after_help = "Without a command, shows how each branch and pull request has fared.")]
pub(super) struct Github {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Deploy a repository to --project, or replace its settings
    Add(Box<Add>),
    /// Stop deploying a repository, and remove its previews
    Rm {
        repository: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Give one commit of a pull request from a fork its preview, with the previews' secrets
    Approve {
        repository: String,
        pull: u64,
        /// The one that you have reviewed; its first 7 characters will do
        commit: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

#[derive(Args)]
#[command(after_help = "\
The first time, it prints the URL and the secret to give GitHub, for the events push and pull_request.

Example:
  zctl github add acme/shop --project shop --preview-domain preview.example.com --token-file token.txt")]
struct Add {
    /// OWNER/NAME
    repository: String,
    /// A branch, and the environment that follows it; may be given again
    #[arg(long, value_name = "BRANCH[=ENVIRONMENT]", default_value = "main=production")]
    branch: Vec<String>,
    /// Deploy previews alone
    #[arg(long, conflicts_with = "branch")]
    no_branch: bool,
    /// Its path in the repository
    #[arg(long, value_name = "PATH", default_value = "zarpa.toml")]
    manifest: String,
    /// Let a push remove an app, or more than half of the manifest's routes
    #[arg(long)]
    prune: bool,
    /// Holds a token that can read the repository and set statuses; - for standard input
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Of a GitHub App, in place of a token
    #[arg(long, value_name = "ID", requires = "app_key", conflicts_with = "token_file")]
    app_id: Option<String>,
    /// Holds that App's private key
    #[arg(long, value_name = "FILE", requires = "app_id")]
    app_key: Option<PathBuf>,
    /// Holds the webhook's secret [default: the one that it has, or a new one]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Of GitHub Enterprise Server, such as https://github.example.com/api/v3
    #[arg(long, value_name = "URL", requires = "clone_url")]
    api_url: Option<String>,
    /// [default: https://github.com/OWNER/NAME.git]
    #[arg(long, value_name = "URL")]
    clone_url: Option<String>,
    /// Give each pull request a preview, with a name under this
    #[arg(long, value_name = "DOMAIN")]
    preview_domain: Option<String>,
    /// Further pull requests wait for room [default: 5]
    #[arg(long, value_name = "N", requires = "preview_domain", value_parser = clap::value_parser!(u32).range(1..))]
    max_previews: Option<u32>,
    /// Remove a preview this long after its last push [default: 7d]
    #[arg(long, value_name = "DURATION", requires = "preview_domain", value_parser = parse_duration)]
    preview_ttl: Option<Duration>,
    /// Pause a preview's apps when they have been idle for this long [default: 5m]
    #[arg(long, value_name = "DURATION", requires = "preview_domain", value_parser = parse_duration)]
    preview_sleep: Option<Duration>,
    #[command(flatten)]
    change: ChangeFlags,
}

impl Github {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let project = global.place().0;
        match self.command {
            None => list(global).await.map(|()| ExitCode::SUCCESS),
            Some(Command::Add(add)) => add.run(global).await,
            Some(Command::Rm { repository: name, change }) => {
                let request = RemoveRepositoryRequest { project, name, options: change.options() };
                change.make(global, None, async |api| api.github.remove_repository(request.clone()).await).await
            }
            Some(Command::Approve { repository: name, pull, commit, change }) => {
                let request = ApprovePullRequest { project, name, pull, commit, options: change.options() };
                change.make(global, None, async |api| api.github.approve_pull(request.clone()).await).await
            }
        }
    }
}

async fn fetch(global: &Global, project: String) -> Result<ListRepositoriesReply> {
    let request = ListRepositoriesRequest { project };
    global.client()?.read(async |api| api.github.list_repositories(request.clone()).await).await
}

fn read_secret(file: Option<PathBuf>) -> Result<Option<Hidden>> {
    let Some(file) = file else { return Ok(None) };
    let read = || {
        if file.as_os_str() == "-" {
            input::value("the secret")
        } else {
            input::text(std::fs::File::open(&file)?, "it")
        }
    };
    let text = read().with_context(|| format!("can't read {}", file.display()))?;
    anyhow::ensure!(!text.trim().is_empty(), "{} is empty", file.display());
    Ok(Hidden::of(text.trim()))
}

impl Add {
    async fn run(self, global: &Global) -> Result<ExitCode> {
        let (project, ms) = (global.place().0, |time: Option<Duration>| time.unwrap_or_default().as_millis() as u64);
        let (known, name) =
            (fetch(global, project.clone()).await?, zarpa_proto::name::parse_repository(&self.repository)?);
        let mut made = None;
        if self.secret_file.is_none() && known.repositories.iter().all(|it| it.name != name) {
            let mut random = [0; 32];
            aws_lc_rs::rand::fill(&mut random).map_err(|_| anyhow!("there is no randomness for a secret"))?;
            made = Some(hex(&random));
        }
        let branches = self
            .branch
            .iter()
            .filter(|_| !self.no_branch)
            .map(|text| text.rsplit_once('=').unwrap_or((text, DEFAULT_ENVIRONMENT)));
        let repository = Repository {
            project: project.clone(),
            name,
            api_url: self.api_url.unwrap_or_default(),
            clone_url: self.clone_url.unwrap_or_default(),
            webhook_secret: read_secret(self.secret_file)?.or(made.clone().and_then(Hidden::of)),
            credential: read_secret(self.token_file.or(self.app_key))?,
            app_id: self.app_id.unwrap_or_default(),
            branches: branches.map(|(branch, environment)| (branch.to_owned(), environment.to_owned())).collect(),
            manifest: self.manifest,
            prune: self.prune,
            previews: self.preview_domain.map(|domain| Previews {
                domain,
                max: self.max_previews.unwrap_or(0),
                ttl_ms: ms(self.preview_ttl),
                sleep_after_ms: ms(self.preview_sleep),
            }),
            ..Repository::default()
        };
        let request = SetRepositoryRequest { repository: Some(repository), options: self.change.options() };
        let outcome = self.change.send(global, async |api| api.github.set_repository(request.clone()).await).await?;
        if !outcome.problems.is_empty() || self.change.dry_run {
            return self.change.report(global, None, &outcome, None).await;
        }
        let url = known.webhook_url + &project;
        if global.json {
            output::json(&json!({ "webhook_url": url, "webhook_secret": made }));
        } else {
            let secret = if made.is_some() { " The secret is shown this once." } else { "" };
            output::note(format_args!("Have GitHub send the events push and pull_request here.{secret}"));
            output::note("GitHub trusts this address only if it has a public name: see `zctl acme set --api-name`.");
            output::facts([("Payload URL", url), ("Secret", made.unwrap_or_default())]);
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn list(global: &Global) -> Result<()> {
    let ListRepositoriesReply { repositories, tracks, webhook_url } =
        fetch(global, global.project.clone().unwrap_or_default()).await?;
    let is_of = |track: &Track, it: &Repository| (&track.project, &track.repository) == (&it.project, &it.name);
    if global.json {
        let track = |it: &Track| {
            json!({
                "environment": it.environment,
                "branch": some(&it.branch),
                "pull": Some(it.pull).filter(|pull| *pull > 0),
                "commit": some(&it.commit),
                "state": it.state().word(),
                "url": some(&it.url),
                "message": some(&it.message),
                "expires": time(it.expires_ms),
            })
        };
        let document = |it: &Repository| {
            json!({
                "project": it.project,
                "repository": it.name,
                "branches": it.branches,
                "preview_domain": it.previews.as_ref().map(|it| &it.domain),
                "webhook_url": format!("{webhook_url}{}", it.project),
                "deploys": tracks.iter().filter(|track| is_of(track, it)).map(track).collect::<Value>(),
            })
        };
        output::json(&repositories.iter().map(document).collect());
        return Ok(());
    }
    let mut all = tracks.clone();
    for it in &repositories {
        let unpushed = it
            .branches
            .iter()
            .filter(|(branch, _)| !tracks.iter().any(|track| is_of(track, it) && track.branch == **branch));
        let blank = Track { project: it.project.clone(), repository: it.name.clone(), ..Track::default() };
        all.extend(unpushed.map(|(branch, environment)| Track {
            branch: branch.clone(),
            environment: environment.clone(),
            ..blank.clone()
        }));
        all.extend((!all.iter().any(|track| is_of(track, it))).then_some(blank));
    }
    let row = |it: Track| {
        let state = if it.generation == 0 { "not pushed yet" } else { it.state().word() }.to_owned();
        let (what, commit) =
            (if it.pull > 0 { format!("#{}", it.pull) } else { it.branch }, it.commit.chars().take(12).collect());
        let note = if state == "deployed" { it.url } else { it.message };
        [format!("{}/{}", it.project, it.environment), it.repository, what, commit, state, note]
    };
    output::table(["PROJECT", "REPOSITORY", "FOLLOWS", "COMMIT", "STATE", "NOTE"], all.into_iter().map(row));
    Ok(())
}
