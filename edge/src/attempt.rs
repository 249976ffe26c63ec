//! Tries an app's upstreams for one request, until one answers or trying again is not safe.
//!
//! A request goes out a second time only if no upstream can have acted on it, or if it is a
//! bodyless GET, HEAD, OPTIONS or TRACE whose response has not begun.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use h2::Reason;
use http::Version;
use tokio::time::Instant;

use crate::answer::Refusal;
use crate::balance::{App, Peer};
use crate::deadline::Deadline;
use crate::forward::{Exchange, Failure};
use crate::message::{Downstream, Fault, RequestHead};
use crate::observe::Record;
use crate::worker::Worker;

const MAX_ATTEMPTS: usize = 4;

/// Why an attempt gave the client nothing.
struct Setback {
    refusal: Refusal,
    retry: Retry,
}

#[derive(PartialEq, Eq)]
enum Retry {
    Never,
    /// On another upstream, out of the app's budget.
    Elsewhere,
    /// The connection was on its way out, which says nothing against the upstream.
    OnNewConnection,
}

/// An error is the answer that the client is still owed.
pub(crate) async fn forward(
    worker: &Worker,
    app: &App,
    head: &RequestHead,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
    record: &mut Record,
) -> Result<(), Refusal> {
    let (_admitted, others) = InFlight::enter(&worker.shared.in_flight);
    if others >= worker.limits().requests {
        return Err(Refusal::Overloaded);
    }
    let mut now = record.started;
    if app.is_resolving() {
        deadline.run(now + worker.limits().connect_timeout, Box::pin(app.resolved())).await;
        now = Instant::now();
    }
    app.budget.earn();

    let mut peer = app.pick(&[], now)?;
    let (mut tried, mut fresh) = (Vec::new(), false);
    loop {
        let outcome = Attempt { worker, head, peer: &peer, fresh, now }.run(down, deadline, record).await;
        record.upstream = Some(peer.clone());
        let Err(Setback { refusal, retry }) = outcome else { return Ok(()) };
        tried.push(peer.id);
        if retry == Retry::Never || tried.len() >= MAX_ATTEMPTS {
            return Err(refusal);
        }
        (now, fresh) = (Instant::now(), retry == Retry::OnNewConnection);
        if !fresh {
            peer = app.pick(&tried, now).ok().filter(|_| app.budget.spend()).ok_or(refusal)?;
        }
        record.retries += 1;
    }
}

#[derive(Clone, Copy)]
struct Attempt<'a> {
    worker: &'a Worker,
    head: &'a RequestHead,
    peer: &'a Arc<Peer>,
    /// Whether pooled connections are passed over.
    fresh: bool,
    now: Instant,
}

impl Attempt<'_> {
    async fn run(
        self,
        down: &mut impl Downstream,
        deadline: &mut Deadline,
        record: &mut Record,
    ) -> Result<(), Setback> {
        let Self { worker, head, peer, fresh, mut now } = self;
        let _counted = InFlight::enter(&peer.in_flight);
        let pooled = worker.pools.reuse(peer, head, fresh, now);
        let reused = pooled.is_some();
        let started = match pooled {
            Some(call) => call,
            None => {
                let opened = Box::pin(worker.pools.open(peer, head, worker.limits().connect_timeout)).await;
                now = Instant::now();
                opened.map_err(|error| {
                    // Running out of descriptors is this node's trouble, and the same for every upstream.
                    if error.refusal == Refusal::Overloaded {
                        return Setback { refusal: error.refusal, retry: Retry::Never };
                    }
                    peer.standing.could_not_connect(peer, &error.detail, now);
                    Setback { refusal: error.refusal, retry: Retry::Elsewhere }
                })?
            }
        };

        let failure = match started {
            Err(fault) => Failure::Upstream(fault),
            Ok(mut call) => {
                let outcome = Exchange::new(head, down, &mut call, &mut record.progress, worker.limits(), now)
                    .run(deadline)
                    .await;
                match outcome {
                    Ok(reusable) => {
                        peer.standing.answered();
                        if reusable {
                            worker.pools.keep(peer, call, record.end());
                        }
                        return Ok(());
                    }
                    Err(Failure::UpstreamStalled) if record.progress.status.is_none() => {
                        call.distrust_connection();
                        Failure::UpstreamStalled
                    }
                    Err(failure) => failure,
                }
            }
        };
        self.judge(failure, reused, down, record)
    }

    /// Succeeds where nothing more can be said to the client.
    fn judge(
        &self,
        failure: Failure,
        reused: bool,
        down: &mut impl Downstream,
        record: &mut Record,
    ) -> Result<(), Setback> {
        let Self { head, peer, .. } = self;
        let refusal = match failure {
            Failure::Client(Fault::Malformed(why)) => Some(Refusal::BadRequest(why)),
            Failure::Client(_) => None,
            Failure::ClientStalled => Some(Refusal::ClientTimeout),
            Failure::Upstream(Fault::Malformed(why)) => Some(Refusal::UpstreamMalformed(why)),
            Failure::Upstream(_) => Some(Refusal::UpstreamClosed),
            Failure::UpstreamStalled => Some(Refusal::UpstreamSilent),
        };
        // gRPC reads a reset as a status, so it is passed on as it came.
        let reset = match failure {
            Failure::Upstream(Fault::Reset(reason)) if reason != Reason::NO_ERROR => Some(reason),
            _ => None,
        };
        let relays_reset = reset.is_some() && head.is_grpc() && head.version == Version::HTTP_2;
        let Some(refusal) = refusal.filter(|_| record.progress.status.is_none() && !relays_reset) else {
            (record.refusal, record.aborted) = (refusal, true);
            down.abort(reset.unwrap_or(Reason::INTERNAL_ERROR));
            return Ok(());
        };

        let retry = match failure {
            Failure::Upstream(Fault::Unprocessed) if record.progress.upload.can_be_sent_again() => {
                if self.fresh {
                    Retry::Elsewhere
                } else {
                    Retry::OnNewConnection
                }
            }
            Failure::Upstream(Fault::Closed) if head.is_replayable() => {
                if reused {
                    Retry::OnNewConnection
                } else {
                    Retry::Elsewhere
                }
            }
            _ => Retry::Never,
        };
        let upstream_failed =
            matches!(failure, Failure::UpstreamStalled | Failure::Upstream(Fault::Closed | Fault::Malformed(_)));
        if upstream_failed && retry != Retry::OnNewConnection {
            peer.standing.failed(peer, refusal.wording().details, Instant::now());
        }
        Err(Setback { refusal, retry })
    }
}

/// Counts one request for as long as it lives.
struct InFlight<'a>(&'a AtomicUsize);

impl<'a> InFlight<'a> {
    /// Also returns how many there were before.
    fn enter(count: &'a AtomicUsize) -> (Self, usize) {
        (Self(count), count.fetch_add(1, Relaxed))
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
