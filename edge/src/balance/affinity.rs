//! The choice of an upstream by a key, which is the same on every node and moves little when upstreams come and go.

use std::sync::Arc;

use tokio::time::Instant;

use super::{App, Member, Peer, Rank};

impl App {
    /// By rendezvous hashing, unless `key` is a member's own id. Returns that id too.
    pub(crate) fn affine(&self, key: u64, tried: &[u64], local: bool, now: Instant) -> Option<(u64, Arc<Peer>)> {
        let roster = self.roster.load();
        let usable = roster.members.iter().filter(|it| !(tried.contains(&it.peer.id) || (local && it.peer.is_gateway)));
        let ranked =
            usable.filter_map(|member| Some((member.rank(now)?.max(Rank::Unchecked), self.id_of(member), member)));
        let (_, id, member) = ranked.min_by_key(|(rank, id, _)| (*rank, *id != key, mix(id ^ key)))?;
        Some((id, member.peer.clone()))
    }

    /// Only the node that dials a name knows its addresses.
    fn id_of(&self, member: &Member) -> u64 {
        let source = &self.sources[member.upstream];
        let address =
            if source.is_name() && !member.peer.is_gateway { member.peer.address.to_string() } else { String::new() };
        let bytes = self.name.bytes().chain(source.label.bytes()).chain(address.bytes());
        mix(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)))
    }
}

/// The finish of SplitMix64, after FNV-1a above. Cookies hold these ids, so neither may change.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
