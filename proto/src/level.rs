//! Which versions know an object. A node says its level, and the leader stores nothing that is above a voter's.
//!
//! A new kind of object takes the next level, and so does a new field that an older node must not drop.

use crate::v1::object::Kind;
use crate::v1::{App, Workload};

pub const LEVEL: u32 = 2;

impl Kind {
    pub fn level(&self) -> u32 {
        match self {
            Self::App(app) => app.level(),
            Self::Deployment(it) if it.last_run > 0 => 2,
            Self::Run(_) | Self::Volume(_) | Self::Artifact(_) | Self::Repository(_) | Self::Track(_) => 2,
            Self::Token(token) => {
                (token.domains_only || !token.environment.is_empty() || !token.user.is_empty()).into()
            }
            Self::User(_)
            | Self::Project(_)
            | Self::FencedList(_)
            | Self::AuditEntry(_)
            | Self::Secret(_)
            | Self::Recovery(_)
            | Self::AlertChannel(_)
            | Self::AlertRule(_)
            | Self::Alert(_)
            | Self::BackupPlan(_)
            | Self::Archive(_) => 1,
            Self::Release(release) => release.workload.as_deref().map_or(0, Workload::level),
            _ => 0,
        }
    }
}

impl App {
    fn level(&self) -> u32 {
        let own = if self.routines.is_some() { 2 } else { self.fence.is_some().into() };
        self.workload.as_deref().map_or(own, |workload| workload.level().max(own))
    }
}

impl Workload {
    fn level(&self) -> u32 {
        let is_plain = self.volumes.is_empty() && self.mounts.is_empty() && self.release_command.is_empty();
        if is_plain && self.build.is_none() { (!self.secrets.is_empty()).into() } else { 2 }
    }
}
