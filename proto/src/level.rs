//! Which versions know an object. A node says its level, and the leader stores nothing that is above a voter's.
//!
//! A new kind of object takes the next level, and so does a new field that an older node must not drop.

use crate::v1::object::Kind;

pub const LEVEL: u32 = 1;

impl Kind {
    pub fn level(&self) -> u32 {
        let is_new = match self {
            Self::App(app) => app.fence.is_some() || app.workload.as_ref().is_some_and(|it| !it.secrets.is_empty()),
            Self::Token(token) => token.domains_only || !token.environment.is_empty() || !token.user.is_empty(),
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
            | Self::Archive(_) => true,
            _ => false,
        };
        is_new.into()
    }
}
