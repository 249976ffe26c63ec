//! One request, from its head to its line in the log.

use std::sync::Arc;

use http::{Method, Version};
use tokio::time::Instant;
use zarpa_proto::trust::NodeCertificate;

use crate::answer::{Answer, Refusal};
use crate::connection::Client;
use crate::deadline::Deadline;
use crate::message::{Downstream, Kind, RequestHead};
use crate::observe::Record;
use crate::route::{self, Decision, Question};
use crate::worker::Worker;
use crate::{attempt, balance, provenance};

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
        Some(node) => admit_from_node(worker, node, head),
        None => {
            provenance::stamp(&mut head.fields, client);
            route(worker, client, head, &mut record)
        }
    };
    let (app, answer) = match routed {
        Ok(app) => {
            let outcome =
                attempt::forward(worker, &app, client.node.is_some(), head, down, deadline, &mut record).await;
            (Some(app), outcome.err().map(|refusal| Box::new(refusal.into())))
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

/// Leaves `head` as the app is to get it. The snapshot is let go before anything is awaited.
fn route(
    worker: &Worker,
    client: &Client,
    head: &mut RequestHead,
    record: &mut Record,
) -> Result<Arc<balance::App>, Box<Answer>> {
    if head.method == Method::CONNECT {
        return Err(Box::new(Refusal::Tunnel.into()));
    }
    let snapshot = worker.shared.snapshot.load();
    let question = Question {
        authority: head.authority(),
        target: &head.target,
        secure: client.secure,
        // Only HTTP/2 clients move requests to another host's connection on their own.
        opened_for: client.server_name.as_deref().filter(|_| head.version == Version::HTTP_2),
        https_port: worker.shared.settings.https_port,
    };
    match route::decide(&snapshot, &question).1 {
        Decision::Answer(answer) => Err(answer),
        Decision::Forward { app, target, stripped } => {
            if let Some(target) = target {
                record.original_target = Some(std::mem::replace(&mut head.target, target.into()));
            }
            if let Some(prefix) = stripped {
                head.fields.push("X-Forwarded-Prefix", prefix);
            }
            Ok(app.clone())
        }
    }
}

/// At the gateway, the first edge has done the routing, and names the app.
fn admit_from_node(
    worker: &Worker,
    node: &NodeCertificate,
    head: &RequestHead,
) -> Result<Arc<balance::App>, Box<Answer>> {
    let snapshot = worker.shared.snapshot.load();
    let key = head
        .fields
        .get(Kind::GatewayApp)
        .and_then(|key| str::from_utf8(key).ok())
        .filter(|_| snapshot.may_forward(node));
    key.and_then(|key| snapshot.app(key)).cloned().ok_or_else(|| Box::new(Refusal::NoHealthyUpstream.into()))
}

async fn send(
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
