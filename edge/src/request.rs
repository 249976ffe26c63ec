//! One request, from its head to its line in the log.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, Version};
use tokio::time::{Instant, timeout_at};
use zarpa_proto::trust::NodeCertificate;

use crate::answer::{Answer, Refusal};
use crate::attempt::{self, Terms};
use crate::balance::App;
use crate::connection::Client;
use crate::deadline::Deadline;
use crate::message::{Downstream, Kind, RequestHead};
use crate::observe::{Record, Span};
use crate::policy::{self, Plan};
use crate::provenance;
use crate::route::{self, Decided, Decision, Question};
use crate::worker::Worker;

const CATCH_UP: Duration = Duration::from_secs(2);

/// An app, and what is to be changed in the request for it.
pub(crate) struct Errand {
    pub(crate) app: Arc<App>,
    target: Option<Vec<u8>>,
    stripped: Option<Box<str>>,
}

/// Returns the time at which it ended.
pub(crate) async fn handle(
    worker: &Worker,
    client: &Client,
    head: &mut RequestHead,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
) -> Instant {
    let mut record = Record::new();
    let routed = match &client.node {
        Some(node) => {
            record.is_from_node = true;
            let told = head.fields.get(Kind::GatewayApp).unwrap_or_default();
            match admit_from_node(worker, node, told) {
                Some(admitted) => Ok(admitted),
                None => Box::pin(catch_up(worker, node, told)).await.map_err(Into::into),
            }
        }
        None if client.is_excess => {
            down.distrust();
            Err(Refusal::Overloaded.into())
        }
        None => {
            provenance::stamp(&mut head.fields, client);
            if let Some(tracing) = &worker.shared.settings.tracing {
                record.span = Span::begin(&mut head.fields, tracing.sample);
            }
            let plan = plan(worker, client, head);
            // An internal name leads past an app's policies, which are for the public.
            if plan.route.is_some()
                || plan.outcome.as_ref().is_ok_and(|it| it.app.policy.is_some() && client.app.is_none())
            {
                let app = Box::pin(policy::enforce(worker, client, plan, head, down, deadline, &mut record)).await;
                return record.finish(worker, client, Some(head), app.as_deref());
            }
            plan.outcome.map(|errand| {
                let terms = Terms::usual(worker, client, head, &errand.app);
                (errand.begin(head, &mut record), terms)
            })
        }
    };
    let (app, answer) = match routed {
        Ok((app, terms)) => {
            let outcome = attempt::forward(worker, &app, &terms, head, down, deadline, &mut record).await;
            (Some(app), outcome.err())
        }
        Err(answer) => (None, Some(answer)),
    };
    if let Some(answer) = answer {
        Box::pin(send(worker, answer, Some(head), down, deadline, &mut record)).await;
    }
    record.finish(worker, client, Some(head), app.as_deref())
}

/// Answers a request whose head could not be accepted.
pub(crate) async fn refuse(
    worker: &Worker,
    client: &Client,
    refusal: Refusal,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
) -> Instant {
    let mut record = Record::new();
    Box::pin(send(worker, Box::new(refusal.into()), None, down, deadline, &mut record)).await;
    record.finish(worker, client, None, None)
}

/// The snapshot is let go before anything is awaited.
pub(crate) fn plan(worker: &Worker, client: &Client, head: &RequestHead) -> Plan {
    let snapshot = worker.shared.snapshot.load();
    let decided = match &client.app {
        _ if head.method == Method::CONNECT => Refusal::Tunnel.into(),
        Some(app) => {
            let forward = |app| Decision::Forward { app, target: None, stripped: None };
            snapshot
                .app(app.as_str())
                .filter(|app| app.spec.protocol().is_http())
                .map_or(Refusal::NoRoute.into(), forward)
                .into()
        }
        None => {
            // Only HTTP/2 and HTTP/3 clients move requests to another host's connection on their own.
            let opened_for = client.server_name.as_deref().filter(|_| head.version >= Version::HTTP_2);
            let https_port = worker.shared.settings.https_port;
            route::decide(&snapshot, &Question { head, secure: client.secure, opened_for, https_port })
        }
    };
    let Decided { policy, decision, .. } = decided;
    let outcome = match decision {
        Decision::Answer(answer) => Err(answer),
        Decision::Forward { app, target, stripped } => {
            Ok(Errand { app: app.drawn().clone(), target, stripped: stripped.map(Box::from) })
        }
    };
    Plan { route: policy.cloned(), outcome }
}

impl Errand {
    /// Leaves `head` as the app is to get it.
    pub(crate) fn begin(self, head: &mut RequestHead, record: &mut Record) -> Arc<App> {
        if let Some(target) = self.target {
            record.original_target = Some(std::mem::replace(&mut head.target, target.into()));
        }
        if let Some(prefix) = self.stripped {
            head.fields.push("X-Forwarded-Prefix", &*prefix);
        }
        self.app
    }
}

/// At the gateway, the first edge has done the routing and run the policies, and names the app.
fn admit_from_node(worker: &Worker, node: &NodeCertificate, told: &[u8]) -> Option<(Arc<App>, Terms)> {
    let (snapshot, (key, terms)) = (worker.shared.snapshot.load(), Terms::read(told)?);
    snapshot.local_app(key).filter(|app| snapshot.may_forward(node, &app.spec)).map(|app| (app.clone(), terms))
}

/// The first edge may be a moment ahead, with an app or as a node that this one has yet to hear of.
pub(crate) async fn catch_up(
    worker: &Worker,
    node: &NodeCertificate,
    told: &[u8],
) -> Result<(Arc<App>, Terms), Refusal> {
    let due = Instant::now() + CATCH_UP;
    loop {
        let changed = worker.shared.changed.notified();
        if let Some(admitted) = admit_from_node(worker, node, told) {
            return Ok(admitted);
        }
        timeout_at(due, changed).await.map_err(|_| Refusal::NoHealthyUpstream)?;
    }
}

pub(crate) async fn send(
    worker: &Worker,
    answer: Box<Answer>,
    request: Option<&RequestHead>,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
    record: &mut Record,
) {
    record.progress.status = Some(answer.head.status);
    record.refusal = answer.refusal;
    let due = Instant::now() + worker.limits().upstream_timeout;
    record.progress.sent = answer.send(request, down, deadline, due).await;
}
