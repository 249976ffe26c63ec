//! The raft log: read from memory, and written through to the store.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{EntryPayload, LogState, RaftLogReader};
use parking_lot::Mutex;

use super::Types;
use super::codec::{self, Entry, LogId, Vote};
use super::store::{LogContents, Store, Write};

/// One append to a follower stops once it has this much, so that heartbeats are not held up.
const APPEND_SIZE: usize = 256 << 10;

#[derive(Clone)]
pub(crate) struct Log {
    store: Store,
    kept: Arc<Mutex<Kept>>,
}

struct Kept {
    vote: Option<Vote>,
    purged: Option<LogId>,
    entries: BTreeMap<u64, Entry>,
}

impl Log {
    pub(super) fn new(store: Store, contents: LogContents) -> Self {
        let kept = Kept {
            vote: contents.vote.map(Some).map(codec::vote),
            purged: contents.purged.map(codec::log_id),
            entries: contents.entries.into_iter().map(codec::entry).map(|entry| (entry.log_id.index, entry)).collect(),
        };
        Self { store, kept: Arc::new(Mutex::new(kept)) }
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        Ok(self.kept.lock().entries.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let (mut entries, mut size) = (Vec::new(), 0);
        for (_, entry) in self.kept.lock().entries.range(start..end) {
            entries.push(entry.clone());
            size += if let EntryPayload::Normal(command) = &entry.payload { command.0.len() } else { 0 };
            if size >= APPEND_SIZE {
                break;
            }
        }
        Ok(entries)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.kept.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let kept = self.kept.lock();
        let last_log_id = kept.entries.last_key_value().map(|(_, entry)| entry.log_id).or(kept.purged);
        Ok(LogState { last_purged_log_id: kept.purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.kept.lock().vote = Some(*vote);
        self.store.flush(Write::Vote(codec::ballot(*vote))).await
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let mut stored = Vec::new();
        for entry in entries {
            stored.push(codec::stored_entry(&entry));
            self.kept.lock().entries.insert(entry.log_id.index, entry);
        }
        self.store.queue(Write::Append(stored), Some(Box::new(|| flushed.io_completed(Ok(())))));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |last| last.index + 1);
        self.kept.lock().entries.split_off(&from);
        self.store.flush(Write::Truncate(from)).await
    }

    /// The state that covers these entries was queued before this is, so it is never the one lost.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let mut kept = self.kept.lock();
        (kept.entries, kept.purged) = (kept.entries.split_off(&(last.index + 1)), Some(last));
        self.store.queue(Write::Purge(codec::position(last)), None);
        Ok(())
    }
}
