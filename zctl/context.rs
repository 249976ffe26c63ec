//! How to reach a cluster over the network, as flags give it or as `zctl login` saved it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use zarpa_proto::certificate::{self, hex, sha256};
use zarpa_proto::trust::Fingerprint;
use zarpa_proto::{host, token};

const DEFAULT_PORT: u16 = 7443;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Context {
    pub(crate) servers: Vec<String>,
    pub(crate) token: String,
    /// The SHA-256 of the cluster CA, in hex.
    pub(crate) ca: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    current: String,
    contexts: BTreeMap<String, Context>,
}

impl Context {
    /// The CA is known by `fingerprint`, else by its file, else by what the token says.
    pub(crate) fn new(
        servers: &[String],
        token: Option<&str>,
        ca: Option<&Path>,
        fingerprint: Option<&str>,
    ) -> Result<Self> {
        ensure!(!servers.is_empty(), "say which cluster: pass --server HOST:PORT");
        let token = token.context("--server needs a token: pass --token, from `zctl tokens add`")?.trim().to_owned();
        let ca = match (fingerprint, ca) {
            (Some(text), _) => text.trim().to_lowercase().trim_start_matches("sha256:").replace(':', ""),
            (None, Some(file)) => {
                let chain = certificate::chain(&certificate::read_pem(file)?);
                hex(&sha256(&chain.map_err(|cause| anyhow::anyhow!("{} {cause}", file.display()))?[0]))
            }
            (None, None) => hex(&token::bearer_fingerprint(&token)
                .context("the token is not valid: copy all that `zctl tokens add` printed")?),
        };
        let with_port = |server: &String| {
            let server = server.trim().trim_start_matches("https://").trim_end_matches('/');
            if host::split_port(server).1.is_empty() { format!("{server}:{DEFAULT_PORT}") } else { server.to_owned() }
        };
        Ok(Self { servers: servers.iter().map(with_port).collect(), token, ca })
    }

    pub(crate) fn fingerprint(&self) -> Result<Fingerprint> {
        let bytes = self.ca.as_bytes().chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok());
        bytes
            .collect::<Option<Vec<_>>>()
            .and_then(|bytes| bytes.try_into().ok())
            .context("a CA's fingerprint is 64 hex digits")
    }

    /// The one of this name, or else the one that was saved last.
    pub(crate) fn saved(name: Option<&str>) -> Result<Option<Self>> {
        let mut saved = file().ok().map(|file| read(&file)).transpose()?.unwrap_or_default();
        let context = saved.contexts.remove(name.unwrap_or(&saved.current));
        ensure!(
            context.is_some() || name.is_none(),
            "there is no context {:?}: `zctl login` saves one",
            name.unwrap_or_default()
        );
        Ok(context)
    }

    pub(crate) fn save(self, name: &str) -> Result<()> {
        let mut saved = Saved { current: name.to_owned(), ..read(&file()?)? };
        saved.contexts.insert(name.to_owned(), self);
        saved.write()
    }

    /// In every saved context that has this one's. The addresses and the CA stay, for the next login.
    pub(crate) fn replace_token(&self, token: &str) -> Result<()> {
        let mut saved = read(&file()?)?;
        saved.contexts.values_mut().filter(|it| it.token == self.token).for_each(|it| token.clone_into(&mut it.token));
        saved.write()
    }
}

impl Saved {
    fn write(&self) -> Result<()> {
        let file = file()?;
        let write = || {
            let directory = file.parent().unwrap_or(&file);
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            // Only its owner can read it.
            let draft = tempfile::NamedTempFile::new_in(directory)?;
            serde_json::to_writer_pretty(&draft, self)?;
            draft.as_file().sync_all()?;
            draft.persist(&file).map(drop).map_err(|error| error.error)
        };
        write().with_context(|| format!("can't write {}", file.display()))
    }
}

fn file() -> Result<PathBuf> {
    let set = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let directory = set("XDG_CONFIG_HOME").or_else(|| Some(set("HOME")?.join(".config")));
    Ok(directory.context("there is nowhere to save a context without HOME")?.join("zarpa/contexts.json"))
}

fn read(file: &Path) -> Result<Saved> {
    match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Saved::default()),
        bytes => bytes
            .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?))
            .with_context(|| format!("can't read {}", file.display())),
    }
}
