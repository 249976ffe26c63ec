//! The connection from a command to a node.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};
use zarpa_proto::v1::control_client::ControlClient;

use crate::data_dir::DataDir;

/// A node that does not answer a ping is given up on, however long a call may rightly take.
const PING_EVERY: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(8);
/// An outcome lists every change of a manifest.
const MAX_REPLY: usize = 1 << 30;

pub(crate) type Client = ControlClient<Channel>;

pub(crate) async fn connect(directory: &DataDir) -> Result<Client> {
    let stream = async { UnixStream::connect(&directory.socket()?.path).await };
    let stream = stream.await.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            anyhow!("no node is running in {directory}: start one with `zctl serve`, or pass its --data-dir")
        }
        io::ErrorKind::PermissionDenied => {
            anyhow!("permission denied for the node in {directory}: run as the user that the node runs as")
        }
        _ => anyhow!("can't reach the node in {directory}: {error}"),
    })?;
    let mut stream = Some(TokioIo::new(stream));
    let once = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::NotConnected)))
    });
    let endpoint = Endpoint::from_static("http://localhost")
        .http2_keep_alive_interval(PING_EVERY)
        .keep_alive_timeout(PING_TIMEOUT);
    let channel =
        endpoint.connect_with_connector(once).await.with_context(|| format!("can't reach the node in {directory}"))?;
    Ok(ControlClient::new(channel).max_decoding_message_size(MAX_REPLY))
}

/// Turns the result of a call into the reply, or into an error for people.
pub(crate) trait Replied<T> {
    fn reply(self) -> Result<T>;
    /// For a change, which may have happened even though its reply was lost.
    fn outcome(self) -> Result<T>;
}

impl<T> Replied<T> for Result<Response<T>, Status> {
    fn reply(self) -> Result<T> {
        self.map(Response::into_inner).map_err(|status| failure(&status, ""))
    }

    fn outcome(self) -> Result<T> {
        let unknown = "; the outcome is unknown, so check with `zctl routes`";
        self.map(Response::into_inner).map_err(|status| failure(&status, unknown))
    }
}

pub(crate) fn failure(status: &Status, if_lost: &str) -> anyhow::Error {
    // Only a status made on this side has a source.
    if std::error::Error::source(status).is_some() || status.code() == Code::Cancelled {
        anyhow!("the node stopped answering{if_lost}")
    } else {
        anyhow!("{}", status.message())
    }
}
