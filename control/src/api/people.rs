//! The service for users, projects and the audit log.

use std::collections::BTreeMap;
use std::sync::Arc;

use tonic::{Request, Response, Status};
use zarpa_proto::key::Key;
use zarpa_proto::name::{CLUSTER_DOMAIN, DEFAULT_PROJECT};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{self, EnvironmentStatus, Outcome, ProjectStatus, User, people_server};

use super::call::{Call, Reply, keyed, keyed_page, ordered, passes};
use super::records;
use crate::Control;
use crate::access::{self, Rank, Rights};
use crate::state::State;

pub(super) struct Service(pub(super) Arc<Control>);

/// Every project that the caller has a role in and that anything names, with its environments.
fn projects(state: &State, rights: &Rights) -> BTreeMap<String, BTreeMap<String, EnvironmentStatus>> {
    let mut all = BTreeMap::<String, BTreeMap<_, _>>::new();
    let set_up =
        state.under(Key::PROJECTS, "").filter_map(|it| if let Kind::Project(it) = it { Some(&it.name) } else { None });
    let named =
        set_up.chain(state.users().flat_map(|user| user.projects.keys())).chain(state.tokens().map(|it| &it.project));
    all.extend(
        named
            .filter(|name| !name.is_empty() && rights.rank_in(name).is_some())
            .map(|name| (name.clone(), BTreeMap::new())),
    );
    let owned = state.owners().filter(|(owner, _)| owner.name != CLUSTER_DOMAIN);
    let owned = owned.flat_map(|(it, keys)| keys.iter().map(move |key| (&it.project, &it.environment, key.as_str())));
    let secrets = state.secrets("").map(|it| (&it.project, &it.environment, Key::SECRETS));
    for (project, name, key) in owned.chain(secrets).filter(|(project, name, _)| rights.reaches(project, name)) {
        let it: &mut EnvironmentStatus = all.entry(project.clone()).or_default().entry(name.clone()).or_default();
        *match key {
            _ if key.starts_with(Key::APPS) => &mut it.apps,
            _ if key.starts_with(Key::ROUTES) => &mut it.routes,
            _ if key.starts_with(Key::PORTS) => &mut it.ports,
            _ => &mut it.secrets,
        } += 1;
    }
    all
}

#[tonic::async_trait]
impl people_server::People for Service {
    async fn login(&self, request: Request<v1::LoginRequest>) -> Reply<v1::Secret> {
        Ok(Response::new(v1::Secret { token: self.0.leading()?.log_in(request.get_ref()).await? }))
    }

    async fn logout(&self, request: Request<v1::LogoutRequest>) -> Reply<v1::LogoutReply> {
        let (state, authorization) = (self.0.state(), request.metadata().get("authorization"));
        let login =
            authorization.and_then(|it| access::find_token(&state, it.as_bytes())).filter(|it| !it.user.is_empty());
        if let Some(login) = login {
            self.0.leading()?.log_out(login).await?;
        }
        Ok(Response::new(v1::LogoutReply {}))
    }

    async fn list_users(&self, request: Request<v1::ListUsersRequest>) -> Reply<v1::ListUsersReply> {
        let (Call { rights, message: asked, .. }, state) = (Call::new(request)?, self.0.whole_state()?);
        let sees_all = rights.reaches("", "") && asked.project.is_empty();
        let shown = state.users().filter(|user| user.name > asked.page_token).filter_map(|user| {
            let mut user = User { password_hash: String::new(), invitation_hash: String::new(), ..user.clone() };
            user.projects.retain(|project, _| rights.reaches(project, "") && passes(&asked.project, project));
            (sees_all || !user.projects.is_empty()).then(|| (user.name.as_str().into(), user))
        });
        let (users, next_page_token) = keyed_page(shown, asked.page_size);
        Ok(Response::new(v1::ListUsersReply { users, next_page_token }))
    }

    async fn invite_user(&self, request: Request<v1::InviteUserRequest>) -> Reply<v1::Secret> {
        let call = Call::new(request)?;
        let order = call.order("users invite", keyed(&call.message.idempotency_key), &call.message);
        let order = order.within(call.rights.scope(&call.message.project)?);
        Ok(Response::new(v1::Secret { token: self.0.leading()?.invite(&order, &call.message).await? }))
    }

    async fn set_role(&self, request: Request<v1::SetRoleRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "users role");
        let order = order.within(call.rights.scope(&call.message.project)?);
        self.0.leading()?.set_role(&order, &call.message).await.map(Response::new)
    }

    async fn remove_user(&self, request: Request<v1::RemoveUserRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "users rm");
        self.0.leading()?.remove_user(&order, &call.message.name).await.map(Response::new)
    }

    async fn list_projects(&self, request: Request<v1::ListProjectsRequest>) -> Reply<v1::ListProjectsReply> {
        let (Call { rights, message: asked, .. }, state) = (Call::new(request)?, self.0.state());
        let all = crate::blocking(|| projects(&state, &rights)).await;
        let listed = all.into_iter().filter(|(name, _)| *name > asked.page_token).map(|(name, environments)| {
            let environments = environments.into_iter().map(|(name, it)| EnvironmentStatus { name, ..it }).collect();
            let (role, allowed) = (rights.rank_in(&name).map_or("", Rank::word).to_owned(), state.fence(&name).allowed);
            (name.as_str().into(), ProjectStatus { name, role, environments, allowed })
        });
        let (projects, next_page_token) = keyed_page(listed, asked.page_size);
        Ok(Response::new(v1::ListProjectsReply { projects, next_page_token }))
    }

    async fn set_project(&self, request: Request<v1::SetProjectRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "projects set");
        let order = order.within(call.rights.project(&call.message.name)?);
        self.0.leading()?.set_project(&order, &call.message).await.map(Response::new)
    }

    async fn remove_project(&self, request: Request<v1::RemovePlaceRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "projects rm");
        if call.message.project.trim().is_empty() || !call.message.environment.is_empty() {
            return Err(Status::invalid_argument(format!(
                "name a project, even if it is {DEFAULT_PROJECT}, and no environment"
            )));
        }
        let order = order.within(call.rights.project(&call.message.project)?);
        self.0.leading()?.remove_place(&order, call.message.confirmed).await.map(Response::new)
    }

    async fn remove_environment(&self, request: Request<v1::RemovePlaceRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "environments rm", in place);
        if call.message.environment.trim().is_empty() {
            return Err(Status::invalid_argument("name the environment"));
        }
        self.0.leading()?.remove_place(&order, call.message.confirmed).await.map(Response::new)
    }

    async fn list_audit(&self, request: Request<v1::ListAuditRequest>) -> Reply<v1::ListAuditReply> {
        records::audit(&self.0, Call::new(request)?).await.map(Response::new)
    }

    async fn set_archive(&self, request: Request<v1::SetArchiveRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "audit archive");
        self.0.leading()?.set_archive(&order, call.message.archive.unwrap_or_default()).await.map(Response::new)
    }
}
