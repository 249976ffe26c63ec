//! The one way in for every call, unary or streaming: who is calling, may they, and where it runs.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Response};
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;
use zarpa_proto::certificate::{hex, sha256};
use zarpa_proto::key::Key;
use zarpa_proto::trust::{NodeCertificate, STALE_HEADER};
use zarpa_proto::v1::control_client::ControlClient;
use zarpa_proto::v1::control_server::ControlServer;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::members_server::MembersServer;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::raft_server::RaftServer;
use zarpa_proto::v1::{self, Caller, HeadRequest, Node, Role, WhoAmIRequest};

use super::policy::{self, Method, Needs, Place};
use super::{control, members};
use crate::raft::{self, NO_QUORUM};
use crate::{Control, StartError, now_ms};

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
            .add_service(MembersServer::new(members::Service(control.clone())))
            .add_service(tonic_health::server::health_reporter().1)
            .add_service(reflection().build_v1().expect("our own descriptors are valid"))
            .add_service(reflection().build_v1alpha().expect("our own descriptors are valid"));
        if let Some(core) = &control.core {
            services = services.add_service(RaftServer::new(raft::Service(core.raft.clone())));
        }
        Ok(Self { control, services: services.prepare() })
    }

    pub(super) async fn call(&self, origin: &Origin, request: Request<Body>) -> Response<Body> {
        self.pass(origin, request).await.unwrap_or_else(Status::into_http)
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
                return self.forward(&leader, request).await;
            }
            stale = self.control.leading().is_err();
            if stale && (method.place == Place::Leader || matches!(origin, Origin::Node(_))) {
                return Err(self.no_leader());
            }
        }
        if let Needs::InProject(_) | Needs::InCluster(_) = method.needs {
            let caller = self.identify(origin, request.headers().get(AUTHORIZATION).cloned()).await?;
            method.needs.admit(&caller)?;
            request.extensions_mut().insert(caller);
        }
        stale = stale || !self.is_current(method).await;

        let Ok(mut response) = self.services.clone().oneshot(request).await;
        if stale {
            response.headers_mut().insert(STALE_HEADER, HeaderValue::from_static("1"));
        }
        Ok(response)
    }

    fn no_leader(&self) -> Status {
        if self.control.following.link.borrow().removed {
            Status::permission_denied(REMOVED)
        } else {
            Status::unavailable(NO_QUORUM)
        }
    }

    /// The caller's token, or word that it was this node's socket, goes along.
    async fn forward(&self, leader: &Node, request: Request<Body>) -> Result<Response<Body>, Status> {
        let (mut parts, body) = request.into_parts();
        parts.extensions.clear();
        parts.headers.remove(http::header::HOST);
        let mut link = self.control.following.link.subscribe();
        let lost =
            Status::unavailable(format!("the leader, {}, stopped answering, so the outcome is unknown", leader.name));
        tokio::select! {
            response = self.control.peers.channel(leader).oneshot(Request::from_parts(parts, body)) => response.map_err(|_| lost),
            _ = link.wait_for(|link| link.leader.as_ref().is_none_or(|now| now.id != leader.id)) => Err(lost),
        }
    }

    async fn identify(&self, origin: &Origin, authorization: Option<HeaderValue>) -> Result<Caller, Status> {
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
        let (scheme, secret) =
            authorization.to_str().ok().and_then(|value| value.split_once(' ')).ok_or_else(invalid)?;
        match state.get(&Key::of(Key::TOKENS, &hex(&sha256(secret.trim().as_bytes())))) {
            Some(Kind::Token(token))
                if scheme.eq_ignore_ascii_case("bearer") && !(1..now_ms()).contains(&token.expires_ms) =>
            {
                if let Ok(leader) = control.leading() {
                    leader.record_use(token).await;
                }
                Ok(Caller {
                    name: format!("token:{}", token.name),
                    role: token.role.clone(),
                    project: token.project.clone(),
                    ..Caller::default()
                })
            }
            _ => Err(invalid()),
        }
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

/// Whoever has a node's socket has that node's files, and gets no more than those would give: a
/// worker must not be able to make itself a control node, nor one without keys to steer traffic.
fn console(node: &Node) -> Caller {
    let role = match node.role() {
        Role::Control => "admin",
        Role::Worker if node.ingress => "developer",
        Role::Worker => "viewer",
    };
    Caller { name: format!("node:{}", node.name), role: role.to_owned(), ..Caller::default() }
}
