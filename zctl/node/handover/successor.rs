//! The new process's side of a handover.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use zarpa_edge::Edge;
use zarpa_kernel::estate::Estate;
use zarpa_proto::v1::handover::Word;
use zarpa_proto::v1::{HandoverOffer, Loan};

use super::channel::Channel;
use super::{BINARY_VARIABLE, Lineage, loans};
use crate::node::Config;

/// What nothing has taken up by then is closed.
const UNCLAIMED_AFTER: Duration = Duration::from_secs(60);
/// For the requests that a successor has taken before it failed. The node is without a control plane meanwhile.
const RETREAT: Duration = Duration::from_secs(6);

pub(in crate::node) struct Predecessor {
    channel: Arc<Channel>,
    pub(in crate::node) offer: HandoverOffer,
    awake: Vec<Loan>,
}

/// The old process has let go of everything, and waits to hear that this one has it.
pub(in crate::node) struct Succession(Arc<Channel>, Estate);

impl Predecessor {
    pub(in crate::node) fn is_expected(config: &Config) -> bool {
        config.hands_over && std::env::var_os(BINARY_VARIABLE).is_some()
    }

    /// `None` if there is none. Otherwise its listeners are then in the estate of `config`, with as many threads.
    pub(in crate::node) async fn greet(config: &mut Config) -> Result<Option<Self>> {
        let Some(channel) = Self::is_expected(config).then(Channel::from_stdin).flatten() else { return Ok(None) };
        // It may have been started through a link in `/proc`.
        let _ = rustix::thread::set_name(c"zctl");
        config.data_dir.check_format()?;
        channel.say(Word::Hello(true)).await?;
        let mut awake = Vec::new();
        loop {
            match channel.hear(&config.edge.estate).await.context("can't take the node's sockets")? {
                Word::Awake(loan) => awake.push(loan),
                Word::Offer(offer) => {
                    config.edge.threads = NonZeroUsize::new(offer.threads as usize).unwrap_or(config.edge.threads);
                    return Ok(Some(Self { channel: channel.into(), offer, awake }));
                }
                _ => {}
            }
        }
    }

    /// For before the edge takes traffic, so that no request waits for this process's agent.
    pub(in crate::node) fn open_gates(&self, lineage: &Lineage) {
        for Loan { instance, address } in &self.awake {
            address.parse().into_iter().for_each(|address| lineage.gates.get(*instance).open(address));
        }
    }

    /// For once `edge` takes traffic. An old process that dies has let go of everything too.
    pub(in crate::node) async fn await_release(self, lineage: &mut Lineage, edge: Arc<Edge>) -> Result<Succession> {
        let (channel, gates, estate) = (self.channel.clone(), lineage.gates.clone(), lineage.sockets.inherited.clone());
        channel.say(Word::Serving(true)).await?;
        let (tell, released) = oneshot::channel();
        lineage.predecessor = Some(tokio::spawn(async move {
            let (mut tell, mut lent) = (Some(tell), HashMap::new());
            while let Ok(word) = channel.hear(&estate).await {
                match word {
                    Word::Released(_) => drop(tell.take().map(|tell| tell.send(()))),
                    Word::Borrow(instance) => {
                        drop(lent.insert(instance, loans::lend(channel.clone(), &gates, instance)));
                    }
                    Word::GiveBack(instance) => drop(lent.remove(&instance)),
                    Word::QuicIsFree(_) => edge.take_quic(),
                    _ => {}
                }
            }
            edge.take_quic();
        }));
        let _ = released.await;
        Ok(Succession(self.channel, lineage.sockets.inherited.clone()))
    }
}

impl Succession {
    /// Leaves the sockets to the old process, which still has them.
    pub(in crate::node) async fn retreat(&self, edge: &Edge) {
        edge.yield_to_successor();
        let _ = tokio::time::timeout(RETREAT, edge.drain()).await;
    }

    pub(in crate::node) async fn complete(&self) {
        let (Self(channel, estate), pid) = (self, std::process::id());
        let _ = channel.say(Word::Done(pid)).await;
        estate.take_all("port ");
        let estate = estate.clone();
        tokio::spawn(async move {
            tokio::time::sleep(UNCLAIMED_AFTER).await;
            estate.clear();
        });
    }
}
