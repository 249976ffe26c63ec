//! Puts load on a proxy for one round, and works out what it cost.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::client;
use crate::process::{LOAD_CORE, pinned};
use crate::proxy::{Bench, Kind, OTHER_HOSTS, Proxy};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Work {
    Http1,
    Browser,
    Http1Tls,
    Http2,
    Handshakes,
    Bulk,
    Tcp,
    TcpBulk,
    Latency,
    Http3,
}

pub(crate) struct Sample {
    /// In microseconds, as the latencies are.
    pub(crate) cpu_per_request: f64,
    pub(crate) per_second: f64,
    pub(crate) p50: f64,
    pub(crate) p99: f64,
    pub(crate) memory: u64,
}

/// What a load generator saw.
pub(crate) struct Seen {
    requests: f64,
    p50: f64,
    p99: f64,
}

impl Seen {
    pub(crate) fn of(mut latencies: Vec<Duration>) -> Result<Self> {
        ensure!(!latencies.is_empty(), "no request ended");
        latencies.sort_unstable();
        let percentile = |percent: usize| latencies[latencies.len() * percent / 100].as_micros() as f64;
        Ok(Self { requests: latencies.len() as f64, p50: percentile(50), p99: percentile(99) })
    }
}

impl Sample {
    /// Fails if any request did, since a proxy that refuses is cheap.
    pub(crate) fn take(proxy: &Proxy, seconds: u32, load: impl FnOnce() -> Result<Seen>) -> Result<Self> {
        let before = proxy.process.cpu()?;
        let seen = load().with_context(|| format!("{} has failed under load", proxy.kind.name()))?;
        Ok(Self {
            cpu_per_request: (proxy.process.cpu()? - before).as_micros() as f64 / seen.requests,
            per_second: seen.requests / f64::from(seconds),
            p50: seen.p50,
            p99: seen.p99,
            memory: proxy.process.memory()?,
        })
    }
}

impl Work {
    /// The proxies that Zarpa's ratio is to the best of.
    pub(crate) fn rivals(self) -> &'static [Kind] {
        match self {
            Self::Http3 => &[Kind::Caddy],
            Self::Tcp | Self::TcpBulk => &[Kind::Nginx, Kind::Haproxy],
            _ => &[Kind::Nginx, Kind::Haproxy, Kind::Baseline],
        }
    }

    pub(crate) fn is_done_by(self, kind: Kind) -> bool {
        matches!(self, Self::Http1 | Self::Http1Tls | Self::Http2)
            || kind == Kind::Zarpa
            || self.rivals().contains(&kind)
    }

    /// Its title, and the most that Zarpa's ratio should be.
    pub(crate) fn target(self) -> (&'static str, f64) {
        match self {
            Self::Http1 => ("HTTP/1.1", 0.90),
            Self::Browser => ("HTTP/1.1, a browser's heads, 1,000 hosts", 0.90),
            Self::Http1Tls => ("HTTP/1.1 over TLS", 0.85),
            Self::Http2 => ("HTTP/2 over TLS", 1.0),
            Self::Handshakes => ("Full TLS handshakes", 0.80),
            Self::Bulk => ("Responses of 1 MiB", 1.0),
            Self::Tcp => ("TCP, answers of 1 KiB", 1.0),
            Self::TcpBulk => ("TCP, answers of 1 MiB", 1.0),
            Self::Latency => ("p99 at a fixed rate", 1.0),
            Self::Http3 => ("HTTP/3", 0.35),
        }
    }

    /// What is compared, in microseconds.
    pub(crate) fn figure(self, sample: &Sample) -> f64 {
        if self == Self::Latency { sample.p99 } else { sample.cpu_per_request }
    }

    /// `rate` is for the work that has a fixed one.
    pub(crate) fn measure(self, bench: &Bench, proxy: &Proxy, rate: f64, seconds: u32) -> Result<Sample> {
        let plain = |port: u16, path: &str| format!("http://localhost:{port}{path}");
        Sample::take(proxy, seconds, || match self {
            Self::Http1 => wrk(&proxy.url(false), 64, seconds),
            Self::Browser => client::browse(proxy, OTHER_HOSTS, seconds),
            Self::Http1Tls => wrk(&proxy.url(true), 64, seconds),
            Self::Http2 => h2load(bench, &proxy.url(true), seconds),
            Self::Handshakes => client::shake_hands(bench, proxy, seconds),
            Self::Bulk => wrk(&plain(proxy.http, "/bulk"), 4, seconds),
            Self::Tcp => wrk(&plain(proxy.tcp, "/"), 64, seconds),
            Self::TcpBulk => wrk(&plain(proxy.tcp_bulk, "/bulk"), 4, seconds),
            Self::Latency => client::at_fixed_rate(proxy, rate, seconds),
            Self::Http3 => crate::http3::load(bench, proxy, seconds),
        })
    }
}

fn output(command: &mut Command) -> Result<String> {
    let ended = command.output()?;
    ensure!(ended.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&ended.stderr));
    Ok(String::from_utf8(ended.stdout)?)
}

fn wrk(url: &str, connections: u32, seconds: u32) -> Result<Seen> {
    let (connections, duration) = (format!("-c{connections}"), format!("-d{seconds}s"));
    let said =
        output(pinned(LOAD_CORE, "wrk").args(["-t1", &connections, "--timeout", "10s", "--latency", &duration, url]))?;
    ensure!(!said.contains("Non-2xx") && !said.contains("Socket errors"), "requests failed:\n{said}");
    let percentile = |label: &str| {
        let figure = said.lines().find_map(|line| line.trim().strip_prefix(label))?.trim();
        let (number, unit) = figure.split_at(figure.find(char::is_alphabetic)?);
        let unit = [("us", 1.0), ("ms", 1e3), ("s", 1e6)].into_iter().find(|(name, _)| *name == unit)?.1;
        Some(number.parse::<f64>().ok()? * unit)
    };
    let requests = said.lines().find_map(|line| line.trim().split_once(" requests in")?.0.parse().ok());
    let seen = || Some(Seen { requests: requests?, p50: percentile("50%")?, p99: percentile("99%")? });
    seen().with_context(|| format!("unexpected output from wrk:\n{said}"))
}

fn h2load(bench: &Bench, url: &str, seconds: u32) -> Result<Seen> {
    let log = bench.directory().join("h2load.log");
    let mut command = pinned(LOAD_CORE, "h2load");
    let said =
        output(command.args(["-t1", "-c8", "-m16", "-D", &seconds.to_string(), "--log-file"]).arg(&log).arg(url))?;
    ensure!(said.contains("protocol: h2") && said.contains(" 0 failed, 0 errored"), "requests failed:\n{said}");
    let mut latencies = Vec::new();
    for line in std::fs::read_to_string(&log)?.lines() {
        let [_, "200", micros] = line.split('\t').collect::<Vec<_>>()[..] else {
            anyhow::bail!("a request ended as {line}")
        };
        latencies.push(Duration::from_micros(micros.parse()?));
    }
    std::fs::remove_file(log)?;
    Seen::of(latencies)
}
