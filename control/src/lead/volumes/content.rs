//! A volume's files, for a user: listed, read, exported and imported.

use std::sync::Arc;

use tonic::Status;
use zarpa_proto::v1::{Browse, Done, Node, Receive, Transfer, Volume, chore, frame};
use zarpa_proto::visit::End;

use super::{check_confirmed, check_unmounted};
use crate::lead::chores::{on, refusal};
use crate::lead::{Leader, Order};

impl Leader {
    pub(super) fn home(&self, volume: &Volume) -> Result<Node, Status> {
        if !volume.is_used() {
            return Err(refusal(format!("volume {} has no files yet: no app has mounted it", volume.name)));
        }
        self.live_node(&volume.node)
    }

    pub(crate) async fn list_files(&self, volume: &Volume, path: String, after: String) -> Result<Done, Status> {
        let (node, browse) = (self.home(volume)?, Browse { data: volume.data.clone(), path, after });
        self.begin_chore(&node, chore::Kind::List(browse)).await?.inbox.done().await.map_err(on(&node))
    }

    /// One file, or without a path all of it as an archive.
    pub(crate) async fn send_files(&self, volume: &Volume, path: Option<String>, user: End) -> Result<(), Status> {
        let read = |path| chore::Kind::Read(Browse { data: volume.data.clone(), path, after: String::new() });
        let (node, kind) = (self.home(volume)?, path.map_or_else(|| chore::Kind::Send(volume.item()), read));
        self.begin_chore(&node, kind).await?.inbox.relay(&user.outbox).await.map_err(on(&node))
    }

    /// The archive takes the place of all that the volume has.
    pub(crate) async fn import_volume(
        self: &Arc<Self>,
        order: &Order,
        volume: Volume,
        (asked, node): (&Transfer, &str),
        user: End,
    ) -> Result<(), Status> {
        let (node, volumes) = (self.destination(&volume, node)?, [volume]);
        let check = |state: &_, it: &_| check_unmounted(state, it).and_then(|()| check_confirmed(it, asked.confirmed));
        let _hold = self.hold(order, &volumes, check).await?;
        user.outbox.send(frame::Kind::End(true)).await.map_err(refusal)?;
        let (mut archive, to) = (Some(user.inbox), &node);
        let receive = |_, new: Volume| {
            let (archive, kind) =
                (archive.take(), chore::Kind::Receive(Receive { item: Some(new.item()), any_links: asked.any_links }));
            async move {
                self.feed_chore(to, kind, archive.ok_or_else(|| refusal("there is one archive"))?, "the client")
                    .await
                    .map(|_| true)
            }
        };
        let outcome = self.refill(order, &volumes, &node, receive).await?;
        let outcome = self.delete_data(order, outcome, &volumes).await;
        outcome.problems.first().map_or(Ok(()), |problem| Err(refusal(&problem.message)))
    }
}
