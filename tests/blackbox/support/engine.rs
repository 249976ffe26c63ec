//! A Docker engine of a node's own, in that node's network namespace.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::OnceLock;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{Node, eventually, images, skip};

/// Stopped when dropped, with all its containers.
pub(crate) struct Engine {
    daemon: Child,
    directory: TempDir,
}

impl Engine {
    /// Restarts the node with it. `None` if the test has to be skipped.
    pub(crate) async fn give_to(node: &mut Node) -> Option<Self> {
        images::run(Command::new("dockerd").arg("--version")).map_err(|error| skip("dockerd", error)).ok()?;
        let (directory, namespace) = (tempfile::tempdir().unwrap(), node.namespace.as_ref().unwrap());
        let (root, log) = (directory.path().display(), File::create(directory.path().join("log")).unwrap());
        fs::write(directory.path().join("config"), "{}").unwrap();
        let arguments = format!(
            "--net=/run/netns/{namespace} dockerd --config-file {root}/config --data-root {root}/data --exec-root {root}/run \
             --pidfile {root}/pid -H unix://{root}/socket --containerd-namespace {namespace} --iptables=false --bridge none"
        );
        let daemon = Command::new("nsenter")
            .args(arguments.split_whitespace())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        let engine = Self { daemon: daemon.unwrap(), directory };
        let answer = async || {
            images::run(engine.command().arg("version"))
                .map_err(|_| fs::read_to_string(engine.directory.path().join("log")))
        };
        let _ = eventually(answer, Result::is_ok).await;
        node.stop();
        node.flags.extend(["--docker".to_owned(), engine.url(), "--drain-timeout=1s".to_owned()]);
        node.launch().await;
        Some(engine)
    }

    fn url(&self) -> String {
        format!("unix://{}/socket", self.directory.path().display())
    }

    pub(crate) fn command(&self) -> Command {
        let mut docker = Command::new("docker");
        docker.env("DOCKER_HOST", self.url());
        docker
    }

    /// The lines that a command prints.
    pub(crate) fn list(&self, arguments: &str) -> Vec<String> {
        images::run(self.command().args(arguments.split_whitespace())).unwrap().lines().map(str::to_owned).collect()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let containers = images::run(self.command().args(["ps", "-aq"])).unwrap_or_default();
        let _ = self.command().args(["rm", "-f"]).args(containers.lines()).output();
        let _ = kill_process(Pid::from_child(&self.daemon), Signal::TERM);
        let _ = self.daemon.wait();
        let mounts = fs::read_to_string("/proc/mounts").unwrap_or_default();
        for point in mounts.lines().rev().filter_map(|line| line.split(' ').nth(1)) {
            if PathBuf::from(point).starts_with(self.directory.path()) {
                let _ = Command::new("umount").args(["-l", point]).status();
            }
        }
    }
}

/// Gives an engine an image of this machine's PostgreSQL, with a shell and with this label.
pub(crate) fn import_postgres(mut docker: Command, name: &str, label: &str) {
    static ARCHIVE: OnceLock<PathBuf> = OnceLock::new();
    let archive = ARCHIVE.get_or_init(|| {
        // Apart, since another run of the tests may be at it too.
        let (apart, kept) = (
            tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
            concat!(env!("CARGO_TARGET_TMPDIR"), "/postgres.tar"),
        );
        images::run(
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/apps/postgres")).arg(apart.path().join("made")),
        )
        .unwrap();
        fs::rename(apart.path().join("made"), kept).unwrap();
        kept.into()
    });
    let changes = [r#"CMD ["/start"]"#, "USER postgres", "ENV PATH=/usr/local/bin:/bin", &format!("LABEL {label}")];
    images::run(docker.arg("import").args(changes.map(|change| format!("--change={change}"))).arg(archive).arg(name))
        .unwrap();
}
