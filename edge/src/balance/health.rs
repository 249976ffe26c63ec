//! Active health checks: one probe of each member of an app, once a node.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode, Version};
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, timeout};
use zarpa_proto::units::format_duration;
use zarpa_proto::v1::Health;

use super::{App, Member, Peer};
use crate::message::{Fault, Fields, Framing, RequestHead, Sink};
use crate::upstream::{Call, dial};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Unknown,
    Passing,
    Failing,
}

/// What the probes of one member have found.
#[derive(Default)]
pub(super) struct Check {
    verdict: AtomicU8,
    complaint: Mutex<String>,
}

impl Check {
    pub(super) fn verdict(&self) -> Verdict {
        [Verdict::Unknown, Verdict::Passing, Verdict::Failing][usize::from(self.verdict.load(Relaxed))]
    }

    pub(super) fn complaint(&self) -> String {
        self.complaint.lock().clone()
    }
}

/// Probes at once, and then at the app's interval, until it is dropped.
pub(super) async fn watch(app: Arc<App>, member: Member) {
    let (Some(health), Some(check)) = (&app.spec.health, &member.check) else { return };
    let peer = &member.peer;
    let request = request(health, &app.spec.upstreams[member.upstream]);
    let patience = Duration::from_millis(health.timeout_ms);
    let mut ticks = interval(Duration::from_millis(health.interval_ms.max(1)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut failures = 0_u32;
    loop {
        ticks.tick().await;
        let outcome = match timeout(patience, probe(peer, &request)).await {
            Ok(Ok(status)) if passes(health, status) => Ok(()),
            Ok(Ok(status)) => Err(format!("status {}", status.as_u16())),
            Ok(Err(why)) => Err(why),
            Err(_) => Err(format!("no answer in {}", format_duration(patience))),
        };
        let before = check.verdict();
        match outcome {
            Ok(()) => {
                failures = 0;
                check.verdict.store(Verdict::Passing as u8, Relaxed);
                if before == Verdict::Failing {
                    peer.standing.answered();
                    tracing::info!("upstream {peer} of app {} is healthy again", app.spec.name);
                }
            }
            Err(why) => {
                failures = failures.saturating_add(1);
                // Only an upstream that has passed gets the benefit of the doubt.
                if before == Verdict::Passing && failures < health.fails {
                    continue;
                }
                *check.complaint.lock() = format!("health check of {}: {why}", health.path);
                check.verdict.store(Verdict::Failing as u8, Relaxed);
                if before != Verdict::Failing {
                    tracing::warn!("upstream {peer} of app {} is unhealthy: {why}", app.spec.name);
                }
            }
        }
    }
}

fn passes(health: &Health, status: StatusCode) -> bool {
    match health.status {
        0 => status.is_success() || status.is_redirection(),
        wanted => u32::from(status.as_u16()) == wanted,
    }
}

fn request(health: &Health, upstream: &str) -> RequestHead {
    let host = match health.host.as_str() {
        "" if upstream.starts_with("unix:/") => "localhost",
        "" => upstream,
        host => host,
    };
    let mut fields = Fields::default();
    fields.push("Host", host);
    fields.push("User-Agent", "zarpa-health");
    RequestHead {
        method: Method::GET,
        target: Bytes::from(health.path.clone()),
        version: Version::HTTP_11,
        fields,
        framing: Framing::default(),
        upgrade: false,
        accepts_trailers: false,
    }
}

/// On a connection of its own: an upstream that can't take a new one is not healthy.
async fn probe(peer: &Peer, request: &RequestHead) -> Result<StatusCode, String> {
    let connection = dial(peer, false).await.map_err(|error| error.detail)?;
    let exchange = async {
        let mut call = Call::start(connection, request)?;
        poll_fn(|cx| call.poll_flush(cx)).await?;
        let status = poll_fn(|cx| {
            loop {
                let head = ready!(call.poll_head(cx))?;
                if !head.is_interim() {
                    return Poll::Ready(Ok(head.status));
                }
            }
        });
        status.await
    };
    exchange.await.map_err(|fault| match fault {
        Fault::Malformed(why) => why.to_owned(),
        _ => "closed without an answer".to_owned(),
    })
}
