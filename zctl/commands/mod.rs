//! The command line. Each command's flags live beside what it does.

mod acme;
mod alerts;
mod apply;
mod apps;
mod audit;
mod backup;
mod change;
mod check;
#[cfg(feature = "node")]
mod demo;
mod deploy;
mod doctor;
mod domains;
mod events;
mod export;
mod github;
mod history;
mod inside;
mod jobs;
mod login;
mod logs;
mod mesh;
mod nodes;
mod ports;
mod progress;
mod projects;
mod registries;
#[cfg(feature = "node")]
mod restore;
mod routes;
mod secrets;
#[cfg(feature = "node")]
mod serve;
mod stats;
mod status;
mod tokens;
mod upgrade;
mod users;
mod volumes;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use zarpa_proto::manifest::{self, Scope};
use zarpa_proto::units::parse_size;
use zarpa_proto::{name, v1};

use crate::client::{Client, Destination};
use crate::context::Context;
use crate::data_dir::DataDir;
use crate::output;

/// Zarpa: a fast edge proxy with its own small control plane.
#[derive(Parser)]
#[command(
    name = "zctl",
    version,
    after_help = "\
Getting started:
  zctl demo                                             Try it, with sample apps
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
    /// The API port of a cluster's node, in place of a local one; several are tried in turn
    #[arg(long, global = true, env = "ZARPA_SERVER", value_name = "HOST:PORT", value_delimiter = ',')]
    server: Vec<String>,
    /// The bearer token for --server
    #[arg(long, global = true, env = "ZARPA_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The cluster CA as a PEM file [default: the one that the token names]
    #[arg(long, global = true, env = "ZARPA_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A cluster that `zctl login` saved [default: the last, unless a node runs here]
    #[arg(long, global = true, env = "ZARPA_CONTEXT", value_name = "NAME")]
    context: Option<String>,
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
    #[cfg(feature = "node")]
    Serve(Box<serve::Serve>),
    /// Run a throwaway node with sample apps, on free loopback ports
    #[cfg(feature = "node")]
    Demo,
    #[command(hide = true)]
    #[cfg(feature = "node")]
    DemoApp,
    /// Make the cluster match a manifest
    Apply(apply::Apply),
    /// Check a manifest, without a node
    Check(check::Check),
    /// Print an environment as a manifest that applies again unchanged
    Export(export::Export),
    /// List, add, remove and explain routes
    Routes(routes::Routes),
    /// List the TCP and UDP ports that manifests have opened
    Ports,
    /// List, scale, wake and remove apps
    Apps(apps::Apps),
    /// List the instances of apps
    Ps(apps::Ps),
    /// Roll out what an app's image tag or git ref stands for now, or another image
    Deploy(deploy::Deploy),
    /// Go back to an app's earlier release
    Rollback(deploy::Rollback),
    /// List an app's releases
    Releases { app: String },
    /// Show what an app has written, on all nodes
    Logs(logs::Logs),
    /// Run a command in one of an app's instances
    Exec(inside::Exec),
    /// List the processes of an app's instances
    Top(inside::Which),
    /// Pass connections to a local port on to an instance
    PortForward(inside::PortForward),
    /// Run a command once in an app's release, and list and cancel runs
    Jobs(jobs::Jobs),
    /// List, browse, move, snapshot, restore and remove volumes
    Volumes(volumes::Volumes),
    /// Deploy a GitHub repository's branches, and previews of its pull requests
    Github(github::Github),
    /// Show requests, errors, latency, CPU and memory by app and node
    Stats(stats::Stats),
    /// List, set, reveal and remove secrets
    Secrets(secrets::Secrets),
    /// List, add and remove the logins that images are pulled with
    Registries(registries::Registries),
    /// List domains with their certificates, and add, move and check them
    Domains(domains::Domains),
    /// Show and set where certificates come from
    Acme(acme::Acme),
    /// List the revisions that changed apps and routes
    History,
    /// Undo one revision's apps and routes, and nothing else
    Revert(history::Revert),
    /// Show what has happened in the cluster
    Events(events::Events),
    /// List, invite, label and remove nodes
    Nodes(nodes::Nodes),
    /// Show this node's paths to the others, and probe them
    Mesh(mesh::Mesh),
    /// Make this stopped control node the only one, after the others are lost for good
    #[command(
        after_help = "Every other control node is removed from the cluster. Changes that this node had not got are lost."
    )]
    #[cfg(feature = "node")]
    Recover,
    /// List, make and remove bearer tokens
    Tokens(tokens::Tokens),
    /// List and invite users, and give them roles
    Users(users::Users),
    /// List, set up and remove projects
    Projects(projects::Projects),
    /// List and remove environments
    Environments(projects::Environments),
    /// Show who has done what
    Audit(audit::Audit),
    /// Show what is firing, and set rules and where notices go
    Alerts(alerts::Alerts),
    /// Set up, make, list and verify backups
    Backup(backup::Backup),
    /// Make a cluster again from a backup
    #[cfg(feature = "node")]
    Restore(restore::Restore),
    /// Give the recovery passphrase, from standard input, to a control node that keeps no key on disk
    Unseal,
    /// Roll a new binary over the nodes, with no request lost
    Upgrade(upgrade::Upgrade),
    /// Look for what is wrong, and say how to mend it
    Doctor(doctor::Doctor),
    /// Log in to a cluster by an invitation, a password or a token, and save it for later commands
    Login(login::Login),
    /// End your login
    Logout,
    /// Show who the cluster takes you for
    Whoami,
    /// Show the node; exits with 0 once it serves
    Status,
    /// Print the cluster CA as PEM, for clients to trust
    Ca,
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  zctl completions bash > /etc/bash_completion.d/zctl")]
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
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
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let status = runtime.block_on(command.run(&global));
        // It ends with the process. Shut down, it would fail the threads that still use it.
        std::mem::forget(runtime);
        status
    }
}

impl Command {
    async fn run(self, global: &Global) -> Result<ExitCode> {
        match self {
            Self::Apply(apply) => return apply.run(global).await,
            Self::Routes(routes) => return routes.run(global).await,
            Self::Domains(domains) => return domains.run(global).await,
            Self::Acme(acme) => return acme.run(global).await,
            Self::Apps(apps) => return apps.run(global).await,
            Self::Deploy(deploy) => return deploy.run(global).await,
            Self::Rollback(rollback) => return rollback.run(global).await,
            Self::Registries(registries) => return registries.run(global).await,
            Self::Ps(ps) => ps.run(global).await?,
            Self::Releases { app } => deploy::releases(global, app).await?,
            Self::Logs(logs) => logs.run(global).await?,
            #[cfg(feature = "node")]
            Self::DemoApp => demo::sleepy().await?,
            Self::Revert(revert) => return revert.run(global).await,
            Self::Nodes(nodes) => return nodes.run(global).await,
            Self::Mesh(mesh) => return mesh.run(global).await,
            Self::Tokens(tokens) => return tokens.run(global).await,
            Self::Exec(exec) => return exec.run(global).await,
            Self::Jobs(jobs) => return jobs.run(global).await,
            Self::Volumes(volumes) => return volumes.run(global).await,
            Self::Github(github) => return github.run(global).await,
            Self::Secrets(secrets) => return secrets.run(global).await,
            Self::Users(users) => return users.run(global).await,
            Self::Projects(projects) => return projects.run(global).await,
            Self::Environments(environments) => return environments.run(global).await,
            Self::Audit(audit) => return audit.run(global).await,
            Self::Alerts(alerts) => return alerts.run(global).await,
            Self::Backup(backup) => return backup.run(global).await,
            #[cfg(feature = "node")]
            Self::Restore(restore) => return restore.run(global).await,
            Self::Doctor(doctor) => return doctor.run(global).await,
            Self::Top(which) => which.top(global).await?,
            Self::PortForward(forward) => forward.run(global).await?,
            Self::Stats(stats) => stats.run(global).await?,
            Self::Unseal => secrets::unseal(global).await?,
            Self::Upgrade(upgrade) => upgrade.run(global).await?,
            Self::Logout => login::logout(global).await?,
            Self::History => history::list(global).await?,
            Self::Events(events) => events.run(global).await?,
            #[cfg(feature = "node")]
            Self::Recover => restore::recover(global).await?,
            Self::Login(login) => login.run(global).await?,
            Self::Whoami => login::whoami(global).await?,
            #[cfg(feature = "node")]
            Self::Serve(serve) => serve.run(global).await?,
            #[cfg(feature = "node")]
            Self::Demo => demo::run().await?,
            Self::Check(check) => check.run(global)?,
            Self::Ports => ports::run(global).await?,
            Self::Export(export) => export.run(global).await?,
            Self::Status => status::run(global).await?,
            Self::Ca => {
                let pem = global.client()?.read(async |api| api.get_ca(v1::GetCaRequest {}).await).await?.pem;
                if global.json { output::json(&serde_json::json!({ "pem": pem })) } else { output::raw(pem) }
            }
            Self::ManPages { directory } => clap_mangen::generate_to(Cli::command(), directory)?,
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

    /// Flags come first, then a node that runs here, then the context that was saved last.
    fn client(&self) -> Result<Client> {
        if !self.server.is_empty() {
            return Ok(Client::new(Destination::Cluster(self.given_context(None)?)));
        }
        let directory = self.data_dir();
        let is_local =
            self.context.is_none() && (self.data_dir.is_some() || directory.as_ref().is_ok_and(DataDir::has_socket));
        let saved = if is_local { None } else { Context::saved(self.context.as_deref())? };
        Ok(Client::new(match saved {
            Some(context) => {
                Destination::Cluster(Context { token: self.token.clone().unwrap_or(context.token), ..context })
            }
            None => Destination::Socket(directory?),
        }))
    }

    fn given_context(&self, fingerprint: Option<&str>) -> Result<Context> {
        Context::new(&self.server, self.token.as_deref(), self.ca.as_deref(), fingerprint)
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
