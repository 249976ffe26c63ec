//! What is passed on unread: TCP, TLS that its app ends, and UDP.
//!
//! `reach` finds an upstream, here or behind another node's gateway. Then `relay` moves bytes, or `flow` datagrams.

mod flow;
mod reach;
mod relay;

mod udp;

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Buf;
use tokio::time::{Instant, timeout_at};
use zarpa_proto::v1::{self, Protocol};

use self::reach::{Link, READY, Reached, reach};

pub(crate) use self::udp::serve_datagrams;
use crate::answer::Refusal;
use crate::attempt::{InFlight, Terms};
use crate::balance::App;
use crate::connection::Client;
use crate::observe::Record;
use crate::policy::{self, Policy};
use crate::request;
use crate::route::Snapshot;
use crate::wire::Wire;
use crate::worker::Worker;

/// Of the line with which another edge begins.
const MAX_TERMS: usize = 1 << 10;

pub(crate) struct Destination {
    app: Arc<App>,
    /// The route's and the app's.
    policies: [Option<Arc<Policy>>; 2],
    /// The one that the client has dialled, where the app is to be dialled at that too.
    port: Option<u16>,
}

impl Destination {
    pub(crate) fn of_route(app: &Arc<App>, policy: Option<Arc<Policy>>) -> Self {
        Self { app: app.drawn().clone(), policies: [policy, app.policy.clone()], port: None }
    }

    pub(crate) fn of_port(snapshot: &Snapshot, port: &v1::Port, dialled: u16) -> Option<Self> {
        Some(Self {
            port: port.keep_port.then_some(dialled),
            ..Self::of_route(snapshot.app(port.app_key().as_str())?, None)
        })
    }

    /// An internal name leads past an app's policies, which are for the public.
    pub(crate) fn internal(app: &Arc<App>) -> Self {
        Self { policies: [None, None], ..Self::of_route(app, None) }
    }

    fn admit(&self, worker: &Worker, client: &Client) -> Result<(Terms, Vec<InFlight<'_>>), Refusal> {
        let (terms, counted) = policy::admit_stream(worker, client, self.policies.each_ref().map(Option::as_deref))?;
        Ok((Terms { ends: Some(client.ends.into()), port: self.port, ..terms }, counted))
    }
}

/// A client that can't be served is reset, since nothing can be said to it.
pub(crate) async fn serve(worker: &Worker, client: &Client, wire: Wire, destination: Destination) {
    let mut record = Record::new();
    match destination.admit(worker, client) {
        Ok((terms, _counted)) => pass_on(worker, wire, &destination.app, &terms, &mut record).await,
        Err(refusal) => {
            record.refusal = Some(refusal);
            wire.reset();
        }
    }
    record.finish_stream(worker, client, &destination.app);
}

/// At the gateway. The first edge has run the policies, and sends a line of terms.
pub(crate) async fn serve_relayed(worker: &Worker, client: &Client, mut wire: Wire, due: Instant) -> Option<()> {
    let end = loop {
        match memchr::memchr(b'\n', &wire.input) {
            Some(end) => break end,
            None if wire.input.len() > MAX_TERMS => return None,
            None => timeout_at(due, poll_fn(|cx| wire.poll_fill(cx))).await.ok()?.ok().filter(|read| *read > 0)?,
        };
    };
    let (app, terms) = request::catch_up(worker, client.node.as_deref()?, &wire.input[..end]).await.ok()?;
    wire.input.advance(end + 1);
    let mut record = Record::new();
    if app.spec.protocol() == Protocol::Udp {
        let reached = reach(worker, &app, &terms, &mut record).await;
        if let Ok(reached) = reached.inspect_err(|refusal| record.refusal = Some(*refusal)) {
            wire.output().push(READY);
            flow::carry(worker, &mut Link::Wire(wire), reached, &app, &terms, &mut record, |_| true).await;
        }
    } else {
        pass_on(worker, wire, &app, &terms, &mut record).await;
    }
    record.finish_stream(worker, client, &app);
    Some(())
}

async fn pass_on(worker: &Worker, mut client: Wire, app: &App, terms: &Terms, record: &mut Record) {
    match reach(worker, app, terms, record).await {
        Ok(Reached { link: Link::Wire(upstream), lease: _lease }) => {
            if terms.local {
                client.output().push(READY);
            }
            let patience = terms.limits(worker.limits()).map_or(worker.limits().stream_timeout, |it| it.stream_timeout);
            relay::relay(client, upstream, patience, record).await;
        }
        other => {
            record.refusal = other.err();
            client.reset();
        }
    }
}
