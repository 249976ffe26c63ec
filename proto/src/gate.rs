//! The gate in front of one instance, where a node's edge and its agent meet.
//!
//! All of an instance's work passes its gate, so going to sleep is one atomic step: close the gate if
//! nothing is inside. A request at an open gate costs a few atomic operations. One at a closed gate
//! parks, and the agent hears of it.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

/// Set in `Gate::word` while entering takes the lock: the gate is not open, or has a line.
const BARRED: u64 = 1 << 63;
/// After a wake one request is let in at once, and room is made for one more in each such time.
pub const PACE: Duration = Duration::from_millis(4);

/// The gates of a node, by instance id. One lasts as long as either side holds it.
#[derive(Clone, Debug, Default)]
pub struct Gates(Arc<Mutex<HashMap<u64, Weak<Gate>>>>);

pub struct Gate {
    pub id: u64,
    /// `BARRED`, and the number of requests inside.
    word: AtomicU64,
    is_open: AtomicBool,
    arrivals: AtomicU64,
    /// The last activity, in microseconds after `made`.
    active: AtomicU64,
    made: Instant,
    line: Mutex<Line>,
    wanted: Notify,
}

#[derive(Default)]
struct Line {
    state: Closure,
    /// Where the instance listens, and since when the gate is open.
    opened: Option<(SocketAddr, Instant)>,
    waiting: BTreeMap<u64, oneshot::Sender<Result<Pass, Barred>>>,
    next: u64,
}

/// Why a gate is not open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Closure {
    Asleep,
    #[default]
    Waking,
    /// After a failure. Requests wait only if no other instance can have them.
    Restarting,
    /// Requests do not wait.
    Barred(Barred),
}

/// Why a request is not let in. The public is told, so it holds nothing of the app's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barred {
    Failed(&'static str),
    TimedOut,
    /// The instance is gone for good.
    Retired,
}

/// One request inside a gate.
pub struct Pass {
    gate: Arc<Gate>,
    is_activity: bool,
}

/// A place in line, which is given up when this is dropped.
pub struct Parked {
    gate: Arc<Gate>,
    number: u64,
    admitted: oneshot::Receiver<Result<Pass, Barred>>,
}

impl Gates {
    pub fn all(&self) -> Vec<Arc<Gate>> {
        self.0.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub fn get(&self, instance: u64) -> Arc<Gate> {
        let mut gates = self.0.lock();
        if let Some(gate) = gates.get(&instance).and_then(Weak::upgrade) {
            return gate;
        }
        let gate = Arc::new(Gate {
            id: instance,
            word: BARRED.into(),
            is_open: false.into(),
            arrivals: 0.into(),
            active: 0.into(),
            made: Instant::now(),
            line: Mutex::default(),
            wanted: Notify::new(),
        });
        gates.retain(|_, gate| gate.strong_count() > 0);
        gates.insert(instance, Arc::downgrade(&gate));
        gate
    }
}

/// The edge's side.
impl Gate {
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// `None` while it is open.
    pub fn closure(&self) -> Option<Closure> {
        (!self.is_open()).then(|| self.line.lock().state)
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.line.lock().opened.map(|(address, _)| address)
    }

    /// Fails if the request would have to wait. A monitor's request is no `activity`.
    pub fn try_enter(self: &Arc<Self>, is_activity: bool) -> Option<Pass> {
        self.word.try_update(AcqRel, Acquire, |word| (word & BARRED == 0).then_some(word + 1)).ok()?;
        self.arrivals.fetch_add(is_activity.into(), Relaxed);
        Some(Pass { gate: self.clone(), is_activity })
    }

    pub fn park(self: &Arc<Self>) -> Result<Parked, Barred> {
        let mut line = self.line.lock();
        if let (Closure::Barred(why), false) = (line.state, self.is_open()) {
            return Err(why);
        }
        let ((sender, admitted), number) = (oneshot::channel(), line.next);
        line.next += 1;
        if line.state == Closure::Asleep {
            line.state = Closure::Waking;
        }
        line.waiting.insert(number, sender);
        self.word.fetch_or(BARRED, AcqRel);
        drop(line);
        self.arrivals.fetch_add(1, Relaxed);
        self.wanted.notify_one();
        self.admit();
        Ok(Parked { gate: self.clone(), number, admitted })
    }

    /// Has the instance woken, without waiting for that.
    pub fn rouse(&self) {
        let mut line = self.line.lock();
        if line.state == Closure::Asleep && !self.is_open() {
            line.state = Closure::Waking;
            self.wanted.notify_one();
        }
    }
}

/// The agent's side.
impl Gate {
    pub async fn wanted(&self) {
        self.wanted.notified().await;
    }

    pub fn in_flight(&self) -> u64 {
        self.word.load(Acquire) & !BARRED
    }

    pub fn parked(&self) -> usize {
        self.line.lock().waiting.len()
    }

    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Relaxed)
    }

    pub fn last_active(&self) -> Instant {
        self.made + Duration::from_micros(self.active.load(Relaxed))
    }

    pub fn touch(&self) {
        self.active.store(self.made.elapsed().as_micros() as u64, Relaxed);
    }

    /// [`Gate::admit`] must then be called at every [`PACE`] until the line is gone.
    pub fn open(self: &Arc<Self>, address: SocketAddr) {
        self.touch();
        let mut line = self.line.lock();
        line.opened = Some((address, Instant::now()));
        self.is_open.store(true, Relaxed);
        drop(line);
        self.admit();
    }

    /// Lets in as many from the head of the line as there is room for. Returns whether any are left.
    pub fn admit(self: &Arc<Self>) -> bool {
        let mut line = self.line.lock();
        let Some((_, since)) = line.opened.filter(|_| self.is_open()) else { return false };
        let (room, mut unclaimed) = (1 + since.elapsed().div_duration_f32(PACE) as u64, Vec::new());
        while self.in_flight() < room
            && let Some((_, waiter)) = line.waiting.pop_first()
        {
            self.word.fetch_add(1, AcqRel);
            unclaimed.extend(waiter.send(Ok(Pass { gate: self.clone(), is_activity: true })).err());
        }
        let has_line = !line.waiting.is_empty();
        if !has_line {
            self.word.fetch_and(!BARRED, AcqRel);
        }
        // Dropping a pass takes the lock.
        drop(line);
        drop(unclaimed);
        has_line
    }

    /// Closes it, unless a request is inside or has been since `active`.
    pub fn close_if_idle(&self, active: Instant) -> bool {
        let mut line = self.line.lock();
        if self.word.compare_exchange(0, BARRED, AcqRel, Acquire).is_err() {
            return false;
        }
        if self.last_active() > active {
            self.word.fetch_and(!BARRED, AcqRel);
            return false;
        }
        line.state = Closure::Asleep;
        self.is_open.store(false, Relaxed);
        true
    }

    /// Those inside stay. If it is barred, those in line are told so.
    pub fn close(&self, state: Closure) {
        self.close_telling(state, if let Closure::Barred(why) = state { Some(why) } else { None });
    }

    /// Turns those in line away, and leaves it asleep. That is one step, or one of them who came straight back
    /// could find it barred.
    pub fn turn_away(&self, why: Barred) {
        self.close_telling(Closure::Asleep, Some(why));
    }

    fn close_telling(&self, state: Closure, why: Option<Barred>) {
        let mut line = self.line.lock();
        self.word.fetch_or(BARRED, AcqRel);
        self.is_open.store(false, Relaxed);
        line.state = state;
        if let Some(why) = why {
            std::mem::take(&mut line.waiting).into_values().for_each(|waiter| drop(waiter.send(Err(why))));
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if self.is_activity {
            self.gate.touch();
        }
        if self.gate.word.fetch_sub(1, AcqRel) & BARRED != 0 {
            self.gate.admit();
        }
    }
}

impl Future for Parked {
    type Output = Result<Pass, Barred>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.admitted).poll(cx).map(|told| told.unwrap_or(Err(Barred::Retired)))
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        self.gate.line.lock().waiting.remove(&self.number);
    }
}

/// Gates are told apart by their instances.
impl PartialEq for Gate {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Gate {}

impl std::hash::Hash for Gate {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl std::fmt::Debug for Gate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "instance {:016x}", self.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 1);

    #[tokio::test]
    async fn the_line_goes_in_order_and_nobody_passes_it() {
        let gate = Gates::default().get(1);
        let mut line: Vec<_> = (0..1000).map(|_| gate.park().unwrap()).collect();
        drop(line.remove(1));
        gate.open(ADDRESS);
        assert!(gate.try_enter(true).is_none() && gate.parked() > 0 && !gate.close_if_idle(Instant::now()));
        for parked in line {
            drop(parked.await.unwrap());
        }
        assert!(gate.try_enter(true).is_some() && gate.close_if_idle(Instant::now()));
    }

    #[tokio::test]
    async fn whoever_is_turned_away_may_wait_again_at_once() {
        let gate = Gates::default().get(1);
        let parked = gate.park().unwrap();
        gate.turn_away(Barred::TimedOut);
        assert_eq!(parked.await.err(), Some(Barred::TimedOut));
        assert!(gate.park().is_ok());
        assert_eq!(gate.closure(), Some(Closure::Waking));
    }

    #[test]
    fn it_never_closes_on_a_request() {
        let (gate, done) = (Gates::default().get(1), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    if let Some(_inside) = gate.try_enter(true) {
                        assert!(gate.is_open());
                    }
                }
            });
            for _ in 0..20_000 {
                gate.open(ADDRESS);
                while !gate.close_if_idle(Instant::now()) {}
                assert_eq!(gate.in_flight(), 0);
            }
            done.store(true, Relaxed);
        });
    }
}
