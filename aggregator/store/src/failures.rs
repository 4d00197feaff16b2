//! The attempts at a round, and the cohorts, that added nothing to the model.

use covey_rounds::record::{CohortStats, Failure};

use super::columns::{from_json, random_name, timestamp, to_json};
use super::pool::Transaction;
use super::{Store, StoreError, StoredTask};

const KEPT_FAILURES: i64 = 1000;

pub(super) async fn insert_failure(
    transaction: &mut Transaction,
    task: &str,
    kind: &str,
    cause: &str,
    stats: Option<&CohortStats>,
) -> Result<(), StoreError> {
    let insert = "INSERT INTO failures (task, time, run, round, cause, report, kind, id) \
                  SELECT task, $2, run, round + 1, $3, $4, $5, $6 FROM versions WHERE task = $1 \
                  ORDER BY version DESC LIMIT 1";
    let insert = sqlx::query(insert).bind(task).bind(timestamp()).bind(cause);
    insert
        .bind(stats.map(to_json))
        .bind(kind)
        .bind(random_name())
        .execute(&mut **transaction)
        .await?;
    // Not by time alone, or those from a clock that was ahead would push out all that follow.
    let prune = "DELETE FROM failures WHERE task = $1 AND (run, round, time) <= \
                 (SELECT run, round, time FROM failures WHERE task = $1 \
                 ORDER BY run DESC, round DESC, time DESC LIMIT 1 OFFSET $2)";
    sqlx::query(prune).bind(task).bind(KEPT_FAILURES).execute(&mut **transaction).await?;
    Ok(())
}

impl Store {
    pub async fn record_failure(&self, task: &StoredTask, cause: &str) -> Result<(), StoreError> {
        let mut transaction = self.begin_as_host(task).await?;
        let kind = if task.task.statistics.is_some() { "report" } else { "train" };
        insert_failure(&mut transaction, task.name(), kind, cause, None).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn failures(&self, task: &str, run: u32) -> Result<Vec<Failure>, StoreError> {
        let select = "SELECT kind, round, cause, time, report FROM failures \
                      WHERE task = $1 AND run = $2 ORDER BY round, time";
        let select = sqlx::query_as(select).bind(task).bind(i64::from(run));
        let rows: Vec<(String, i64, String, String, Option<String>)> =
            select.fetch_all(&self.database).await?;
        rows.into_iter()
            .map(|(kind, round, cause, time, stats)| {
                let stats = stats.as_deref().map(from_json).transpose()?;
                Ok(Failure { kind, round: round as u32, cause, time, stats })
            })
            .collect()
    }
}
