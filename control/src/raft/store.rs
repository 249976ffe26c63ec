//! The raft log and the applied state on disk, in redb.
//!
//! One thread writes. Whatever has queued up while it was busy goes into one transaction, which
//! is flushed if anyone waits for it. Both halves are read once, at start, and then kept in memory.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use prost::Message;
use redb::{Database, Durability, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use zarpa_proto::v1::{Applied, Ballot, Delta, LogEntry, LogPosition, Object};

const FORMAT: u64 = 1;
const CACHE_SIZE: usize = 4 << 20;
const MAX_BATCH: usize = 256;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Every value is one of our protobuf messages.
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const OBJECTS: TableDefinition<&str, &[u8]> = TableDefinition::new("objects");

#[derive(Debug, thiserror::Error)]
#[error("can't use the store {}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: Box<Cause>,
}

impl StoreError {
    pub(crate) fn is_from_newer_version(&self) -> bool {
        matches!(*self.cause, Cause::Newer(_))
    }
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("it is in format {0}, and this version reads format {FORMAT}: run a newer zctl")]
    Newer(u64),
    #[error("a record is damaged, or from a newer version")]
    Damaged,
    #[error(transparent)]
    Database(redb::Error),
}

impl<E: Into<redb::Error>> From<E> for Box<Cause> {
    fn from(error: E) -> Self {
        Self::new(Cause::Database(error.into()))
    }
}

#[derive(Default)]
pub(super) struct Contents {
    pub(super) log: LogContents,
    pub(super) applied: Applied,
    pub(super) objects: Delta,
}

#[derive(Default)]
pub(super) struct LogContents {
    pub(super) vote: Option<Ballot>,
    pub(super) purged: Option<LogPosition>,
    pub(super) entries: Vec<LogEntry>,
}

pub(super) enum Write {
    Vote(Ballot),
    Append(Vec<LogEntry>),
    /// From this index on.
    Truncate(u64),
    Purge(LogPosition),
    /// It is done once the file is closed. Nothing after it is written.
    Close,
    /// `replace` first drops every object.
    Apply {
        applied: Applied,
        deltas: Vec<Delta>,
        replace: bool,
    },
}

type Done = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
pub(super) struct Store(mpsc::Sender<(Write, Option<Done>)>);

impl Store {
    pub(super) fn open(path: &Path) -> Result<(Self, Contents), StoreError> {
        let open = || {
            let database = open_database(path)?;
            let contents = read(&database)?;
            let (queue, writes) = mpsc::channel();
            let path = path.to_owned();
            std::thread::Builder::new()
                .name("store".to_owned())
                .spawn(move || keep_writing(database, &path, &writes))?;
            Ok((Self(queue), contents))
        };
        open().map_err(|cause| StoreError { path: path.into(), cause })
    }

    /// Writes reach the disk in the order in which they are queued. One without a `done` may be
    /// lost in a crash, unless a later one has been flushed.
    pub(super) fn queue(&self, write: Write, done: Option<Done>) {
        let _ = self.0.send((write, done));
    }

    pub(super) async fn flush(&self, write: Write) -> std::io::Result<()> {
        let (done, flushed) = tokio::sync::oneshot::channel();
        self.queue(write, Some(Box::new(|| done.send(()).unwrap_or_default())));
        flushed.await.map_err(std::io::Error::other)
    }
}

fn open_database(path: &Path) -> Result<Database, Box<Cause>> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
    Ok(Database::builder().set_cache_size(CACHE_SIZE).create(path)?)
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T, Box<Cause>> {
    T::decode(bytes).map_err(|_| Box::new(Cause::Damaged))
}

fn read(database: &Database) -> Result<Contents, Box<Cause>> {
    let transaction = database.begin_read()?;
    let meta = match transaction.open_table(META) {
        Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Contents::default()),
        meta => meta?,
    };
    let get = |key| meta.get(key).map(|value| value.map(|value| value.value().to_vec()));
    let format = decode(&get("format")?.unwrap_or_default())?;
    if format > FORMAT {
        return Err(Box::new(Cause::Newer(format)));
    }
    let mut contents = Contents { applied: decode(&get("applied")?.unwrap_or_default())?, ..Contents::default() };
    contents.log.vote = get("vote")?.as_deref().map(decode).transpose()?;
    contents.log.purged = get("purged")?.as_deref().map(decode).transpose()?;
    for record in transaction.open_table(LOG)?.iter()? {
        contents.log.entries.push(decode(record?.1.value())?);
    }
    for record in transaction.open_table(OBJECTS)?.iter()? {
        let object = Some(decode::<Object>(record?.1.value())?).filter(|object| object.kind.is_some());
        contents.objects.put.push(object.ok_or_else(|| Box::new(Cause::Damaged))?);
    }
    Ok(contents)
}

/// A failed write, on a full disk say, is tried until it works. Raft only sees a slow node.
fn keep_writing(database: Database, path: &Path, writes: &mpsc::Receiver<(Write, Option<Done>)>) {
    let mut database = Ok(database);
    // Reopening the file takes it back to its last flush, so these would have to be written again.
    let mut unflushed = Vec::new();
    while let Ok(first) = writes.recv() {
        let (batch, waiting): (Vec<_>, Vec<_>) = [first].into_iter().chain(writes.try_iter().take(MAX_BATCH)).unzip();
        let flush = waiting.iter().any(Option::is_some) || unflushed.len() >= MAX_BATCH;
        let closes = batch.iter().any(|write| matches!(write, Write::Close));
        let (mut from, mut complained) = (unflushed.len(), false);
        unflushed.extend(batch);
        loop {
            database = database.and_then(|database| commit(&database, &unflushed[from..], flush).map(|()| database));
            let Err(cause) = &database else { break };
            if !std::mem::replace(&mut complained, true) {
                tracing::error!("can't write to {}, and will keep trying: {cause}", path.display());
            }
            std::thread::sleep(RETRY_AFTER);
            (database, from) = (open_database(path), 0);
        }
        if flush {
            unflushed.clear();
        }
        if closes {
            drop(database);
            return waiting.into_iter().flatten().for_each(|done| done());
        }
        waiting.into_iter().flatten().for_each(|done| done());
    }
}

fn commit(database: &Database, writes: &[Write], flush: bool) -> Result<(), Box<Cause>> {
    let mut transaction = database.begin_write()?;
    transaction.set_durability(if flush { Durability::Immediate } else { Durability::None })?;
    fill(&transaction, writes)?;
    Ok(transaction.commit()?)
}

fn fill(transaction: &WriteTransaction, writes: &[Write]) -> Result<(), Box<Cause>> {
    let (mut meta, mut log) = (transaction.open_table(META)?, transaction.open_table(LOG)?);
    let mut objects = transaction.open_table(OBJECTS)?;
    let mut set = |key, bytes: Vec<u8>| meta.insert(key, &bytes[..]).map(drop);
    set("format", FORMAT.encode_to_vec())?;
    for write in writes {
        match write {
            Write::Vote(vote) => set("vote", vote.encode_to_vec())?,
            Write::Append(entries) => {
                for entry in entries {
                    log.insert(entry.position.unwrap_or_default().index, &entry.encode_to_vec()[..])?;
                }
            }
            Write::Close => {}
            Write::Truncate(from) => log.retain_in(*from.., |_, _| false)?,
            Write::Purge(last) => {
                log.retain_in(..=last.index, |_, _| false)?;
                set("purged", last.encode_to_vec())?;
            }
            Write::Apply { applied, deltas, replace } => {
                if *replace {
                    objects.retain(|_, _| false)?;
                }
                for delta in deltas {
                    for key in &delta.removed {
                        objects.remove(key.as_str())?;
                    }
                    for (object, kind) in delta.put.iter().filter_map(|object| Some((object, object.kind.as_ref()?))) {
                        objects.insert(kind.key().as_str(), &object.encode_to_vec()[..])?;
                    }
                }
                set("applied", applied.encode_to_vec())?;
            }
        }
    }
    Ok(())
}
