//! The load that wrk and h2load can't make: many hosts, full handshakes, a fixed rate, and connections that stay idle.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use zarpa_proto::certificate;

use crate::load::Seen;
use crate::process::on_load_core;
use crate::proxy::{BODY_SIZE, Bench, Proxy};

const CONNECTIONS: usize = 64;
const SHAKING_AT_ONCE: usize = 4;
const PATIENCE: Duration = Duration::from_secs(10);

type Secure = StreamOwned<ClientConnection, TcpStream>;

/// It offers one key exchange and one cipher, so that every proxy does the same work, and resumes no session.
pub(crate) fn tls(bench: &Bench) -> Result<ClientConfig> {
    let roots = certificate::roots(&std::fs::read_to_string(bench.directory().join("site.pem"))?)?;
    let provider = CryptoProvider {
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..aws_lc_rs::default_provider()
    };
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_protocol_versions(&[&rustls::version::TLS13])?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config)
}

pub(crate) fn connect(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE)))?;
    Ok(stream)
}

pub(crate) fn connect_securely(config: &Arc<ClientConfig>, port: u16) -> Result<Secure> {
    Ok(StreamOwned::new(ClientConnection::new(config.clone(), "localhost".try_into()?)?, connect(port)?))
}

fn request(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
}

/// Reads once, and returns whether `response` is now whole.
fn receive(stream: &mut impl Read, response: &mut Vec<u8>) -> Result<bool> {
    let mut room = [0; 4096];
    let read = stream.read(&mut room)?;
    response.extend(&room[..read]);
    let Some(head) = memchr::memmem::find(response, b"\r\n\r\n") else {
        return (read > 0).then_some(false).context("the proxy has closed a connection");
    };
    ensure!(read > 0 && response.starts_with(b"HTTP/1.1 200"), "a request failed: {}", response.escape_ascii());
    Ok(response.len() == head + 4 + BODY_SIZE)
}

pub(crate) fn fetch(stream: &mut (impl Read + Write), path: &str) -> Result<()> {
    let mut response = Vec::new();
    stream.write_all(request(path).as_bytes())?;
    while !receive(stream, &mut response)? {}
    Ok(())
}

/// Each connection makes one request, which shows that the proxy has finished its side.
pub(crate) fn shake_hands(bench: &Bench, proxy: &Proxy, seconds: u32) -> Result<Seen> {
    let (config, until) = (Arc::new(tls(bench)?), Instant::now() + Duration::from_secs(seconds.into()));
    let one_by_one = || {
        let mut latencies = Vec::new();
        while let Some(started) = Some(Instant::now()).filter(|now| *now < until) {
            let mut stream = connect_securely(&config, proxy.https)?;
            fetch(&mut stream, "/secure")?;
            stream.conn.send_close_notify();
            stream.flush()?;
            latencies.push(started.elapsed());
        }
        Ok(latencies)
    };
    let all = std::thread::scope(|scope| {
        let threads = [(); SHAKING_AT_ONCE].map(|()| scope.spawn(|| on_load_core(one_by_one)));
        threads.map(|thread| thread.join().ok().context("the load generator has panicked")?)
    });
    Seen::of(all.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// A browser's requests, each for one of the first `hosts` at random, as fast as they are answered.
pub(crate) fn browse(proxy: &Proxy, hosts: usize, seconds: u32) -> Result<Seen> {
    let head = include_str!("config/browser.txt").replace('\n', "\r\n") + "\r\n";
    let (before, after) = head.split_once("@host@").context("a place for the host")?;
    let until = Instant::now() + Duration::from_secs(seconds.into());
    let dues = std::iter::repeat_with(Instant::now).take_while(|now| *now < until);
    drive(proxy, dues, || format!("{before}{}{after}", fastrand::usize(..hosts)))
}

/// A request's time counts from when it was due, so a proxy that stalls can't hide it by holding the load back.
pub(crate) fn at_fixed_rate(proxy: &Proxy, per_second: f64, seconds: u32) -> Result<Seen> {
    let mut started = None;
    let dues = (0..(per_second * f64::from(seconds)) as u32).map(|index| {
        *started.get_or_insert_with(Instant::now) + Duration::from_secs_f64(f64::from(index) / per_second)
    });
    drive(proxy, dues, || request("/plain"))
}

/// Sends a request at each of `dues`, or as soon after it as a connection is free.
fn drive(proxy: &Proxy, dues: impl Iterator<Item = Instant> + Send, next: impl Fn() -> String + Sync) -> Result<Seen> {
    on_load_core(|| {
        rustix::thread::set_current_timer_slack(Some(NonZeroU64::MIN))?;
        let mut free = (0..CONNECTIONS).map(|_| connect(proxy.http)).collect::<Result<VecDeque<_>>>()?;
        free.iter_mut().try_for_each(|stream| fetch(stream, "/plain"))?;
        let (mut dues, mut busy, mut latencies) = (dues.peekable(), Vec::new(), Vec::with_capacity(1 << 20));
        while !busy.is_empty() || dues.peek().is_some() {
            while !free.is_empty()
                && let Some(due) = dues.next_if(|due| *due <= Instant::now())
                && let Some(mut stream) = free.pop_front()
            {
                stream.write_all(next().as_bytes())?;
                busy.push((stream, due, Vec::new()));
            }
            let due = if free.is_empty() { None } else { dues.peek() };
            let wait = due.map_or(PATIENCE, |due| due.saturating_duration_since(Instant::now()));
            let mut watched: Vec<_> = busy.iter().map(|(stream, ..)| PollFd::new(stream, PollFlags::IN)).collect();
            ensure!(poll(&mut watched, Some(&wait.try_into()?))? > 0 || due.is_some(), "the proxy does not answer");
            let ready: Vec<_> = (0..busy.len()).rev().filter(|&index| !watched[index].revents().is_empty()).collect();
            for index in ready {
                let (stream, due, response) = &mut busy[index];
                if receive(stream, response)? {
                    latencies.push(due.elapsed());
                    free.push_back(busy.swap_remove(index).0);
                }
            }
        }
        Seen::of(latencies)
    })
}
