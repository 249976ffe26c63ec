//! Keeps a fenced app from the cluster's own addresses. It is judged at each dial, so names have been resolved.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use zarpa_proto::fence::{Grounds, is_private};
use zarpa_proto::gate::Gates;
use zarpa_proto::v1::Fence;

use super::Peer;

/// What this node knows of whose an address is.
pub(crate) struct Survey {
    pub(crate) grounds: Mutex<Grounds>,
    gates: Gates,
    /// The projects that have each private address as an upstream, for as long as the peer is in use.
    claims: Mutex<HashMap<SocketAddr, HashMap<String, Weak<Peer>>>>,
}

pub(crate) struct Fenced {
    pub(super) project: String,
    pub(super) fence: Fence,
    pub(super) survey: Arc<Survey>,
}

impl Survey {
    pub(super) fn new(grounds: Grounds, gates: Gates) -> Self {
        Self { grounds: grounds.into(), gates, claims: Mutex::default() }
    }

    pub(super) fn claim(&self, address: SocketAddr, project: &str, peer: &Arc<Peer>) {
        if is_private(address.ip()) {
            self.claims.lock().entry(canonical(address)).or_default().insert(project.to_owned(), Arc::downgrade(peer));
        }
    }

    pub(super) fn prune(&self) {
        self.claims.lock().retain(|_, claims| {
            claims.retain(|_, peer| peer.strong_count() > 0);
            !claims.is_empty()
        });
    }

    fn is_taken(&self, address: SocketAddr, project: &str) -> bool {
        let is_anothers = |(other, peer): (&String, &Weak<Peer>)| other != project && peer.strong_count() > 0;
        self.claims.lock().get(&address).is_some_and(|claims| claims.iter().any(is_anothers))
            || self.gates.all().iter().any(|gate| gate.address().is_some_and(|it| it.ip() == address.ip()))
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl Fenced {
    pub(crate) fn admit(&self, address: SocketAddr) -> Result<(), String> {
        let (address, grounds) = (canonical(address), *self.survey.grounds.lock());
        self.fence.admit(address.ip(), grounds, || self.survey.is_taken(address, &self.project))
    }
}
