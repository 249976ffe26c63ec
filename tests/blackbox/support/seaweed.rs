//! The real SeaweedFS, as an S3 server with one bucket.

use std::process::Stdio;

use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{eventually, run, skip};

const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "zarpa"), ("AWS_SECRET_ACCESS_KEY", Seaweed::SECRET)];

/// Killed when dropped.
pub(crate) struct Seaweed {
    endpoint: String,
    _process: Child,
    _directory: TempDir,
}

impl Seaweed {
    pub(crate) const SECRET: &str = "the-key-of-a-test-bucket";

    /// It has the bucket `safe`. `None` if the test has to be skipped.
    pub(crate) async fn start(ip: &str) -> Option<Self> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().display();
        let arguments = format!(
            "server -dir={path} -ip={ip} -ip.bind={ip} -s3 -s3.port.iceberg=0 -s3.localSocket={path}/s3 -filer.localSocket={path}/filer \
             -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=8 -volume.max=64 -volume.minFreeSpace=1MiB"
        );
        let mut command = Command::new("weed");
        command
            .args(arguments.split_whitespace())
            .envs(KEYS)
            .current_dir(&directory)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let process = command.kill_on_drop(true).spawn().map_err(|error| skip("SeaweedFS", error)).ok()?;
        let seaweed = Self { endpoint: format!("http://{ip}:8333"), _process: process, _directory: directory };
        for (path, content) in [("safe", ""), ("safe/ready", "yes")] {
            eventually(async || seaweed.put(path, content).await, |status| ["200", "409"].contains(&status.as_str()))
                .await;
        }
        Some(seaweed)
    }

    /// Returns the status.
    async fn put(&self, path: &str, content: &str) -> String {
        self.ask(
            path,
            &["-o", "/dev/null", "-w", "%{http_code}", "-X", "PUT", "-H", "content-type: text/plain", "-d", content],
        )
        .await
    }

    async fn ask(&self, path: &str, more: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args("-s --noproxy * -m 5 --aws-sigv4 aws:amz:us-east-1:s3".split(' ')).args(more);
        curl.args(["-u", &format!("zarpa:{}", Self::SECRET), "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        run(curl.arg(format!("{}/{path}", self.endpoint))).await.stdout
    }

    /// Whether any file under a prefix of the bucket has `text` in it.
    pub(crate) async fn holds(&self, prefix: &str, text: &str) -> bool {
        let listing = self.ask(&format!("safe?prefix={prefix}"), &[]).await;
        for key in listing.split("<Key>").skip(1).filter_map(|rest| rest.split('<').next()) {
            if self.ask(&format!("safe/{key}"), &[]).await.contains(text) {
                return true;
            }
        }
        false
    }

    /// Gives a command what it needs to get in.
    pub(crate) fn admit<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs(KEYS).env("AWS_ENDPOINT_URL", &self.endpoint)
    }
}
