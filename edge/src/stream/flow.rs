//! Moves the datagrams of one flow both ways. What can't be sent now is dropped, as a network would.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::io::{Interest, ReadBuf};
use tokio::net::UdpSocket;
use tokio::time::Instant;

use super::reach::{Link, Reached};
use crate::answer::Refusal;
use crate::attempt::Terms;
use crate::balance::App;
use crate::deadline::Deadline;
use crate::observe::Record;
use crate::worker::Worker;

/// How often a busy flow looks whether its upstream has been replaced, or fails its checks.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

thread_local! {
    /// Room for any datagram, or for a run of them that the kernel has merged.
    pub(super) static ROOM: RefCell<Vec<u8>> = RefCell::new(vec![0; 1 << 16]);
}

/// Towards an upstream.
pub(super) struct Socket {
    io: Rc<UdpSocket>,
    /// Ends only with an error, such as a refusal, which makes nothing readable.
    broken: Pin<Box<dyn Future<Output = io::Result<()>>>>,
}

impl From<UdpSocket> for Socket {
    fn from(io: UdpSocket) -> Self {
        let io = Rc::new(io);
        let watched = io.clone();
        let error = move |io: &UdpSocket| Err(io.take_error()?.unwrap_or(io::ErrorKind::WouldBlock.into()));
        Self { io, broken: Box::pin(async move { watched.async_io(Interest::ERROR, || error(&watched)).await }) }
    }
}

/// One side of a flow.
pub(super) trait Datagrams {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>>;

    fn send(&mut self, cx: &mut Context<'_>, datagram: Bytes) -> io::Result<()>;
}

impl Datagrams for Link {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        loop {
            match self {
                Self::Datagrams(socket) => {
                    let _ = socket.broken.as_mut().poll(cx)?;
                    return ROOM.with_borrow_mut(|room| {
                        let mut room = ReadBuf::new(room);
                        socket.io.poll_recv(cx, &mut room).map_ok(|()| Bytes::copy_from_slice(room.filled()))
                    });
                }
                Self::Wire(wire) => {
                    let _ = wire.poll_flush(cx)?;
                    let length = wire.input.first_chunk().map(|length| usize::from(u16::from_be_bytes(*length)));
                    if let Some(length) = length.filter(|length| wire.input.len() >= 2 + length) {
                        wire.input.advance(2);
                        return Poll::Ready(Ok(Bytes::copy_from_slice(&wire.input.split_to(length))));
                    }
                    if ready!(wire.poll_fill(cx))? == 0 {
                        return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
                    }
                }
            }
        }
    }

    fn send(&mut self, cx: &mut Context<'_>, datagram: Bytes) -> io::Result<()> {
        match self {
            // Not through the runtime, which takes a new socket for unwritable until it has looked.
            Self::Datagrams(socket) => match SockRef::from(&*socket.io).send(&datagram) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Err(error),
                _ => {}
            },
            Self::Wire(wire) => {
                if wire.poll_room(cx)?.is_ready() {
                    wire.output().extend((datagram.len() as u16).to_be_bytes());
                    wire.queue(datagram);
                }
                let _ = wire.poll_flush(cx)?;
            }
        }
        Ok(())
    }
}

/// Returns whether the flow may go on with another upstream. It ends if it `is_welcome` no longer at the app as that is now.
pub(super) async fn carry(
    worker: &Worker,
    client: &mut impl Datagrams,
    Reached { link: mut upstream, lease }: Reached,
    app: &App,
    terms: &Terms,
    record: &mut Record,
    is_welcome: impl Fn(&App) -> bool,
) -> bool {
    let own = terms.timeouts.map(|it| Duration::from_millis(it.stream_ms)).filter(|it| !it.is_zero());
    let (patience, peer) = (own.unwrap_or(worker.limits().flow_timeout), &lease.peer);
    let (mut active, mut reviewed, mut deadline) = (Instant::now(), Instant::now(), Deadline::default());
    let review = |now| match worker.shared.snapshot.load().app(app.spec.key().as_str()) {
        Some(app) if is_welcome(app) => (!app.still_has(peer, now)).then_some(true),
        _ => Some(false),
    };
    let carried = poll_fn(|cx| {
        let now = Instant::now();
        while let Poll::Ready(datagram) = upstream.poll_next(cx)? {
            peer.standing.answered();
            (active, record.progress.sent) = (now, record.progress.sent + datagram.len() as u64);
            let Ok(()) = client.send(cx, datagram) else { return Poll::Ready(Ok(false)) };
        }
        if now - reviewed >= REVIEW_EVERY {
            if let Some(may_go_on) = review(now) {
                return Poll::Ready(Ok(may_go_on));
            }
            reviewed = now;
        }
        while let Poll::Ready(datagram) = client.poll_next(cx) {
            let Ok(datagram) = datagram else { return Poll::Ready(Ok(false)) };
            active = now;
            record.progress.upload.received += datagram.len() as u64;
            upstream.send(cx, datagram)?;
        }
        deadline.poll(cx, active + patience).map(|()| Ok::<_, io::Error>(false))
    });
    carried.await.unwrap_or_else(|error| {
        if !peer.is_gateway {
            record.refusal = Some(Refusal::ConnectionRefused);
            if terms.port.is_none() {
                peer.standing.could_not_connect(peer, &error.to_string(), Instant::now());
            }
        }
        true
    })
}
