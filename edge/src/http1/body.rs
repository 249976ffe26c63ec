//! An HTTP/1 connection while it carries bodies, in either direction.

use std::io::Write;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Version;

use super::engine::{Chunk, Chunks};
use super::sizes::SizeLines;
use crate::message::{Bare, Fault, Fields, Frame, Framing, Kind, Sink, Source};
use crate::wire::Wire;

pub(crate) struct Bodies {
    pub(super) wire: Wire,
    pub(super) reading: Reading,
    pub(super) writing: Writing,
    /// Whether another message may follow on this connection.
    pub(super) keep_alive: bool,
}

pub(super) enum Reading {
    Length(u64),
    Chunked(Chunks, SizeLines),
    UntilClose,
    Tunnel,
    Done,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Writing {
    Length(u64),
    Chunked,
    UntilClose,
    /// The body has ended, and the peer is to learn that from the end of the stream.
    Closing,
    Done,
}

impl Reading {
    pub(super) fn new(framing: Framing, chunks: Option<Chunks>) -> Self {
        match (framing, chunks) {
            (Framing { has_body: false, .. }, _) => Self::Done,
            (_, Some(chunks)) => Self::Chunked(chunks, SizeLines::default()),
            (Framing { length: Some(length), .. }, None) => Self::Length(length),
            (Framing { length: None, .. }, None) => Self::UntilClose,
        }
    }
}

/// Whether the sender of these fields means to keep the connection open.
pub(super) fn is_persistent(version: Version, fields: &Fields) -> bool {
    !fields.has_token(Kind::Connection, "close")
        && (version == Version::HTTP_11 || fields.has_token(Kind::Connection, "keep-alive"))
}

impl Bodies {
    pub(super) fn new(wire: Wire) -> Self {
        Self { wire, reading: Reading::Done, writing: Writing::Done, keep_alive: true }
    }

    pub(super) fn is_read(&self) -> bool {
        matches!(self.reading, Reading::Done)
    }

    /// Ends a head with the field that frames its body, and gets ready to write that body.
    pub(super) fn end_head(&mut self, framing: Framing, may_chunk: bool) {
        let out = self.wire.output();
        if let Some(length) = framing.length {
            out.extend_from_slice(b"Content-Length: ");
            out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
            out.extend_from_slice(b"\r\n");
        }
        self.writing = match framing.length {
            _ if !framing.has_body => Writing::Done,
            Some(length) => Writing::Length(length),
            None if may_chunk => {
                out.extend_from_slice(b"Transfer-Encoding: chunked\r\n");
                Writing::Chunked
            }
            None => Writing::UntilClose,
        };
        out.extend_from_slice(b"\r\n");
    }

    /// From here on the connection carries bytes both ways, until each side closes.
    pub(super) fn become_tunnel(&mut self) {
        (self.reading, self.writing, self.keep_alive) = (Reading::Tunnel, Writing::UntilClose, false);
    }

    fn end_chunked(&mut self) {
        if let Reading::Chunked(chunks, _) = std::mem::replace(&mut self.reading, Reading::Done) {
            match chunks.finish() {
                // The decoder was handed all of the input, so there is nothing to put this before.
                Some(rest) => self.wire.input = rest,
                None => self.keep_alive = false,
            }
        }
    }

    fn put_chunk(&mut self, data: Bytes) {
        if !data.is_empty() {
            let _ = write!(self.wire.output(), "{:x}\r\n", data.len());
            self.wire.queue(data);
            self.wire.output().extend_from_slice(b"\r\n");
        }
    }
}

impl Source for Bodies {
    fn bare_input(&mut self) -> Option<Bare<'_>> {
        let Reading::Length(left) = &mut self.reading else { return None };
        (self.wire.is_plain() && self.wire.input.is_empty()).then_some(Bare { wire: &mut self.wire, left })
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        loop {
            let input = &mut self.wire.input;
            match &mut self.reading {
                Reading::Done => return Poll::Ready(Ok(Frame::Last(Bytes::new()))),
                Reading::Length(left) if input.len() as u64 >= *left => {
                    let data = input.split_to(*left as usize).freeze();
                    self.reading = Reading::Done;
                    return Poll::Ready(Ok(Frame::Last(data)));
                }
                Reading::Length(left) if !input.is_empty() => {
                    *left -= input.len() as u64;
                    return Poll::Ready(Ok(Frame::Data(input.split().freeze())));
                }
                Reading::UntilClose | Reading::Tunnel if !input.is_empty() => {
                    return Poll::Ready(Ok(Frame::Data(input.split().freeze())));
                }
                Reading::Chunked(chunks, sizes) => match chunks.next()? {
                    Chunk::Data(data) => return Poll::Ready(Ok(Frame::Data(data))),
                    Chunk::End => {
                        self.end_chunked();
                        continue;
                    }
                    Chunk::Hungry if !input.is_empty() => {
                        sizes.check(input)?;
                        chunks.feed(input.split().freeze());
                        continue;
                    }
                    Chunk::Hungry => {}
                },
                Reading::Length(_) | Reading::UntilClose | Reading::Tunnel => {}
            }
            if ready!(self.wire.poll_fill(cx))? == 0 {
                match self.reading {
                    Reading::UntilClose if !self.wire.cut => {}
                    Reading::Tunnel => {}
                    _ => return Poll::Ready(Err(Fault::Closed)),
                }
                (self.reading, self.keep_alive) = (Reading::Done, false);
            }
        }
    }
}

impl Sink for Bodies {
    fn bare_output(&mut self) -> Option<Bare<'_>> {
        let Writing::Length(left @ 1..) = &mut self.writing else { return None };
        self.wire.is_plain().then_some(Bare { wire: &mut self.wire, left })
    }

    fn backlog(&mut self) -> usize {
        self.wire.queued()
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.wire.poll_room(cx).map_err(Fault::from)
    }

    fn put(&mut self, frame: Frame) -> Result<(), Fault> {
        let ends = frame.ends_body();
        let (data, trailers) = match frame {
            Frame::Data(data) | Frame::Last(data) => (data, None),
            Frame::Trailers(fields) => (Bytes::new(), Some(fields)),
        };
        match self.writing {
            Writing::Length(left) => {
                // The other side's parser holds a body to its length. Smuggling depends on that
                // failing, so it is checked again where the bytes leave.
                let left = left.checked_sub(data.len() as u64).filter(|&left| left == 0 || !ends);
                let left = left.ok_or(Fault::Malformed("a body differs from its Content-Length"))?;
                self.wire.queue(data);
                self.writing = if ends { Writing::Done } else { Writing::Length(left) };
            }
            Writing::Chunked => {
                self.put_chunk(data);
                if ends {
                    let out = self.wire.output();
                    out.extend_from_slice(b"0\r\n");
                    trailers.inspect(|fields| fields.write_lines(out));
                    out.extend_from_slice(b"\r\n");
                    self.writing = Writing::Done;
                }
            }
            Writing::UntilClose => {
                self.wire.queue(data);
                if ends {
                    self.writing = Writing::Closing;
                }
            }
            Writing::Closing | Writing::Done => {}
        }
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        ready!(self.wire.poll_flush(cx))?;
        if self.writing == Writing::Closing {
            // A peer that has gone already needs no telling.
            let _ = ready!(self.wire.poll_shutdown(cx));
            self.writing = Writing::Done;
        }
        Poll::Ready(Ok(()))
    }
}
