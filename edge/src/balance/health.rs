//! Active health checks: one probe of each member of an app, once a node.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, timeout};
use zarpa_proto::units::format_duration;

use super::{App, Member, Peer};
use crate::message::{Fault, Fields, RequestHead, Sink};
use crate::proxy_protocol;
use crate::upstream::{Call, Purpose, dial, dial_datagrams};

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
    let request = request(&health.path, &health.host, &app.spec.upstreams[member.upstream]);
    let patience = Duration::from_millis(health.timeout_ms);
    let mut ticks = interval(Duration::from_millis(health.interval_ms.max(1)));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut failures = 0_u32;
    let header = proxy_protocol::header(app.spec.proxy_protocol, None);
    let checked = async || {
        if health.tcp {
            return dial(peer, Purpose::Stream(None), &header).await.map(drop).map_err(|error| error.detail);
        }
        if health.path.is_empty() {
            return knock(peer, patience / 2).await;
        }
        let status = probe(peer, &request, &header).await?.as_u16();
        if health.passes(status) { Ok(()) } else { Err(format!("status {status}")) }
    };
    loop {
        ticks.tick().await;
        let outcome = timeout(patience, checked())
            .await
            .unwrap_or_else(|_| Err(format!("no answer in {}", format_duration(patience))));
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
                *check.complaint.lock() = if health.path.is_empty() {
                    format!("health check: {why}")
                } else {
                    format!("health check of {}: {why}", health.path)
                };
                check.verdict.store(Verdict::Failing as u8, Relaxed);
                if before != Verdict::Failing {
                    tracing::warn!("upstream {peer} of app {} is unhealthy: {why}", app.spec.name);
                }
            }
        }
    }
}

/// An empty datagram. Silence passes: all that UDP can show is that a port is closed.
async fn knock(peer: &Peer, patience: Duration) -> Result<(), String> {
    let socket = dial_datagrams(peer, None).map_err(|error| error.detail)?;
    let refused = async { socket.send(&[]).await.and(socket.recv(&mut [0]).await) };
    timeout(patience, refused).await.unwrap_or(Ok(0)).map(drop).map_err(|error| error.to_string())
}

pub(super) fn request(target: &str, host: &str, upstream: &str) -> RequestHead {
    let host = match host {
        "" if upstream.starts_with("unix:/") => "localhost",
        "" => upstream,
        host => host,
    };
    let mut fields = Fields::default();
    fields.push("Host", host);
    fields.push("User-Agent", "zarpa-health");
    RequestHead::new(Method::GET, Bytes::from(target.to_owned()), fields)
}

/// On a connection of its own: an upstream that can't take a new one is not healthy.
pub(super) async fn probe(peer: &Peer, request: &RequestHead, header: &[u8]) -> Result<StatusCode, String> {
    let connection = dial(peer, Purpose::Requests, header).await.map_err(|error| error.detail)?;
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
