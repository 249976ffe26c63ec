//! The members, as the served state has them, and the table of peers that is made of them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::Ipv4Net;
use zarpa_proto::key::{Key, Named};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Cluster, Delta, Node};

use crate::Shared;
use crate::peer::Peer;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Roster {
    pub(crate) nodes: BTreeMap<String, Node>,
    cluster: Cluster,
}

/// It never changes once a shard can see it.
#[derive(Default)]
pub(crate) struct Peers {
    pub(crate) by_id: HashMap<u64, Arc<Peer>>,
    pub(crate) by_ip: HashMap<Ipv4Addr, Arc<Peer>>,
    pub(crate) by_key: HashMap<[u8; 32], Arc<Peer>>,
    pub(crate) by_index: HashMap<u32, Arc<Peer>>,
}

impl Roster {
    /// Returns whether the change concerns the mesh.
    pub(crate) fn apply(&mut self, delta: &Delta) -> bool {
        let mut is_concerned = false;
        for key in delta.removed.iter().filter(|key| key.starts_with(Key::NODES)) {
            if let Named::Node { name } = Key::from(key.as_str()).named() {
                is_concerned |= self.nodes.remove(name).is_some();
            }
        }
        for object in &delta.put {
            match &object.kind {
                Some(Kind::Node(node)) => drop(self.nodes.insert(node.name.clone(), node.clone())),
                Some(Kind::Cluster(cluster)) => self.cluster = cluster.clone(),
                _ => continue,
            }
            is_concerned = true;
        }
        is_concerned
    }

    pub(crate) fn node(&self, id: u64) -> Option<&Node> {
        self.nodes.values().find(|node| node.id == id)
    }

    pub(crate) fn range(&self) -> Ipv4Net {
        self.cluster.mesh_net()
    }

    pub(crate) fn ip(&self, node: &Node) -> Option<Ipv4Addr> {
        node.mesh_ip(self.range())
    }

    /// The other nodes whose meshes are up.
    pub(crate) fn others(&self, own: u64) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(move |node| node.id != own && node.mesh_port().is_some())
    }
}

impl Peers {
    /// Those that are the same in `self` keep their tunnels.
    pub(crate) fn next(&self, shared: &Shared, roster: &Roster) -> Self {
        let mut next = Self::default();
        for node in roster.others(shared.id) {
            let key = node.mesh.as_ref().and_then(|seat| <[u8; 32]>::try_from(&seat.key[..]).ok());
            let Some((key, ip)) = key.zip(roster.ip(node)) else { continue };
            let peer = self.by_id.get(&node.id).filter(|peer| (peer.key, peer.ip) == (key, ip)).cloned();
            let peer = peer.unwrap_or_else(|| {
                // Its low byte picks the shard, so nodes that are numbered in turn are spread evenly.
                let drawn = std::iter::repeat_with(|| fastrand::u32(1..1 << 16) << 8 | u32::from(ip.octets()[3]));
                let mut free = drawn.filter(|it| !self.by_index.contains_key(it) && !next.by_index.contains_key(it));
                let index = free.next().expect("it draws until it finds one");
                Arc::new(Peer::new(node.id, node.name.clone(), ip, key, index, shared.door.tunnel_to(key, index)))
            });
            next.by_id.insert(peer.id, peer.clone());
            next.by_ip.insert(ip, peer.clone());
            next.by_key.insert(key, peer.clone());
            next.by_index.insert(peer.index, peer);
        }
        next
    }
}
