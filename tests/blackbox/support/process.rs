//! Processes other than a node.

use tokio::process::Command;

/// One of the scripts in `tests/clients`.
pub(crate) fn python(script: &str) -> Command {
    let root = env!("CARGO_MANIFEST_DIR");
    let mut command = Command::new(format!("{root}/target/venv/bin/python"));
    command.arg(format!("{root}/tests/clients/{script}")).env("no_proxy", "*").kill_on_drop(true);
    command
}

/// A script that drives Chromium, which would abort its requests whenever it heard of another test's new interface.
pub(crate) fn browser(script: &str) -> Command {
    let (mut command, inner) = (python("without.py"), python(script));
    command.arg("netlink").arg(inner.as_std().get_program()).args(inner.as_std().get_args());
    command
}

/// One that has exited and not been waited for is not.
pub(crate) fn is_alive(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}
