//! Where a node is on the mesh.

use std::net::{Ipv4Addr, SocketAddr};

use ipnet::Ipv4Net;

use crate::v1::{Cluster, Node};

/// Just below the default of `--app-subnets`, and clear of those of Docker, Kubernetes and Tailscale.
const DEFAULT_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 207, 0, 0), 16);

impl Cluster {
    pub fn mesh_net(&self) -> Ipv4Net {
        self.mesh_range.parse().unwrap_or(DEFAULT_RANGE)
    }
}

impl Node {
    /// The address that is kept for it, whether or not its mesh is up.
    pub fn mesh_ip(&self, range: Ipv4Net) -> Option<Ipv4Addr> {
        let ip = Ipv4Addr::from_bits(range.network().to_bits().checked_add(self.mesh.as_ref()?.number)?);
        (ip < range.broadcast()).then_some(ip)
    }

    /// `None` unless its mesh is up.
    pub fn mesh_port(&self) -> Option<u16> {
        u16::try_from(self.mesh.as_ref()?.port).ok().filter(|port| *port > 0)
    }

    /// Where the nodes that are on the mesh reach its gateway, if it is on it too.
    pub fn mesh_gateway(&self, range: Ipv4Net) -> Option<SocketAddr> {
        Some((self.mesh_ip(range)?, self.mesh_port()?).into())
    }
}
