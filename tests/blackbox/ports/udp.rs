use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::process::Command;

use super::app;
use crate::support::{Cluster, Knot, Network, Node, PATIENCE, ask, datagram_echo, eventually, loopback, port, run};

/// For an answer that may rightly never come.
const A_MOMENT: Duration = Duration::from_millis(200);

async fn client(at: &str) -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket.connect((at, 5300)).await.map(|()| socket).unwrap()
}

#[tokio::test]
async fn datagrams_of_every_size_keep_their_flow_on_this_node_and_through_a_gateway() {
    let (cluster, echo, at) =
        (Cluster::start("", &["--no-ingress"]).await, datagram_echo("127.0.0.1:0", "one").await, loopback());
    for node in ["n1", "n2"] {
        cluster.nodes[0]
            .apply(
                &(app("game", "udp", &[&echo.address], &format!("node = '{node}'"))
                    + &port(&format!("{at}:5300"), "game")),
            )
            .await;
        let (one, other) = (client(&at).await, client(&at).await);
        let flow = ask(&one, "hi", PATIENCE).await[1].clone();
        for size in [0, 1, 1472, 9000, 65_000] {
            assert!(ask(&one, &"x".repeat(size), PATIENCE).await == ["one", &flow, &"x".repeat(size)], "{size}");
        }
        assert_ne!(ask(&other, "hi", PATIENCE).await[1], flow);
    }
}

#[tokio::test]
async fn a_query_to_the_hosts_second_address_is_answered_from_that() {
    let Some(mut network) = Network::new() else { return };
    let upstream = network.own_address();
    let echo = datagram_echo(&format!("{upstream}:0"), "one").await;
    let (host, first) = network.add_host();
    let second = format!("{}.99", first.rsplit_once('.').unwrap().0);
    host.run(&format!("ip address add {second}/32 dev eth0")).unwrap();
    let mut node = Node::new("");
    node.namespace = Some(host.name.clone());
    node.launch().await;
    for listen in ["5300", "0.0.0.0:5300"] {
        node.apply(&(app("dns", "udp", &[&echo.address], "") + &port(listen, "dns"))).await;
        for at in [&second, &first] {
            // It hears only from the address that it has sent to. The answer is larger than the link's packets.
            let socket = UdpSocket::bind((&*upstream, 0)).await.unwrap();
            socket.connect((&**at, 5300)).await.unwrap();
            assert_eq!(ask(&socket, &"x".repeat(3000), PATIENCE).await[0], "one");
        }
    }
}

#[tokio::test]
async fn flows_are_bounded_and_expire() {
    let (echo, at) = (datagram_echo("127.0.0.1:0", "one").await, loopback());
    let node = Node::start("--threads 1 --max-flows 20").await;
    let manifest = |keys| app("dns", "udp", &[&echo.address], keys) + &port(&format!("{at}:5300"), "dns");
    node.apply(&manifest("")).await;
    let steady = client(&at).await;
    let flow = ask(&steady, "", PATIENCE).await[1].clone();
    for _ in 0..100 {
        assert_eq!(ask(&client(&at).await, "", PATIENCE).await[0], "one");
        assert_eq!(ask(&steady, "", PATIENCE).await[1], flow);
    }
    node.metric_becomes("zarpa_udp_flows", 20).await;
    node.apply(&app("dns", "udp", &[&echo.address], "")).await;
    node.metric_becomes("zarpa_udp_flows", 0).await;

    node.apply(&manifest("timeouts.stream = '3s'")).await;
    assert_eq!(ask(&steady, "", PATIENCE).await[0], "one");
    node.metric_becomes("zarpa_udp_flows", 0).await;
    assert_eq!(ask(&steady, "", PATIENCE).await[0], "one");
}

#[tokio::test]
async fn a_flow_leaves_an_upstream_that_has_gone_or_been_replaced() {
    let at = loopback();
    let mut echoes = vec![datagram_echo("127.0.0.1:0", "0").await, datagram_echo("127.0.0.1:0", "1").await];
    let manifest = |upstreams: &[&dyn ToString]| {
        app("game", "udp", upstreams, "health = { interval = '50ms', timeout = '100ms' }")
            + &port(&format!("{at}:5300"), "game")
    };
    let (node, socket) = (Node::serving(&manifest(&[&echoes[0].address, &echoes[1].address])).await, client(&at).await);
    let first = ask(&socket, "", PATIENCE).await.remove(0);
    drop(echoes.remove(first.parse().unwrap()));
    node.metric_becomes("zarpa_upstream_healthy", 1).await;
    eventually(async || ask(&socket, "", A_MOMENT).await, |words| words.first().is_some_and(|name| *name != first))
        .await;

    let next = datagram_echo("127.0.0.1:0", "next").await;
    node.apply(&manifest(&[&next.address])).await;
    eventually(async || ask(&socket, "", PATIENCE).await.remove(0), |name| name == "next").await;
}

#[tokio::test]
async fn a_dns_server_answers_over_udp_and_tcp_on_one_port() {
    let (at, knot) = (loopback(), Knot::start(&loopback(), "www A 192.0.2.7").await);
    let both = ["udp", "tcp"]
        .map(|it| app(it, it, &[&knot.address()], "health.tcp = true") + &port(&format!("{at}:5300"), it));
    let _node = Node::serving(&both.concat()).await;
    for transport in ["+notcp", "+tcp"] {
        let ran =
            run(Command::new("kdig").args([&format!("@{at}"), "-p", "5300", transport, "+short", "www.shop.example"]))
                .await;
        assert_eq!(ran.succeeded().trim(), "192.0.2.7");
    }
}

#[tokio::test]
async fn a_busy_flow_follows_its_port_to_another_app_and_ends_when_its_sender_is_denied() {
    let (at, far, node) = (loopback(), loopback(), Node::start("").await);
    let echoes =
        [datagram_echo(&format!("{far}:5299"), "blue").await, datagram_echo(&format!("{far}:5300"), "green").await];
    let set = async |keys: &str, to: &str, port_keys: &str| {
        let apps = app("blue", "udp", &[&echoes[0].address], keys) + &app("green", "udp", &[&echoes[1].address], "");
        node.apply(&(apps + &port(&format!("{at}:5299-5300"), to) + port_keys)).await;
    };
    let socket = client(&at).await;
    for (keys, to, port_keys, wanted) in [
        ("", "green", "", Some("green")),
        ("", "blue", "", Some("blue")),
        ("", "blue", "keep_port = true", Some("green")),
        ("deny = '127.0.0.1'", "blue", "keep_port = true", None),
    ] {
        set(keys, to, port_keys).await;
        eventually(async || ask(&socket, "", A_MOMENT).await, |words| words.first().map(String::as_str) == wanted)
            .await;
    }
    eventually(
        async || (ask(&socket, "", A_MOMENT).await, node.metric("zarpa_streams_failed_total").await),
        |(_, failed)| *failed > 0.0,
    )
    .await;
}
