//! `zctl routes`

mod edit;
mod show;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};

use super::Global;

#[derive(Args)]
#[command(after_help = "Without a command, lists the routes of all projects, or of --project and --environment.")]
pub(super) struct Routes {
    #[command(subcommand)]
    command: Option<Command>,
    /// Keep running, and list again whenever a route or an upstream's health changes
    #[arg(long)]
    watch: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Add a route, or replace one that was added this way
    Add(Box<edit::Add>),
    /// Remove a route that `routes add` made
    Rm(edit::Remove),
    /// Show what a request for a URL would meet, without sending one
    Explain {
        /// Such as https://shop.example.com/api/cart
        url: String,
    },
}

impl Routes {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        match self.command {
            Some(Command::Add(add)) => return add.run(global).await,
            Some(Command::Rm(remove)) => return remove.run(global).await,
            Some(Command::Explain { url }) => show::explain(global, url).await?,
            None => show::list(global, self.watch).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
