//! What crosses the mesh, whatever its size and whatever the kernel offers; and what does not.

use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use super::Place::{NoUdp, Public, RandomNat};
use super::{Land, block, noise, put_behind, uninterrupted};
use crate::support::namespace::within;
use crate::support::{Origin, PATIENCE, WITHOUT_IO_URING, assert_contains, eventually, listen};

/// Datagrams around each size at which they are cut differently.
async fn passes_datagrams(land: &Land, from: usize, to: usize) {
    let bind = |index| within(&land.host(index).name, || UdpSocket::bind("0.0.0.0:0")).unwrap();
    let (sender, receiver, mut room) = (bind(from), bind(to), vec![0; 1 << 16]);
    let address = land.on_mesh(from, to, receiver.local_addr().unwrap().port()).await;
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    for datagram in [0, 1, 1171, 1173, 1333, 1392, 1393, 9001, 65_000].map(noise) {
        sender.send_to(&datagram, address).unwrap();
        let length = uninterrupted(|| receiver.recv(&mut room));
        assert!(room[..length] == datagram, "{} bytes", datagram.len());
    }
}

#[tokio::test]
async fn large_replies_arrive_from_a_1500_byte_bridge_over_an_underlay_of_1400() {
    // The narrow link is either the host's own, or lies further out and drops without a word.
    let cross = async |is_own_link: bool| {
        let mut land = Land::start(&[]).await?;
        land.prepare(Public, "").await;
        if is_own_link {
            land.host(1).run("ip link set eth0 mtu 1400").unwrap();
        }
        for host in &land.network.hosts {
            // Otherwise a run of datagrams would cross as one.
            host.run("ip link set eth0 gso_max_segs 1").unwrap();
            block(host, "input", "iifname eth0 meta l4proto udp meta length gt 1400");
        }
        land.nodes[1].launch().await;
        let container = put_behind(land.host(1), "172.17.0", "");
        let page: &str = "0123456789abcdef".repeat(1 << 16).leak();
        land.publish(1, &Origin::within(&container.name, "172.17.0.2").saying(page)).await;
        assert!(land.nodes[0].get("n2.test").await.body == page);

        for (from, to) in [(0, 1), (1, 0)] {
            eventually(async || land.peer(from, to).await, |peer| peer["mtu"] == 1340).await;
            passes_datagrams(&land, from, to).await;
        }
        land.pipe(0, 1).await.passes_a_megabyte().await;
        land.joined_by(0, 1, "udp").await;
        Some(())
    };
    tokio::join!(cross(true), cross(false));
}

#[tokio::test]
async fn a_path_that_shrinks_is_followed_and_a_relay_carries_every_size() {
    let Some(land) = Land::start(&[RandomNat, NoUdp]).await else { return };
    land.sends_by(1, 2, "quic").await;
    land.sends_by(2, 1, "tls").await;
    passes_datagrams(&land, 1, 2).await;
    passes_datagrams(&land, 2, 1).await;

    land.joined_by(0, 1, "udp").await;
    let mut pipe = land.pipe(0, 1).await;
    land.host(0).run("ip link set eth0 gso_max_segs 1").unwrap();
    block(land.host(1), "input", "iifname eth0 meta l4proto udp meta length gt 1280");
    let used = async || {
        pipe.passes_a_megabyte().await;
        land.peer(0, 1).await
    };
    eventually(used, |peer| peer["transport"] == "udp" && peer["mtu"].as_u64() <= Some(1220)).await;
    land.pipe(1, 2).await.passes_a_megabyte().await;
}

#[tokio::test]
async fn a_host_reaches_any_port_of_a_peer_and_its_containers_reach_none() {
    let Some(land) = Land::start(&[Public]).await else { return };
    land.joined_by(0, 1, "udp").await;
    let (container, listener) = (put_behind(land.host(1), "172.17.0", ""), listen(&land.host(0).name));
    let port = listener.local_addr().unwrap().port();
    let (inside, outside) = (land.on_mesh(1, 0, port).await, format!("{}:{port}", land.network.address(1)));
    let dial = |from: &str, to, patience| within(from, || TcpStream::connect_timeout(&to, patience)).is_ok();
    assert!(dial(&land.host(1).name, inside, PATIENCE) && dial(&container.name, outside.parse().unwrap(), PATIENCE));

    // As a firewall does when it is reloaded.
    land.host(1).run("nft flush ruleset").unwrap();
    let sent = land.peer(1, 0).await["sent_bytes"].clone();
    assert!(!dial(&container.name, inside, Duration::from_millis(500)));
    assert!(container.run(&format!("ping -c 1 -W 0.5 {}", inside.ip())).is_err());
    assert_eq!(land.peer(1, 0).await["sent_bytes"], sent);
}

#[tokio::test]
async fn it_falls_back_to_epoll_and_to_no_offloads_and_says_so() {
    let Some(mut land) = Land::start(&[]).await else { return };

    for (launcher, flags) in [
        (WITHOUT_IO_URING, "--io auto"),
        ("", "--io epoll --mesh-offloads off"),
        ("", "--io auto --mesh-offloads off"),
        (WITHOUT_IO_URING, "--io uring"),
    ] {
        let node = land.prepare(Public, flags).await;
        node.launcher = launcher.to_owned();
        node.launch().await;
    }
    for (from, to) in [(0, 1), (1, 2), (2, 3), (3, 0)] {
        land.joined_by(from, to, "udp").await;
        land.pipe(from, to).await.passes_a_megabyte().await;
        passes_datagrams(&land, from, to).await;
    }
    let said = async |index: usize| land.nodes[index].zctl("mesh").await.succeeded();
    assert_contains(&said(1).await, "epoll (io_uring is refused: ");
    assert_contains(&said(1).await, "offloads  tun, gso, gro");
    assert_contains(&said(2).await, "epoll (--io epoll)");
    assert_contains(&said(2).await, "offloads  none");
    land.nodes[4].logs("io_uring is refused").await;
    if land.peer(3, 0).await["io"] != "io_uring" {
        crate::support::skip("io_uring", said(3).await);
    }
}
