//! A `files` app. It stands where an upstream would, so policies and gateways work as for any other.
//!
//! The disk is only touched on other threads: `find` opens the file, and `respond` says what of it is sent.

mod find;
mod respond;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::task::{JoinHandle, spawn_blocking};
use zarpa_proto::v1::Files;

use crate::answer::Answer;
use crate::message::{Fault, Frame, RequestHead, ResponseHead, Sink, Source};

const PIECE: u64 = 256 << 10;

pub(crate) struct Call {
    opening: JoinHandle<(ResponseHead, Piece)>,
    pub(crate) bodies: Body,
}

/// The next bytes of a body, and where the rest of it is. `None` if the file is shorter than it was.
type Piece = Option<(Bytes, Option<Rest>)>;

struct Rest {
    file: File,
    range: std::ops::Range<u64>,
}

#[derive(Default)]
pub(crate) struct Body {
    first: Option<Piece>,
    reading: Option<JoinHandle<Piece>>,
}

impl Rest {
    fn read(mut self) -> Piece {
        let mut bytes = vec![0; (self.range.end - self.range.start).min(PIECE) as usize];
        self.file.read_exact_at(&mut bytes, self.range.start).ok()?;
        self.range.start += bytes.len() as u64;
        Some((bytes.into(), (!self.range.is_empty()).then_some(self)))
    }
}

impl Call {
    pub(crate) fn start(site: Arc<Files>, request: &RequestHead) -> Self {
        let request = request.clone();
        let open = move || {
            let (mut head, piece) =
                match find::find(&site, &request).and_then(|found| respond::respond(found, &request)) {
                    Ok((head, rest)) => (head, rest.map_or(Some(Default::default()), Rest::read)),
                    Err(answer) => {
                        let Answer { head, body, .. } = *answer;
                        (head, Some((body, None)))
                    }
                };
            head.framing.has_body &= request.method != http::Method::HEAD;
            (head, piece)
        };
        Self { opening: spawn_blocking(open), bodies: Body::default() }
    }

    pub(crate) fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, Fault>> {
        let (head, first) = ready!(Pin::new(&mut self.opening).poll(cx)).map_err(|_| Fault::Closed)?;
        self.bodies.first = Some(first);
        Poll::Ready(Ok(head))
    }
}

impl Source for Body {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        let piece = match self.first.take() {
            Some(first) => first,
            None => ready!(Pin::new(self.reading.as_mut().ok_or(Fault::Closed)?).poll(cx)).ok().flatten(),
        };
        let (bytes, rest) = piece.ok_or(Fault::Closed)?;
        self.reading = rest.map(|rest| spawn_blocking(|| rest.read()));
        Poll::Ready(Ok(if self.reading.is_some() { Frame::Data(bytes) } else { Frame::Last(bytes) }))
    }
}

/// A request's body is dropped.
impl Sink for Body {
    fn poll_room(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        Poll::Ready(Ok(()))
    }

    fn put(&mut self, _: Frame) -> Result<(), Fault> {
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.poll_room(cx)
    }
}
