//! Durable state: a database, which is the only authority, and objects that its rows name. An
//! object is always written before the row that names it.
//!
//! Every transaction that changes a task begins by locking the task's row. That orders them, and on
//! SQLite it takes the write lock before anything is read.

mod blobs;
mod bucket;
mod changes;
mod cohorts;
mod copy;
mod damage;
mod database;
mod evaluations;
mod failures;
mod history;
mod ledger;
mod metrics;
mod nodes;
mod open;
mod orphans;
mod pool;
mod postgres;
mod proposal;
mod retention;
mod rows;
mod runs;
mod shards;
mod stamps;
mod subjects;
mod tables;
mod tasks;
#[cfg(test)]
mod tests;
mod versions;
mod windows;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use blobs::{Blob, NewBlob};
pub use changes::Setup;
pub use cohorts::{CohortState, Ending, Placement, StoredSum, Sum};
pub use copy::Copied;
use covey_shared::{Code, Refusal};
pub use evaluations::Participation;
pub use history::Page;
pub use metrics::METRICS;
pub use nodes::{NodeId, NodeRow};
use object_store::ObjectStore;
pub use open::Location;
use pool::{Connection, Pool, Transaction};
pub use proposal::{Fingerprint, Proposal, Provenance, empty_tables};
use rand::RngExt;
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
pub use retention::Unneeded;
pub use rows::{Notes, Round, Served, Summary, TaskState, TestScore, Version};
pub use runs::Chosen;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use shards::TableChange;
pub use stamps::COMPARE_PERIOD;
pub use tasks::StoredTask;
pub use versions::{Commit, Head};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the database failed: {0}")]
    Database(sqlx::Error),
    #[error("the blob store failed: {0}")]
    Blobs(object_store::Error),
    #[error(
        "the blob store has lost its `database-id`, or has another database's: is its disk \
         unmounted? Nothing is stored or deleted until it is back"
    )]
    WrongBlobStore,
    #[error("the stored data is damaged: {0}")]
    Damaged(String),
    /// A blob's object is missing or altered. The text names no path, so anyone may hear it.
    #[error(
        "{0}. Copy that object from a backup, or send the same data again with `covey model push`, \
         `covey task update` or `covey table import`"
    )]
    Lost(String),
    #[error("the database or the blob store does not answer")]
    Silent,
    /// Nothing was changed, and trying again cannot help.
    #[error("this node has lost its lease, or the task has changed")]
    Superseded,
}

// These are not `#[from]`, which would make error reports print each cause twice.
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        METRICS.database_errors.inc();
        Self::Database(error)
    }
}

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> Self {
        METRICS.blob_errors.inc();
        Self::Blobs(error)
    }
}

/// The details may name paths, so they go to the log and not to the client.
impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        tracing::error!("{error}");
        Code::Unavailable.because(match error {
            StoreError::Lost(_) => error.to_string(),
            _ => "the aggregator's storage is failing; its log has the cause".into(),
        })
    }
}

/// A connection can lose a request without closing, as in a failover.
pub async fn in_time<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        METRICS.unanswered_calls.inc();
        Err(StoreError::Silent)
    })
}

/// The time in RFC 3339.
pub fn timestamp() -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string()
}

fn damaged(cause: impl ToString) -> StoreError {
    StoreError::Damaged(cause.to_string())
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("what is stored is plain data")
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, StoreError> {
    serde_json::from_str(text).map_err(damaged)
}

/// 128 bits from the system's generator, in hex.
fn random_name() -> String {
    hex::encode(UnwrapErr(SysRng).random::<[u8; 16]>())
}

#[derive(Clone)]
pub struct Store {
    database: Pool,
    /// For heartbeats alone, so that they never wait behind a crowd's queries.
    pulse: Pool,
    blobs: Arc<dyn ObjectStore>,
    /// Where those are, unless they are in S3.
    blob_folder: Option<PathBuf>,
    pairing: Arc<bucket::Pairing>,
    /// Held on a SQLite database, which therefore has no other node.
    lock: Option<Arc<File>>,
}

impl Store {
    async fn setting(&self, name: &str) -> Result<Option<String>, StoreError> {
        let select = sqlx::query_scalar("SELECT value FROM settings WHERE name = $1");
        Ok(select.bind(name).fetch_optional(&self.database).await?)
    }

    /// A value that all nodes share. The first to ask for it draws it.
    pub async fn secret(&self, name: &str) -> Result<String, StoreError> {
        let insert = "INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        let drawn = random_name() + &random_name();
        sqlx::query(insert).bind(name).bind(drawn).execute(&self.database).await?;
        self.setting(name).await?.ok_or_else(|| damaged(format!("no setting {name}")))
    }
}
