//! The real Knot, serving `shop.example` and taking updates that are signed.

use std::process::Stdio;

use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{eventually, run};

/// Killed when dropped.
pub(crate) struct Knot {
    ip: String,
    _process: Child,
    _directory: TempDir,
}

impl Knot {
    pub(crate) const SECRET: &str = "emFycGEgdGVzdCBrZXksIG5vdCBhIHNlY3JldC4uLiE=";

    /// `records` are lines of its zone file.
    pub(crate) async fn start(ip: &str, records: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (path, secret) = (directory.path().display(), Self::SECRET);
        let config = [
            format!("server:\n  listen: {ip}@5353\n  rundir: {path}"),
            format!("database:\n  storage: {path}"),
            format!("key:\n  - id: zarpa\n    algorithm: hmac-sha256\n    secret: {secret}"),
            "acl:\n  - id: updates\n    key: zarpa\n    action: update".to_owned(),
            format!("zone:\n  - domain: shop.example\n    storage: {path}\n    file: zone\n    acl: updates\n"),
        ];
        let zone =
            format!("$ORIGIN shop.example.\n$TTL 60\n@ SOA ns ops 1 60 60 60 1\n@ NS ns\nns A {ip}\n{records}\n");
        std::fs::write(directory.path().join("config"), config.join("\n")).unwrap();
        std::fs::write(directory.path().join("zone"), zone).unwrap();
        let mut command = Command::new("knotd");
        command
            .arg("-c")
            .arg(directory.path().join("config"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true);
        let knot = Self {
            ip: ip.to_owned(),
            _process: command.spawn().expect("knotd, which `make test` installs"),
            _directory: directory,
        };
        eventually(async || knot.ask("shop.example", "NS").await, |servers| !servers.is_empty()).await;
        knot
    }

    pub(crate) fn address(&self) -> String {
        format!("{}:5353", self.ip)
    }

    pub(crate) async fn ask(&self, name: &str, kind: &str) -> Vec<String> {
        let ran =
            run(Command::new("kdig").args([&format!("@{}", self.ip), "-p", "5353", "+tcp", "+short", name, kind]))
                .await;
        ran.stdout.lines().filter(|line| !line.is_empty()).map(str::to_owned).collect()
    }
}
