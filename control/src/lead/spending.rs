//! Shared rate limits: the leader collects what each node has let through, and tells all nodes at once.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use zarpa_proto::v1::{Spending, Spent, Update};

use super::Leader;

pub(crate) const SHARE_EVERY: Duration = Duration::from_millis(200);
/// In one round. Past that, a limit is only each node's own.
const MAX_SPENT: usize = 16_384;

impl Leader {
    pub(crate) fn take_spending(self: &Arc<Self>, node: u64, spending: Spending) {
        let mut round = self.spent.lock();
        let (is_first, room) = (round.is_empty(), MAX_SPENT - round.len());
        round.extend(spending.spent.into_iter().take(room).map(|spent| Spent { node, ..spent }));
        if is_first {
            self.spawn(self.clone().share_spending());
        }
    }

    async fn share_spending(self: Arc<Self>) {
        sleep(SHARE_EVERY / 4).await;
        let round = std::mem::take(&mut *self.spent.lock());
        for node in self.state().nodes().filter(|node| node.ingress) {
            let spent: Vec<_> = round.iter().filter(|spent| spent.node != node.id).copied().collect();
            if !spent.is_empty() {
                self.send_aside(node.id, Update { spending: Some(Spending { spent }), ..Update::default() });
            }
        }
    }
}
