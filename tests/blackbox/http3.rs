//! What HTTP/3 has of its own, and WebSocket over HTTP/2. The rest is tested with the other versions.

use std::net::UdpSocket;

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::Protocol::{H1, H2, H3};
use crate::support::{Authority, Client, Head, Node, Pair, Rig, eventually, get, post, route, soon};

const PAIR: Pair = Pair { client: H3, origin: H1, tls: true };

#[tokio::test]
async fn it_is_offered_over_tls_unless_it_is_off_or_a_client_certificate_is_wanted() {
    let mut node = Node::start("").await;
    node.write("ca.pem", Authority::new().pem());
    let routes = [("a.test", "'internal'"), ("b.test", "'internal'\nclient_certs = 'ca.pem'"), ("c.test", "'off'")];
    node.apply(&routes.map(|(host, tls)| route(host, &format!("respond = 'hi'\ntls = {tls}"))).concat()).await;
    let fetch =
        async |node: &Node, protocol, host| node.secure_client(protocol, host).await.fetch(get(host, "/")).await.head;
    let offer = format!("h3=\":{}\"; ma=86400", node.address("https").port());
    for protocol in [H1, H2] {
        assert_eq!(fetch(&node, protocol, "a.test").await.field("alt-svc"), Some(&*offer));
        assert_eq!(fetch(&node, protocol, "b.test").await.field("alt-svc"), None);
    }
    assert_eq!(node.get("c.test").await.head.field("alt-svc"), None);
    assert_eq!([fetch(&node, H3, "a.test").await.status, fetch(&node, H3, "b.test").await.status], [200, 421]);

    node.kill();
    node.flags.push("--http3=off".to_owned());
    node.launch().await;
    assert_eq!(fetch(&node, H2, "a.test").await.field("alt-svc"), None);
}

#[tokio::test]
async fn connections_on_every_thread_survive_their_clients_change_of_address() {
    let mut rig = Rig::with(PAIR, "--threads 3", &[(Rig::HOST, "app = 'web'")]).await;
    let ca = rig.node.ca().await;
    let clients = join_all((0..100).map(|_| Client::secure(rig.node.address("https"), H3, Rig::HOST, &ca))).await;
    for thread in 0..3 {
        assert!(rig.node.metric(&format!("zarpa_connections_open{{thread=\"{thread}\"}}")).await > 0.0);
    }
    for client in clients.into_iter().take(12) {
        rig.client = client.unwrap();
        let (mut client, mut origin) = rig.begin(post(Rig::HOST, "/")).await;
        rig.client.quic().endpoint.rebind(UdpSocket::bind("127.0.0.9:0").unwrap()).unwrap();
        client.writer.finish("moved").await;
        assert_eq!(origin.reader.rest().await.unwrap(), "moved");
        origin.reply(200, "seen").await;
        assert_eq!(client.whole_reply().await.body, "seen");
        assert_eq!(rig.forwarded(get(Rig::HOST, "/")).await.field("x-forwarded-for"), Some("127.0.0.1"));
    }
}

#[tokio::test]
async fn under_a_flood_of_handshakes_a_client_must_prove_its_address() {
    let rig = Rig::with(PAIR, "--threads 1", &[(Rig::HOST, "respond = 'hi'")]).await;
    let (ca, tap) = (rig.node.ca().await, tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap());
    // Each client's first packets go by way of a socket that passes nothing back.
    let flood = join_all((0..80).map(|_| Client::secure(tap.local_addr().unwrap(), H3, Rig::HOST, &ca)));
    let retried = async {
        let mut packet = [0; 2048];
        loop {
            let (length, from) = tap.recv_from(&mut packet).await.unwrap();
            if from != rig.node.address("https") {
                tap.send_to(&packet[..length], rig.node.address("https")).await.unwrap();
            } else if packet[0] & 0xb0 == 0xb0 {
                return;
            }
        }
    };
    tokio::select! {
        () = soon("a Retry packet", retried) => {}
        _ = flood => panic!("the handshakes have ended"),
    }
    assert_eq!(rig.node.secure_client(H3, Rig::HOST).await.fetch(get(Rig::HOST, "/")).await.body, "hi");
}

#[tokio::test]
async fn a_body_of_another_length_than_declared_is_refused() {
    for body in ["four", "six..."] {
        let mut rig = Rig::new(PAIR).await;
        let (mut client, mut origin) = rig.begin(post(Rig::HOST, "/").with("content-length", "5")).await;
        client.writer.finish(body).await;
        assert_eq!(client.whole_reply().await.head.status, 400);
        assert!(origin.reader.rest().await.is_err());
    }
}

#[tokio::test]
async fn a_drain_finishes_open_requests_and_closes_the_connection() {
    let mut rig = Rig::new(PAIR).await;
    let (mut client, origin) = rig.begin(get(Rig::HOST, "/")).await;
    rig.node.signal(Signal::TERM);
    eventually(async || rig.node.admin("/readyz").await.body, |body| body == "draining\n").await;
    let body = "x".repeat(3 << 20);
    assert!(tokio::join!(origin.reply(200, &body), client.whole_reply()).1.body == body);
    soon("the connection to close", rig.client.quic().connection.closed()).await;
    assert!(rig.node.exited().await.success());
}

#[tokio::test]
async fn a_websocket_over_http2_reaches_the_upstream_as_an_upgrade() {
    for pair in Pair::all().filter(|pair| (pair.client, pair.origin) == (H2, H1)) {
        let mut rig = Rig::new(pair).await;
        // The client has the edge's settings once it has an answer.
        rig.forwarded(get(Rig::HOST, "/")).await;
        let connect = Head { method: "CONNECT".into(), protocol: Some("websocket"), ..post(Rig::HOST, "/chat") };
        let (mut client, mut origin) = rig.begin(connect.clone().with("sec-websocket-version", "13")).await;
        let told = ["upgrade", "connection", "sec-websocket-version"].map(|name| origin.head.field(name).unwrap());
        assert_eq!((&*origin.head.method, told), ("GET", ["websocket", "Upgrade", "13"]));
        assert_eq!(origin.head.field("sec-websocket-key").unwrap().len(), 24);
        origin.respond(Head::status(101).with("upgrade", "websocket").with("connection", "upgrade")).await;
        origin.become_tunnel();
        assert_eq!(client.response().await.status, 200);
        client.writer.finish("ping").await;
        assert_eq!(origin.reader.rest().await.unwrap(), "ping");
        origin.writer.finish("pong").await;
        assert_eq!(client.reader.rest().await.unwrap(), "pong");

        let (mut client, origin) = rig.begin(connect).await;
        origin.reply(200, "a page").await;
        assert_eq!(client.response().await.status, 502);
    }
}
