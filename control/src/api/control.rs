//! The service that users call. It turns calls into orders and reads, and confines them to projects.

use std::sync::Arc;

use prost::Message;
use tonic::{Request, Response, Status, Streaming};
use zarpa_proto::key::Key;
use zarpa_proto::name::{CLUSTER_DOMAIN, LABELS};
use zarpa_proto::parts;
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{self, Caller, Outcome, Route, RouteStatus, control_server};

use super::call::{Call, Reply, keyed, keyed_page, ordered, passes};
use super::records;
use crate::access::{Place, spelled};
use crate::lead::Order;
use crate::plan::Proposal;
use crate::{Control, VERSION};

/// A manifest with its certificates, as it arrives. The limit on its text is the client's.
const MAX_PROPOSAL: usize = 512 << 20;

pub(super) struct Service(pub(super) Arc<Control>);

impl Service {
    fn status_of(&self, route: &Route) -> RouteStatus {
        let upstreams = route.apps().into_iter().flat_map(|(app, _)| self.0.local.upstreams(&route.app_key(app)));
        RouteStatus { route: Some(route.clone()), upstreams: upstreams.collect() }
    }

    async fn propose(&self, order: Order, proposal: Proposal) -> Reply<Outcome> {
        self.0.leading()?.propose(&order, proposal).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl control_server::Control for Service {
    async fn status(&self, request: Request<v1::StatusRequest>) -> Reply<v1::StatusReply> {
        if !self.0.is_ready() {
            return Err(Status::failed_precondition("the node is starting, and does not serve yet"));
        }
        let (state, mut link) = (self.0.served(), self.0.following.link.borrow().clone());
        link.controllers.extend(self.0.store_fault.clone().map(|fault| ("store".to_owned(), fault)));
        let (mut routes, mut apps, rights) = (state.route_count(), state.app_count(), Call::new(request)?.rights);
        if !rights.reaches("", "") {
            let own = || {
                state.owners().filter(|(it, _)| rights.reaches(&it.project, &it.environment)).flat_map(|(_, keys)| keys)
            };
            [routes, apps] =
                [Key::ROUTES, Key::APPS].map(|kind| own().filter(|key| key.as_str().starts_with(kind)).count());
            link.controllers.clear();
        }
        Ok(Response::new(v1::StatusReply {
            node: self.0.node().name.clone(),
            revision: state.revision(),
            leader: link.leader.map(|leader| leader.name),
            cluster: state.cluster_name(),
            version: VERSION.to_owned(),
            listeners: self.0.config.listeners.clone(),
            routes: routes as u64,
            apps: apps as u64,
            role: self.0.node().role,
            controllers: link.controllers,
            removed: link.removed,
            sealed: self.0.is_sealed(),
        }))
    }

    async fn get_ca(&self, _: Request<v1::GetCaRequest>) -> Reply<v1::GetCaReply> {
        Ok(Response::new(v1::GetCaReply { pem: self.0.credentials.identity().root_pem }))
    }

    async fn who_am_i(&self, request: Request<v1::WhoAmIRequest>) -> Reply<Caller> {
        let state = self.0.state();
        // A node sees the tokens that pass through it, so clients are not sent to workers.
        let controls = state.nodes().filter(|node| node.role() == v1::Role::Control && !node.address.is_empty());
        let servers = controls.map(|node| node.address.clone()).collect();
        Ok(Response::new(Caller { cluster: state.cluster_name(), servers, ..Call::new(request)?.rights.caller }))
    }

    async fn apply(&self, request: Request<Streaming<v1::ApplyRequest>>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let mut whole =
            call.message.message().await?.ok_or_else(|| Status::invalid_argument("the request is empty"))?;
        let (mut size, mut count, options) = (whole.encoded_len(), 1, whole.options.take());
        let manifest = whole.manifest.get_or_insert_default();
        let place = call.rights.place(&manifest.project, &manifest.environment)?;
        manifest.project.clone_from(&place.project);
        while let Some(part) = call.message.message().await? {
            (size, count) = (size + part.encoded_len(), count + 1);
            if size > MAX_PROPOSAL || count > whole.parts {
                return Err(Status::invalid_argument(
                    "the manifest is over 512 MiB, or has more parts than it declared",
                ));
            }
            parts::join(manifest, part.manifest.unwrap_or_default());
        }
        if count < whole.parts {
            return Err(Status::invalid_argument("the manifest was cut short, so nothing was changed"));
        }
        let order = call.order("apply", options, &whole).within(place);
        drop(call);
        let v1::ApplyRequest { manifest, prune, allow_empty_volumes, only_new_apps, .. } = whole;
        let manifest = manifest.unwrap_or_default();
        self.propose(order, Proposal::Apply { manifest, prune, allow_empty_volumes, only_new_apps }).await
    }

    type ExportStream = tokio_stream::Iter<std::vec::IntoIter<Result<v1::Manifest, Status>>>;

    async fn export(&self, request: Request<v1::ExportRequest>) -> Reply<Self::ExportStream> {
        let (call, state) = (Call::new(request)?, self.0.served());
        let Place { project, environment } = call.rights.place(&call.message.project, &call.message.environment)?;
        let manifest = v1::Manifest {
            apps: state.apps_of(&project, &environment).filter(|app| app.owner != LABELS).cloned().collect(),
            routes: state
                .routes("")
                .filter(|route| {
                    route.project == project
                        && route.environment == environment
                        && ![CLUSTER_DOMAIN, LABELS].contains(&&*route.owner)
                })
                .cloned()
                .collect(),
            ports: state
                .ports("")
                .filter(|it| it.project == project && it.environment == environment)
                .cloned()
                .collect(),
            name: String::new(),
            project,
            environment,
        };
        Ok(Response::new(tokio_stream::iter(parts::split(manifest).into_iter().map(Ok).collect::<Vec<_>>())))
    }

    async fn list_routes(&self, request: Request<v1::ListRoutesRequest>) -> Reply<v1::ListRoutesReply> {
        let (call, state) = (Call::new(request)?, self.0.served());
        let v1::ListRoutesRequest { project, environment, page_size, page_token } = &call.message;
        let is_wanted = |route: &&Route| {
            call.rights.reaches(&route.project, &route.environment)
                && passes(project, &route.project)
                && passes(environment, &route.environment)
        };
        let wanted = state.routes(page_token).filter(is_wanted).map(|route| (route.key(), self.status_of(route)));
        let (routes, next_page_token) = keyed_page(wanted, *page_size);
        Ok(Response::new(v1::ListRoutesReply { routes, next_page_token }))
    }

    async fn list_ports(&self, request: Request<v1::ListRoutesRequest>) -> Reply<v1::ListPortsReply> {
        let (call, state) = (Call::new(request)?, self.0.served());
        let v1::ListRoutesRequest { project, environment, page_size, page_token } = &call.message;
        let wanted = state.ports(page_token).filter(|it| {
            call.rights.reaches(&it.project, &it.environment)
                && passes(project, &it.project)
                && passes(environment, &it.environment)
        });
        let status = |port: &v1::Port| v1::PortStatus {
            udp: state.app(&port.app_key()).is_some_and(|app| app.protocol() == v1::Protocol::Udp),
            upstreams: self.0.local.upstreams(&port.app_key()),
            port: Some(port.clone()),
        };
        let (ports, next_page_token) = keyed_page(wanted.map(|port| (port.key(), status(port))), *page_size);
        Ok(Response::new(v1::ListPortsReply { ports, next_page_token }))
    }

    async fn add_route(&self, request: Request<v1::AddRouteRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "routes add");
        let route = Box::new(call.message.route.unwrap_or_default());
        let order = order.within(call.rights.place(&route.project, &route.environment)?);
        self.propose(order, Proposal::AddRoute { route, app: call.message.app }).await
    }

    async fn remove_route(&self, request: Request<v1::RemoveRouteRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "routes rm", in place);
        self.propose(order, Proposal::RemoveRoute(call.message)).await
    }

    async fn explain_route(&self, request: Request<v1::ExplainRouteRequest>) -> Reply<v1::Explanation> {
        let (call, state) = (Call::new(request)?, self.0.served());
        let (mut explanation, key) = self.0.local.explain(&call.message).map_err(Status::invalid_argument)?;
        if let Some(route) = key.and_then(|key| state.route(&key)) {
            if !call.rights.reaches(&route.project, &route.environment) {
                return Err(Status::permission_denied("this URL is routed by another project or environment"));
            }
            explanation.route = Some(self.status_of(route));
        }
        Ok(Response::new(explanation))
    }

    async fn list_history(&self, request: Request<v1::ListHistoryRequest>) -> Reply<v1::ListHistoryReply> {
        let (Call { rights, message: request, .. }, state) = (Call::new(request)?, self.0.whole_state()?);
        let revisions = state.under(Key::HISTORY, &request.page_token).filter_map(|object| match object {
            Kind::Revision(it) if rights.reaches(&it.project, &it.environment) => {
                Some((object.key(), v1::Revision { undo: Vec::new(), ..it.clone() }))
            }
            _ => None,
        });
        let (revisions, next_page_token) = keyed_page(revisions, request.page_size);
        Ok(Response::new(v1::ListHistoryReply { revisions, next_page_token }))
    }

    async fn revert(&self, request: Request<v1::RevertRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "revert");
        let place = match self.0.state().get(&Key::numbered(Key::HISTORY, call.message.revision)) {
            Some(Kind::Revision(it)) if call.rights.reaches(&it.project, &it.environment) => {
                Place::new(&it.project, &it.environment)
            }
            _ if call.rights.reaches("", "") => Place::default(),
            _ => return Err(Status::permission_denied("`zctl history` does not list that revision for you")),
        };
        self.propose(order.within(place), Proposal::Revert(call.message.revision)).await
    }

    async fn list_events(&self, request: Request<v1::ListEventsRequest>) -> Reply<v1::ListEventsReply> {
        records::events(&self.0, Call::new(request)?).await.map(Response::new)
    }

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Reply<v1::ListNodesReply> {
        let (request, state, leader) = (request.into_inner(), self.0.state(), self.0.leading().ok());
        let voters: Vec<_> = self.0.core.iter().flat_map(|core| core.raft.voter_ids()).collect();
        let nodes = state.under(Key::NODES, &request.page_token).filter_map(|object| {
            let Kind::Node(node) = object else { return None };
            let mut status = v1::NodeStatus {
                node: Some(v1::Node { join_hash: Vec::new(), ..node.clone() }),
                status: "unknown".to_owned(),
                voter: voters.contains(&node.id),
                mesh_ip: node
                    .mesh_gateway(state.cluster().mesh_net())
                    .map(|at| at.ip().to_string())
                    .unwrap_or_default(),
                revision: if node.id == self.0.node().id { self.0.served().revision() } else { 0 },
                ..v1::NodeStatus::default()
            };
            leader.as_ref().inspect(|leader| leader.describe(&mut status, node.id));
            Some((object.key(), status))
        });
        let (nodes, next_page_token) = keyed_page(nodes, request.page_size);
        Ok(Response::new(v1::ListNodesReply { nodes, next_page_token }))
    }

    async fn create_join_token(&self, request: Request<v1::CreateJoinTokenRequest>) -> Reply<v1::Secret> {
        let call = Call::new(request)?;
        let order = call.order("nodes token", keyed(&call.message.idempotency_key), &call.message);
        let token = self.0.leading()?.create_join_token(&order, &call.message).await?;
        Ok(Response::new(v1::Secret { token }))
    }

    async fn update_node(&self, request: Request<v1::UpdateNodeRequest>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let options = call.message.options.take();
        let command = match call.message.cordoned {
            _ if call.message.drain => "nodes drain",
            Some(true) => "nodes cordon",
            Some(false) => "nodes uncordon",
            None => "nodes label",
        };
        self.0
            .leading()?
            .update_node(&call.order(command, options, &call.message), &call.message)
            .await
            .map(Response::new)
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "nodes rm");
        self.0.leading()?.remove_node(&order, &call.message).await.map(Response::new)
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Reply<v1::ListTokensReply> {
        let (Call { rights, message: request, .. }, state) = (Call::new(request)?, self.0.whole_state()?);
        let is_wanted = |it: &&v1::Token| it.name > request.page_token && rights.reaches(&it.project, &it.environment);
        let mut tokens: Vec<_> = state.tokens().filter(is_wanted).collect();
        tokens.sort_by_key(|token| &token.name);
        let tokens = tokens
            .into_iter()
            .map(|token| (token.name.as_str().into(), v1::Token { hash: String::new(), ..token.clone() }));
        let (tokens, next_page_token) = keyed_page(tokens, request.page_size);
        Ok(Response::new(v1::ListTokensReply { tokens, next_page_token }))
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::Secret> {
        let call = Call::new(request)?;
        let order = call.order("tokens add", keyed(&call.message.idempotency_key), &call.message);
        let order = order
            .within(call.rights.enter(&spelled(&call.message.project, "")?, &spelled(&call.message.environment, "")?)?);
        let token = self.0.leading()?.create_token(&order, &call.message).await?;
        Ok(Response::new(v1::Secret { token }))
    }

    async fn remove_token(&self, request: Request<v1::RemoveTokenRequest>) -> Reply<Outcome> {
        let (call, order) = ordered!(request, "tokens rm");
        self.0.leading()?.remove_token(&order, &call.message.name).await.map(Response::new)
    }
}
