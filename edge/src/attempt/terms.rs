//! What a request's policies ask of its forwarding. The first edge passes that on to a gateway, with the app's name.

use std::borrow::Cow;
use std::str::{FromStr, Split};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use zarpa_proto::units::MAX_DURATION;
use zarpa_proto::v1::Timeouts;

use crate::answer::Refusal;
use crate::balance::{App, Peer};
use crate::connection::Client;
use crate::message::RequestHead;
use crate::provenance;
use crate::proxy_protocol::{self, Ends};
use crate::settings::Limits;
use crate::worker::Worker;

#[derive(Default)]
pub(crate) struct Terms {
    /// It has come through the gateway, and stays on this node.
    pub(crate) local: bool,
    pub(crate) affinity: Option<u64>,
    pub(crate) timeouts: Option<Timeouts>,
    /// Where the upstream is to be told them.
    pub(crate) ends: Option<Box<Ends>>,
    /// In place of the upstream's own. Only with `ends`.
    pub(crate) port: Option<u16>,
}

impl Terms {
    /// For a request whose policies ask for nothing.
    pub(crate) fn usual(worker: &Worker, client: &Client, head: &RequestHead, app: &App) -> Self {
        let ends = || {
            let ip = provenance::address(worker, client, head);
            let port = if ip == client.ip() { client.ends.source.port() } else { 0 };
            Box::new(Ends { source: (ip, port).into(), ..client.ends })
        };
        Self { ends: (app.spec.proxy_protocol > 0).then(ends), ..Self::default() }
    }

    /// As a gateway is told them.
    pub(crate) fn write<'a>(&self, app: &'a App) -> Cow<'a, str> {
        if self.affinity.is_none() && self.timeouts.is_none() && self.ends.is_none() {
            return Cow::Borrowed(&app.name);
        }
        let Timeouts { connect_ms, upstream_ms, stream_ms } = self.timeouts.unwrap_or_default();
        let affinity = self.affinity.map_or("-".to_owned(), |key| key.to_string());
        let ends = self.ends.as_ref().map(|it| format!(" {} {} {}", it.source, it.destination, self.port.unwrap_or(0)));
        format!("{} {affinity} {connect_ms} {upstream_ms} {stream_ms}{}", app.name, ends.unwrap_or_default()).into()
    }

    /// With the name of the app.
    pub(crate) fn read(text: &[u8]) -> Option<(&str, Self)> {
        fn next<T: FromStr>(words: &mut Split<'_, char>) -> Option<T> {
            words.next()?.parse().ok()
        }
        let words = &mut str::from_utf8(text).ok()?.split(' ');
        let (app, affinity) = (words.next()?, next(words));
        let timeouts =
            (|| Some(Timeouts { connect_ms: next(words)?, upstream_ms: next(words)?, stream_ms: next(words)? }))();
        let ends = (|| Some(Box::new(Ends::new(next(words)?, next(words)?))))();
        Some((app, Self { local: true, affinity, timeouts, ends, port: next(words).filter(|port| *port > 0) }))
    }

    /// What a connection to `peer` begins with.
    pub(crate) fn header(&self, app: &App, peer: &Peer) -> Vec<u8> {
        proxy_protocol::header(if peer.is_gateway { 0 } else { app.spec.proxy_protocol }, self.ends.as_deref().copied())
    }

    pub(crate) fn limits(&self, usual: &Limits) -> Option<Box<Limits>> {
        let (it, or) = (
            self.timeouts?,
            |ms: u64, usual| if ms == 0 { usual } else { Duration::from_millis(ms).min(MAX_DURATION) },
        );
        Some(Box::new(Limits {
            connect_timeout: or(it.connect_ms, usual.connect_timeout),
            upstream_timeout: or(it.upstream_ms, usual.upstream_timeout),
            stream_timeout: or(it.stream_ms, usual.stream_timeout),
            ..*usual
        }))
    }

    pub(crate) fn pick(&self, app: &App, tried: &[u64], now: Instant) -> Result<Arc<Peer>, Refusal> {
        match self.affinity.and_then(|key| app.affine(key, tried, self.local, now)) {
            Some((_, peer)) => Ok(peer),
            None => app.pick(tried, self.local, now),
        }
    }
}
