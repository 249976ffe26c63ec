//! Maintenance: requests wait, unread, for a change that ends it, or are answered with 503.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;
use zarpa_proto::v1::Maintenance;

use super::enforce::Visit;
use super::{Plan, Policies, Policy};
use crate::answer::{Answer, Refusal};
use crate::attempt::InFlight;
use crate::deadline::Deadline;
use crate::message::{Downstream, Presence, RequestHead};
use crate::request;

fn in_force(policies: Policies<'_>, address: IpAddr) -> Option<(&Policy, &Maintenance)> {
    let concerns = |policy: &Policy| policy.exempt.as_ref().is_none_or(|exempt| !exempt.names(address));
    policies.first(|policy| Some((policy, policy.spec.maintenance.as_ref().filter(|_| concerns(policy))?)))
}

pub(super) fn refuse(policies: Policies<'_>, address: IpAddr) -> Result<(), Box<Answer>> {
    let Some((_, it)) = in_force(policies, address) else { return Ok(()) };
    Err(Answer::from(Refusal::Maintenance).with("Retry-After", it.retry_after_ms.div_ceil(1000).to_string()))
}

/// Leaves in `plan` what the request meets once the wait is over. `false` if the client has left.
pub(super) async fn hold(
    visit: Visit<'_>,
    plan: &mut Plan,
    head: &RequestHead,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
) -> bool {
    let Visit { worker, client, address } = visit;
    let holding = |plan: &Plan| {
        in_force(plan.policies(), address)
            .filter(|(_, it)| it.hold_ms > 0)
            .map(|(policy, it)| (policy.tally.clone(), it.hold_ms))
    };
    let Some((tally, hold_ms)) = holding(plan) else { return true };
    let ((_counted, others), due) = (InFlight::enter(&tally.held), Instant::now() + Duration::from_millis(hold_ms));
    while others < worker.limits().parked && !worker.is_draining() && Instant::now() < due {
        let mut changed = pin!(worker.shared.changed.notified());
        *plan = request::plan(worker, client, head);
        if holding(plan).is_none() {
            break;
        }
        let stayed = poll_fn(|cx| match down.presence_while_unread(cx) {
            Presence::Present if worker.is_draining() || changed.as_mut().poll(cx).is_ready() => Poll::Ready(true),
            Presence::Present => deadline.poll(cx, due).map(|()| true),
            Presence::HalfClosed | Presence::Gone => Poll::Ready(false),
        });
        if !stayed.await {
            return false;
        }
    }
    true
}
