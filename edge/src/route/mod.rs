//! Routing: the table of routes, and what it says about a request.

mod decide;
mod explain;
mod site;
mod snapshot;

pub(crate) use self::decide::{Decision, Question, decide};
pub use self::explain::UrlError;
pub(crate) use self::explain::explain;
pub use self::snapshot::{Refused, Snapshot};
