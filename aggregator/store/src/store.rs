//! The handle on a database and its blob store, and the settings that all nodes share.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use object_store::ObjectStore;
use sqlx::{Any, Executor};
use tokio::sync::{OnceCell, watch};

use super::columns::random_name;
use super::error::{StoreError, damaged};
use super::generation::Generation;
use super::pool::Pool;

#[derive(Clone)]
pub struct Store {
    pub(super) database: Pool,
    /// For heartbeats alone, so that they never wait behind clients' queries.
    pub(super) pulse: Pool,
    pub(super) blobs: Arc<dyn ObjectStore>,
    /// Where those are, unless they are in S3.
    pub(super) blob_folder: Option<PathBuf>,
    pub(super) pairing: Arc<Pairing>,
    /// Held on a SQLite database, which therefore has no other node.
    pub(super) lock: Option<Arc<File>>,
}

/// What a process knows of its blob store.
#[derive(Default)]
pub(super) struct Pairing {
    pub database_id: OnceCell<String>,
    pub has_failed_write: AtomicBool,
    pub generation: watch::Sender<Generation>,
    /// When another server must have seen this one's first stamp.
    pub noticed: OnceLock<Instant>,
}

/// Returns whether the name was free. Otherwise its value stays.
pub(super) async fn add_setting(
    executor: impl Executor<'_, Database = Any>,
    name: &str,
    value: &str,
) -> Result<bool, StoreError> {
    let insert = "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING";
    Ok(sqlx::query(insert).bind(name).bind(value).execute(executor).await?.rows_affected() == 1)
}

impl Store {
    pub(super) async fn setting(&self, name: &str) -> Result<Option<String>, StoreError> {
        let select = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1");
        Ok(select.bind(name).fetch_optional(&self.database).await?)
    }

    /// A value that all nodes share. The first to ask for it draws it.
    pub async fn secret(&self, name: &str) -> Result<String, StoreError> {
        let drawn = random_name() + &random_name();
        add_setting(&self.database, name, &drawn).await?;
        self.setting(name).await?.ok_or_else(|| damaged(format!("no setting {name}")))
    }
}
