//! A command's way: judged, committed once, and delivered.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Change, ChangeOptions, Event, Outcome, Problem, Receipt, Revision, Verdict};

use super::members::probe;
use super::transaction::Transaction;
use super::{Cause, Leader};
use crate::plan::{self, Plan, Proposal};
use crate::state::Owner;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK_AFTER: Duration = Duration::from_millis(250);
/// What history and receipts keep of one change, and how many revisions history keeps.
const MAX_CHANGES_KEPT: usize = 100;
const MAX_UNDO_SIZE: usize = 256 << 10;
const REVISIONS_KEPT: usize = 200;

/// What every command that changes something comes with.
pub(crate) struct Order {
    /// As history shows it, such as `routes add`.
    pub(crate) command: &'static str,
    pub(crate) cause: Cause,
    pub(crate) options: ChangeOptions,
    /// Of all that was asked for, to tell a retry from another use of its idempotency key.
    pub(crate) request_hash: Vec<u8>,
}

impl Order {
    fn timeout(&self) -> Duration {
        Some(Duration::from_millis(self.options.timeout_ms))
            .filter(|it| !it.is_zero())
            .unwrap_or(DEFAULT_TIMEOUT)
            .min(MAX_DURATION)
    }
}

pub(super) type Judged = Result<Vec<Change>, Vec<Problem>>;

pub(super) fn refuse(message: impl std::fmt::Display) -> Judged {
    Err(vec![Problem::new("", message)])
}

impl Leader {
    /// `judge` fills the transaction, and lists what that changes.
    pub(super) async fn change(
        self: &Arc<Self>,
        order: &Order,
        judge: impl FnOnce(&mut Transaction<'_>) -> Judged,
    ) -> Result<Outcome, Status> {
        let (started, options) = (Instant::now(), &order.options);
        let mut transaction = self.begin(order.cause.clone()).await?;
        let state = transaction.state.clone();
        let correlation_id = order.cause.correlation.clone();
        let mut outcome =
            Outcome { revision: state.revision(), cluster: state.cluster_name(), correlation_id, ..Outcome::default() };
        let judged = match (state.get(&Key::receipt(&outcome.correlation_id)), options.if_revision) {
            (Some(Kind::Receipt(receipt)), _) if receipt.request_hash == order.request_hash => {
                outcome.revision = receipt.revision;
                Ok(receipt.changes.clone())
            }
            (Some(_), _) => return Err(Status::already_exists("this idempotency key was used for another request")),
            (_, Some(wanted)) if wanted != state.revision() => refuse(format!(
                "the cluster is at revision {}, not {wanted}: `zctl history` shows what changed",
                state.revision()
            )),
            _ => tokio::task::block_in_place(|| judge(&mut transaction)),
        };
        outcome.set_verdict(if judged.is_ok() { Verdict::Valid } else { Verdict::Invalid });
        match judged {
            Ok(changes) => outcome.changes = changes,
            Err(problems) => return Ok(Outcome { problems, ..outcome }),
        }
        let mut phases = Phases { outcome, last: started };
        phases.end("validate");
        if options.dry_run {
            return Ok(phases.outcome);
        }

        let mut committed = None;
        if transaction.is_empty() {
            drop(transaction);
        } else {
            let outcome = &mut phases.outcome;
            outcome.revision = transaction.revision();
            if !options.idempotency_key.is_empty() {
                transaction.put(Kind::Receipt(Receipt {
                    correlation_id: outcome.correlation_id.clone(),
                    request_hash: order.request_hash.clone(),
                    revision: outcome.revision,
                    changes: outcome.changes.iter().take(MAX_CHANGES_KEPT).cloned().collect(),
                }));
            }
            committed = Some(transaction.commit().await?).filter(|_| outcome.revision > state.revision());
            phases.end("commit");
        }
        let nodes = self.await_nodes(phases.outcome.revision, order.timeout()).await?;
        phases.end("deliver");
        if let Some(cause) = committed {
            let answers = nodes.iter().map(|node| format!("{} {}", node.name, node.status)).take(MAX_CHANGES_KEPT);
            let message = answers.collect::<Vec<_>>().join(", ");
            self.note(
                cause,
                Event {
                    r#type: "change.acknowledged".into(),
                    revision: phases.outcome.revision,
                    message,
                    ..Event::default()
                },
            );
        }
        Ok(Outcome { nodes, ..phases.outcome })
    }

    /// A change to apps and routes.
    pub(crate) async fn propose(self: &Arc<Self>, order: &Order, proposal: Proposal) -> Result<Outcome, Status> {
        if let Err(problem) = self.check_gateways(order, &proposal).await {
            let state = self.core().applied.state();
            let (revision, cluster, verdict) = (state.revision(), state.cluster_name(), Verdict::Inconclusive.into());
            return Ok(Outcome { verdict, revision, cluster, problems: vec![problem], ..Outcome::default() });
        }
        self.change(order, |transaction| {
            let plan = plan::plan(&transaction.state, proposal)?;
            if !plan.changes.is_empty() {
                keep_history(transaction, order.command, &plan);
                plan.delta.removed.iter().for_each(|key| transaction.remove(&key.as_str().into()));
                plan.delta.put.into_iter().filter_map(|object| object.kind).for_each(|object| transaction.put(object));
            }
            Ok(plan.changes)
        })
        .await
    }

    /// An app that is newly bound to another node is only valid if that node's gateway can be
    /// reached. While it can't, that may be the node or the moment, so the check is repeated.
    async fn check_gateways(&self, order: &Order, proposal: &Proposal) -> Result<(), Problem> {
        let (project, environment, source, apps) = match proposal {
            Proposal::Apply { manifest, .. } => {
                (&manifest.project, &manifest.environment, &manifest.name, &manifest.apps[..])
            }
            Proposal::AddRoute { route, app } => (&route.project, &route.environment, &route.host, app.as_slice()),
            Proposal::RemoveRoute(_) | Proposal::Revert(_) => return Ok(()),
        };
        let state = self.core().applied.state();
        let is_new = |app: &&App| !matches!(state.get(&Key::app(project, environment, &app.name)), Some(Kind::App(old)) if old.node == app.node);
        let names: BTreeSet<_> = apps.iter().filter(is_new).map(|app| app.node.trim().to_ascii_lowercase()).collect();
        let (source, ticket) = (format!("{project}/{environment}/{source}"), fastrand::u64(..));
        if !order.options.dry_run {
            self.proposals.lock().insert(source.clone(), ticket);
        }
        let (until, mut checked) = (Instant::now() + order.timeout(), Ok(()));
        'nodes: for node in
            names.iter().filter_map(|name| state.node(name)).filter(|node| node.id != self.control.node().id)
        {
            while let Err(error) = probe(&node.address).await {
                let overtaken = !order.options.dry_run && self.proposals.lock().get(&source) != Some(&ticket);
                if overtaken || Instant::now() + RECHECK_AFTER >= until {
                    let why = if overtaken { "a newer proposal came" } else { "the time ran out" };
                    let message = format!(
                        "could not check that node {} can be reached ({error}) before {why}; nothing was stored",
                        node.name
                    );
                    checked = Err(Problem::new("", message));
                    break 'nodes;
                }
                sleep(RECHECK_AFTER).await;
            }
        }
        self.proposals.lock().retain(|_, latest| *latest != ticket);
        checked
    }
}

fn keep_history(transaction: &mut Transaction<'_>, command: &str, plan: &Plan) {
    let state = transaction.state.clone();
    let mut size = 0;
    let undo: Vec<_> = plan::undo(&state, &plan.delta)
        .take_while(|undo| {
            size += undo.encoded_len();
            size <= MAX_UNDO_SIZE
        })
        .collect();
    let put = plan.delta.put.iter().filter_map(|object| object.kind.as_ref());
    let removed = plan.delta.removed.iter().filter_map(|key| state.get(&key.as_str().into()));
    let (project, environment) =
        put.chain(removed).find_map(Owner::of).map(|it| (it.project, it.environment)).unwrap_or_default();

    let named = plan
        .changes
        .iter()
        .take(3)
        .map(|it| format!("{} {} {}", it.action, it.kind, it.name))
        .collect::<Vec<_>>()
        .join(", ");
    let more =
        Some(plan.changes.len().saturating_sub(3)).filter(|&more| more > 0).map(|more| format!(" and {more} more"));
    transaction.record(
        "change.committed",
        &format!("{project}/{environment}"),
        format!("{command}: {named}{}", more.unwrap_or_default()),
    );
    transaction.put(Kind::Revision(Revision {
        revision: state.revision() + 1,
        time_ms: transaction.now,
        actor: transaction.cause.actor.clone(),
        command: command.to_owned(),
        project,
        environment,
        changes: plan.changes.iter().take(MAX_CHANGES_KEPT).cloned().collect(),
        change_count: plan.changes.len() as u64,
        revertible: size <= MAX_UNDO_SIZE,
        undo: if size <= MAX_UNDO_SIZE { undo } else { Vec::new() },
    }));
    let kept = state.under(Key::HISTORY, "").count();
    state
        .under(Key::HISTORY, "")
        .take((kept + 1).saturating_sub(REVISIONS_KEPT))
        .for_each(|old| transaction.remove(&old.key()));
}

struct Phases {
    outcome: Outcome,
    last: Instant,
}

impl Phases {
    fn end(&mut self, phase: &str) {
        let took = std::mem::replace(&mut self.last, Instant::now()).elapsed();
        self.outcome.phases_ms.insert(phase.to_owned(), took.as_micros() as f64 / 1000.0);
    }
}
