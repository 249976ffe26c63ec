//! Openings in a host's firewall, such as ufw's, for traffic that is the node's own.
//!
//! A table of our own can't accept what another drops. So these go where the engine's rules go, through `iptables`.

use std::process::{Command, Stdio};

/// A rule at the head of `INPUT`, for as long as this lives.
pub struct Opening(String);

impl Opening {
    /// `None` where `INPUT` does not drop by default. It blocks. `matching` is in the words of `iptables`.
    pub fn new(matching: &str) -> Option<Self> {
        iptables("-S INPUT").filter(|rules| rules.starts_with(b"-P INPUT DROP"))?;
        let rule = format!("INPUT {matching} -m comment --comment zarpa -j ACCEPT");
        // A process that was killed has left its rule.
        iptables(&format!("-C {rule}")).or_else(|| iptables(&format!("-I {rule}"))).map(|_| Self(rule))
    }

    /// Leaves the rule to a successor, which finds it.
    pub fn leave(self) {
        std::mem::forget(self);
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        iptables(&format!("-D {}", self.0));
    }
}

fn iptables(arguments: &str) -> Option<Vec<u8>> {
    let mut command = Command::new("iptables");
    command.env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin").args(["-w", "2"]).args(arguments.split(' '));
    command.stdin(Stdio::null()).output().ok().filter(|ran| ran.status.success()).map(|ran| ran.stdout)
}
