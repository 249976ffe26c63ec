//! What all commands that change the cluster share: their flags, and how the outcome is told.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use serde_json::{Value, json};
use tonic::{Response, Status};
use zarpa_proto::manifest::ManifestError;
use zarpa_proto::name;
use zarpa_proto::units::parse_duration;
use zarpa_proto::v1::{ChangeOptions, NodeRevision, Outcome, Verdict};

use super::Global;
use super::progress::{self, Ended};
use crate::client::{self, Api};
use crate::output::{self, count};

const UNCONFIRMED: u8 = 3;
const MAX_LISTED: usize = 100;

#[derive(Args)]
pub(super) struct Named {
    #[arg(value_parser = name::parse)]
    pub(super) name: String,
    #[command(flatten)]
    pub(super) change: ChangeFlags,
}

#[derive(Args)]
pub(super) struct ChangeFlags {
    /// Show what would change, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Refuse if anybody has made a change since this revision
    #[arg(long, value_name = "N")]
    if_revision: Option<u64>,
    /// How long to wait for the live nodes to serve the change [default: 10s], and for new instances to be healthy
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(super) timeout: Option<Duration>,
    /// Return once the change is stored, without following the rollouts that it starts
    #[arg(long)]
    detach: bool,
}

impl ChangeFlags {
    pub(super) fn options(&self) -> Option<ChangeOptions> {
        Some(ChangeOptions {
            dry_run: self.dry_run,
            if_revision: self.if_revision,
            timeout_ms: self.timeout.unwrap_or_default().as_millis() as u64,
            ..client::once()
        })
    }

    pub(super) async fn send(
        &self,
        global: &Global,
        call: impl AsyncFnMut(&mut Api) -> Result<Response<Outcome>, Status>,
    ) -> Result<Outcome> {
        global.client()?.change(self.timeout.unwrap_or(Duration::MAX), call).await
    }

    /// Sends a change, and tells what came of it.
    pub(super) async fn make(
        &self,
        global: &Global,
        place: Option<&(String, String)>,
        call: impl AsyncFnMut(&mut Api) -> Result<Response<Outcome>, Status>,
    ) -> Result<ExitCode> {
        self.report(global, place, &self.send(global, call).await?, None).await
    }

    /// `place` is the project and the environment, for a change that has them.
    /// `located` holds the outcome's problems with their lines, where a manifest was the source.
    pub(super) async fn report(
        &self,
        global: &Global,
        place: Option<&(String, String)>,
        outcome: &Outcome,
        located: Option<ManifestError>,
    ) -> Result<ExitCode> {
        let pending =
            if self.dry_run || self.detach || outcome.verdict() != Verdict::Valid { &[][..] } else { &outcome.pending };
        let follow = async || {
            if pending.is_empty() {
                Ok(Ended::default())
            } else {
                progress::follow(&mut global.client()?, pending, self.timeout).await
            }
        };
        // A document is printed once, and so at the end.
        let (status, ended) = if global.json {
            let ended = follow().await?;
            (self.tell(global, place, outcome, located, &ended.to_json())?, ended)
        } else {
            (self.tell(global, place, outcome, located, &Value::Null)?, follow().await?)
        };
        let status = if ended.is_pending() { ExitCode::from(UNCONFIRMED) } else { status };
        ended.into_result().map(|()| status)
    }

    /// Whether a change may be made in two, with rollouts in between.
    pub(super) fn may_take_steps(&self) -> bool {
        !self.dry_run && !self.detach && self.if_revision.is_none()
    }

    /// Follows the rollouts of a first step. `None` if the second may follow.
    pub(super) async fn await_step(
        &self,
        global: &Global,
        place: Option<&(String, String)>,
        outcome: &Outcome,
    ) -> Result<Option<ExitCode>> {
        if outcome.pending.is_empty() {
            return Ok(None);
        }
        let ended = progress::follow(&mut global.client()?, &outcome.pending, self.timeout).await?;
        if !ended.is_pending() && !ended.has_failed() {
            return Ok(None);
        }
        self.tell(global, place, outcome, None, &ended.to_json())?;
        output::note("Only the new apps have been applied. The rest of the manifest waits for them: apply it again.");
        ended.into_result().map(|()| Some(ExitCode::from(UNCONFIRMED)))
    }

    fn tell(
        &self,
        global: &Global,
        place: Option<&(String, String)>,
        outcome: &Outcome,
        located: Option<ManifestError>,
        rollouts: &Value,
    ) -> Result<ExitCode> {
        let valid = outcome.verdict() == Verdict::Valid;
        let messages = || outcome.problems.iter().map(|problem| problem.message.as_str());
        if global.json {
            let changes =
                outcome.changes.iter().map(|it| json!({ "action": it.action, "kind": it.kind, "name": it.name }));
            let nodes = outcome.nodes.iter().map(|NodeRevision { name, revision, status, took_ms, refusals }| {
                json!({ "name": name, "revision": revision, "status": status, "took_ms": took_ms, "refusals": refusals })
            });
            let verdict = match outcome.verdict() {
                Verdict::Valid => "valid",
                Verdict::Inconclusive => "inconclusive",
                Verdict::Invalid | Verdict::Unspecified => "invalid",
            };
            let unlocated = || messages().map(|it| json!({ "message": it })).collect();
            output::json(&json!({
                "verdict": verdict,
                "revision": outcome.revision,
                "changes": changes.collect::<Value>(),
                "nodes": nodes.collect::<Value>(),
                "errors": located.as_ref().map_or_else(unlocated, errors),
                "warnings": outcome.warnings,
                "rollouts": rollouts,
                "cluster": outcome.cluster,
                "phases_ms": outcome.phases_ms,
                "correlation_id": outcome.correlation_id,
                "project": place.map(|place| &place.0),
                "environment": place.map(|place| &place.1),
                "dry_run": self.dry_run,
            }));
        }
        if !valid {
            bail!(located.map_or_else(|| messages().collect::<Vec<_>>().join("\n"), |error| error.to_string()));
        }
        outcome.warnings.iter().for_each(|warning| output::note(format_args!("warning: {}", output::plain(warning))));
        if !global.json {
            let scope = place.map(|(project, environment)| format!("{project}/{environment} on ")).unwrap_or_default();
            self.describe(outcome, &format!("{scope}cluster {}", outcome.cluster));
        }
        let doubtful: Vec<_> =
            outcome.nodes.iter().filter(|node| matches!(&*node.status, "refused" | "unconfirmed")).collect();
        for node in &doubtful {
            let why = if node.refusals.is_empty() {
                "it did not confirm in time".to_owned()
            } else {
                node.refusals.join("; ")
            };
            output::note(format_args!(
                "The change is stored, but node {} does not serve all of it: {}",
                node.name,
                output::plain(&why)
            ));
        }
        Ok(if doubtful.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(UNCONFIRMED) })
    }

    fn describe(&self, outcome: &Outcome, place: &str) {
        let Outcome { changes, revision, .. } = outcome;
        for change in changes.iter().take(MAX_LISTED) {
            let sign = match change.action.as_str() {
                "add" => '+',
                "remove" => '-',
                _ => '~',
            };
            output::line(format_args!("{sign} {} {}", change.kind, output::plain(&change.name)));
        }
        if changes.len() > MAX_LISTED {
            output::line(format_args!("  and {} more, which --json lists", changes.len() - MAX_LISTED));
        }
        let number = count(changes.len(), "change");
        output::line(if changes.is_empty() {
            format!("Valid, and nothing to change in {place}, at revision {revision}.")
        } else if self.dry_run {
            format!("Valid: this would make {number} to {place}. Nothing was stored.")
        } else {
            let phases = ["validate", "commit", "deliver"]
                .map(|phase| format!("{phase} {:.1} ms", outcome.phases_ms.get(phase).unwrap_or(&0.0)));
            format!("Applied {number} to {place}: revision {revision} ({}).", phases.join(", "))
        });
        for node in &outcome.nodes {
            let took = if node.status == "serving" { format!(" after {:.1} ms", node.took_ms) } else { String::new() };
            output::line(format_args!("  {}: {}{took}", node.name, node.status));
        }
    }
}

/// Refuses a manifest before any node has seen it, in the shape of an outcome.
pub(super) fn refuse(global: &Global, error: ManifestError) -> anyhow::Error {
    if global.json {
        output::json(
            &json!({ "verdict": "invalid", "revision": null, "changes": [], "nodes": [], "errors": errors(&error) }),
        );
    }
    error.into()
}

fn errors(error: &ManifestError) -> Value {
    error
        .problems
        .iter()
        .map(|(line, message)| json!({ "file": error.file, "line": line, "message": message }))
        .collect()
}
