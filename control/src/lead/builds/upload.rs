//! Takes a user's source, unless the cluster has it.

use std::time::Duration;

use tokio::time::timeout;
use tonic::Status;
use zarpa_proto::v1::{Artifact, Receive, chore, frame};
use zarpa_proto::visit::End;

use crate::lead::Leader;
use crate::lead::chores::refusal;
use crate::{now_ms, pki};

const PATIENCE: Duration = Duration::from_secs(1800);
/// For an apply to follow an upload.
const SPARED_MS: u64 = 3_600_000;
/// Of a project's sources that nothing has used yet.
const MAX_SPARED: usize = 64;

impl Leader {
    /// One of each project at a time, which bounds the room that they take before they are counted.
    pub(crate) async fn take_source(&self, project: &str, digest: &str, user: End) -> Result<(), Status> {
        let (_turn, state) = (self.turns.take(&format!("upload of {project}")).await, self.state());
        let known = state.artifact(project, digest).filter(|it| it.image.is_none());
        if known.is_none()
            && state.artifacts().filter(|it| it.project == project && it.spared_until_ms > 0).count() >= MAX_SPARED
        {
            return Err(refusal(format!(
                "project {project} has {MAX_SPARED} uploads that nothing uses: each goes after an hour"
            )));
        }
        let coming = self.builds.expect(known.map_or_else(pki::random_id, |it| it.id.clone()));
        let (project, id, digest, made_ms) = (project.to_owned(), coming.1.clone(), digest.to_owned(), now_ms());
        let source = Artifact { project, id, digest, image: None, made_ms, spared_until_ms: made_ms + SPARED_MS };
        if known.is_some() && !self.holders(&source.item()).await.is_empty() {
            return self.store_artifact(source).await;
        }
        let (own, item) = (self.control.node(), source.item());
        user.outbox.send(frame::Kind::End(true)).await.map_err(refusal)?;
        let receive = chore::Kind::Receive(Receive { item: Some(item.clone()), any_links: false });
        let received = timeout(PATIENCE, self.feed_chore(own, receive, user.inbox, "the client")).await;
        if received.map_err(|_| refusal("the upload took over 30 minutes"))??.digest != source.digest {
            let _ = self.discard(own, item).await;
            return Err(refusal("the source is not what its digest says"));
        }
        // The next leader will need it if this one is lost. If this copy fails, `upkeep` makes another.
        if let Some(other) = self.next_holder(&source, &[own]) {
            let _ = self.copy(own, item.clone(), &other, item).await;
        }
        self.store_artifact(source).await
    }
}
