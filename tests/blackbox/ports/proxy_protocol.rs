use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::{Child, Command};

use super::app;
use crate::support::Protocol::H1;
use crate::support::{Client, Cluster, Echo, Node, Origin, eventually, get, loopback, port, route, speak};

const CLIENT: &str = "127.0.0.77";

async fn haproxy(node: &Node, sections: &str, at: (&str, u16)) -> Child {
    node.write(
        "haproxy.cfg",
        format!("defaults\n timeout connect 9s\n timeout client 9s\n timeout server 9s\n{sections}\n"),
    );
    let mut command = Command::new("haproxy");
    let child =
        command.args(["-db", "-f"]).arg(node.path("haproxy.cfg")).stderr(Stdio::null()).kill_on_drop(true).spawn();
    eventually(async || TcpStream::connect(at).await, Result::is_ok).await.unwrap();
    child.expect("haproxy, which `make test` installs")
}

async fn dial(address: &str) -> (Client, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(format!("{CLIENT}:0").parse().unwrap()).unwrap();
    let stream = socket.connect(address.parse().unwrap()).await.unwrap();
    let port = stream.local_addr().unwrap().port();
    (Client::over(Box::new(stream), H1).await, port)
}

fn telling_the_client(origin: Origin) -> Origin {
    origin.serving(|side| async move {
        let client = side.head.field("x-forwarded-for").unwrap().to_owned();
        side.reply(200, &client).await;
    })
}

#[tokio::test]
async fn the_edge_reads_haproxys_headers() {
    let (at, origin) = (loopback(), telling_the_client(Origin::start(H1).await));
    let node = Node::start("--proxy-protocol 127.0.0.1").await;
    node.apply(
        &(origin.app("web") + &route("a.test", "app = 'web'") + &route("b.test", "app = 'web'\ntls = 'internal'")),
    )
    .await;
    let ways = [
        (8001, "http", "send-proxy"),
        (8002, "http", "send-proxy-v2 proxy-v2-options crc32c"),
        (8003, "https", "send-proxy"),
        (8004, "https", "send-proxy-v2"),
    ];
    let sections = ways.map(|(port, flag, how)| {
        format!("listen p{port}\n bind {at}:{port}\n server edge {} {how}\n", node.address(flag))
    });
    let _front = haproxy(&node, &sections.concat(), (&at, 8004)).await;
    for port in [8001, 8002] {
        assert_eq!(dial(&format!("{at}:{port}")).await.0.fetch(get("a.test", "/")).await.body, CLIENT);
    }
    for port in [8003, 8004] {
        let client =
            Client::secure(format!("{at}:{port}").parse().unwrap(), H1, "b.test", &node.ca().await).await.unwrap();
        assert_eq!(client.fetch(get("b.test", "/")).await.head.status, 200);
    }
}

#[tokio::test]
async fn haproxy_reads_the_edges_headers_for_ports_and_for_requests_on_any_node() {
    let (cluster, at, far) = (Cluster::start("", &["--no-ingress"]).await, loopback(), loopback());
    let node = &cluster.nodes[0];
    let section = format!(
        "frontend app\n mode http\n bind {far}:8080 accept-proxy\n http-request return status 200 content-type text/plain lf-string '%ci:%cp %fi:%fp'"
    );
    let _behind = haproxy(node, &section.replace('\'', "\""), (&far, 8080)).await;
    for (version, by) in [("v1", "n1"), ("v2", "n1"), ("v1", "n2"), ("v2", "n2")] {
        let keys = format!("proxy_protocol = '{version}'\nnode = '{by}'\nhealth = {{ path = '/', interval = '50ms' }}");
        let apps = ["tcp", "http"].map(|it| app(it, it, &[&format!("{far}:8080")], &keys));
        node.apply(&(apps.concat() + &port(&format!("{at}:7000"), "tcp") + &route("a.test", "app = 'http'"))).await;
        // Twice, since one client's connection must not carry another's request.
        for address in [format!("{at}:7000"), node.address("http").to_string(), node.address("http").to_string()] {
            let (client, own) = dial(&address).await;
            assert_eq!(client.fetch(get("a.test", "/")).await.body, format!("{CLIENT}:{own} {address}"));
        }
    }
}

#[tokio::test]
async fn a_header_is_required_of_listed_senders_and_believed_of_no_other() {
    let (at, origin, echo) =
        (loopback(), telling_the_client(Origin::start(H1).await), Echo::start("127.0.0.1:0", "").await);
    let node = Node::start("--proxy-protocol 127.0.0.1").await;
    let passed_on = app("db", "tcp", &[&echo.address], "proxy_protocol = 'v1'\ndeny = '192.0.2.66'")
        + &port(&format!("{at}:7000"), "db");
    node.apply(&(origin.app("web") + &passed_on + &route("a.test", "app = 'web'"))).await;
    let (request, edge) = ("GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n", node.address("http"));
    let told = async |header: &str| {
        Some(speak(edge, format!("{header}{request}")).await?.split_once("\r\n\r\n")?.1.to_owned())
    };
    assert_eq!(told("PROXY TCP6 2001:db8::7 2001:db8::1 1 80\r\n").await.unwrap(), "2001:db8::7");
    assert_eq!(told("PROXY UNKNOWN\r\n").await.unwrap(), "127.0.0.1");
    let long = format!("PROXY UNKNOWN {}\r\n", "x".repeat(200));
    for wrong in [
        "",
        "PROXY TCP4 192.0.2.7\r\n",
        "PROXY TCP4 192.0.2.7 192.0.2.1 1 99999\r\n",
        &long,
        "\r\n\r\n\0\r\nQUIT\n1\x11\0\0",
    ] {
        assert_eq!(told(wrong).await, None, "{wrong:?}");
    }
    node.metric_becomes("zarpa_proxy_header_failures_total", 5).await;

    let chained = "PROXY TCP4 192.0.2.7 192.0.2.1 4000 5432\r\nrest";
    assert_eq!(speak((&*at, 7000), chained).await.as_deref(), Some(chained));
    assert_eq!(speak((&*at, 7000), chained.replace(".7 ", ".66 ")).await, None);

    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(format!("{CLIENT}:0").parse().unwrap()).unwrap();
    let mut stranger = socket.connect(edge).await.unwrap();
    stranger.write_all(b"PROXY TCP4 192.0.2.7 192.0.2.1 1 80\r\n").await.unwrap();
    assert_eq!(Client::over(Box::new(stranger), H1).await.fetch(get("a.test", "/")).await.head.status, 400);
}
