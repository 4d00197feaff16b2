//! Versions of a model, and the commit that adds one.

use bytes::Bytes;
use covey_shared::encoding::Encoding;
use covey_shared::wire::Outcome;
use covey_shared::{CohortId, Digest};
use sqlx::SqliteConnection;

use super::{Store, StoreError, damaged};
use crate::record::RoundRecord;
use crate::rounds::Head;

/// Everything that a round changes. It is stored whole or not at all.
pub struct Commit {
    pub head: Head,
    pub weights: Bytes,
    pub record: RoundRecord,
    pub cohort: CohortId,
    pub receipts: Vec<Digest>,
}

/// Returns whether the version was still free.
pub(super) async fn insert_version(
    connection: &mut SqliteConnection,
    task: &str,
    head: Head,
    record: Option<&RoundRecord>,
) -> Result<bool, StoreError> {
    let layout = head.encoding.layout();
    let insert = "INSERT INTO versions (task, version, weights, bits, exponent, parameters, record) \
                  VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING";
    let result = sqlx::query(insert)
        .bind(task)
        .bind(i64::from(head.version))
        .bind(head.weights.to_string())
        .bind(i64::from(layout.width.bits()))
        .bind(i64::from(head.encoding.exponent()))
        .bind(layout.values as i64)
        .bind(record.map(|record| serde_json::to_string(record).expect("a record is plain data")))
        .execute(connection)
        .await?;
    Ok(result.rows_affected() == 1)
}

impl Store {
    /// Returns whether the round is this cohort's. It is safe to repeat after any failure.
    pub async fn commit(&self, task: &str, commit: &Commit) -> Result<bool, StoreError> {
        self.put_blob(task, commit.head.weights, commit.weights.clone()).await?;
        let mut transaction = self.database.begin().await?;
        if !insert_version(&mut transaction, task, commit.head, Some(&commit.record)).await? {
            transaction.rollback().await?;
            return Ok(self.cohort_version(task, commit.cohort).await?.is_some());
        }
        let cohort = commit.cohort.to_string();
        let insert = sqlx::query("INSERT INTO cohorts (id, task, version) VALUES ($1, $2, $3)");
        insert
            .bind(&cohort)
            .bind(task)
            .bind(i64::from(commit.head.version))
            .execute(&mut *transaction)
            .await?;
        for receipt in &commit.receipts {
            let insert = sqlx::query("INSERT INTO receipts (cohort, receipt) VALUES ($1, $2)");
            insert.bind(&cohort).bind(receipt.to_string()).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        Ok(true)
    }

    async fn cohort_version(
        &self,
        task: &str,
        cohort: CohortId,
    ) -> Result<Option<i64>, StoreError> {
        let select = sqlx::query_scalar("SELECT version FROM cohorts WHERE id = $1 AND task = $2");
        Ok(select.bind(cohort.to_string()).bind(task).fetch_optional(&self.database).await?)
    }

    /// `None` if the cohort was never committed.
    pub async fn outcome(
        &self,
        task: &str,
        cohort: CohortId,
        receipt: Digest,
    ) -> Result<Option<Outcome>, StoreError> {
        let Some(version) = self.cohort_version(task, cohort).await? else { return Ok(None) };
        let select = sqlx::query("SELECT 1 FROM receipts WHERE cohort = $1 AND receipt = $2");
        let row = select
            .bind(cohort.to_string())
            .bind(receipt.to_string())
            .fetch_optional(&self.database)
            .await?;
        Ok(Some(Outcome::Committed { version: version as u32, counted: row.is_some() }))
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
        let select = "SELECT version, weights, bits, exponent, parameters FROM versions \
                      WHERE task = $1 AND version <= $2 ORDER BY version DESC LIMIT 1";
        let row: Option<(i64, String, i64, i64, i64)> = sqlx::query_as(select)
            .bind(task)
            .bind(i64::from(version))
            .fetch_optional(&self.database)
            .await?;
        let Some((version, weights, bits, exponent, parameters)) = row else { return Ok(None) };
        let encoding =
            Encoding::new(bits as u8, exponent as i16, parameters as u32).ok_or_else(|| {
                damaged(format!("version {version} of task {task:?} has an unknown encoding"))
            })?;
        Ok(Some(Head {
            version: version as u32,
            weights: weights.parse().map_err(damaged)?,
            encoding,
        }))
    }

    pub async fn history(&self, task: &str) -> Result<Vec<RoundRecord>, StoreError> {
        let select =
            "SELECT record FROM versions WHERE task = $1 AND record IS NOT NULL ORDER BY version";
        let rows: Vec<String> =
            sqlx::query_scalar(select).bind(task).fetch_all(&self.database).await?;
        rows.iter().map(|record| serde_json::from_str(record).map_err(damaged)).collect()
    }
}
