//! What operators see of the traffic: metrics, the access log and traces.

mod access_log;
mod metrics;
mod otlp;
mod prometheus;
mod span;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

pub use self::access_log::AccessLog;
pub(crate) use self::access_log::LogBuffer;
pub(crate) use self::metrics::{Metrics, ThreadMetrics, Traffic};
pub(crate) use self::otlp::{Spans, collector, export, export_last};
pub(crate) use self::prometheus::render;
pub(crate) use self::span::Span;
use crate::answer::Refusal;
use crate::balance::{App, Peer};
use crate::connection::Client;
use crate::forward::Progress;
use crate::message::RequestHead;
use crate::worker::Worker;

/// nginx's status for a client that left before its answer, which dashboards know.
const CLIENT_LEFT: u16 = 499;

/// What became of one request.
pub(crate) struct Record {
    pub(crate) started: Instant,
    pub(crate) admitted: Option<Instant>,
    ended: Option<Instant>,
    pub(crate) progress: Progress,
    /// As the client sent it, where the route changed it.
    pub(crate) original_target: Option<Bytes>,
    /// The last one that was tried.
    pub(crate) upstream: Option<Arc<Peer>>,
    pub(crate) retries: u64,
    pub(crate) refusal: Option<Refusal>,
    /// The client did not get a whole response.
    pub(crate) aborted: bool,
    pub(crate) is_from_node: bool,
    /// Where it is sampled.
    pub(crate) span: Option<Box<Span>>,
}

impl Record {
    pub(crate) fn new() -> Self {
        Self {
            started: Instant::now(),
            admitted: None,
            ended: None,
            progress: Progress::default(),
            original_target: None,
            upstream: None,
            retries: 0,
            refusal: None,
            aborted: false,
            is_from_node: false,
            span: None,
        }
    }

    /// When its forwarding may begin, which only a policy makes later than its start.
    pub(crate) fn began(&self) -> Instant {
        self.admitted.unwrap_or(self.started)
    }

    /// Stops the clock, unless it has been stopped.
    pub(crate) fn end(&mut self) -> Instant {
        *self.ended.get_or_insert_with(Instant::now)
    }

    fn status(&self) -> u16 {
        let unsent = || self.refusal.map_or(CLIENT_LEFT, |refusal| refusal.wording().status);
        self.progress.status.map_or_else(unsent, |status| status.as_u16())
    }

    /// Returns how long it took.
    pub(crate) fn count(&mut self, worker: &Worker, app: Option<&App>) -> Duration {
        let took = self.end() - self.started;
        app.map_or(&worker.shared.metrics.own, |app| &app.traffic).count(worker.index, self, took);
        took
    }

    /// Counts the request and logs it. Returns the time at which it ended.
    pub(crate) fn finish(
        &mut self,
        worker: &Worker,
        client: &Client,
        head: Option<&RequestHead>,
        app: Option<&App>,
    ) -> Instant {
        let (took, ended) = (self.count(worker, app), self.end());
        if let Some(log) = &worker.shared.access_log {
            worker.log.add(log, &access_log::Line::new(worker, client, head, app, self, took));
        }
        if let Some((span, head)) = self.span.take().zip(head) {
            worker.spans.add(worker, &span.describe(worker, client, head, app, self, took));
        }
        ended
    }

    /// Likewise for a TCP connection or a UDP flow.
    pub(crate) fn finish_stream(&mut self, worker: &Worker, client: &Client, app: &App) {
        app.traffic.count_stream(worker.index, self);
        if let Some(log) = &worker.shared.access_log {
            let took = self.end() - self.started;
            worker
                .log
                .add(log, &access_log::Line::new(worker, client, None, Some(app), self, took).of_stream(client, app));
        }
    }
}
