//! Reaches the blob store, a folder or an S3 bucket, and ties it to one database.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use reqwest::Url;

use super::error::damaged;
use super::store::add_setting;
use super::{METRICS, Store, StoreError};

/// The object that holds the database's id, and the setting that does.
pub(super) const OWNER: &str = "database-id";
/// The setting that says that a blob store has been given that object.
pub(super) const PAIRED: &str = "has-blob-store";
/// The object that is written to learn whether writes work.
const PROBE: &str = "write-test";

/// A blob store's address.
pub enum Bucket {
    Folder(PathBuf),
    S3(Url),
}

impl Bucket {
    pub fn parse(text: &str) -> Result<Self> {
        const ADVICE: &str = "--blob-url must be s3://BUCKET/PREFIX or file:///FOLDER";
        let url = Url::parse(text).context(ADVICE)?;
        match url.scheme() {
            "file" => Ok(Self::Folder(url.to_file_path().ok().context(ADVICE)?)),
            "s3" if url.has_host() && url.port().is_none() && !text.contains('@') => {
                Ok(Self::S3(url))
            }
            _ => bail!("{ADVICE}; S3 keys and AWS_ENDPOINT_URL go in the environment"),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Folder(folder) => format!("the blob store {}", folder.display()),
            Self::S3(url) => format!("the blob store s3://{}{}", url.authority(), url.path()),
        }
    }

    pub async fn open(&self) -> Result<Arc<dyn ObjectStore>> {
        match self {
            Self::Folder(folder) => {
                std::fs::create_dir_all(folder)?;
                Ok(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true)))
            }
            Self::S3(url) => {
                let store = s3(url)?;
                // Unlike a read, this tells a missing bucket from an empty one.
                store.list(None).next().await.transpose().map_err(cause)?;
                Ok(store)
            }
        }
    }
}

fn s3(url: &Url) -> Result<Arc<dyn ObjectStore>> {
    // Its callers try again themselves, and a client's request must not wait for minutes.
    let retry = RetryConfig { max_retries: 1, ..RetryConfig::default() };
    let builder = AmazonS3Builder::from_env().with_url(url.as_str()).with_retry(retry);
    // Google's store lacks it, and objects are deleted one by one anyway.
    let builder = builder.with_disable_bulk_delete(true);
    let value = |key| builder.get_config_value(&key).unwrap_or_default();
    // The library panics on these, which a file with Windows line endings leaves in a variable.
    for key in [Key::AccessKeyId, Key::SecretAccessKey, Key::Token, Key::Region, Key::Endpoint] {
        let is_plain = value(key).bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_plain, "{} has a space or a line ending in it", key.as_ref().to_uppercase());
    }
    // Without keys the library would ask the network's metadata service for some.
    match url.query() {
        Some("credentials=role") => {}
        Some(_) => bail!("the only option of --blob-url is ?credentials=role"),
        None => ensure!(
            !value(Key::AccessKeyId).is_empty(),
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or end --blob-url with \
             ?credentials=role to use this machine's cloud role"
        ),
    }
    let endpoint = value(Key::Endpoint);
    let is_url = Url::parse(&endpoint).is_ok_and(|url| ["http", "https"].contains(&url.scheme()));
    ensure!(is_url || endpoint.is_empty(), "AWS_ENDPOINT_URL must begin with https:// or http://");
    let builder =
        if endpoint.starts_with("http://") { builder.with_allow_http(true) } else { builder };
    let prefix = object_store::path::Path::from_url_path(url.path())?;
    Ok(Arc::new(PrefixStore::new(builder.build()?, prefix)))
}

/// The library's message has all its causes but the last, such as a refused connection.
fn cause(error: object_store::Error) -> anyhow::Error {
    let error = anyhow::Error::from(error);
    let (text, last) = (error.to_string(), error.root_cause().to_string());
    anyhow::Error::msg(if text.contains(&last) { text } else { format!("{text}: {last}") })
}

impl Store {
    /// Makes sure that the blob store is this database's, and takes one that is nobody's if the
    /// database has none yet. Collection would otherwise delete what another database names.
    pub(super) async fn pair(&self) -> Result<()> {
        self.secret(OWNER).await?;
        let id = self.database_id().await?.to_owned();
        // The row makes a node that starts at the same time wait until the object is written.
        let mut transaction = self.database.begin().await?;
        let is_first = add_setting(&mut *transaction, PAIRED, "").await?;
        if is_first {
            self.begin_stamps(&mut transaction).await?;
        }
        match self.owner().await? {
            Some(owner) => ensure!(
                owner == id,
                "it belongs to another database. Name the database that it was used with, or an \
                 empty folder or prefix; `covey move` takes data from one to the other"
            ),
            None if is_first => {
                self.blobs.put(&OWNER.into(), id.into()).await.map_err(cause)?;
            }
            None => bail!(
                "it has no `{OWNER}`, so it is not the one that the database was used with. \
                 Give every node the same --blob-url"
            ),
        }
        Ok(transaction.commit().await?)
    }

    pub(super) async fn database_id(&self) -> Result<&str, StoreError> {
        let read = async || self.setting(OWNER).await?.ok_or_else(|| damaged("it has no id"));
        Ok(self.pairing.database_id.get_or_try_init(read).await?)
    }

    /// Fails unless what is at the blob store's address is still this database's blob store.
    pub(super) async fn check_owner(&self) -> Result<(), StoreError> {
        if self.owner().await?.as_deref() != Some(self.database_id().await?) {
            METRICS.blob_errors.inc();
            return Err(StoreError::WrongBlobStore);
        }
        Ok(())
    }

    /// Whether this node could store a round. It costs one small read while all is well.
    pub async fn check_blobs(&self) -> Result<(), StoreError> {
        match self.pairing.has_failed_write.load(Ordering::Relaxed) {
            true => self.try_blob_write().await,
            false => self.check_owner().await,
        }
    }

    /// Whether this node can write to the blob store.
    pub async fn try_blob_write(&self) -> Result<(), StoreError> {
        self.check_owner().await?;
        self.put(PROBE, Bytes::from_static(b"Covey tests its writes with this object.\n")).await
    }

    pub(super) async fn put(&self, object: &str, bytes: Bytes) -> Result<(), StoreError> {
        // Set first, so that a write which hangs until it is dropped counts too.
        self.pairing.has_failed_write.store(true, Ordering::Relaxed);
        let written = self.blobs.put(&object.into(), bytes.into()).await;
        self.pairing.has_failed_write.store(written.is_err(), Ordering::Relaxed);
        Ok(written.map(drop)?)
    }

    async fn owner(&self) -> Result<Option<String>, StoreError> {
        Ok(self.get(OWNER).await?.map(|id| String::from_utf8_lossy(&id).into()))
    }
}
