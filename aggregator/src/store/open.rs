//! Opens the database and the blob store together, and brings the database up to this release.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::Store;
use super::bucket::Bucket;
use super::database::{Database, FORMAT, SQLITE_FILE, migrate};

const CONNECTIONS: u32 = 8;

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
                let database = Database::postgres(url)?;
                database.format().await?;
                (database, None)
            }
            None => {
                let context = || format!("cannot open the data folder {}", folder.display());
                let lock = lock(folder).with_context(context)?;
                check_untouched(folder).await?;
                create_private(&folder.join(SQLITE_FILE)).with_context(context)?;
                (Database::sqlite(folder, "mode=rwc")?, Some(Arc::new(lock)))
            }
        };
        let store = Self { lock, ..Self::connect(&database, &bucket).await? };
        migrate(&store.database).await.with_context(|| format!("cannot migrate {database}"))?;
        store.pair().await.with_context(|| format!("cannot use {}", bucket.name()))?;
        Ok(store)
    }

    /// Opens data that a server may be using, to read it.
    pub async fn inspect(location: &Location) -> Result<Self> {
        location.require_data()?;
        let database = match &location.database_url {
            Some(url) => Database::postgres(url)?,
            None => {
                check_untouched(&location.folder).await?;
                Database::sqlite(&location.folder, "mode=rw")?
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
        ensure!(store.is_paired().await?, "{} does not belong to {database}", bucket.name());
        Ok(store)
    }

    async fn connect(database: &Database, bucket: &Bucket) -> Result<Self> {
        // For S3 and for other nodes. An error only means that it is installed already.
        #[allow(deprecated, reason = "ring needs no CMake, and lacks only post-quantum TLS")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Ok(Self {
            blobs: bucket.open().await.with_context(|| format!("cannot open {}", bucket.name()))?,
            blob_folder: if let Bucket::Folder(path) = bucket { Some(path.clone()) } else { None },
            database: database.pool(CONNECTIONS)?,
            // The second stands in for one that has lost a query.
            pulse: database.pool(2)?,
            lock: None,
        })
    }

    /// Leaves a SQLite database as one file.
    pub async fn close(self) {
        self.pulse.close().await;
        self.database.close().await;
    }
}

/// For a folder that others may read. SQLite gives its log the file's permissions.
fn create_private(path: &Path) -> std::io::Result<()> {
    // Opening a file that exists would drop this process's SQLite locks on it.
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

fn lock(folder: &Path) -> Result<File> {
    // The database holds secrets.
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let file = File::options().create(true).append(true).open(folder.join("lock"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another `covey` is using it"),
        locked => Ok(locked.map(|()| file)?),
    }
}

/// Refuses a SQLite database of a newer format without changing a byte of it. A connection that may
/// write would fold a crash's log into the file, and even one that may not would create a log.
async fn check_untouched(folder: &Path) -> Result<()> {
    if folder.join(SQLITE_FILE).exists() {
        let has_log = folder.join(format!("{SQLITE_FILE}-wal")).exists();
        let options = if has_log { "mode=ro" } else { "mode=ro&immutable=true" };
        Database::sqlite(folder, options)?.format().await?;
    }
    Ok(())
}
