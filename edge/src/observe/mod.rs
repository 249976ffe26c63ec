//! What operators see of the traffic: metrics and the access log.

mod access_log;
mod metrics;
mod prometheus;

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

pub use self::access_log::AccessLog;
pub(crate) use self::access_log::LogBuffer;
pub(crate) use self::metrics::{Metrics, ThreadMetrics, Traffic};
pub(crate) use self::prometheus::render;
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
}

impl Record {
    pub(crate) fn new() -> Self {
        Self {
            started: Instant::now(),
            ended: None,
            progress: Progress::default(),
            original_target: None,
            upstream: None,
            retries: 0,
            refusal: None,
            aborted: false,
        }
    }

    /// Stops the clock, unless it has been stopped.
    pub(crate) fn end(&mut self) -> Instant {
        *self.ended.get_or_insert_with(Instant::now)
    }

    fn status(&self) -> u16 {
        let unsent = || self.refusal.map_or(CLIENT_LEFT, |refusal| refusal.wording().status);
        self.progress.status.map_or_else(unsent, |status| status.as_u16())
    }

    /// Counts the request and logs it. Returns the time at which it ended.
    pub(crate) fn finish(
        &mut self,
        worker: &Worker,
        client: &Client,
        head: Option<&RequestHead>,
        app: Option<&App>,
    ) -> Instant {
        let ended = self.end();
        let took = ended - self.started;
        app.map_or(&worker.shared.metrics.own, |app| &app.traffic).count(worker.index, self, took);
        if let Some(log) = &worker.shared.access_log {
            worker.log.add(log, &access_log::Line::new(worker, client, head, app, self, took));
        }
        ended
    }
}
