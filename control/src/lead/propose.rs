//! A change to apps and routes: planned into a transaction, with what history keeps of it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use prost::Message;
use tokio::time::{Instant, sleep};
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{App, Change, Node, Outcome, Pending, Problem, Revision, Verdict};
use zarpa_proto::words::first_few;

use super::change::{MAX_CHANGES_KEPT, Order};
use super::members::probe;
use super::transaction::Transaction;
use super::{Cause, Leader};
use crate::access::Place;
use crate::plan::{self, Author, Plan, Proposal};

const RECHECK_AFTER: Duration = Duration::from_millis(250);

const MAX_UNDO_SIZE: usize = 256 << 10;
const REVISIONS_KEPT: usize = 200;

impl Leader {
    /// A change to apps and routes.
    pub(crate) async fn propose(self: &Arc<Self>, order: &Order, proposal: Proposal) -> Result<Outcome, Status> {
        if let Err(problem) = self.check_gateways(order, &proposal).await {
            let state = self.state();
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
        let pending = pending.unwrap_or_else(|| plan::pending_from(&self.state(), &outcome, reach.as_deref()));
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
        let state = self.state();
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
        let state = self.state();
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

    let named = first_few(&plan.changes, plan.changes.len(), 3);
    transaction.record("change.committed", &format!("{project}/{environment}"), format!("{command}: {named}"));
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
