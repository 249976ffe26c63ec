//! `zctl domains import`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Args;
use zarpa_proto::leaf::Leaf;
use zarpa_proto::units::now_ms;
use zarpa_proto::v1::{Certificate, Hidden, ImportCertificatesRequest, KeyPair, Outcome, Verdict};

use crate::commands::Global;
use crate::commands::change::ChangeFlags;
use crate::output;

/// Enough to get from a home directory to Caddy's certificates.
const MAX_DEPTH: usize = 8;
/// Of one request, well within gRPC's limit.
const BATCH_SIZE: usize = 1 << 20;

#[derive(Args)]
#[command(after_help = "\
It adds no routes. A certificate that no route needs within 30 days is dropped.

Examples:
  zctl domains import /etc/letsencrypt
  zctl domains import /var/lib/caddy")]
pub(super) struct Import {
    /// Searched for fullchain.pem beside privkey.pem, and NAME.crt beside NAME.key
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    #[command(flatten)]
    change: ChangeFlags,
}

impl Import {
    pub(super) async fn run(self, global: &Global) -> Result<ExitCode> {
        let mut files = Vec::new();
        search(&self.directory, MAX_DEPTH, &mut files)
            .with_context(|| format!("can't read {}", self.directory.display()))?;
        let (mut batches, mut filled) = (Vec::<Vec<_>>::new(), BATCH_SIZE);
        for pair in files.iter().filter_map(|(chain, key)| read(chain, key).inspect_err(skip).ok()) {
            if filled >= BATCH_SIZE {
                batches.push(Vec::new());
                filled = 0;
            }
            filled += pair.chain_pem.len() + pair.key_pem.len();
            batches.last_mut().into_iter().for_each(|batch| {
                batch.push(KeyPair { chain: pair.chain_pem.clone(), key: Hidden::of(&pair.key_pem) });
            });
        }
        if batches.is_empty() {
            bail!(
                "{} holds no valid certificate with its key, as certbot or Caddy keep them",
                self.directory.display()
            );
        }

        let mut whole = Outcome::default();
        for (index, certificates) in batches.into_iter().enumerate() {
            let mut options = self.change.options();
            options.iter_mut().for_each(|options| options.if_revision = options.if_revision.filter(|_| index == 0));
            let request = ImportCertificatesRequest { certificates, project: global.place().0, options };
            let outcome =
                self.change.send(global, async |api| api.domains.import_certificates(request.clone()).await).await?;
            whole.changes.extend(outcome.changes);
            whole = Outcome { changes: whole.changes, ..outcome };
            if whole.verdict() != Verdict::Valid {
                break;
            }
        }
        self.change.report(global, None, &whole, None).await
    }
}

fn skip(why: &anyhow::Error) {
    output::note(output::plain(&format!("warning: skipped: {why:#}")));
}

fn read(chain: &Path, key: &Path) -> Result<Certificate> {
    let pair = Certificate::read(chain, key)?;
    let leaf = Leaf::from_pem(&pair.chain_pem)?;
    match leaf.wrong_dates(now_ms()).or_else(|| leaf.names.is_empty().then(|| "it names no host".to_owned())) {
        Some(fault) => bail!("{}: {fault}", chain.display()),
        None => Ok(pair),
    }
}

/// Links to files are followed, as certbot's are. Links to directories are not.
fn search(directory: &Path, depth: usize, found: &mut Vec<(PathBuf, PathBuf)>) -> std::io::Result<()> {
    let mut entries = directory.read_dir()?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            // Caddy keeps its own CA, and what that has signed, in these.
            let is_caddys_own = path.ends_with("certificates/local") || path.ends_with("pki/authorities");
            if depth > 0
                && !is_caddys_own
                && let Err(error) = search(&path, depth - 1, found)
            {
                skip(&anyhow::Error::new(error).context(path.display().to_string()));
            }
        } else if entry.file_name() == "fullchain.pem" {
            found.push((path, directory.join("privkey.pem")));
        } else if path.extension().is_some_and(|extension| extension == "crt") && path.with_extension("key").exists() {
            found.push((path.clone(), path.with_extension("key")));
        }
    }
    Ok(())
}
