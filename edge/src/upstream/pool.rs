//! The connections that one thread keeps open to upstreams.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::Call;
use super::dial::{Connected, DialError, Purpose, dial};
use crate::answer::Refusal;
use crate::balance::{Peer, Transport};
use crate::http2::Channel;
use crate::message::{Fault, RequestHead};
use crate::wire::Wire;

/// For each upstream, on each thread.
const MAX_IDLE: usize = 1024;
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

/// An HTTP/1 upstream may close an idle connection just as a request is written to it, and nobody
/// can tell whether it was read. A request that can't be replayed therefore takes only a connection
/// that has been idle for less time than any server waits.
const SURELY_OPEN: Duration = Duration::from_millis(150);

/// Keyed by peer, so that a change of routes leaves them alone.
#[derive(Default)]
pub(crate) struct Pools(RefCell<HashMap<u64, Pool>>);

struct Pool {
    peer: Weak<Peer>,
    /// HTTP/1 connections, the most recently used last.
    idle: VecDeque<(Wire, Instant)>,
    channels: Vec<Rc<Channel>>,
    /// Held while dialling what may become a channel, so that a burst of requests shares one.
    dialling: Option<Rc<Mutex<()>>>,
    /// Its fence has come to forbid its address, which may happen while connections to that are open.
    is_barred: bool,
}

impl Pools {
    fn of(&self, peer: &Arc<Peer>) -> RefMut<'_, Pool> {
        RefMut::map(self.0.borrow_mut(), |pools| {
            pools.entry(peer.id).or_insert_with(|| Pool {
                peer: Arc::downgrade(peer),
                idle: VecDeque::new(),
                channels: Vec::new(),
                dialling: (!matches!(peer.transport, Transport::Http)).then(Rc::default),
                is_barred: false,
            })
        })
    }

    /// Starts the request on a connection that is open already. `fresh` passes over idle ones.
    pub(crate) fn reuse(
        &self,
        peer: &Arc<Peer>,
        head: &RequestHead,
        fresh: bool,
        now: Instant,
    ) -> Option<Result<Call, Fault>> {
        let mut pool = self.of(peer);
        if !head.upgrade
            && let Some(channel) = pool.channel()
        {
            return Some(Call::start(Connected::Http2(channel), head));
        }
        while !fresh && let Some((mut wire, since)) = pool.idle.pop_back() {
            if !head.is_replayable() && now.duration_since(since) > SURELY_OPEN {
                // The others are older still. This one makes way for the new connection.
                break;
            }
            if is_quiet(&mut wire) {
                return Some(Call::start(Connected::Http1(wire), head));
            }
        }
        None
    }

    pub(crate) async fn open(
        &self,
        peer: &Arc<Peer>,
        head: &RequestHead,
        header: &[u8],
        patience: Duration,
    ) -> Result<Result<Call, Fault>, DialError> {
        let connected = timeout(patience, self.connect(peer, head.upgrade, header))
            .await
            .map_err(|_| Refusal::ConnectTimeout)??;
        Ok(Call::start(connected, head))
    }

    async fn connect(&self, peer: &Arc<Peer>, for_upgrade: bool, header: &[u8]) -> Result<Connected, DialError> {
        let purpose = if for_upgrade { Purpose::Upgrade } else { Purpose::Requests };
        if !header.is_empty() {
            return dial(peer, purpose, header).await;
        }
        let dialling = self.of(peer).dialling.clone().filter(|_| !for_upgrade);
        let mut turn = None;
        if let Some(dialling) = &dialling {
            turn = Some(dialling.lock().await);
            let mut pool = self.of(peer);
            if let Some(channel) = pool.channel() {
                return Ok(Connected::Http2(channel));
            }
            turn.take_if(|_| pool.dialling.is_none());
        }
        let connected = dial(peer, purpose, header).await?;
        match &connected {
            Connected::Http2(channel) => self.of(peer).channels.push(channel.clone()),
            // It chose HTTP/1.1, so each request needs a connection and none should wait for another's.
            Connected::Http1(_) if turn.is_some() => self.of(peer).dialling = None,
            Connected::Http1(_) | Connected::Files(_) => {}
        }
        Ok(connected)
    }

    /// Takes back the connection of a call that ended well.
    pub(crate) fn keep(&self, peer: &Arc<Peer>, call: Call, now: Instant) {
        if let Call::Http1(call) = call
            && let Some(wire) = call.into_idle()
        {
            let mut pool = self.of(peer);
            if pool.is_barred {
                return;
            }
            if pool.idle.len() >= MAX_IDLE {
                pool.idle.pop_front();
            }
            pool.idle.push_back((wire, now));
        }
    }

    /// For a node that is short of descriptors or of memory.
    pub(crate) fn close_idle(&self) {
        self.0.borrow_mut().values_mut().for_each(|pool| pool.idle = VecDeque::new());
    }

    /// Closes connections that are dead, long unused, forbidden, or to an upstream that no app has any more.
    pub(crate) fn sweep(&self) {
        let now = Instant::now();
        self.0.borrow_mut().retain(|_, pool| {
            pool.is_barred = pool.peer.upgrade().is_some_and(|peer| peer.admit(None).is_err());
            if pool.is_barred {
                (pool.idle, pool.channels) = Default::default();
                return true;
            }
            if pool.peer.upgrade().is_some_and(|peer| peer.gate().is_some_and(|gate| !gate.is_open())) {
                // Those to a sleeping instance are closed while it can still answer, or else after its wake. A FIN to a
                // stopped container starts an ARP query, and a wake then waits up to a second for that to be repeated.
                pool.idle.retain_mut(|(wire, _)| !is_quiet(wire));
            } else {
                pool.idle.retain_mut(|(wire, since)| now - *since < IDLE_LIFETIME && is_quiet(wire));
            }
            // A node that has crashed has said nothing, as its mesh went with it.
            let is_cut_off = pool.peer.upgrade().is_some_and(|peer| peer.is_cut_off());
            pool.channels.retain(|channel| {
                channel.is_usable()
                    && channel.idle_since().is_none_or(|since| now - since < IDLE_LIFETIME && !is_cut_off)
            });
            let awaited = pool.dialling.as_ref().is_some_and(|lock| Rc::strong_count(lock) > 1);
            pool.peer.strong_count() > 0 && (awaited || !pool.idle.is_empty() || !pool.channels.is_empty())
        });
    }
}

impl Pool {
    fn channel(&mut self) -> Option<Rc<Channel>> {
        self.channels.iter().find(|channel| channel.has_room() && channel.is_usable()).cloned()
    }
}

/// An idle upstream has nothing to say. This asks the runtime, and makes no system call.
fn is_quiet(wire: &mut Wire) -> bool {
    let probe = std::future::poll_fn(|cx| wire.poll_fill(cx));
    std::pin::pin!(tokio::task::unconstrained(probe)).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}
