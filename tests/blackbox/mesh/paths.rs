//! Each pair of nodes finds its best path, and another when that one dies.

use super::Place::{Nat, NoUdp, Public, RandomNat};
use super::{Land, Place, block, unblock};
use crate::support::{Origin, Protocol, assert_contains, eventually, get};

/// Between `n2` and `n3` in these places. Returns how many bytes `n1` has relayed of a transfer.
async fn finds(places: [Place; 2], transports: [&str; 2]) -> Option<(Land, f64)> {
    let land = Land::start(&places).await?;
    let _apps = (land.greeter(1).await, land.greeter(2).await);
    land.sends_by(1, 2, transports[0]).await;
    land.sends_by(2, 1, transports[1]).await;
    let relayed = async || land.nodes[0].metric("zarpa_mesh_relayed_bytes_total").await;
    let before = relayed().await;
    for (from, to) in [(0, 2), (1, 2), (2, 1)] {
        land.is_greeted(from, to).await;
    }
    land.pipe(1, 2).await.passes_a_megabyte().await;
    let relayed = relayed().await - before;
    assert_eq!(land.peer(1, 2).await["transport"], transports[0]);
    Some((land, relayed))
}

async fn is_direct(places: [Place; 2]) -> Option<Land> {
    let (land, relayed) = finds(places, ["udp"; 2]).await?;
    assert!(relayed < 10e3, "{relayed}");
    Some(land)
}

async fn is_relayed(places: [Place; 2], transports: [&str; 2]) {
    let Some((land, relayed)) = finds(places, transports).await else { return };
    assert!(relayed > 2e6, "{relayed}");
    assert_eq!(land.peer(1, 2).await["via"], "n1");
}

#[tokio::test]
async fn two_public_nodes_meet_directly() {
    let Some(land) = is_direct([Public, Public]).await else { return };
    let (node, address) = (&land.nodes[1], land.network.address(3));
    let (peer, listed) = (land.peer(1, 2).await, node.zctl("nodes --json").await.json());
    assert!(peer["rtt_ms"].as_f64().unwrap() > 0.0 && peer["last_handshake"].is_string(), "{peer}");
    assert!(peer["sent_bytes"].as_u64().unwrap() > 1 << 20, "{peer}");
    assert_eq!((&peer["mesh_ip"], &peer["mtu"]), (&listed[2]["mesh_ip"], &1420.into()));
    assert_contains(&node.zctl("mesh").await.succeeded(), &format!("direct to {address}:51820"));
    assert_eq!(node.zctl("mesh ping n3 -c 2").await.succeeded().matches(" ms\n").count(), 2);
    assert_eq!(node.metric("zarpa_mesh_peers{path=\"direct\"}").await, 2.0);
    node.zctl("mesh ping n9").await.refused(&["there is no peer \"n9\""]);
}

#[tokio::test]
async fn a_node_behind_any_nat_meets_a_public_one_directly() {
    tokio::join!(is_direct([Public, Nat]), is_direct([RandomNat, Public]));
}

#[tokio::test]
async fn two_nodes_behind_nats_that_keep_ports_punch_through() {
    let Some(land) = is_direct([Nat, Nat]).await else { return };
    assert_eq!(land.peer(1, 2).await["via"], format!("{}:51820", land.network.address(3)));
}

#[tokio::test]
async fn two_nodes_behind_randomising_nats_are_relayed_over_quic() {
    is_relayed([RandomNat, RandomNat], ["quic", "quic"]).await;
}

#[tokio::test]
async fn a_node_whose_udp_is_blocked_is_relayed_over_tls() {
    is_relayed([RandomNat, NoUdp], ["quic", "tls"]).await;
}

#[tokio::test]
async fn a_connection_moves_to_the_relay_when_its_path_dies_and_back_when_that_returns() {
    let Some(land) = Land::start(&[Public, Public]).await else { return };
    land.joined_by(1, 2, "udp").await;
    let mut pipe = land.pipe(1, 2).await;
    block(land.host(2), "input", &format!("ip saddr {}", land.network.address(2)));
    pipe.passes_a_megabyte().await;
    land.joined_by(1, 2, "quic").await;
    unblock(land.host(2));
    land.joined_by(1, 2, "udp").await;
    pipe.passes_a_megabyte().await;
}

#[tokio::test]
async fn a_download_survives_a_change_of_address() {
    let change = async |place| {
        let land = Land::start(&[place]).await?;
        let mut origin = Origin::within(&land.host(1).name, "127.0.0.1");
        land.publish(1, &origin).await;
        land.joined_by(0, 1, "udp").await;
        let mut client = land.nodes[0].client(Protocol::H1).await.send(get("n2.test", "/")).await;
        let (mut app, half) = (origin.accept().await, "0123456789abcdef".repeat(1 << 18));
        let (old, new) = (land.network.address(2), land.network.address(102));
        let send = async {
            app.respond(crate::support::Head::status(200)).await;
            app.writer.write(&half).await.unwrap();
            land.network.hosts[1]
                .run(&format!("ip address del {old}/24 dev eth0 \n ip address add {new}/24 dev eth0"))
                .unwrap();
            app.writer.finish(&half).await;
        };
        let (reply, ()) = tokio::join!(client.whole_reply(), send);
        assert!(reply.body == half.repeat(2), "{} bytes came", reply.body.len());
        let is_new =
            |peer: &serde_json::Value| peer["via"].as_str().is_some_and(|via| via.starts_with(&format!("{new}:")));
        Some(eventually(async || land.peer(0, 1).await, is_new).await)
    };
    tokio::join!(change(Public), change(Nat));
}
