//! An HTTP/2 stream while it carries bodies, in either direction.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{RecvStream, SendStream};

use super::{to_map, to_trailers};
use crate::message::{Fault, Frame, Framing, Sink, Source};

/// A piece keeps its whole read buffer alive while it is queued, so a small one is copied.
const COPY_BELOW: usize = 512;

#[derive(Default)]
pub(crate) struct Bodies {
    pub(super) incoming: Option<RecvStream>,
    /// Read ahead of time.
    pub(super) peeked: Option<Frame>,
    pub(super) outgoing: Option<SendStream<Bytes>>,
    /// Put, and waiting for the peer's window, with whether it ends the body.
    waiting: Option<(Bytes, bool)>,
}

impl Source for Bodies {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        if let Some(frame) = self.peeked.take() {
            return Poll::Ready(Ok(frame));
        }
        let stream = self.incoming.as_mut().ok_or(Fault::Closed)?;
        if let Some(data) = ready!(stream.poll_data(cx)).transpose()? {
            // Frames are only asked for when there is room for them, so the window may open now.
            let _ = stream.flow_control().release_capacity(data.len());
            return Poll::Ready(Ok(if stream.is_end_stream() { Frame::Last(data) } else { Frame::Data(data) }));
        }
        Poll::Ready(Ok(ready!(stream.poll_trailers(cx))?.as_ref().map_or(Frame::Last(Bytes::new()), to_trailers)))
    }
}

impl Sink for Bodies {
    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        let Some(stream) = &mut self.outgoing else { return Poll::Ready(Ok(())) };
        while let Some((data, last)) = &mut self.waiting {
            stream.reserve_capacity(data.len());
            let room = stream.capacity().min(data.len());
            if room == data.len() {
                stream.send_data(std::mem::take(data), *last)?;
                self.waiting = None;
            } else if room > 0 {
                stream.send_data(data.split_to(room), false)?;
            } else {
                ready!(stream.poll_capacity(cx)).ok_or(Fault::Closed)??;
            }
        }
        Poll::Ready(Ok(()))
    }

    fn put(&mut self, frame: Frame) -> Result<(), Fault> {
        match frame {
            Frame::Data(data) if data.is_empty() => {}
            Frame::Data(data) if data.len() < COPY_BELOW => self.waiting = Some((Bytes::copy_from_slice(&data), false)),
            Frame::Data(data) => self.waiting = Some((data, false)),
            Frame::Last(data) => self.waiting = Some((data, true)),
            Frame::Trailers(fields) => {
                let stream = self.outgoing.as_mut().ok_or(Fault::Closed)?;
                stream.send_trailers(to_map(&fields, Framing::default())?)?;
            }
        }
        Ok(())
    }

    /// The connection's own task does the writing.
    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.poll_room(cx)
    }
}
