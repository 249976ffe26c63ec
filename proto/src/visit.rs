//! One end of a visit: the frames between a node and a user or the leader, as for `exec` or a copy of a volume.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::v1::frame::Kind;
use crate::v1::{Done, Frame, Terminal};

pub const FRAME_SIZE: usize = 64 << 10;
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

    pub fn blocking_send(&self, kind: Kind) -> io::Result<()> {
        self.0.blocking_send(kind.into()).map_err(|_| io::ErrorKind::BrokenPipe.into())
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

    /// The next piece of data; `None` at its end.
    pub async fn data(&mut self) -> io::Result<Option<Bytes>> {
        as_data(self.next().await)
    }

    /// Passes data on, with its end. If that can't be delivered, the other side's last frame says why.
    pub async fn relay(&mut self, to: &Outbox) -> io::Result<()> {
        while let Some(data) = self.data().await? {
            let Ok(()) = to.send(Kind::Data(data)).await else { return Ok(()) };
        }
        to.send(Kind::End(true)).await.or(Ok(()))
    }

    /// Waits for the last frame of a chore.
    pub async fn done(&mut self) -> io::Result<Done> {
        loop {
            match self.next().await {
                Some(Kind::Done(done)) => return Ok(*done),
                last @ (Some(Kind::Error(_)) | None) => drop(as_data(last)?),
                Some(_) => {}
            }
        }
    }

    /// Its data, for a thread that may block.
    pub fn reader(&mut self) -> Reader<'_> {
        Reader { inbox: self, rest: Some(Bytes::new()) }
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

fn as_data(frame: Option<Kind>) -> io::Result<Option<Bytes>> {
    match frame {
        Some(Kind::Data(data)) => Ok(Some(data)),
        Some(Kind::End(_)) => Ok(None),
        Some(Kind::Error(error)) => Err(io::Error::other(error)),
        _ => Err(io::Error::other("the connection has ended too soon")),
    }
}

pub struct Reader<'a> {
    inbox: &'a mut Inbox,
    /// `None` after the end.
    rest: Option<Bytes>,
}

impl io::Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.as_ref().is_some_and(Bytes::is_empty) {
            self.rest = as_data(self.inbox.0.blocking_recv().and_then(|frame| frame.kind))?;
        }
        self.rest.as_mut().map_or(Ok(0), |rest| rest.reader().read(buffer))
    }
}

/// As data, from a thread that may block.
impl io::Write for &Outbox {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(FRAME_SIZE)];
        self.blocking_send(Kind::Data(Bytes::copy_from_slice(bytes))).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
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
