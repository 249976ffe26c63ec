//! A command's way: judged, committed once, and delivered.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tonic::Status;
use zarpa_proto::key::Key;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, ChangeOptions, Event, Outcome, Problem, Receipt, Verdict};

use super::transaction::{COMMANDS, Transaction};
use super::{Cause, Leader, audit};
use crate::access::{Place, Rights};
use crate::follow::without_losses;
use crate::state::State;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// What history and receipts keep of one change.
pub(super) const MAX_CHANGES_KEPT: usize = 100;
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

    pub(super) fn timeout(&self) -> Duration {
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
