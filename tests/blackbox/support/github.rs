//! A git repository, a mock of GitHub that serves it, and webhooks as GitHub documents them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use aws_lc_rs::hmac;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Child;
use zarpa_proto::certificate::hex;

use super::{Node, eventually, images, python, rest};

const SECRET: &str = "what only GitHub and the cluster know";

pub(crate) struct Repository(TempDir);

impl Repository {
    pub(crate) fn new() -> Self {
        let repository = Self(tempfile::tempdir().unwrap());
        repository.git("init -b main");
        repository
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn git(&self, arguments: &str) -> String {
        let own = "-c user.name=tests -c user.email=tests@localhost -c commit.gpgsign=false".split(' ');
        images::run(Command::new("git").current_dir(self.path()).args(own).args(arguments.split_whitespace())).unwrap()
    }

    /// Whatever is in its directory, with these files. Returns the commit.
    pub(crate) fn commit(&self, files: &[(&str, &str)]) -> String {
        files.iter().for_each(|(name, content)| fs::write(self.path().join(name), content).unwrap());
        self.git("add -A");
        self.git("commit --allow-empty -m change");
        self.git("rev-parse HEAD")
    }
}

/// Has the private repository acme/shop.
pub(crate) struct GitHub {
    pub(crate) repository: Repository,
    /// What `github add` needs to know of it, but for a credential.
    flags: String,
    project: &'static str,
    directory: TempDir,
    _process: Child,
}

impl GitHub {
    pub(crate) async fn start(ip: &str, project: &'static str) -> Self {
        let (repository, directory) = (Repository::new(), tempfile::tempdir().unwrap());
        let [said, secret, token] = ["said", "secret", "token"].map(|name| directory.path().join(name));
        fs::write(&secret, SECRET).and_then(|()| fs::write(token, "personal\n")).unwrap();
        let mut mock = python("github.py");
        mock.arg(ip).arg(repository.path().join(".git")).arg(directory.path().join("app.pub"));
        let process = mock.stdout(File::create(&said).unwrap()).spawn().unwrap();
        let port = eventually(async || fs::read_to_string(&said).unwrap(), |said| said.ends_with('\n')).await;
        let (site, secret) = (format!("http://{ip}:{}", port.trim()), secret.display());
        let flags =
            format!("--project {project} --api-url {site}/api --clone-url {site}/acme/shop.git --secret-file {secret}");
        Self { repository, flags, project, directory, _process: process }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The command that adds it, with a token.
    pub(crate) fn add(&self) -> String {
        format!("github add acme/shop {} --token-file {}", self.flags, self.file("token").display())
    }

    /// Likewise as an App.
    pub(crate) fn add_as_app(&self) -> String {
        for step in ["genrsa -traditional -out app.pem 2048", "rsa -in app.pem -pubout -out app.pub"] {
            images::run(Command::new("openssl").current_dir(self.directory.path()).args(step.split(' '))).unwrap();
        }
        format!("github add acme/shop {} --app-id 77 --app-key {}", self.flags, self.file("app.pem").display())
    }

    /// Those of a commit, oldest first.
    pub(crate) fn statuses(&self, commit: &str) -> Vec<Value> {
        let said = fs::read_to_string(self.file("said")).unwrap();
        said.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|it| it["commit"] == commit)
            .collect()
    }

    /// The commit's first status that is not pending. A build and a deploy may come before it.
    pub(crate) async fn verdict(&self, commit: &str) -> Value {
        let look = async || self.statuses(commit).into_iter().find(|it| it["state"] != "pending");
        super::within(4 * super::PATIENCE, look, Option::is_some).await.unwrap()
    }

    pub(crate) fn signature(body: &str) -> String {
        format!(
            "sha256={}",
            hex(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), body.as_bytes()).as_ref())
        )
    }

    pub(crate) async fn post(
        &self,
        node: &Node,
        (event, id): (&str, &str),
        body: &str,
        signature: &str,
    ) -> (u16, String) {
        let headers = [("X-GitHub-Event", event), ("X-GitHub-Delivery", id), ("X-Hub-Signature-256", signature)];
        let [event, id, signature] = headers.map(|(name, value)| format!("-H{name}: {value}"));
        let request = format!("POST /v1/github/webhook?project={}", self.project);
        let (status, answer) = rest(node, "", &request, &[&event, &id, &signature, "--data-binary", body]).await;
        (status, answer["message"].as_str().unwrap().to_owned())
    }

    /// Returns what the node says that it does about it.
    pub(crate) async fn deliver(&self, node: &Node, event: &str, payload: &Value) -> String {
        let (id, body) = (format!("{:032x}", fastrand::u128(..)), payload.to_string());
        let (status, answer) = self.post(node, (event, &id), &body, &Self::signature(&body)).await;
        assert_eq!(status, 200, "{answer}");
        answer
    }

    pub(crate) fn push(branch: &str, commit: &str) -> Value {
        json!({
            "ref": format!("refs/heads/{branch}"),
            "before": "0".repeat(40),
            "after": commit,
            "deleted": false,
            "head_commit": { "id": commit, "message": "change" },
            "repository": { "id": 1, "full_name": "Acme/shop", "private": true, "clone_url": "https://not.followed.invalid/" },
        })
    }

    /// From the repository `from`, as of this minute of some hour.
    pub(crate) fn pull(action: &str, number: u32, (from, commit): (&str, &str), minute: u32) -> Value {
        let base = json!({ "id": 1, "full_name": "Acme/shop", "private": true });
        json!({
            "action": action,
            "number": number,
            "pull_request": {
                "number": number,
                "state": if action == "closed" { "closed" } else { "open" },
                "updated_at": format!("2030-01-31T12:{minute:02}:00Z"),
                "head": { "ref": "topic", "sha": commit, "repo": { "full_name": from } },
                "base": { "ref": "main", "repo": base },
            },
            "repository": base,
        })
    }
}
