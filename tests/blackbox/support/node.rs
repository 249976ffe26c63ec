//! A real `zctl serve`, and the commands that talk to it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::Command;

use super::client::connect;
use super::{Client, Protocol, Reply, assert_contains, eventually, get, is_alive};

const BINARY: &str = env!("CARGO_BIN_EXE_zctl");

/// Every listener is on loopback or off. A test's own flags take precedence over these.
const DEFAULTS: [(&str, &str); 8] = [
    ("ZARPA_NAME", "n1"),
    ("ZARPA_HTTP", "127.0.0.1:0"),
    ("ZARPA_HTTPS", "127.0.0.1:0"),
    ("ZARPA_METRICS", "127.0.0.1:0"),
    ("ZARPA_API", "off"),
    ("ZARPA_MESH", "off"),
    ("ZARPA_DOCKER", "off"),
    ("ZARPA_THREADS", "2"),
];

/// Killed when dropped, and then its log must hold no panic.
pub(crate) struct Node {
    process: Option<Child>,
    pub(crate) flags: Vec<String>,
    /// Further variables for `serve`.
    pub(crate) environment: Vec<(&'static str, PathBuf)>,
    /// The network namespace that it serves in.
    pub(crate) namespace: Option<String>,
    /// What `serve` is run through, such as `taskset 1`.
    pub(crate) launcher: String,
    /// The path that `serve` is started by.
    pub(crate) binary: PathBuf,
    /// The processes that it has handed over to, in order.
    successors: Vec<u32>,
    status: Value,
    is_remote: bool,
    /// The working directory of the node and of its commands.
    directory: TempDir,
}

/// A command that has ended.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

pub(crate) fn zctl() -> Command {
    let mut command = Command::new(BINARY);
    // `ZARPA_IO=epoll make test` runs all tests on the other back end.
    command.env_clear().envs(DEFAULTS).envs(std::env::var_os("ZARPA_IO").map(|io| ("ZARPA_IO", io)));
    command
}

pub(crate) async fn run(command: &mut Command) -> Ran {
    run_with(command, Stdio::null()).await
}

pub(crate) async fn run_on(command: &mut Command, input: impl AsRef<[u8]>) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    run_with(command, File::open(&file).unwrap().into()).await
}

async fn run_with(command: &mut Command, input: Stdio) -> Ran {
    let ended = tokio::time::timeout(4 * super::PATIENCE, command.stdin(input).kill_on_drop(true).output()).await;
    let ended = ended
        .expect("the command to end")
        .unwrap_or_else(|error| panic!("{command:?}: {error}; `make test` installs it"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: ended.status.code(), stdout: text(&ended.stdout), stderr: text(&ended.stderr) }
}

impl Ran {
    #[track_caller]
    pub(crate) fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.succeeded()).unwrap()
    }

    /// Exit status 1, and each of `parts` on stderr, after whatever progress it has shown.
    #[track_caller]
    pub(crate) fn failed(self, parts: &[&str]) {
        assert_eq!(self.code, Some(1), "{self:?}");
        parts.iter().for_each(|part| assert_contains(&self.stderr, part));
    }

    /// Exit status 1, and one line on stderr that holds each of `parts`.
    #[track_caller]
    pub(crate) fn refused(self, parts: &[&str]) {
        assert_eq!((self.code, self.stderr.lines().count()), (Some(1), 1), "{self:?}");
        parts.iter().for_each(|part| assert_contains(&self.stderr, part));
    }
}

impl Node {
    /// One that has not been started.
    pub(crate) fn new(flags: &str) -> Self {
        let flags = flags.split_whitespace().map(str::to_owned).collect();
        Self {
            process: None,
            flags,
            environment: Vec::new(),
            namespace: None,
            launcher: String::new(),
            binary: BINARY.into(),
            successors: Vec::new(),
            status: Value::Null,
            is_remote: false,
            directory: tempfile::tempdir().unwrap(),
        }
    }

    /// Its commands go where its last login says.
    pub(crate) fn remote() -> Self {
        let mut laptop = Self::new("");
        laptop.is_remote = true;
        laptop
    }

    pub(crate) async fn start(flags: &str) -> Self {
        let mut node = Self::new(flags);
        node.launch().await;
        node
    }

    pub(crate) async fn serving(manifest: &str) -> Self {
        let node = Self::start("").await;
        node.apply(manifest).await;
        node
    }

    /// Starts it, or starts it again, and waits until it serves.
    pub(crate) async fn launch(&mut self) {
        let log = File::options().create(true).append(true).open(self.path("node.log")).unwrap();
        let enter = self.namespace.as_ref().map(|name| format!("nsenter --net=/run/netns/{name}")).unwrap_or_default();
        let before = enter.split_whitespace().chain(self.launcher.split_whitespace());
        let words: Vec<_> = before.map(OsStr::new).chain([self.binary.as_os_str(), OsStr::new("serve")]).collect();
        let (mut command, plain) = (std::process::Command::new(words[0]), self.command("").into_std());
        command.args(&words[1..]).current_dir(self.directory.path());
        if words.len() == 2 {
            command.env_clear();
        }
        command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.args(&self.flags).envs(self.environment.clone()).stdout(Stdio::piped()).stderr(log);
        self.process = Some(command.spawn().unwrap());
        let status = async || {
            assert_eq!(self.process.as_mut().unwrap().try_wait().unwrap(), None, "the node has exited");
            self.zctl("status --json").await
        };
        self.status = eventually(status, |ran| ran.code == Some(0)).await.json();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.path("node.log")).unwrap_or_default()
    }

    pub(crate) async fn logs(&self, part: &str) {
        eventually(async || self.log(), |log| log.contains(part)).await;
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = zctl();
        command
            .current_dir(self.directory.path())
            .env("ZARPA_DATA_DIR", self.path("data"))
            .env("HOME", self.path("home"))
            .args(arguments.split_whitespace());
        if self.is_remote {
            command.env_remove("ZARPA_DATA_DIR").env("ZARPA_CONTEXT", "test");
        }
        command
    }

    pub(crate) async fn zctl(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments)).await
    }

    /// With `input` on standard input.
    pub(crate) async fn feed(&self, arguments: &str, input: impl AsRef<[u8]>) -> Ran {
        run_on(&mut self.command(arguments), input).await
    }

    pub(crate) async fn listed(&self, command: &str) -> Vec<Value> {
        serde_json::from_value(self.zctl(&format!("{command} --json")).await.json()).unwrap()
    }

    pub(crate) async fn try_apply(&self, manifest: &str, flags: &str) -> Ran {
        self.write("zarpa.toml", manifest);
        self.zctl(&format!("apply -f zarpa.toml {flags}")).await
    }

    pub(crate) async fn apply(&self, manifest: &str) {
        self.try_apply(manifest, "--prune").await.succeeded();
    }

    pub(crate) async fn ca(&self) -> String {
        self.zctl("ca").await.succeeded()
    }

    /// Where the listener of a flag is bound.
    pub(crate) fn address(&self, flag: &str) -> SocketAddr {
        self.status["listeners"][flag].as_str().unwrap().parse().unwrap()
    }

    pub(crate) async fn client(&self, protocol: Protocol) -> Client {
        self.dial("http", protocol).await
    }

    /// From its own host.
    async fn dial(&self, flag: &str, protocol: Protocol) -> Client {
        match &self.namespace {
            Some(namespace) => Client::over(Box::new(connect(namespace, self.address(flag))), protocol).await,
            None => Client::plain(self.address(flag), protocol).await,
        }
    }

    /// Trusts the cluster CA.
    pub(crate) async fn secure_client(&self, protocol: Protocol, name: &str) -> Client {
        Client::secure(self.address("https"), protocol, name, &self.ca().await).await.unwrap()
    }

    /// A machine with no node, whose commands go to this one's API port.
    pub(crate) async fn laptop(&self, token: &str) -> Self {
        let laptop = Self::remote();
        laptop.zctl(&format!("login --server {} --token {token}", self.address("api"))).await.succeeded();
        laptop
    }

    /// A GET of `HOST[/PATH]`, over plain HTTP/1.1 on a new connection.
    pub(crate) async fn get(&self, place: &str) -> Reply {
        let (host, path) = place.split_once('/').unwrap_or((place, ""));
        self.client(Protocol::H1).await.fetch(get(host, &format!("/{path}"))).await
    }

    pub(crate) async fn admin(&self, path: &str) -> Reply {
        self.dial("metrics", Protocol::H1).await.fetch(get("localhost", path)).await
    }

    /// The sum of the samples whose name and labels start with `series`.
    pub(crate) async fn metric(&self, series: &str) -> f64 {
        let page = self.admin("/metrics").await.body;
        page.lines()
            .filter(|line| line.starts_with(series))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }

    pub(crate) async fn metric_becomes(&self, series: &str, wanted: u32) {
        eventually(async || (series, self.metric(series).await), |(_, value)| *value == f64::from(wanted)).await;
    }

    pub(crate) fn pid(&self) -> u32 {
        self.successors.last().copied().unwrap_or_else(|| self.process.as_ref().unwrap().id())
    }

    /// Returns the process id of the old one, once another is the node.
    pub(crate) async fn hand_over(&mut self) -> u32 {
        let old = self.pid();
        self.signal(Signal::USR2);
        self.find_successor().await;
        old
    }

    pub(crate) async fn find_successor(&mut self) {
        let (old, file) = (self.pid(), self.path("data/zctl.pid"));
        let read = async || fs::read_to_string(&file).unwrap().trim().parse().unwrap();
        self.successors.push(eventually(read, |pid| *pid != old).await);
    }

    /// Whether any file in its data directory, or its log, holds `text`.
    pub(crate) async fn has_stored(&self, text: &str) -> bool {
        let mut grep = Command::new("grep");
        run(grep.args(["-rqsF", "-D", "skip", "--", text]).args([self.path("data"), self.path("node.log")])).await.code
            == Some(0)
    }

    /// Those of its successors that still run. They are not our children, so an id may have been given anew.
    fn living_successors(&self) -> impl Iterator<Item = Pid> {
        let is_ours = |pid: &&u32| {
            is_alive(**pid) && fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|it| it == self.directory.path())
        };
        self.successors.iter().filter(is_ours).filter_map(|pid| Pid::from_raw(pid.cast_signed()))
    }

    fn end_successors(&mut self, signal: Signal) {
        self.living_successors().for_each(|pid| _ = kill_process(pid, signal));
        while self.living_successors().next().is_some() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        self.successors.clear();
    }

    /// The most memory that it has held, in MiB.
    pub(crate) fn peak_memory(&self) -> u64 {
        self.kib("VmHWM:") >> 10
    }

    /// What it holds now that no file backs, in MiB.
    pub(crate) fn memory(&self) -> u64 {
        self.kib("RssAnon:") >> 10
    }

    fn kib(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok()).unwrap()
    }

    pub(crate) fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// Waits for a tenth of a second in which it uses no CPU, which a busy loop never gives.
    pub(crate) async fn comes_to_rest(&self) {
        let ticks = || {
            let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
            stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>()
        };
        let used = async || {
            let before = ticks();
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            ticks() - before
        };
        eventually(used, |&ticks| ticks == 0).await;
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid().cast_signed()).unwrap(), signal).unwrap();
    }

    pub(crate) async fn exited(&mut self) -> ExitStatus {
        eventually(async || self.process.as_mut().unwrap().try_wait().unwrap(), Option::is_some).await.unwrap()
    }

    /// With SIGTERM, so that it ends the processes that it has started.
    pub(crate) fn stop(&mut self) {
        self.end_successors(Signal::TERM);
        if let Some(mut process) = self.process.take() {
            for signal in [Signal::TERM, Signal::CONT] {
                let _ = kill_process(Pid::from_child(&process), signal);
            }
            process.wait().unwrap();
        }
    }

    /// With SIGKILL.
    pub(crate) fn kill(&mut self) {
        self.end_successors(Signal::KILL);
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            #[allow(clippy::print_stderr)]
            {
                eprintln!("--- the node's log ---\n{}", self.log());
            }
        } else {
            assert!(!self.log().contains("panicked"), "{}", self.log());
        }
    }
}
