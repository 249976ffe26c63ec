//! Asks a node's agent for something. The errand goes down the node's stream, since nobody may be able to dial it.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use zarpa_proto::v1::errand::Kind;
use zarpa_proto::v1::{Answer, Errand, Node, Update};

use crate::Control;
use crate::lead::Leader;

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// By errand: the node that is to answer, and who waits for that.
#[derive(Default)]
pub(super) struct Errands(Mutex<HashMap<u64, (u64, oneshot::Sender<Answer>)>>);

/// A node runs its own even without a leader.
pub(crate) async fn errand(control: &Control, node: &Node, kind: Kind, patience: Duration) -> Result<Answer, String> {
    let errand = Errand { id: fastrand::u64(..), kind: Some(kind) };
    let answered = async {
        if node.id == control.node().id {
            return control.answer(errand).await;
        }
        let (leader, (tell, told)) = (control.leading().ok()?, oneshot::channel());
        {
            let mut waiting = leader.apps.errands.0.lock();
            waiting.retain(|_, (_, tell)| !tell.is_closed());
            waiting.insert(errand.id, (node.id, tell));
        }
        leader.send_aside(node.id, Update { errand: Some(errand), ..Update::default() }).then_some(())?;
        let gone = async {
            while !leader.heard_from(node.id).is_dead && !leader.ended.is_cancelled() {
                sleep(LOOK_EVERY).await;
            }
        };
        tokio::select! {
            answer = told => answer.ok(),
            () = gone => None,
        }
    };
    match timeout(patience, answered).await.ok().flatten() {
        Some(answer) if answer.error.is_empty() => Ok(answer),
        Some(answer) => Err(format!("on node {}, {}", node.name, answer.error)),
        None => Err(format!("node {} did not answer", node.name)),
    }
}

impl Leader {
    pub(crate) fn take_answer(&self, node: u64, answer: Answer) {
        let mut waiting = self.apps.errands.0.lock();
        if waiting.get(&answer.id).is_some_and(|(asked, _)| *asked == node)
            && let Some((_, tell)) = waiting.remove(&answer.id)
        {
            let _ = tell.send(answer);
        }
    }
}
