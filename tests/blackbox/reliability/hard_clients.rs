//! Clients that take all they can, from one address, while another goes on being served.

use std::cell::Cell;
use std::io::ErrorKind::WouldBlock;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{sleep, timeout};

use super::{report, visit};
use crate::support::Protocol::{H1, H2};
use crate::support::{Client, Head, Node, Origin, PATIENCE, assert_contains, eventually, post, rest, route, soon};

const CAP_MIB: u64 = 96;
const FILES: usize = 1000;
/// What the allocator may keep.
const SLACK_MIB: u64 = 12;
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// In HPACK, a GET of `/` from `bad.test`.
const GET: &[u8] = b"\x82\x86\x84\x01\x08bad.test";

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

async fn open(address: SocketAddr, start: &[u8]) -> Option<TcpStream> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.66:0".parse().unwrap()).and(socket.set_recv_buffer_size(4096)).unwrap();
    let mut stream = socket.connect(address).await.ok()?;
    stream.write_all(start).await.ok().map(|()| stream)
}

/// Each sends `start`, and then `more` now and then, and reads nothing. Without a number of `rounds`, the edge must end them all.
async fn linger(node: &Node, count: usize, start: &[u8], more: &[u8], rounds: Option<usize>) {
    let mut all: Vec<_> =
        join_all((0..count).map(|_| open(node.address("http"), start))).await.into_iter().flatten().collect();
    assert!(all.len() >= count / 2);
    for round in 0.. {
        if all.is_empty() || rounds == Some(round) {
            break;
        }
        sleep(Duration::from_millis(200)).await;
        let is_unanswered = |stream: &TcpStream| stream.try_read(&mut [0]).is_err_and(|it| it.kind() == WouldBlock);
        all.retain(|stream| stream.try_write(more).is_ok() && (rounds.is_some() || is_unanswered(stream)));
    }
}

/// Each sends `next` for as long as the edge takes it, which must not be for ever.
async fn flood(node: &Node, count: usize, start: &[u8], next: impl Fn(u32) -> Vec<u8>) {
    let one = async |_| {
        let Some((mut reader, mut writer)) = open(node.address("http"), start).await.map(TcpStream::into_split) else {
            return false;
        };
        let send = async {
            for round in 0.. {
                if writer.write_all(&next(round)).await.is_err() {
                    break;
                }
                tokio::task::yield_now().await;
            }
        };
        let mut piece = [0; 4096];
        tokio::select! {
            () = send => {}
            () = async { while reader.read(&mut piece).await.is_ok_and(|read| read > 0) {} } => {}
        }
        true
    };
    assert!(join_all((0..count).map(one)).await.contains(&true));
}

async fn withstands(node: &Node, what: &str, attack: impl AsyncFn()) {
    let (memory, descriptors) = (node.memory(), node.descriptors());
    let (is_over, mut peak, served) = (Cell::new(false), 0, Cell::new(0));
    let bystander = async {
        while !is_over.get() {
            assert_eq!(visit(node.address("http"), "good.test").await.as_deref(), Ok("hi"), "{what}");
            peak = peak.max(node.memory());
            served.update(|count| count + 1);
            sleep(Duration::from_millis(20)).await;
        }
    };
    let attack = async {
        while served.get() < 15 {
            timeout(2 * PATIENCE, attack()).await.unwrap_or_else(|_| panic!("the edge puts up with {what} for ever"));
        }
        is_over.set(true);
    };
    tokio::join!(bystander, attack);
    assert!(peak < CAP_MIB, "{what}: {peak} MiB");
    let has_recovered = |&(_, now, open): &(_, u64, usize)| now <= memory + SLACK_MIB && open <= descriptors + 8;
    let (_, left, _) = eventually(async || (what, node.memory(), node.descriptors()), has_recovered).await;
    report(&format!("{what}: from {memory} MiB to {peak} and back to {left}"));
}

#[tokio::test]
async fn others_are_served_meanwhile_and_memory_comes_back() {
    let good = Origin::start(H1).await.saying("hi");
    let endless = Origin::start(H1).await.serving(async |mut side| {
        if side.reader.rest().await.is_ok() {
            side.respond(Head::status(200)).await;
            while side.writer.write([b'x'; 16 << 10]).await.is_ok() {}
        }
    });
    let mut node = Node::new(&format!("--threads 1 --max-memory {CAP_MIB}MiB --head-timeout 3s"));
    node.launcher = format!("prlimit --nofile={FILES}");
    node.launch().await;
    let routes = route("good.test", "app = 'good'") + &route("bad.test", "app = 'endless'");
    node.apply(&(good.app("good") + &endless.app("endless") + &routes)).await;
    soon("a first request", visit(node.address("http"), "good.test")).await.unwrap();
    let own = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: own.maximum, ..own }).unwrap();

    let (node, head) = (&node, |lines: &str| format!("{lines} / HTTP/1.1\r\nHost: bad.test\r\n").into_bytes());
    let large = [head("GET"), b"X: ".to_vec(), vec![b'x'; 60 << 10]].concat();
    withstands(node, "slow heads", async || linger(node, 300, &large, b"x", None).await).await;
    withstands(node, "connections up to the file limit", async || {
        linger(node, FILES + 200, b"GET /", b"x", None).await;
    })
    .await;
    let upload = [head("POST"), b"Content-Length: 100000000\r\n\r\n".to_vec()].concat();
    withstands(node, "slow bodies", async || linger(node, 200, &upload, b"x", Some(8)).await).await;
    withstands(node, "slow readers", async || {
        linger(node, 40, &[head("GET"), b"\r\n".to_vec()].concat(), b"", Some(10)).await;
    })
    .await;
    withstands(node, "oversized heads", async || flood(node, 50, &large, |_| vec![b'x'; 16 << 10]).await).await;
    let cancelled =
        |round: u32| [frame(1, 5, 2 * round + 1, GET), frame(3, 0, 2 * round + 1, &8_u32.to_be_bytes())].concat();
    withstands(node, "HTTP/2 resets", async || flood(node, 4, PREFACE, cancelled).await).await;
    let (unended, field) = ([PREFACE, &frame(1, 1, 1, GET)].concat(), [&b"\0\x01x\x64"[..], &[b'x'; 100]].concat());
    withstands(node, "CONTINUATION frames", async || {
        flood(node, 20, &unended, |_| frame(9, 0, 1, &field.repeat(100))).await;
    })
    .await;
    withstands(node, "empty CONTINUATION frames", async || {
        flood(node, 20, &unended, |_| frame(9, 0, 1, b"").repeat(100)).await;
    })
    .await;
}

#[tokio::test]
async fn strangers_who_never_end_their_bodies_hold_little_and_keep_nobody_out() {
    let node = Node::start("--api 127.0.0.1:0").await;
    let client = Client::secure(node.address("api"), H2, "localhost", &node.ca().await).await.unwrap();
    let unended = async |head, length| {
        let mut request = client.send(head).await;
        let _ = request.writer.write(vec![0; length]).await;
        request
    };
    let mut held = Vec::new();
    for _ in 0..40 {
        held.push(unended(post("localhost", "/v1/github/webhook"), 100 << 10).await);
    }
    assert_eq!(held[0].response().await.status, 503);
    assert_eq!(rest(&node, "", "POST /v1/github/webhook", &["-d", "{}"]).await.0, 401);
    assert_eq!(rest(&node, "", "POST /v1/login", &["-d", r#"{"user": "ana", "password": "a guess"}"#]).await.0, 401);

    let forged = post("localhost", "/v1/apply").with("authorization", "Bearer guess");
    assert_eq!(unended(forged, 1).await.response().await.status, 401);
    let check = post("localhost", "/grpc.health.v1.Health/Check").with("content-type", "application/grpc");
    assert_contains(unended(check, 17 << 10).await.response().await.field("grpc-message").unwrap(), "over%2016%20KiB");
}
