//! Users and their roles. Each order here is within a project, or for the whole cluster.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::name;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{Change, Invitation, InviteUserRequest, Outcome, SetRoleRequest, User};

use super::change::refuse;
use super::logins::end_logins;
use super::tokens::after;
use super::{Leader, Order};
use crate::access::{Rank, Trust};

const DEFAULT_INVITATION_MS: u64 = 7 * 86_400_000;
const MAX_USERS: usize = 10_000;

fn parse(name: &str) -> Result<String, Status> {
    name::parse_user(name).map_err(|error| Status::invalid_argument(error.to_string()))
}

fn no_such_user(name: &str) -> String {
    format!("there is no user {name}: `zctl users invite` makes one")
}

/// The role that the order may give; `None` for none.
fn granted(order: &Order, role: &str) -> Result<Option<Rank>, Status> {
    let (project, rank) = (&order.cause.place.project, (!role.is_empty()).then(|| Rank::parse(role)).transpose()?);
    if project.is_empty() && rank.is_some_and(|rank| rank != Rank::Admin) {
        return Err(Status::invalid_argument(
            "a user's only role in the whole cluster is admin: for another, pass --project",
        ));
    }
    rank.map_or(Ok(()), |rank| order.rights.outranks(project, rank)).map(|()| rank)
}

fn assign(user: &mut User, project: &str, rank: Option<Rank>) {
    match rank {
        _ if project.is_empty() => user.admin = rank.is_some(),
        Some(rank) => drop(user.projects.insert(project.to_owned(), rank.word().to_owned())),
        None => drop(user.projects.remove(project)),
    }
}

impl Leader {
    pub(crate) async fn invite(&self, order: &Order, request: &InviteUserRequest) -> Result<String, Status> {
        let (name, rank) = (parse(&request.name)?, granted(order, &request.role)?);
        let mut transaction = self.begin(order.cause.clone()).await?;
        let (secret, is_new) = self.secret_of(order, &mut transaction)?;
        let (hash, now) = (hex(&sha256(&secret)), transaction.now);
        let invitation = Invitation { secret, ids: Vec::new(), ..self.invitation(&transaction.state)? }.for_user();
        let mut user = match transaction.state.user(&name) {
            _ if !is_new => return Ok(invitation),
            // Whoever has the invitation becomes that user, in every project.
            Some(_) if order.rights.trust() < Trust::Admin => {
                return Err(Status::already_exists(format!(
                    "there is a user {name}: `zctl users grant` gives them a role"
                )));
            }
            Some(user) => user.clone(),
            None if transaction.state.users().count() >= MAX_USERS => {
                return Err(Status::failed_precondition("a cluster has at most 10,000 users"));
            }
            None => User { name: name.clone(), created_ms: now, ..User::default() },
        };
        if rank.is_some() {
            assign(&mut user, &order.cause.place.project, rank);
        }
        let expires_ms = after(now, if request.ttl_ms == 0 { DEFAULT_INVITATION_MS } else { request.ttl_ms });
        (user.password_hash, user.invitation_hash, user.invitation_expires_ms) = (String::new(), hash, expires_ms);
        end_logins(&mut transaction, &name, 0);
        transaction.put(Kind::User(user));
        let role = rank.map(|rank| format!(", as {}", rank.word())).unwrap_or_default();
        transaction.record("user.invited", &name, role.trim_start_matches(", "));
        transaction.audit(order.command, &format!("user {name}{role}"));
        transaction.commit().await.map(|_| invitation)
    }

    pub(crate) async fn set_role(self: &Arc<Self>, order: &Order, request: &SetRoleRequest) -> Result<Outcome, Status> {
        let (name, rank, project) = (parse(&request.name)?, granted(order, &request.role)?, &order.cause.place.project);
        self.change(order, |transaction| {
            let Some(before) = transaction.state.user(&name).cloned() else { return refuse(no_such_user(&name)) };
            let (had, mut user) = (before.projects.get(project).and_then(|role| Rank::of(role)), before.clone());
            if let Some(Err(status)) = had.map(|had| order.rights.outranks(project, had)) {
                return refuse(status.message());
            }
            let owners =
                transaction.state.users().filter(|it| it.projects.get(project) == before.projects.get(project)).count();
            if had == Some(Rank::Owner) && rank != had && order.rights.trust() < Trust::Admin && owners == 1 {
                return refuse(format!("{name} is the last owner of project {project}: name another first"));
            }
            assign(&mut user, project, rank);
            if user == before {
                return Ok(Vec::new());
            }
            let role = rank.map_or("no role", Rank::word);
            transaction.put(Kind::User(user));
            transaction.record("user.updated", &name, role);
            transaction.is_urgent = rank.is_none();
            Ok(vec![Change::new("update", "user", &format!("{name}: {role}"))])
        })
        .await
    }

    pub(crate) async fn remove_user(self: &Arc<Self>, order: &Order, name: &str) -> Result<Outcome, Status> {
        let name = parse(name)?;
        self.change(order, |transaction| {
            if transaction.state.user(&name).is_none() {
                return refuse(no_such_user(&name));
            }
            transaction.remove(&Key::of(Key::USERS, &name));
            end_logins(transaction, &name, 0);
            transaction.record("user.removed", &name, "");
            transaction.is_urgent = true;
            Ok(vec![Change::new("remove", "user", &name)])
        })
        .await
    }
}
