//! Cohorts whose sums count: who was in them, and until their round commits, the sums themselves.

use covey_shared::encoding::Aggregate;
use covey_shared::{CohortId, Digest};
use futures_util::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use sqlx::SqliteConnection;

use super::{Store, StoreError, blobs, damaged};

pub struct Counted {
    pub id: CohortId,
    /// Of the clients whose updates are in the sum.
    pub receipts: Vec<Digest>,
}

/// What the store knows of a cohort.
pub enum Standing {
    Unknown,
    /// Its round is still open.
    Summed {
        clients: u32,
    },
    Committed {
        version: u32,
        counted: bool,
    },
}

/// The `sum` column. The values are a blob of little-endian `f64`s with this hash.
#[derive(Serialize, Deserialize)]
struct Summary<A> {
    digest: String,
    totals: A,
}

/// Apart from the task's other blobs, which anyone may download.
fn sums_folder(task: &str) -> Path {
    blobs::folder(task).join("sums")
}

fn sum_path(task: &str, cohort: CohortId) -> Path {
    sums_folder(task).join(cohort.to_string())
}

/// Does nothing if the cohort is there already.
pub(super) async fn insert_cohort(
    connection: &mut SqliteConnection,
    task: &str,
    version: u32,
    counted: &Counted,
    sum: Option<String>,
) -> Result<(), StoreError> {
    let id = counted.id.to_string();
    let insert = "INSERT INTO cohorts (id, task, version, sum) VALUES ($1, $2, $3, $4) \
                  ON CONFLICT DO NOTHING";
    let insert = sqlx::query(insert).bind(&id).bind(task).bind(i64::from(version)).bind(sum);
    if insert.execute(&mut *connection).await?.rows_affected() == 0 {
        return Ok(());
    }
    for receipts in counted.receipts.chunks(1000) {
        sqlx::QueryBuilder::new("INSERT INTO receipts (cohort, receipt) ")
            .push_values(receipts, |mut row, receipt| {
                row.push_bind(&id).push_bind(receipt.to_string());
            })
            .build()
            .execute(&mut *connection)
            .await?;
    }
    Ok(())
}

impl Store {
    /// Keeps a sum for the round that will make `version`. It is safe to repeat after any failure.
    pub async fn put_sum(
        &self,
        task: &str,
        version: u32,
        counted: &Counted,
        aggregate: &Aggregate,
    ) -> Result<(), StoreError> {
        let values = aggregate.sum.clone();
        let encode = tokio::task::spawn_blocking(move || {
            let bytes: Vec<u8> = values.into_iter().flat_map(f64::to_le_bytes).collect();
            (Digest::of(&bytes).to_string(), bytes)
        });
        let (digest, bytes) = encode.await.expect("hashing does not panic");
        let summary = serde_json::to_string(&Summary { digest, totals: aggregate });
        self.blobs.put(&sum_path(task, counted.id), bytes.into()).await?;
        let mut transaction = self.database.begin().await?;
        let summary = summary.expect("a summary is plain data");
        insert_cohort(&mut transaction, task, version, counted, Some(summary)).await?;
        Ok(transaction.commit().await?)
    }

    /// The cohorts whose sums wait for `version`. Any other sum is what a crash left, and is deleted.
    pub async fn summed_cohorts(
        &self,
        task: &str,
        version: u32,
    ) -> Result<Vec<CohortId>, StoreError> {
        let stale = "DELETE FROM cohorts WHERE task = $1 AND version < $2 AND sum IS NOT NULL";
        sqlx::query(stale).bind(task).bind(i64::from(version)).execute(&self.database).await?;
        let select = "SELECT id FROM cohorts WHERE task = $1 AND sum IS NOT NULL";
        let ids: Vec<String> =
            sqlx::query_scalar(select).bind(task).fetch_all(&self.database).await?;
        let files: Vec<_> = self.blobs.list(Some(&sums_folder(task))).try_collect().await?;
        for file in files {
            if !ids.iter().any(|id| file.location.filename() == Some(id)) {
                self.blobs.delete(&file.location).await?;
            }
        }
        ids.iter().map(|id| id.parse().map_err(damaged)).collect()
    }

    pub async fn sum(&self, task: &str, cohort: CohortId) -> Result<Aggregate, StoreError> {
        let select = sqlx::query_scalar("SELECT sum FROM cohorts WHERE id = $1");
        let summary: String = select.bind(cohort.to_string()).fetch_one(&self.database).await?;
        let Summary::<Aggregate> { digest, totals } =
            serde_json::from_str(&summary).map_err(damaged)?;
        let bytes = self.read(&sum_path(task, cohort), digest.parse().map_err(damaged)?).await?;
        let sum = bytes.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word)).collect();
        Ok(Aggregate { sum, ..totals })
    }

    /// Deletes the sums of a closed round, and those of its cohorts that it did not commit.
    pub async fn drop_sums(&self, task: &str, cohorts: &[CohortId]) -> Result<(), StoreError> {
        for &cohort in cohorts {
            let delete = sqlx::query("DELETE FROM cohorts WHERE id = $1 AND sum IS NOT NULL");
            delete.bind(cohort.to_string()).execute(&self.database).await?;
            match self.blobs.delete(&sum_path(task, cohort)).await {
                Err(object_store::Error::NotFound { .. }) => {}
                deleted => deleted?,
            }
        }
        Ok(())
    }

    /// The version that holds the cohort's sum, or else its summary.
    async fn cohort(
        &self,
        task: &str,
        cohort: CohortId,
    ) -> Result<Option<(i64, Option<String>)>, StoreError> {
        let select = sqlx::query_as("SELECT version, sum FROM cohorts WHERE id = $1 AND task = $2");
        Ok(select.bind(cohort.to_string()).bind(task).fetch_optional(&self.database).await?)
    }

    pub(super) async fn is_committed(&self, task: &str, id: CohortId) -> Result<bool, StoreError> {
        Ok(matches!(self.cohort(task, id).await?, Some((_, None))))
    }

    pub async fn standing(
        &self,
        task: &str,
        cohort: CohortId,
        receipt: Digest,
    ) -> Result<Standing, StoreError> {
        let Some((version, sum)) = self.cohort(task, cohort).await? else {
            return Ok(Standing::Unknown);
        };
        if let Some(summary) = sum {
            let Summary::<Aggregate> { totals, .. } =
                serde_json::from_str(&summary).map_err(damaged)?;
            return Ok(Standing::Summed { clients: totals.clients + totals.dropped });
        }
        let select = sqlx::query("SELECT 1 FROM receipts WHERE cohort = $1 AND receipt = $2");
        let select = select.bind(cohort.to_string()).bind(receipt.to_string());
        let counted = select.fetch_optional(&self.database).await?.is_some();
        Ok(Standing::Committed { version: version as u32, counted })
    }
}
