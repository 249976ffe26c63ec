//! A request's way through its policies. The order here is the one in the manual.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::shape::{Shape, Shaped};
use super::{Policies, Policy, cors, edit, forward_auth, maintenance, select, subrequest};
use crate::answer::{Answer, Refusal};
use crate::attempt::{self, InFlight, Terms};
use crate::balance::App;
use crate::connection::Client;
use crate::deadline::Deadline;
use crate::message::{Downstream, Fields, RequestHead};
use crate::observe::Record;
use crate::provenance;
use crate::request::{self, Errand};
use crate::worker::Worker;

/// What routing has found for a request that has policies, and has yet to do.
pub(crate) struct Plan {
    pub(crate) route: Option<Arc<Policy>>,
    pub(crate) outcome: Result<Errand, Box<Answer>>,
}

/// What the steps have to know of a request, besides its head.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub(super) worker: &'a Worker,
    pub(super) client: &'a Client,
    pub(super) address: IpAddr,
}

impl Plan {
    fn app(&self) -> Option<&Arc<App>> {
        self.outcome.as_ref().ok().map(|errand| &errand.app)
    }

    pub(super) fn policies(&self) -> Policies<'_> {
        Policies([self.route.as_deref(), self.app().and_then(|app| app.policy.as_deref())])
    }
}

/// Sees the request through to its answer. Returns its app, if it has one.
pub(crate) async fn enforce(
    worker: &Worker,
    client: &Client,
    mut plan: Plan,
    head: &mut RequestHead,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
    record: &mut Record,
) -> Option<Arc<App>> {
    let visit = Visit { worker, client, address: provenance::address(worker, client, head) };
    if check_sender(visit, plan.policies(), head).is_ok()
        && !maintenance::hold(visit, &mut plan, head, down, deadline).await
    {
        record.aborted = true;
        down.abort(h2::Reason::CANCEL);
        return plan.app().cloned();
    }
    let (app, Plan { route, outcome }) = (plan.app().cloned(), plan);
    let policies = Policies([route.as_deref(), app.as_ref().and_then(|app| app.policy.as_deref())]);
    let mut down = Shaped::new(down, Shape::new(policies, client, head));

    let served = async {
        check_sender(visit, policies, head)?;
        cors::preflight(policies, head)?;
        maintenance::refuse(policies, visit.address)?;
        let _counted = count_in(policies, head, visit.address)?;
        down.shape.limit_body(head)?;
        identify(visit, head, &mut down.shape).await?;

        let app = outcome?.begin(head, record);
        record.admitted = Some(Instant::now());
        policies.each(|it| Some(&it.spec.request_headers)).for_each(|edits| edit::apply(edits, &mut head.fields));
        let mirror = policies.first(|it| it.mirror.as_ref().zip(it.spec.mirror.as_ref()));
        let mirror = mirror.filter(|(_, it)| fastrand::u32(..100) < it.percent && !head.upgrade).map(|(app, _)| app);
        down.shape.copy_body(mirror.is_some(), head);
        let timeouts = policies.first(|it| it.spec.timeouts);
        let terms = Terms {
            affinity: affinity(visit, &app, head, &mut down.shape),
            timeouts,
            ..Terms::usual(worker, client, head, &app)
        };
        let forwarded = attempt::forward(worker, &app, &terms, head, &mut down, deadline, record).await;
        if let Some((mirror, body)) = mirror.zip(down.shape.whole_body()) {
            subrequest::mirror(worker, mirror, head, Bytes::from(body));
        }
        forwarded.map_err(|answer| if down.shape.is_too_large { Refusal::BodyTooLarge.into() } else { answer })
    };
    if let Err(answer) = served.await {
        request::send(worker, answer, Some(head), &mut down, deadline, record).await;
    }
    app
}

fn check_address(visit: Visit<'_>, policies: Policies<'_>) -> Result<(), Refusal> {
    let snapshot = visit.worker.shared.snapshot.load();
    let denied = policies.each(|it| it.deny.as_ref()).map(|addresses| (addresses, true));
    for (addresses, is_refusal) in denied.chain(policies.each(|it| it.allow.as_ref()).map(|it| (it, false))) {
        if addresses.contains(visit.address, &snapshot)? == is_refusal {
            return Err(Refusal::Forbidden("this address is not allowed"));
        }
    }
    Ok(())
}

fn check_sender(visit: Visit<'_>, policies: Policies<'_>, head: &mut RequestHead) -> Result<(), Box<Answer>> {
    check_address(visit, policies)?;
    policies
        .each(|it| it.issuers.as_ref())
        .try_for_each(|issuers| issuers.admit(visit.client, head).map_err(Into::into))
}

/// The same for a connection or a flow that is passed on unread. It counts for as long as the result is held.
pub(crate) fn admit_stream<'a>(
    worker: &Worker,
    client: &Client,
    policies: [Option<&'a Policy>; 2],
) -> Result<(Terms, Vec<InFlight<'a>>), Refusal> {
    let (policies, address) = (Policies(policies), client.ip());
    if policies.first(|it| it.spec.only_for_http()).is_some() {
        return Err(Refusal::CannotCheck("a policy needs to see requests"));
    }
    let mut head = RequestHead::new(http::Method::CONNECT, Bytes::new(), Fields::default());
    let counted = check_sender(Visit { worker, client, address }, policies, &mut head)
        .and_then(|()| count_in(policies, &head, address));
    let affinity = policies.first(|it| it.hash.as_ref()).map(|by| select::key(by, &head, address));
    let terms = Terms { affinity, timeouts: policies.first(|it| it.spec.timeouts), ..Terms::default() };
    Ok((terms, counted.map_err(|answer| answer.refusal.unwrap_or(Refusal::AppBusy))?))
}

/// Whether `policy` would still let this client's address in.
pub(crate) fn lets_in(worker: &Worker, client: &Client, policy: Option<&Policy>) -> bool {
    check_address(Visit { worker, client, address: client.ip() }, Policies([None, policy])).is_ok()
}

fn count_in<'a>(policies: Policies<'a>, head: &RequestHead, address: IpAddr) -> Result<Vec<InFlight<'a>>, Box<Answer>> {
    for meter in policies.each(|it| Some(&it.meters)).flatten() {
        meter.admit(select::key(&meter.by, head, address), Instant::now())?;
    }
    let limited = policies.each(|it| (it.spec.max_requests > 0).then_some(it));
    let counted = limited.map(|it| {
        Some(InFlight::enter(&it.tally.in_flight)).filter(|(_, others)| *others < it.spec.max_requests as usize)
    });
    counted.map(|entered| entered.map(|(counted, _)| counted).ok_or_else(|| Refusal::AppBusy.into())).collect()
}

async fn identify(visit: Visit<'_>, head: &mut RequestHead, shape: &mut Shape<'_>) -> Result<(), Box<Answer>> {
    let policies = shape.policies;
    for users in policies.each(|it| it.users.as_ref()) {
        users.admit(head).await?;
    }
    for tokens in policies.each(|it| it.tokens.as_ref()) {
        tokens.admit(head, &visit.worker.shared.snapshot.load())?;
    }
    for (judge, auth) in policies.each(|it| it.judge.as_ref().zip(it.spec.forward_auth.as_ref())) {
        forward_auth::ask(visit.worker, judge, auth, head, &mut shape.added).await?;
    }
    Ok(())
}

/// What chooses the upstream, if not its load. A client that has no cookie for a usable upstream is given one.
fn affinity(visit: Visit<'_>, app: &App, head: &RequestHead, shape: &mut Shape<'_>) -> Option<u64> {
    let policy = shape.policies.first(|it| (it.hash.is_some() || !it.spec.sticky.is_empty()).then_some(it))?;
    if let Some(by) = &policy.hash {
        return Some(select::key(by, head, visit.address));
    }
    let name = &policy.spec.sticky;
    let held =
        select::cookies(head, name).filter_map(|it| u64::from_str_radix(str::from_utf8(it).ok()?, 16).ok()).next();
    let chosen = |key| app.affine(key, &[], false, Instant::now()).map(|(id, _)| id);
    if held.is_some_and(|key| chosen(key) == Some(key)) {
        return held;
    }
    let (id, secure) = (chosen(fastrand::u64(..))?, if visit.client.secure { "; Secure" } else { "" });
    shape.added.push("Set-Cookie", format!("{name}={id:016x}; Path=/; HttpOnly; SameSite=Lax{secure}"));
    Some(id)
}
