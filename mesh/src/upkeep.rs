//! The mesh's own thread: it follows the members, and runs every timer.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::time::{MissedTickBehavior, interval, sleep};
use zarpa_proto::v1::Node;

use crate::punch::{self, Caller, Memory};
use crate::relay::Relays;
use crate::roster::Roster;
use crate::running::Vital;
use crate::{Shared, device};

const TICK: Duration = Duration::from_millis(100);
/// In ticks.
const SECOND: u64 = 10;
const LOOK_UP_EVERY: u64 = 30 * SECOND;

pub(crate) async fn run(shared: Arc<Shared>, directory: PathBuf) {
    let (mut memory, mut relays, mut caller) = (Memory::load(&directory), Relays::default(), Caller::default());
    let (mut rosters, mut ticks, mut sound) = (shared.roster.subscribe(), interval(TICK), HashSet::new());
    let (_vital, mut roster) = (Vital(shared.clone()), Roster::default());
    let look_up = |node: &Node| drop(tokio::spawn(punch::look_up(shared.clone(), node.clone())));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    rosters.mark_changed();
    for tick in 0.. {
        let has_changed = tokio::select! {
            biased;
            _ = rosters.changed() => true,
            _ = ticks.tick() => false,
        };
        if has_changed {
            let (old, before) =
                (std::mem::replace(&mut roster, rosters.borrow_and_update().clone()), shared.peers.load_full());
            shared.peers.store(before.next(&shared, &roster).into());
            shared.links.close_unless(|id| roster.node(id).is_some());
            relays.rank(&roster, shared.id);
            for peer in shared.peers.load().by_id.values().filter(|peer| !before.by_index.contains_key(&peer.index)) {
                sound.remove(&peer.id);
                shared.host.set_reachable(peer.id, false);
                peer.try_routes(&shared, shared.links.routes_to(peer).into_iter().chain(memory.route(peer.id)));
            }
            roster.others(shared.id).filter(|node| old.nodes.get(&node.name) != Some(node)).for_each(look_up);
        }
        // Each at its own tick, so that the look-ups of a large cluster are spread out.
        roster.others(shared.id).filter(|node| node.id % LOOK_UP_EVERY == tick % LOOK_UP_EVERY).for_each(look_up);
        if tick % SECOND == 0 {
            memory.keep(&shared).await;
            if let Some(Err(error)) = shared.peers.load().by_ip.keys().next().map(|ip| device::check(shared.ip, *ip)) {
                shared.fail(&error);
            }
        }
        shared.door.tick(tick % SECOND == 0);
        tend_peers(&shared, &mut sound);
        relays.tend(&shared, Instant::now());
        caller.tend(&shared, Instant::now());
    }
}

/// `sound` holds the peers that the host has been told it can reach.
fn tend_peers(shared: &Shared, sound: &mut HashSet<u64>) {
    for peer in shared.peers.load().by_id.values() {
        let is_sound = {
            let tunnel = &mut *peer.tunnel.lock();
            peer.tend(shared, tunnel);
            tunnel.paths.is_sound()
        };
        if if is_sound { sound.insert(peer.id) } else { sound.remove(&peer.id) } {
            tracing::debug!("mesh peer {} {}", peer.name, if is_sound { "answers" } else { "has gone silent" });
            shared.host.set_reachable(peer.id, is_sound);
        }
    }
}

/// Other edges reach this node's gateway at its mesh address.
pub(crate) async fn accept_edges(shared: Arc<Shared>, listener: TcpListener) {
    loop {
        match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => shared.host.adopt(stream),
            Err(_) => sleep(TICK).await,
        }
    }
}
