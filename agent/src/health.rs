//! Whether an instance is ready for requests: by a connection, a request or a command.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::select_ok;
use http::header::{HOST, USER_AGENT};
use http::{Request, StatusCode};
use http_body_util::Empty;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::time::timeout;
use zarpa_proto::units::format_duration;
use zarpa_proto::v1::{Health, Protocol};

use crate::assignments::Assignment;
use crate::machine;
use crate::runtime::{Presence, Runtime};

/// It is on this machine, so a new try is better than waiting for a lost SYN to be sent again.
const CONNECT_PATIENCE: Duration = Duration::from_millis(250);
/// An instance is restarted once it has failed this many times as many checks as make it unhealthy.
const STUCK_AFTER: u32 = 4;

pub(crate) enum Unready {
    NotListening(u16),
    Failing(String),
    /// The check could not be made, which says nothing about the instance.
    Unchecked(String),
}

impl Unready {
    pub(crate) fn explain(&self, presence: &Presence) -> String {
        let port = match self {
            Self::NotListening(port) => port,
            Self::Failing(why) | Self::Unchecked(why) => return why.clone(),
        };
        let others: Vec<_> =
            machine::listeners(presence.pid).filter(|_| presence.is_alone).map(|it| it.to_string()).collect();
        let hint = if others.is_empty() { String::new() } else { format!("; it listens on {}", others.join(" and ")) };
        format!("nothing answers on port {port}{hint}")
    }
}

/// Succeeds with the first of `addresses` that takes a connection, if it has any.
pub(crate) async fn probe(
    job: &Assignment,
    runtime: &dyn Runtime,
    pid: u32,
    addresses: &[SocketAddr],
) -> Result<Option<SocketAddr>, Unready> {
    let mut connected = None;
    let is_by_udp =
        job.instance.protocol() == Protocol::Udp && job.health().is_none_or(|it| !it.tcp && it.path.is_empty());
    if let Some(first) =
        addresses.first().filter(|first| is_by_udp && machine::takes_datagrams(pid, **first) == Some(false))
    {
        return Err(Unready::NotListening(first.port()));
    }
    if let Some(first) = addresses.first().filter(|_| !is_by_udp) {
        let tries = addresses
            .iter()
            .map(|address| Box::pin(async move { TcpStream::connect(address).await.map(|it| (it, *address)) }));
        let won = timeout(CONNECT_PATIENCE, select_ok(tries)).await.ok().and_then(Result::ok);
        connected = Some(won.ok_or(Unready::NotListening(first.port()))?.0);
    }
    let (stream, address) = connected.unzip();
    let address = address.or(addresses.first().copied());
    let Some(health) = job.health().filter(|health| !health.path.is_empty() || !health.exec.is_empty()) else {
        return Ok(address);
    };
    let checked = async {
        match stream.zip(address).filter(|_| health.exec.is_empty()) {
            Some((stream, address)) => Ok(match get(stream, address, health, job.is_h2c()).await {
                Ok(status) if health.passes(status.as_u16()) => Ok(()),
                Ok(status) => Err(format!("status {}", status.as_u16())),
                Err(error) => Err(error.to_string()),
            }),
            None => runtime.exec(&health.exec).await,
        }
    };
    let patience = Duration::from_millis(health.timeout_ms);
    let checked = timeout(patience, checked)
        .await
        .unwrap_or_else(|_| Ok(Err(format!("no answer in {}", format_duration(patience)))));
    let checked = checked.map_err(|failure| Unready::Unchecked(failure.detail))?;
    let what = || if health.exec.is_empty() { health.path.clone() } else { health.exec.join(" ") };
    checked.map(|()| address).map_err(|why| Unready::Failing(format!("its health check ({}) fails: {why}", what())))
}

async fn get(
    stream: TcpStream,
    address: SocketAddr,
    health: &Health,
    is_h2c: bool,
) -> Result<StatusCode, Box<dyn std::error::Error + Send + Sync>> {
    let host = if health.host.is_empty() { format!("localhost:{}", address.port()) } else { health.host.clone() };
    let request = |target: String| Request::get(target).header(USER_AGENT, "zarpa-health");
    stream.set_nodelay(true)?;
    if is_h2c {
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        return Ok(sender
            .send_request(request(format!("http://{host}{}", health.path)).body(Empty::<Bytes>::new())?)
            .await?
            .status());
    }
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender
        .send_request(request(health.path.clone()).header(HOST, host).body(Empty::<Bytes>::new())?)
        .await?
        .status())
}

/// The checks of an instance that is running.
#[derive(Default)]
pub(crate) struct Streak {
    failures: u32,
    last: Option<Instant>,
}

pub(crate) enum Verdict {
    Unchanged,
    Unhealthy,
    Stuck,
    Recovered,
}

impl Streak {
    pub(crate) fn next_due(&mut self, job: &Assignment, now: Instant) -> Option<Instant> {
        Some(*self.last.get_or_insert(now) + Duration::from_millis(job.health()?.interval_ms))
    }

    pub(crate) fn postpone(&mut self) {
        self.last = Some(Instant::now());
    }

    pub(crate) fn count(&mut self, job: &Assignment, has_passed: bool) -> Verdict {
        let (limit, before) = (job.health().map_or(1, |health| health.fails), self.failures);
        (self.failures, self.last) = (if has_passed { 0 } else { before.saturating_add(1) }, Some(Instant::now()));
        match self.failures {
            0 if before >= limit => Verdict::Recovered,
            count if count == limit => Verdict::Unhealthy,
            count if count == limit.saturating_mul(STUCK_AFTER) => Verdict::Stuck,
            _ => Verdict::Unchanged,
        }
    }
}
