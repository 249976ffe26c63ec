//! `zctl login`, `zctl logout` and `zctl whoami`

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use serde_json::json;
use zarpa_proto::certificate::hex;
use zarpa_proto::name;
use zarpa_proto::v1::{Caller, Invitation, LoginRequest, LogoutRequest, WhoAmIRequest};

use super::Global;
use crate::client::{Client, Destination};
use crate::context::Context;
use crate::input;
use crate::output::{self, some};

/// Enough to outlast any likely outage, and few enough to try in turn.
const MAX_SERVERS: usize = 8;

#[derive(Args)]
#[command(after_help = "\
An invitation or a token names its cluster's CA, so no other cluster is ever shown it. The addresses of the
control nodes are saved too, and later commands fail over between them. A password comes on standard input.

Examples:
  zctl login zarpa-invite-…
  zctl login --user ana
  zctl login --server n1.example.com:7443 --token \"$TOKEN\"")]
pub(super) struct Login {
    /// What `zctl users invite` printed; you then choose a password
    #[arg(conflicts_with = "user")]
    invitation: Option<String>,
    /// Log in by password: to the saved cluster, or to --server with --fingerprint or --ca
    #[arg(long, short, value_name = "NAME", value_parser = name::parse_user)]
    user: Option<String>,
    /// Accept only the cluster CA with this SHA-256, in hex
    #[arg(long, value_name = "HEX")]
    fingerprint: Option<String>,
}

impl Login {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let mut context = match (self.invitation, self.user) {
            (Some(text), _) => {
                let invitation = Invitation::of_user(&text)
                    .context("the invitation is not valid: copy all that `zctl users invite` printed")?;
                let servers = if global.server.is_empty() { &invitation.addresses } else { &global.server };
                let context = Context::new(servers, Some(""), None, Some(&hex(&invitation.ca_fingerprint)))?;
                let new_password = input::new_secret("a new password")?;
                exchange(
                    context,
                    LoginRequest { invitation: invitation.secret, new_password, ..LoginRequest::default() },
                )
                .await?
            }
            (_, Some(user)) => {
                let context = known_cluster(global, self.fingerprint.as_deref())?;
                exchange(
                    context,
                    LoginRequest { user, password: input::secret("your password")?, ..LoginRequest::default() },
                )
                .await?
            }
            _ => global.given_context(self.fingerprint.as_deref())?,
        };
        let caller = ask(&mut Client::new(Destination::Cluster(context.clone()))).await?;
        let others: Vec<_> =
            caller.servers.iter().filter(|server| !context.servers.contains(server)).cloned().collect();
        context.servers.extend(others.into_iter().take(MAX_SERVERS));
        let name = global.context.as_deref().unwrap_or(&caller.cluster);
        let said = format!("Saved as context {name}, with the CA sha256:{}.", context.ca);
        context.save(name)?;
        output::note(said);
        show(global, &caller);
        Ok(())
    }
}

/// A password goes only to a cluster whose CA is known.
fn known_cluster(global: &Global, fingerprint: Option<&str>) -> Result<Context> {
    if fingerprint.is_some() || global.ca.is_some() {
        return Context::new(&global.server, Some(""), global.ca.as_deref(), fingerprint);
    }
    let saved = Context::saved(global.context.as_deref())?;
    let saved = saved.context("say which cluster: pass --server, and its CA by --fingerprint or --ca")?;
    Context::new(
        if global.server.is_empty() { &saved.servers } else { &global.server },
        Some(""),
        None,
        Some(&saved.ca),
    )
}

async fn exchange(context: Context, request: LoginRequest) -> Result<Context> {
    let mut client = Client::new(Destination::Cluster(context.clone()));
    let secret = client.change(Duration::MAX, async |api| api.people.login(request.clone()).await).await?;
    Ok(Context { token: secret.token, ..context })
}

pub(super) async fn change_password(global: &Global) -> Result<()> {
    let mut client = global.client()?;
    let caller = ask(&mut client).await?;
    let (user, context) = caller
        .name
        .strip_prefix("user:")
        .zip(client.context())
        .context("only a user has a password: run `zctl login`")?;
    let (password, new_password) = (input::secret("your password")?, input::new_secret("a new password")?);
    let request = LoginRequest { user: user.to_owned(), password, new_password, ..LoginRequest::default() };
    context.replace_token(&exchange(context.clone(), request).await?.token)?;
    output::note("The password is changed, and your other logins have ended.");
    Ok(())
}

pub(super) async fn logout(global: &Global) -> Result<()> {
    let mut client = global.client()?;
    ensure!(client.context().is_some(), "this reaches the node by its socket, which takes no login");
    let ended = client.change(Duration::MAX, async |api| api.people.logout(LogoutRequest {}).await).await;
    client.context().map_or(Ok(()), |context| context.replace_token(""))?;
    ended.map(drop).context("the token is forgotten here, but the cluster was not told")
}

pub(super) async fn whoami(global: &Global) -> Result<()> {
    show(global, &ask(&mut global.client()?).await?);
    Ok(())
}

async fn ask(client: &mut Client) -> Result<Caller> {
    client.read(async |api| api.who_am_i(WhoAmIRequest {}).await).await
}

fn show(global: &Global, Caller { name, role, project, cluster, projects, environment, domains_only, .. }: &Caller) {
    if global.json {
        return output::json(&json!({
            "name": name,
            "role": some(role),
            "project": some(project),
            "cluster": cluster,
            "projects": projects,
            "environment": some(environment),
            "domains_only": domains_only,
        }));
    }
    let role = if *domains_only { format!("{role}, for domains alone") } else { role.clone() };
    let facts =
        [("name", name), ("role", &role), ("project", project), ("environment", environment), ("cluster", cluster)];
    let memberships = projects.iter().map(|(project, role)| ("project", format!("{project}, as {role}")));
    output::facts(facts.map(|(label, value)| (label, value.clone())).into_iter().chain(memberships));
}
