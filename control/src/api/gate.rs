//! The one way in for every call, unary or streaming: who is calling, may they, and where it runs.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response};
use http_body_util::Full;
use tokio::time::timeout;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Code, Status};
use tower::ServiceExt;
use zarpa_proto::protocol::{OUTCOME_UNKNOWN, STALE_HEADER};
use zarpa_proto::trust::NodeCertificate;
use zarpa_proto::v1::apps_server::AppsServer;
use zarpa_proto::v1::control_client::ControlClient;
use zarpa_proto::v1::control_server::ControlServer;
use zarpa_proto::v1::domains_server::DomainsServer;
use zarpa_proto::v1::github_server::GithubServer;
use zarpa_proto::v1::inside_server::InsideServer;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::members_server::MembersServer;
use zarpa_proto::v1::mesh_server::MeshServer;
use zarpa_proto::v1::operations_server::OperationsServer;
use zarpa_proto::v1::people_server::PeopleServer;
use zarpa_proto::v1::raft_server::RaftServer;
use zarpa_proto::v1::secrets_server::SecretsServer;
use zarpa_proto::v1::volumes_server::VolumesServer;
use zarpa_proto::v1::{self, Caller, HeadRequest, Node, Role, WhoAmIRequest};

use super::attempt::Attempt;
use super::intake::Intake;
use super::policy::{self, Method, Needs, Place};
use super::{apps, control, domains, github, inside, members, mesh, operations, people, secrets, volumes};
use crate::access::{self, console};
use crate::lead::Cause;
use crate::pki::vault::SEALED;
use crate::raft::{self, NO_QUORUM};
use crate::{Control, StartError};

pub(crate) const REMOVED: &str = "this node has been removed from the cluster";
/// Says that a forwarded call came in on the forwarding node's own socket.
const CONSOLE_HEADER: &str = "zarpa-console";
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(3);

/// What a connection has proved.
#[derive(Clone)]
pub(super) enum Origin {
    Socket,
    User,
    Node(NodeCertificate),
}

pub(super) struct Gate {
    pub(super) control: Arc<Control>,
    pub(super) strangers: Intake,
    pub(super) webhooks: Intake,
    services: Routes,
}

impl Gate {
    pub(super) fn new(control: Arc<Control>) -> Result<Self, StartError> {
        if let Some(method) = policy::unlisted(policy::METHODS) {
            return Err(StartError::NoPolicy(method));
        }
        let reflection =
            || tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(v1::DESCRIPTORS);
        let mut services = Routes::new(ControlServer::new(control::Service(control.clone())))
            .add_service(AppsServer::new(apps::Service(control.clone())))
            .add_service(DomainsServer::new(domains::Service(control.clone())))
            .add_service(MembersServer::new(members::Service(control.clone())))
            .add_service(MeshServer::new(mesh::Service(control.clone())))
            .add_service(PeopleServer::new(people::Service(control.clone())))
            .add_service(SecretsServer::new(secrets::Service(control.clone())))
            .add_service(InsideServer::new(inside::Service(control.clone())))
            .add_service(OperationsServer::new(operations::Service(control.clone())))
            .add_service(VolumesServer::new(volumes::Service(control.clone())))
            .add_service(GithubServer::new(github::Service(control.clone())))
            .add_service(tonic_health::server::health_reporter().1)
            .add_service(reflection().build_v1().expect("our own descriptors are valid"))
            .add_service(reflection().build_v1alpha().expect("our own descriptors are valid"));
        if let Some(core) = &control.core {
            services = services.add_service(RaftServer::new(raft::Service(core.raft.clone())));
        }
        let (strangers, webhooks) = (Intake::new(1024, 16 << 10), Intake::new(32, 2 << 20));
        Ok(Self { control, strangers, webhooks, services: services.prepare() })
    }

    pub(super) async fn call(&self, origin: &Origin, request: Request<Body>) -> Response<Body> {
        Box::pin(self.pass(origin, request)).await.unwrap_or_else(Status::into_http)
    }

    /// The methods that need no token each take one small message.
    pub(super) async fn call_from_outside(&self, from: IpAddr, request: Request<Body>) -> Response<Body> {
        if policy::find(request.uri().path().trim_start_matches('/')).is_none_or(|it| it.needs != Needs::Nothing) {
            return self.call(&Origin::User, request).await;
        }
        let (head, body) = request.into_parts();
        let pass = |body| self.pass(&Origin::User, Request::from_parts(head, Body::new(Full::new(body))));
        self.strangers.take(from, body, pass).await.unwrap_or_else(Status::into_http)
    }

    async fn pass(&self, origin: &Origin, mut request: Request<Body>) -> Result<Response<Body>, Status> {
        let method = policy::find(request.uri().path().trim_start_matches('/'));
        let method = method.ok_or_else(|| Status::unimplemented("this node has no such method"))?;
        match origin {
            Origin::Node(node) if self.control.state().is_removed(node.id) => {
                return Err(Status::permission_denied(REMOVED));
            }
            Origin::Node(_) => {}
            Origin::User => drop(request.headers_mut().remove(CONSOLE_HEADER)),
            Origin::Socket => {
                request.headers_mut().remove(AUTHORIZATION);
                request.headers_mut().insert(CONSOLE_HEADER, HeaderValue::from_static("1"));
            }
        }
        let has_user =
            [AUTHORIZATION.as_str(), CONSOLE_HEADER].iter().any(|name| request.headers().contains_key(*name));
        match (method.needs, origin) {
            (Needs::Nothing, _) => {}
            (Needs::Member | Needs::Control, Origin::Node(node))
                if method.needs == Needs::Member || node.role == Role::Control =>
            {
                request.extensions_mut().insert(node.clone());
            }
            (Needs::Member | Needs::Control, _) => {
                return Err(Status::permission_denied("this method is for the cluster's own nodes"));
            }
            _ if has_user => {}
            _ => return Err(Status::unauthenticated("this needs a token: pass --token, or run `zctl login`")),
        }

        let mut stale = false;
        if matches!(method.place, Place::Leader | Place::LeaderIfAny) {
            // A call is forwarded once, so it can't go round in a circle.
            let leader =
                if matches!(origin, Origin::Node(_)) { None } else { self.control.following.await_leader().await };
            if let Some(leader) = leader.filter(|leader| leader.id != self.control.node().id) {
                return self.forward(&leader, method, request).await;
            }
            stale = self.control.leading().is_err();
            if stale && (method.place == Place::Leader || matches!(origin, Origin::Node(_))) {
                return Err(self.no_leader());
            }
        }
        let (mut actor, attempt) = (None, Attempt::default());
        if method.is_deed() {
            request = attempt.watch(request);
        }
        if method.needs.is_for_users() {
            let caller = self.identify(origin, request.headers().get(AUTHORIZATION).cloned()).await?;
            let actor = actor.insert(caller.name.clone());
            match method.needs.admit(caller) {
                Ok(rights) => drop(request.extensions_mut().insert(rights)),
                Err(status) => {
                    Attempt::read(request).await;
                    self.audit(method, actor, &attempt, &status);
                    return Err(status);
                }
            }
        }
        stale = stale || !self.is_current(method).await;

        let Ok(mut response) = self.services.clone().oneshot(request).await;
        if let Some((actor, status)) = actor.zip(Status::from_header_map(response.headers())) {
            self.audit(method, &actor, &attempt, &status);
        }
        if stale {
            response.headers_mut().insert(STALE_HEADER, HeaderValue::from_static("1"));
        }
        Ok(response)
    }

    /// For a call that has got no further than to an error.
    fn audit(&self, method: &Method, actor: &str, attempt: &Attempt, status: &Status) {
        let outcome = match status.code() {
            Code::Ok | Code::Unavailable => return,
            Code::PermissionDenied => "denied",
            _ => "refused",
        };
        if let Some(leader) = self.control.leading().ok().filter(|_| method.is_deed()) {
            let action = method.name.rsplit('/').next().unwrap_or_default();
            let (mut cause, (place, object)) = (Cause::new(actor, ""), attempt.aim(method).unwrap_or_default());
            cause.place = place;
            leader.audit_later(&cause, action, &object, (outcome, status.message()));
        }
    }

    fn no_leader(&self) -> Status {
        if self.control.following.link.borrow().removed {
            Status::permission_denied(REMOVED)
        } else if self.control.is_sealed() {
            Status::unavailable(SEALED)
        } else if let Some(fault) = &self.control.store_fault {
            Status::unavailable(format!("{NO_QUORUM}; {fault}"))
        } else {
            Status::unavailable(NO_QUORUM)
        }
    }

    /// The caller's token, or word that it was this node's socket, goes along.
    async fn forward(&self, leader: &Node, method: &Method, request: Request<Body>) -> Result<Response<Body>, Status> {
        let (mut parts, body) = request.into_parts();
        parts.extensions.clear();
        parts.headers.remove(http::header::HOST);
        let mut link = self.control.following.link.subscribe();
        let lost = Status::unavailable(format!("the leader, {}, stopped answering, so {OUTCOME_UNKNOWN}", leader.name));
        let channel =
            if method.is_visit() { self.control.peers.apart(leader) } else { self.control.peers.channel(leader) };
        tokio::select! {
            response = channel.oneshot(Request::from_parts(parts, body)) => response.map_err(|_| lost),
            _ = link.wait_for(|link| link.leader.as_ref().is_none_or(|now| now.id != leader.id)) => Err(lost),
        }
    }

    pub(super) async fn identify(&self, origin: &Origin, authorization: Option<HeaderValue>) -> Result<Caller, Status> {
        let control = &self.control;
        let Some(authorization) = authorization else {
            return match origin {
                Origin::Node(node) => control
                    .state()
                    .member(node.id, &node.name)
                    .map(console)
                    .ok_or_else(|| Status::permission_denied(REMOVED)),
                _ => Ok(console(control.node())),
            };
        };
        let invalid = || Status::unauthenticated("the token is not valid: it is unknown, removed or expired");
        let leader = if matches!(origin, Origin::Node(_)) { None } else { control.following.await_leader().await };
        // Only the leader is sure to know of a token that was just made or removed.
        if let Some(leader) = leader.filter(|leader| leader.id != control.node().id) {
            let mut request = tonic::Request::new(WhoAmIRequest {});
            request.metadata_mut().as_mut().insert(AUTHORIZATION, authorization);
            let asked =
                timeout(CATCH_UP_TIMEOUT, ControlClient::new(control.peers.channel(&leader)).who_am_i(request)).await;
            return Ok(asked.map_err(|_| self.no_leader())??.into_inner());
        }
        let state = control.core.as_ref().ok_or_else(|| self.no_leader())?.applied.state();
        let token = access::find_token(&state, authorization.as_bytes()).ok_or_else(invalid)?;
        if let Ok(leader) = control.leading() {
            leader.record_use(token).await;
        }
        access::bearer(&state, token).ok_or_else(invalid)
    }

    /// Whether a read will show every acknowledged write. It waits a moment to make that so.
    async fn is_current(&self, method: &Method) -> bool {
        let control = &self.control;
        let caught_up = async {
            let leader = control.following.await_leader().await?;
            let revision = match &control.core {
                Some(core) if leader.id == control.node().id => {
                    core.confirm().await.ok().map(|()| core.applied.state().revision())?
                }
                _ => {
                    MembersClient::new(control.peers.channel(&leader))
                        .head(HeadRequest {})
                        .await
                        .ok()?
                        .into_inner()
                        .revision
                }
            };
            control.following.served.subscribe().wait_for(|served| served.revision() >= revision).await.ok().map(drop)
        };
        match (method.place, &control.core) {
            (Place::CaughtUp, _) => timeout(CATCH_UP_TIMEOUT, caught_up).await == Ok(Some(())),
            (Place::LeaderIfAny, Some(core)) => core.confirm().await.is_ok(),
            _ => true,
        }
    }
}
