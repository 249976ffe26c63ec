//! `zctl users`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use zarpa_proto::name;
use zarpa_proto::units::parse_duration;
use zarpa_proto::v1::{InviteUserRequest, ListUsersRequest, RemoveUserRequest, SetRoleRequest, User};

use super::change::ChangeFlags;
use super::{Global, login};
use crate::client::once;
use crate::output::{self, time};

pub(super) const ROLES: [&str; 4] = ["viewer", "developer", "admin", "owner"];

#[derive(Args)]
#[command(after_help = "\
A role is in --project. Without that, the only one is admin, of the whole cluster.

Examples:
  zctl users invite ana --project shop --role owner
  zctl users grant ana --role admin")]
pub(super) struct Users {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Print an invitation for `zctl login`. For a user who exists, it ends the password and every login
    Invite {
        #[arg(value_parser = name::parse_user)]
        name: String,
        /// [default: developer with --project, and otherwise none]
        #[arg(long, value_parser = ROLES)]
        role: Option<String>,
        /// How long the invitation lasts
        #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = parse_duration)]
        ttl: Duration,
    },
    /// Give a user a role, in place of the one they have there
    Grant {
        #[command(flatten)]
        user: OneUser,
        #[arg(long, value_parser = ROLES)]
        role: String,
    },
    /// Take a user's role away
    Revoke(OneUser),
    /// Remove a user, with all roles and logins
    Rm(OneUser),
    /// Change your own password
    Passwd,
}

#[derive(Args)]
struct OneUser {
    #[arg(value_parser = name::parse_user)]
    name: String,
    #[command(flatten)]
    change: ChangeFlags,
}

impl Users {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let project = global.project.clone().unwrap_or_default();
        let set_role = async |OneUser { name, change }, role| {
            let request = SetRoleRequest { name, project: project.clone(), role, options: change.options() };
            change.make(global, None, async |api| api.people.set_role(request.clone()).await).await
        };
        match self.command {
            Some(Command::Grant { user, role }) => return set_role(user, role).await,
            Some(Command::Revoke(user)) => return set_role(user, String::new()).await,
            Some(Command::Rm(OneUser { name, change })) => {
                let request = RemoveUserRequest { name, options: change.options() };
                return change.make(global, None, async |api| api.people.remove_user(request.clone()).await).await;
            }
            Some(Command::Invite { name, role, ttl }) => {
                let role = role.or(global.project.as_ref().map(|_| ROLES[1].to_owned())).unwrap_or_default();
                let (ttl_ms, idempotency_key) = (ttl.as_millis() as u64, once().idempotency_key);
                let request = InviteUserRequest { name, project, role, ttl_ms, idempotency_key };
                let invitation = global
                    .client()?
                    .change(Duration::MAX, async |api| api.people.invite_user(request.clone()).await)
                    .await?;
                output::secret(&invitation.token, global.json);
            }
            Some(Command::Passwd) => login::change_password(global).await?,
            None => list(global, &project).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn list(global: &Global, project: &str) -> Result<()> {
    let mut client = global.client()?;
    let users = client.list(async |api, page_token| {
        let request = ListUsersRequest { project: project.to_owned(), page_size: 0, page_token };
        Ok(api.people.list_users(request).await?.map(|page| (page.users, page.next_page_token)))
    });
    let status = |it: &User| if it.invitation_expires_ms > 0 { "invited" } else { "active" };
    let document = |it: &User| json!({ "name": it.name, "status": status(it), "admin": it.admin, "projects": it.projects, "last_login": time(it.last_login_ms) });
    output::listing(global.json, &users.await?, document, ["NAME", "STATUS", "ROLES", "LAST LOGIN"], |it| {
        let roles = it.projects.iter().map(|(project, role)| format!("{role} of {project}"));
        let roles: Vec<_> = it.admin.then(|| "admin of the cluster".to_owned()).into_iter().chain(roles).collect();
        [
            it.name.clone(),
            status(it).to_owned(),
            roles.join(", "),
            time(it.last_login_ms).unwrap_or_else(|| "never".into()),
        ]
    });
    Ok(())
}
