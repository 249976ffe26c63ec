//! Limits on connections, and shedding near the limits of descriptors and of memory.

use tokio::io::AsyncReadExt;
use tokio::net::{TcpSocket, TcpStream};

use crate::support::Protocol::{H1, H2};
use crate::support::{Client, Node, Origin, Protocol, Side, assert_contains, eventually, get, post, route, soon};

const STAGE: &str = "zarpa_overload_stage";

async fn client(node: &Node, from: &str, protocol: Protocol) -> Client {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(format!("{from}:0").parse().unwrap()).unwrap();
    Client::over(Box::new(socket.connect(node.address("http")).await.unwrap()), protocol).await
}

async fn status(node: &Node, from: &str, protocol: Protocol) -> u16 {
    client(node, from, protocol).await.fetch(get("a.test", "/")).await.head.status
}

async fn start(mut node: Node, origin: &Origin) -> Node {
    node.launch().await;
    node.apply(&(origin.app("web") + &route("a.test/hold", "app = 'web'") + &route("a.test", "respond = 'hi'"))).await;
    node
}

#[tokio::test]
async fn a_connection_past_either_limit_gets_503_until_another_has_closed() {
    let mut origin = Origin::start(H1).await;
    let node =
        start(Node::new("--max-connections 6 --max-client-connections 2 --trusted-proxies 127.0.0.4"), &origin).await;
    let mut held = Vec::new();
    let mut hold = async |from| {
        let client = client(&node, from, H1).await;
        held.push((client.send(get("a.test", "/hold")).await, origin.accept().await, client));
    };
    for _ in 0..2 {
        hold("127.0.0.2").await;
    }
    assert_eq!([status(&node, "127.0.0.2", H1).await, status(&node, "127.0.0.3", H1).await], [503, 200]);
    node.metric_becomes("zarpa_connections_open", 2).await;
    for _ in 0..4 {
        hold("127.0.0.4").await;
    }
    assert_eq!([status(&node, "127.0.0.3", H1).await, status(&node, "127.0.0.3", H2).await], [503, 503]);
    assert_eq!(node.metric("zarpa_connections_refused_total").await, 3.0);
    held.clear();
    eventually(async || status(&node, "127.0.0.2", H1).await, |status| *status == 200).await;
}

#[tokio::test]
async fn near_its_file_limit_the_edge_sheds_in_stages_and_recovers() {
    let (mut origin, mut node) = (Origin::start(H1).await, Node::new("--threads 1 --trusted-proxies 127.0.0.1"));
    node.launcher = "prlimit --nofile=400".to_owned();
    let node = start(node, &origin).await;
    let mut idle = TcpStream::connect(node.address("http")).await.unwrap();

    // Each request that is let in takes two descriptors, until one gets 503.
    let mut held: Vec<(Side, Side, Client)> = Vec::new();
    let refusal = loop {
        let client = node.client(H1).await;
        let mut request = client.send(get("a.test", "/hold")).await;
        tokio::select! {
            arrived = origin.accept() => held.push((request, arrived, client)),
            head = request.reader.head(false) => break head.unwrap(),
        }
    };
    assert!(refusal.status == 503 && refusal.field("retry-after").is_some() && held.len() > 120, "{refusal:?}");
    assert_eq!(node.metric(STAGE).await, 2.0);
    assert_eq!(tokio::time::timeout(std::time::Duration::from_secs(8), idle.read(&mut [0])).await.unwrap().unwrap(), 0);

    // Requests that never finish their heads are not idle.
    let mut slow = Vec::new();
    while node.metric("zarpa_connections_refused_total").await == 0.0 {
        let Ok(mut stream) = TcpStream::connect(node.address("http")).await else { continue };
        let _ = tokio::io::AsyncWriteExt::write_all(&mut stream, b"GET /").await;
        slow.push(stream);
    }
    assert_eq!(node.metric(STAGE).await, 3.0);
    node.zctl("routes").await.succeeded();
    for (mut request, arrived, _) in held {
        arrived.reply(200, "kept").await;
        assert_eq!(request.whole_reply().await.body, "kept");
    }
    drop(slow);
    node.metric_becomes(STAGE, 0).await;
    assert_eq!(node.get("a.test").await.body, "hi");
    assert_contains(&node.log(), "of its limit of file descriptors");
}

#[tokio::test]
async fn near_its_memory_limit_the_edge_sheds_and_recovers() {
    let (mut origin, node) =
        (Origin::start(H2).await, Node::new("--threads 1 --max-memory 64MiB --trusted-proxies 127.0.0.1"));
    let (node, mut held) = (start(node, &origin).await, Vec::new());
    // Each upload that the origin does not read waits in the edge.
    let refusal = loop {
        assert!(held.len() < 2000, "nothing is shed");
        // Memory may pass a whole stage between two measurements.
        let Some(client) = Client::try_plain(node.address("http"), H2).await else { break None };
        let Some(mut request) = client.try_send(post("a.test", "/hold")).await else { break None };
        tokio::select! {
            arrived = origin.accept() => {
                let _ = soon("room", request.writer.write(vec![0; 500 << 10])).await;
                held.push((request, arrived, client));
            }
            head = request.reader.head(false) => break head,
        }
    };
    assert!(refusal.is_none_or(|head| head.status == 503) && held.len() > 8);
    node.logs("of its limit of memory").await;
    drop(held);
    let stage = async || {
        assert_eq!(node.get("a.test").await.body, "hi");
        node.metric(STAGE).await
    };
    node.metric_becomes("zarpa_connections_open", 0).await;
    eventually(stage, |stage| *stage == 0.0).await;
}
