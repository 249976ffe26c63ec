//! One edge thread: its runtime, what it keeps for itself, and how it drains.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use slab::Slab;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};
use tokio::sync::Notify;
use tokio::time::{Instant, interval, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::Shared;
use crate::connection::Client;
use crate::listen::Lane;
use crate::observe::{LogBuffer, ThreadMetrics};
use crate::settings::Limits;
use crate::upstream::Pools;

const SWEEP_EVERY: Duration = Duration::from_secs(1);
const FLUSH_LOG_EVERY: Duration = Duration::from_millis(100);
/// When a drain begins, a quiet client's next request may already be on its way.
const DRAIN_GRACE: Duration = Duration::from_millis(250);

pub(crate) struct Worker {
    pub(crate) shared: Arc<Shared>,
    pub(crate) index: usize,
    pub(crate) pools: Pools,
    pub(crate) log: LogBuffer,
    /// The task of each open connection.
    connections: RefCell<Slab<Waker>>,
    draining_since: Cell<Option<Instant>>,
    emptied: Notify,
}

/// A connection's place on its thread. A drain ends when the last one is dropped.
pub(crate) struct Seat {
    worker: Rc<Worker>,
    key: usize,
}

pub(crate) fn local_runtime() -> io::Result<LocalRuntime> {
    Builder::new_current_thread().enable_all().build_local(LocalOptions::default())
}

/// `running` is dropped when the thread has drained.
pub(crate) fn spawn(shared: Arc<Shared>, lane: Lane, running: TaskTrackerToken) -> io::Result<()> {
    let (started, outcome) = std::sync::mpsc::channel();
    std::thread::Builder::new().name(format!("edge-{}", lane.index)).spawn(move || {
        let _running = running;
        // Request ids come from this generator, and must differ between nodes.
        fastrand::seed(RandomState::new().hash_one(lane.index));
        let runtime = match local_runtime() {
            Ok(runtime) => runtime,
            Err(error) => return drop(started.send(Err(error))),
        };
        let _ = started.send(Ok(()));
        let worker = Rc::new(Worker {
            shared,
            index: lane.index,
            pools: Pools::default(),
            log: LogBuffer::default(),
            connections: RefCell::default(),
            draining_since: Cell::new(None),
            emptied: Notify::new(),
        });
        runtime.block_on(worker.run(lane));
    })?;
    outcome.recv().map_err(io::Error::other)?
}

impl Worker {
    async fn run(self: Rc<Self>, lane: Lane) {
        self.every(SWEEP_EVERY, |worker| worker.pools.sweep());
        if self.shared.access_log.is_some() {
            self.every(FLUSH_LOG_EVERY, Self::flush_log);
        }
        if let Err(error) = lane.run(&self).await {
            tracing::error!("edge thread {} has stopped accepting: {error}", self.index);
        }

        self.draining_since.set(Some(Instant::now()));
        self.connections.borrow().iter().for_each(|(_, task)| task.wake_by_ref());
        let emptied = async {
            while !self.connections.borrow().is_empty() {
                self.emptied.notified().await;
            }
        };
        if timeout(self.limits().drain_timeout, emptied).await.is_err() {
            tracing::warn!("closing {} connections that outlasted the drain", self.connections.borrow().len());
        }
        self.flush_log();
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

    pub(crate) fn metrics(&self) -> &ThreadMetrics {
        self.shared.metrics.thread(self.index)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining_since.get().is_some()
    }

    /// How long to wait for a client that has not begun a request: until `due`, unless draining.
    pub(crate) fn cut_short(&self, due: Instant) -> Instant {
        self.draining_since.get().map_or(due, |since| due.min(since + DRAIN_GRACE))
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

    /// Has the calling task polled when a drain begins, at no cost to its requests until then.
    pub(crate) async fn wake_on_drain(&self) {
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
