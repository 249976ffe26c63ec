//! What a caller who has yet to prove anything may make a node hold.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;
use zarpa_proto::units::format_size;

use super::seats::Seats;

const PATIENCE: Duration = Duration::from_secs(30);

/// Calls of one kind, bounded in number and in size.
pub(super) struct Intake {
    calls: Arc<Seats>,
    max_body: usize,
}

impl Intake {
    pub(super) fn new(max_calls: usize, max_body: usize) -> Self {
        Self { calls: Seats::new(max_calls), max_body }
    }

    /// Reads the body and makes the call, unless later ones push it out.
    pub(super) async fn take<T, F: Future<Output = Result<T, Status>>>(
        &self,
        from: IpAddr,
        body: Body,
        call: impl FnOnce(Bytes) -> F,
    ) -> Result<T, Status> {
        let seat = self.calls.take(from);
        let answer =
            seat.lost.run_until_cancelled(Box::pin(async { call(read(body, self.max_body).await?).await })).await;
        answer.unwrap_or_else(|| Err(Status::unavailable("too many calls are on their way from this address")))
    }
}

pub(super) async fn read(body: Body, limit: usize) -> Result<Bytes, Status> {
    let whole = timeout(PATIENCE, Limited::new(body, limit).collect()).await;
    match whole.map_err(|_| Status::invalid_argument("the body has not come within 30 s"))? {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(_) => Err(Status::out_of_range(format!("the body is over {}, or was cut short", format_size(limit)))),
    }
}
