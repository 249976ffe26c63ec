//! Heads and framing that have broken other proxies.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::Protocol::{H1, H2};
use crate::support::{Head, Node, Origin, Pair, Rig, assert_contains, get, post, raw, route, soon};

const HOST: &str = Rig::HOST;

#[tokio::test]
async fn split_cookies_are_joined() {
    for pair in Pair::with_http3().filter(|pair| pair.client != H1) {
        let request = get(HOST, "/").with("cookie", "a=1").with("cookie", "b=2");
        assert_eq!(Rig::new(pair).await.forwarded(request).await.all("cookie"), ["a=1; b=2"]);
    }
}

#[tokio::test]
async fn repeated_response_fields_stay_apart_and_in_order() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
        origin
            .respond(Head::status(204).with("set-cookie", "a=1").with("x", "").with("set-cookie", "b=2").without_body())
            .await;
        let head = client.response().await;
        assert_eq!((head.all("set-cookie"), head.field("x")), (vec!["a=1", "b=2"], Some("")));
        assert!(head.field("date").is_some() && !head.has_body);
    }
}

fn expecting() -> Head {
    post(HOST, "/").with("expect", "100-continue").with("content-length", "4")
}

#[tokio::test]
async fn an_expectation_gets_one_100_whatever_the_upstream_does() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        for (early, late) in [(1, 0), (2, 0), (0, 0), (0, 1)] {
            let (mut client, mut origin) = rig.begin(expecting()).await;
            for _ in 0..early {
                origin.respond(Head::status(100)).await;
            }
            assert_eq!(client.response().await.status, 100);
            for _ in 0..late {
                origin.respond(Head::status(100)).await;
            }
            client.writer.finish("body").await;
            assert_eq!(origin.reader.rest().await.unwrap(), "body");
            origin.reply(201, "made").await;
            let reply = client.whole_reply().await;
            assert_eq!((reply.head.status, reply.head.field("connection")), (201, None));
        }
    }
}

#[tokio::test]
async fn an_early_refusal_reaches_a_client_that_expects_100() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let (mut client, origin) = rig.begin(expecting()).await;
        origin.reply(401, "who?").await;
        let mut head = client.response().await;
        // The edge's own 100 may come first on a machine that is very busy.
        if head.status == 100 {
            head = client.response().await;
        }
        assert_eq!((head.status, client.reader.rest().await.unwrap().as_str()), (401, "who?"));
        assert_eq!(head.field("connection"), (pair.client == H1).then_some("close"));
        rig.settled().await;
    }
}

#[tokio::test]
async fn an_early_refusal_reaches_a_client_that_sends_everything_before_it_reads() {
    for pair in Pair::all().filter(|pair| pair.client == H1) {
        let mut rig = Rig::new(pair).await;
        let (mut client, origin) = rig.begin(post(HOST, "/").with("content-length", &(16 << 20))).await;
        let (sent, ()) = tokio::join!(client.writer.write(vec![0; 16 << 20]), origin.reply(413, "too much"));
        assert_eq!((sent, client.whole_reply().await.head.status), (Ok(()), 413));
    }
}

#[tokio::test]
async fn early_hints_arrive_before_the_final_answer_exists() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
        for link in ["</a.css>; rel=preload", "</b.js>; rel=preload"] {
            origin.respond(Head::status(103).with("link", link)).await;
            let hint = client.response().await;
            assert_eq!((hint.status, hint.field("link")), (103, Some(link)));
        }
        origin.reply(200, "page").await;
        assert_eq!(client.whole_reply().await.body, "page");
    }
}

#[tokio::test]
async fn a_bodyless_request_gets_no_transfer_encoding() {
    for pair in Pair::with_http3().filter(|pair| pair.client != H1) {
        let mut rig = Rig::new(pair).await;
        let head = rig.forwarded(get(HOST, "/")).await;
        assert_eq!((head.has_body, head.field("transfer-encoding"), head.field("content-length")), (false, None, None));

        // The stream ends in an empty frame of its own.
        let mut client = rig.client.send(Head { has_body: true, ..get(HOST, "/") }).await;
        client.writer.finish("").await;
        let head = rig.origin.accept().await.head;
        assert_eq!((head.has_body, head.field("transfer-encoding")), (false, None));
    }
}

#[tokio::test]
async fn responses_without_a_body_keep_their_length_and_the_connection() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        for (method, status) in [("HEAD", 200), ("GET", 304), ("GET", 200)] {
            let length = if (method, status) == ("GET", 200) { "0" } else { "1234" };
            let (mut client, mut origin) = rig.begin(Head { method: method.into(), ..get(HOST, "/") }).await;
            origin.respond(Head::status(status).with("content-length", length).without_body()).await;
            let reply = client.whole_reply().await;
            assert_eq!(
                (reply.head.status, reply.head.field("content-length"), &*reply.body),
                (status, Some(length), "")
            );
        }
        assert_eq!(rig.origin.connections(), 1);
    }
}

#[tokio::test]
async fn hop_by_hop_fields_are_removed_both_ways() {
    const HOPS: [&str; 6] = ["connection", "keep-alive", "x-hop", "proxy-authorization", "proxy-connection", "upgrade"];
    let hops = |head: Head| {
        HOPS[1..]
            .iter()
            .fold(head, |head, name| head.with(name, "h2c"))
            .with("connection", "X-Hop, upgrade, X-Forwarded-For")
    };
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let (request, response) = (get(HOST, "/").with("x-end", "1"), Head::status(200).with("x-end", "1"));
        let (mut client, mut origin) = rig.begin(if pair.client == H1 { hops(request) } else { request }).await;
        origin.respond(if pair.origin == H1 { hops(response) } else { response }).await;
        for head in [&origin.head, &client.response().await] {
            assert_eq!((HOPS.map(|name| head.field(name)), head.field("x-end")), ([None; 6], Some("1")));
        }
        assert_eq!(origin.head.field("x-forwarded-for"), Some("127.0.0.1"));
    }
}

#[tokio::test]
async fn claims_of_provenance_count_only_from_a_trusted_proxy() {
    let claims = [
        ("x-forwarded-for", "203.0.113.9"),
        ("x-forwarded-proto", "gopher"),
        ("x-forwarded-host", "evil.test"),
        ("x-request-id", "chosen"),
        ("forwarded", "for=203.0.113.9"),
        ("x-real-ip", "203.0.113.9"),
        ("x_forwarded_for", "203.0.113.9"),
    ];
    let request = claims.iter().fold(get(HOST, "/"), |head, (name, value)| head.with(name, value));
    for pair in Pair::with_http3() {
        let mut rig = Rig::with(pair, "--trusted-proxies 10.0.0.0/8", &[(HOST, "app = 'web'")]).await;
        let (head, again) = (rig.forwarded(request.clone()).await, rig.forwarded(request.clone()).await);
        let id = head.field("x-request-id");
        assert!(id.unwrap().len() == 32 && id != again.field("x-request-id"));
        let scheme = if pair.tls { "https" } else { "http" };
        assert_eq!(
            claims.map(|(name, _)| head.field(name)),
            [Some("127.0.0.1"), Some(scheme), Some(HOST), id, None, None, None]
        );

        let mut rig = Rig::with(pair, "--trusted-proxies 10.0.0.0/8,127.0.0.1", &[(HOST, "app = 'web'")]).await;
        let head = rig.forwarded(request.clone()).await;
        assert_eq!(head.field("x-forwarded-for"), Some("203.0.113.9, 127.0.0.1"));
        claims[1..].iter().for_each(|(name, value)| assert_eq!(head.field(name), Some(*value)));
    }
}

#[tokio::test]
async fn an_ambiguous_request_gets_400_and_a_closed_connection() {
    for pair in Pair::plain().filter(|pair| pair.client == H1) {
        let rig = Rig::new(pair).await;
        for head in [
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nContent-Length: 5\r\nTransfer-Encoding: chunked",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nTransfer-Encoding: chunked\r\ncontent-length: 5",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nContent-Length: 5\r\nContent-Length: 6",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nContent-Length: 5, 6",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nContent-Length: +5",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nContent-Length: 99999999999999999999",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nContent-Length : 5",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nTransfer-Encoding: gzip, chunked",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
            "POST / HTTP/1.1\r\nHost: shop.example.com\r\nX: a\r\n Transfer-Encoding: chunked",
            "POST / HTTP/1.0\r\nHost: shop.example.com\r\nTransfer-Encoding: chunked",
            "GET / HTTP/1.1",
            "GET / HTTP/1.0",
            "GET / HTTP/1.1\r\nHost:",
            "GET / HTTP/1.1\r\nHost: shop.example.com\r\nHost: shop.example.com",
            "GET / HTTP/1.1\r\nHost: shop.example.com/x",
            "GET / HTTP/1.1\r\nHost: user@shop.example.com",
            "GET /a b HTTP/1.1\r\nHost: shop.example.com",
            "GET x HTTP/1.1\r\nHost: shop.example.com",
        ] {
            let smuggled = "0\r\n\r\nGET /smuggled HTTP/1.1\r\nHost: shop.example.com\r\n\r\n";
            let answer = raw(rig.node.address("http"), format!("{head}\r\n\r\n{smuggled}")).await;
            assert!(
                answer.starts_with("HTTP/1.1 400 ") && answer.matches("HTTP/1.1 ").count() == 1,
                "{head}\n{answer}"
            );
            assert_contains(&answer, "Proxy-Status: zarpa; error=http_request_error");
        }
        assert_eq!(rig.origin.connections(), 0);
    }
}

#[tokio::test]
async fn a_chunk_size_that_proxies_read_differently_gets_400() {
    let rig = Rig::new(Pair { client: H1, origin: H1, tls: false }).await;
    for body in ["\r\n\r\n", ";x\r\n\r\n", "2;\nxx\r\nab\r\n0\r\n\r\n", "2\nab\r\n0\r\n\r\n", "fffffffffffffffff\r\n"] {
        let request = format!("POST / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n{body}");
        assert!(raw(rig.node.address("http"), request).await.starts_with("HTTP/1.1 400 "), "{body:?}");
    }
}

#[tokio::test]
async fn an_http2_body_that_differs_from_its_length_never_arrives_whole() {
    for pair in Pair::with_http3().filter(|pair| pair.client != H1) {
        let mut rig = Rig::new(pair).await;
        for body in ["ab", "abcdGET /smuggled HTTP/1.1\r\n\r\n"] {
            let (mut client, mut origin) = rig.begin(post(HOST, "/").with("content-length", "4")).await;
            client.writer.finish(body).await;
            assert!(origin.reader.rest().await.is_err());
        }
        let mut client = rig.client.send(post(HOST, "/").with("content-length", "4").with("content-length", "5")).await;
        assert!(client.reader.head(false).await.is_none_or(|head| head.status == 400));
        assert!(rig.origin.is_untouched());
    }
}

#[tokio::test]
async fn a_malformed_reply_gets_502() {
    for pair in Pair::with_http3().filter(|pair| pair.origin == H1) {
        let mut rig = Rig::new(pair).await;
        for reply in [
            "SSH-2.0-OpenSSH_9.2\r\n",
            "HTTP/1.1 20 Short\r\n\r\n",
            "HTTP/1.1 200 OK\r\nBad Name: x\r\n\r\n",
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
            "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            "HTTP/1.1 101 Unasked\r\nUpgrade: websocket\r\n\r\n",
            &format!("HTTP/1.1 200 OK\r\nX: {}", "x".repeat(300 << 10)),
        ] {
            let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
            let _ = origin.writer.raw(reply).await;
            assert_eq!(client.whole_reply().await.refusal(), (502, "http_protocol_error"), "{reply:.60}");
        }
    }
}

#[tokio::test]
async fn an_upstream_that_closes_idle_connections_fails_no_post_and_gets_none_twice() {
    const IDLE: Duration = Duration::from_millis(200);
    let race = async |pair: Pair| {
        let mut origin = Origin::impatient(pair.origin, IDLE).await;
        let node = Node::start("").await;
        let connection = node.serve_web(&origin.app("web"), pair).await;
        // The pause is the input here: it sweeps across the moment at which the upstream closes.
        for step in 0..40 {
            let mut client = connection.send(post(HOST, "/")).await;
            client.writer.finish(step.to_string()).await;
            let mut request = origin.accept().await;
            assert_eq!(request.reader.rest().await.unwrap(), step.to_string());
            request.reply(200, "ok").await;
            assert_eq!(client.whole_reply().await.head.status, 200);
            tokio::time::sleep(IDLE - Duration::from_millis(3) + step * Duration::from_micros(100)).await;
        }
        assert!(origin.is_untouched() && origin.connections() > 1);
    };
    futures_util::future::join_all(Pair::brief().map(race)).await;
}

#[tokio::test]
async fn pipelined_requests_are_answered_in_order() {
    let origin = Origin::start(H1).await.serving(|mut side| async move {
        let said = format!("<{} {}>", side.head.target, side.reader.rest().await.unwrap());
        side.reply(200, &said).await;
    });
    let node = Node::serving(&(origin.app("web") + &route("*", "app = 'web'"))).await;
    let requests = "GET /1 HTTP/1.1\r\nHost: a\r\n\r\n\
        POST /2 HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\na\r\n1\r\nb\r\n0\r\nTrailer-Field: t\r\n\r\n\
        POST /3 HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\ncd\r\n\
        GET /4 HTTP/1.1\nHost: a\nConnection: close\n\n";
    for piece in [requests.len(), 7, 1] {
        let mut stream = TcpStream::connect(node.address("http")).await.unwrap();
        stream.set_nodelay(true).unwrap();
        for bytes in requests.as_bytes().chunks(piece) {
            stream.write_all(bytes).await.unwrap();
            tokio::task::yield_now().await;
        }
        let mut answers = String::new();
        soon("four answers", stream.read_to_string(&mut answers)).await.unwrap();
        let bodies: Vec<_> = answers.split('<').skip(1).filter_map(|rest| rest.split('>').next()).collect();
        assert_eq!(bodies, ["/1 ", "/2 ab", "/3 cd", "/4 "]);
    }
    assert_eq!(node.metric("zarpa_requests_aborted_total").await, 0.0);
}

#[tokio::test]
async fn an_http_1_0_client_gets_no_chunks_and_no_hints() {
    for pair in Pair::plain().filter(|pair| pair.client == H1) {
        let mut rig = Rig::new(pair).await;
        let request = "GET / HTTP/1.0\r\nHost: shop.example.com\r\nConnection: keep-alive\r\n\r\n";
        let answers = tokio::spawn(raw(rig.node.address("http"), request.repeat(2)));
        rig.origin.accept().await.reply(200, "known").await;
        let mut origin = rig.origin.accept().await;
        origin.respond(Head::status(103)).await;
        origin.respond(Head::status(200)).await;
        origin.writer.finish("streamed").await;

        let answers = answers.await.unwrap();
        let (first, second) = answers.split_once("known").unwrap();
        assert_contains(first, "Connection: keep-alive");
        assert!(
            second.starts_with("HTTP/1.1 200") && second.ends_with("Connection: close\r\n\r\nstreamed"),
            "{second}"
        );
    }
}

#[tokio::test]
async fn a_client_that_half_closes_still_gets_its_answer() {
    let origin = Origin::start(H1).await.saying("hello");
    let node = Node::serving(&(origin.app("web") + &route("*", "app = 'web'"))).await;
    let mut stream = TcpStream::connect(node.address("http")).await.unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").await.unwrap();
    stream.shutdown().await.unwrap();
    let mut answer = String::new();
    soon("the answer", stream.read_to_string(&mut answer)).await.unwrap();
    assert!(answer.ends_with("hello"), "{answer}");
}

#[tokio::test]
async fn mangled_messages_panic_nothing() {
    fn mangle(rng: &mut fastrand::Rng, text: &str) -> Vec<u8> {
        let mut bytes = text.as_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            match rng.u8(..4) {
                0 => bytes[at] = rng.u8(..),
                1 => bytes.insert(at, rng.choice(*b"\r\n \t:;,%/.0f#*\0\x7f\xff").unwrap()),
                2 => drop(bytes.remove(at)),
                _ => bytes.extend_from_within(at..),
            }
        }
        bytes
    }
    const REQUEST: &str =
        "POST /p/a/%2e./b?c HTTP/1.1\r\nHost: a:1\r\nTransfer-Encoding: chunked\r\n\r\n2;e\r\nab\r\n0\r\nT: t\r\n\r\n";
    const REPLY: &str = "HTTP/1.1 103 H\r\n\r\nHTTP/1.1 200 OK\r\nX: y\r\n z\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nT: t\r\n\r\n";

    let mut mangler = Origin::start(H1).await;
    let (h1, h2) = (Origin::start(H1).await.saying("hi"), Origin::start(H2).await.saying("hi"));
    let routes =
        route("*", "split = { h1 = 1, h2 = 1 }") + &route("*/p", "split = { h1 = 1, h2 = 1 }\nstrip_prefix = true");
    let node = Node::start("--access-log access.log").await;
    node.apply(
        &[h1.app("h1"), h2.app("h2"), mangler.app("m"), routes, route("m", "app = 'm'"), route("ok", "respond = 200")]
            .concat(),
    )
    .await;
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..1500 {
        let mut stream = TcpStream::connect(node.address("http")).await.unwrap();
        stream.write_all(&mangle(&mut rng, REQUEST)).await.unwrap();
        let _ = stream.shutdown().await;
        let _ = soon("the connection to end", stream.read_to_end(&mut Vec::new())).await;

        if round % 3 == 0 {
            let connection = node.client([H1, H2][round % 2]).await;
            let mut client = connection.send(get("m", "/")).await;
            let reply = mangle(&mut rng, REPLY);
            let answer = async {
                let mut origin = mangler.accept().await;
                origin.become_tunnel();
                origin.writer.finish(reply).await;
            };
            let _ = tokio::join!(answer, client.reader.any_reply());
        }
    }
    assert_eq!(node.get("ok").await.head.status, 200);
}
