//! Versions of a model, and the commit that adds one.

use bytes::Bytes;
use covey_shared::encoding::Scale;
use covey_shared::wire::ModelInfo;
use covey_shared::{CohortId, Digest};
use sqlx::SqliteConnection;

use super::cohorts::{Counted, insert_cohort};
use super::{Store, StoreError, damaged};
use crate::record::RoundRecord;

/// A committed version, and what is expected of the updates to it.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub version: u32,
    pub weights: Digest,
    pub scale: Scale,
}

impl Head {
    pub fn model_info(self, graph: Digest, data: Digest) -> ModelInfo {
        ModelInfo { version: self.version, graph, weights: self.weights, data, quantized: false }
    }
}

/// Everything that a round changes. It is stored whole or not at all.
pub struct Commit {
    pub head: Head,
    pub weights: Bytes,
    pub record: RoundRecord,
    /// The round's cohorts: those whose sums are in the store, and one that may not be.
    pub stored: Vec<CohortId>,
    pub last: Option<Counted>,
}

/// Returns whether the version was still free.
pub(super) async fn insert_version(
    connection: &mut SqliteConnection,
    task: &str,
    head: Head,
    record: Option<&RoundRecord>,
) -> Result<bool, StoreError> {
    let insert = "INSERT INTO versions (task, version, weights, scale, record) \
                  VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
    let result = sqlx::query(insert)
        .bind(task)
        .bind(i64::from(head.version))
        .bind(head.weights.to_string())
        .bind(serde_json::to_string(&head.scale).expect("a scale is plain data"))
        .bind(record.map(|record| serde_json::to_string(record).expect("a record is plain data")))
        .execute(connection)
        .await?;
    Ok(result.rows_affected() == 1)
}

impl Store {
    /// Returns whether the round is this commit's. It is safe to repeat after any failure.
    pub async fn commit(&self, task: &str, commit: &Commit) -> Result<bool, StoreError> {
        self.put_blob(task, commit.head.weights, commit.weights.clone()).await?;
        let mut transaction = self.database.begin().await?;
        if !insert_version(&mut transaction, task, commit.head, Some(&commit.record)).await? {
            transaction.rollback().await?;
            let cohort = commit.last.iter().map(|last| &last.id).chain(&commit.stored).next();
            return self.is_committed(task, *cohort.expect("a round has a cohort")).await;
        }
        for cohort in &commit.stored {
            let update = sqlx::query("UPDATE cohorts SET sum = NULL WHERE id = $1");
            update.bind(cohort.to_string()).execute(&mut *transaction).await?;
        }
        if let Some(last) = &commit.last {
            insert_cohort(&mut transaction, task, commit.head.version, last, None).await?;
        }
        transaction.commit().await?;
        Ok(true)
    }

    pub async fn head(&self, task: &str) -> Result<Head, StoreError> {
        self.newest_up_to(task, u32::MAX)
            .await?
            .ok_or_else(|| damaged(format!("task {task:?} has no version")))
    }

    pub async fn version(&self, task: &str, version: u32) -> Result<Option<Head>, StoreError> {
        Ok(self.newest_up_to(task, version).await?.filter(|head| head.version == version))
    }

    async fn newest_up_to(&self, task: &str, version: u32) -> Result<Option<Head>, StoreError> {
        let select = "SELECT version, weights, scale FROM versions \
                      WHERE task = $1 AND version <= $2 ORDER BY version DESC LIMIT 1";
        let row: Option<(i64, String, String)> = sqlx::query_as(select)
            .bind(task)
            .bind(i64::from(version))
            .fetch_optional(&self.database)
            .await?;
        let Some((version, weights, scale)) = row else { return Ok(None) };
        Ok(Some(Head {
            version: version as u32,
            weights: weights.parse().map_err(damaged)?,
            scale: serde_json::from_str(&scale).map_err(damaged)?,
        }))
    }

    /// The records from round `first` on.
    pub async fn history(&self, task: &str, first: u32) -> Result<Vec<RoundRecord>, StoreError> {
        let select = "SELECT record FROM versions WHERE task = $1 AND version >= $2 AND record IS NOT NULL ORDER BY version";
        let rows: Vec<String> = sqlx::query_scalar(select)
            .bind(task)
            .bind(i64::from(first))
            .fetch_all(&self.database)
            .await?;
        rows.iter().map(|record| serde_json::from_str(record).map_err(damaged)).collect()
    }
}
