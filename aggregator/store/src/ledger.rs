//! The privacy ledger: how many cohorts a task has sealed under each of its guarantees.

use covey_shared::privacy::{DpGuarantee, Entry, Spent};

use super::columns::{from_json, to_json};
use super::pool::Transaction;
use super::{Store, StoreError, StoredTask};

/// Enters a cohort as it seals, and a batch as its list is fixed. Neither has a sum that anyone can
/// read by then, so no crash can hide one.
pub(super) async fn enter(
    transaction: &mut Transaction,
    task: &str,
    guarantee: Option<DpGuarantee>,
) -> Result<(), StoreError> {
    let insert = "INSERT INTO ledger (task, promise, cohorts) VALUES ($1, $2, 1) \
                  ON CONFLICT (task, promise) DO UPDATE SET cohorts = ledger.cohorts + 1";
    let insert = sqlx::query(insert).bind(task).bind(to_json(&guarantee));
    insert.execute(&mut **transaction).await?;
    Ok(())
}

impl Store {
    /// `None` for a task that has never had `[privacy]`.
    pub async fn spent(&self, task: &StoredTask) -> Result<Option<Spent>, StoreError> {
        let select = "SELECT promise, cohorts FROM ledger WHERE task = $1 ORDER BY promise";
        let rows: Vec<(String, i64)> =
            sqlx::query_as(select).bind(task.name()).fetch_all(&self.database).await?;
        let entry = |(guarantee, cohorts): (String, i64)| {
            Ok(Entry { guarantee: from_json(&guarantee)?, cohorts: cohorts as u64 })
        };
        let entries: Result<Vec<Entry>, StoreError> = rows.into_iter().map(entry).collect();
        Ok(Spent::of(&entries?, task.guarantee))
    }
}
