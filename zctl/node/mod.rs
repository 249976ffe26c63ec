//! The wiring of a node: an edge, an agent, a mesh, a control plane, and the sockets that they are reached by.

mod admin;
pub(crate) mod checkup;
mod config;
mod handover;
mod listen;
mod local;
mod mesh;
mod signals;
mod start;
mod upgrade;
mod watch;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use sd_notify::NotifyState;
use tokio::runtime::Runtime;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use zarpa_control::Control;
use zarpa_edge::AccessLog;

pub(crate) use self::config::{AppsConfig, ClusterConfig, Config};
use self::handover::{Lineage, Passage, Predecessor};
use self::local::Local;
pub(crate) use self::mesh::MeshConfig;
pub(crate) use self::signals::Signals;
use self::signals::Wish;
pub(crate) use self::watch::WatchedFile;
use crate::data_dir::Claim;

pub(crate) struct Node {
    pub(crate) control: Arc<Control>,
    /// As bound, by flag.
    pub(crate) addresses: BTreeMap<&'static str, SocketAddr>,
    local: Local,
    threads: ControlThreads,
    lineage: Lineage,
    /// Absent once it has passed to a successor.
    claim: Option<Claim>,
}

/// The control plane's runtime, apart from the edge's. A handover shuts it down; otherwise it ends with the process.
struct ControlThreads(Option<Runtime>);

impl Drop for ControlThreads {
    fn drop(&mut self) {
        std::mem::forget(self.0.take());
    }
}

impl Node {
    /// A node that has served before serves again from its own files, without waiting for any other.
    pub(crate) async fn start(config: Config, signals: &mut Signals) -> Result<Self> {
        // A successor answers its signals once it is the node.
        let may_stop = !Predecessor::is_expected(&config);
        tokio::select! {
            node = start::start(config) => node,
            () = signals.stop(), if may_stop => bail!("told to stop before the node was serving"),
        }
    }

    /// Serves until it is told to stop or has a successor, then drains. Being told to stop again ends the drain.
    pub(crate) async fn run(mut self, mut signals: Signals) -> Result<()> {
        let local = self.local.clone();
        let successor = loop {
            let (staged, failure) = tokio::select! {
                wish = next_wish(&local, &mut signals) => if wish == Wish::Stop { break None } else { (None, None) },
                Some(staged) = local.upgrades.next() => (Some(staged.file), Some(staged.failure)),
            };
            let introduced = tokio::select! {
                introduced = self.introduce_successor(staged) => introduced,
                () = told_to_stop(&local, &mut signals) => break None,
            };
            match introduced {
                Ok(successor) => break Some(successor),
                Err(error) => {
                    tracing::error!("the handover has failed, and this process carries on: {error:#}");
                    let _ = failure.map(|failure| failure.send(format!("{error:#}")));
                }
            }
        };
        let passage = Cell::new(if successor.is_some() { Passage::UnderWay } else { Passage::Over });
        let cut_short = async {
            told_to_stop(&local, &mut signals).await;
            if passage.replace(Passage::ToBeStopped) == Passage::UnderWay {
                tracing::info!("the node will stop once the handover is over");
                told_to_stop(&local, &mut signals).await;
            }
        };
        let stopped = async {
            match successor {
                Some(successor) => self.hand_over(successor, &passage).await,
                None => self.stop().await,
            }
        };
        tokio::select! {
            () = stopped => tracing::info!("stopped"),
            () = cut_short => tracing::warn!("stopped without finishing the drain"),
        }
        Ok(())
    }

    async fn stop(&mut self) {
        tracing::info!("draining");
        let _ = sd_notify::notify(&[NotifyState::Stopping]);
        self.lineage.sockets.copies.clear();
        tokio::join!(self.control.hand_over(), self.local.edge.drain(), self.lineage.outlast_predecessor());
        self.local.agent.stop().await;
        if let Some(wired) = &self.local.mesh {
            wired.mesh.stop().await;
        }
    }
}

/// To stop, or to hand over.
async fn next_wish(local: &Local, signals: &mut Signals) -> Wish {
    loop {
        match signals.next().await {
            Wish::ReopenLog => local.edge.access_log().into_iter().for_each(AccessLog::reopen),
            wish => return wish,
        }
    }
}

async fn told_to_stop(local: &Local, signals: &mut Signals) {
    while next_wish(local, signals).await != Wish::Stop {
        tracing::warn!("SIGUSR2 is ignored: this process is on its way out already");
    }
}

/// Libraries stay silent: what they have to say reaches us as errors.
pub(crate) fn log_to_stderr(level: LevelFilter) {
    let colour = anstream::AutoStream::choice(&std::io::stderr()) != anstream::ColorChoice::Never;
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(colour).with_target(false);
    let ours = Targets::new().with_target("zctl", level).with_target("zarpa", level);
    tracing_subscriber::registry().with(format.log_internal_errors(false)).with(ours).init();
}
