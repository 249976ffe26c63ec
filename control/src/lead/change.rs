//! A command's way: judged, committed once, and delivered.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Change, ChangeOptions, Event, Node, Outcome, Pending, Problem, Receipt, Revision, Verdict};

use super::members::probe;
use super::transaction::{COMMANDS, Transaction};
use super::{Cause, Leader, audit};
use crate::access::{Place, Rights};
use crate::follow::without_losses;
use crate::plan::{self, Author, Plan, Proposal};
use crate::state::State;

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
    pub(crate) rights: Rights,
    /// Of all that was asked for, to tell a retry from another use of its idempotency key.
    pub(crate) request_hash: Vec<u8>,
}

impl Order {
    /// For what no call has asked for.
    pub(super) fn new(command: &'static str, rights: Rights, place: Place) -> Self {
        Self {
            command,
            cause: Cause::by(&rights, place),
            rights,
            options: ChangeOptions::default(),
            request_hash: Vec::new(),
        }
    }

    pub(crate) fn within(mut self, place: Place) -> Self {
        self.cause.place = place;
        self
    }

    /// What an earlier try of this order did, if one was stored.
    pub(super) fn receipt<'a>(&self, state: &'a State) -> Result<Option<&'a Receipt>, Status> {
        match state.get(&Key::receipt(&self.cause.correlation)) {
            Some(Kind::Receipt(receipt)) if receipt.request_hash == self.request_hash => Ok(Some(receipt)),
            Some(_) => Err(Status::already_exists("this idempotency key was used for another request")),
            None => Ok(None),
        }
    }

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
        let judged = match (order.receipt(&state)?, options.if_revision) {
            (Some(receipt), _) => {
                outcome.revision = receipt.revision;
                Ok(receipt.changes.clone())
            }
            (_, Some(wanted)) if !(state.checkpoint(COMMANDS)..=state.revision()).contains(&wanted) => refuse(format!(
                "the cluster is at revision {}, not {wanted}: `zctl history` shows what changed",
                state.revision()
            )),
            _ => crate::blocking(|| judge(&mut transaction)).await,
        };
        outcome.set_verdict(if judged.is_ok() { Verdict::Valid } else { Verdict::Invalid });
        match judged {
            Ok(changes) => (outcome.changes, outcome.warnings) = (changes, std::mem::take(&mut transaction.warnings)),
            Err(problems) => {
                if let Some(first) = problems.first().filter(|_| !options.dry_run) {
                    self.audit_later(&order.cause, order.command, &first.place, ("refused", &first.message));
                }
                return Ok(Outcome { problems, ..outcome });
            }
        }
        let mut phases = Phases { outcome, last: started };
        phases.end("validate");
        if options.dry_run {
            return Ok(phases.outcome);
        }

        // What a repeated order was about is no longer known, so it is told of all that it may see.
        let (sees_all, is_new) = (order.rights.reaches("", ""), order.receipt(&state)?.is_none());
        let subjects = (is_new || !sees_all).then(|| std::mem::take(&mut transaction.subjects));
        let mut committed = None;
        if transaction.is_empty() {
            drop(transaction);
        } else {
            let outcome = &mut phases.outcome;
            outcome.revision = transaction.revision();
            transaction.audit(order.command, &audit::summary(&outcome.changes));
            if !options.idempotency_key.is_empty() {
                transaction.put(Kind::Receipt(Receipt {
                    correlation_id: outcome.correlation_id.clone(),
                    request_hash: order.request_hash.clone(),
                    revision: outcome.revision,
                    changes: outcome.changes.iter().take(MAX_CHANGES_KEPT).cloned().collect(),
                    salt: Vec::new(),
                }));
            }
            committed = Some(transaction.commit().await?).filter(|_| outcome.revision > state.revision());
            phases.end("commit");
        }
        let mut nodes = self.await_nodes(phases.outcome.revision, subjects.as_ref(), order.timeout()).await?;
        if !sees_all {
            // The list of what a node would lose names other projects' routes.
            let refusals = nodes.iter_mut().flat_map(|node| &mut node.refusals);
            refusals.for_each(|refusal| refusal.truncate(without_losses(refusal).len()));
        }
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
        let reach = proposal.reach();
        let mut pending = None;
        let outcome = self.change(order, |transaction| {
            let (changes, begun) = enact(transaction, order, proposal)?;
            pending = Some(begun);
            Ok(changes)
        });
        let outcome = outcome.await?;
        // A repeat of a stored order is not planned again.
        let pending =
            pending.unwrap_or_else(|| plan::pending_from(&self.core().applied.state(), &outcome, reach.as_deref()));
        Ok(Outcome { pending, ..outcome })
    }

    /// An app that is newly bound to another node is only valid if that node's gateway can be
    /// reached. While it can't, that may be the node or the moment, so the check is repeated.
    async fn check_gateways(&self, order: &Order, proposal: &Proposal) -> Result<(), Problem> {
        let (project, environment, source, apps) = match proposal {
            Proposal::Apply { manifest, .. } => {
                (&manifest.project, &manifest.environment, &manifest.name, &manifest.apps[..])
            }
            Proposal::AddRoute { route, app } => (&route.project, &route.environment, &route.host, app.as_slice()),
            _ => return Ok(()),
        };
        let state = self.core().applied.state();
        let is_new = |app: &&App| !matches!(state.get(&Key::app(project, environment, &app.name)), Some(Kind::App(old)) if old.node == app.node);
        let names: BTreeSet<_> = apps
            .iter()
            .filter(|app| !app.is_managed())
            .filter(is_new)
            .map(|app| app.node.trim().to_ascii_lowercase())
            .collect();
        let (source, ticket) = (format!("{project}/{environment}/{source}"), fastrand::u64(..));
        if !order.options.dry_run {
            self.proposals.lock().insert(source.clone(), ticket);
        }
        let (until, mut checked) = (Instant::now() + order.timeout(), Ok(()));
        'nodes: for node in
            names.iter().filter_map(|name| state.node(name)).filter(|node| node.id != self.control.node().id)
        {
            while let Err(error) = self.probe_gateway(node).await {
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

    /// Wherever this node's edge would try it now. A node that has just joined comes onto the mesh within a moment.
    async fn probe_gateway(&self, node: &Node) -> Result<(), String> {
        let state = self.core().applied.state();
        let on_mesh = |name| state.node(name)?.mesh_gateway(state.cluster().mesh_net());
        let on_mesh = on_mesh(&self.control.node().name).and(on_mesh(&node.name)).map(|at| at.to_string());
        select_ok(on_mesh.iter().chain([&node.address]).map(|address| Box::pin(probe(address)))).await.map(drop)
    }
}

/// Plans it into the transaction. Returns what that changes, and what goes on afterwards.
pub(super) fn enact(
    transaction: &mut Transaction<'_>,
    order: &Order,
    proposal: Proposal,
) -> Result<(Vec<Change>, Vec<Pending>), Vec<Problem>> {
    let (is_setting, state) = (matches!(proposal, Proposal::ClusterDomain(_)), transaction.state.clone());
    let (Cause { actor, correlation, .. }, trust) = (order.cause.clone(), order.rights.trust());
    let grounds = transaction.leader.control.grounds(&state);
    let plan = plan::plan(
        &state,
        proposal,
        Author { actor, correlation, patience_ms: order.options.timeout_ms, trust, grounds },
    )?;
    let mut denied = plan::needing_admin(&state, &plan.delta, trust);
    denied.extend(plan::leaving_environment(&state, &plan.delta, &order.rights.caller.environment));
    if !denied.is_empty() {
        return Err(denied);
    }
    match &plan.changes[..] {
        [] => {}
        _ if is_setting => _ = transaction.record("settings.changed", "cluster domain", ""),
        changes if changes.iter().any(|it| it.kind != "deployment") => keep_history(transaction, order.command, &plan),
        changes => changes.iter().for_each(|it| _ = transaction.record("app.updated", &it.name, order.command)),
    }
    transaction.take_in(plan.delta);
    transaction.subjects = plan.subjects;
    transaction.warnings.extend(plan.warnings);
    Ok((plan.changes, plan.pending))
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
    let Place { project, environment } = transaction.cause.place.clone();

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
