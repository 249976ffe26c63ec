//! A place for files: a directory, or S3.

use std::fmt::Display;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::time::{Duration, UNIX_EPOCH};

use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use zarpa_proto::v1::{Backup, BackupHeader, Destination, Hidden};

use super::BackupError;

const PATIENCE: Duration = Duration::from_secs(600);
const SUFFIX: &str = ".backup";

pub struct Shelf {
    store: Box<dyn ObjectStore>,
    url: String,
}

fn failed(url: &str, cause: &dyn Display) -> BackupError {
    BackupError::Shelf(format!("can't use {url}: {}", cause.to_string().replace('\n', " ")))
}

impl Shelf {
    /// The keys must be given: nothing is asked of a cloud's metadata service.
    pub fn new(destination: &Destination) -> Result<Self, BackupError> {
        let (url, secret_key) = (destination.url.trim(), Hidden::text(&destination.secret_key));
        let store: Box<dyn ObjectStore> = match url.strip_prefix("s3://") {
            None if url.starts_with('/') => {
                Box::new(LocalFileSystem::new_with_prefix(url).map_err(|error| failed(url, &error))?.with_fsync(true))
            }
            None => return Err(failed(url, &"give an absolute path, or s3://BUCKET[/PREFIX]")),
            Some(_) if destination.access_key.is_empty() || secret_key.is_empty() => {
                return Err(failed(url, &"S3 needs keys: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"));
            }
            Some(place) => {
                let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
                let mut builder = AmazonS3Builder::new()
                    .with_client_options(ClientOptions::new().with_allow_http(true).with_timeout(PATIENCE))
                    .with_retry(RetryConfig { max_retries: 3, ..RetryConfig::default() })
                    .with_bucket_name(bucket)
                    .with_access_key_id(&destination.access_key)
                    .with_secret_access_key(secret_key);
                if !destination.region.is_empty() {
                    builder = builder.with_region(&destination.region);
                }
                if !destination.endpoint.is_empty() {
                    builder = builder.with_endpoint(destination.endpoint.trim_end_matches('/'));
                }
                // The library takes for granted that its URLs are valid.
                let is_plain =
                    |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
                let is_url = |text: &str| {
                    text.parse::<http::Uri>().is_ok_and(|it| matches!(it.scheme_str(), Some("http" | "https")))
                };
                if bucket.is_empty()
                    || ![bucket, &destination.region, &destination.access_key].into_iter().all(is_plain)
                {
                    return Err(failed(
                        url,
                        &"a bucket, a region and a key's id have only letters, digits, '-', '_' and '.'",
                    ));
                } else if !destination.endpoint.is_empty() && !is_url(&destination.endpoint) {
                    return Err(failed(url, &"an endpoint is a URL, such as https://s3.example.com"));
                }
                Box::new(PrefixStore::new(builder.build().map_err(|error| failed(url, &error))?, prefix))
            }
        };
        Ok(Self { store, url: url.to_owned() })
    }

    /// For writing. It makes the directory if need be.
    pub(crate) fn make(destination: &Destination) -> Result<Self, BackupError> {
        let url = destination.url.trim();
        if url.starts_with('/') {
            DirBuilder::new().recursive(true).mode(0o700).create(url).map_err(|error| failed(url, &error))?;
        }
        Self::new(destination)
    }

    /// Succeeds if a file can be written and removed.
    pub(crate) async fn probe(&self) -> Result<(), BackupError> {
        let name = format!("probe-{:016x}", fastrand::u64(..));
        self.put(&name, name.clone().into()).await?;
        self.remove(&name).await
    }

    pub(crate) async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<(), BackupError> {
        self.store.put(&name.into(), bytes.into()).await.map(drop).map_err(|error| failed(&self.url, &error))
    }

    pub async fn get(&self, name: &str) -> Result<Vec<u8>, BackupError> {
        let bytes = async { self.store.get(&name.into()).await?.bytes().await };
        bytes.await.map(Vec::from).map_err(|error| failed(&self.url, &error))
    }

    /// As much of the range as the file has.
    pub(crate) async fn get_part(&self, name: &str, range: std::ops::Range<u64>) -> Result<Vec<u8>, BackupError> {
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let bytes = async { self.store.get_opts(&name.into(), options).await?.bytes().await };
        bytes.await.map(Vec::from).map_err(|error| failed(&self.url, &error))
    }

    pub(crate) async fn remove(&self, name: &str) -> Result<(), BackupError> {
        self.store.delete(&name.into()).await.map_err(|error| failed(&self.url, &error))
    }

    /// The names and sizes of the files in a folder, in order.
    pub(crate) async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, BackupError> {
        let listed =
            self.store.list_with_delimiter(Some(&folder.into())).await.map_err(|error| failed(&self.url, &error))?;
        let mut files: Vec<_> =
            listed.objects.iter().filter_map(|it| Some((it.location.filename()?.to_owned(), it.size))).collect();
        files.sort();
        Ok(files)
    }

    /// Oldest first, of every cluster whose name starts so.
    pub async fn backups(&self, cluster: &str) -> Result<Vec<Backup>, BackupError> {
        let own = self.list("").await?.into_iter().filter(|(name, _)| name.starts_with(cluster));
        let mut backups: Vec<_> = own.filter_map(|(name, size)| describe(name, size)).collect();
        backups.sort_by_key(|backup| backup.time_ms);
        Ok(backups)
    }

    pub(crate) async fn put_backup(&self, header: &BackupHeader, bytes: Vec<u8>) -> Result<Backup, BackupError> {
        let BackupHeader { cluster, time_ms, revision, .. } = header;
        let time = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(*time_ms))
            .to_string()
            .replace(':', "-");
        let name = format!("{cluster}_{time}_{revision}{SUFFIX}");
        let backup =
            Backup { name, time_ms: *time_ms, size: bytes.len() as u64, revision: *revision, gaps: Vec::new() };
        self.put(&backup.name, bytes).await.map(|()| backup)
    }
}

/// From a name such as `zarpa-1a2b3c4d_2030-01-31T12-00-00.000Z_42.backup`.
fn describe(name: String, size: u64) -> Option<Backup> {
    let [_, time, revision] = name.strip_suffix(SUFFIX)?.split('_').collect::<Vec<_>>()[..] else { return None };
    let (day, time) = time.split_once('T')?;
    let time = humantime::parse_rfc3339(&format!("{day}T{}", time.replace('-', ":"))).ok()?;
    let (time_ms, revision) = (time.duration_since(UNIX_EPOCH).ok()?.as_millis() as u64, revision.parse().ok()?);
    Some(Backup { name, time_ms, size, revision, gaps: Vec::new() })
}
