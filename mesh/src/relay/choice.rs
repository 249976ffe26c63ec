//! Which relays this node dials. All nodes rank them alike, so any two meet at one without being told.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use zarpa_proto::v1::{Node, Role};

use super::{quic, tls};
use crate::back_off::BackOff;
use crate::roster::Roster;
use crate::{Shared, punch};

pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// Ends a link, and a handshake.
pub(super) const SILENCE: Duration = Duration::from_secs(6);
const WANTED: usize = 2;
/// For a relay to answer, before the next is dialled too.
const PATIENCE: Duration = Duration::from_secs(1);
/// For QUIC, before TLS is tried.
const HEAD_START: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(crate) struct Relays {
    ranked: Vec<Node>,
    /// With the time at which each was last linked, or first dialled.
    dialled: HashMap<u64, (AbortOnDropHandle<()>, Instant)>,
}

impl Relays {
    /// Control nodes come first, since they are known to take connections. A node without ingress relays for nobody.
    pub(crate) fn rank(&mut self, roster: &Roster, own: u64) {
        let mut ranked: Vec<_> =
            roster.others(own).filter(|it| it.ingress && !it.address.is_empty()).cloned().collect();
        ranked.sort_by_key(|node| (node.role() != Role::Control, node.id));
        let place = |nodes: &[Node], id| {
            nodes.iter().find(|node| node.id == id).map(|node| (node.address.clone(), node.mesh_port()))
        };
        self.dialled.retain(|id, _| place(&ranked, *id) == place(&self.ranked, *id));
        self.ranked = ranked;
    }

    pub(crate) fn tend(&mut self, shared: &Arc<Shared>, now: Instant) {
        let mut counted = 0;
        for node in &self.ranked {
            if counted == WANTED {
                self.dialled.remove(&node.id);
                continue;
            }
            let dial = || (AbortOnDropHandle::new(tokio::spawn(stay_linked(shared.clone(), node.clone()))), now);
            let (_, since) = self.dialled.entry(node.id).or_insert_with(dial);
            if shared.links.has_dialled(node.id) {
                *since = now;
            }
            counted += usize::from(now < *since + PATIENCE);
        }
    }
}

/// By QUIC, and by TLS for as long as that fails.
async fn stay_linked(shared: Arc<Shared>, relay: Node) {
    let (has_quic, back_off) = (watch::Sender::new(false), || BackOff::new(HEAD_START, Duration::from_secs(10)));
    let by_quic = async {
        let mut back_off = back_off();
        loop {
            for address in punch::advertised(&relay).await {
                if let Some(connection) = quic::dial(&shared, relay.id, address).await {
                    has_quic.send_replace(true);
                    lasts(&mut back_off, quic::carry(&shared, relay.id, connection, true)).await;
                    has_quic.send_replace(false);
                    break;
                }
            }
            sleep(back_off.next_pause()).await;
        }
    };
    let by_tls = async || {
        let mut back_off = back_off();
        loop {
            sleep(back_off.next_pause()).await;
            if let Some(stream) = tls::dial(&shared, relay.id, &relay.address).await {
                lasts(&mut back_off, tls::carry(&shared, relay.id, stream, true)).await;
            }
        }
    };
    let meanwhile = async {
        let mut has_quic = has_quic.subscribe();
        while has_quic.wait_for(|has| !has).await.is_ok() {
            tokio::select! {
                () = by_tls() => {}
                _ = has_quic.wait_for(|has| *has) => {}
            }
        }
    };
    tokio::join!(by_quic, meanwhile);
}

/// A link that is closed at once, as a removed node's is, does not count as a success.
async fn lasts(back_off: &mut BackOff, link: impl Future<Output = ()>) {
    let opened = Instant::now();
    link.await;
    if opened.elapsed() > PATIENCE {
        back_off.reset();
    }
}
