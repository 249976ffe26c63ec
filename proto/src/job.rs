//! What follows from a job or a run: its workload, its key, and the words for its states.

use crate::key::Key;
use crate::v1::{Instance, Job, LogLine, Overlap, Run, RunState, Workload};

/// A task's last byte is zero, and each of its attempts has its number there.
const ATTEMPT: u64 = 0xff;

impl Job {
    pub const DEFAULT_TIMEOUT_MS: u64 = 3_600_000;
    pub const MAX_RETRIES: u32 = 100;
}

impl Workload {
    /// What a run of `job` has of it. A container gets the job's command as its entrypoint.
    pub fn for_job(&self, job: &Job) -> Self {
        let mut own = Self { args: Vec::new(), port: Some(0), health: None, ..self.clone() };
        if own.is_command() {
            own.command.clone_from(&job.command);
        }
        if !job.volumes {
            (own.volumes, own.mounts) = Default::default();
        }
        own
    }
}

impl Run {
    /// No job of a manifest has this name.
    pub const RELEASE_COMMAND: &str = "release command";

    /// A `task`, from random bits.
    pub fn task_from(random: u64) -> u64 {
        (random & !ATTEMPT).max(ATTEMPT + 1)
    }

    pub fn app_key(&self) -> Key {
        Key::app(&self.project, &self.environment, &self.app)
    }

    pub fn key(&self) -> Key {
        Key::numbered(&self.app_key().runs(), self.number)
    }

    /// The attempt that is on a node now.
    pub fn under_way(&self) -> Option<&Instance> {
        self.attempt.as_ref().filter(|_| self.state() == RunState::Running)
    }
}

impl LogLine {
    pub fn is_of_task(&self, task: u64) -> bool {
        self.instance & !ATTEMPT == task
    }
}

impl RunState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Skipped => "skipped",
        }
    }
}

impl Overlap {
    pub fn word(self) -> &'static str {
        match self {
            Self::Forbid => "forbid",
            Self::Replace => "replace",
            Self::Allow => "allow",
        }
    }

    pub fn from_word(word: &str) -> Option<Self> {
        [Self::Forbid, Self::Replace, Self::Allow].into_iter().find(|it| it.word().eq_ignore_ascii_case(word.trim()))
    }
}
