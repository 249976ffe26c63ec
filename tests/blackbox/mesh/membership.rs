//! Who is on the mesh: nodes that come, go, restart, stay off it, and can't get on.

use super::Place::{Nat, Public};
use super::{Land, PORT, block};
use crate::support::namespace::within;
use crate::support::{Origin, Protocol, assert_contains, eventually, get, is_alive};

#[tokio::test]
async fn it_starts_with_the_second_node_and_a_removed_one_is_cut_off() {
    let Some(mut land) = Land::start(&[]).await else { return };
    assert_contains(&land.nodes[0].zctl("mesh").await.succeeded(), "a second node");
    assert_eq!(land.host(0).run(&format!("ss -Hlun sport != {}", land.nodes[0].address("https").port())).unwrap(), "");
    for _ in 0..2 {
        land.prepare(Public, "").await.launch().await;
    }
    land.joined_by(1, 2, "udp").await;
    land.joined_by(0, 2, "udp").await;
    let (mut pipe, address) = (land.pipe(0, 1).await, land.on_mesh(2, 1, PORT).await.ip());
    let ping = || land.host(2).run(&format!("ping -c 1 -W 1 {address}"));
    ping().unwrap();

    land.nodes[0].zctl("nodes rm n3").await.succeeded();
    eventually(async || land.peer(1, 2).await, serde_json::Value::is_null).await;
    assert!(ping().is_err());
    // It knows of no change, and tries every path and every relay that it has.
    eventually(async || land.peer(2, 1).await, |peer| peer["path"] == "none").await;
    land.nodes[2].zctl("mesh ping n2 -c 1").await.refused(&["does not answer"]);
    let relayed = land.nodes[0].metric("zarpa_mesh_relayed_bytes_total").await;
    land.nodes[2].kill();
    land.nodes[2].launch().await;
    assert!(land.host(2).run(&format!("ping -c 1 -w 2 {address}")).is_err());
    assert_eq!(land.nodes[0].metric("zarpa_mesh_relayed_bytes_total").await, relayed);
    pipe.passes_a_megabyte().await;
}

#[tokio::test]
async fn peers_behind_nat_find_each_other_after_a_restart_with_control_down() {
    let Some(mut land) = Land::start(&[Nat, Nat]).await else { return };
    let _app = land.greeter(2).await;
    land.joined_by(1, 2, "udp").await;
    for (index, other) in [(1, 3), (2, 2)] {
        let remembered =
            async || std::fs::read_to_string(land.nodes[index].path("data/mesh.paths")).unwrap_or_default();
        eventually(remembered, |paths| paths.contains(&format!("{}:", land.network.address(other)))).await;
    }
    land.nodes[0].kill();
    land.is_greeted(1, 2).await;
    for restarted in [&[1][..], &[2], &[1, 2]] {
        restarted.iter().for_each(|index| land.nodes[*index].kill());
        for index in restarted {
            land.nodes[*index].launch().await;
        }
        land.is_greeted(1, 2).await;
        land.joined_by(1, 2, "udp").await;
    }
}

#[tokio::test]
async fn a_node_that_has_lost_its_key_or_left_the_mesh_is_still_served() {
    let Some(mut land) = Land::start(&[Public]).await else { return };
    let _app = land.greeter(1).await;
    land.joined_by(0, 1, "udp").await;
    land.nodes[1].stop();
    land.nodes[1].write("data/mesh.key", "damaged");
    land.nodes[1].launch().await;
    land.joined_by(1, 0, "udp").await;
    land.is_greeted(0, 1).await;

    land.nodes[1].stop();
    land.nodes[1].flags.push("--mesh=off".to_owned());
    land.nodes[1].launch().await;
    eventually(async || land.peer(0, 1).await, |peer| peer["mesh_ip"].is_null()).await;
    assert_eq!(land.nodes[0].get("n2.test").await.body, "hello");
    assert_contains(&land.nodes[1].zctl("mesh").await.succeeded(), "--mesh off");
    land.nodes[0].zctl("mesh ping n2").await.refused(&["is not on the mesh"]);
}

#[tokio::test]
async fn without_the_right_to_a_device_a_node_names_the_fix_and_sends_no_plaintext() {
    let Some(mut land) = Land::start(&[]).await else { return };
    let node = land.prepare(Public, "").await;
    node.launcher = "setpriv --bounding-set -net_admin".to_owned();
    node.launch().await;
    node.logs("CAP_NET_ADMIN").await;
    node.zctl("mesh").await.refused(&["may not make a TUN device", "CAP_NET_ADMIN", "--mesh off"]);
    assert_eq!(node.metric("zarpa_mesh_up").await, 0.0);
    eventually(async || land.nodes[0].zctl("nodes").await.succeeded(), |table| table.contains("CAP_NET_ADMIN")).await;

    let app = Origin::within(&land.host(1).name, "127.0.0.1").saying("a secret answer");
    land.publish(1, &app).await;
    let capture = super::wire::Capture::start(&land);
    assert_eq!(land.nodes[0].get("n2.test").await.body, "a secret answer");
    assert!(!capture.end(&land).await.holds(b"secret answer"));
}

#[tokio::test]
async fn a_range_that_clashes_or_a_port_in_use_is_named_and_mended_without_a_restart() {
    let Some(mut land) = Land::start(&[]).await else { return };
    land.prepare(Public, "").await;
    land.host(1).run("ip route add 10.207.8.0/24 dev eth0").unwrap();
    let squatter = within(&land.host(1).name, || std::net::UdpSocket::bind(("0.0.0.0", PORT))).unwrap();
    land.nodes[1].launch().await;
    let (first, second) = (&land.nodes[0], &land.nodes[1]);
    second.logs("clashes").await;
    second
        .zctl("mesh")
        .await
        .refused(&["10.207.0.0/16 clashes with the route to 10.207.8.0/24 on eth0", "zctl mesh range"]);

    for (range, why) in [
        ("10.99", "is not a range"),
        ("8.8.0.0/16", "choose private"),
        ("198.18.0.0/15", "address of node n1"),
        ("10.0.0.0/30", "/29"),
    ] {
        first.zctl(&format!("mesh range {range}")).await.refused(&[why]);
    }
    first.zctl("mesh range 10.99.0.0/24").await.succeeded();
    second.zctl("mesh").await.refused(&["can't listen on [::]:51820", "another --mesh"]);
    drop(squatter);
    let _app = land.greeter(1).await;
    eventually(async || second.zctl("mesh").await, |ran| ran.code == Some(0)).await;
    land.joined_by(0, 1, "udp").await;
    assert!(land.on_mesh(0, 1, 0).await.to_string().starts_with("10.99.0."));
    land.is_greeted(0, 1).await;
}

#[tokio::test]
async fn while_the_device_is_gone_nothing_for_the_mesh_takes_the_default_route() {
    let Some(mut land) = Land::start(&[Public]).await else { return };
    land.joined_by(1, 0, "udp").await;
    let peer = land.on_mesh(1, 0, 0).await.ip();
    land.host(1).run(&format!("ip route add default via {}", land.network.address(1))).unwrap();
    let route =
        |land: &Land| land.host(1).run(&format!("ip route get {peer}")).unwrap_or_else(|error| error.to_string());

    land.host(1).run("ip link set zarpa0 down").unwrap();
    assert!(!route(&land).contains("eth0"));
    land.nodes[1].logs("has taken its device down").await;
    eventually(async || route(&land), |route| route.contains("zarpa0")).await;
    land.pipe(1, 0).await.passes_a_megabyte().await;

    land.nodes[1].kill();
    eventually(async || route(&land), |route| route.contains("No route to host")).await;
    land.nodes[1].flags.push("--mesh=off".to_owned());
    land.nodes[1].launch().await;
    assert_contains(&route(&land), "eth0");
}

#[tokio::test]
async fn a_hosts_firewall_is_opened_for_the_gateway_or_else_gone_round() {
    let Some(mut land) = Land::start(&[]).await else { return };
    land.prepare(Public, "").await;
    let firewall = "iptables -P INPUT DROP
        iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
        iptables -A INPUT -i lo -j ACCEPT
        iptables -A INPUT -p tcp --dport 7443 -j ACCEPT";
    land.host(1).run(firewall).unwrap();
    let rules = land.host(1).run("iptables -S").unwrap();
    land.nodes[1].launch().await;
    land.joined_by(0, 1, "udp").await;
    let _app = land.greeter(1).await;
    land.is_greeted(0, 1).await;
    land.nodes[1].stop();
    assert_eq!(land.host(1).run("iptables -S").unwrap(), rules);
    assert!(!land.nodes[0].log().contains("firewall"));

    block(land.host(1), "input", "iifname zarpa0");
    land.nodes[1].launch().await;
    assert_eq!(land.nodes[0].get("n2.test").await.body, "hello");
    land.nodes[0].logs("does a firewall drop it?").await;
}

#[tokio::test]
async fn a_request_to_a_node_that_crashes_ends_long_before_its_timeout() {
    let Some(mut land) = Land::start(&[Nat]).await else { return };
    let mut origin = Origin::within(&land.host(1).name, "127.0.0.1");
    land.publish(1, &origin).await;
    let mut request = land.nodes[0].client(Protocol::H1).await.send(get("n2.test", "/")).await;
    let _unanswered = origin.accept().await;
    // As when the power goes: not even its kernel answers.
    block(&land.network.hosts[1], "forward", "meta nfproto ipv4");
    land.nodes[1].kill();
    assert_ne!(request.whole_reply().await.refusal().1, "http_response_timeout");
    assert_contains(&land.nodes[0].zctl("routes --json").await.succeeded(), "the mesh has no path to its node");
}

#[tokio::test]
async fn a_connection_over_the_mesh_outlasts_a_handover_at_either_end() {
    let Some(mut land) = Land::start(&[Nat]).await else { return };
    land.publish(1, &Origin::within(&land.host(1).name, "127.0.0.1").saying("home")).await;
    land.joined_by(0, 1, "udp").await;
    let mut pipe = land.pipe(0, 1).await;
    for index in [0, 1, 0] {
        let old = land.nodes[index].hand_over().await;
        assert_eq!(land.nodes[0].get("n2.test").await.body, "home");
        eventually(async || is_alive(old), |is_alive| !is_alive).await;
        pipe.passes_a_megabyte().await;
    }
    land.joined_by(0, 1, "udp").await;
}
