//! A link over the API port, for where UDP is blocked. Each frame follows its length, and an empty one keeps it alive.

use std::sync::Arc;

use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use zarpa_proto::trust::NodeCertificate;

use super::choice::{KEEP_ALIVE, SILENCE};
use super::frame::MAX_FRAME;
use super::{MAX_UNSENT, Open, Transport, member};
use crate::Shared;

/// Nothing of `stream` has been read.
pub(crate) async fn accept(shared: Arc<Shared>, stream: std::net::TcpStream) -> Option<()> {
    let place = shared.links.lobby.enter(stream.peer_addr().ok()?.ip())?;
    let accepted = TlsAcceptor::from(shared.for_links.clone()).accept(TcpStream::from_std(stream).ok()?);
    let tls = timeout(SILENCE, accepted).await.ok()?.ok()?;
    drop(place);
    let node = member(&shared, tls.get_ref().1.peer_certificates()?)?;
    carry(&shared, node, tls.into(), false).await;
    Some(())
}

pub(super) async fn dial(shared: &Shared, node: u64, address: &str) -> Option<TlsStream<TcpStream>> {
    let connect = async {
        let (stream, name) = (TcpStream::connect(address).await.ok()?, NodeCertificate::server_name(node));
        stream.set_nodelay(true).ok()?;
        TlsConnector::from(shared.to_links.clone()).connect(name.try_into().ok()?, stream).await.ok()
    };
    timeout(SILENCE, connect).await.ok()?.map(TlsStream::from)
}

pub(super) async fn carry(shared: &Arc<Shared>, node: u64, stream: TlsStream<TcpStream>, is_dialled: bool) {
    let _ = SockRef::from(stream.get_ref().0).set_tcp_notsent_lowat(MAX_UNSENT as u32);
    let ((link, mut outgoing), (reader, writer)) =
        (Open::new(shared, node, Transport::Tls, is_dialled), tokio::io::split(stream));
    let read = async {
        let (mut reader, mut room) = (BufReader::new(reader), [0; MAX_FRAME]);
        loop {
            let frame = room.get_mut(..timeout(SILENCE, reader.read_u16()).await.ok()?.ok()?.into())?;
            if timeout(SILENCE, reader.read_exact(frame)).await.ok()?.ok()? > 0 {
                link.take(frame);
            }
        }
    };
    let write = async {
        let mut writer = BufWriter::with_capacity(16 << 10, writer);
        loop {
            let frame = timeout(KEEP_ALIVE, outgoing.recv()).await.unwrap_or(Some(Default::default()))?;
            writer.write_u16(frame.len() as u16).await.ok()?;
            writer.write_all(&frame).await.ok()?;
            if outgoing.is_empty() {
                writer.flush().await.ok()?;
            }
        }
    };
    link.run(read, write).await;
}
