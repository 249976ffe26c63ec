//! `zctl`: Zarpa's one binary. It runs a node, and it is the client of one.

mod checksum;
mod client;
mod commands;
mod context;
mod data_dir;
mod input;
#[cfg(feature = "node")]
mod node;
mod output;
mod upload;

use std::process::ExitCode;

use clap::Parser;

#[cfg(feature = "node")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    commands::Cli::parse().run().unwrap_or_else(|error| {
        output::error(&error);
        ExitCode::FAILURE
    })
}
