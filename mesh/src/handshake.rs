//! Every datagram that is not data. A handshake is costly, so in a flood it must first show a cookie.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use boringtun::noise::handshake::parse_handshake_anon;
use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Packet, Tunn, TunnResult};
use boringtun::x25519::{PublicKey, StaticSecret};
use parking_lot::Mutex;

use crate::Shared;
use crate::inbound::Origin;
use crate::observe::Dropped;
use crate::peer::MAX_DATAGRAM;

/// In a second: without a cookie from all, and then with one from one address.
const WITHOUT_COOKIE: u64 = 100;
const FROM_ONE_ADDRESS: u32 = 50;
const MAX_ADDRESSES: usize = 4096;

pub(crate) struct Door {
    secret: StaticSecret,
    public: PublicKey,
    cookies: RateLimiter,
    /// Each tunnel checks again what has passed here, and must not count it twice.
    no_limit: Arc<RateLimiter>,
    this_second: Mutex<Second>,
}

#[derive(Default)]
struct Second {
    passed: u64,
    by_sender: HashMap<IpAddr, u32>,
}

impl Door {
    pub(crate) fn new(secret: StaticSecret) -> Self {
        let public = PublicKey::from(&secret);
        let (cookies, no_limit) = (RateLimiter::new(&public, WITHOUT_COOKIE), RateLimiter::new(&public, u64::MAX));
        Self { secret, public, cookies, no_limit: no_limit.into(), this_second: Mutex::default() }
    }

    pub(crate) fn tunnel_to(&self, key: [u8; 32], index: u32) -> Tunn {
        Tunn::new(self.secret.clone(), key.into(), None, None, index, Some(self.no_limit.clone()))
    }

    /// The count of all handshakes keeps its own time.
    pub(crate) fn tick(&self, is_new_second: bool) {
        self.cookies.reset_count();
        if is_new_second {
            *self.this_second.lock() = Second::default();
        }
    }

    pub(crate) fn take(&self, shared: &Shared, origin: Origin, datagram: &[u8]) {
        if let Err(why) = self.admit(shared, origin, datagram) {
            shared.counters.count(why);
        }
    }

    fn admit(&self, shared: &Shared, origin: Origin, datagram: &[u8]) -> Result<(), Dropped> {
        let Origin { route, node } = origin;
        // A cookie is for an address, so a relayed handshake gets one that stands for its node.
        let source = route.remote().map_or(Ipv6Addr::from_bits(node.into()).into(), |remote| remote.ip());
        let (peers, room) = (shared.peers.load(), &mut [0; MAX_DATAGRAM]);
        let peer = match self.cookies.verify_packet(Some(source), datagram, room) {
            Ok(Packet::HandshakeInit(initiation)) => {
                self.count(source)?;
                peers.by_key.get(&parse_handshake_anon(&self.secret, &self.public, &initiation)?.peer_static_public)
            }
            Ok(Packet::HandshakeResponse(response)) => peers.by_index.get(&(response.receiver_idx >> 8)),
            Ok(Packet::PacketCookieReply(cookie)) => peers.by_index.get(&(cookie.receiver_idx >> 8)),
            Err(TunnResult::WriteToNetwork(cookie)) => {
                shared.counters.cookies.fetch_add(1, Relaxed);
                shared.send(route, node, cookie);
                return Ok(());
            }
            Err(TunnResult::Err(error)) => return Err(error.into()),
            _ => return Err(Dropped::Malformed),
        };
        let peer = peer.ok_or(Dropped::Unauthentic)?;
        let tunnel = &mut *peer.tunnel.lock();
        match tunnel.noise.decapsulate(Some(source), datagram, room) {
            TunnResult::WriteToNetwork(answer) => {
                shared.counters.handshakes.fetch_add(1, Relaxed);
                shared.send(route, peer.id, answer);
                tunnel.paths.heard(route);
                peer.shook_hands(shared, tunnel);
                Ok(())
            }
            TunnResult::Err(error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Those that needed no cookie may have come from anywhere, and are not held against their address.
    fn count(&self, source: IpAddr) -> Result<(), Dropped> {
        let Second { passed, by_sender } = &mut *self.this_second.lock();
        *passed += 1;
        if *passed <= WITHOUT_COOKIE || (by_sender.len() >= MAX_ADDRESSES && !by_sender.contains_key(&sender(source))) {
            return Ok(());
        }
        let count = by_sender.entry(sender(source)).or_default();
        *count += 1;
        if *count > FROM_ONE_ADDRESS { Err(Dropped::Flood) } else { Ok(()) }
    }
}

/// Whoever has one IPv6 address has its whole /64. Stand-ins lie in the one that nobody has.
pub(crate) fn sender(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(ip) if ip.to_bits() >> 64 != 0 => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
