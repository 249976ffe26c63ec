//! A link as QUIC datagrams, to the mesh's own UDP port.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, Incoming, TokioRuntime};
use rustls::pki_types::CertificateDer;
use zarpa_proto::trust::NodeCertificate;

use super::choice::{KEEP_ALIVE, SILENCE};
use super::frame::{Rejoiner, halve};
use super::{MAX_UNSENT, Open, Transport, member};
use crate::Shared;
use crate::io::QUIC_MARK;
use crate::running::Vital;

/// Ids by which the kernel can tell QUIC from WireGuard and from garbage.
struct MarkedIds;

impl ConnectionIdGenerator for MarkedIds {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&[&QUIC_MARK[..], &fastrand::u64(..).to_le_bytes()].concat())
    }

    fn cid_len(&self) -> usize {
        QUIC_MARK.len() + 8
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

fn transport() -> Arc<quinn::TransportConfig> {
    let mut config = quinn::TransportConfig::default();
    config.keep_alive_interval(Some(KEEP_ALIVE)).max_idle_timeout(SILENCE.try_into().ok());
    config.datagram_send_buffer_size(MAX_UNSENT);
    config.max_concurrent_bidi_streams(0_u8.into()).max_concurrent_uni_streams(0_u8.into());
    config.into()
}

/// Takes links for as long as the mesh runs.
pub(crate) fn listen(shared: Arc<Shared>, socket: UdpSocket) -> io::Result<()> {
    let crypto = QuicServerConfig::try_from(shared.for_links.clone()).map_err(io::Error::other)?;
    let (mut server, mut config) = (quinn::ServerConfig::with_crypto(Arc::new(crypto)), EndpointConfig::default());
    server.transport_config(transport());
    config.cid_generator(|| Box::new(MarkedIds)).grease_quic_bit(false);
    let endpoint = Endpoint::new(config, Some(server), socket, Arc::new(TokioRuntime))?;
    tokio::spawn(async move {
        let _vital = Vital(shared.clone());
        while let Some(incoming) = endpoint.accept().await {
            if incoming.remote_address_validated() {
                tokio::spawn(accept(shared.clone(), incoming));
            } else {
                let _ = incoming.retry();
            }
        }
    });
    Ok(())
}

async fn accept(shared: Arc<Shared>, incoming: Incoming) -> Option<()> {
    let place = shared.links.lobby.enter(incoming.remote_address().ip())?;
    let connection = tokio::time::timeout(SILENCE, incoming).await.ok()?.ok()?;
    drop(place);
    let node = member(&shared, &connection.peer_identity()?.downcast::<Vec<CertificateDer<'_>>>().ok()?)?;
    carry(&shared, node, connection, false).await;
    Some(())
}

/// From a port of its own, so that the relay's kernel never merges these datagrams with those of a tunnel.
pub(super) async fn dial(shared: &Shared, node: u64, address: SocketAddr) -> Option<Connection> {
    let any = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let own = Some(shared.bound.ip()).filter(|ip| ip.is_ipv4() == address.is_ipv4()).unwrap_or(any);
    let socket = UdpSocket::bind((own, 0)).ok()?;
    let endpoint = Endpoint::new(EndpointConfig::default(), None, socket, Arc::new(TokioRuntime)).ok()?;
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(shared.to_links.clone()).ok()?));
    config.transport_config(transport());
    endpoint.connect_with(config, address, &NodeCertificate::server_name(node)).ok()?.await.ok()
}

pub(super) async fn carry(shared: &Arc<Shared>, node: u64, connection: Connection, is_dialled: bool) {
    let (link, mut outgoing) = Open::new(shared, node, Transport::Quic, is_dialled);
    let read = async {
        let mut rejoiner = Rejoiner::default();
        loop {
            rejoiner.take(connection.read_datagram().await.ok()?).inspect(|frame| link.take(frame));
            tokio::task::consume_budget().await;
        }
    };
    let write = async {
        let mut number = 0_u8;
        loop {
            let frame = outgoing.recv().await?;
            // A datagram that the path has just become too small for is lost like any other.
            if frame.len() <= connection.max_datagram_size()? {
                let _ = connection.send_datagram(frame);
            } else {
                number = number.wrapping_add(1);
                halve(&frame, number).into_iter().for_each(|half| drop(connection.send_datagram(half)));
            }
        }
    };
    link.run(read, write).await;
}
