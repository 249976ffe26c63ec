//! A node with very many certificates: how soon it serves after a restart, and what a handshake costs it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::client::Resumption;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use zarpa_proto::{certificate, trust};

use crate::support::{Node, median, wait_for};
use crate::{apply, row};

const HELD: usize = 50_000;
const BATCH: usize = 5000;
const RESTARTS: usize = 5;
const ROUNDS: usize = 100;
const HANDSHAKES: usize = 200;

type Issuer = CertifiedIssuer<'static, KeyPair>;

pub(crate) fn client(root_pem: &str) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(trust::provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(certificate::roots(root_pem)?).with_no_client_auth();
    config.resumption = Resumption::disabled();
    Ok(config.into())
}

/// A full handshake, verified, and one request that the edge answers itself.
pub(crate) fn visit(node: &Node, tls: &Arc<ClientConfig>, host: &str) -> Result<()> {
    let socket = TcpStream::connect(node.address(18443))?;
    socket.set_nodelay(true)?;
    let (mut stream, mut status) =
        (StreamOwned::new(ClientConnection::new(tls.clone(), host.to_owned().try_into()?)?, socket), [0; 12]);
    stream.write_all(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())?;
    stream.read_exact(&mut status)?;
    ensure!(status == *b"HTTP/1.1 200", "{host} is not served");
    Ok(())
}

fn host(number: usize) -> String {
    format!("customer-{number}.example")
}

fn authority(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

/// Each certificate has a key of its own, and is padded to the size of a public CA's.
fn holding(index: usize, count: usize, issuer: &Issuer) -> Result<Node> {
    let mut node = Node::new(index)?;
    node.start("--threads 1")?;
    apply(&node, "respond = 'hello'")?;
    for first in (0..count).step_by(BATCH) {
        let (files, hosts) = (tempfile::tempdir()?, (first..count.min(first + BATCH)).map(host).collect::<Vec<_>>());
        for host in &hosts {
            let (key, mut params) = (KeyPair::generate()?, CertificateParams::new([host.clone()])?);
            params.custom_extensions = vec![rcgen::CustomExtension::from_oid_content(&[2, 999, 1], vec![0; 550])];
            fs::write(files.path().join(format!("{host}.crt")), params.signed_by(&key, issuer)?.pem() + &issuer.pem())?;
            fs::write(files.path().join(format!("{host}.key")), key.serialize_pem())?;
        }
        node.zctl(&format!("domains import {}", files.path().display()))?;
        node.zctl(&format!("domains add {} --like shop.test", hosts.join(" ")))?;
    }
    Ok(node)
}

fn pid(node: &Node) -> Result<u32> {
    Ok(node.process.as_ref().context("the node is not running")?.id())
}

/// Of all its threads, in µs.
fn cpu(node: &Node) -> Result<f64> {
    let of = |task: fs::DirEntry| {
        fs::read_to_string(task.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    Ok(fs::read_dir(format!("/proc/{}/task", pid(node)?))?.flatten().filter_map(of).sum::<f64>() / 1e3)
}

pub(crate) fn run() -> Result<()> {
    let root = CertifiedIssuer::self_signed(authority("Root"), KeyPair::generate()?)?;
    let issuer = CertifiedIssuer::signed_by(authority("Issuer"), KeyPair::generate()?, &root)?;
    let (tls, one, mut many) = (client(&root.pem())?, holding(0, 1, &issuer)?, holding(1, HELD, &issuer)?);

    let (mut restarts, mut started) = (Vec::new(), Instant::now());
    for _ in 0..RESTARTS {
        many.kill();
        started = Instant::now();
        many.spawn("--threads 1")?;
        wait_for("the node to serve", || visit(&many, &tls, &host(HELD - 1)).is_ok())?;
        restarts.push(started.elapsed().as_secs_f64());
        wait_for("the node to lead", || {
            many.zctl("status").is_ok_and(|it| it["controllers"]["certificates"] == "ready")
        })?;
    }
    let longest = restarts.iter().copied().fold(0.0, f64::max);
    row(
        "With 50,000 held, from a start after `kill -9` to a response",
        &format!("{:.2} s, and at most {longest:.2} s", median(restarts)),
    )?;

    // Under a twentieth of a core, for a fifth of a second.
    let is_at_rest = || -> Result<bool> {
        let before = cpu(&many)?;
        std::thread::sleep(Duration::from_millis(200));
        Ok(cpu(&many)? - before < 10_000.0)
    };
    wait_for("the node to come to rest", || is_at_rest().unwrap_or(false))?;
    row("From that start until it has parsed every key", &format!("{:.0} s", started.elapsed().as_secs_f64()))?;

    let mut names: Vec<_> = (0..HELD).map(host).collect();
    fastrand::shuffle(&mut names);
    let cost = |node: &Node, hosts: &[String]| -> Result<f64> {
        let before = cpu(node)?;
        hosts.iter().try_for_each(|host| visit(node, &tls, host))?;
        Ok((cpu(node)? - before) / hosts.len() as f64)
    };
    let same = vec![host(0); HANDSHAKES];
    for what in ["A name's first handshake after that", "Its later handshakes"] {
        let (mut costs, mut ratios) = (Vec::new(), Vec::new());
        for hosts in names.chunks(HANDSHAKES).take(ROUNDS) {
            let (with_one, with_many) = (cost(&one, &same)?, cost(&many, hosts)?);
            costs.push(with_many);
            ratios.push(with_many / with_one);
        }
        row(what, &format!("{:.0} µs of CPU: {:.2} times that with one certificate", median(costs), median(ratios)))?;
    }
    let status = fs::read_to_string(format!("/proc/{}/status", pid(&many)?))?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse::<u64>().ok());
    row("Memory after that", &format!("{} MiB", kib.context("its memory")? >> 10))
}
