//! The time limits as they are by default, in real time. All run at once, for a little over two
//! minutes. Only lower bounds are held exactly: a busy machine may be late, but never early.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::support::Protocol::H1;
use crate::support::{Head, Node, Origin, Pair, Rig, Unreachable, get, post, route};

const HOST: &str = Rig::HOST;

/// Sends `bytes` and waits for the connection to be closed, which must take `seconds`.
async fn closes_after(node: &Node, bytes: &str, seconds: u64, status: u16) {
    let started = Instant::now();
    let mut stream = TcpStream::connect(node.address("http")).await.unwrap();
    stream.write_all(bytes.as_bytes()).await.unwrap();
    let mut answer = String::new();
    timeout(Duration::from_secs(seconds + 10), stream.read_to_string(&mut answer)).await.expect(bytes).unwrap();
    assert!(started.elapsed() >= Duration::from_secs(seconds), "{bytes:?} ended after {:?}", started.elapsed());
    assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{answer}");
}

async fn a_steady_upload_lasts_minutes(pair: Pair) {
    let mut rig = Rig::new(pair).await;
    let (mut client, mut origin) = rig.begin(post(HOST, "/")).await;
    for _ in 0..125 {
        client.writer.write("drip").await.unwrap();
        origin.reader.expect("drip").await;
        sleep(Duration::from_secs(1)).await;
    }
    client.writer.finish("").await;
    assert_eq!(origin.reader.rest().await.unwrap(), "");
    origin.reply(200, "all here").await;
    assert_eq!(client.whole_reply().await.body, "all here");
}

async fn an_event_stream_may_be_silent_for_longer_than_other_answers(pair: Pair) {
    let mut rig = Rig::new(pair).await;
    let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
    origin.respond(Head::status(200).with("content-type", "text/event-stream")).await;
    client.response().await;
    sleep(Duration::from_secs(90)).await;
    origin.writer.finish("data: late\n\n").await;
    assert_eq!(client.reader.rest().await.unwrap(), "data: late\n\n");
}

/// As Node.js does, against a client with the same period.
async fn an_upstream_closes_after_five_idle_seconds(pair: Pair) {
    let mut origin = Origin::impatient(pair.origin, Duration::from_secs(5)).await;
    let node = Node::start("").await;
    let connection = node.serve_web(&origin.app("web"), pair).await;
    for _ in 0..20 {
        let mut client = connection.send(post(HOST, "/").without_body()).await;
        origin.accept().await.reply(200, "once").await;
        assert_eq!(client.whole_reply().await.body, "once");
        sleep(Duration::from_millis(4999)).await;
    }
    assert!(origin.is_untouched());
}

#[tokio::test]
async fn the_default_time_limits_hold() {
    let (silent, unreachable) = (Origin::start(H1).await, Unreachable::silent());
    let far = format!("[apps.far]\nupstreams = ['{}']\n", unreachable.address);
    let node = Node::serving(
        &[silent.app("silent"), far, route("silent", "app = 'silent'"), route("far", "app = 'far'")].concat(),
    )
    .await;
    tokio::join!(
        closes_after(&node, "GET / HTTP/1.0\r\nHost: far\r\n\r\n", 3, 504),
        closes_after(&node, "GET / HTTP/1.1\r\n", 10, 408),
        closes_after(&node, "GET / HTTP/1.0\r\nHost: silent\r\n\r\n", 60, 504),
        closes_after(&node, "GET / HTTP/1.1\r\nHost: none\r\n\r\n", 75, 404),
        join_all(Pair::brief().map(a_steady_upload_lasts_minutes)),
        join_all(Pair::brief().map(an_event_stream_may_be_silent_for_longer_than_other_answers)),
        join_all(Pair::brief().map(an_upstream_closes_after_five_idle_seconds)),
    );
}
