//! What a keeper needs of whatever runs its instance: a container, or a process.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;
use zarpa_proto::v1::Workload;

use crate::Shared;
use crate::assignments::Assignment;
use crate::docker::Container;
use crate::process::Process;

/// From SIGTERM to SIGKILL.
pub(crate) const STOP_PATIENCE: Duration = Duration::from_secs(10);

/// An instance's environment.
pub(crate) fn variables(workload: &Workload, port: Option<u16>) -> impl Iterator<Item = (String, String)> + use<> {
    let mut variables = workload.env.clone();
    variables.extend(port.map(|port| ("PORT".to_owned(), port.to_string())));
    variables.into_iter()
}

/// `stirred` is told when the instance may have changed by itself.
pub(crate) fn of(shared: &Arc<Shared>, job: &Assignment, stirred: &Arc<Notify>) -> Box<dyn Runtime> {
    if job.workload().is_command() {
        Box::new(Process::new(shared.clone(), job, stirred.clone()))
    } else {
        Box::new(Container::new(shared.clone(), job, stirred))
    }
}

#[async_trait]
pub(crate) trait Runtime: Send + Sync {
    /// An error says nothing about the instance.
    async fn look(&mut self) -> Result<Seen, Failure>;
    /// As a shell would give it, if it was last seen to have run and ended.
    fn exit_status(&self) -> Option<i32>;
    /// Fetches what a start will need.
    async fn prepare(&self) -> Result<(), Failure> {
        Ok(())
    }
    /// From wherever it stands, and whether it exists or not.
    async fn start(&mut self) -> Result<Seen, Failure>;
    async fn pause(&mut self) -> Result<(), Failure>;
    async fn resume(&mut self) -> Result<(), Failure>;
    async fn stop(&mut self) -> Result<(), Failure>;
    async fn remove(&mut self) -> Result<(), Failure>;
    /// The node is shutting down.
    async fn let_go(&mut self);
    /// Hands a paused instance's memory back to the system, as far as the kernel allows.
    async fn reclaim(&self) {}
    /// The inner error says how the command failed.
    async fn exec(&self, command: &[String]) -> Result<Result<(), String>, Failure>;
    async fn usage(&self) -> Option<Usage>;
    fn rights(&self) -> Rights {
        Rights::All
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Seen {
    Running(Presence),
    Paused(Presence),
    /// And how that came about.
    Stopped(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Presence {
    pub(crate) pid: u32,
    /// One for each of its networks; none if it has no port.
    pub(crate) addresses: Vec<SocketAddr>,
    /// The ports in its network namespace are its own.
    pub(crate) is_alone: bool,
}

/// What the agent may do to an instance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rights {
    All,
    /// Somebody else's, whose label allows a pause: after this many milliseconds, if it says.
    Pause(Option<u64>),
    None,
}

pub(crate) struct Usage {
    /// Since it started.
    pub(crate) cpu_ns: u64,
    pub(crate) memory_bytes: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    /// What a visitor is told.
    pub(crate) public: &'static str,
    pub(crate) detail: String,
    /// Trying again would most likely end the same way.
    pub(crate) is_hopeless: bool,
    pub(crate) is_timeout: bool,
}

impl Failure {
    pub(crate) fn new(public: &'static str, detail: impl Into<String>) -> Self {
        Self { public, detail: detail.into(), is_hopeless: false, is_timeout: false }
    }

    pub(crate) fn hopeless(public: &'static str, detail: impl Into<String>) -> Self {
        Self { is_hopeless: true, ..Self::new(public, detail) }
    }

    pub(crate) fn exited(how: &str) -> Self {
        Self::new("the app has exited", format!("it {how}"))
    }
}
