//! Which way packets go to one peer. It has no socket and no clock: it is told of routes, answers
//! and the time, and says what to probe.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

/// The device's. With WireGuard's 32 bytes, UDP and IPv6, it makes 1500.
pub(crate) const MTU: u16 = 1420;
/// What any path is taken to carry, as it makes the 1280 that IPv6 guarantees.
const LEAST_SIZE: u16 = 1200;
const SIZES: [u16; 7] = [1240, 1280, 1320, 1340, 1360, 1400, MTU];
/// What one QUIC datagram holds on most paths. Where it does not, the relay's link splits it.
const RELAYED_SIZE: u16 = 1360;
const MAX_PATHS: usize = 24;

/// Between probes of the chosen path. Some NATs forget a flow after 20 s.
const WHILE_BUSY: Duration = Duration::from_secs(1);
const WHILE_IDLE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(300);
const MAX_RETRY: Duration = Duration::from_secs(3);
const MAX_BACK_OFF: Duration = Duration::from_secs(10);
/// Between probes of a direct path while another one works.
const ON_STANDBY: Duration = Duration::from_secs(60);
const MEASURE_AGAIN: Duration = Duration::from_secs(10);

/// After this many probes without an answer, the other paths are tried; any that answers is
/// better; and the path is given up.
const DOUBTED: u32 = 2;
const FAILING: u32 = 4;
const LOST: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Direct(Endpoints),
    /// Over the link to this node, which may be the peer itself.
    Relay(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Endpoints {
    pub(crate) remote: SocketAddr,
    /// The address of ours that the peer last sent to. Its NAT would drop an answer from another.
    pub(crate) local: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Probe {
    pub(crate) route: Route,
    pub(crate) path: u32,
    /// Zero for as small as can be.
    pub(crate) size: u16,
}

#[derive(Default)]
pub(crate) struct Paths {
    all: Vec<Path>,
    /// The one that is proven, and its round trip.
    chosen: Option<(u32, Duration)>,
    last_heard: Option<u32>,
    made: u32,
}

struct Path {
    id: u32,
    route: Route,
    unanswered: u32,
    probed: Option<Instant>,
    /// The largest packet that it is known to carry.
    size: u16,
    measured: Option<Instant>,
}

impl Route {
    pub(crate) fn to(remote: SocketAddr) -> Self {
        Self::Direct(Endpoints { remote, local: None })
    }

    pub(crate) fn remote(self) -> Option<SocketAddr> {
        if let Self::Direct(endpoints) = self { Some(endpoints.remote) } else { None }
    }

    pub(crate) fn is_direct(self) -> bool {
        self.remote().is_some()
    }

    fn is(self, other: Self) -> bool {
        self == other || (self.is_direct() && self.remote() == other.remote())
    }
}

impl Paths {
    /// Returns whether it is new.
    pub(crate) fn add(&mut self, route: Route) -> bool {
        let made = self.made;
        self.entry(route).id > made
    }

    /// Adds it, or has it tried again as if it were new.
    pub(crate) fn renew(&mut self, route: Route) {
        let chosen = self.chosen_id();
        Some(self.entry(route)).filter(|path| Some(path.id) != chosen).into_iter().for_each(Path::start_over);
    }

    pub(crate) fn remove(&mut self, route: Route) {
        self.all.retain(|path| !path.route.is(route));
        if self.chosen.is_some() && self.chosen_path().is_none() {
            self.chosen = None;
            self.all.iter_mut().for_each(Path::start_over);
        }
    }

    /// The peer has sent something by this route. That proves one direction only.
    pub(crate) fn heard(&mut self, route: Route) {
        let (is_wanted, chosen) = (!self.is_direct(), self.chosen_id());
        let path = self.entry(route);
        path.route = route;
        if is_wanted && Some(path.id) != chosen && path.unanswered >= FAILING {
            path.start_over();
        }
        self.last_heard = Some(path.id);
    }

    /// A path is only ever chosen here, on fresh proof.
    pub(crate) fn answered(&mut self, id: u32, size: u16, rtt: Duration) {
        let held = self.chosen_path().map(|path| (path.route.is_direct(), path.unanswered)).zip(self.chosen);
        let Some(path) = self.all.iter_mut().find(|path| path.id == id) else { return };
        if path.route.is_direct() && path.unanswered > DOUBTED && size < path.size {
            (path.size, path.measured) = (LEAST_SIZE, None);
        }
        (path.size, path.unanswered) = (path.size.max(size.min(MTU)), 0);
        let is_better = held.is_none_or(|((is_direct, unanswered), (chosen, its_rtt))| {
            let is_much_faster = rtt + Duration::from_millis(2) < its_rtt * 2 / 3;
            chosen == id || unanswered >= FAILING || (path.route.is_direct(), is_much_faster) > (is_direct, false)
        });
        if is_better {
            let before = self.chosen.filter(|(chosen, _)| *chosen == id).map_or(rtt, |(_, before)| before);
            self.chosen = Some((id, (before + rtt) / 2));
        }
    }

    /// The probes to send now. While the peer `is_busy`, a path's death and its size matter more.
    pub(crate) fn poll(&mut self, now: Instant, is_busy: bool) -> Vec<Probe> {
        let mut probes = self.poll_chosen(now, is_busy);
        let (chosen, is_direct) = (self.chosen_id(), self.is_direct());
        let is_calm = self.chosen_path().is_some_and(|path| path.unanswered < DOUBTED);
        for path in self.all.iter_mut().filter(|path| Some(path.id) != chosen) {
            let pause = match (is_calm, is_direct, path.route, path.unanswered) {
                (true, _, Route::Relay(_), _) => continue,
                (true, true, _, 0 | FAILING..) => ON_STANDBY,
                (.., ..LOST) => RETRY,
                (.., unanswered) => MAX_BACK_OFF.min(Duration::from_secs(1 << (unanswered - LOST).min(8))),
            };
            probes.extend(path.probe_after(pause, now, 0));
        }
        probes
    }

    fn poll_chosen(&mut self, now: Instant, is_busy: bool) -> Vec<Probe> {
        let Some((id, rtt)) = self.chosen else { return Vec::new() };
        let Some(path) = self.all.iter_mut().find(|path| path.id == id) else { return Vec::new() };
        let is_unmeasured = path.measured.is_none_or(|at| is_busy && now >= at + MEASURE_AGAIN);
        let mut probes = Vec::new();
        if path.route.is_direct() && path.unanswered == 0 && is_unmeasured {
            path.measured = Some(now);
            probes.extend(SIZES.into_iter().filter(|size| *size > path.size).map(|size| path.probe(size)));
        }
        let pause = match path.unanswered {
            0 if is_busy => WHILE_BUSY,
            0 => WHILE_IDLE,
            _ => (3 * rtt).clamp(RETRY, MAX_RETRY),
        };
        // If only the small ones are answered, the path has shrunk.
        let size = if is_busy && path.unanswered < DOUBTED { path.size } else { 0 };
        let Some(probe) = path.probe_after(pause, now, size) else { return probes };
        match path.unanswered {
            DOUBTED => self.all.iter_mut().filter(|path| path.id != id).for_each(Path::start_over),
            LOST.. => (self.chosen, self.last_heard) = (None, None),
            _ => {}
        }
        probes.push(probe);
        probes
    }

    /// Where traffic goes, and in what size. Until a path is proven, that is the best guess.
    pub(crate) fn current(&self) -> Option<(Route, u16)> {
        let heard = || self.all.iter().find(|path| Some(path.id) == self.last_heard);
        let guess = || self.all.iter().min_by_key(|path| path.route.is_direct());
        self.chosen_path().or_else(heard).or_else(guess).map(|path| (path.route, path.size))
    }

    /// The path that works, and its round trip.
    pub(crate) fn proven(&self) -> Option<(Probe, Duration)> {
        Some((self.chosen_path()?.probe(0), self.chosen?.1))
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.chosen_path().is_some_and(|path| path.route.is_direct())
    }

    pub(crate) fn goes_by(&self, id: u32, route: Route) -> bool {
        self.all.iter().any(|path| path.id == id && path.route.is(route))
    }

    pub(crate) fn is_sound(&self) -> bool {
        self.chosen_path().is_some_and(|path| path.unanswered < FAILING)
    }

    pub(crate) fn routes(&self) -> impl Iterator<Item = Route> {
        self.all.iter().map(|path| path.route)
    }

    fn chosen_id(&self) -> Option<u32> {
        self.chosen.map(|(id, _)| id)
    }

    fn chosen_path(&self) -> Option<&Path> {
        self.all.iter().find(|path| Some(path.id) == self.chosen_id())
    }

    fn entry(&mut self, route: Route) -> &mut Path {
        if let Some(index) = self.all.iter().position(|path| path.route.is(route)) {
            return &mut self.all[index];
        }
        if self.all.len() >= MAX_PATHS {
            let others = self.all.iter().filter(|path| Some(path.id) != self.chosen_id());
            let worst = others.max_by_key(|path| (path.route.is_direct(), path.unanswered)).map(|path| path.id);
            self.all.retain(|path| Some(path.id) != worst);
        }
        self.made += 1;
        let size = if route.is_direct() { LEAST_SIZE } else { RELAYED_SIZE };
        self.all.push_mut(Path { id: self.made, route, unanswered: 0, probed: None, size, measured: None })
    }
}

impl Path {
    fn start_over(&mut self) {
        (self.unanswered, self.probed) = (0, None);
    }

    fn probe(&self, size: u16) -> Probe {
        Probe { route: self.route, path: self.id, size }
    }

    fn probe_after(&mut self, pause: Duration, now: Instant, size: u16) -> Option<Probe> {
        self.probed.is_none_or(|probed| now >= probed + pause).then(|| {
            (self.probed, self.unanswered) = (Some(now), self.unanswered.saturating_add(1));
            // This machine may have lost the address that it sends from.
            if let (FAILING, Route::Direct(endpoints)) = (self.unanswered, &mut self.route) {
                endpoints.local = None;
            }
            self.probe(size)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELAY: Route = Route::Relay(1);

    fn direct(host: u8) -> Route {
        Route::to(([192, 0, 2, host], 51820).into())
    }

    struct Sim(Paths, Instant);

    impl Sim {
        fn with(routes: &[Route]) -> Self {
            let mut paths = Paths::default();
            routes.iter().for_each(|route| assert!(paths.add(*route)));
            Self(paths, Instant::now())
        }

        /// Each route that works comes with its round trip in ms and its size. Returns the number of probes.
        fn run(&mut self, tenths: u32, is_busy: bool, working: &[(Route, u64, u16)]) -> usize {
            let mut sent = 0;
            for _ in 0..tenths {
                self.1 += Duration::from_millis(100);
                for probe in self.0.poll(self.1, is_busy) {
                    sent += 1;
                    if let Some((_, ms, _)) = working.iter().find(|it| it.0 == probe.route && probe.size <= it.2) {
                        self.0.answered(probe.path, probe.size, Duration::from_millis(*ms));
                    }
                }
            }
            sent
        }

        fn route(&self) -> Route {
            self.0.current().unwrap().0
        }
    }

    #[test]
    fn traffic_starts_on_the_relay_moves_to_a_direct_path_and_back() {
        let (mut sim, relay) = (Sim::with(&[direct(1), RELAY]), (RELAY, 5, MTU));
        assert_eq!((sim.route(), sim.0.proven()), (RELAY, None));
        sim.run(600, true, &[relay]);
        sim.0.renew(direct(1));
        sim.run(2, true, &[relay, (direct(1), 50, MTU)]);
        assert_eq!(sim.0.current(), Some((direct(1), MTU)));
        sim.run(25, true, &[relay]);
        assert_eq!((sim.route(), sim.0.is_sound()), (RELAY, true));
        sim.run(40, true, &[]);
        assert_eq!(sim.0.proven(), None);
        sim.run(110, false, &[relay, (direct(1), 50, MTU)]);
        assert_eq!(sim.route(), direct(1));
    }

    #[test]
    fn a_path_is_left_only_for_a_much_faster_one() {
        let mut sim = Sim::with(&[direct(1), direct(2)]);
        sim.run(1300, true, &[(direct(1), 30, MTU), (direct(2), 25, MTU)]);
        assert_eq!(sim.route(), direct(1));
        sim.run(650, true, &[(direct(1), 30, MTU), (direct(2), 1, MTU)]);
        assert_eq!(sim.route(), direct(2));
    }

    #[test]
    fn the_size_follows_the_path_down_and_up_without_leaving_it() {
        let mut sim = Sim::with(&[direct(1), RELAY]);
        for (carries, tenths) in [(MTU, 2), (1340, 20), (LEAST_SIZE, 20), (MTU, 110)] {
            sim.run(tenths, true, &[(direct(1), 1, carries), (RELAY, 1, MTU)]);
            assert_eq!(sim.0.current(), Some((direct(1), carries)));
        }
    }

    #[test]
    fn an_idle_peer_costs_a_probe_every_few_seconds_and_its_paths_are_bounded() {
        let (mut sim, working) = (Sim::with(&[direct(1), direct(2), RELAY]), [(direct(1), 1, MTU), (RELAY, 1, MTU)]);
        sim.run(100, false, &working);
        assert_eq!(sim.run(600, false, &working), 13);
        (2..=255).for_each(|host| sim.0.heard(direct(host)));
        assert_eq!((sim.route(), sim.0.routes().count()), (direct(1), MAX_PATHS));
        assert!(sim.0.routes().any(|route| route == RELAY));
    }
}
