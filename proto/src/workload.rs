//! Small conveniences on the messages about what the cluster runs.

use crate::key::Key;
use crate::v1::{
    App, Condition, Deployment, Duty, Health, Pending, Phase, Release, Replicas, Rollout, RolloutRules, Sleep, Workload,
};

impl App {
    /// Whether it has instances, and not upstreams.
    pub fn is_managed(&self) -> bool {
        self.workload.is_some() || self.discovered
    }

    /// All that a release is made of.
    pub fn template(&self) -> Option<Workload> {
        Some(Workload { health: self.health.clone(), protocol: self.protocol, ..*self.workload.clone()? })
    }

    /// With the defaults filled in.
    pub fn rules(&self) -> RolloutRules {
        let given = self.rollout.as_deref().copied().unwrap_or_default();
        let or = |ms, default| if ms == 0 { default } else { ms };
        RolloutRules {
            timeout_ms: or(given.timeout_ms, 60_000),
            drain_ms: or(given.drain_ms, 30_000),
            keep_ms: or(given.keep_ms, 600_000),
        }
    }

    pub fn kind(&self) -> &'static str {
        match &self.workload {
            Some(workload) if workload.is_command() => "command",
            Some(_) => "image",
            None if self.discovered => "discovered",
            None if self.files.is_some() => "files",
            None => "upstreams",
        }
    }
}

impl Workload {
    pub fn is_command(&self) -> bool {
        !self.command.is_empty()
    }

    /// This, with each field that the manifest has changed from `before` to `after`.
    pub fn rebased(&self, before: &Self, after: &Self) -> Self {
        if before.is_command() != after.is_command() || self.is_command() != after.is_command() {
            return after.clone();
        }
        let mut merged = self.clone();
        macro_rules! follow {
            ($($field:ident),*) => {$(if before.$field != after.$field {
                merged.$field.clone_from(&after.$field);
            })*};
        }
        follow!(
            image,
            command,
            args,
            port,
            env,
            secrets,
            cpu_millis,
            memory_bytes,
            directory,
            no_init,
            health,
            protocol
        );
        merged
    }

    /// The manifest's keys in which it differs from `other`.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let differing = [
            ("image", self.image != other.image),
            ("command", self.command != other.command),
            ("args", self.args != other.args),
            ("port", self.port != other.port),
            ("env", self.env != other.env || self.secrets != other.secrets),
            ("cpu", self.cpu_millis != other.cpu_millis),
            ("memory", self.memory_bytes != other.memory_bytes),
            ("directory", self.directory != other.directory),
            ("init", self.no_init != other.no_init),
            ("health", self.health != other.health),
            ("protocol", self.protocol != other.protocol),
        ];
        differing.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
    }
}

impl Health {
    pub fn passes(&self, status: u16) -> bool {
        if self.status == 0 { (200..400).contains(&status) } else { self.status == u32::from(status) }
    }
}

impl Sleep {
    pub const DEFAULT_AFTER_MS: u64 = 300_000;
    pub const DEFAULT_STOP_MS: u64 = 3_600_000;
    /// Memory that has been reclaimed makes the next wake slower, so a short sleep keeps it.
    pub const DEFAULT_RECLAIM_MS: u64 = 60_000;
}

impl Replicas {
    pub fn is_automatic(&self) -> bool {
        self.max > self.min
    }
}

impl Release {
    /// Its image as it was written, or its command.
    pub fn source(&self) -> String {
        self.workload
            .as_ref()
            .map(|it| if it.is_command() { it.command.join(" ") } else { it.image.clone() })
            .unwrap_or_default()
    }
}

impl Deployment {
    pub fn app_key(&self) -> Key {
        Key::app(&self.project, &self.environment, &self.app)
    }

    pub fn pending(&self, rollout: u64) -> Pending {
        Pending { project: self.project.clone(), environment: self.environment.clone(), app: self.app.clone(), rollout }
    }

    /// Makes `rollout` the next. One that is only draining has done its part.
    pub fn begin(&mut self, rollout: Rollout) {
        let number = self.rollout.as_ref().map_or(0, |last| last.number) + 1;
        self.earlier = self.rollout.replace(Rollout { number, ..rollout }.into());
        if let Some(earlier) = &mut self.earlier {
            (earlier.workload, earlier.declared) = (None, None);
            if !earlier.phase().has_ended() {
                earlier.set_phase(Phase::Done);
            }
        }
    }

    pub fn under_way(&self) -> Option<&Rollout> {
        self.rollout.as_deref().filter(|rollout| !rollout.phase().has_ended())
    }

    /// How many replicas `app` is to have now.
    pub fn replicas(&self, app: &App) -> u32 {
        let declared = app.replicas.as_ref().map_or(1, |replicas| self.autoscaled.max(replicas.min).min(replicas.max));
        self.scaled.unwrap_or(declared)
    }
}

impl Phase {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Resolving => "resolving",
            Self::Starting => "starting",
            Self::Canary => "canary",
            Self::Draining => "draining",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

impl Duty {
    /// Whether edges send it requests.
    pub fn is_routed(self) -> bool {
        matches!(self, Self::Serving | Self::Canary)
    }

    /// Whether it counts among its release's replicas.
    pub fn is_active(self) -> bool {
        self == Self::Starting || self.is_routed()
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Serving => "serving",
            Self::Canary => "canary",
            Self::Draining => "draining",
            Self::Standby => "standby",
            Self::Leaving => "leaving",
        }
    }
}

impl Condition {
    pub fn word(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Stopped | Self::Gone => "stopped",
            Self::Failed => "failed",
        }
    }
}
