//! Raft's calls to other control nodes.

use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::v2::RaftNetworkV2;
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse,
    VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EmptyNode, RaftNetworkFactory};
use tonic::transport::Channel;
use tonic::{Response, Status};
use zarpa_proto::parts;
use zarpa_proto::v1::raft_client::RaftClient;
use zarpa_proto::v1::{self, Node, SnapshotPart};

use super::codec::{self, Vote};
use super::machine::Image;
use super::{Applied, Types};
use crate::peers::Peers;

/// Longer than the heartbeat interval that openraft suggests: an append includes a flush to disk.
const APPEND_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(super) struct Network {
    pub(super) peers: Arc<Peers>,
    pub(super) applied: Arc<Applied>,
    /// For a node whose state does not yet say where the others are.
    pub(super) seeds: Vec<Node>,
}

pub(super) struct Link(Network, u64);

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Link {
        Link(self.clone(), target)
    }
}

impl Link {
    /// The address is looked up for each call, since a node may move.
    fn client(&self) -> Result<RaftClient<Channel>, Unreachable<Types>> {
        let Self(network, id) = self;
        let state = network.applied.state();
        let node = state.nodes().chain(&network.seeds).find(|node| node.id == *id).filter(|_| !state.is_removed(*id));
        let node = node.ok_or_else(|| Unreachable::new(&Status::not_found("no such node")))?;
        Ok(RaftClient::new(network.peers.channel(node)))
    }
}

fn reply<T>(result: Result<Response<T>, Status>) -> Result<T, Unreachable<Types>> {
    result.map(Response::into_inner).map_err(|status| Unreachable::new(&status))
}

fn vote_request(request: &VoteRequest<Types>) -> v1::VoteRequest {
    let VoteRequest { vote, last_log_id, leadership_transfer } = *request;
    v1::VoteRequest {
        vote: Some(codec::ballot(vote)),
        last: last_log_id.map(codec::position),
        transfer: leadership_transfer,
    }
}

fn vote_response(reply: v1::VoteReply) -> VoteResponse<Types> {
    VoteResponse::new(codec::vote(reply.vote), reply.last.map(codec::log_id), reply.granted)
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Image;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let request = v1::AppendRequest {
            vote: Some(codec::ballot(request.vote)),
            previous: request.prev_log_id.map(codec::position),
            entries: request.entries.iter().map(codec::stored_entry).collect(),
            committed: request.leader_commit.map(codec::position),
        };
        let answered = tokio::time::timeout(APPEND_TIMEOUT, self.client()?.append(request)).await;
        Ok(match reply(answered.map_err(|elapsed| Unreachable::new(&elapsed))?)? {
            v1::AppendReply { higher_vote: vote @ Some(_), .. } => AppendEntriesResponse::HigherVote(codec::vote(vote)),
            v1::AppendReply { conflict: true, .. } => AppendEntriesResponse::Conflict,
            v1::AppendReply { partial: true, matched, .. } => {
                AppendEntriesResponse::PartialSuccess(matched.map(codec::log_id))
            }
            v1::AppendReply { .. } => AppendEntriesResponse::Success,
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(vote_response(reply(self.client()?.vote(vote_request(&request)).await)?))
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(vote_response(reply(self.client()?.pre_vote(vote_request(&request)).await)?))
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Image>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let Image { mark, state } = snapshot.snapshot;
        let parts = crate::blocking(|| parts::split_delta(state.everything())).await;
        let parts = parts.into_iter().map(|part| SnapshotPart { part: Some(part), ..SnapshotPart::default() });
        let last = SnapshotPart { part: None, vote: Some(codec::ballot(vote)), applied: Some(mark) };
        let (mut client, stream) = (self.client()?, tokio_stream::iter(parts.chain([last]).collect::<Vec<_>>()));
        tokio::select! {
            closed = cancelled => Err(closed.into()),
            answered = client.snapshot(stream) => Ok(SnapshotResponse::new(codec::vote(Some(reply(answered)?)))),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = v1::TransferRequest {
            from: Some(codec::ballot(*request.from_leader())),
            to: *request.to_node_id(),
            last: request.last_log_id().copied().map(codec::position),
        };
        reply(self.client()?.transfer(request).await)?;
        Ok(Ok(()))
    }

    /// A node that comes back must hear from the leader before it grows impatient.
    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(RETRY_AFTER)))
    }
}
