//! `zctl tokens`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::name;
use zarpa_proto::units::parse_duration;
use zarpa_proto::v1::{CreateTokenRequest, ListTokensRequest, RemoveTokenRequest, Token};

use super::Global;
use super::change::ChangeFlags;
use crate::output::{self, time};

#[derive(Args)]
pub(super) struct Tokens {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Make a token, for --project and perhaps --environment or else for the whole cluster, and print it this once
    Add {
        #[arg(value_parser = name::parse)]
        name: String,
        /// A viewer reads, a developer also changes apps and routes, and an admin also lets others in
        #[arg(long, value_parser = super::users::ROLES, default_value = "developer")]
        role: String,
        /// How long it lasts [default: until it is removed]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// Let it do nothing but manage the project's domains
        #[arg(long)]
        domains_only: bool,
    },
    /// Revoke a token
    Rm {
        #[arg(value_parser = name::parse)]
        name: String,
        #[command(flatten)]
        change: ChangeFlags,
    },
}

impl Tokens {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        match self.command {
            Some(Command::Add { name, role, ttl, domains_only }) => {
                let (project, ttl_ms) =
                    (global.project.clone().unwrap_or_default(), ttl.unwrap_or_default().as_millis() as u64);
                let request = CreateTokenRequest {
                    name,
                    role,
                    project,
                    ttl_ms,
                    environment: global.environment.clone().unwrap_or_default(),
                    domains_only,
                    idempotency_key: crate::client::once().idempotency_key,
                };
                let secret =
                    global.client()?.change(Duration::MAX, async |api| api.create_token(request.clone()).await).await?;
                output::secret(&secret.token, global.json);
            }
            Some(Command::Rm { name, change }) => {
                let request = RemoveTokenRequest { name, options: change.options() };
                let outcome = change.send(global, async |api| api.remove_token(request.clone()).await).await?;
                return change.report(global, None, &outcome, None).await;
            }
            None => list(global).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn list(global: &Global) -> Result<()> {
    let mut client = global.client()?;
    let tokens = client.list(async |api, page_token| {
        Ok(api
            .list_tokens(ListTokensRequest { page_size: 0, page_token })
            .await?
            .map(|page| (page.tokens, page.next_page_token)))
    });
    let tokens = tokens.await?.into_iter();
    if global.json {
        let document = |Token {
                            name,
                            role,
                            project,
                            environment,
                            domains_only,
                            created_ms,
                            expires_ms,
                            last_used_ms,
                            ..
                        }| {
            let project = Some(project).filter(|project| !project.is_empty());
            json!({ "name": name, "role": role, "project": project, "environment": output::some(&environment), "domains_only": domains_only, "created": time(created_ms), "expires": time(expires_ms), "last_used": time(last_used_ms) })
        };
        output::json(&tokens.map(document).collect());
    } else {
        let when = |ms| time(ms).unwrap_or_else(|| "never".to_owned());
        let rows = tokens.map(|it| {
            let place = format!("{}/{}", it.project, it.environment).trim_end_matches('/').to_owned();
            let role = if it.domains_only { it.role + " of domains" } else { it.role };
            [it.name, role, place, when(it.expires_ms), when(it.last_used_ms)]
        });
        output::table(["NAME", "ROLE", "PROJECT", "EXPIRES", "LAST USED"], rows);
    }
    Ok(())
}
