//! Joins a user's stream of frames to a node. The node dials the leader for it, since nobody may be able to dial the node.

use std::collections::HashMap;
use std::pin::{Pin, pin};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use zarpa_proto::v1::members_client::MembersClient;
use zarpa_proto::v1::{Errand, Frame, Node, Update, Visit, errand, frame};
use zarpa_proto::visit::{self, End, Outbox};

use crate::Control;

const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) type Frames = Pin<Box<dyn Stream<Item = Result<Frame, Status>> + Send>>;

/// By errand, those whose node has yet to dial.
#[derive(Default)]
pub(crate) struct Visits(Mutex<HashMap<u64, Waiting>>);

struct Waiting {
    node: u64,
    from_user: Frames,
    to_user: oneshot::Sender<Frames>,
}

/// Returns the node's frames.
pub(crate) async fn begin(control: &Control, node: &Node, visit: Visit, from_user: Frames) -> Result<Frames, Status> {
    if node.id == control.node().id {
        let (near, far) = visit::pair();
        control.local.admit(visit, far);
        tokio::spawn(pass_on(from_user, near.outbox));
        return Ok(Box::pin(ReceiverStream::new(near.inbox.0).map(Ok)));
    }
    let (leader, id, (to_user, joined)) = (control.leading()?, fastrand::u64(..), oneshot::channel());
    {
        let mut waiting = leader.visits.0.lock();
        waiting.retain(|_, it| !it.to_user.is_closed());
        waiting.insert(id, Waiting { node: node.id, from_user, to_user });
    }
    let errand = Some(Errand { id, kind: Some(errand::Kind::Visit(visit)) });
    let is_sent = leader.send_aside(node.id, Update { errand, ..Update::default() });
    let joined = timeout(if is_sent { PATIENCE } else { Duration::ZERO }, joined).await;
    leader.visits.0.lock().remove(&id);
    let silent = || Status::failed_precondition(format!("node {} did not answer", node.name));
    joined.ok().and_then(Result::ok).ok_or_else(silent)
}

/// A visit by the leader itself. It ends when the result is dropped.
pub(crate) async fn open(control: &Control, node: &Node, visit: Visit) -> Result<End, Status> {
    let (near, far) = visit::pair();
    let from_node = begin(control, node, visit, Box::pin(ReceiverStream::new(far.inbox.0).map(Ok))).await?;
    tokio::spawn(async move {
        let own = far.outbox.clone();
        tokio::select! {
            () = pass_on(from_node, far.outbox) => {}
            () = own.0.closed() => {}
        }
    });
    Ok(near)
}

/// Has `work` take the other end of a user's frames, for as long as the user stays. Returns those for the user.
pub(crate) fn attend<F>(from_user: Frames, work: impl FnOnce(End) -> F) -> Frames
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (near, far) = visit::pair();
    let (outbox, work) = (far.outbox.clone(), work(far));
    tokio::spawn(pass_on(from_user, near.outbox));
    tokio::spawn(async move {
        let last = tokio::select! {
            done = work => done.map_or_else(|status| frame::Kind::Error(status.message().to_owned()), |()| frame::Kind::Exit(0)),
            () = outbox.0.closed() => return,
        };
        let _ = outbox.send(last).await;
    });
    Box::pin(ReceiverStream::new(near.inbox.0).map(Ok))
}

impl Visits {
    /// Returns the user's frames.
    pub(crate) fn join(&self, node: u64, errand: u64, from_node: Frames) -> Option<Frames> {
        let mut all = self.0.lock();
        all.get(&errand).filter(|it| it.node == node)?;
        let Waiting { from_user, to_user, .. } = all.remove(&errand)?;
        to_user.send(from_node).ok().map(|()| from_user)
    }
}

/// On the node that is visited.
pub(crate) async fn receive(control: &Control, errand: u64, visit: Visit) -> Option<()> {
    let (mut leader, (near, far)) = (MembersClient::new(control.peers.apart(&control.leader()?)), visit::pair());
    let frames = tokio_stream::once(frame::Kind::Errand(errand).into()).chain(ReceiverStream::new(near.inbox.0));
    let from_user = leader.tunnel(frames).await.ok()?.into_inner();
    control.local.admit(visit, far);
    pass_on(from_user, near.outbox).await;
    Some(())
}

/// It reads on when the other end has gone, since dropping the stream would cut that end's last frames off.
async fn pass_on(frames: impl Stream<Item = Result<Frame, Status>>, outbox: Outbox) {
    let mut frames = pin!(frames);
    while let Some(Ok(frame)) = frames.next().await {
        let _ = outbox.0.send(frame).await;
    }
}
