//! The edge's span in a trace, by W3C Trace Context and OpenTelemetry's names for HTTP.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::Version;

use super::{Record, otlp};
use crate::balance::App;
use crate::connection::Client;
use crate::message::{Fields, Kind, RequestHead};
use crate::provenance;
use crate::worker::Worker;

const SAMPLED: u8 = 1;
const SERVER: i32 = 2;
const ERROR: i32 = 2;
/// Of any text from a request.
const MAX_TEXT: usize = 512;

pub(crate) struct Span {
    trace: u128,
    id: u64,
    parent: Option<u64>,
}

/// The trace, the parent and the flags in a `traceparent`.
fn parse(field: &[u8]) -> Option<(u128, u64, u8)> {
    let mut parts = str::from_utf8(field).ok()?.trim().split('-');
    let mut next = |length: usize| {
        let part =
            parts.next().filter(|it| it.len() == length && it.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')));
        u128::from_str_radix(part?, 16).ok()
    };
    let (version, trace, parent, flags) = (next(2)?, next(32)?, next(16)?, next(2)?);
    // A later version may have more parts.
    let is_valid = version != 0xff && trace != 0 && parent != 0 && (version > 0 || parts.next().is_none());
    is_valid.then_some((trace, parent as u64, flags as u8))
}

impl Span {
    /// A request in a trace is sampled if that is, and any other by chance. One that is sampled gets this as its parent.
    pub(crate) fn begin(fields: &mut Fields, sample: f64) -> Option<Box<Self>> {
        let given =
            fields.named("traceparent").filter(|_| fields.all_named("traceparent").count() == 1).and_then(parse);
        let (trace, parent) = match given {
            Some((trace, parent, flags)) => (flags & SAMPLED != 0).then_some((trace, Some(parent)))?,
            None if fastrand::f64() < sample => {
                fields.remove_alike("tracestate");
                (fastrand::u128(1..), None)
            }
            None => return None,
        };
        let id = fastrand::u64(1..);
        fields.set("traceparent", format!("00-{trace:032x}-{id:016x}-01"));
        Some(Box::new(Self { trace, id, parent }))
    }

    pub(super) fn describe(
        &self,
        worker: &Worker,
        client: &Client,
        head: &RequestHead,
        app: Option<&App>,
        record: &Record,
        took: Duration,
    ) -> otlp::Span {
        let text = |bytes: &[u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT)]).into_owned();
        // A query may hold secrets.
        let path = record.original_target.as_ref().unwrap_or(&head.target).split(|byte| *byte == b'?').next();
        let version = match head.version {
            Version::HTTP_10 => "1.0",
            Version::HTTP_2 => "2",
            Version::HTTP_3 => "3",
            _ => "1.1",
        };
        let texts = [
            ("http.request.method", Some(text(head.method.as_str().as_bytes()))),
            ("url.scheme", head.fields.get(Kind::ForwardedProto).map(text)),
            ("url.path", path.map(text)),
            ("server.address", Some(text(head.authority()))),
            ("client.address", Some(provenance::address(worker, client, head).to_string())),
            ("network.protocol.version", Some(version.to_owned())),
            ("user_agent.original", head.fields.named("user-agent").map(text)),
            ("error.type", record.refusal.map(|refusal| refusal.wording().error.to_owned())),
            ("zarpa.request_id", head.fields.get(Kind::RequestId).map(text)),
            ("zarpa.project", app.map(|app| app.spec.project.clone())),
            ("zarpa.environment", app.map(|app| app.spec.environment.clone())),
            ("zarpa.app", app.map(|app| app.spec.name.clone())),
            ("zarpa.upstream", record.upstream.as_ref().map(ToString::to_string)),
        ];
        let attributes = texts.into_iter().filter_map(|(key, text)| Some(otlp::Attribute::text(key, text?)));
        let ended = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        otlp::Span {
            trace: self.trace.to_be_bytes().into(),
            id: self.id.to_be_bytes().into(),
            parent: self.parent.map(|it| it.to_be_bytes().into()).unwrap_or_default(),
            name: if head.method.as_str().len() <= "OPTIONS".len() { head.method.as_str() } else { "HTTP" }.to_owned(),
            kind: SERVER,
            start_ns: ended.saturating_sub(took).as_nanos() as u64,
            end_ns: ended.as_nanos() as u64,
            attributes: attributes
                .chain([otlp::Attribute::number("http.response.status_code", record.status().into())])
                .collect(),
            status: (record.status() >= 500).then_some(otlp::Status { code: ERROR }),
        }
    }
}
