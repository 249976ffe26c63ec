//! Tries an app's upstreams for one request, until one answers or trying again is not safe.
//!
//! A request goes out a second time only if no upstream can have acted on it, or if it is a
//! bodyless GET, HEAD, OPTIONS or TRACE whose response has not begun.

mod terms;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use h2::Reason;
use tokio::time::Instant;
use zarpa_proto::gate::Closure;

pub(crate) use self::terms::Terms;
use crate::activate::{self, Denied};
use crate::answer::{Answer, Refusal};
use crate::balance::{App, Peer, Transport};
use crate::deadline::Deadline;
use crate::forward::{Exchange, Failure, Reuse};
use crate::message::{Downstream, Fault, Kind, RequestHead};
use crate::observe::Record;
use crate::settings::Limits;
use crate::worker::Worker;

pub(crate) const MAX_ATTEMPTS: usize = 4;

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
    /// The connection was on its way out or full, which says nothing against the upstream.
    OnNewConnection,
}

/// An error is the answer that the client is still owed.
pub(crate) async fn forward(
    worker: &Worker,
    app: &App,
    terms: &Terms,
    head: &mut RequestHead,
    down: &mut impl Downstream,
    deadline: &mut Deadline,
    record: &mut Record,
) -> Result<(), Box<Answer>> {
    let (_admitted, others) = InFlight::enter(&worker.shared.in_flight);
    if others >= worker.limits().requests || worker.shared.overload.sheds(others) {
        return Err(Refusal::Overloaded.into());
    }
    let (mut now, local, own_limits) = (record.began(), terms.local, terms.limits(worker.limits()));
    let limits = own_limits.as_deref().unwrap_or(worker.limits());
    if app.is_resolving() {
        deadline.run(now + limits.connect_timeout, Box::pin(app.resolved())).await;
        now = Instant::now();
    }
    app.budget.earn();

    let mut peer = terms.pick(app, &[], now)?;
    let (mut tried, mut attempts, mut fresh) = (Vec::new(), 0, false);
    loop {
        head.fields.remove(&[Kind::GatewayApp]);
        if peer.is_gateway {
            head.fields.push("Zarpa-App", &*terms.write(app));
        } else if peer.gate().is_some_and(|gate| !gate.is_open()) && tried.is_empty() && terms.affinity.is_none() {
            peer = app.stand_in_for(peer);
        }
        let inside = match peer.gate().map(|gate| gate.try_enter(activate::monitor(app, head).is_none()).ok_or(gate)) {
            Some(Err(gate)) if local && gate.closure() == Some(Closure::Restarting) && app.is_elsewhere_too() => {
                Err(Denied::Barred(Refusal::Down("the app is restarting")))
            }
            Some(Err(gate)) => {
                let admitted = Box::pin(activate::wait_at(gate, app, worker.limits(), head, down, deadline)).await;
                now = Instant::now();
                admitted.map(Some)
            }
            entered => Ok(entered.and_then(Result::ok)),
        };
        let outcome = match inside {
            Ok(_inside) => {
                let header = &terms.header(app, &peer);
                Attempt { worker, limits, head, peer: &peer, header, fresh, now }.run(down, deadline, record).await
            }
            Err(Denied::Answer(answer)) => return Err(answer),
            Err(Denied::ClientLeft) => {
                record.aborted = true;
                down.abort(Reason::CANCEL);
                return Ok(());
            }
            // The first edge can try another node, if it is told that nothing was done.
            Err(Denied::Barred(_))
                if local && app.is_elsewhere_too() && app.pick(&[peer.id], true, now).is_err() && down.decline() =>
            {
                return Ok(());
            }
            Err(Denied::Barred(refusal)) => Err(Setback { refusal, retry: Retry::Elsewhere }),
        };
        record.upstream = Some(peer.clone());
        let Err(Setback { refusal, retry }) = outcome else { return Ok(()) };
        tried.push(peer.id);
        // Half of a name's addresses may be of a family that this host has no route for.
        attempts += usize::from(refusal != Refusal::Unreachable);
        if retry == Retry::Never || attempts >= MAX_ATTEMPTS {
            return Err(refusal.into());
        }
        (now, fresh) = (Instant::now(), retry == Retry::OnNewConnection);
        if !fresh {
            peer = terms.pick(app, &tried, now).ok().filter(|_| app.budget.spend()).ok_or(refusal)?;
        }
        record.retries += 1;
    }
}

#[derive(Clone, Copy)]
struct Attempt<'a> {
    worker: &'a Worker,
    limits: &'a Limits,
    head: &'a RequestHead,
    peer: &'a Arc<Peer>,
    /// A connection that begins with one is this client's alone.
    header: &'a [u8],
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
        let Self { worker, limits, head, peer, header, fresh, mut now } = self;
        let _counted = InFlight::enter(&peer.in_flight);
        let pooled = if header.is_empty() { worker.pools.reuse(peer, head, fresh, now) } else { None };
        let reused = pooled.is_some();
        let started = match pooled {
            Some(call) => call,
            None => {
                let opened = Box::pin(worker.pools.open(peer, head, header, limits.connect_timeout)).await;
                now = Instant::now();
                opened.map_err(|error| {
                    // Running out of descriptors is this node's trouble, and the same for every upstream.
                    if error.refusal == Refusal::Overloaded {
                        return Setback { refusal: error.refusal, retry: Retry::Never };
                    }
                    if !self.is_out_of_character() {
                        peer.standing.could_not_connect(peer, &error.detail, now);
                    }
                    Setback { refusal: error.refusal, retry: Retry::Elsewhere }
                })?
            }
        };

        let failure = match started {
            Err(fault @ Fault::Malformed(_)) => Failure::Client(fault),
            Err(fault) => Failure::Upstream(fault),
            Ok(mut call) => {
                let outcome =
                    Exchange::new(head, down, &mut call, &mut record.progress, limits, now).run(deadline).await;
                match outcome {
                    Ok(reuse) => {
                        peer.standing.answered();
                        if let Reuse::Yes { idle_since } = reuse
                            && !self.is_out_of_character()
                            && header.is_empty()
                        {
                            worker.pools.keep(peer, call, idle_since.unwrap_or_else(|| record.end()));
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

    /// An upgrade speaks HTTP/1.1 to a peer that may know only HTTP/2. How that goes says nothing
    /// about the peer, and the connection is not one for other requests.
    fn is_out_of_character(&self) -> bool {
        self.head.upgrade && !matches!(self.peer.transport, Transport::Http)
    }

    /// Counts a failure against the peer, where it is the peer's. A gateway only passes on an app's.
    fn blame(&self, failure: Failure, refusal: Option<Refusal>) {
        let is_peers = match failure {
            Failure::Upstream(Fault::Reset(reason)) => reason == Reason::INTERNAL_ERROR,
            Failure::Upstream(_) | Failure::UpstreamStalled => true,
            Failure::Client(_) | Failure::ClientStalled => false,
        };
        if let Some(refusal) = refusal.filter(|_| is_peers && !self.is_out_of_character() && !self.peer.is_gateway) {
            self.peer.standing.failed(self.peer, refusal.wording().details, Instant::now());
        }
    }

    /// Succeeds where nothing more can be said to the client.
    fn judge(
        &self,
        failure: Failure,
        reused: bool,
        down: &mut impl Downstream,
        record: &mut Record,
    ) -> Result<(), Setback> {
        let head = self.head;
        let refusal = match failure {
            Failure::Client(Fault::Malformed(why)) => Some(Refusal::BadRequest(why)),
            Failure::Client(_) => None,
            Failure::ClientStalled => Some(Refusal::ClientTimeout),
            Failure::Upstream(Fault::Malformed(why)) => Some(Refusal::UpstreamMalformed(why)),
            Failure::Upstream(Fault::Unprocessed) if self.peer.is_gateway => Some(Refusal::NoHealthyUpstream),
            Failure::Upstream(_) => Some(Refusal::UpstreamClosed),
            Failure::UpstreamStalled => Some(Refusal::UpstreamSilent),
        };
        // gRPC reads a reset as a status, so it is passed on as it came.
        let reset = match failure {
            Failure::Upstream(Fault::Reset(reason)) if reason != Reason::NO_ERROR => Some(reason),
            _ => None,
        };
        let relays_reset = reset.is_some() && head.is_grpc();
        let Some(refusal) = refusal.filter(|_| record.progress.status.is_none() && !relays_reset) else {
            self.blame(failure, refusal);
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
        if retry != Retry::OnNewConnection {
            self.blame(failure, Some(refusal));
        }
        Err(Setback { refusal, retry })
    }
}

/// Counts one request for as long as it lives.
pub(crate) struct InFlight<'a>(&'a AtomicUsize);

impl<'a> InFlight<'a> {
    /// Also returns how many there were before.
    pub(crate) fn enter(count: &'a AtomicUsize) -> (Self, usize) {
        (Self(count), count.fetch_add(1, Relaxed))
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
