//! Deletes the reports of the batches that have ended. It follows the transaction that ends a
//! batch, a few thousand rows at a time, so that a large batch keeps no lock for long.

use sqlx::AssertSqlSafe;

use super::report::RECEIPT_DIGITS;
use crate::{Store, StoreError, StoredTask};

const REPORTS_AT_ONCE: i64 = 5000;

impl Store {
    /// Leaves a receipt of each report that counted. What a failure leaves, the next call deletes.
    pub async fn clear_reports(&self, task: &StoredTask) {
        match self.clear_ended(task).await {
            Ok(()) | Err(StoreError::Superseded) => {}
            Err(error) => tracing::warn!(task = task.name(), "cannot delete reports yet: {error}"),
        }
    }

    async fn clear_ended(&self, task: &StoredTask) -> Result<(), StoreError> {
        let select = "SELECT id, state FROM batches WHERE task = $1 AND reports > 0 \
                      AND state IN ('committed', 'failed')";
        let ended: Vec<(String, String)> =
            sqlx::query_as(select).bind(task.name()).fetch_all(&self.database).await?;
        for (id, state) in ended {
            while self.clear_some(task, &id, state == "committed").await? {}
        }
        Ok(())
    }

    /// Returns whether any are left.
    async fn clear_some(
        &self,
        task: &StoredTask,
        id: &str,
        has_counted: bool,
    ) -> Result<bool, StoreError> {
        let mut transaction = self.begin_on(task).await?;
        let select =
            "SELECT serial FROM reports WHERE batch = $1 ORDER BY serial LIMIT 1 OFFSET $2";
        let select = sqlx::query_scalar::<_, i64>(select).bind(id).bind(REPORTS_AT_ONCE);
        let first_kept = select.fetch_optional(&mut *transaction).await?;
        let end = first_kept.unwrap_or(i64::MAX);
        if has_counted {
            let insert = format!(
                "INSERT INTO receipts (batch, receipt) SELECT batch, \
                 SUBSTR(digest, 1, {RECEIPT_DIGITS}) FROM reports WHERE batch = $1 AND serial < $2"
            );
            sqlx::query(AssertSqlSafe(insert))
                .bind(id)
                .bind(end)
                .execute(&mut *transaction)
                .await?;
        }
        let delete = sqlx::query("DELETE FROM reports WHERE batch = $1 AND serial < $2");
        let deleted = delete.bind(id).bind(end).execute(&mut *transaction).await?.rows_affected();
        let update = sqlx::query("UPDATE batches SET reports = reports - $2 WHERE id = $1");
        update.bind(id).bind(deleted as i64).execute(&mut *transaction).await?;
        let delete = "DELETE FROM packs WHERE batch = $1 AND last_serial < $2 RETURNING object";
        let delete = sqlx::query_scalar(delete).bind(id).bind(end);
        let objects = delete.fetch_all(&mut *transaction).await?;
        transaction.commit().await?;
        self.discard(objects).await;
        Ok(first_kept.is_some())
    }
}
