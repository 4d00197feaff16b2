//! A batch's row. It goes from `open` through `closed`, `fixed` and `summed` to `committed`, or to
//! `failed`, and each move is a compare-and-swap.

use std::collections::HashSet;
use std::time::SystemTime;

use covey_rounds::{BatchSpec, Workload};
use covey_shared::CohortId;
use covey_shared::batch::BatchId;

use crate::columns::{from_json, to_json};
use crate::error::damaged;
use crate::failures::insert_failure;
use crate::pool::Transaction;
use crate::{Store, StoreError, StoredTask, windows};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchState {
    Open,
    /// It takes no more reports, and its last ones are being verified.
    Closed,
    /// Its list of reports never changes, and the helper may have released it.
    Fixed,
    /// It trains, and its sum waits for the commit as that of the cohort with the same id.
    Summed,
    /// Its helper is yet to hear of that.
    Failed,
}

/// A batch that its task's host has not finished with.
pub struct BatchRow {
    pub spec: BatchSpec,
    pub state: BatchState,
    /// Those that it holds, which the rejected ones are not among.
    pub reports: u32,
    pub unverified: u32,
    pub rejected: u32,
    pub first_report: Option<SystemTime>,
}

type Columns = (String, String, i64, i64, i64, Option<String>);

impl BatchRow {
    fn new(columns: Columns) -> Result<Self, StoreError> {
        let (spec, state, reports, unverified, rejected, first_report) = columns;
        let state = match &*state {
            "open" => BatchState::Open,
            "closed" => BatchState::Closed,
            "fixed" => BatchState::Fixed,
            "summed" => BatchState::Summed,
            "failed" => BatchState::Failed,
            other => return Err(damaged(format!("an unfinished batch is {other}"))),
        };
        let first_report = first_report.as_deref().map(humantime::parse_rfc3339).transpose();
        Ok(Self {
            spec: from_json(&spec)?,
            state,
            reports: reports as u32,
            unverified: unverified as u32,
            rejected: rejected as u32,
            first_report: first_report.map_err(damaged)?,
        })
    }
}

/// Returns whether the batch was in the state `from`.
pub(super) async fn swap_state(
    transaction: &mut Transaction,
    id: BatchId,
    from: &str,
    to: &str,
) -> Result<bool, StoreError> {
    let update = "UPDATE batches SET state = $3, spec = CASE WHEN $3 <> 'committed' THEN spec END \
                  WHERE id = $1 AND state = $2";
    let update = sqlx::query(update).bind(id.to_string()).bind(from).bind(to);
    Ok(update.execute(&mut **transaction).await?.rows_affected() == 1)
}

/// Gives a batch the state in which the cohort with its sum has ended, if the cohort is a batch's.
pub async fn end_summed(
    transaction: &mut Transaction,
    cohort: CohortId,
    state: &str,
) -> Result<(), StoreError> {
    swap_state(transaction, BatchId(cohort.0), "summed", state).await.map(drop)
}

/// Gives the senders back what their reports cost them, for a batch that nobody will ever read.
async fn refund(
    transaction: &mut Transaction,
    task: &str,
    id: &str,
    version: i64,
) -> Result<(), StoreError> {
    transaction.allow_slow_queries();
    let update = "UPDATE subjects SET uploads = uploads - 1 WHERE task = $1 \
                  AND subject IN (SELECT subject FROM reports WHERE batch = $2)";
    sqlx::query(update).bind(task).bind(id).execute(&mut **transaction).await?;
    let delete = "DELETE FROM evaluators WHERE task = $1 AND version = $3 AND cohort = $2";
    sqlx::query(delete).bind(task).bind(id).bind(version).execute(&mut **transaction).await?;
    Ok(())
}

/// Fails a batch that has no sum yet.
async fn fail(
    transaction: &mut Transaction,
    task: &str,
    id: &str,
    cause: &str,
) -> Result<(), StoreError> {
    let select = "SELECT kind, version, state, reports FROM batches WHERE id = $1 AND task = $2 \
                  AND state IN ('open', 'closed', 'fixed')";
    let row: Option<(String, i64, String, i64)> =
        sqlx::query_as(select).bind(id).bind(task).fetch_optional(&mut **transaction).await?;
    let Some((kind, version, state, reports)) = row else { return Ok(()) };
    let update = sqlx::query("UPDATE batches SET state = 'failed', unverified = 0 WHERE id = $1");
    update.bind(id).execute(&mut **transaction).await?;
    if reports > 0 {
        if state != "fixed" {
            refund(transaction, task, id, version).await?;
        }
        tracing::warn!(task, reports, "{cause}");
        insert_failure(transaction, task, &kind, cause, None).await?;
    }
    Ok(())
}

/// Fails the task's batches that have no sum yet: those of one kind, or all.
pub async fn fail_unfinished(
    transaction: &mut Transaction,
    task: &str,
    kind: Option<&str>,
    cause: &str,
) -> Result<(), StoreError> {
    let select =
        sqlx::query_as("SELECT id, kind FROM batches WHERE task = $1 AND spec IS NOT NULL");
    let rows: Vec<(String, String)> = select.bind(task).fetch_all(&mut **transaction).await?;
    for (id, _) in rows.iter().filter(|(_, own)| kind.is_none_or(|kind| kind == own)) {
        fail(transaction, task, id, cause).await?;
    }
    Ok(())
}

impl Store {
    /// Writes a batch that the helper has opened. It is safe to repeat.
    pub async fn add_batch(&self, task: &StoredTask, spec: &BatchSpec) -> Result<(), StoreError> {
        let terms = &spec.signed.terms;
        let mut transaction = self.begin_as_host(task).await?;
        let insert = "INSERT INTO batches (id, task, kind, version, state, spec, promise, \
                      max_reports, bits, lanes, totals, expiry, number) VALUES ($1, $2, $3, $4, \
                      'open', $5, $6, $7, $8, $9, $10, $11, (SELECT COALESCE(MAX(number), 0) + 1 \
                      FROM batches WHERE task = $2 AND spec IS NOT NULL)) ON CONFLICT DO NOTHING";
        sqlx::query(insert)
            .bind(terms.batch.to_string())
            .bind(task.name())
            .bind(spec.workload.kind())
            .bind(i64::from(spec.workload.version()))
            .bind(to_json(spec))
            .bind(to_json(&spec.guarantee))
            .bind(i64::from(terms.max_reports))
            .bind(i64::from(terms.layout.width.bits()))
            .bind(terms.layout.values as i64)
            .bind(terms.layout.totals as i64)
            .bind(i64::try_from(terms.expiry).unwrap_or(i64::MAX))
            .execute(&mut *transaction)
            .await?;
        if let Workload::Report(spec) = &spec.workload {
            windows::open(&mut transaction, task.name(), spec).await?;
        }
        Ok(transaction.commit_unstamped().await?)
    }

    /// Oldest first.
    pub async fn batches(&self, task: &StoredTask) -> Result<Vec<BatchRow>, StoreError> {
        let select = "SELECT spec, state, reports, unverified, rejected, first_report FROM batches \
                      WHERE task = $1 AND spec IS NOT NULL ORDER BY number";
        let rows = sqlx::query_as(select).bind(task.name()).fetch_all(&self.database).await?;
        rows.into_iter().map(BatchRow::new).collect()
    }

    /// The names of the tasks that have reports to verify.
    pub async fn unverified_tasks(&self) -> Result<HashSet<String>, StoreError> {
        let select = "SELECT task FROM batches WHERE reports > 0 AND unverified > 0";
        Ok(sqlx::query_scalar(select).fetch_all(&self.database).await?.into_iter().collect())
    }

    /// From here on the batch takes no report.
    pub async fn close_batch(&self, task: &StoredTask, id: BatchId) -> Result<(), StoreError> {
        let mut transaction = self.begin_as_host(task).await?;
        swap_state(&mut transaction, id, "open", "closed").await?;
        Ok(transaction.commit_unstamped().await?)
    }

    /// Gives up a batch that has no sum yet, and its reports. If it had any, the cause is recorded.
    pub async fn fail_batch(
        &self,
        task: &StoredTask,
        id: BatchId,
        cause: &str,
    ) -> Result<(), StoreError> {
        let mut transaction = self.begin_as_host(task).await?;
        fail(&mut transaction, task.name(), &id.to_string(), cause).await?;
        transaction.commit().await?;
        self.clear_reports(task).await;
        Ok(())
    }

    /// Fails an open batch unless it holds a report. Returns whether it has failed.
    pub async fn drop_batch(&self, task: &StoredTask, id: BatchId) -> Result<bool, StoreError> {
        let mut transaction = self.begin_as_host(task).await?;
        let update = "UPDATE batches SET state = 'failed' WHERE id = $1 \
                      AND (state = 'open' AND reports = 0 OR state = 'failed')";
        let update = sqlx::query(update).bind(id.to_string()).execute(&mut *transaction);
        let has_failed = update.await?.rows_affected() == 1;
        transaction.commit_unstamped().await?;
        Ok(has_failed)
    }

    /// Notes that the helper has heard that the batch failed, or never will.
    pub async fn batch_discarded(&self, id: BatchId) -> Result<(), StoreError> {
        let update =
            sqlx::query("UPDATE batches SET spec = NULL WHERE id = $1 AND state = 'failed'");
        update.bind(id.to_string()).execute(&self.database).await?;
        Ok(())
    }
}
