//! Opens the database and the blob store together, and brings the database up to this release.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use sqlx::{Executor, Row};

use super::bucket::Bucket;
use super::columns::timestamp;
use super::database::{AGGREGATOR, Database, FORMAT, SQLITE_FILE};
use super::folder::{create_private, lock};
use super::pool::CLOSE_LIMIT;
use super::{Store, StoreError};

const CONNECTIONS: u32 = 8;
/// The file that says that a folder's data lives on in a cluster.
const MOVED_FILE: &str = "moved";

/// Where the data is. Whatever has no URL is in the folder.
#[derive(Clone)]
pub struct Location {
    pub folder: PathBuf,
    pub database_url: Option<String>,
    pub blob_url: Option<String>,
}

impl Location {
    pub fn folder(folder: &Path) -> Self {
        Self { folder: folder.into(), database_url: None, blob_url: None }
    }

    fn bucket(&self) -> Result<Bucket> {
        let default = || Ok(Bucket::Folder(self.folder.join("blobs")));
        self.blob_url.as_deref().map_or_else(default, Bucket::parse)
    }

    pub fn mark_moved(&self) -> Result<()> {
        let file = self.folder.join(MOVED_FILE);
        let text = format!("`covey move` took this data to a cluster at {}.\n", timestamp());
        std::fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))
    }

    /// For a server, which beside the cluster would spend the same clients' privacy a second time.
    pub fn require_unmoved(&self) -> Result<()> {
        let file = self.folder.join(MOVED_FILE);
        ensure!(
            self.database_url.is_some() || !file.exists(),
            "the data in {} has been moved to a cluster; serve that, with its --database-url and \
             --blob-url. To give the cluster up and go back to this folder, stop its nodes and \
             delete {}",
            self.folder.display(),
            file.display()
        );
        Ok(())
    }

    /// For a command that must not take a mistyped folder for an empty one.
    pub fn require_data(&self) -> Result<()> {
        let has_data = self.database_url.is_some() || self.folder.join(SQLITE_FILE).exists();
        ensure!(has_data, "{} is no data folder: it has no {SQLITE_FILE}", self.folder.display());
        Ok(())
    }
}

impl Store {
    /// Makes what is missing, and migrates the database if it is old.
    pub async fn open(location: &Location) -> Result<Self> {
        let (bucket, folder) = (location.bucket()?, &location.folder);
        let (database, lock) = match &location.database_url {
            Some(url) => {
                let database = Database::postgres(url, &AGGREGATOR).await?;
                database.format().await?;
                (database, None)
            }
            None => {
                let context = || format!("cannot open the data folder {}", folder.display());
                let lock = lock(folder).with_context(context)?;
                check_untouched(folder).await?;
                create_private(&folder.join(SQLITE_FILE)).with_context(context)?;
                (Database::sqlite(folder, &AGGREGATOR)?, Some(Arc::new(lock)))
            }
        };
        let store = Self { lock, ..Self::connect(&database, &bucket).await? };
        let migrated = AGGREGATOR.migrate(&store.database).await;
        migrated.with_context(|| format!("cannot migrate {database}"))?;
        store.pair().await.with_context(|| format!("cannot use {}", bucket.name()))?;
        store.compare_unstamped().await?;
        store.compare().await?;
        Ok(store)
    }

    /// Opens data that a server may be using, and neither makes nor migrates anything.
    pub async fn inspect(location: &Location) -> Result<Self> {
        location.require_data()?;
        let database = match &location.database_url {
            Some(url) => Database::postgres(url, &AGGREGATOR).await?,
            None => {
                check_untouched(&location.folder).await?;
                Database::sqlite(&location.folder, &AGGREGATOR)?
            }
        };
        match database.format().await? {
            FORMAT => {}
            0 => bail!("{database} holds no data of Covey's"),
            _ => bail!("{database} is from an older release of Covey; use that release's command"),
        }
        let bucket = location.bucket()?;
        ensure!(
            !matches!(&bucket, Bucket::Folder(path) if !path.exists()),
            "{} does not exist",
            bucket.name()
        );
        let store = Self::connect(&database, &bucket).await?;
        match store.check_owner().await {
            Err(StoreError::WrongBlobStore) => {
                bail!("{} does not belong to {database}", bucket.name())
            }
            checked => Ok(checked.map(|()| store)?),
        }
    }

    async fn connect(database: &Database, bucket: &Bucket) -> Result<Self> {
        // For S3 and for other nodes. An error only means that it is installed already.
        #[allow(deprecated, reason = "ring needs no CMake, and lacks only post-quantum TLS")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Ok(Self {
            blobs: bucket.open().await.with_context(|| format!("cannot open {}", bucket.name()))?,
            blob_folder: if let Bucket::Folder(path) = bucket { Some(path.clone()) } else { None },
            database: database.pool(CONNECTIONS),
            // The second stands in for one that has lost a query.
            pulse: database.pool(2),
            pairing: Arc::default(),
            lock: None,
        })
    }

    /// Leaves a SQLite database as one file.
    pub async fn close(self) {
        // Closing does this too, but only if no other process has the database open.
        if self.lock.is_some() {
            match self.database.fetch_one("PRAGMA wal_checkpoint(TRUNCATE)").await {
                Ok(row) if row.try_get::<i64, _>(0).is_ok_and(|busy| busy == 0) => {}
                Ok(_) => tracing::warn!("{SQLITE_FILE} is in use, and needs its -wal file"),
                Err(error) => tracing::warn!("{SQLITE_FILE} needs its -wal file: {error}"),
            }
        }
        let closing = async { tokio::join!(self.pulse.close(), self.database.close()) };
        let _ = tokio::time::timeout(CLOSE_LIMIT, closing).await;
    }
}

/// Refuses a SQLite database of a newer format without changing a byte of it.
async fn check_untouched(folder: &Path) -> Result<()> {
    if folder.join(SQLITE_FILE).exists() {
        Database::untouched_sqlite(folder)?.format().await?;
    }
    Ok(())
}
