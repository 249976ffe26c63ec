//! The wire under an HTTP/2 connection.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::PREFACE;
use crate::wire::Wire;

/// `h2` flushes after nearly every frame. A link ignores that, and whoever polls the connection
/// calls [`Link::flush`] afterwards: all the frames of one turn leave in one write.
#[derive(Clone)]
pub(super) struct Link(Rc<RefCell<Inner>>);

struct Inner {
    wire: Wire,
    heads: Option<HeadWatch>,
}

impl Link {
    pub(super) fn to_upstream(wire: Wire) -> Self {
        Self(Rc::new(RefCell::new(Inner { wire, heads: None })))
    }

    pub(super) fn from_client(wire: Wire) -> Self {
        let heads = HeadWatch { skip: PREFACE.len(), ..HeadWatch::default() };
        Self(Rc::new(RefCell::new(Inner { wire, heads: Some(heads) })))
    }

    /// `None` while the connection still holds it.
    pub(super) fn into_wire(self) -> Option<Wire> {
        Rc::into_inner(self.0).map(|inner| inner.into_inner().wire)
    }

    pub(super) fn flush(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.borrow_mut().wire.poll_flush(cx)
    }

    /// Runs `work`, which uses this link. `None` if the link breaks first.
    pub(super) async fn drive<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| match (work.as_mut().poll(cx), self.flush(cx)) {
            (Poll::Ready(done), _) => Poll::Ready(Some(done)),
            (_, Poll::Ready(Err(_))) => Poll::Ready(None),
            _ => Poll::Pending,
        })
        .await
    }

    /// The number of the head that the client has begun and not finished, if there is one.
    pub(super) fn unfinished_head(&self) -> Option<u64> {
        self.0.borrow().heads.as_ref().filter(|heads| heads.in_head).map(|heads| heads.begun)
    }
}

impl AsyncRead for Link {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Inner { wire, heads } = &mut *self.0.borrow_mut();
        let before = buf.filled().len();
        ready!(wire.poll_read(cx, buf))?;
        if let Some(heads) = heads {
            heads.observe(&buf.filled()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let wire = &mut self.0.borrow_mut().wire;
        ready!(wire.poll_room(cx))?;
        wire.output().extend_from_slice(data);
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.borrow_mut().wire.poll_shutdown(cx)
    }
}

/// Follows the frame headers of a connection to tell when a head is under way. `h2` does not say,
/// and a head must be held to its deadline as in HTTP/1.
#[derive(Default)]
struct HeadWatch {
    header: [u8; 9],
    filled: usize,
    /// What is left of the current frame's payload.
    skip: usize,
    in_head: bool,
    frame_ends_head: bool,
    begun: u64,
}

impl HeadWatch {
    const HEADERS: u8 = 0x1;
    const CONTINUATION: u8 = 0x9;
    const END_HEADERS: u8 = 0x4;

    fn observe(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.skip.min(bytes.len());
            (self.skip, bytes) = (self.skip - skipped, &bytes[skipped..]);
            if self.skip == 0 && std::mem::take(&mut self.frame_ends_head) {
                self.in_head = false;
            }
            let (taken, rest) = bytes.split_at(bytes.len().min(self.header.len() - self.filled));
            self.header[self.filled..][..taken.len()].copy_from_slice(taken);
            (self.filled, bytes) = (self.filled + taken.len(), rest);
            if self.filled < self.header.len() {
                return;
            }
            let [high, middle, low, kind, flags, ..] = self.header;
            (self.filled, self.skip) = (0, u32::from_be_bytes([0, high, middle, low]) as usize);
            if kind == Self::HEADERS {
                (self.in_head, self.begun) = (true, self.begun + 1);
            }
            self.frame_ends_head = matches!(kind, Self::HEADERS | Self::CONTINUATION) && flags & Self::END_HEADERS != 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_head_is_unfinished_until_the_last_byte_of_its_last_frame() {
        let frame =
            |kind, flags, length| [vec![0, 0, length, kind, flags, 0, 0, 0, 1], vec![1; length.into()]].concat();
        let bytes = [frame(0, 0x4, 20), frame(0x1, 0, 3), frame(0x9, 0x4, 5), frame(0x6, 0, 8)].concat();
        let head = 29 + 9..29 + 12 + 14;
        for step in 1..bytes.len() {
            let (mut watch, mut seen) = (HeadWatch::default(), 0);
            for piece in bytes.chunks(step) {
                watch.observe(piece);
                seen += piece.len();
                assert_eq!(watch.in_head, head.contains(&seen), "at {seen} in steps of {step}");
            }
        }
    }
}
