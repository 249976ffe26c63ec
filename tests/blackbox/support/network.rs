//! Hosts in network namespaces, on a bridge that the test is on too.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::namespace::{Namespace, run};

/// Taken down when dropped.
pub(crate) struct Network {
    /// The bridge has a namespace of its own, out of reach of the machine's firewall.
    pub(crate) hub: Namespace,
    /// The first three numbers of its addresses, in the range set aside for benchmarks.
    subnet: String,
    pub(crate) hosts: Vec<Namespace>,
}

/// Differs between the networks and clusters of this run, and most likely from those of another.
pub(crate) fn next_number() -> u16 {
    static MADE: AtomicU16 = AtomicU16::new(0);
    (std::process::id() as u16).wrapping_mul(37).wrapping_add(MADE.fetch_add(1, Relaxed))
}

impl Network {
    /// `None`, and says so, without the right to make one. In CI that is a failure.
    pub(crate) fn new() -> Option<Self> {
        let number = next_number();
        let hub = Namespace::new(format!("zt{number:x}")).map_err(|error| super::skip("root", error)).ok()?;
        let network =
            Self { hub, subnet: format!("198.{}.{}", 18 + (number >> 8 & 1), number & 255), hosts: Vec::new() };
        let name = &network.hub.name;
        run(&format!("ip link add {name} up type veth peer name outside netns {name}")).unwrap();
        network.hub.run("ip link add hub up type bridge \n ip link set outside master hub up").unwrap();
        run(&format!("ip address add {}/24 dev {name}", network.own_address())).unwrap();
        Some(network)
    }

    /// The first host has number 1.
    pub(crate) fn address(&self, number: usize) -> String {
        format!("{}.{number}", self.subnet)
    }

    /// Returns it with its address. Its device is `eth0`, and the hub's end of that is `portNUMBER`.
    pub(crate) fn add_host(&mut self) -> (&Namespace, String) {
        let number = self.hosts.len() + 1;
        let (host, address) = (Namespace::new(format!("{}-{number}", self.hub.name)).unwrap(), self.address(number));
        host.wire("eth0", &self.hub, &format!("port{number}")).unwrap();
        self.hub.run(&format!("ip link set port{number} master hub")).unwrap();
        host.run(&format!("ip address add {address}/24 dev eth0")).unwrap();
        (self.hosts.push_mut(host), address)
    }

    pub(crate) fn own_address(&self) -> String {
        self.address(254)
    }

    /// Cuts a host off from the others, or joins it up again. The test can reach it throughout.
    pub(super) fn set_cut(&self, index: usize, cut: bool) {
        for other in (1..=self.hosts.len()).filter(|&other| other != index + 1) {
            let verb = if cut { "add" } else { "del" };
            self.hosts[index].run(&format!("ip route {verb} blackhole {}", self.address(other))).unwrap();
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = run(&format!("ip link del {}", self.hub.name));
    }
}
