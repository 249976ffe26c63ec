//! Agreement among the control nodes: openraft, with our storage, our transport and our commands.

mod codec;
mod log;
mod machine;
mod network;
mod recover;
mod service;
mod store;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::LinearizableReadError;
use openraft::{EmptyNode, ReadPolicy, SnapshotPolicy};
use prost::Message;
use tokio::time::{sleep, timeout};
use tonic::Status;
use zarpa_kernel::files;
use zarpa_proto::v1::{Command, Identity, command};

pub(crate) use self::machine::Applied;
pub(crate) use self::recover::found_store;
pub use self::recover::recover;
pub(crate) use self::service::Service;
pub(crate) use self::store::StoreError;
use crate::STORE_FILE;
use crate::peers::Peers;

openraft::declare_raft_types!(pub(crate) Types: D = Encoded, R = bool, Node = EmptyNode);

pub(crate) type Raft = openraft::Raft<Types, machine::Machine>;

/// A follower waits for the longest election timeout, as the leader's lease, and then for its own.
/// So a dead leader is replaced in 1.5 to 1.8 s. A heartbeat must come back within its interval.
const HEARTBEAT_MS: u64 = 200;
const ELECTION_MS: (u64, u64) = (600, 900);
const QUORUM_TIMEOUT: Duration = Duration::from_millis(1500);
const ASK_AGAIN: Duration = Duration::from_millis(50);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(30);
/// A snapshot is a free copy of the state, so the log is kept short.
const SNAPSHOT_EVERY: u64 = 128;
const ENTRIES_KEPT: u64 = 128;

/// An empty file that tells a lost store from one that has yet to be made.
const STORE_MARK: &str = "control.made";

pub(crate) const NO_QUORUM: &str =
    "the cluster has no quorum: a majority of its voters must be up and reach each other";

/// A [`Command`], encoded.
#[derive(Clone, Debug, Default)]
pub(crate) struct Encoded(Bytes);

impl From<command::Kind> for Encoded {
    fn from(kind: command::Kind) -> Self {
        Self(Command { kind: Some(kind) }.encode_to_vec().into())
    }
}

impl fmt::Display for Encoded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of {} bytes", self.0.len())
    }
}

fn has_store(directory: &Path) -> bool {
    directory.join(STORE_FILE).metadata().is_ok_and(|file| file.len() > 0)
}

/// What only a control node has.
pub(crate) struct Core {
    pub(crate) raft: Raft,
    pub(crate) applied: Arc<Applied>,
    store: store::Store,
}

impl Core {
    pub(crate) async fn start(
        directory: &Path,
        identity: &Identity,
        has_served: bool,
        peers: Arc<Peers>,
    ) -> Result<Self, crate::StartError> {
        let failed = |error: &dyn fmt::Display| crate::StartError::Raft(error.to_string());
        let (id, mark) = (identity.node.as_ref().map_or(0, |node| node.id), directory.join(STORE_MARK));
        // A voter that forgot its votes could split the cluster, and the first node would found it again.
        if (has_served || mark.exists()) && !has_store(directory) {
            return Err(crate::StartError::NoStore);
        }
        let (store, contents) = store::Store::open(&directory.join(STORE_FILE))?;
        if !mark.exists() {
            files::write_whole(&mark, b"").map_err(|error| crate::StartError::File(mark, error))?;
        }
        let log = log::Log::new(store.clone(), contents.log);
        let machine = machine::Machine::new(store.clone(), &contents.applied, contents.objects);
        let applied = machine.applied();
        let config = openraft::Config {
            heartbeat_interval: HEARTBEAT_MS,
            election_timeout_min: ELECTION_MS.0,
            election_timeout_max: ELECTION_MS.1,
            enable_pre_vote: Some(true),
            // What is committed is not stored, so a restarted leader must learn it by an election.
            enable_leader_restore: Some(false),
            install_snapshot_timeout: 600_000,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_EVERY),
            max_in_snapshot_log_to_keep: ENTRIES_KEPT,
            ..openraft::Config::default()
        };
        let network = network::Network { peers, applied: applied.clone(), seeds: identity.controls.clone() };
        let config = Arc::new(config.validate().map_err(|error| failed(&error))?);
        let raft = Raft::new(id, config, network, log, machine).await.map_err(|error| failed(&error))?;
        if identity.founding.is_some() && !raft.is_initialized().await.map_err(|error| failed(&error))? {
            raft.initialize(BTreeSet::from([id])).await.map_err(|error| failed(&error))?;
        } else if raft.with_raft_state(move |state| state.membership_state.effective().voter_ids().eq([id])).await
            == Ok(true)
        {
            raft.trigger().elect(false).await.map_err(|error| failed(&error))?;
        }
        Ok(Self { raft, applied, store })
    }

    pub(crate) async fn close_store(&self) {
        let _ = self.store.flush(store::Write::Close).await;
    }

    pub(crate) fn metrics(&self) -> openraft::RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    /// Succeeds if this node leads now, once its state has every acknowledged write.
    pub(crate) async fn confirm(&self) -> Result<(), Status> {
        let answered = async {
            loop {
                // One round of heartbeats may be late on a busy machine.
                match self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await {
                    Err(error) if matches!(error.api_error(), Some(LinearizableReadError::QuorumNotEnough(_))) => {
                        sleep(ASK_AGAIN).await;
                    }
                    answer => return answer.ok(),
                }
            }
        };
        let linearizer =
            timeout(QUORUM_TIMEOUT, answered).await.ok().flatten().ok_or_else(|| Status::unavailable(NO_QUORUM))?;
        let ready = timeout(COMMIT_TIMEOUT, linearizer.await_ready(&self.raft)).await;
        ready.ok().and_then(Result::ok).map(drop).ok_or_else(|| Status::unavailable(NO_QUORUM))
    }

    /// Whether the command took effect; `None` if that is not known.
    pub(crate) async fn write(&self, command: command::Kind) -> Option<bool> {
        Some(timeout(COMMIT_TIMEOUT, self.raft.client_write(command.into())).await.ok()?.ok()?.data)
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;

    struct Fresh;

    impl StoreBuilder<Types, log::Log, machine::Machine, TempDir> for Fresh {
        async fn build(&self) -> Result<(TempDir, log::Log, machine::Machine), StorageError<Types>> {
            let directory = tempfile::tempdir().unwrap();
            let (store, contents) = store::Store::open(&directory.path().join("store")).unwrap();
            let log = log::Log::new(store.clone(), contents.log);
            Ok((directory, log, machine::Machine::new(store, &contents.applied, contents.objects)))
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_store_passes_the_storage_suite_of_openraft() {
        Suite::test_all(Fresh).await.unwrap();
    }
}
