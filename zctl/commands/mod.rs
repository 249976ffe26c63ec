//! The command line. Each command's flags live beside what it does.

mod apply;
mod change;
mod check;
mod demo;
mod export;
mod routes;
mod serve;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use zarpa_proto::manifest::{self, Scope};
use zarpa_proto::units::parse_size;
use zarpa_proto::{name, v1};

use crate::client::{self, Client, Replied};
use crate::data_dir::DataDir;
use crate::output;

/// Zarpa: a fast edge proxy with its own small control plane.
#[derive(Parser)]
#[command(
    name = "zctl",
    version,
    after_help = "\
Getting started:
  zctl demo                                             Try it, with two sample apps
  zctl serve                                            Run a node
  zctl routes add shop.example.com --to 127.0.0.1:3000  Send a host to an app
  zctl apply -f zarpa.toml                              Or describe everything in a file

Exit status: 0 done; 1 refused or failed; 2 wrong usage; 3 stored, but not confirmed by a node."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// The node's data directory [default: /var/lib/zarpa for root, else ~/.local/state/zarpa]
    #[arg(long, global = true, env = "ZARPA_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The project to work in [default: the manifest's, or "default"]
    #[arg(long, global = true, env = "ZARPA_PROJECT", value_name = "NAME", value_parser = name::parse)]
    project: Option<String>,
    /// The environment to work in [default: the manifest's, or "production"]
    #[arg(long, global = true, env = "ZARPA_ENVIRONMENT", value_name = "NAME", value_parser = name::parse)]
    environment: Option<String>,
    /// Print one JSON document, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node until SIGTERM
    Serve(Box<serve::Serve>),
    /// Run a throwaway node with two sample apps, on free loopback ports
    Demo,
    /// Make the cluster match a manifest
    Apply(apply::Apply),
    /// Check a manifest, without a node
    Check(check::Check),
    /// Print an environment as a manifest that applies again unchanged
    Export,
    /// List, add, remove and explain routes
    Routes(routes::Routes),
    /// Show the node; exits with 0 once it serves
    Status,
    /// Print the cluster CA as PEM, for clients to trust
    Ca,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  zctl completions bash > /etc/bash_completion.d/zctl")]
    Completions { shell: clap_complete::Shell },
}

/// The limits on a manifest's text.
#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Limits")]
struct ManifestLimits {
    /// Refuse a manifest larger than this
    #[arg(long, env = "ZARPA_MAX_MANIFEST_SIZE", value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    max_manifest_size: usize,
    /// Refuse a manifest nested deeper than this
    #[arg(long, env = "ZARPA_MAX_MANIFEST_DEPTH", value_name = "N", default_value_t = manifest::Limits::default().depth)]
    #[arg(value_parser = from_one_to(manifest::MAX_DEPTH))]
    max_manifest_depth: usize,
}

impl From<ManifestLimits> for manifest::Limits {
    fn from(flags: ManifestLimits) -> Self {
        Self { size: flags.max_manifest_size, depth: flags.max_manifest_depth }
    }
}

fn from_one_to(most: usize) -> clap::builder::RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

impl Cli {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let Self { command, global } = self;
        // A node's control plane gets threads of its own, apart from the edge's.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        if matches!(command, Command::Serve(_)) {
            runtime = tokio::runtime::Builder::new_multi_thread();
            runtime.worker_threads(2).thread_name("control");
        }
        let runtime = runtime.enable_all().build()?;
        let status = runtime.block_on(command.run(&global));
        runtime.shutdown_background();
        status
    }
}

impl Command {
    async fn run(self, global: &Global) -> Result<ExitCode> {
        match self {
            Self::Apply(apply) => return apply.run(global).await,
            Self::Routes(routes) => return routes.run(global).await,
            Self::Serve(serve) => serve.run(global).await?,
            Self::Demo => demo::run().await?,
            Self::Check(check) => check.run(global)?,
            Self::Export => export::run(global).await?,
            Self::Status => status::run(global).await?,
            Self::Ca => {
                let pem = global.connect().await?.get_ca(v1::GetCaRequest {}).await.reply()?.pem;
                if global.json { output::json(&serde_json::json!({ "pem": pem })) } else { output::raw(pem) }
            }
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "zctl", &mut script);
                output::raw(script);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Global {
    fn data_dir(&self) -> Result<DataDir> {
        DataDir::new(self.data_dir.clone())
    }

    async fn connect(&self) -> Result<Client> {
        client::connect(&self.data_dir()?).await
    }

    /// As given, for a manifest to agree with or fill in.
    fn scope(&self) -> Scope {
        Scope { project: self.project.clone(), environment: self.environment.clone() }
    }

    /// The project and the environment, where no manifest has a say.
    fn place(&self) -> (String, String) {
        let or = |flag: &Option<String>, default: &str| flag.as_deref().unwrap_or(default).to_owned();
        (or(&self.project, name::DEFAULT_PROJECT), or(&self.environment, name::DEFAULT_ENVIRONMENT))
    }
}
