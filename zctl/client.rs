//! A command's calls to a cluster: through a node's socket or its API port, and again if need be.

use std::io;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};
use zarpa_proto::protocol::{OUTCOME_UNKNOWN, STORED};
use zarpa_proto::v1::apps_client::AppsClient;
use zarpa_proto::v1::control_client::ControlClient;
use zarpa_proto::v1::domains_client::DomainsClient;
use zarpa_proto::v1::github_client::GithubClient;
use zarpa_proto::v1::inside_client::InsideClient;
use zarpa_proto::v1::mesh_client::MeshClient;
use zarpa_proto::v1::operations_client::OperationsClient;
use zarpa_proto::v1::people_client::PeopleClient;
use zarpa_proto::v1::secrets_client::SecretsClient;
use zarpa_proto::v1::volumes_client::VolumesClient;
use zarpa_proto::v1::{ApplyRequest, ChangeOptions, Opening, Outcome, frame, visit};
use zarpa_proto::visit::{End, pair};
use zarpa_proto::{parts, protocol, trust};

use crate::context::Context;
use crate::data_dir::DataDir;
use crate::{output, upload};

/// Long enough for an election, and short enough to tell soon that there is no quorum.
const RETRY_FOR: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// An outcome lists every change of a manifest.
const MAX_REPLY: usize = 1 << 30;

type Connection = InterceptedService<Channel, Bearer>;

/// The API's services on one connection. It derefs to the one that most commands call.
pub(crate) struct Api {
    control: ControlClient<Connection>,
    pub(crate) apps: AppsClient<Connection>,
    pub(crate) domains: DomainsClient<Connection>,
    pub(crate) mesh: MeshClient<Connection>,
    pub(crate) people: PeopleClient<Connection>,
    pub(crate) secrets: SecretsClient<Connection>,
    pub(crate) inside: InsideClient<Connection>,
    pub(crate) operations: OperationsClient<Connection>,
    pub(crate) volumes: VolumesClient<Connection>,
    pub(crate) github: GithubClient<Connection>,
}

impl Deref for Api {
    type Target = ControlClient<Connection>;

    fn deref(&self) -> &Self::Target {
        &self.control
    }
}

impl DerefMut for Api {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.control
    }
}

#[derive(Clone)]
pub(crate) struct Bearer(Option<MetadataValue<Ascii>>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

pub(crate) enum Destination {
    Socket(DataDir),
    Cluster(Context),
}

pub(crate) struct Client {
    destination: Destination,
    api: Option<Api>,
    said_stale: bool,
}

/// Options under which a change is made once, however often it is sent.
pub(crate) fn once() -> ChangeOptions {
    use std::hash::{BuildHasher, RandomState};
    let random = || RandomState::new().hash_one(std::process::id());
    ChangeOptions { idempotency_key: format!("{:016x}{:016x}", random(), random()), ..ChangeOptions::default() }
}

impl Client {
    pub(crate) fn new(destination: Destination) -> Self {
        Self { destination, api: None, said_stale: false }
    }

    pub(crate) async fn read<T>(
        &mut self,
        call: impl AsyncFnMut(&mut Api) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        self.call(RETRY_FOR, false, call).await
    }

    /// All pages. `page` gets a page's token, and gives its items and the next token.
    pub(crate) async fn list<T>(
        &mut self,
        page: impl AsyncFn(&mut Api, String) -> Result<Response<(Vec<T>, String)>, Status>,
    ) -> Result<Vec<T>> {
        let (mut all, mut token) = (Vec::new(), String::new());
        loop {
            let (items, next) = self.read(async |api| page(api, token.clone()).await).await?;
            all.extend(items);
            if next.is_empty() {
                return Ok(all);
            }
            token = next;
        }
    }

    /// `call` must be safe to repeat.
    pub(crate) async fn change<T>(
        &mut self,
        timeout: Duration,
        call: impl AsyncFnMut(&mut Api) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        self.call(timeout.min(RETRY_FOR), true, call).await
    }

    /// First uploads the directories that its manifest builds.
    pub(crate) async fn apply(&mut self, mut request: ApplyRequest) -> Result<Outcome> {
        let (mut manifest, options) =
            (request.manifest.take().unwrap_or_default(), request.options.clone().unwrap_or_default());
        upload::sources(self, &mut manifest, options.dry_run).await?;
        let (timeout, parts) =
            (Some(Duration::from_millis(options.timeout_ms)).filter(|it| !it.is_zero()), parts::split(manifest));
        let common = ApplyRequest { parts: parts.len() as u32, ..request };
        let requests: Vec<_> =
            parts.into_iter().map(|part| ApplyRequest { manifest: Some(part), ..common.clone() }).collect();
        self.change(timeout.unwrap_or(RETRY_FOR), async |api| api.apply(tokio_stream::iter(requests.clone())).await)
            .await
    }

    /// Only a transfer is tried again: otherwise a command may have begun.
    pub(crate) async fn visit(&mut self, opening: Opening) -> Result<End> {
        let open = async |api: &mut Api| {
            let (near, far) = pair();
            let frames = tokio_stream::once(frame::Kind::Open(opening.clone().into()).into())
                .chain(ReceiverStream::new(far.inbox.0));
            let response = match opening.visit.as_ref().and_then(|visit| visit.kind.as_ref()) {
                _ if opening.transfer.is_some() => api.inside.transfer(frames).await,
                Some(visit::Kind::Port(_)) => api.inside.forward(frames).await,
                Some(visit::Kind::Install(_)) => api.inside.install(frames).await,
                _ => api.inside.exec(frames).await,
            };
            Ok(response?.map(|frames| (near, frames, far.outbox)))
        };
        let (near, mut frames, outbox) =
            self.call(if opening.transfer.is_some() { RETRY_FOR } else { Duration::ZERO }, false, open).await?;
        tokio::spawn(async move {
            while let Ok(Some(frame)) = frames.message().await
                && outbox.0.send(frame).await.is_ok()
            {}
        });
        Ok(near)
    }

    /// The data directory, if it is meant for a node there and none runs.
    pub(crate) async fn vacant(&self) -> Option<&DataDir> {
        let Destination::Socket(directory) = &self.destination else { return None };
        let connected = async { UnixStream::connect(&directory.socket()?.path).await }.await;
        connected.is_err_and(|error| error.kind() != io::ErrorKind::PermissionDenied).then_some(directory)
    }

    pub(crate) fn context(&self) -> Option<&Context> {
        if let Destination::Cluster(context) = &self.destination { Some(context) } else { None }
    }

    async fn call<T>(
        &mut self,
        patience: Duration,
        changes: bool,
        mut call: impl AsyncFnMut(&mut Api) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let (mut first_failure, mut in_doubt) = (None, false);
        let tell = |message: String, in_doubt: bool| match message {
            _ if !changes => anyhow!("{}", message.replace(&format!(", so {OUTCOME_UNKNOWN}"), "")),
            _ if in_doubt && !message.contains(OUTCOME_UNKNOWN) => {
                anyhow!("{message}; an earlier try may have been stored, so {OUTCOME_UNKNOWN}")
            }
            _ => anyhow!("{message}"),
        };
        loop {
            let mut api = match self.api.take() {
                Some(api) => api,
                None => self.connect().await.map_err(|error| tell(format!("{error:#}"), in_doubt))?,
            };
            let status = match call(&mut api).await {
                Ok(response) => {
                    if response.metadata().contains_key(protocol::STALE_HEADER)
                        && !std::mem::replace(&mut self.said_stale, true)
                    {
                        output::note(
                            "warning: this node has no leader with a quorum, so it answers from what it has, which may be stale",
                        );
                    }
                    self.api = Some(api);
                    return Ok(response.into_inner());
                }
                Err(status) => status,
            };
            // Only a status made on this side has a source.
            let lost = std::error::Error::source(&status).is_some() || status.code() == Code::Cancelled;
            let message = if lost {
                format!("the node stopped answering, so {OUTCOME_UNKNOWN}")
            } else {
                status.message().to_owned()
            };
            in_doubt |= message.contains(OUTCOME_UNKNOWN) || message.contains(STORED);
            if !lost && status.code() != Code::Unavailable {
                return Err(tell(message, in_doubt));
            }
            if first_failure.get_or_insert_with(Instant::now).elapsed() >= patience {
                return Err(tell(message, in_doubt));
            }
            if let Destination::Cluster(context) = &mut self.destination {
                context.servers.rotate_left(1);
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn connect(&mut self) -> Result<Api> {
        let (channel, bearer) = match &mut self.destination {
            Destination::Socket(directory) => (connect_socket(directory).await?, None),
            Destination::Cluster(context) => {
                let bearer =
                    format!("Bearer {}", context.token).parse().map_err(|_| anyhow!("the token is not valid"))?;
                (connect_any(context).await?, Some(bearer))
            }
        };
        let connection = InterceptedService::new(channel, Bearer(bearer));
        Ok(Api {
            control: ControlClient::new(connection.clone()).max_decoding_message_size(MAX_REPLY),
            apps: AppsClient::new(connection.clone()).max_decoding_message_size(MAX_REPLY),
            mesh: MeshClient::new(connection.clone()),
            people: PeopleClient::new(connection.clone()).max_decoding_message_size(MAX_REPLY),
            secrets: SecretsClient::new(connection.clone()),
            inside: InsideClient::new(connection.clone()),
            volumes: VolumesClient::new(connection.clone()),
            github: GithubClient::new(connection.clone()).max_decoding_message_size(MAX_REPLY),
            operations: OperationsClient::new(connection.clone()).max_decoding_message_size(MAX_REPLY),
            domains: DomainsClient::new(connection).max_decoding_message_size(MAX_REPLY),
        })
    }
}

async fn connect_socket(directory: &DataDir) -> Result<Channel> {
    let channel =
        async { trust::channel_over(TokioIo::new(UnixStream::connect(&directory.socket()?.path).await?)).await };
    channel.await.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            anyhow!("no node is running in {directory}: start one with `zctl serve`, or pass its --data-dir")
        }
        io::ErrorKind::PermissionDenied => {
            anyhow!("permission denied for the node in {directory}: run as the user that the node runs as")
        }
        _ => anyhow!("can't reach the node in {directory}: {error}"),
    })
}

/// Leaves the server that answered at the front.
async fn connect_any(context: &mut Context) -> Result<Channel> {
    let mut complaints = Vec::new();
    for _ in 0..context.servers.len() {
        match trust::connect_api(&context.servers[0], context.fingerprint()?).await {
            Ok(channel) => return Ok(channel),
            Err(error) => complaints.push(format!("{}: {error}", context.servers[0])),
        }
        context.servers.rotate_left(1);
    }
    bail!("can't reach the cluster at {}", complaints.join("; "))
}
