//! Keeps track of the reports that the helper has verified, and deletes those that it rejects.

use covey_shared::batch::{BatchId, Part};
use sqlx::AssertSqlSafe;

use super::report::read_part;
use crate::pool::Transaction;
use crate::subjects::list;
use crate::{Store, StoreError, StoredTask};

/// Bounds the length of a statement.
const REJECTED_AT_ONCE: usize = 1000;

/// The oldest of a batch's reports that the helper has not seen.
pub struct Unverified {
    pub parts: Vec<Part>,
    serials: Vec<i64>,
}

/// Deletes the reports with these serials, which rise, so that they take no room in their batch. A
/// token's subject has still spent its participation. Gives the objects that no report is in any more.
pub(super) async fn reject(
    transaction: &mut Transaction,
    task: &str,
    id: BatchId,
    serials: &[i64],
) -> Result<Vec<String>, StoreError> {
    let (id, mut objects) = (id.to_string(), Vec::new());
    for serials in serials.chunks(REJECTED_AT_ONCE) {
        let chosen = format!("batch = $1 AND serial IN ({})", list(serials, i64::to_string));
        // Anyone can invent dedup tags, so these rows must go too.
        let delete = format!(
            "DELETE FROM evaluators WHERE task = $2 AND cohort = $1 \
             AND name IN (SELECT device FROM reports WHERE {chosen})"
        );
        let delete = sqlx::query(AssertSqlSafe(delete)).persistent(false).bind(&id).bind(task);
        delete.execute(&mut **transaction).await?;
        let delete = sqlx::query(AssertSqlSafe(format!("DELETE FROM reports WHERE {chosen}")));
        let deleted = delete.persistent(false).bind(&id).execute(&mut **transaction).await?;
        let update =
            "UPDATE batches SET reports = reports - $2, rejected = rejected + $2 WHERE id = $1";
        let update = sqlx::query(update).bind(&id).bind(deleted.rows_affected() as i64);
        update.execute(&mut **transaction).await?;
        let delete = "DELETE FROM packs WHERE batch = $1 AND last_serial >= $2 AND first_serial <= $3 \
                      AND NOT EXISTS (SELECT 1 FROM reports r WHERE r.batch = $1 \
                      AND r.serial BETWEEN packs.first_serial AND packs.last_serial) RETURNING object";
        let delete = sqlx::query_scalar::<_, String>(delete).bind(&id).bind(serials[0]);
        objects
            .extend(delete.bind(serials[serials.len() - 1]).fetch_all(&mut **transaction).await?);
    }
    Ok(objects)
}

impl Store {
    /// It has no parts once all are verified.
    pub async fn unverified(&self, id: BatchId, limit: u32) -> Result<Unverified, StoreError> {
        let select = "SELECT serial, part FROM reports WHERE batch = $1 AND serial > \
                      (SELECT verified_serial FROM batches WHERE id = $1) ORDER BY serial LIMIT $2";
        let select = sqlx::query_as(select).bind(id.to_string()).bind(i64::from(limit));
        let rows: Vec<(i64, String)> = select.fetch_all(&self.database).await?;
        let parts = rows.iter().map(|(_, part)| read_part(part));
        let parts = parts.collect::<Result<_, _>>()?;
        Ok(Unverified { parts, serials: rows.iter().map(|&(serial, ..)| serial).collect() })
    }

    /// `opens` has the helper's answer for each part. It is safe to repeat.
    pub async fn note_verified(
        &self,
        task: &StoredTask,
        id: BatchId,
        Unverified { serials, .. }: &Unverified,
        opens: &[bool],
    ) -> Result<(), StoreError> {
        let answered = &serials[..serials.len().min(opens.len())];
        let (Some(first), Some(last)) = (answered.first(), answered.last()) else { return Ok(()) };
        let mut transaction = self.begin_as_host(task).await?;
        let update = "UPDATE batches SET verified_serial = $3, unverified = unverified - $4 \
                      WHERE id = $1 AND verified_serial < $2 AND state IN ('open', 'closed')";
        let update = sqlx::query(update).bind(id.to_string()).bind(first).bind(last);
        let update = update.bind(answered.len() as i64).execute(&mut *transaction);
        if update.await?.rows_affected() == 0 {
            return Ok(());
        }
        let rejected = answered.iter().zip(opens).filter(|(_, opens)| !**opens);
        let rejected = Vec::from_iter(rejected.map(|(&serial, _)| serial));
        if rejected.is_empty() {
            return Ok(transaction.commit_unstamped().await?);
        }
        let objects = reject(&mut transaction, task.name(), id, &rejected).await?;
        transaction.commit().await?;
        self.discard(objects).await;
        Ok(())
    }
}
