//! The handle on a helper's tables.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use sqlx::Executor;

use super::secrets;
use crate::database::{AGGREGATOR, Database, HELPER};
use crate::error::StoreError;
use crate::folder::{create_private, lock};
use crate::pool::{CLOSE_LIMIT, Pool, Transaction};
use crate::store::Store;

const CONNECTIONS: u32 = 8;
/// The number is "helper" in ASCII.
const TAKE_TURNS: &str = "SELECT 1 FROM pg_advisory_xact_lock(114784920823154)";

#[derive(Clone)]
pub struct HelperStore {
    pub(super) database: Pool,
    /// Whether SQLite's log may still hold a key that has been erased.
    has_remains: Arc<AtomicBool>,
    _lock: Option<Arc<File>>,
}

impl Store {
    /// The tables of this aggregator's embedded helper.
    pub fn helper(&self) -> HelperStore {
        HelperStore::new(self.database.clone(), None)
    }
}

impl HelperStore {
    fn new(database: Pool, lock: Option<File>) -> Self {
        Self { database, has_remains: Arc::default(), _lock: lock.map(Arc::new) }
    }

    /// For a server. It makes what is missing, and no other server can then open the folder.
    pub async fn open(folder: &Path, database_url: Option<&str>) -> Result<Self> {
        Self::open_with(folder, database_url, true).await
    }

    /// For a command, which works beside a server.
    pub async fn open_shared(folder: &Path, database_url: Option<&str>) -> Result<Self> {
        let is_new = !folder.join(HELPER.file).exists();
        Self::open_with(folder, database_url, is_new).await
    }

    /// For a command that must not take a mistyped folder for an empty one.
    pub fn require_data(folder: &Path) -> Result<()> {
        let (file, path) = (HELPER.file, folder.display());
        ensure!(folder.join(file).exists(), "{path} is no helper's data folder: it has no {file}");
        Ok(())
    }

    async fn open_with(folder: &Path, database_url: Option<&str>, locks: bool) -> Result<Self> {
        let (database, lock) = match database_url {
            Some(url) => {
                let aggregators = Database::postgres(url, &AGGREGATOR).await?;
                ensure!(
                    aggregators.format().await? == 0,
                    "{aggregators} is an aggregator's; give the helper one of its own"
                );
                (Database::postgres(url, &HELPER).await?, None)
            }
            None => {
                let context = || format!("cannot open the data folder {}", folder.display());
                let lock = locks.then(|| lock(folder)).transpose().with_context(context)?;
                create_private(&folder.join(HELPER.file)).with_context(context)?;
                (Database::sqlite(folder, &HELPER)?, lock)
            }
        };
        let is_old = database.format().await? < HELPER.format();
        let store = Self::new(database.pool(CONNECTIONS), lock);
        if is_old {
            let migrated = HELPER.migrate(&store.database).await;
            migrated.with_context(|| format!("cannot migrate {database}"))?;
        }
        Ok(store)
    }

    /// For a change that depends on a count of rows. On SQLite its first statement must write.
    pub(super) async fn begin_alone(&self) -> Result<Transaction, StoreError> {
        let mut transaction = secrets::begin(&self.database).await?;
        if self.database.is_postgres() {
            transaction.execute(TAKE_TURNS).await?;
        }
        Ok(transaction)
    }

    /// Commits a transaction that has erased private keys.
    pub(super) async fn commit_erasure(&self, transaction: Transaction) -> Result<(), StoreError> {
        secrets::commit(&self.database, transaction).await?;
        self.empty_log().await;
        Ok(())
    }

    /// Removes what a crash has left of erased keys. If it cannot, [`Self::expire`] tries again.
    pub async fn empty_log(&self) {
        // In a task of its own, since it must not be dropped halfway.
        let emptied = tokio::spawn(secrets::empty_log(self.database.clone())).await;
        if !matches!(emptied, Ok(Ok(true))) {
            self.has_remains.store(true, Ordering::Relaxed);
        }
    }

    pub(super) async fn remove_remains(&self) {
        if self.has_remains.swap(false, Ordering::Relaxed) {
            self.empty_log().await;
        }
    }

    pub async fn close(self) {
        let _ = tokio::time::timeout(CLOSE_LIMIT, self.database.close()).await;
    }
}
