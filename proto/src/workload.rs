//! What follows from a workload, a deployment or a volume: defaults, differences, and who mounts what.

use crate::key::Key;
use crate::v1::{
    App, Artifact, Build, Condition, Deployment, Duty, Health, Instance, Item, Pending, Phase, Release, Replicas,
    Rollout, RolloutRules, Sleep, SnapshotRules, Sort, Volume, Workload,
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

    /// The names of those that it mounts.
    pub fn volumes(&self) -> impl Iterator<Item = &String> {
        self.workload.iter().flat_map(|it| it.volumes.keys())
    }

    pub fn kind(&self) -> &'static str {
        match &self.workload {
            Some(workload) if workload.is_command() => "command",
            Some(workload) if workload.build.is_some() => "build",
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

    /// Whether what it runs can reach its node's files, which only an admin may allow.
    pub fn reaches_node(&self) -> bool {
        self.is_command() || !self.mounts.is_empty()
    }

    pub fn without_volumes(&self) -> Self {
        Self { volumes: Default::default(), ..self.clone() }
    }

    /// This, with each field that the manifest has changed from `before` to `after`.
    pub fn rebased(&self, before: &Self, after: &Self) -> Self {
        if before.is_command() != after.is_command() || self.is_command() != after.is_command() {
            return after.clone();
        }
        let mut merged = self.clone();
        if (&before.image, &before.build) != (&after.image, &after.build) {
            (merged.image, merged.build) = (after.image.clone(), after.build.clone());
        }
        macro_rules! follow {
            ($($field:ident),*) => {$(if before.$field != after.$field {
                merged.$field.clone_from(&after.$field);
            })*};
        }
        follow!(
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
            protocol,
            volumes,
            mounts,
            release_command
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
            ("build", self.image == other.image && self.build != other.build),
            ("volumes", self.volumes != other.volumes),
            ("mounts", self.mounts != other.mounts),
            ("release_command", self.release_command != other.release_command),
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
    /// Its image as it was written, what that was built from, or its command.
    pub fn source(&self) -> String {
        match self.workload.as_deref() {
            Some(Workload { build: Some(build), .. }) => build.origin(),
            Some(it) if it.is_command() => it.command.join(" "),
            it => it.map(|it| it.image.clone()).unwrap_or_default(),
        }
    }

    pub fn has_volumes(&self) -> bool {
        self.workload.as_ref().is_some_and(|it| !it.volumes.is_empty())
    }
}

impl Build {
    pub const DOCKERFILE: &str = "Dockerfile";

    /// Whether it is a directory of the client's, which has yet to be uploaded.
    pub fn is_local(&self) -> bool {
        self.source.is_empty() && self.git.is_empty()
    }

    pub fn origin(&self) -> String {
        match (self.git.as_str(), self.r#ref.as_str()) {
            ("", _) => format!("source {}", self.source.trim_start_matches("sha256:").get(..12).unwrap_or_default()),
            (git, "") => git.to_owned(),
            (git, name) => format!("{git}#{name}"),
        }
    }
}

impl Volume {
    pub fn key(&self) -> Key {
        Key::volume(&self.project, &self.environment, &self.name)
    }

    /// Whether anything may have been written to it.
    pub fn is_used(&self) -> bool {
        !self.data.is_empty()
    }

    pub fn item(&self) -> Item {
        Item::new(Sort::Volume, &self.data)
    }
}

impl Instance {
    pub fn mounts(&self, volume: &Volume) -> bool {
        self.volumes.get(&volume.name).is_some_and(|it| it.data == volume.data)
    }
}

impl Artifact {
    pub fn item(&self) -> Item {
        Item::new(if self.image.is_some() { Sort::Image } else { Sort::Source }, &self.id)
    }
}

impl SnapshotRules {
    pub const DEFAULT_KEEP: u32 = 14;
}

impl Item {
    pub fn new(sort: Sort, id: &str) -> Self {
        Self { sort: sort.into(), id: id.to_owned() }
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
        self.scaled.unwrap_or(declared).min(if app.volumes().next().is_some() { 1 } else { u32::MAX })
    }

    /// Its instances, and the attempts of its runs that are on a node now.
    pub fn placed(&self) -> impl Iterator<Item = &Instance> {
        self.instances.iter().chain(self.runs.iter().filter_map(|run| run.under_way()))
    }
}

impl Phase {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Cancelled)
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Resolving => "resolving",
            Self::Releasing => "releasing",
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
