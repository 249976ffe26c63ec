//! Hosts in network namespaces, on a bridge that the test is on too.

use std::process::Command;

/// Taken down when dropped.
pub(super) struct Network {
    name: String,
    /// The first three numbers of its addresses, in the range set aside for benchmarks.
    subnet: String,
    hosts: usize,
}

fn try_ip(arguments: &str) -> Result<(), String> {
    let ran = Command::new("ip").args(arguments.split(' ')).output().map_err(|error| format!("ip: {error}"))?;
    if ran.status.success() { Ok(()) } else { Err(format!("ip {arguments}: {}", String::from_utf8_lossy(&ran.stderr))) }
}

fn ip(arguments: &str) {
    try_ip(arguments).unwrap();
}

impl Network {
    /// `None`, and says so, without the right to make one. In CI that is a failure.
    pub(super) fn new(number: u16) -> Option<Self> {
        let name = format!("zt{number:x}");
        if let Err(error) = try_ip(&format!("netns add {name}")) {
            assert!(std::env::var_os("CI").is_none(), "this test needs root: {error}");
            // Not `eprintln!`, which the harness hides for a test that passes.
            let said = format!("SKIPPED, for lack of root: {}\n", std::thread::current().name().unwrap_or_default());
            std::io::Write::write_all(&mut std::io::stderr(), said.as_bytes()).unwrap();
            return None;
        }
        let network = Self { name, subnet: format!("198.{}.{}", 18 + (number >> 8 & 1), number & 255), hosts: 0 };
        // The bridge has a namespace of its own, out of reach of the machine's firewall.
        let Self { name, subnet, .. } = &network;
        ip(&format!("-n {name} link add hub up type bridge"));
        ip(&format!("link add {name} up type veth peer name outside netns {name}"));
        ip(&format!("-n {name} link set outside master hub up"));
        ip(&format!("address add {subnet}.254/24 dev {name}"));
        Some(network)
    }

    /// Returns its namespace and its address.
    pub(super) fn add_host(&mut self) -> (String, String) {
        self.hosts += 1;
        let (host, address) = (format!("{}-{}", self.name, self.hosts), format!("{}.{}", self.subnet, self.hosts));
        ip(&format!("netns add {host}"));
        ip(&format!("-n {} link add {host} type veth peer name eth0 netns {host}", self.name));
        ip(&format!("-n {} link set {host} master hub up", self.name));
        for step in ["link set lo up", "link set eth0 up", &format!("address add {address}/24 dev eth0")] {
            ip(&format!("-n {host} {step}"));
        }
        (host, address)
    }

    pub(super) fn own_address(&self) -> String {
        format!("{}.254", self.subnet)
    }

    /// Cuts a host off from the others, or joins it up again. The test can reach it throughout.
    pub(super) fn set_cut(&self, index: usize, cut: bool) {
        for other in (1..=self.hosts).filter(|&other| other != index + 1) {
            let verb = if cut { "add" } else { "del" };
            ip(&format!("-n {}-{} route {verb} blackhole {}.{other}", self.name, index + 1, self.subnet));
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for host in 1..=self.hosts {
            let _ = try_ip(&format!("netns del {}-{host}", self.name));
        }
        let _ = try_ip(&format!("link del {}", self.name));
        let _ = try_ip(&format!("netns del {}", self.name));
    }
}
