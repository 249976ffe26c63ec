//! The work that the desk hands out, and how it can end.

use std::time::Duration;

use tonic::Status;
use zarpa_proto::v1::Method;

use crate::acme::{Ca, CaError, Window};

pub(super) enum Job {
    /// Find out whether an order could succeed.
    Check(String),
    /// `paid` if a token has been taken from the CA's bucket for it.
    Order {
        host: String,
        cleared: Cleared,
        directory: String,
        paid: bool,
    },
    Abandon(String),
    /// Ask the CA when to renew.
    Advise(String),
}

impl Job {
    pub(super) fn host(&self) -> &str {
        match self {
            Self::Check(host) | Self::Order { host, .. } | Self::Abandon(host) | Self::Advise(host) => host,
        }
    }
}

pub(super) enum Done {
    Cleared(Cleared),
    /// What came of it, good or bad, is in the state.
    Settled,
    /// An order turned out not to be called for.
    Withdrawn,
    /// Nothing in the state tells of this. `ordered` if the CA took a new order all the same.
    Failed {
        setback: Setback,
        ordered: bool,
    },
    Advised(Result<Option<(Window, Option<Duration>)>, CaError>),
}

/// What a check has found that a name can be ordered with.
#[derive(Clone)]
pub(super) struct Cleared {
    pub(super) at_ms: u64,
    /// In the order in which they are tried.
    pub(super) methods: Vec<Method>,
    /// Where DNS-01's record goes.
    pub(super) record_name: String,
    /// Of the CAs that CAA allows.
    pub(super) directories: Vec<String>,
}

/// A failure that cost nothing at the CA. It stays in the leader's memory, and is tried again often.
#[derive(Clone)]
pub(super) struct Setback {
    pub(super) reason: String,
    pub(super) blame: Blame,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Blame {
    /// Waiting may mend it.
    Circumstance,
    /// Somebody has to change something.
    Setup,
    /// The CA of this directory, which may have said when to come back.
    Ca(String, Option<u64>),
}

impl Setback {
    pub(super) fn new(blame: Blame, reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), blame }
    }

    pub(super) fn of_ca(ca: &Ca, error: &CaError) -> Self {
        let state = match error {
            CaError::Unavailable(_) => "is not available",
            _ if error.is("rateLimited") => "is limiting the rate",
            CaError::Refused { .. } => "refuses the account",
        };
        Self::new(
            Blame::Ca(ca.settings.directory.clone(), error.retry_at_ms()),
            format!("the CA {} {state}: {error}", ca.name()),
        )
    }
}

impl From<Status> for Setback {
    fn from(status: Status) -> Self {
        Self::new(Blame::Circumstance, status.message())
    }
}
