//! The desired state on disk. A commit is whole and durable when it returns.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use prost::Message;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use zarpa_proto::v1::{Delta, Object};

const FORMAT: u64 = 1;
const CACHE_SIZE: usize = 4 << 20;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// Each object's protobuf bytes, by its key.
const OBJECTS: TableDefinition<&str, &[u8]> = TableDefinition::new("objects");

pub(crate) struct Store {
    database: Database,
    path: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[error("can't use the store {}: {cause}", path.display())]
pub struct StoreError {
    path: PathBuf,
    cause: Box<Cause>,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("it is in format {0}, and this version reads format {FORMAT}: run a newer zctl")]
    Newer(u64),
    #[error("the object {0} is damaged")]
    Damaged(String),
    #[error(transparent)]
    Database(redb::Error),
}

impl<E: Into<redb::Error>> From<E> for Box<Cause> {
    fn from(error: E) -> Self {
        Self::new(Cause::Database(error.into()))
    }
}

fn at<T>(path: &Path, work: impl FnOnce() -> Result<T, Box<Cause>>) -> Result<T, StoreError> {
    work().map_err(|cause| StoreError { path: path.into(), cause })
}

impl Store {
    pub(crate) fn open(path: &Path) -> Result<Self, StoreError> {
        at(path, || {
            // It holds private keys, so it is made here, for its owner alone.
            OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
            let database = Database::builder().set_cache_size(CACHE_SIZE).create(path)?;
            Ok(Self { database, path: path.into() })
        })
    }

    /// Everything, as a step from nothing. Its revision is zero if nothing has been stored.
    pub(crate) fn load(&self) -> Result<Delta, StoreError> {
        at(&self.path, || {
            let transaction = self.database.begin_read()?;
            let meta = match transaction.open_table(META) {
                Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Delta::default()),
                meta => meta?,
            };
            let number = |key| meta.get(key).map(|value| value.map_or(0, |value| value.value()));
            if number("format")? > FORMAT {
                return Err(Box::new(Cause::Newer(number("format")?)));
            }
            let mut all = Delta { revision: number("revision")?, ..Delta::default() };
            for entry in transaction.open_table(OBJECTS)?.iter()? {
                let (key, bytes) = entry?;
                let object = Object::decode(bytes.value()).ok().filter(|object| object.kind.is_some());
                all.put.push(object.ok_or_else(|| Box::new(Cause::Damaged(key.value().to_owned())))?);
            }
            Ok(all)
        })
    }

    pub(crate) fn commit(&self, delta: &Delta) -> Result<(), StoreError> {
        at(&self.path, || {
            let transaction = self.database.begin_write()?;
            {
                let (mut meta, mut objects) = (transaction.open_table(META)?, transaction.open_table(OBJECTS)?);
                meta.insert("format", FORMAT)?;
                meta.insert("revision", delta.revision)?;
                for key in &delta.removed {
                    objects.remove(key.as_str())?;
                }
                for (object, kind) in delta.put.iter().filter_map(|object| Some((object, object.kind.as_ref()?))) {
                    objects.insert(kind.key().as_str(), &object.encode_to_vec()[..])?;
                }
            }
            Ok(transaction.commit()?)
        })
    }
}
