//! One other node: its WireGuard tunnel and its paths, and what keeps both alive.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use boringtun::noise::{Tunn, TunnResult};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::Shared;
use crate::back_off::BackOff;
use crate::path::{MTU, Paths, Probe, Route};
use crate::probe::Echo;

/// What WireGuard adds to a packet.
pub(crate) const OVERHEAD: usize = 32;
pub(crate) const MAX_DATAGRAM: usize = MTU as usize + OVERHEAD;
pub(crate) const DATA: u8 = 4;
/// After its last packet, for which a peer counts as busy.
const BUSY_FOR: Duration = Duration::from_secs(5);
/// For a new session to prove a path, before another is made.
const PROOF_PATIENCE: Duration = Duration::from_secs(3);
const MAX_RTT: Duration = Duration::from_secs(5);

pub(crate) struct Peer {
    pub(crate) id: u64,
    pub(crate) name: String,
    pub(crate) ip: Ipv4Addr,
    pub(crate) key: [u8; 32],
    /// What its datagrams name it by.
    pub(crate) index: u32,
    /// Taken once for a batch of packets, and as a rule by one shard only.
    pub(crate) tunnel: Mutex<Tunnel>,
    /// When each probe that is answered was sent, and its round trip.
    answers: broadcast::Sender<(u64, Duration)>,
}

pub(crate) struct Tunnel {
    pub(crate) noise: Tunn,
    pub(crate) paths: Paths,
    /// Bytes of packets, without probes.
    pub(crate) sent: u64,
    pub(crate) received: u64,
    /// Our own address as the peer sees it, and the peer's on the last direct path that worked.
    pub(crate) seen_as: Option<SocketAddr>,
    pub(crate) last_direct: Option<SocketAddr>,
    handshakes: BackOff,
    /// `sent` when it was last seen to grow, and when that was.
    activity: (u64, Option<Instant>),
}

impl Peer {
    pub(crate) fn new(id: u64, name: String, ip: Ipv4Addr, key: [u8; 32], index: u32, noise: Tunn) -> Self {
        let tunnel = Tunnel {
            noise,
            paths: Paths::default(),
            sent: 0,
            received: 0,
            seen_as: None,
            last_direct: None,
            handshakes: BackOff::new(Duration::from_millis(500), Duration::from_secs(10)),
            activity: (0, None),
        };
        Self { id, name, ip, key, index, tunnel: Mutex::new(tunnel), answers: broadcast::Sender::new(8) }
    }

    /// Tries these routes at once, be they new or known.
    pub(crate) fn try_routes(&self, shared: &Shared, routes: impl IntoIterator<Item = Route>) {
        let mut tunnel = self.tunnel.lock();
        routes.into_iter().for_each(|route| tunnel.paths.renew(route));
        tunnel.handshakes.reset();
        self.tend(shared, &mut tunnel);
    }

    /// The side that has answered has no session until the first packet, and must not begin another meanwhile.
    pub(crate) fn shook_hands(&self, shared: &Shared, tunnel: &mut Tunnel) {
        tunnel.handshakes.put_off(Instant::now() + PROOF_PATIENCE);
        self.tend(shared, tunnel);
    }

    /// Sends whatever is due: handshakes, keep-alives, probes, and packets that have waited for a session.
    pub(crate) fn tend(&self, shared: &Shared, tunnel: &mut Tunnel) {
        let (now, room) = (Instant::now(), &mut [0; MAX_DATAGRAM]);
        if let TunnResult::WriteToNetwork(datagram) = tunnel.noise.update_timers(room) {
            self.send(shared, &tunnel.paths, datagram);
        }
        let session = tunnel.noise.time_since_last_handshake();
        if session.is_some() && tunnel.paths.proven().is_some() {
            tunnel.handshakes.reset();
        } else if session.is_none_or(|age| age > PROOF_PATIENCE)
            && tunnel.paths.current().is_some()
            && tunnel.handshakes.is_due(now)
            && let TunnResult::WriteToNetwork(datagram) = tunnel.noise.format_handshake_initiation(room, true)
        {
            // The peer may have restarted, and then no probe means anything to it.
            self.send(shared, &tunnel.paths, datagram);
        }
        if session.is_none() && tunnel.paths.proven().is_none() {
            return;
        }
        while session.is_some()
            && let TunnResult::WriteToNetwork(datagram) = tunnel.noise.decapsulate(None, &[], room)
        {
            self.send(shared, &tunnel.paths, datagram);
        }
        if tunnel.sent != tunnel.activity.0 {
            tunnel.activity = (tunnel.sent, Some(now));
        }
        for probe in tunnel.paths.poll(now, tunnel.activity.1.is_some_and(|at| now < at + BUSY_FOR)) {
            self.probe(shared, tunnel, probe);
        }
    }

    /// A handshake tries every route, unless one is known to work.
    pub(crate) fn send(&self, shared: &Shared, paths: &Paths, datagram: &[u8]) {
        match paths.current() {
            Some((route, _)) if datagram[0] == DATA || paths.is_sound() => shared.send(route, self.id, datagram),
            _ => paths.routes().for_each(|route| shared.send(route, self.id, datagram)),
        }
    }

    /// Returns the time that it carries.
    fn probe(&self, shared: &Shared, tunnel: &mut Tunnel, Probe { route, path, size }: Probe) -> u64 {
        let sent_us = shared.started.elapsed().as_micros() as u64;
        self.echo(shared, tunnel, route, Echo { is_answer: false, path, size, sent_us, seen_from: None });
        sent_us
    }

    fn echo(&self, shared: &Shared, tunnel: &mut Tunnel, route: Route, echo: Echo) {
        let (packet, room) = (&mut [0; _], &mut [0; MAX_DATAGRAM]);
        if let TunnResult::WriteToNetwork(datagram) =
            tunnel.noise.encapsulate(echo.write(shared.ip, self.ip, packet), room)
        {
            shared.send(route, self.id, datagram);
        }
    }

    pub(crate) fn take_echo(&self, shared: &Shared, tunnel: &mut Tunnel, route: Route, echo: Echo) {
        if !echo.is_answer {
            return self.echo(shared, tunnel, route, Echo { is_answer: true, seen_from: route.remote(), ..echo });
        }
        let rtt = shared.started.elapsed().saturating_sub(Duration::from_micros(echo.sent_us));
        // A peer that was frozen answers all that has queued up.
        if rtt > MAX_RTT || !tunnel.paths.goes_by(echo.path, route) {
            return;
        }
        tunnel.paths.answered(echo.path, echo.size, rtt);
        if let Some((Probe { route: Route::Direct(endpoints), path, .. }, _)) = tunnel.paths.proven()
            && path == echo.path
        {
            (tunnel.seen_as, tunnel.last_direct) = (echo.seen_from, Some(endpoints.remote));
        }
        let _ = self.answers.send((echo.sent_us, rtt));
    }

    /// One probe by the path that traffic takes. It returns only if that is answered.
    pub(crate) async fn ping(&self, shared: &Shared) -> Option<Duration> {
        let mut answers = self.answers.subscribe();
        let sent_us = {
            let mut tunnel = self.tunnel.lock();
            let (probe, _) = tunnel.paths.proven()?;
            self.probe(shared, &mut tunnel, probe)
        };
        loop {
            if let Ok((answered, rtt)) = answers.recv().await
                && answered == sent_us
            {
                return Some(rtt);
            }
        }
    }
}
