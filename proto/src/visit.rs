//! One end of a visit: the frames between a user and a node, for `exec`, `port-forward` and `upgrade`.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::v1::frame::Kind;
use crate::v1::{Frame, Terminal};

const FRAME_SIZE: usize = 64 << 10;
const FRAMES_QUEUED: usize = 4;

pub struct End {
    pub inbox: Inbox,
    pub outbox: Outbox,
}

pub struct Inbox(pub mpsc::Receiver<Frame>);

#[derive(Clone)]
pub struct Outbox(pub mpsc::Sender<Frame>);

/// What one end sends, the other gets.
pub fn pair() -> (End, End) {
    let ((there, from_here), (here, from_there)) = (mpsc::channel(FRAMES_QUEUED), mpsc::channel(FRAMES_QUEUED));
    (End { inbox: Inbox(from_there), outbox: Outbox(there) }, End { inbox: Inbox(from_here), outbox: Outbox(here) })
}

impl From<Kind> for Frame {
    fn from(kind: Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl Outbox {
    pub async fn send(&self, kind: Kind) -> io::Result<()> {
        self.0.send(kind.into()).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// All that `source` gives, in frames of one kind.
    pub async fn pour(&self, mut source: impl AsyncRead + Unpin, kind: fn(Bytes) -> Kind) -> io::Result<()> {
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(FRAME_SIZE);
            if (&mut source).take(FRAME_SIZE as u64).read_buf(&mut buffer).await? == 0 {
                return Ok(());
            }
            self.send(kind(buffer.split().freeze())).await?;
        }
    }

    /// Likewise as data, and then its end.
    pub async fn pour_all(&self, source: impl AsyncRead + Unpin) -> io::Result<()> {
        self.pour(source, Kind::Data).await?;
        self.send(Kind::End(true)).await
    }
}

impl Inbox {
    /// `None` once the other end has gone.
    pub async fn next(&mut self) -> Option<Kind> {
        loop {
            if let Some(kind) = self.0.recv().await?.kind {
                return Some(kind);
            }
        }
    }

    /// Writes data up to its end. It fails if the other end has gone before that, or has failed.
    pub async fn drain(
        &mut self,
        mut sink: impl AsyncWrite + Unpin,
        mut resize: impl FnMut(Terminal),
    ) -> io::Result<()> {
        loop {
            match self.next().await.ok_or(io::ErrorKind::UnexpectedEof)? {
                Kind::Data(data) => sink.write_all(&data).await?,
                Kind::Resize(size) => resize(size),
                Kind::End(_) => return sink.shutdown().await,
                Kind::Error(error) => return Err(io::Error::other(error)),
                _ => {}
            }
        }
    }
}

impl End {
    /// Joins a connection to the other end. Each way ends by itself.
    pub async fn carry(&mut self, connection: impl AsyncRead + AsyncWrite) -> io::Result<()> {
        let (source, sink) = tokio::io::split(connection);
        let poured = async {
            // The other end's last frame says why it has gone.
            let poured = self.outbox.pour_all(source).await;
            poured.or_else(|error| if self.outbox.0.is_closed() { Ok(()) } else { Err(error) })
        };
        tokio::try_join!(poured, self.inbox.drain(sink, drop)).map(drop)
    }
}
