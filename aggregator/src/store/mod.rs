//! Durable state: a database, which is the only authority, and blobs named by their hashes.
//! A blob is always written before the row that names it.

mod blobs;
mod cohorts;
mod tasks;
mod versions;

use std::path::Path;
use std::sync::Arc;

pub use cohorts::{Counted, Standing};
use covey_shared::{Code, Refusal};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions};
use sqlx::{SqlSafeStr, SqlitePool};
pub use tasks::{StoredTask, shape_of};
pub use versions::{Commit, Head};

/// In order. The number of each is its place in the list, from 1.
const MIGRATIONS: [(&str, &str); 1] =
    [("initial", include_str!("../../migrations/0001_initial.sql"))];

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database failed: {0}")]
    Database(sqlx::Error),
    #[error("the blob store failed: {0}")]
    Blobs(object_store::Error),
    #[error("the stored data is damaged: {0}")]
    Damaged(String),
}

// These are not `#[from]`, which would make error reports print each cause twice.
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> Self {
        Self::Blobs(error)
    }
}

fn damaged(cause: impl ToString) -> StoreError {
    StoreError::Damaged(cause.to_string())
}

/// The details may name paths, so they go to the log and not to the client.
impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        tracing::error!("{error}");
        Code::Unavailable.because("the aggregator's storage is failing; its log has the cause")
    }
}

#[derive(Clone)]
pub struct Store {
    database: SqlitePool,
    blobs: Arc<dyn ObjectStore>,
}

impl Store {
    /// Makes the folder and the database if they are missing, and migrates them if they are old.
    pub async fn open(folder: &Path) -> anyhow::Result<Self> {
        let blobs = folder.join("blobs");
        std::fs::create_dir_all(&blobs)?;
        let blobs = Arc::new(LocalFileSystem::new_with_prefix(blobs)?.with_fsync(true));

        let options = SqliteConnectOptions::new()
            .filename(folder.join("covey.sqlite"))
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal);
        let database = SqlitePoolOptions::new().max_connections(4).connect_with(options).await?;
        let migration = |(number, (name, sql)): (i64, (&'static str, &'static str))| {
            Migration::new(number, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        Migrator::with_migrations((1..).zip(MIGRATIONS).map(migration).collect())
            .run(&database)
            .await?;
        Ok(Self { database, blobs })
    }
}
