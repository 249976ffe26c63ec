//! One thread's QUIC endpoint: its socket, its settings, and whom it lets in.

use std::cell::Cell;
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use quinn::crypto::rustls::QuicServerConfig;
use quinn::{
    ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig,
};
use socket2::Type;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::server;
use crate::listen::bind;
use crate::settings::Limits;
use crate::worker::Worker;

/// One byte of a connection id can name no more.
const MAX_SOCKETS: usize = 256;
const ID_SIZE: usize = 8;
/// On each thread. Past that, a client must first show that it can be reached at its address.
const MAX_UNPROVEN: usize = 64;
const MAX_HANDSHAKES: usize = 4096;
/// A successor can't read the socket until these are closed, and their open requests are lost with them.
const HANDOVER_DEADLINE: Duration = Duration::from_secs(2);
const LAST_WORD: Duration = Duration::from_millis(20);
/// A connection is kept open through silence, and given up when its client has vanished.
const PING_EVERY: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_secs(45);
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 8 << 20;

/// One socket for each of `threads`, in their order.
pub fn bind_quic(address: SocketAddr, threads: usize) -> io::Result<Vec<UdpSocket>> {
    let sockets = bind(address, Type::DGRAM, threads.min(MAX_SOCKETS), false)?;
    if sockets.len() > 1 {
        zarpa_kernel::socket::sort_by_connection_id(&sockets[0], sockets.len() as u32)?;
    }
    Ok(sockets.into_iter().map(Into::into).collect())
}

#[derive(Clone, Copy)]
struct Ids {
    thread: usize,
    sockets: usize,
}

impl ConnectionIdGenerator for Ids {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = [0; ID_SIZE];
        aws_lc_rs::rand::fill(&mut id).expect("the system has random numbers");
        id[0] = (self.thread + self.sockets * (usize::from(id[0]) % (MAX_SOCKETS / self.sockets))) as u8;
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        ID_SIZE
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

fn transport(limits: &Limits) -> TransportConfig {
    let mut config = TransportConfig::default();
    config.keep_alive_interval(Some(PING_EVERY)).max_idle_timeout(SILENCE.try_into().ok());
    // The three of HTTP/3 itself, and as many that a client may open to see them ignored.
    config.max_concurrent_bidi_streams(limits.streams.into()).max_concurrent_uni_streams(6_u8.into());
    config.stream_receive_window(STREAM_WINDOW.into()).receive_window(CONNECTION_WINDOW.into());
    config.send_window(CONNECTION_WINDOW.into()).datagram_receive_buffer_size(None);
    config
}

fn open(worker: &Worker, socket: UdpSocket, local: IpAddr) -> io::Result<Endpoint> {
    let tls = worker.shared.acceptor.for_quic(Arc::downgrade(&worker.shared), local);
    let mut server = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).map_err(io::Error::other)?));
    server.transport_config(transport(worker.limits()).into()).max_incoming(MAX_HANDSHAKES);
    let ids = Ids { thread: worker.index, sockets: worker.shared.settings.threads.get().min(MAX_SOCKETS) };
    let mut config = EndpointConfig::default();
    config.cid_generator(move || Box::new(ids));
    Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime))
}

/// Returns once the edge is told to stop.
pub(crate) async fn accept(worker: Rc<Worker>, socket: UdpSocket) -> io::Result<()> {
    let reading = worker.shared.quic_readers.token();
    let Some(()) = worker.shared.stop.run_until_cancelled(worker.shared.quic_is_free.cancelled()).await else {
        return Ok(());
    };
    let (local, handshakes) = (socket.local_addr()?.ip(), Rc::new(Cell::new(0)));
    let endpoint = open(&worker, socket, local)?;
    while let Some(Some(incoming)) = worker.shared.stop.run_until_cancelled(endpoint.accept()).await {
        if handshakes.get() >= MAX_UNPROVEN && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else if handshakes.get() < MAX_HANDSHAKES {
            let from = incoming.remote_address();
            let Some(ticket) = worker.admit(from.ip()).filter(|it| !it.is_excess) else {
                continue;
            };
            let (seat, handshakes) = (worker.seat(), handshakes.clone());
            handshakes.update(|count| count + 1);
            spawn_local(async move {
                let _ticket = ticket;
                let shaken = timeout(seat.worker().limits().head_timeout, incoming);
                let shaken = seat.worker().shared.stop.run_until_cancelled(shaken).await;
                handshakes.update(|count| count - 1);
                match shaken {
                    Some(Ok(Ok(connection))) => drop(server::serve(seat.worker(), connection, from).await),
                    _ => seat.worker().metrics().failed_handshakes.add(1),
                }
            });
        }
    }
    endpoint.set_server_config(None);
    if worker.shared.has_successor.load(Relaxed) {
        // It returns at once, as the rest of the thread's drain is not to wait.
        spawn_local(async move {
            let _reading = reading;
            let _ = timeout(HANDOVER_DEADLINE, endpoint.wait_idle()).await;
            endpoint.close(h3::error::Code::H3_NO_ERROR.value().try_into().unwrap_or_default(), b"");
            tokio::time::sleep(LAST_WORD).await;
            // Connections that are closing would keep it reading for a while yet. It also reads the socket before the last.
            for _ in 0..2 {
                let _ = UdpSocket::bind((std::net::Ipv4Addr::LOCALHOST, 0))
                    .and_then(|elsewhere| endpoint.rebind(elsewhere));
            }
        });
    }
    Ok(())
}
