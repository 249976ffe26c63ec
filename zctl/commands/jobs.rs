//! `zctl jobs`

use std::collections::HashSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use tokio::signal::unix::{Signal, SignalKind, signal};
use zarpa_proto::units::{format_duration, parse_duration};
use zarpa_proto::v1::{
    CancelJobRequest, Job, JobStatus, ListJobsRequest, ReadLogsRequest, Run, RunJobRequest, RunState,
};

use super::change::ChangeFlags;
use super::{Global, logs};
use crate::client::{self, Api, Client};
use crate::output::{self, some, time};

const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = "Without a command, lists the latest runs.")]
pub(super) struct Jobs {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// List the latest runs
    #[command(visible_alias = "ls")]
    List { app: Option<String> },
    /// List the jobs that manifests declare, and when each is due
    Schedules { app: Option<String> },
    /// Run a command once in an app's release, show its output, and exit with its status
    Run(Begin),
    /// Show a run's output up to its end, and exit with its status
    Logs { app: String, number: u64 },
    /// Stop a run
    Cancel {
        app: String,
        number: u64,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

#[derive(Args)]
#[command(after_help = "\
Ctrl-C cancels the run. If this ends in any other way, the run goes on.

Examples:
  zctl jobs run web -- ./manage.py migrate
  zctl jobs run web --job nightly")]
struct Begin {
    app: String,
    /// One that the manifest declares, in place of a command
    #[arg(long, value_name = "NAME", conflicts_with_all = ["command", "volumes", "timeout", "retries"])]
    job: Option<String>,
    /// Mount the app's volumes, beside the app itself
    #[arg(long)]
    volumes: bool,
    /// Stop an attempt after this long [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Try again this often, after 1s, 2s, 4s and so on
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Print the run's number, and leave it going
    #[arg(long)]
    detach: bool,
    #[arg(trailing_var_arg = true, required_unless_present = "job")]
    command: Vec<String>,
}

impl Jobs {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let (place @ (project, environment), mut client) = (&global.place(), global.client()?);
        let of = |app| ListJobsRequest {
            project: project.clone(),
            environment: environment.clone(),
            app,
            ..ListJobsRequest::default()
        };
        let anywhere = |app: Option<String>| {
            let [project, environment] =
                [&global.project, &global.environment].map(|flag| flag.clone().unwrap_or_default());
            ListJobsRequest { project, environment, ..of(app.unwrap_or_default()) }
        };
        match self.command.unwrap_or(Command::List { app: None }) {
            Command::List { app } => list(global, &fetch(&mut client, &anywhere(app)).await?),
            Command::Schedules { app } => {
                let request = ListJobsRequest { page_size: 1, ..anywhere(app) };
                schedules(global, &client.read(async |api| api.apps.list_jobs(request.clone()).await).await?.jobs);
            }
            Command::Run(begin) => return begin.run(global, of).await,
            Command::Logs { app, number } => return follow(global, &ListJobsRequest { number, ..of(app) }, None).await,
            Command::Cancel { app, number, change } => {
                let request = CancelJobRequest {
                    project: project.clone(),
                    environment: environment.clone(),
                    app,
                    number,
                    options: change.options(),
                };
                return change.make(global, Some(place), async |api| api.apps.cancel_job(request.clone()).await).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Begin {
    async fn run(self, global: &Global, of: impl Fn(String) -> ListJobsRequest) -> Result<ExitCode> {
        let (Self { app, job: name, volumes, timeout, retries, detach, command }, (project, environment)) =
            (self, global.place());
        let (timeout_ms, interrupts) =
            (timeout.unwrap_or_default().as_millis() as u64, signal(SignalKind::interrupt())?);
        let job = name.is_none().then(|| Job { command, volumes, timeout_ms, retries, ..Job::default() });
        let request = RunJobRequest {
            project,
            environment,
            app,
            name: name.unwrap_or_default(),
            job,
            options: Some(client::once()),
        };
        let mut client = global.client()?;
        let outcome = client.change(Duration::MAX, async |api| api.apps.run_job(request.clone()).await).await?;
        if let Some(problem) = outcome.problems.into_iter().next() {
            anyhow::bail!(problem.message);
        }
        let wanted = ListJobsRequest { correlation_id: outcome.correlation_id, ..of(request.app) };
        if !detach {
            return follow(global, &wanted, Some(interrupts)).await;
        }
        let run = one(&mut client, &wanted).await?;
        if global.json {
            output::json(&to_json(&run));
        } else {
            output::line(run.number);
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn fetch(client: &mut Client, request: &ListJobsRequest) -> Result<Vec<Run>> {
    let page = async |api: &mut Api, page_token| {
        Ok(api
            .apps
            .list_jobs(ListJobsRequest { page_token, ..request.clone() })
            .await?
            .map(|it| (it.runs, it.next_page_token)))
    };
    client.list(page).await
}

async fn one(client: &mut Client, request: &ListJobsRequest) -> Result<Run> {
    fetch(client, request)
        .await?
        .pop()
        .with_context(|| format!("app {} has no such run: `zctl jobs` lists those that are kept", request.app))
}

/// With `--json`, all of its output goes to stderr.
async fn follow(global: &Global, request: &ListJobsRequest, mut interrupts: Option<Signal>) -> Result<ExitCode> {
    let (ListJobsRequest { project, environment, app, .. }, mut client) = (request.clone(), global.client()?);
    let (mut lines, mut missed, mut retried) =
        (ReadLogsRequest { project, environment, app, ..Default::default() }, HashSet::new(), 0);
    loop {
        let run = one(&mut client, request).await?;
        lines.task = run.task;
        for line in logs::fetch(&mut client, &mut lines, &mut missed).await? {
            if line.stderr || global.json { output::note(output::plain(&line.text)) } else { output::value(&line.text) }
        }
        if run.state().has_ended() {
            return Ok(conclude(global, &run));
        } else if run.state() == RunState::Waiting && std::mem::replace(&mut retried, run.attempts) < run.attempts {
            output::note(output::plain(&format!(
                "Attempt {} has failed, and another follows: {}",
                run.attempts, run.reason
            )));
        }
        let interrupted = async { interrupts.as_mut()?.recv().await };
        tokio::select! {
            () = tokio::time::sleep(LOOK_EVERY) => {}
            Some(()) = interrupted => {
                let Run { project, environment, app, number, .. } = run;
                let cancel = CancelJobRequest { project, environment, app, number, options: Some(client::once()) };
                output::note(format_args!("Cancelling run {number}."));
                client.change(Duration::MAX, async |api| api.apps.cancel_job(cancel.clone()).await).await?;
            }
        }
    }
}

fn conclude(global: &Global, run: &Run) -> ExitCode {
    if global.json {
        output::json(&to_json(run));
    }
    if run.state() == RunState::Succeeded {
        return ExitCode::SUCCESS;
    }
    output::error(&anyhow::anyhow!("run {} of app {} has not succeeded: {}", run.number, run.app, run.reason));
    run.exit_status.and_then(|status| u8::try_from(status).ok()).unwrap_or(1).into()
}

fn to_json(run: &Run) -> Value {
    json!({
        "project": run.project,
        "environment": run.environment,
        "app": run.app,
        "number": run.number,
        "job": some(&run.name),
        "command": run.job.as_ref().map(|job| &job.command),
        "state": run.state().word(),
        "exit_status": run.exit_status,
        "reason": some(&run.reason),
        "attempts": run.attempts,
        "release": run.release,
        "node": run.attempt.as_ref().map(|it| &it.node),
        "actor": run.actor,
        "slot": time(run.slot_ms),
        "began": time(run.made_ms),
        "ended": time(run.ended_ms),
    })
}

fn list(global: &Global, runs: &[Run]) {
    let row = |run: &Run| {
        let command = run.job.as_ref().map(|job| job.command.join(" ")).unwrap_or_default();
        let took = Some(run.ended_ms)
            .filter(|ms| *ms > 0)
            .map(|ms| format!("{:.1}s", ms.saturating_sub(run.made_ms) as f64 / 1000.0));
        [
            format!("{}/{}", run.project, run.environment),
            run.app.clone(),
            run.number.to_string(),
            some(&run.name).map_or(command, str::to_owned),
            run.state().word().to_owned(),
            time(run.made_ms).unwrap_or_default(),
            took.unwrap_or_default(),
            if run.state() == RunState::Succeeded { String::new() } else { run.reason.clone() },
        ]
    };
    output::listing(
        global.json,
        runs,
        to_json,
        ["PROJECT", "APP", "RUN", "JOB", "STATE", "BEGAN", "TOOK", "NOTE"],
        row,
    );
}

fn schedules(global: &Global, jobs: &[JobStatus]) {
    let document = |JobStatus { project, environment, app, name, job, due_ms }: &_| {
        let job = job.clone().unwrap_or_default();
        json!({
            "project": project,
            "environment": environment,
            "app": app,
            "name": name,
            "command": job.command,
            "schedule": some(&job.schedule),
            "timezone": some(&job.timezone),
            "overlap": job.overlap().word(),
            "timeout": format_duration(Duration::from_millis(job.timeout_ms)),
            "retries": job.retries,
            "due": time(*due_ms),
        })
    };
    let row = |it: &JobStatus| {
        let (job, place) = (it.job.clone().unwrap_or_default(), format!("{}/{}", it.project, it.environment));
        let schedule = format!("{} {}", job.schedule, job.timezone).trim().to_owned();
        [place, it.app.clone(), it.name.clone(), schedule, time(it.due_ms).unwrap_or_default(), job.command.join(" ")]
    };
    output::listing(global.json, jobs, document, ["PROJECT", "APP", "JOB", "SCHEDULE", "DUE", "COMMAND"], row);
}
