//! A handover to the binary on disk, from the old process's side. `handover.proto` has what the two say.
//!
//! Until the successor takes traffic, nothing has changed here. After that the control plane, the agent and the mesh are
//! given up for good. Should the successor still fail, this process starts its own binary as the next one: that is one way
//! to bring them all back, and the one that every handover takes.

mod channel;
mod loans;
mod successor;

use std::cell::Cell;
use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, getppid, kill_process};
use sd_notify::NotifyState;
use tempfile::TempPath;
use tokio::process::{Child, Command};
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use zarpa_kernel::estate::Estate;
use zarpa_proto::gate::{Gate, Gates, Pass};
use zarpa_proto::units::format_duration;
use zarpa_proto::v1::handover::Word;
use zarpa_proto::v1::{HandoverOffer, Loan};

use self::channel::Channel;
use self::loans::Borrower;
pub(super) use self::successor::Predecessor;
use super::listen::Sockets;
use super::{Config, Node};

pub(super) const LOCK: &str = "lock";
/// Marks a successor, and tells it where the binary on disk is.
const BINARY_VARIABLE: &str = "ZARPA_HANDOVER";
/// This process's own binary, whatever has become of its file.
pub(super) const OWN_BINARY: &str = "/proc/self/exe";
/// For a successor's first word, and for each later step.
const HELLO_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// For a successor that has hung up to say why, and end.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// These end a container with their child.
const CONTAINER_INITS: [&str; 3] = ["docker-init", "tini", "dumb-init"];

/// What a node keeps for the sake of the processes before and after it.
pub(super) struct Lineage {
    /// Absent if it takes no part in handovers.
    pub(super) binary: Option<PathBuf>,
    pub(super) sockets: Sockets,
    gates: Gates,
    threads: usize,
    drain_timeout: Duration,
    /// Ends with the process before this one.
    predecessor: Option<JoinHandle<()>>,
}

/// It takes traffic. Until it is the node, it is killed if this is dropped.
pub(super) struct Successor {
    /// Absent once it is the node.
    process: Option<Child>,
    channel: Channel,
    /// Keeps this process from confirming a change that the successor has not read.
    hold: Option<OwnedMutexGuard<()>>,
    /// To the instances that it was told are awake, so that they stay so.
    passes: Vec<Pass>,
    /// Its binary, where that is to take the place of the one on disk.
    staged: Option<TempPath>,
}

/// Between the successor's first request and its becoming the node, neither process can stop in good order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Passage {
    UnderWay,
    /// The successor is to be stopped as soon as it can be.
    ToBeStopped,
    Over,
}

impl Lineage {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            binary: config.hands_over.then(binary_on_disk),
            sockets: Sockets { inherited: config.edge.estate.clone(), ..Sockets::default() },
            gates: config.edge.gates.clone(),
            threads: config.edge.threads.get(),
            drain_timeout: config.edge.limits.drain_timeout,
            predecessor: None,
        }
    }

    /// Waits, no longer than a drain may take, for the work that is left in the process before this one.
    pub(super) async fn outlast_predecessor(&mut self) {
        if let Some(predecessor) = self.predecessor.take() {
            let _ = timeout(self.drain_timeout, predecessor).await;
        }
    }

    fn open_gates(&self) -> Vec<(Arc<Gate>, SocketAddr)> {
        let open = self.gates.all().into_iter().filter(|gate| gate.is_open());
        open.filter_map(|gate| gate.address().map(|address| (gate, address))).collect()
    }
}

/// The path that this process was started by, with its links unresolved: an upgrade may be the swap of one.
fn binary_on_disk() -> PathBuf {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let name = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates = [PathBuf::new()].into_iter().chain(std::env::split_paths(&path)).map(|it| it.join(&name));
    let found =
        candidates.find(|it| identity(it) == identity(OWN_BINARY.as_ref())).and_then(|it| std::path::absolute(it).ok());
    let told = std::env::var_os(BINARY_VARIABLE).map(PathBuf::from);
    told.or(found).or_else(|| std::env::current_exe().ok()).unwrap_or(name)
}

pub(super) fn upholds_container() -> bool {
    let is_init = |name: String| CONTAINER_INITS.contains(&name.trim());
    std::process::id() == 1
        || (getppid().is_some_and(Pid::is_init) && std::fs::read_to_string("/proc/1/comm").is_ok_and(is_init))
}

impl Node {
    pub(super) async fn introduce_successor(&self, staged: Option<TempPath>) -> Result<Successor> {
        let binary = self.lineage.binary.as_ref().context("a demo does not hand over")?;
        ensure!(!upholds_container(), "its exit would end its container: replace the container");
        let program = staged.as_deref().unwrap_or(binary);
        tracing::info!("handing over to {}", program.display());
        let mut successor = self.introduce(program, true).await?;
        successor.staged = staged;
        Ok(successor)
    }

    /// `has_control` is whether the control plane still runs here.
    async fn introduce(&self, program: &Path, has_control: bool) -> Result<Successor> {
        let ((channel, theirs), binary) = (Channel::new()?, self.lineage.binary.as_deref().unwrap_or(program));
        let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
        let spawned =
            Command::new(program).arg0(binary).args(arguments).env(BINARY_VARIABLE, binary).stdin(theirs).spawn();
        let process = spawned.with_context(|| format!("{} can't be run", program.display()))?;
        let mut successor = Successor { process: Some(process), channel, hold: None, passes: Vec::new(), staged: None };
        let (Successor { channel, hold, passes, .. }, sockets) = (&mut successor, Estate::default());
        let introduced = async {
            within(HELLO_PATIENCE, channel.hear(&sockets)).await?;
            let mut offer = HandoverOffer {
                revision: 0,
                threads: self.lineage.threads as u32,
                on_mesh: self.local.edge.is_on_mesh(),
                has_store: has_control && self.control.has_store(),
                data_key: self.control.data_key(),
            };
            if has_control {
                let (guard, revision) = self.control.hold().await;
                (*hold, offer.revision) = (Some(guard), revision);
            }
            sockets.put_copies(LOCK, self.claim.iter().map(|claim| &claim.lock))?;
            self.local.edge.bequeath(&sockets)?;
            let served = async {
                channel.send_estate(&self.lineage.sockets.copies).await?;
                channel.send_estate(&sockets).await?;
                for (gate, address) in self.lineage.open_gates() {
                    let Some(pass) = gate.try_enter(false) else { continue };
                    passes.push(pass);
                    channel.say(Word::Awake(Loan { instance: gate.id, address: address.to_string() })).await?;
                }
                channel.say(Word::Offer(offer)).await?;
                while !matches!(channel.hear(&sockets).await?, Word::Serving(_)) {}
                Ok(())
            };
            within(PATIENCE, served).await
        };
        match introduced.await {
            Ok(()) => Ok(successor),
            Err(error) => Err(successor.dismiss(error).await),
        }
    }

    /// Returns once this process has nothing more to do.
    pub(super) async fn hand_over(&mut self, mut successor: Successor, passage: &Cell<Passage>) {
        tracing::info!("the new process takes traffic");
        let estate = self.release(&mut successor).await;
        let awake = self.lineage.open_gates();
        loop {
            let Err(error) = self.pass_to(&mut successor, &estate, passage).await else { break };
            let error = successor.dismiss(error).await;
            awake.iter().for_each(|(gate, address)| gate.open(*address));
            tracing::error!("the handover has failed, so the binary that was running takes the node back: {error:#}");
            successor = loop {
                match self.introduce(OWN_BINARY.as_ref(), false).await {
                    Ok(successor) => break successor,
                    Err(error) => tracing::error!("that has failed too, and will be tried again: {error:#}"),
                }
                sleep(RETRY_AFTER).await;
            };
        }
    }

    /// Stops all but the edge, and returns what a successor needs of that.
    async fn release(&mut self, successor: &mut Successor) -> Estate {
        self.control.hand_over().await;
        self.control.stop_accepting().await;
        if let Some(runtime) = self.threads.0.take() {
            let _ = tokio::task::spawn_blocking(move || runtime.shutdown_timeout(RETRY_AFTER)).await;
        }
        successor.hold = None;
        let _ = timeout(HELLO_PATIENCE, self.control.close_store()).await;
        let estate = Estate::default();
        self.lineage
            .sockets
            .inherited
            .take_all("")
            .into_iter()
            .for_each(|(name, unclaimed)| estate.put(&name, unclaimed));
        self.local.agent.bequeath(&estate).await;
        if let Some(Err(error)) = self.local.mesh.as_ref().map(|wired| wired.mesh.bequeath(&estate)) {
            tracing::warn!("the mesh can't be passed on, so it will start anew: {error}");
        }
        estate
    }

    /// Fails only before the successor has become the node. Otherwise it returns after the drain.
    async fn pass_to(&mut self, successor: &mut Successor, estate: &Estate, passage: &Cell<Passage>) -> Result<()> {
        successor.passes.clear();
        let (channel, edge) = (&successor.channel, &self.local.edge);
        let mut borrower = Borrower::new(channel, &self.lineage.gates);
        let done = async {
            channel.send_estate(estate).await?;
            // Before its agent starts, which might put something to sleep.
            borrower.review().await?;
            channel.say(Word::Released(true)).await?;
            loop {
                if let Word::Done(pid) = borrower.next_word().await? {
                    return Ok(pid);
                }
            }
        };
        let pid = within(PATIENCE, done).await?;
        // Never reaped here: how it ends is for a supervisor to see.
        std::mem::forget(successor.process.take());
        let _ = sd_notify::notify(&[NotifyState::MainPid(pid)]);
        if let Some((staged, binary)) = successor.staged.take().zip(self.lineage.binary.as_ref())
            && let Err(error) = staged.persist(binary)
        {
            tracing::error!(
                "the new binary can't take the place of {}, so a restart goes back: {error}",
                binary.display()
            );
        }
        tracing::info!("process {pid} is the node now, and this one is draining");
        if let (Passage::ToBeStopped, Some(pid)) = (passage.replace(Passage::Over), Pid::from_raw(pid.cast_signed())) {
            let _ = kill_process(pid, Signal::TERM);
        }
        self.claim.iter_mut().for_each(|claim| claim.is_owner = false);
        self.claim = None;
        [estate, &self.lineage.sockets.copies].into_iter().for_each(Estate::clear);

        edge.yield_to_successor();
        let quic = async {
            edge.has_left_quic().await;
            let _ = channel.say(Word::QuicIsFree(true)).await;
        };
        // A node that is stopped has waited for this process. One that has crashed must be seen to be gone.
        let stopped = async { while borrower.next_word().await.is_ok() {} };
        // The process before this one may still borrow through it.
        let predecessor = async {
            if let Some(predecessor) = self.lineage.predecessor.take() {
                let _ = predecessor.await;
            }
        };
        let drained = async { tokio::join!(edge.drain(), quic, predecessor) };
        tokio::select! {
        _ = drained => {}
        () = stopped => {}
        }
        Ok(())
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        let _ = self.process.as_mut().map(Child::start_kill);
    }
}

impl Successor {
    /// Returns once it has gone, with the best that can be said of why it failed.
    async fn dismiss(mut self, error: anyhow::Error) -> anyhow::Error {
        self.hold = None;
        let Some(process) = &mut self.process else { return error };
        let has_hung_up = error.is::<io::Error>();
        if let Ok(Ok(status)) = timeout(if has_hung_up { LAST_WORDS } else { Duration::ZERO }, process.wait()).await {
            return anyhow!("the new process has ended, with {status}");
        }
        let _ = process.kill().await;
        error
    }
}

async fn within<T>(patience: Duration, step: impl Future<Output = io::Result<T>>) -> Result<T> {
    let Ok(ended) = timeout(patience, step).await else {
        bail!("the new process has said nothing for {}", format_duration(patience))
    };
    Ok(ended?)
}
