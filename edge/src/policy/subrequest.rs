//! A request of the edge's own to an app: it is balanced, wakes the app and crosses nodes like any other.

use std::task::{Context, Poll};

use bytes::Bytes;
use zarpa_proto::key::Key;

use crate::attempt::{self, InFlight, Terms};
use crate::balance::App;
use crate::deadline::Deadline;
use crate::message::{Downstream, Fault, Frame, Framing, Kind, Presence, RequestHead, ResponseHead, Sink, Source};
use crate::observe::Record;
use crate::worker::Worker;

/// Of a response's body. The rest is read and dropped.
const MAX_KEPT: usize = 256 << 10;
/// On each thread. A mirror that is slow misses requests, and slows nobody.
const MAX_MIRRORED: usize = 128;

/// Stands where a client would.
#[derive(Default)]
struct Caller {
    sending: Bytes,
    head: Option<ResponseHead>,
    body: Vec<u8>,
}

pub(super) async fn fetch(worker: &Worker, app: &Key, head: RequestHead, body: Bytes) -> Option<(ResponseHead, Bytes)> {
    let app = worker.shared.snapshot.load().app(app.as_str())?.clone();
    fetch_from(worker, &app, head, body).await
}

/// `None` unless the app has given a whole response.
pub(crate) async fn fetch_from(
    worker: &Worker,
    app: &App,
    mut head: RequestHead,
    body: Bytes,
) -> Option<(ResponseHead, Bytes)> {
    let (mut caller, mut record) = (Caller { sending: body, ..Caller::default() }, Record::new());
    attempt::forward(worker, app, &Terms::default(), &mut head, &mut caller, &mut Deadline::default(), &mut record)
        .await
        .ok()?;
    record.count(worker, Some(app));
    caller.head.filter(|_| !record.aborted).map(|head| (head, caller.body.into()))
}

/// Sends a copy of a request, and drops the answer.
pub(super) fn mirror(worker: &Worker, app: &Key, head: &RequestHead, body: Bytes) {
    let length = (head.framing.has_body || !body.is_empty()).then_some(body.len() as u64);
    let mut head = RequestHead { framing: Framing { length, has_body: !body.is_empty() }, ..head.clone() };
    head.fields.remove(&[Kind::Expect]);
    let (Some(worker), app) = (worker.itself.upgrade(), app.clone()) else { return };
    tokio::task::spawn_local(async move {
        let (_counted, others) = InFlight::enter(&worker.mirrored);
        if others < MAX_MIRRORED {
            // Its answer may be a stream without end.
            let _ = tokio::time::timeout(worker.limits().upstream_timeout, fetch(&worker, &app, head, body)).await;
        }
    });
}

impl Downstream for Caller {
    fn bodies(&mut self) -> &mut (impl Source + Sink) {
        self
    }

    fn send_head(&mut self, head: &ResponseHead) -> Result<(), Fault> {
        self.head = Some(head.clone());
        Ok(())
    }

    fn presence(&mut self, _: &mut Context<'_>) -> Presence {
        Presence::Present
    }

    fn abort(&mut self, _: h2::Reason) {}
}

impl Source for Caller {
    fn poll_frame(&mut self, _: &mut Context<'_>) -> Poll<Result<Frame, Fault>> {
        Poll::Ready(Ok(Frame::Last(std::mem::take(&mut self.sending))))
    }
}

impl Sink for Caller {
    fn poll_room(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        Poll::Ready(Ok(()))
    }

    fn put(&mut self, frame: Frame) -> Result<(), Fault> {
        if let Frame::Data(data) | Frame::Last(data) = frame {
            self.body.extend(&data[..data.len().min(MAX_KEPT - self.body.len())]);
        }
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        self.poll_room(cx)
    }
}
