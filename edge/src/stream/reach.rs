//! Tries an app's upstreams for one connection or flow. Nothing has been sent yet, so another try is always safe.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Buf;

use tokio::time::{Instant, timeout};
use zarpa_proto::gate::{Gate, Pass};
use zarpa_proto::v1::Protocol;

use crate::answer::Refusal;
use crate::attempt::{InFlight, MAX_ATTEMPTS, Terms};
use crate::balance::{App, Peer};
use crate::observe::Record;
use crate::settings::Limits;
use crate::upstream::{Connected, DialError, Purpose, dial, dial_datagrams, locate};
use crate::wire::Wire;
use crate::worker::Worker;

/// A gateway's one byte of answer to the terms, once it has an upstream.
pub(super) const READY: u8 = b'+';

pub(super) enum Link {
    /// For UDP, to or from a gateway: each datagram follows its length.
    Wire(Wire),
    Datagrams(super::flow::Socket),
}

pub(super) struct Reached {
    pub(super) link: Link,
    pub(super) lease: Lease,
}

/// While it is held, the upstream counts as busier and stays awake.
pub(super) struct Lease {
    pub(super) peer: Arc<Peer>,
    _inside: Option<Pass>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.peer.in_flight.fetch_sub(1, Relaxed);
    }
}

pub(super) async fn reach(worker: &Worker, app: &App, terms: &Terms, record: &mut Record) -> Result<Reached, Refusal> {
    let limits = terms.limits(worker.limits()).map_or(*worker.limits(), |own| *own);
    if worker.shared.overload.sheds_streams() {
        return Err(Refusal::Overloaded);
    }
    let _ = timeout(limits.connect_timeout, app.resolved()).await;
    let (mut peer, mut tried, mut attempts) = (terms.pick(app, &[], Instant::now())?, Vec::new(), 0);
    if peer.gate().is_some_and(|gate| !gate.is_open()) && terms.affinity.is_none() {
        peer = app.stand_in_for(peer);
    }
    loop {
        record.upstream = Some(peer.clone());
        let refusal = match attempt(worker, app, terms, &peer, &limits).await {
            Ok(reached) => return Ok(reached),
            Err(refusal) => refusal,
        };
        tried.push(peer.id);
        attempts += usize::from(refusal != Refusal::Unreachable);
        if attempts >= MAX_ATTEMPTS || matches!(refusal, Refusal::Overloaded | Refusal::WakeTimeout) {
            return Err(refusal);
        }
        peer = terms.pick(app, &tried, Instant::now()).map_err(|_| refusal)?;
        record.retries += 1;
    }
}

async fn attempt(
    worker: &Worker,
    app: &App,
    terms: &Terms,
    peer: &Arc<Peer>,
    limits: &Limits,
) -> Result<Reached, Refusal> {
    let inside = match peer.gate() {
        Some(gate) => Some(enter(gate, app, limits).await?),
        None => None,
    };
    peer.in_flight.fetch_add(1, Relaxed);
    let lease = Lease { peer: peer.clone(), _inside: inside };
    let (port, is_udp) = (terms.port.filter(|_| !peer.is_gateway), app.spec.protocol() == Protocol::Udp);
    let came_to = terms.ends.as_ref().map(|ends| ends.destination.ip());
    if locate(&peer.address, port).is_ok_and(|address| worker.shared.ports.is_own(address, is_udp, came_to)) {
        return Err(Refusal::Down("the upstream is a port of this node's own"));
    }
    let blame = |error: DialError| {
        // One port of a range says nothing about the others.
        if error.refusal != Refusal::Overloaded && port.is_none() {
            peer.standing.could_not_connect(peer, &error.detail, Instant::now());
        }
        error.refusal
    };
    if is_udp && !peer.is_gateway {
        return Ok(Reached { link: Link::Datagrams(dial_datagrams(peer, port).map_err(blame)?.into()), lease });
    }
    let dialled = timeout(
        limits.connect_timeout,
        dial(peer, if is_udp { Purpose::Flow } else { Purpose::Stream(port) }, &terms.header(app, peer)),
    )
    .await;
    let Connected::Http1(mut wire) = dialled.unwrap_or_else(|_| Err(Refusal::ConnectTimeout.into())).map_err(blame)?
    else {
        return Err(Refusal::ConnectionRefused);
    };
    peer.standing.answered();
    if peer.is_gateway {
        wire.output().extend(format!("{}\n", terms.write(app)).into_bytes());
        let answered = async { poll_fn(|cx| wire.poll_flush(cx)).await.and(poll_fn(|cx| wire.poll_fill(cx)).await) };
        let _ =
            timeout(limits.wake_timeout + limits.connect_timeout, answered).await.map_err(|_| Refusal::WakeTimeout)?;
        wire.input.try_get_u8().ok().filter(|answer| *answer == READY).ok_or(Refusal::NoHealthyUpstream)?;
    }
    Ok(Reached { link: Link::Wire(wire), lease })
}

async fn enter(gate: &Arc<Gate>, app: &App, limits: &Limits) -> Result<Pass, Refusal> {
    if let Some(pass) = gate.try_enter(true) {
        return Ok(pass);
    }
    let (_counted, others) = InFlight::enter(&app.parked);
    if others >= limits.parked {
        return Err(Refusal::WakeQueueFull);
    }
    Ok(timeout(limits.wake_timeout, gate.park()?).await.map_err(|_| Refusal::WakeTimeout)??)
}
