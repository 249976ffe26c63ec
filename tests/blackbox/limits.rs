//! The edge's own answers and its limits, each set low so that it is met quickly.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::Protocol::{H1, H2};
use crate::support::{Head, Node, Pair, Rig, Unreachable, assert_contains, get, post, raw, route, soon};

const HOST: &str = Rig::HOST;
const TO_WEB: [(&str, &str); 1] = [(HOST, "app = 'web'")];
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[tokio::test]
async fn an_upstream_that_cannot_be_reached_gets_502_or_504() {
    let (refusing, silent) = (Unreachable::refusing(), Unreachable::silent());
    let node = Node::start("--connect-timeout 2s").await;
    for (upstream, answer) in [
        (refusing.address.to_string(), (502, "connection_refused")),
        ("unix:/nonexistent/web.sock".to_owned(), (502, "connection_refused")),
        (silent.address.to_string(), (504, "connection_timeout")),
        (format!("https://{}", node.address("metrics")), (502, "tls_protocol_error")),
        (format!("h2c://{}", node.address("https")), (502, "http_protocol_error")),
    ] {
        node.apply(&format!("[apps.web]\nupstreams = ['{upstream}']\n{}", route(HOST, "app = 'web'"))).await;
        // Being ejected by the first does not change what the second is told.
        for protocol in [H1, H2] {
            assert_eq!(node.client(protocol).await.fetch(get(HOST, "/")).await.refusal(), answer, "{upstream}");
        }
    }
}

#[tokio::test]
async fn silence_times_out_and_is_blamed_on_the_silent_side() {
    let check = async |pair| {
        let mut rig = Rig::with(pair, "--upstream-timeout 3s", &TO_WEB).await;
        let (mut client, _origin) = rig.begin(get(HOST, "/")).await;
        assert_eq!(client.whole_reply().await.refusal(), (504, "http_response_timeout"));
        drop(client);
        assert!(rig.origin.is_untouched(), "a request that timed out is not sent again");

        let (mut client, mut origin) = rig.begin(post(HOST, "/")).await;
        assert_eq!(client.whole_reply().await.head.status, 408);
        assert!(origin.reader.rest().await.is_err());
        rig.reconnect().await;

        let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
        origin.respond(Head::status(200).with("content-length", "10")).await;
        client.response().await;
        assert!(client.reader.rest().await.is_err());
    };
    futures_util::future::join_all(Pair::plain().map(check)).await;
}

#[tokio::test]
async fn a_stream_has_its_own_longer_limit_on_silence() {
    let check = async |pair| {
        let mut rig = Rig::with(pair, "--upstream-timeout 3s --stream-timeout 7s", &TO_WEB).await;
        let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
        origin.respond(Head::status(200).with("content-type", "text/event-stream")).await;
        client.response().await;
        // The silence is the input.
        tokio::time::sleep(Duration::from_secs(4)).await;
        origin.writer.write("late").await.unwrap();
        client.reader.expect("late").await;
        assert!(client.reader.rest().await.is_err());
    };
    futures_util::future::join_all(Pair::plain().map(check)).await;
}

#[tokio::test]
async fn a_head_may_have_64_kib_and_128_fields_and_no_more() {
    let fields = |count| (1..count).fold(get(HOST, "/"), |head, number| head.with(&format!("x-{number}"), "1"));
    for pair in Pair::all() {
        let mut rig = Rig::new(pair).await;
        rig.forwarded(fields(128)).await;
        rig.forwarded(get(HOST, "/").with("cookie", &"c".repeat(63 << 10))).await;
        for head in [fields(129), get(HOST, "/").with("cookie", &"c".repeat(64 << 10))] {
            assert_eq!(rig.client.fetch(head).await.refusal(), (431, "http_request_error"));
            rig.reconnect().await;
        }
        assert!(rig.origin.is_untouched());
    }
}

#[tokio::test]
async fn the_limits_on_a_head_are_settings_and_need_no_end_of_head() {
    let node = Node::start("--max-head-size 1KiB --max-head-fields 3 --head-timeout 1h").await;
    for head in [format!("GET /{}", "x".repeat(1024)), format!("GET / HTTP/1.1\r\n{}", "a: b\r\n".repeat(4))] {
        assert!(raw(node.address("http"), head).await.starts_with("HTTP/1.1 431 "));
    }
    for other_protocol in [&b"\x16\x03\x01\x02\x00"[..], b"SSH-2.0-OpenSSH\r\n"] {
        assert!(raw(node.address("http"), other_protocol).await.starts_with("HTTP/1.1 400 "));
    }
    assert_contains(
        &raw(node.address("https"), "GET / HTTP/1.1\r\n\r\n").await,
        "plain HTTP was sent to the HTTPS port",
    );
    assert!(
        raw(node.address("http"), "CONNECT a:443 HTTP/1.1\r\nHost: a:443\r\n\r\n").await.starts_with("HTTP/1.1 405 ")
    );
}

#[tokio::test]
async fn a_head_or_a_handshake_has_one_deadline_however_steadily_it_trickles() {
    let node = Node::start("--head-timeout 400ms --idle-timeout 1h").await;
    let trickle = async |flag, start: &[u8]| {
        let (mut read, mut write) = TcpStream::connect(node.address(flag)).await.unwrap().into_split();
        write.write_all(start).await.unwrap();
        tokio::spawn(async move {
            while write.write_all(b"a").await.is_ok() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        });
        let mut answer = Vec::new();
        let _ = soon("the connection to be closed", read.read_to_end(&mut answer)).await;
        String::from_utf8_lossy(&answer).into_owned()
    };
    assert_contains(&trickle("http", b"GET / HTTP/1.1\r\nX: ").await, "HTTP/1.1 408 ");
    assert_contains(&trickle("http", b"GET / HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nX: ").await, "HTTP/1.1 408 ");
    trickle("http", &[PREFACE, b"\0\x30\0\x01\x04\0\0\0\x01"].concat()).await;
    assert_eq!(trickle("https", b"\x16\x03\x01\x30\x00").await, "");
    for flag in ["http", "https"] {
        assert_eq!(raw(node.address(flag), "").await, "");
    }
}

#[tokio::test]
async fn an_idle_connection_is_closed_and_a_busy_one_is_not() {
    let check = async |pair| {
        let mut rig = Rig::with(pair, "--idle-timeout 300ms", &TO_WEB).await;
        let (mut client, origin) = rig.begin(get(HOST, "/")).await;
        // The slow answer is the input.
        tokio::time::sleep(Duration::from_secs(2)).await;
        origin.reply(200, "slow").await;
        assert_eq!(client.whole_reply().await.body, "slow");
        rig.node.metric_becomes("zarpa_connections_open", 0).await;
    };
    futures_util::future::join_all(Pair::all().filter(|pair| pair.origin == H1).map(check)).await;
}

#[tokio::test]
async fn overload_gets_503_and_passes() {
    let mut rig = Rig::with(Pair { client: H2, origin: H1, tls: false }, "--max-requests 2", &TO_WEB).await;
    let held = [rig.begin(get(HOST, "/")).await, rig.begin(get(HOST, "/")).await];
    let reply = rig.node.get(HOST).await;
    assert_eq!((reply.refusal(), reply.head.field("retry-after")), ((503, "connection_limit_reached"), Some("1")));
    for (mut client, origin) in held {
        origin.reply(200, "done").await;
        client.whole_reply().await;
    }
    rig.settled().await;
    rig.forwarded(get(HOST, "/")).await;
}

#[tokio::test]
async fn an_http2_connection_carries_128_streams_at_once() {
    let mut rig = Rig::new(Pair { client: H2, origin: H2, tls: false }).await;
    let mut open = Vec::new();
    for _ in 0..128 {
        open.push(rig.begin(get(HOST, "/")).await);
    }
    let _waiting = rig.client.send(get(HOST, "/waiting")).await;
    // A request on another connection overtakes it.
    let first = std::mem::replace(&mut rig.client, rig.node.client(H2).await);
    assert_eq!(rig.forwarded(get(HOST, "/other")).await.target, "/other");
    open.pop();
    assert_eq!(rig.origin.accept().await.head.target, "/waiting");
    drop(first);
}

#[tokio::test]
async fn a_client_that_cancels_streams_without_end_loses_its_connection() {
    let mut rig = Rig::with(Pair { client: H2, origin: H2, tls: false }, "--max-resets 20", &TO_WEB).await;
    let mut held = Vec::new();
    while let Some(mut client) = rig.client.try_send(get(HOST, "/")).await {
        tokio::select! {
            origin = rig.origin.accept() => held.push(origin),
            None = client.reader.head(false) => break,
        }
        assert!(held.len() < 1000, "resets are not bounded");
    }
    assert!(held.len() >= 20, "closed after only {}", held.len());
    rig.settled().await;
}
