//! What several crates ask of Linux: files that stay whole, its routes, rules for its packets, and the like.

pub mod estate;
pub mod files;
pub mod firewall;
pub mod netfilter;
mod netlink;
pub mod process;
pub mod ring;
pub mod routes;
pub mod socket;
pub mod tcp;
pub mod terminal;
