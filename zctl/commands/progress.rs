//! Follows what a change has left pending until it has ended: rollouts, scaling, moves and removals.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{AppStatus, ListAppsRequest, Pending, Phase, ReadLogsRequest, Rollout};

use super::apps::fetch;
use super::logs;
use crate::client::Client;
use crate::output::{self, count, some};

const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(250));
/// Without any news, where no rollout's deadline is still to come.
const PATIENCE: Duration = Duration::from_secs(120);
const LAST_LINES: u32 = 20;

/// How each has ended.
#[derive(Default)]
pub(super) struct Ended(Vec<Ending>);

struct Ending {
    app: String,
    /// "done", "unchanged", "canary", "pending", "failed" or "cancelled".
    result: &'static str,
    release: u64,
    /// In words.
    said: String,
}

impl Ended {
    pub(super) fn to_json(&self) -> Value {
        let one = |it: &Ending| json!({ "app": it.app, "result": it.result, "release": Some(it.release).filter(|it| *it > 0), "message": it.said });
        self.0.iter().map(one).collect()
    }

    pub(super) fn is_pending(&self) -> bool {
        self.0.iter().any(|it| it.result == "pending")
    }

    pub(super) fn has_failed(&self) -> bool {
        self.0.iter().any(Ending::is_failure)
    }

    pub(super) fn into_result(self) -> Result<()> {
        let failures: Vec<_> =
            self.0.iter().filter(|it| it.is_failure()).map(|it| format!("app {}: {}", it.app, it.said)).collect();
        if !failures.is_empty() {
            bail!(failures.join("\n"));
        }
        Ok(())
    }
}

impl Ending {
    fn is_failure(&self) -> bool {
        matches!(self.result, "failed" | "cancelled")
    }
}

/// Leaving it changes nothing: the cluster carries on.
pub(super) async fn follow(client: &mut Client, pending: &[Pending], patience: Option<Duration>) -> Result<Ended> {
    let (mut last_news, mut tasks) = (Instant::now(), Tasks::default());
    let (mut open, mut ended, mut pause) =
        (pending.iter().map(|it| (it, String::new())).collect::<Vec<_>>(), Vec::new(), LOOK_EVERY.0);
    let shared = |of: fn(&Pending) -> &String| {
        Some(of(&pending[0])).filter(|first| pending.iter().all(|it| of(it) == *first)).cloned().unwrap_or_default()
    };
    let request = ListAppsRequest {
        project: shared(|it| &it.project),
        environment: shared(|it| &it.environment),
        app: shared(|it| &it.app),
        ..Default::default()
    };
    loop {
        let (apps, _) = fetch(client, &request).await?;
        for (it, mut said) in std::mem::take(&mut open) {
            let app = apps
                .iter()
                .find(|app| (&app.project, &app.environment, &app.name) == (&it.project, &it.environment, &it.app));
            let (mut result, mut now, release) = stand(it, app);
            if let Some(own) =
                app.and_then(|app| app.rollout.as_ref()).filter(|own| own.number == it.rollout && own.task > 0)
            {
                tasks.show(client, it, own.task).await;
            }
            let rollout = app
                .and_then(|app| app.rollout.as_ref())
                .filter(|it| !it.phase().has_ended() && it.phase() != Phase::Canary);
            let has_time = rollout.is_some_and(|it| it.deadline_ms > now_ms());
            if result.is_none() && now == said && !has_time && last_news.elapsed() > patience.unwrap_or(PATIENCE) {
                (result, now) = (Some("pending"), format!("the change is stored, and the cluster carries on: {now}"));
            }
            let ending = result.map(|result| Ending { app: it.app.clone(), result, release, said: now.clone() });
            if ending.as_ref().is_some_and(|it| it.result == "failed") {
                show_last_lines(client, it, release, &tasks).await;
            } else if std::mem::replace(&mut said, now) != said && !ending.as_ref().is_some_and(Ending::is_failure) {
                output::note(output::plain(&format!("{}: {said}", it.app)));
                (pause, last_news) = (LOOK_EVERY.0, Instant::now());
            }
            match ending {
                Some(ending) => ended.push(ending),
                None => open.push((it, said)),
            }
        }
        if open.is_empty() {
            return Ok(Ended(ended));
        }
        tokio::time::sleep(pause).await;
        pause = LOOK_EVERY.1.min(pause + pause / 8);
    }
}

/// How it has ended, if it has; what to say of it; and the release that it is about.
fn stand(pending: &Pending, app: Option<&AppStatus>) -> (Option<&'static str>, String, u64) {
    let Some(app) = app else {
        return (Some(if pending.rollout == 0 { "done" } else { "cancelled" }), "it has been removed".to_owned(), 0);
    };
    let because = |text: String, why: &str| some(why).map_or_else(|| text.clone(), |why| format!("{text}: {why}"));
    if pending.rollout == 0 {
        let ready = format!("{} of {} ready", app.ready, count(app.replicas as usize, "replica"));
        return match app.status.as_str() {
            _ if app.stuck => {
                (Some("failed"), because("the change is stored, but is held up".to_owned(), &app.reason), app.release)
            }
            "deleting" => {
                (None, because(format!("removing {}", count(app.instances.len(), "instance")), &app.reason), 0)
            }
            _ => (app.settled.then_some("done"), ready, app.release),
        };
    }
    let Some(rollout) = app.rollout.iter().chain(&app.earlier).find(|it| it.number == pending.rollout) else {
        let is_overtaken = app.rollout.as_ref().is_some_and(|it| it.number > pending.rollout);
        return (
            is_overtaken.then_some("cancelled"),
            "its outcome is unknown, as later rollouts have followed".to_owned(),
            0,
        );
    };
    let Rollout { release, canary, reason, .. } = rollout;
    let own =
        || app.instances.iter().filter(|it| it.release == *release && ["starting", "canary"].contains(&&*it.duty));
    let serving = if app.release == 0 { String::new() } else { format!("; release {} goes on serving", app.release) };
    let (result, said) = match rollout.phase() {
        Phase::Resolving => (None, "preparing the release".to_owned()),
        Phase::Releasing => (None, format!("running the release command of release {release}")),
        Phase::Canary if !rollout.promoted && (app.settled || app.stuck) => {
            let next = format!("`zctl deploy {} --promote` or `--cancel` decides", app.name);
            (Some("canary"), format!("release {release} takes {canary}% of the traffic; {next}"))
        }
        Phase::Starting | Phase::Canary => {
            let (up, why) =
                (own().filter(|it| it.state == "running").count(), own().map(|it| it.reason.as_str()).max());
            (
                None,
                because(format!("starting release {release}, {up} of {} up", own().count()), why.unwrap_or_default()),
            )
        }
        Phase::Draining => {
            (None, format!("release {release} takes the traffic; waiting for the edges and for open requests"))
        }
        Phase::Done if *release == 0 => (
            Some("unchanged"),
            because(format!("release {} is up to date, and --force makes another", app.release), reason),
        ),
        Phase::Done if app.replicas == 0 => {
            (Some("done"), format!("release {release} is current, but with no replicas is untried"))
        }
        Phase::Done => (
            Some("done"),
            because(
                format!("release {release} is serving"),
                some(reason).unwrap_or(if app.stuck { &app.reason } else { "" }),
            ),
        ),
        Phase::Failed if rollout.awaits_node => (Some("failed"), format!("{reason}; it starts once a node can")),
        Phase::Failed => (Some("failed"), format!("the rollout failed: {reason}{serving}")),
        Phase::Cancelled => (Some("cancelled"), format!("the rollout has ended: {reason}{serving}")),
    };
    (result, said, *release)
}

/// The output of builds and release commands: by task, where reading it goes on.
#[derive(Default)]
struct Tasks(HashMap<u64, ReadLogsRequest>, HashSet<String>);

impl Tasks {
    async fn show(&mut self, client: &mut Client, pending: &Pending, task: u64) {
        let Pending { project, environment, app, .. } = pending.clone();
        let request = self.0.entry(task).or_insert(ReadLogsRequest {
            project,
            environment,
            app,
            task,
            ..ReadLogsRequest::default()
        });
        for line in logs::fetch(client, request, &mut self.1).await.unwrap_or_default() {
            output::note(format_args!("{} | {}", pending.app, output::plain(&line.text)));
        }
    }
}

/// But for those that have been shown.
async fn show_last_lines(client: &mut Client, pending: &Pending, release: u64, shown: &Tasks) {
    let Pending { project, environment, app, .. } = pending.clone();
    let request =
        ReadLogsRequest { project, environment, app, release, tail: LAST_LINES, ..ReadLogsRequest::default() };
    let read =
        if release == 0 { return } else { client.read(async |api| api.apps.read_logs(request.clone()).await).await };
    let mut lines = read.map(|it| it.lines).unwrap_or_default();
    lines.retain(|line| !shown.0.keys().any(|task| line.is_of_task(*task)));
    if !lines.is_empty() {
        output::note(format_args!("The last lines of {}, release {release}:", pending.app));
    }
    for line in &lines[lines.len().saturating_sub(LAST_LINES as usize)..] {
        output::note(format_args!("  {}", output::plain(&line.text)));
    }
}
