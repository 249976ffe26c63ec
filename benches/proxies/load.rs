//! Puts load on a proxy for one round, and works out what it cost.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::process::{LOAD_CORE, pinned};
use crate::proxy::{Bench, Proxy};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Work {
    Http1,
    Http1Tls,
    Http2,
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
struct Seen {
    requests: f64,
    p50: f64,
    p99: f64,
}

impl Work {
    pub(crate) const ALL: [Self; 3] = [Self::Http1, Self::Http1Tls, Self::Http2];

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Http1 => "HTTP/1.1, 64 connections",
            Self::Http1Tls => "HTTP/1.1 over TLS, 64 connections",
            Self::Http2 => "HTTP/2 over TLS, 8 connections of 16 streams",
        }
    }

    /// Fails if any request did, since a proxy that refuses is cheap.
    pub(crate) fn measure(self, bench: &Bench, proxy: &Proxy, seconds: u32) -> Result<Sample> {
        let url = proxy.url(self != Self::Http1);
        let before = proxy.process.cpu()?;
        let seen = if self == Self::Http2 { h2load(bench, &url, seconds) } else { wrk(&url, seconds) };
        let seen = seen.with_context(|| format!("{} on {}", proxy.kind.name(), self.title()))?;
        Ok(Sample {
            cpu_per_request: (proxy.process.cpu()? - before).as_micros() as f64 / seen.requests,
            per_second: seen.requests / f64::from(seconds),
            p50: seen.p50,
            p99: seen.p99,
            memory: proxy.process.memory()?,
        })
    }
}

fn output(command: &mut Command) -> Result<String> {
    let ended = command.output()?;
    ensure!(ended.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&ended.stderr));
    Ok(String::from_utf8(ended.stdout)?)
}

fn wrk(url: &str, seconds: u32) -> Result<Seen> {
    let duration = format!("-d{seconds}s");
    let said = output(pinned(LOAD_CORE, "wrk").args(["-t1", "-c64", "--timeout", "10s", "--latency", &duration, url]))?;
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
    ensure!(!latencies.is_empty(), "no request ended:\n{said}");
    latencies.sort_unstable();
    let percentile = |percent: usize| latencies[latencies.len() * percent / 100].as_micros() as f64;
    Ok(Seen { requests: latencies.len() as f64, p50: percentile(50), p99: percentile(99) })
}
