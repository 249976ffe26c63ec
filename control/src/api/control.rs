//! The service that users call. It turns calls into orders and reads, and confines them to projects.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tonic::{Request, Response, Status, Streaming};
use zarpa_proto::certificate::sha256;
use zarpa_proto::key::Key;
use zarpa_proto::name::{DEFAULT_ENVIRONMENT, DEFAULT_PROJECT};
use zarpa_proto::v1::object::Kind;
use zarpa_proto::v1::{self, Caller, ChangeOptions, Outcome, Route, RouteStatus, control_server};
use zarpa_proto::{check, parts};

use crate::lead::{Cause, Order};
use crate::plan::Proposal;
use crate::raft::{Core, NO_QUORUM};
use crate::{Control, VERSION};

/// A manifest with its certificates, as it arrives. The limit on its text is the client's.
const MAX_PROPOSAL: usize = 512 << 20;
const MAX_PAGE: usize = 1000;
const MAX_PAGE_BYTES: usize = 1 << 20;
const MAX_WAIT: Duration = Duration::from_secs(30);

type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Service(pub(super) Arc<Control>);

/// A call's message, and who made it.
struct Call<T> {
    caller: Caller,
    /// From the `Idempotency-Key` header, which stands in for the option.
    key: Option<String>,
    message: T,
}

impl<T> Call<T> {
    fn new(request: Request<T>) -> Result<Self, Status> {
        let (metadata, mut extensions, message) = request.into_parts();
        let key = metadata.get("idempotency-key").and_then(|key| key.to_str().ok()).map(str::to_owned);
        Ok(Self {
            caller: extensions.remove().ok_or_else(|| Status::unauthenticated("there is no caller"))?,
            key,
            message,
        })
    }

    /// `asked` is the request without its options.
    fn order(&self, command: &'static str, options: Option<ChangeOptions>, asked: &impl Message) -> Order {
        let mut options = options.unwrap_or_default();
        options.idempotency_key = self.key.clone().unwrap_or(options.idempotency_key);
        let request_hash = sha256(&[command.as_bytes(), &asked.encode_to_vec()].concat()).into();
        Order { command, cause: Cause::new(&self.caller.name, &options.idempotency_key), options, request_hash }
    }

    fn may_see(&self, project: &str) -> bool {
        self.caller.project.is_empty() || self.caller.project == project
    }

    /// The stored spelling of `project`, if the caller may work in it.
    fn project(&self, project: &str) -> Result<String, Status> {
        let project =
            check::name_or(project, DEFAULT_PROJECT).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let Caller { name, project: own, .. } = &self.caller;
        let refusal =
            || Status::permission_denied(format!("{name} is confined to project {own}: pass --project {own}"));
        self.may_see(&project).then_some(project).ok_or_else(refusal)
    }
}

/// The first page of `items`, and whether there are more.
fn page<T: Message>(items: impl Iterator<Item = T>, size: u32) -> (Vec<T>, bool) {
    let size = Some(size as usize).filter(|size| (1..MAX_PAGE).contains(size)).unwrap_or(MAX_PAGE);
    let (mut page, mut bytes) = (Vec::new(), 0);
    for item in items {
        if page.len() >= size || bytes >= MAX_PAGE_BYTES {
            return (page, true);
        }
        bytes += item.encoded_len();
        page.push(item);
    }
    (page, false)
}

/// A page of items that come with their keys, and the token of the next.
fn keyed_page<T: Message>(items: impl Iterator<Item = (Key, T)>, size: u32) -> (Vec<T>, String) {
    let mut keys = Vec::new();
    let with_keys_noted = items.map(|(key, item)| {
        keys.push(key);
        item
    });
    let (page, more) = page(with_keys_noted, size);
    let token = if more { keys[page.len() - 1].as_str().to_owned() } else { String::new() };
    (page, token)
}

impl Service {
    fn status_of(&self, route: &Route) -> RouteStatus {
        let upstreams = route.apps().into_iter().flat_map(|(app, _)| self.0.edge.upstreams(&route.app_key(app)));
        RouteStatus { route: Some(route.clone()), upstreams: upstreams.collect() }
    }

    /// For what only control nodes keep.
    fn core(&self) -> Result<&Core, Status> {
        self.0.core.as_ref().ok_or_else(|| Status::unavailable(NO_QUORUM))
    }

    async fn propose(&self, order: Order, proposal: Proposal) -> Reply<Outcome> {
        self.0.leading()?.propose(&order, proposal).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl control_server::Control for Service {
    async fn status(&self, _: Request<v1::StatusRequest>) -> Reply<v1::StatusReply> {
        if !self.0.is_ready() {
            return Err(Status::failed_precondition("the node is starting, and does not serve yet"));
        }
        let (state, link) = (self.0.served(), self.0.following.link.borrow().clone());
        Ok(Response::new(v1::StatusReply {
            node: self.0.node().name.clone(),
            revision: state.revision(),
            leader: link.leader.map(|leader| leader.name),
            cluster: state.cluster_name(),
            version: VERSION.to_owned(),
            listeners: self.0.config.listeners.clone(),
            routes: state.route_count() as u64,
            apps: state.app_count() as u64,
            role: self.0.node().role,
            controllers: link.controllers,
            removed: link.removed,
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
        Ok(Response::new(Caller { cluster: state.cluster_name(), servers, ..Call::new(request)?.caller }))
    }

    async fn apply(&self, request: Request<Streaming<v1::ApplyRequest>>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let mut whole =
            call.message.message().await?.ok_or_else(|| Status::invalid_argument("the request is empty"))?;
        let (mut size, mut count, options) = (whole.encoded_len(), 1, whole.options.take());
        let manifest = whole.manifest.get_or_insert_default();
        manifest.project = call.project(&manifest.project)?;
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
        let order = call.order("apply", options, &whole);
        drop(call);
        self.propose(order, Proposal::Apply { manifest: whole.manifest.unwrap_or_default(), prune: whole.prune }).await
    }

    type ExportStream = tokio_stream::Iter<std::vec::IntoIter<Result<v1::Manifest, Status>>>;

    async fn export(&self, request: Request<v1::ExportRequest>) -> Reply<Self::ExportStream> {
        let (call, state) = (Call::new(request)?, self.0.served());
        let project = call.project(&call.message.project)?;
        let environment = check::name_or(&call.message.environment, DEFAULT_ENVIRONMENT)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let manifest = v1::Manifest {
            apps: state.apps_of(&project, &environment).cloned().collect(),
            routes: state
                .routes("")
                .filter(|route| route.project == project && route.environment == environment)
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
        let passes = |filter: &str, value: &str| filter.is_empty() || filter.trim().eq_ignore_ascii_case(value);
        let is_wanted = |route: &&Route| {
            call.may_see(&route.project) && passes(project, &route.project) && passes(environment, &route.environment)
        };
        let wanted = state.routes(page_token).filter(is_wanted).map(|route| (route.key(), self.status_of(route)));
        let (routes, next_page_token) = keyed_page(wanted, *page_size);
        Ok(Response::new(v1::ListRoutesReply { routes, next_page_token }))
    }

    async fn add_route(&self, request: Request<v1::AddRouteRequest>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let options = call.message.options.take();
        let order = call.order("routes add", options, &call.message);
        let route = call.message.route.take().unwrap_or_default();
        let route = Box::new(Route { project: call.project(&route.project)?, ..route });
        self.propose(order, Proposal::AddRoute { route, app: call.message.app }).await
    }

    async fn remove_route(&self, request: Request<v1::RemoveRouteRequest>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let options = call.message.options.take();
        call.project(&call.message.project)?;
        self.propose(call.order("routes rm", options, &call.message), Proposal::RemoveRoute(call.message)).await
    }

    async fn explain_route(&self, request: Request<v1::ExplainRouteRequest>) -> Reply<v1::Explanation> {
        let (call, state) = (Call::new(request)?, self.0.served());
        let (mut explanation, key) = self.0.edge.explain(&call.message.url).map_err(Status::invalid_argument)?;
        if let Some(route) = key.and_then(|key| state.route(&key)) {
            if !call.may_see(&route.project) {
                return Err(Status::permission_denied("this URL is routed by another project"));
            }
            explanation.route = Some(self.status_of(route));
        }
        Ok(Response::new(explanation))
    }

    async fn list_history(&self, request: Request<v1::ListHistoryRequest>) -> Reply<v1::ListHistoryReply> {
        let (request, state) = (request.into_inner(), self.core()?.applied.state());
        let revisions = state.under(Key::HISTORY, &request.page_token).filter_map(|object| match object {
            Kind::Revision(revision) => Some((object.key(), v1::Revision { undo: Vec::new(), ..revision.clone() })),
            _ => None,
        });
        let (revisions, next_page_token) = keyed_page(revisions, request.page_size);
        Ok(Response::new(v1::ListHistoryReply { revisions, next_page_token }))
    }

    async fn revert(&self, request: Request<v1::RevertRequest>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let options = call.message.options.take();
        self.propose(call.order("revert", options, &call.message), Proposal::Revert(call.message.revision)).await
    }

    async fn list_events(&self, request: Request<v1::ListEventsRequest>) -> Reply<v1::ListEventsReply> {
        let (request, mut states) = (request.into_inner(), self.core()?.applied.latest.subscribe());
        let (after, wait) = (request.after_id.unwrap_or(0), Duration::from_millis(request.wait_ms).min(MAX_WAIT));
        let _ = tokio::time::timeout(wait, states.wait_for(|state| state.last_event_id() > after)).await;
        let state = states.borrow().clone();
        let revision = request.after_revision.filter(|_| request.after_id.is_none());
        let pruned = state.events(0).next().is_some_and(|oldest| match (request.after_id, revision) {
            (Some(id), _) => oldest.id - 1 > id,
            (None, revision) => oldest.id > 1 && revision.is_some_and(|revision| oldest.revision > revision),
        });
        let wanted = state.events(after).filter(|event| Some(event.revision) > revision);
        let (events, more) = page(wanted.cloned(), request.page_size);
        let last_id = events.last().filter(|_| more).map_or(state.last_event_id().max(after), |event| event.id);
        Ok(Response::new(v1::ListEventsReply { events, last_id, pruned }))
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
        let token = self.0.leading()?.create_join_token(Cause::new(&call.caller.name, ""), &call.message).await?;
        Ok(Response::new(v1::Secret { token }))
    }

    async fn update_node(&self, request: Request<v1::UpdateNodeRequest>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let options = call.message.options.take();
        let command = call
            .message
            .cordoned
            .map_or("nodes label", |cordoned| if cordoned { "nodes cordon" } else { "nodes uncordon" });
        self.0
            .leading()?
            .update_node(&call.order(command, options, &call.message), &call.message)
            .await
            .map(Response::new)
    }

    async fn remove_node(&self, request: Request<v1::RemoveNodeRequest>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let options = call.message.options.take();
        self.0
            .leading()?
            .remove_node(&call.order("nodes rm", options, &call.message), &call.message)
            .await
            .map(Response::new)
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Reply<v1::ListTokensReply> {
        let (request, state) = (request.into_inner(), self.core()?.applied.state());
        let mut tokens: Vec<_> = state.tokens().filter(|token| token.name > request.page_token).collect();
        tokens.sort_by_key(|token| &token.name);
        let tokens = tokens
            .into_iter()
            .map(|token| (token.name.as_str().into(), v1::Token { hash: String::new(), ..token.clone() }));
        let (tokens, next_page_token) = keyed_page(tokens, request.page_size);
        Ok(Response::new(v1::ListTokensReply { tokens, next_page_token }))
    }

    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::Secret> {
        let call = Call::new(request)?;
        let token = self.0.leading()?.create_token(Cause::new(&call.caller.name, ""), &call.message).await?;
        Ok(Response::new(v1::Secret { token }))
    }

    async fn remove_token(&self, request: Request<v1::RemoveTokenRequest>) -> Reply<Outcome> {
        let mut call = Call::new(request)?;
        let options = call.message.options.take();
        self.0
            .leading()?
            .remove_token(&call.order("tokens rm", options, &call.message), &call.message.name)
            .await
            .map(Response::new)
    }
}
