//! Routing: the table of routes, and what it says about a request.

mod certify;
mod decide;
mod explain;
mod hosts;
mod site;
mod snapshot;

pub(crate) use self::certify::Choice;
pub(crate) use self::decide::{Decided, Decision, Question, decide};
pub use self::explain::UrlError;
pub(crate) use self::explain::explain;
pub(crate) use self::hosts::Alike;
pub(crate) use self::snapshot::Map;
pub use self::snapshot::{Refused, Snapshot};

#[cfg(test)]
mod tests;
