//! Fetches one commit of a repository, with the machine's `git`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::Url;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process_group, prlimit};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit};
use tokio::time::timeout;
use zarpa_proto::archive;
use zarpa_proto::v1::Build;

use crate::lead::Leader;
use crate::outbound;

pub(super) const FOLDER: &str = "checkouts";
const PATIENCE: Duration = Duration::from_secs(600);
/// Of what is fetched, and of what that unpacks to, with a block for each name.
const MAX_SIZE: u64 = 2 << 30;
const BLOCK: u64 = 4096;
const SETTINGS: [(&str, &str); 4] =
    [("fetch.unpackLimit", "1"), ("gc.auto", "0"), ("http.lowSpeedLimit", "1"), ("http.lowSpeedTime", "120")];
/// The first versions that take settings from the environment, and that can be kept to given addresses.
const VERSIONS: [[u32; 2]; 2] = [[2, 31], [2, 37]];
const RESOLVE: &str = "http.curloptResolve";

/// Removed when dropped.
pub(in crate::lead) struct Checkout {
    _directory: TempDir,
    /// One of each project at a time, so that a server that stalls holds no other project up.
    _turns: (OwnedMutexGuard<()>, Option<OwnedSemaphorePermit>),
    /// Has no link in it.
    pub(in crate::lead) root: PathBuf,
    pub(in crate::lead) commit: String,
}

impl Checkout {
    pub(super) fn directory(&self, path: &str) -> io::Result<PathBuf> {
        let real =
            self.root.join(path).canonicalize().map_err(|_| io::Error::other(format!("it has no directory {path}")))?;
        if real.starts_with(&self.root) { Ok(real) } else { Err(archive::outside(Path::new(path))) }
    }
}

pub(in crate::lead) fn is_same_repository(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|url| url.trim_end_matches('/').trim_end_matches(".git"));
    one.eq_ignore_ascii_case(other)
}

struct Git {
    directory: PathBuf,
    protocols: &'static str,
    /// They pass in the environment, where other users can't see a token.
    settings: Vec<(&'static str, String)>,
}

/// The process group of a git that has not been waited for. It is ended when this is dropped.
struct Helpers(Option<Pid>);

impl Drop for Helpers {
    fn drop(&mut self) {
        let _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

impl Git {
    fn spawn(&self, arguments: &[&str]) -> Result<(Child, Helpers), String> {
        let mut git = Command::new("git");
        git.args(arguments)
            .current_dir(&self.directory)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|it| ("PATH", it)));
        git.envs([("GIT_DIR", self.directory.join("git")), ("GIT_WORK_TREE", self.directory.join("tree"))]);
        git.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_TERMINAL_PROMPT", "0"), ("GIT_ALLOW_PROTOCOL", self.protocols)]);
        git.env("GIT_SSH_COMMAND", "ssh -o BatchMode=yes").env("GIT_CONFIG_COUNT", self.settings.len().to_string());
        for (index, (key, value)) in self.settings.iter().enumerate() {
            git.env(format!("GIT_CONFIG_KEY_{index}"), key).env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        let child = git
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn();
        let child = child.map_err(|error| format!("git can't be run ({error}): install it on each control node"))?;
        let helpers = Helpers(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
        if let Some(pid) = helpers.0 {
            let _ = prlimit(Some(pid), Resource::Fsize, Rlimit { current: Some(MAX_SIZE), maximum: Some(MAX_SIZE) });
        }
        Ok((child, helpers))
    }

    async fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let (mut child, mut helpers) = self.spawn(arguments)?;
        // A server may say any amount.
        let (mut stderr, mut said) = (child.stderr.take().ok_or("git has no stderr")?, Vec::new());
        let _ = tokio::io::copy(&mut tokio::io::AsyncReadExt::take(&mut stderr, BLOCK), &mut said).await;
        drop(stderr);
        let ran = child.wait_with_output().await.map_err(|error| error.to_string())?;
        helpers.0 = None;
        let said = String::from_utf8_lossy(&said);
        let complaint = said.lines().find_map(|line| line.strip_prefix("fatal: ")).unwrap_or(said.trim());
        ran.status.success().then(|| String::from_utf8_lossy(&ran.stdout).trim().to_owned()).ok_or(complaint.to_owned())
    }

    /// A small pack can unpack to any size, so that is added up first.
    async fn check_size(&self, commit: &str) -> Result<(), String> {
        let (mut child, _helpers) = self.spawn(&["ls-tree", "-r", "-t", "-l", commit])?;
        let (mut lines, mut size) = (BufReader::new(child.stdout.take().ok_or("git has no stdout")?).lines(), 0);
        while let Some(line) = lines.next_line().await.map_err(|error| error.to_string())? {
            size += BLOCK + line.split_whitespace().nth(3).and_then(|size| size.parse().ok()).unwrap_or(0);
            if size > MAX_SIZE {
                return Err("its files are over the limit of 2 GiB".to_owned());
            }
        }
        Ok(())
    }

    async fn check_out(&self, url: &str, name: &str) -> Result<String, String> {
        let (said, wanted) =
            (self.run(&["--version"]).await?, VERSIONS[usize::from(self.settings.iter().any(|it| it.0 == RESOLVE))]);
        if said.split([' ', '.']).filter_map(|it| it.parse::<u32>().ok()).lt(wanted) {
            return Err(format!("the leader has {said}, and needs {}.{} or later", wanted[0], wanted[1]));
        }
        self.run(&["init", "--quiet", "--template="]).await?;
        self.run(&["fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--", url, name]).await?;
        let commit = self.run(&["rev-parse", "--verify", "FETCH_HEAD^{commit}"]).await?;
        self.check_size(&commit).await?;
        self.run(&["checkout", "--quiet", "--force", "--detach", &commit]).await.map(|_| commit)
    }
}

impl Leader {
    /// A repository that the project has on GitHub is reached as that is: with its credential, and within its fence or not.
    pub(in crate::lead) async fn check_out(self: &Arc<Self>, project: &str, build: &Build) -> Result<Checkout, String> {
        let (state, name) = (self.state(), if build.r#ref.is_empty() { "HEAD" } else { &build.r#ref });
        let linked =
            state.repositories().find(|it| it.project == project && is_same_repository(&it.clone_url, &build.git));
        let (url, unfenced) = linked.map_or((&build.git, build.unfenced), |it| (&it.clone_url, it.unfenced));
        let turn = self.turns.take(&format!("checkout of {project}")).await;
        let _turns = (turn, self.builds.checkouts.clone().acquire_owned().await.ok());
        let fetch = async {
            let mut settings = Vec::from(SETTINGS.map(|(key, value)| (key, value.to_owned())));
            if !unfenced {
                settings.extend(self.fence_in(project, url).await?);
            }
            if let Some(repository) = linked
                && let Some(token) = self.github_token(repository).await?
            {
                let login = STANDARD.encode(format!("x-access-token:{token}"));
                settings.push(("http.extraHeader", format!("Authorization: Basic {login}")));
                settings.push(("http.followRedirects", "false".to_owned()));
            }
            let folder = self.control.config.directory.join(FOLDER);
            let make = || {
                std::fs::create_dir_all(&folder)?;
                let directory = tempfile::tempdir_in(folder.canonicalize()?)?;
                std::fs::create_dir(directory.path().join("tree")).map(|()| directory)
            };
            let directory = make().map_err(|error| error.to_string())?;
            let protocols = if unfenced { "https:http:ssh:file" } else { "https:http" };
            let commit = Git { directory: directory.path().into(), protocols, settings }.check_out(url, name).await?;
            Ok(Checkout { root: directory.path().join("tree"), _directory: directory, _turns, commit })
        };
        let fetched = timeout(PATIENCE, fetch).await.unwrap_or_else(|_| Err("it took over 10 minutes".to_owned()));
        fetched.map_err(|why| format!("{name} of {url} can't be fetched: {why}"))
    }

    /// The settings that keep git to the addresses which the project may reach.
    async fn fence_in(&self, project: &str, text: &str) -> Result<[(&'static str, String); 2], String> {
        // In any other spelling, git might read another host out of it.
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && url.as_str() == text);
        let url =
            url.ok_or("only an admin of the cluster may name a repository other than by a plain https or http URL")?;
        let addresses = outbound::locate(&self.control, &url, Some(project)).await?;
        let ips: Vec<_> =
            addresses.iter().filter_map(|it| Some(it.to_string().rsplit_once(':')?.0.to_owned())).collect();
        let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        Ok([(RESOLVE, format!("{host}:{port}:{}", ips.join(","))), ("http.followRedirects", "false".to_owned())])
    }
}
