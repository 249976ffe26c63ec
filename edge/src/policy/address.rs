//! The addresses that `allow` and `deny` name.

use std::net::IpAddr;

use zarpa_proto::key::Key;
use zarpa_proto::list::{Content, Ranges, is_url, parse_range};

use crate::answer::Refusal;
use crate::route::Snapshot;

pub(super) struct Addresses {
    own: Ranges,
    lists: Box<[Key]>,
}

impl Addresses {
    /// `None` for no entry at all.
    pub(super) fn new(entries: &[String]) -> Result<Option<Self>, String> {
        let (urls, ranges): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| is_url(entry));
        let own = ranges.into_iter().map(|text| parse_range(text).ok_or_else(|| format!("{text:?} is no range")));
        let lists = urls.into_iter().map(|url| Key::list(url, false)).collect();
        Ok(Some(Self { own: own.collect::<Result<_, _>>()?, lists }).filter(|_| !entries.is_empty()))
    }

    pub(super) fn names(&self, address: IpAddr) -> bool {
        self.own.contains(address)
    }

    /// Fails if the answer depends on a list that has never been fetched.
    pub(super) fn contains(&self, address: IpAddr, snapshot: &Snapshot) -> Result<bool, Refusal> {
        let holds = |key| snapshot.list(key).map(|list| matches!(list, Content::Ranges(it) if it.contains(address)));
        if self.names(address) || self.lists.iter().any(|key| holds(key) == Some(true)) {
            return Ok(true);
        }
        let is_certain = self.lists.iter().all(|key| snapshot.list(key).is_some());
        is_certain.then_some(false).ok_or(Refusal::CannotCheck("a list of addresses has not been fetched yet"))
    }
}
