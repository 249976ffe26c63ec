//! Takes in a binary that `zctl upgrade` sends. It is put beside the node's own, and takes its place only once it is the node.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use aws_lc_rs::digest::{Context, SHA256};
use rustix::fs::Access;
use tempfile::TempPath;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, mpsc, oneshot};
use zarpa_proto::certificate::hex;
use zarpa_proto::v1::frame::Kind;
use zarpa_proto::v1::{Binary, Install};
use zarpa_proto::visit::{End, Inbox};

use super::handover::{OWN_BINARY, upholds_container};
use crate::checksum::checksum;

const MAX_SIZE: usize = 1 << 30;

pub(super) struct Upgrades {
    /// Absent if the node takes none.
    binary: Option<PathBuf>,
    checksum: OnceLock<String>,
    /// Held from the first byte until the handover has failed.
    staging: Mutex<mpsc::Sender<Staged>>,
    staged: Mutex<mpsc::Receiver<Staged>>,
}

pub(super) struct Staged {
    pub(super) file: TempPath,
    pub(super) failure: oneshot::Sender<String>,
}

impl Upgrades {
    pub(super) fn new(binary: Option<PathBuf>) -> Self {
        let (staging, staged) = mpsc::channel(1);
        Self { binary, checksum: OnceLock::new(), staging: staging.into(), staged: staged.into() }
    }

    fn directory(&self) -> Result<&Path> {
        let directory = self.binary.as_deref().and_then(Path::parent).context("it runs with --upgrades off")?;
        ensure!(!upholds_container(), "its exit would end its container: replace the container");
        rustix::fs::access(directory, Access::WRITE_OK)
            .with_context(|| format!("it can't write to {}", directory.display()))?;
        Ok(directory)
    }

    /// It blocks, the first time.
    pub(super) fn identify(&self) -> Binary {
        Binary {
            sha256: self.checksum.get_or_init(|| checksum(OWN_BINARY.as_ref()).unwrap_or_default()).clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            obstacle: self.directory().err().map(|error| format!("{error:#}")).unwrap_or_default(),
        }
    }

    pub(super) async fn next(&self) -> Option<Staged> {
        self.staged.lock().await.recv().await
    }

    /// If all goes well, this ends with the control plane's runtime.
    pub(super) async fn install(&self, install: &Install, mut end: End) {
        let handed_over = async {
            let staging = self.staging.try_lock().map_err(|_| anyhow!("another upgrade is under way"))?;
            let (file, (failure, failed)) = (self.receive(install, &mut end.inbox).await?, oneshot::channel());
            staging.send(Staged { file, failure }).await.map_err(|_| anyhow!("the node is stopping"))?;
            failed.await.map_or(Ok(()), |why| bail!(why))
        };
        if let Err(error) = handed_over.await {
            let _ = end.outbox.send(Kind::Error(format!("{error:#}"))).await;
        }
    }

    async fn receive(&self, install: &Install, inbox: &mut Inbox) -> Result<TempPath> {
        let (file, path) = tempfile::Builder::new().prefix(".zctl-").tempfile_in(self.directory()?)?.into_parts();
        let (mut file, mut digest, mut size) = (tokio::fs::File::from_std(file), Context::new(&SHA256), 0);
        while let Kind::Data(data) = inbox.next().await.context("the binary was cut short")? {
            size += data.len();
            ensure!(size <= MAX_SIZE, "the binary is over 1 GiB");
            digest.update(&data);
            file.write_all(&data).await?;
        }
        ensure!(hex(digest.finish().as_ref()) == install.sha256, "what has arrived does not have the checksum");
        file.flush().await?;
        file.set_permissions(Permissions::from_mode(0o755)).await?;
        file.sync_all().await?;
        // It can't be run while it is open for writing.
        drop(file.into_std().await);
        Ok(path)
    }
}
