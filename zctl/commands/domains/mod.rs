//! `zctl domains`

mod import;
mod show;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand};
use zarpa_proto::v1::{
    AddDomainsRequest, CheckDomainRequest, ListDomainsRequest, MoveDomainsRequest, Outcome, RemoveDomainsRequest,
    RetryDomainsRequest, SetClusterDomainRequest,
};

use super::Global;
use super::change::ChangeFlags;

const DEFAULT_WAIT: Duration = Duration::from_secs(300);

#[derive(Args)]
#[command(after_help = "Without a command, lists every host that is served over TLS, and how its certificate stands.")]
pub(super) struct Domains {
    #[command(subcommand)]
    command: Option<Command>,
    /// List only these hosts
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    host: Vec<String>,
    /// List only those of this status
    #[arg(long, value_parser = ["pending", "issued", "failed"])]
    status: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Serve hosts, each with a certificate of its own
    #[command(after_help = "Example:\n  zctl domains add shop.customer.example --like shop.example.com --wait")]
    Add {
        #[arg(required = true, value_name = "HOST")]
        hosts: Vec<String>,
        #[command(flatten)]
        target: Target,
        /// Show progress until every node serves the certificates, for 5m or --timeout
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Point domains elsewhere, in one revision
    #[command(group(ArgGroup::new("which").required(true).args(["hosts", "from_app", "from_like"])))]
    Move {
        #[arg(value_name = "HOST")]
        hosts: Vec<String>,
        /// All that go to this app
        #[arg(long, value_name = "APP")]
        from_app: Option<String>,
        /// All that follow this host
        #[arg(long, value_name = "HOST")]
        from_like: Option<String>,
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Remove domains. Their certificates are kept for 30 days
    Rm {
        #[arg(required = true, value_name = "HOST")]
        hosts: Vec<String>,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Try again now, after a failure
    Retry {
        #[arg(required = true, value_name = "HOST")]
        hosts: Vec<String>,
        /// Order a new certificate even if the one that is held is not due
        #[arg(long)]
        renew: bool,
        #[command(flatten)]
        change: ChangeFlags,
    },
    /// Test whether a CA could issue for a host: its DNS, its CAA records, and the way here
    Check {
        host: String,
        /// The ports that the CA dials
        #[arg(long, value_name = "PORT", default_value_t = 80)]
        http_port: u16,
        #[arg(long, value_name = "PORT", default_value_t = 443)]
        https_port: u16,
    },
    /// Adopt the certificates of certbot or Caddy, and serve them until ACME replaces them
    Import(import::Import),
    /// Give each app the name APP-ENVIRONMENT-PROJECT.DOMAIN
    Cluster {
        /// Such as apps.example.com, or "off"
        domain: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Target {
    /// Send everything to this app
    #[arg(long)]
    app: Option<String>,
    /// Follow this host's routes, now and as they change
    #[arg(long, value_name = "HOST")]
    like: Option<String>,
}

impl Domains {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let Some(command) = self.command else {
            let request = ListDomainsRequest {
                hosts: self.host,
                status: self.status.unwrap_or_default(),
                project: global.project.clone().unwrap_or_default(),
                environment: global.environment.clone().unwrap_or_default(),
                ..ListDomainsRequest::default()
            };
            return show::list(global, request).await.map(|()| ExitCode::SUCCESS);
        };
        let place = global.place();
        let (project, environment) = place.clone();
        let report =
            async |change: &ChangeFlags, outcome: &Outcome| change.report(global, Some(&place), outcome, None).await;
        match command {
            Command::Add { hosts, target, wait, change } => {
                let (app, like) = (target.app.unwrap_or_default(), target.like.unwrap_or_default());
                let request = AddDomainsRequest { hosts, app, like, project, environment, options: change.options() };
                let outcome = change.send(global, async |api| api.domains.add_domains(request.clone()).await).await?;
                let status = report(&change, &outcome).await?;
                if wait && !change.dry_run {
                    show::wait(global, request.hosts, change.timeout.unwrap_or(DEFAULT_WAIT)).await?;
                }
                Ok(status)
            }
            Command::Move { hosts, from_app, from_like, target, change } => {
                let [from_app, from_like, app, like] =
                    [from_app, from_like, target.app, target.like].map(Option::unwrap_or_default);
                let request = MoveDomainsRequest {
                    hosts,
                    from_app,
                    from_like,
                    app,
                    like,
                    project,
                    environment,
                    options: change.options(),
                };
                report(
                    &change,
                    &change.send(global, async |api| api.domains.move_domains(request.clone()).await).await?,
                )
                .await
            }
            Command::Rm { hosts, change } => {
                let request = RemoveDomainsRequest { hosts, project, environment, options: change.options() };
                report(
                    &change,
                    &change.send(global, async |api| api.domains.remove_domains(request.clone()).await).await?,
                )
                .await
            }
            Command::Retry { hosts, renew, change } => {
                let request = RetryDomainsRequest { hosts, renew, options: change.options() };
                let outcome = change.send(global, async |api| api.domains.retry_domains(request.clone()).await).await?;
                change.report(global, None, &outcome, None).await
            }
            Command::Check { host, http_port, https_port } => {
                show::check(
                    global,
                    CheckDomainRequest { host, http_port: http_port.into(), https_port: https_port.into() },
                )
                .await
            }
            Command::Import(import) => import.run(global).await,
            Command::Cluster { domain, change } => {
                let request = SetClusterDomainRequest {
                    domain: if domain == "off" { String::new() } else { domain },
                    options: change.options(),
                };
                let outcome =
                    change.send(global, async |api| api.domains.set_cluster_domain(request.clone()).await).await?;
                change.report(global, None, &outcome, None).await
            }
        }
    }
}
