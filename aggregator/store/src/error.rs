//! How a call to the store fails, and what a client hears of that.

use std::time::Duration;

use covey_shared::{Code, Refusal};

use super::METRICS;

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

pub fn damaged(cause: impl ToString) -> StoreError {
    StoreError::Damaged(cause.to_string())
}
