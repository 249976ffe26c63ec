//! Several nodes as one.

mod api;
mod delivery;
mod faults;
mod history;
mod membership;

const CONTROL: &str = "--role control";
const WORKER: &str = "--role worker";
