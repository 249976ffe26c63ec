//! Sends spans to a collector, as OTLP's protobuf over HTTP. A request never waits for that: spans are dropped and counted.
//!
//! The messages here are the few fields of `opentelemetry.proto.trace.v1` that the edge fills.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use prost::Message;
use tokio::time::{sleep, timeout};
use zarpa_proto::upstream::Upstream;
use zarpa_proto::v1;

use crate::balance::{App, Nodes, Upkeep};
use crate::message::{Fields, Framing, RequestHead};
use crate::policy::fetch_from;
use crate::settings::Tracing;
use crate::worker::Worker;

const SEND_EVERY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(5);
/// On each thread.
const MAX_WAITING: usize = 2 << 20;

#[derive(Message)]
struct Request {
    #[prost(message, repeated, tag = 1)]
    resources: Vec<ResourceSpans>,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, tag = 1)]
    resource: Option<Resource>,
    /// The encoding of one `ScopeSpans`.
    #[prost(bytes, tag = 2)]
    scope: Vec<u8>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = 1)]
    attributes: Vec<Attribute>,
}

/// Its field in `ScopeSpans`.
const SPANS: u32 = 2;

#[derive(Message)]
pub(super) struct Span {
    #[prost(bytes, tag = 1)]
    pub(super) trace: Vec<u8>,
    #[prost(bytes, tag = 2)]
    pub(super) id: Vec<u8>,
    #[prost(bytes, tag = 4)]
    pub(super) parent: Vec<u8>,
    #[prost(string, tag = 5)]
    pub(super) name: String,
    #[prost(int32, tag = 6)]
    pub(super) kind: i32,
    #[prost(fixed64, tag = 7)]
    pub(super) start_ns: u64,
    #[prost(fixed64, tag = 8)]
    pub(super) end_ns: u64,
    #[prost(message, repeated, tag = 9)]
    pub(super) attributes: Vec<Attribute>,
    #[prost(message, tag = 15)]
    pub(super) status: Option<Status>,
}

#[derive(Message)]
pub(super) struct Status {
    #[prost(int32, tag = 3)]
    pub(super) code: i32,
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = 1)]
    key: String,
    #[prost(message, tag = 2)]
    value: Option<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, optional, tag = 1)]
    text: Option<String>,
    #[prost(int64, optional, tag = 3)]
    number: Option<i64>,
}

impl Attribute {
    pub(super) fn text(key: &str, text: String) -> Self {
        Self { key: key.to_owned(), value: Some(Value { text: Some(text), number: None }) }
    }

    pub(super) fn number(key: &str, number: i64) -> Self {
        Self { key: key.to_owned(), value: Some(Value { text: None, number: Some(number) }) }
    }
}

/// Those that one thread has yet to send.
#[derive(Default)]
pub(crate) struct Spans {
    encoded: RefCell<Vec<u8>>,
    count: Cell<u64>,
    is_failing: Cell<bool>,
}

impl Spans {
    pub(super) fn add(&self, worker: &Worker, span: &Span) {
        let mut encoded = self.encoded.borrow_mut();
        if encoded.len() >= MAX_WAITING {
            return worker.metrics().dropped_spans.add(1);
        }
        prost::encoding::message::encode(SPANS, span, &mut *encoded);
        self.count.update(|count| count + 1);
    }
}

/// As an app, so that its name is looked up and its connections are kept like any upstream's.
pub(crate) fn collector(tracing: &Tracing, upkeep: &Upkeep) -> io::Result<Arc<App>> {
    let (upstream, protocol) = Upstream::parse(&tracing.collector).map_err(io::Error::other)?;
    let (name, node, upstreams) = ("--otlp".to_owned(), "*".to_owned(), vec![upstream.to_string()]);
    let spec = v1::App { name, node, upstreams, protocol: protocol.unwrap_or_default().into(), ..v1::App::default() };
    upkeep.build(&spec, None, &Nodes::default()).map_err(io::Error::other)
}

pub(crate) async fn export(worker: Rc<Worker>) {
    while worker.shared.collector.is_some() {
        sleep(SEND_EVERY).await;
        send(&worker, PATIENCE).await;
    }
}

/// At the end of a drain.
pub(crate) async fn export_last(worker: &Worker) {
    send(worker, SEND_EVERY).await;
}

async fn send(worker: &Worker, patience: Duration) -> Option<()> {
    let (settings, spans) = (&worker.shared.settings, &worker.spans);
    let (tracing, collector) = settings.tracing.as_ref().zip(worker.shared.collector.as_ref())?;
    let count = Some(spans.count.take()).filter(|count| *count > 0)?;
    let node = settings.member.as_ref().map_or("", |member| &member.name);
    let about =
        [("service.name", "zarpa"), ("service.version", env!("CARGO_PKG_VERSION")), ("service.instance.id", node)];
    let resource = Some(Resource { attributes: about.map(|(key, text)| Attribute::text(key, text.to_owned())).into() });
    let body = Request { resources: vec![ResourceSpans { resource, scope: spans.encoded.take() }] }.encode_to_vec();

    let mut fields = Fields::default();
    fields.push("Host", tracing.collector.split_once("://").map_or(&*tracing.collector, |(_, authority)| authority));
    fields.push("Content-Type", "application/x-protobuf");
    tracing.headers.iter().for_each(|(name, value)| fields.set(name, value));
    let framing = Framing { length: Some(body.len() as u64), has_body: true };
    let head = RequestHead { framing, ..RequestHead::new(Method::POST, tracing.path.clone().into(), fields) };
    let answer = timeout(patience, fetch_from(worker, collector, head, body.into())).await.ok().flatten();
    let status = answer.map(|(head, _)| head.status);
    let has_failed = !status.is_some_and(|status| status.is_success());
    if has_failed {
        worker.metrics().dropped_spans.add(count);
    }
    if !spans.is_failing.replace(has_failed) && has_failed {
        let why = status.map_or("does not answer".to_owned(), |status| format!("answers {status}"));
        tracing::warn!("spans are being dropped: the collector at {} {why}", tracing.collector);
    }
    Some(())
}
