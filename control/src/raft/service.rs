//! Raft's calls from other control nodes.

use std::fmt::Display;

use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest, VoteResponse};
use tonic::{Request, Response, Status, Streaming};
use zarpa_proto::parts;
use zarpa_proto::v1::{self, Delta, raft_server};

use super::machine::Image;
use super::{Raft, codec};

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub(crate) Raft);

fn stopped(error: impl Display) -> Status {
    Status::unavailable(error.to_string())
}

fn vote_request(request: Request<v1::VoteRequest>) -> VoteRequest<super::Types> {
    let v1::VoteRequest { vote, last, transfer } = request.into_inner();
    VoteRequest { vote: codec::vote(vote), last_log_id: last.map(codec::log_id), leadership_transfer: transfer }
}

fn vote_reply(response: &VoteResponse<super::Types>) -> Response<v1::VoteReply> {
    let last = response.last_log_id.map(codec::position);
    Response::new(v1::VoteReply { vote: Some(codec::ballot(response.vote)), last, granted: response.vote_granted })
}

#[tonic::async_trait]
impl raft_server::Raft for Service {
    async fn append(&self, request: Request<v1::AppendRequest>) -> Reply<v1::AppendReply> {
        let request = request.into_inner();
        let request = AppendEntriesRequest {
            vote: codec::vote(request.vote),
            prev_log_id: request.previous.map(codec::log_id),
            entries: request.entries.into_iter().map(codec::entry).collect(),
            leader_commit: request.committed.map(codec::log_id),
        };
        let mut reply = v1::AppendReply::default();
        match self.0.append_entries(request).await.map_err(stopped)? {
            AppendEntriesResponse::Success => {}
            AppendEntriesResponse::PartialSuccess(last) => {
                (reply.partial, reply.matched) = (true, last.map(codec::position));
            }
            AppendEntriesResponse::Conflict => reply.conflict = true,
            AppendEntriesResponse::HigherVote(vote) => reply.higher_vote = Some(codec::ballot(vote)),
        }
        Ok(Response::new(reply))
    }

    async fn vote(&self, request: Request<v1::VoteRequest>) -> Reply<v1::VoteReply> {
        Ok(vote_reply(&self.0.vote(vote_request(request)).await.map_err(stopped)?))
    }

    async fn pre_vote(&self, request: Request<v1::VoteRequest>) -> Reply<v1::VoteReply> {
        Ok(vote_reply(&self.0.pre_vote(vote_request(request)).await.map_err(stopped)?))
    }

    async fn snapshot(&self, request: Request<Streaming<v1::SnapshotPart>>) -> Reply<v1::Ballot> {
        let (mut stream, mut objects) = (request.into_inner(), Delta::default());
        while let Some(v1::SnapshotPart { part, vote, applied }) = stream.message().await? {
            parts::join_delta(&mut objects, part.unwrap_or_default());
            let Some(mark) = applied else { continue };
            if objects.put.iter().any(|object| object.kind.is_none()) {
                return Err(Status::failed_precondition("the snapshot is from a newer version"));
            }
            let image = crate::blocking(|| Image::new(mark, objects)).await;
            let response = self.0.install_full_snapshot(codec::vote(vote), image.into_snapshot()).await;
            return Ok(Response::new(codec::ballot(response.map_err(stopped)?.vote)));
        }
        Err(Status::invalid_argument("the snapshot was cut short"))
    }

    async fn transfer(&self, request: Request<v1::TransferRequest>) -> Reply<v1::TransferReply> {
        let v1::TransferRequest { from, to, last } = request.into_inner();
        let request = TransferLeaderRequest::new(codec::vote(from), to, last.map(codec::log_id));
        self.0.handle_transfer_leader(request).await.map_err(stopped)?.map_err(stopped)?;
        Ok(Response::new(v1::TransferReply {}))
    }
}
