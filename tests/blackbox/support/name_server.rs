//! A mock name server.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use tokio::net::UdpSocket;

/// Every name has the one address in `answer`, for a second, or does not exist.
pub(crate) async fn name_server(answer: Arc<Mutex<Option<Ipv4Addr>>>) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut query).await {
            let question = &query[12..12 + query[12..].iter().position(|&length| length == 0).unwrap() + 5];
            let known = *answer.lock().unwrap();
            let record = known.filter(|_| question.ends_with(&[0, 1, 0, 1]));
            let header = [
                query[0],
                query[1],
                0x85,
                if known.is_some() { 0x80 } else { 0x83 },
                0,
                1,
                0,
                record.is_some().into(),
                0,
                0,
                0,
                0,
            ];
            let record = record.map(|ip| [&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4][..], &ip.octets()].concat());
            socket.send_to(&[&header, question, &record.unwrap_or_default()].concat(), client).await.unwrap();
        }
    });
    address
}
