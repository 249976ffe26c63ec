//! Datagrams that no member has sent, or has sent before.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::Place::Public;
use super::wire::{Capture, Captured};
use super::{Land, PORT, noise, uninterrupted};
use crate::support::namespace::within;
use crate::support::{PATIENCE, eventually};

const INITIATION: u8 = 1;
const COOKIE: u8 = 3;
const DATA: u8 = 4;

/// Two nodes, what the second has sent to the first since it joined, and a stranger's socket that sends to the first.
async fn eavesdropped() -> Option<(Land, Vec<Vec<u8>>, UdpSocket)> {
    let mut land = Land::start(&[]).await?;
    let capture = Capture::start(&land);
    land.prepare(Public, "").await.launch().await;
    land.joined_by(0, 1, "udp").await;
    // After a restart it is the second that begins the handshake.
    land.nodes[1].kill();
    land.nodes[1].launch().await;
    land.joined_by(1, 0, "udp").await;
    land.nodes[1].zctl("mesh ping n1 -c 1").await.succeeded();
    let Captured(packets) = capture.end(&land).await;
    let is_to_first =
        |it: &&Vec<u8>| it.len() > 28 && (it[0], it[9], it[19]) == (0x45, 17, 1) && it[22..24] == PORT.to_be_bytes();
    let datagrams = packets.iter().filter(is_to_first).map(|packet| packet[28..].to_vec()).collect();

    let (stranger, _) = land.network.add_host();
    let socket = within(&stranger.name, || UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.connect((land.network.address(1), PORT)).unwrap();
    Some((land, datagrams, socket))
}

fn last_of(kind: u8, datagrams: &[Vec<u8>]) -> Vec<u8> {
    datagrams.iter().rfind(|datagram| datagram.starts_with(&[kind, 0, 0, 0])).unwrap().clone()
}

#[tokio::test]
async fn garbage_replays_and_stumps_are_dropped_and_counted() {
    let Some((land, datagrams, stranger)) = eavesdropped().await else { return };
    let (data, initiation) = (last_of(DATA, &datagrams), last_of(INITIATION, &datagrams));
    let garbage =
        [0, 1, 31, 148, 1400, 9000].map(|length| [vec![0xff; length.min(5)], noise(length.saturating_sub(5))].concat());
    // With a counter that has not been seen, or it would count as a replay.
    let mut altered = data.clone();
    altered[10] ^= 1;
    let cases = [
        ("malformed", garbage.to_vec()),
        ("malformed", vec![data[..20].to_vec(), initiation[..100].to_vec()]),
        ("replayed", vec![data.clone(), data.clone(), initiation]),
        ("unauthentic", vec![altered[..40].to_vec(), altered, [vec![DATA, 0, 0, 0], vec![0; 60]].concat()]),
    ];
    for (reason, bad) in cases {
        let series = format!("zarpa_mesh_dropped_total{{reason=\"{reason}\"}}");
        let before = land.nodes[0].metric(&series).await;
        bad.iter().for_each(|datagram| assert_eq!(stranger.send(datagram).unwrap(), datagram.len()));
        land.nodes[0].metric_becomes(&series, before as u32 + bad.len() as u32).await;
    }
    land.pipe(0, 1).await.passes_a_megabyte().await;
    assert_eq!(land.peer(0, 1).await["via"], format!("{}:{PORT}", land.network.address(2)));
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.recv(&mut [0; 2048]).is_err(), "the stranger has had an answer");
}

#[tokio::test]
async fn a_flood_of_handshakes_gets_cookies_and_stops_neither_a_tunnel_nor_a_new_peer() {
    let Some((mut land, datagrams, stranger)) = eavesdropped().await else { return };
    let (initiation, is_over, answers) =
        (last_of(INITIATION, &datagrams), Arc::new(AtomicBool::new(false)), stranger.try_clone().unwrap());
    let (mut pipe, told) = (land.pipe(0, 1).await, is_over.clone());
    // Some ten thousand a second, which is more than a core could answer.
    let flood = std::thread::spawn(move || {
        while !told.load(Relaxed) && (0..100).all(|_| stranger.send(&initiation).is_ok()) {
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    let mut answer = [0; 2048];
    answers.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!((uninterrupted(|| answers.recv(&mut answer)), answer[0]), (64, COOKIE));
    eventually(async || land.nodes[0].metric("zarpa_mesh_cookies_total").await, |sent| *sent > 1000.0).await;
    pipe.passes_a_megabyte().await;

    land.nodes[1].kill();
    land.nodes[1].launch().await;
    pipe.passes_a_megabyte().await;
    land.joined_by(1, 0, "udp").await;
    assert!(!flood.is_finished());
    is_over.store(true, Relaxed);
    flood.join().unwrap();
}
