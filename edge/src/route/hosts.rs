//! The sites by their hosts, laid out so that a look-up among very many misses the cache once or twice.
//!
//! A persistent tree would cost a miss for each level. This is a flat table in shards, of which a change copies one.
//! Short hosts stand in it whole, and hosts whose routes are the same share one site.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use compact_str::CompactString;
use foldhash::fast::RandomState;

use super::site::Site;

const SHARDS: usize = 256;

type Shard = HashMap<CompactString, Arc<Site>, RandomState>;

#[derive(Clone)]
pub(super) struct Hosts {
    shards: Arc<[Arc<Shard>; SHARDS]>,
    hasher: RandomState,
}

/// The sites that are in use, by [`Site::likeness`].
#[derive(Default)]
pub(crate) struct Alike {
    sites: HashMap<Box<[u128]>, Weak<Site>>,
    /// How many were left when those that had gone were last dropped.
    kept: usize,
}

impl Default for Hosts {
    fn default() -> Self {
        let empty = Arc::<Shard>::default();
        Self { shards: std::array::from_fn(|_| empty.clone()).into(), hasher: RandomState::default() }
    }
}

impl Hosts {
    fn index(&self, host: &str) -> usize {
        self.hasher.hash_one(host) as usize % SHARDS
    }

    pub(super) fn get(&self, host: &str) -> Option<&Site> {
        self.shards[self.index(host)].get(host).map(Arc::as_ref)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.shards.iter().flat_map(|shard| shard.keys()).map(CompactString::as_str)
    }

    /// Returns how many routes the host had, and has. A site exists for as long as it has one.
    pub(super) fn edit(&mut self, host: &str, change: impl FnOnce(&mut Arc<Site>)) -> (usize, usize) {
        let index = self.index(host);
        let shard = Arc::make_mut(&mut Arc::make_mut(&mut self.shards)[index]);
        let site = shard.entry(host.into()).or_default();
        let before = site.len();
        change(site);
        let after = site.len();
        if after == 0 {
            shard.remove(host);
        }
        (before, after)
    }
}

impl Alike {
    /// Replaces `site` with its like, if one is in use.
    pub(super) fn share(&mut self, site: &mut Arc<Site>) {
        let Some(likeness) = site.likeness() else { return };
        let known = self.sites.entry(likeness).or_default();
        match known.upgrade() {
            Some(like) => *site = like,
            None => *known = Arc::downgrade(site),
        }
        if self.sites.len() > 2 * self.kept {
            self.sites.retain(|_, site| site.strong_count() > 0);
            self.kept = self.sites.len();
        }
    }
}
