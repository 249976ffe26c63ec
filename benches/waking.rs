//! Time to the first response from a paused and from a stopped container: through Zarpa, and from the bare engine.

#![allow(clippy::print_stdout)]

#[path = "../tests/apps/images.rs"]
mod images;
#[expect(dead_code, reason = "this benchmark has one node")]
mod support;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::images::{Images, docker};
use self::support::{Node, median, wait_for};

const SOCKET: &str = "/var/run/docker.sock";
const ROUNDS: usize = 41;
/// For the engine to finish clearing up after a pause or a stop.
const REST: Duration = Duration::from_millis(300);

/// Until the status line of a success.
fn ask(mut stream: impl Read + Write, request: &str) -> Result<()> {
    stream.write_all(format!("{request} HTTP/1.1\r\nHost: web.test\r\nContent-Length: 0\r\n\r\n").as_bytes())?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    ensure!(status[9] == b'2', "{request}: {}", String::from_utf8_lossy(&status));
    Ok(())
}

/// In milliseconds.
fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    std::thread::sleep(REST);
    let started = Instant::now();
    work().map(|()| started.elapsed().as_secs_f64() * 1e3)
}

/// Asks the engine over its socket, and then the app, whose address is known, as often as it takes.
fn wake_bare(container: &str, verb: &str, address: SocketAddr) -> Result<()> {
    ask(UnixStream::connect(SOCKET)?, &format!("POST /containers/{container}/{verb}"))?;
    let started = Instant::now();
    loop {
        match TcpStream::connect_timeout(&address, Duration::from_millis(250)) {
            Ok(stream) => return ask(stream, "GET /"),
            Err(error) => ensure!(started.elapsed().as_secs() < 10, "{address}: {error}"),
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn measure(node: &Node, images: &Images) -> Result<()> {
    let (name, image, manifest) =
        (&images.name, images.make("1", "SAY=hello")?, node.directory.path().join("zarpa.toml"));
    let route = "[[routes]]\nhost = 'web.test'\napp = 'web'\ntls = 'off'";
    std::fs::write(&manifest, format!("[apps.web]\nimage = '{image}'\nsleep = true\n{route}"))?;
    node.zctl(&format!("apply -f {}", manifest.display()))?;
    docker(&format!("network create --label test={name} {name}"))?;
    let bare = docker(&format!("run -d --init --network {name} {image}"))?;
    let address = docker(&format!("inspect --format {{{{.NetworkSettings.Networks.{name}.IPAddress}}}} {bare}"))?;
    let address = SocketAddr::new(address.parse()?, 8080);
    wait_for("the bare container", || TcpStream::connect(address).is_ok())?;

    println!("\n### Waking\n\n| From | Bare engine, ms | Zarpa, ms | Difference, ms | Ratio |\n|---|--:|--:|--:|--:|");
    for (from, flag, down, up) in [("Paused", "", "pause", "unpause"), ("Stopped", "--stop", "stop", "start")] {
        let mut rounds = [[0.0; 2]; ROUNDS];
        for (round, times) in rounds.iter_mut().enumerate() {
            for side in [round % 2, 1 - round % 2] {
                times[side] = if side == 0 {
                    docker(&format!("{down} {bare}"))?;
                    time(|| wake_bare(&bare, up, address))?
                } else {
                    node.zctl(&format!("apps sleep web {flag}"))?;
                    time(|| ask(TcpStream::connect(node.address(18080))?, "GET /"))?
                };
            }
        }
        let of = |figure: fn(f64, f64) -> f64| median(rounds.iter().map(|[bare, ours]| figure(*bare, *ours)));
        let (bare, ours, more, ratio) =
            (of(|bare, _| bare), of(|_, ours| ours), of(|bare, ours| ours - bare), of(|bare, ours| ours / bare));
        println!("| {from} | {bare:.1} | {ours:.1} | {more:+.1} | {ratio:.2} |");
    }
    Ok(())
}

fn main() -> Result<()> {
    let (images, mut node) = (Images::new().context("this needs a Docker engine")?, Node::new(0)?);
    node.start(&format!("--docker {SOCKET}"))?;
    let label = images::cluster_label(node.zctl("ca")?["pem"].as_str().unwrap_or_default())?;
    let measured = measure(&node, &images);
    node.kill();
    images::remove_labelled(&label);
    measured
}
