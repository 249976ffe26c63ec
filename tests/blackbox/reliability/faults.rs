//! Five nodes in network namespaces, each on a small disk, and what can be done to them.

use std::fs;

use rustix::process::Signal;

use crate::support::namespace::run;
use crate::support::{Cluster, Network, Node, SmallDisk};

pub(super) const NODES: usize = 5;
pub(super) const VOTERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Kill,
    Restart,
    Freeze,
    Cut,
    /// It reaches the other nodes, which can't reach it.
    Deaf,
    /// The other way round.
    Mute,
    FullDisk,
}

impl Fault {
    pub(super) const ALL: [Self; 7] =
        [Self::Kill, Self::Restart, Self::Freeze, Self::Cut, Self::Deaf, Self::Mute, Self::FullDisk];

    /// Under any other, the node is still a healthy edge.
    pub(super) fn stops_the_edge(self) -> bool {
        matches!(self, Self::Kill | Self::Restart | Self::Freeze)
    }
}

pub(super) struct Range {
    /// Unmounted first, so that the nodes' directories can go.
    disks: Vec<SmallDisk>,
    pub(super) cluster: Cluster,
}

impl Range {
    /// `None` if the test has to be skipped.
    pub(super) async fn start(has_mesh: bool) -> Option<Self> {
        let mesh = if has_mesh { ":51820" } else { "off" };
        let cluster = Cluster::new(
            Some(Network::new()?),
            &format!("--allow-commands --drain-timeout 1s --dead-after 5s --mesh {mesh}"),
        );
        let mut range = Self { disks: Vec::new(), cluster };
        for index in 0..NODES {
            let join = match index {
                0 => String::new(),
                1..VOTERS => format!("--join {}", range.cluster.token("--role control").await),
                _ => format!("--join {}", range.cluster.token("--role worker").await),
            };
            let mut node = range.cluster.prepare(&join);
            range.disks.push(SmallDisk::mount(node.path("data")));
            node.launch().await;
            range.cluster.nodes.push(node);
        }
        range.cluster.voters_become(0, VOTERS).await;
        Some(range)
    }

    fn nft(&self, index: usize, command: &str) {
        let namespace = self.cluster.nodes[index].namespace.as_ref().unwrap();
        run(&format!("nsenter --net=/run/netns/{namespace} nft {command}")).unwrap();
    }

    pub(super) fn begin(&mut self, index: usize, fault: Fault) {
        match fault {
            Fault::Kill => self.cluster.nodes[index].kill(),
            Fault::Restart => self.cluster.nodes[index].signal(Signal::TERM),
            Fault::Freeze => self.cluster.nodes[index].signal(Signal::STOP),
            Fault::Cut => self.cluster.set_cut(index, true),
            Fault::Deaf | Fault::Mute => {
                let (hook, side) = if fault == Fault::Deaf { ("input", "iif") } else { ("output", "oif") };
                let chain = format!(
                    "chain own {{ type filter hook {hook} priority 0; {side} eth0 th dport {{ 17443, 51820 }} drop; }}"
                );
                self.nft(index, &format!("table ip fault {{ {chain}; }}"));
            }
            Fault::FullDisk => {
                drop(fs::write(self.disks[index].0.join("filler"), vec![1; SmallDisk::SIZE]).unwrap_err());
            }
        }
    }

    pub(super) async fn end(&mut self, index: usize, fault: Fault) {
        let node = &mut self.cluster.nodes[index];
        match fault {
            Fault::Kill => node.launch().await,
            Fault::Restart => {
                assert!(node.exited().await.success());
                node.launch().await;
            }
            Fault::Freeze => node.signal(Signal::CONT),
            Fault::Cut => self.cluster.set_cut(index, false),
            Fault::Deaf | Fault::Mute => self.nft(index, "delete table ip fault"),
            Fault::FullDisk => fs::remove_file(self.disks[index].0.join("filler")).unwrap(),
        }
    }
}

impl Drop for Range {
    /// So that they end the processes that they have started.
    fn drop(&mut self) {
        self.cluster.nodes.iter_mut().for_each(Node::stop);
    }
}
