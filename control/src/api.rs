//! The gRPC service: it turns calls into proposals and reads, and holds no rules of its own.

use std::sync::Arc;

use prost::Message;
use tonic::{Request, Response, Status, Streaming};
use zarpa_proto::name::{DEFAULT_ENVIRONMENT, DEFAULT_PROJECT};
use zarpa_proto::v1::control_server::{self, ControlServer};
use zarpa_proto::v1::{self, ChangeOptions, Outcome, Route, RouteStatus};
use zarpa_proto::{check, parts};

use crate::{Control, Proposal};

/// A manifest with its certificates, as it arrives. The limit on its text is the client's.
const MAX_PROPOSAL: usize = 512 << 20;
const MAX_PAGE: usize = 1000;
const MAX_PAGE_BYTES: usize = 1 << 20;

type Reply<T> = Result<Response<T>, Status>;

pub struct Api(Arc<Control>);

pub fn service(control: Arc<Control>) -> ControlServer<Api> {
    ControlServer::new(Api(control))
}

impl Api {
    /// Runs to its end even if the caller leaves, so that what is stored is also served.
    async fn change(&self, proposal: Proposal, options: Option<ChangeOptions>) -> Reply<Outcome> {
        let control = self.0.clone();
        let changed = tokio::task::spawn_blocking(move || control.change(proposal, &options.unwrap_or_default()));
        let outcome = changed.await.map_err(|error| Status::internal(error.to_string()))?;
        outcome.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }

    fn status_of(&self, route: &Route) -> RouteStatus {
        let upstreams = route.apps().into_iter().flat_map(|(app, _)| self.0.edge.upstreams(&route.app_key(app)));
        RouteStatus { route: Some(route.clone()), upstreams: upstreams.collect() }
    }
}

#[tonic::async_trait]
impl control_server::Control for Api {
    async fn status(&self, _: Request<v1::StatusRequest>) -> Reply<v1::StatusReply> {
        let (state, node) = (self.0.state(), &self.0.node);
        Ok(Response::new(v1::StatusReply {
            node: node.name.clone(),
            revision: state.revision(),
            leader: Some(node.name.clone()),
            cluster: state.cluster_name(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            listeners: node.listeners.clone(),
            routes: state.route_count() as u64,
            apps: state.app_count() as u64,
        }))
    }

    async fn get_ca(&self, _: Request<v1::GetCaRequest>) -> Reply<v1::GetCaReply> {
        Ok(Response::new(v1::GetCaReply { pem: self.0.ca_pem() }))
    }

    async fn apply(&self, request: Request<Streaming<v1::ApplyRequest>>) -> Reply<Outcome> {
        let mut stream = request.into_inner();
        let first = stream.message().await?.ok_or_else(|| Status::invalid_argument("the request is empty"))?;
        let (mut size, mut count) = (first.encoded_len(), 1);
        let mut manifest = first.manifest.unwrap_or_default();
        while let Some(part) = stream.message().await? {
            (size, count) = (size + part.encoded_len(), count + 1);
            if size > MAX_PROPOSAL || count > first.parts {
                return Err(Status::invalid_argument(
                    "the manifest is over 512 MiB, or has more parts than it declared",
                ));
            }
            parts::join(&mut manifest, part.manifest.unwrap_or_default());
        }
        if count < first.parts {
            return Err(Status::invalid_argument("the manifest was cut short, so nothing was changed"));
        }
        self.change(Proposal::Apply { manifest, prune: first.prune }, first.options).await
    }

    type ExportStream = tokio_stream::Iter<std::vec::IntoIter<Result<v1::Manifest, Status>>>;

    async fn export(&self, request: Request<v1::ExportRequest>) -> Reply<Self::ExportStream> {
        let (request, state) = (request.into_inner(), self.0.state());
        let name =
            |text, default| check::name_or(text, default).map_err(|error| Status::invalid_argument(error.to_string()));
        let (project, environment) =
            (name(&request.project, DEFAULT_PROJECT)?, name(&request.environment, DEFAULT_ENVIRONMENT)?);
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
        let (request, state) = (request.into_inner(), self.0.state());
        let passes = |filter: &str, value: &str| filter.is_empty() || filter.trim().eq_ignore_ascii_case(value);
        let mut wanted = state
            .routes(&request.page_token)
            .filter(|route| {
                passes(&request.project, &route.project) && passes(&request.environment, &route.environment)
            })
            .peekable();
        let page_size =
            Some(request.page_size as usize).filter(|size| (1..MAX_PAGE).contains(size)).unwrap_or(MAX_PAGE);
        let (mut page, mut bytes) = (v1::ListRoutesReply::default(), 0);
        while let Some(route) = wanted.next() {
            let status = self.status_of(route);
            bytes += status.encoded_len();
            page.routes.push(status);
            if (page.routes.len() >= page_size || bytes >= MAX_PAGE_BYTES) && wanted.peek().is_some() {
                page.next_page_token = route.key().as_str().to_owned();
                break;
            }
        }
        Ok(Response::new(page))
    }

    async fn add_route(&self, request: Request<v1::AddRouteRequest>) -> Reply<Outcome> {
        let v1::AddRouteRequest { route, app, options } = request.into_inner();
        self.change(Proposal::AddRoute { route: Box::new(route.unwrap_or_default()), app }, options).await
    }

    async fn remove_route(&self, request: Request<v1::RemoveRouteRequest>) -> Reply<Outcome> {
        let request = request.into_inner();
        let options = request.options;
        self.change(Proposal::RemoveRoute(request), options).await
    }

    async fn explain_route(&self, request: Request<v1::ExplainRouteRequest>) -> Reply<v1::Explanation> {
        let (mut explanation, key) =
            self.0.edge.explain(&request.into_inner().url).map_err(Status::invalid_argument)?;
        explanation.route = key.and_then(|key| self.0.state().route(&key).map(|route| self.status_of(route)));
        Ok(Response::new(explanation))
    }
}
