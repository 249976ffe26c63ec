//! A command's calls to a cluster: through a node's socket or its API port, and again if need be.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status};
use zarpa_proto::v1::control_client::ControlClient;
use zarpa_proto::v1::{ApplyRequest, ChangeOptions, Manifest, Outcome};
use zarpa_proto::{parts, trust};

use crate::context::Context;
use crate::data_dir::DataDir;
use crate::output;

/// Long enough for an election, and short enough to tell soon that there is no quorum.
const RETRY_FOR: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// An outcome lists every change of a manifest.
const MAX_REPLY: usize = 1 << 30;
const UNKNOWN: &str = "the outcome is unknown";

pub(crate) type Api = ControlClient<InterceptedService<Channel, Bearer>>;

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

    pub(crate) async fn apply(
        &mut self,
        manifest: Manifest,
        options: Option<ChangeOptions>,
        prune: bool,
    ) -> Result<Outcome> {
        let timeout =
            options.as_ref().map(|options| Duration::from_millis(options.timeout_ms)).filter(|it| !it.is_zero());
        let parts = parts::split(manifest);
        let common = ApplyRequest { manifest: None, options, prune, parts: parts.len() as u32 };
        let requests: Vec<_> =
            parts.into_iter().map(|part| ApplyRequest { manifest: Some(part), ..common.clone() }).collect();
        self.change(timeout.unwrap_or(RETRY_FOR), async |api| api.apply(tokio_stream::iter(requests.clone())).await)
            .await
    }

    async fn call<T>(
        &mut self,
        patience: Duration,
        changes: bool,
        mut call: impl AsyncFnMut(&mut Api) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let (mut first_failure, mut in_doubt) = (None, false);
        let tell = |message: String, in_doubt: bool| match message {
            _ if !changes => anyhow!("{}", message.replace(&format!(", so {UNKNOWN}"), "")),
            _ if in_doubt && !message.contains(UNKNOWN) => {
                anyhow!("{message}; an earlier try may have been stored, so {UNKNOWN}")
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
                    if response.metadata().contains_key(trust::STALE_HEADER)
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
            let message =
                if lost { format!("the node stopped answering, so {UNKNOWN}") } else { status.message().to_owned() };
            in_doubt |= message.contains(UNKNOWN) || message.contains("is stored");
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
        Ok(ControlClient::with_interceptor(channel, Bearer(bearer)).max_decoding_message_size(MAX_REPLY))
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
