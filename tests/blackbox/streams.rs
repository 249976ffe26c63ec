//! Bodies, streams and tunnels: that they flow, in bounded memory, and end as they should.

use std::time::Duration;

use crate::support::Protocol::{H1, H2, H3};
use crate::support::{Head, Pair, Rig, Side, get, post, soon};

const HOST: &str = Rig::HOST;
const PIECE: usize = 100_000;

#[tokio::test]
async fn an_event_stream_gets_its_head_at_once_and_each_event_as_it_comes() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let (mut client, mut origin) = rig.begin(get(HOST, "/").with("accept-encoding", "gzip, br, zstd")).await;
        origin.respond(Head::status(200).with("content-type", "text/event-stream")).await;
        assert_eq!(client.response().await.status, 200);
        for event in ["data: 1\n\n", "data: 2\n\n"] {
            origin.writer.write(event).await.unwrap();
            client.reader.expect(event).await;
        }
        origin.writer.finish("").await;
        assert_eq!(client.reader.rest().await.unwrap(), "");
    }
}

#[tokio::test]
async fn trailers_pass_both_ways_over_http2_and_http3() {
    for pair in Pair::with_http3().filter(|pair| pair.client != H1 && pair.origin == H2) {
        let mut rig = Rig::new(pair).await;
        let (mut client, mut origin) = rig.begin(post(HOST, "/").with("te", "trailers")).await;
        assert_eq!(origin.head.field("te"), Some("trailers"));
        origin.respond(Head::status(200)).await;
        client.response().await;
        for (from, to) in [(&mut client.writer, &mut origin.reader), (&mut origin.writer, &mut client.reader)] {
            from.write("body").await.unwrap();
            from.trailers(&Head::default().with("checksum", "42")).await;
            assert_eq!(to.rest().await.unwrap(), "body");
            assert_eq!(to.trailers().await.unwrap().field("checksum"), Some("42"));
        }
    }
}

#[tokio::test]
async fn a_frame_right_behind_a_101_is_kept_over_thousands_of_upgrades() {
    for pair in Pair::all().filter(|pair| (pair.client, pair.origin) == (H1, H1)) {
        let mut rig = Rig::new(pair).await;
        for _ in 0..if pair.tls { 100 } else { 3000 } {
            let request = get(HOST, "/").with("connection", "keep-alive, Upgrade").with("upgrade", "websocket");
            let (mut client, mut origin) = rig.begin(request).await;
            assert_eq!(
                (origin.head.field("connection"), origin.head.field("upgrade")),
                (Some("Upgrade"), Some("websocket"))
            );
            origin
                .writer
                .raw("HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\nfirst")
                .await
                .unwrap();
            assert_eq!(client.response().await.field("upgrade"), Some("websocket"));
            client.reader.expect("first").await;
            origin.become_tunnel();
            client.become_tunnel();

            // Each side closes its half in turn, and the other half stays open.
            client.writer.finish("ping").await;
            assert_eq!(origin.reader.rest().await.unwrap(), "ping");
            origin.writer.finish("pong").await;
            assert_eq!(client.reader.rest().await.unwrap(), "pong");
            rig.reconnect().await;
        }
        rig.settled().await;
    }
}

#[tokio::test]
async fn a_100_mb_body_is_echoed_while_it_is_sent_in_bounded_memory() {
    const PIECES: usize = 1000;
    let piece: Vec<u8> = (0..PIECE).map(|index| (index % 251) as u8).collect();
    let twice = piece.repeat(2);
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let before = rig.node.peak_memory();
        // Each framing is met once for each pair of protocols.
        let framed = |head: Head| if pair.tls { head } else { head.with("content-length", &(PIECES * PIECE)) };
        let (mut client, mut origin) = rig.begin(framed(post(HOST, "/"))).await;
        origin.respond(framed(Head::status(200))).await;
        client.response().await;
        let send = async {
            for _ in 0..PIECES {
                client.writer.write(&piece).await.unwrap();
            }
            client.writer.finish("").await;
        };
        let echo = async {
            while let Some(data) = soon("the upload", origin.reader.piece()).await.unwrap() {
                origin.writer.write(data).await.unwrap();
            }
            origin.writer.finish("").await;
        };
        let receive = async {
            let mut received = 0;
            while let Some(data) = soon("the echo", client.reader.piece()).await.unwrap() {
                assert!(data[..] == twice[received % PIECE..][..data.len()], "the echo differs after {received} bytes");
                received += data.len();
            }
            received
        };
        assert_eq!(tokio::join!(send, echo, receive).2, PIECES * PIECE);
        assert!(rig.node.peak_memory() < before + 30, "from {before} to {} MiB", rig.node.peak_memory());
    }
}

#[tokio::test]
async fn a_side_that_does_not_read_holds_back_the_other() {
    /// How much is taken before the writer has to wait. Socket buffers hold a few MiB of it.
    async fn taken(side: &mut Side) -> usize {
        let (piece, mut taken) = (vec![0; PIECE], 0);
        while taken < 200 << 20
            && tokio::time::timeout(Duration::from_millis(300), side.writer.write(&piece)).await.is_ok()
        {
            taken += PIECE;
        }
        taken
    }
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let (mut client, mut origin) = rig.begin(post(HOST, "/")).await;
        origin.respond(Head::status(200)).await;
        let (up, down) = tokio::join!(taken(&mut client), taken(&mut origin));
        assert!(up.max(down) < 64 << 20, "{up} bytes up, {down} down");
    }
}

#[tokio::test]
async fn a_client_that_leaves_in_its_upload_ends_the_upstream_request() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        let (mut client, mut origin) = rig.begin(post(HOST, "/")).await;
        client.writer.write("start").await.unwrap();
        origin.reader.expect("start").await;
        if pair.client == H1 {
            client.writer.raw("1f").await.unwrap();
        } else if pair.client == H3 {
            // The client's library ends a dropped stream as if it were whole.
            client.writer.reset(h2::Reason::CANCEL);
        }
        drop(client);
        rig.reconnect().await;
        assert!(origin.reader.rest().await.is_err());
        rig.settled().await;
        rig.node.comes_to_rest().await;
        rig.node.metric_becomes("zarpa_connections_open", 1).await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_its_download_ends_the_upstream_request() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        for flowing in [true, false] {
            let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
            origin.respond(Head::status(200)).await;
            client.response().await;
            drop(client);
            // Elsewhere only the one stream is cancelled.
            if pair.client == H1 {
                rig.reconnect().await;
            }
            if !flowing {
                rig.settled().await;
            }
            soon("the upstream to be cut off", async { while origin.writer.write([0; 1000]).await.is_ok() {} }).await;
            rig.settled().await;
        }
        rig.node.comes_to_rest().await;
        rig.node.metric_becomes("zarpa_connections_open", 1).await;
    }
}

#[tokio::test]
async fn an_upstream_that_dies_in_its_body_never_looks_like_a_clean_end() {
    for pair in Pair::with_http3() {
        let mut rig = Rig::new(pair).await;
        for head in [Head::status(200), Head::status(200).with("content-length", "100")] {
            let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
            origin.respond(head).await;
            origin.writer.write("half").await.unwrap();
            client.response().await;
            client.reader.expect("half").await;
            drop(origin);
            assert!(client.reader.rest().await.is_err());
            rig.reconnect().await;
        }
        assert!(rig.origin.is_untouched(), "a response that has begun is not asked for again");
    }
}

#[tokio::test]
async fn an_http_1_0_client_can_tell_that_its_upstream_died() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let mut rig = Rig::new(Pair { client: H1, origin: H1, tls: false }).await;
    let mut stream = tokio::net::TcpStream::connect(rig.node.address("http")).await.unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\nHost: shop.example.com\r\n\r\n").await.unwrap();
    rig.origin.accept().await.respond(Head::status(200)).await;
    let ended = soon("the end", stream.read_to_end(&mut Vec::new())).await;
    assert_eq!(ended.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn a_response_that_ends_with_its_connection_arrives_whole() {
    for pair in Pair::with_http3().filter(|pair| pair.origin == H1) {
        let mut rig = Rig::new(pair).await;
        let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
        origin.become_tunnel();
        origin.writer.finish("HTTP/1.0 200 OK\r\n\r\nall of it").await;
        assert_eq!(client.whole_reply().await.body, "all of it");
        drop(client);

        // TLS can tell such an end from a cut.
        if pair.tls {
            let (mut client, mut origin) = rig.begin(get(HOST, "/")).await;
            origin.become_tunnel();
            origin.writer.write("HTTP/1.0 200 OK\r\n\r\nhalf").await.unwrap();
            client.response().await;
            drop(origin);
            assert!(client.reader.rest().await.is_err());
        }
    }
}
