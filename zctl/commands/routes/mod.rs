//! `zctl routes`

mod edit;
pub(super) mod show;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use zarpa_proto::v1::ExplainRouteRequest;

use super::Global;

#[derive(Args)]
#[command(after_help = "Without a command, lists the routes of all projects, or of --project and --environment.")]
pub(super) struct Routes {
    #[command(subcommand)]
    command: Option<Command>,
    /// Keep running with each route's live traffic, and list again whenever anything changes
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
        /// For routes that match on it
        #[arg(long, short = 'X', default_value = "GET")]
        method: String,
        /// Likewise; it may be repeated
        #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
        headers: Vec<String>,
    },
}

impl Routes {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        match self.command {
            Some(Command::Add(add)) => return add.run(global).await,
            Some(Command::Rm(remove)) => return remove.run(global).await,
            Some(Command::Explain { url, method, headers }) => {
                show::explain(global, ExplainRouteRequest { url, method, headers }).await?;
            }
            None => show::list(global, self.watch).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
