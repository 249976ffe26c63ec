//! One edge thread: its runtime, what it keeps for itself, and how it drains.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, Waker};
use std::time::Duration;

use http::HeaderValue;
use slab::Slab;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::Notify;
use tokio::time::{Instant, interval, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;
use zarpa_kernel::ring::{self, Io};

use crate::Shared;
use crate::connection::{Client, is_trusted};
use crate::listen::Lane;
use crate::observe::{self, LogBuffer, Spans, ThreadMetrics};
use crate::overload::{MEASURE_EVERY, Ticket};
use crate::settings::Limits;

use crate::upstream::Pools;

const SWEEP_EVERY: Duration = Duration::from_secs(1);
const FLUSH_LOG_EVERY: Duration = Duration::from_millis(100);
/// When a drain begins, a quiet client's next request may already be on its way.
const DRAIN_GRACE: Duration = Duration::from_millis(250);
/// Nobody waits for the drain after a handover, and a client that comes back is told to close.
const HANDOVER_GRACE: Duration = Duration::from_secs(5);
/// For a quiet client, while the node is short of something.
const TIGHT_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    pub(crate) shared: Arc<Shared>,
    pub(crate) itself: Weak<Self>,
    pub(crate) index: usize,
    pub(crate) pools: Pools,
    pub(crate) log: LogBuffer,
    pub(crate) spans: Spans,

    is_tight: Cell<bool>,
    /// Copies of requests that are on their way to a mirror.
    pub(crate) mirrored: AtomicUsize,
    /// The value of `Alt-Svc`.
    http3_offer: Option<HeaderValue>,
    /// The task of each open connection.
    connections: RefCell<Slab<Waker>>,
    /// Set once it drains: when quiet clients are no longer waited for.
    grace_ends: Cell<Option<Instant>>,
    emptied: Notify,
}

/// A connection's place on its thread. A drain ends when the last one is dropped.
pub(crate) struct Seat {
    worker: Rc<Worker>,
    key: usize,
}

pub(crate) fn local_runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().on_thread_unpark(ring::after_sleep).build_local(LocalOptions::default())
}

/// `running` is dropped when the thread has drained.
pub(crate) fn spawn(shared: Arc<Shared>, lane: Lane, running: TaskTrackerToken) -> io::Result<()> {
    let (started, outcome) = std::sync::mpsc::channel();
    std::thread::Builder::new().name(format!("edge-{}", lane.index)).spawn(move || {
        let _running = running;
        zarpa_kernel::process::ask_for_precedence();
        // Request ids come from this generator, and must differ between nodes.
        fastrand::seed(RandomState::new().hash_one(lane.index));
        let runtime = match local_runtime() {
            Ok(runtime) => runtime,
            Err(error) => return drop(started.send(Err(error))),
        };
        let _ = started.send(Ok(()));
        let offer = shared.settings.offers_http3.then(|| format!("h3=\":{}\"; ma=86400", shared.settings.https_port));
        let worker = Rc::new_cyclic(|itself| Worker {
            itself: itself.clone(),
            mirrored: AtomicUsize::new(0),
            shared,
            index: lane.index,
            pools: Pools::default(),
            log: LogBuffer::default(),
            spans: Spans::default(),

            is_tight: Cell::new(false),
            http3_offer: offer.and_then(|offer| offer.try_into().ok()),
            connections: RefCell::default(),
            grace_ends: Cell::new(None),
            emptied: Notify::new(),
        });
        runtime.block_on(worker.run(lane));
    })?;
    outcome.recv().map_err(io::Error::other)?
}

impl Worker {
    async fn run(self: Rc<Self>, lane: Lane) {
        self.choose_io();
        self.every(SWEEP_EVERY, |worker| worker.pools.sweep());
        self.every(MEASURE_EVERY, Self::follow_overload);
        tokio::task::spawn_local(observe::export(self.clone()));
        if self.shared.access_log.is_some() {
            self.every(FLUSH_LOG_EVERY, Self::flush_log);
        }
        if let Err(error) = lane.run(&self).await {
            tracing::error!("edge thread {} has stopped accepting: {error}", self.index);
        }

        let (limits, has_successor) = (self.limits(), self.shared.has_successor.load(Relaxed));
        let (grace, patience) =
            if has_successor { (HANDOVER_GRACE, limits.handover_timeout) } else { (DRAIN_GRACE, limits.drain_timeout) };
        self.grace_ends.set(Some(Instant::now() + grace));
        self.hurry();
        let emptied = async {
            while !self.connections.borrow().is_empty() {
                self.emptied.notified().await;
            }
        };
        if timeout(patience, emptied).await.is_err() {
            tracing::warn!("closing {} connections that outlasted the drain", self.connections.borrow().len());
        }
        self.flush_log();
        observe::export_last(&self).await;
    }

    /// Traffic matters more than the flag, so even `--io uring` falls back.
    fn choose_io(&self) {
        let wanted = self.shared.settings.io;
        match (wanted != Io::Epoll).then(ring::start) {
            Some(Err(error)) if wanted == Io::Uring => {
                tracing::error!("edge thread {} uses epoll, as io_uring is refused: {error}", self.index);
            }
            Some(Err(error)) if self.index == 0 => {
                tracing::info!("the edge uses epoll, as io_uring is refused: {error}");
            }
            _ => {}
        }
    }

    /// Has each connection look at its deadline again.
    fn hurry(&self) {
        self.connections.borrow().iter().for_each(|(_, task)| task.wake_by_ref());
    }

    fn follow_overload(&self) {
        let is_tight = self.shared.overload.is_tight();
        if is_tight {
            self.pools.close_idle();
            (self.shared.settings.trim_memory)();
        }
        if !self.is_tight.replace(is_tight) && is_tight {
            self.hurry();
        }
    }

    /// `None` if a connection from `address` is to be closed at once.
    pub(crate) fn admit(&self, address: IpAddr) -> Option<Ticket> {
        let client = Some(address.to_canonical()).filter(|address| !is_trusted(self, *address));
        let ticket = self.shared.overload.admit(client, self.limits());
        self.metrics().turned_away.add(ticket.as_ref().is_none_or(|it| it.is_excess).into());
        ticket
    }

    fn every(self: &Rc<Self>, period: Duration, work: fn(&Self)) {
        let worker = self.clone();
        tokio::task::spawn_local(async move {
            let mut ticks = interval(period);
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                work(&worker);
            }
        });
    }

    fn flush_log(&self) {
        if let Some(log) = &self.shared.access_log {
            self.log.flush(log);
        }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.shared.settings.limits
    }

    /// A head that has passed another edge's limits has since been added to.
    pub(crate) fn limits_for(&self, client: &Client) -> Limits {
        match client.node {
            Some(_) => Limits {
                head_size: Limits::MAX_HEAD_SIZE,
                head_fields: Limits::MAX_HEAD_FIELDS,
                resets: u32::MAX,
                ..*self.limits()
            },
            None => *self.limits(),
        }
    }

    /// Not where client certificates are asked for, which HTTP/3 does not do.
    pub(crate) fn http3_offer(&self, client: &Client) -> Option<&HeaderValue> {
        self.http3_offer.as_ref().filter(|_| client.secure && client.node.is_none() && client.shown.is_none())
    }

    pub(crate) fn metrics(&self) -> &ThreadMetrics {
        self.shared.metrics.thread(self.index)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.grace_ends.get().is_some()
    }

    /// How long a quiet client is waited for now.
    pub(crate) fn patience(&self, usual: Duration) -> Duration {
        if self.is_tight.get() { usual.min(TIGHT_PATIENCE) } else { usual }
    }

    /// Until when to wait for a client that has not begun a request, and was given the `usual` time that ends at `due`.
    pub(crate) fn cut_short(&self, client: &Client, due: Instant, usual: Duration) -> Instant {
        // One past a limit was given little time to begin with.
        let due = if self.is_tight.get() && !client.is_excess {
            due.checked_sub(usual - self.patience(usual)).unwrap_or(due)
        } else {
            due
        };
        self.grace_ends.get().map_or(due, |end| due.min(end))
    }

    pub(crate) fn seat(self: &Rc<Self>) -> Seat {
        self.metrics().opened.add(1);
        Seat { worker: self.clone(), key: self.connections.borrow_mut().insert(Waker::noop().clone()) }
    }
}

impl Seat {
    pub(crate) fn worker(&self) -> &Rc<Worker> {
        &self.worker
    }

    /// Has the calling task polled when a drain or a shortage begins, at no cost to its requests until then.
    pub(crate) async fn wake_when_hurried(&self) {
        let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        self.worker.connections.borrow_mut()[self.key] = task;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.worker.metrics().closed.add(1);
        let mut connections = self.worker.connections.borrow_mut();
        connections.remove(self.key);
        if connections.is_empty() {
            self.worker.emptied.notify_one();
        }
    }
}
