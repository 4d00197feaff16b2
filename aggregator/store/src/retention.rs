//! Which of a task's blobs and cohorts are still of use, and the removal of the others. A version's
//! row always stays; it is retained while its weights and any manifest have rows in `blobs`.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::history::RETAINED;
use super::pool::{Connection, Transaction};
use super::runs::Runs;
use super::{Head, Store, StoreError, StoredTask};

/// How long a client that lost its last reply can still learn whether it counted.
const OUTCOME_AGE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// How long after its batch's expiry a report that is sent again is still known to have counted.
const RECEIPT_AGE: Duration = Duration::from_secs(90 * 24 * 60 * 60);
/// The versions that clients may be told to download for a batch.
const IN_BATCHES: &str = "SELECT version FROM batches WHERE task = $1 AND spec IS NOT NULL \
                          AND state IN ('open', 'closed', 'fixed') AND kind <> 'report'";
/// Bounds the time for which a task's row is locked.
const MOST_AT_ONCE: usize = 1000;

/// A shard outlasts every manifest that names it, so a version that is retained has all of its rows.
async fn unneeded(
    connection: &mut Connection,
    stored: &StoredTask,
) -> Result<Vec<String>, StoreError> {
    connection.allow_slow_queries();
    let (server, trained_on) = (&stored.task.server, stored.task.max_staleness() + 1);
    let runs = Runs::read(connection, stored.name()).await?;
    let (run, latest) = runs.latest();
    let before = |count: u32| i64::from(latest) - i64::from(count);
    let too_old = before(server.keep_versions.unwrap_or(u32::MAX).max(trained_on));
    let in_use = Vec::from_iter(runs.in_use().iter().map(u32::to_string)).join(", ");
    let kept = format!(
        "(v.version > $2 OR v.version IN ({in_use}) OR v.version IN ({IN_BATCHES}) \
         OR v.run = $3 AND v.score IS NULL \
         AND EXISTS (SELECT 1 FROM tasks WHERE name = $1 AND test IS NOT NULL))"
    );
    let select = format!(
        "SELECT digest FROM blobs b WHERE task = $1 AND of_version <= $4
        AND NOT EXISTS (SELECT 1 FROM versions v WHERE task = $1 AND v.data = b.digest)
        AND NOT EXISTS (SELECT 1 FROM versions v WHERE task = $1 AND v.weights = b.digest AND {kept})
        AND NOT EXISTS (SELECT 1 FROM versions v WHERE task = $1 AND v.tables = b.digest AND {kept})
        EXCEPT SELECT test FROM tasks WHERE name = $1
        EXCEPT SELECT graph FROM runs r CROSS JOIN versions v
            WHERE r.task = $1 AND v.task = $1 AND v.version = r.first_version
        EXCEPT SELECT optimizer FROM versions WHERE task = $1 AND version >= $5
        EXCEPT SELECT slots FROM versions WHERE task = $1 AND version >= $5
        EXCEPT SELECT quantized FROM versions WHERE task = $1 AND version > $6
        EXCEPT SELECT quantized FROM versions WHERE task = $1 AND version IN ({IN_BATCHES})
        EXCEPT SELECT digest FROM shards s WHERE s.task = $1 AND (until IS NULL OR EXISTS (
            SELECT 1 FROM versions v JOIN blobs b ON b.task = v.task AND b.digest = v.tables
            WHERE v.task = $1 AND v.version >= s.since AND v.version < s.until))"
    );
    // While every version is kept, those blobs need no look.
    let of_versions = i64::from(server.keep_versions.is_some());
    let select = sqlx::query_scalar(AssertSqlSafe(select)).persistent(false).bind(stored.name());
    let select = select.bind(too_old).bind(i64::from(run)).bind(of_versions);
    Ok(select.bind(i64::from(latest)).bind(before(trained_on)).fetch_all(connection).await?)
}

/// Notes that a version's weights and manifest go only by `server.keep_versions`. It saves time
/// and nothing else: a blob without the mark is looked up among the versions.
pub(super) async fn mark_blobs(
    transaction: &mut Transaction,
    task: &str,
    head: &Head,
) -> Result<(), StoreError> {
    let update = "UPDATE blobs SET of_version = 1 WHERE task = $1 AND digest IN ($2, $3)";
    let update = sqlx::query(update).bind(task).bind(head.weights.to_string());
    update
        .bind(head.tables.unwrap_or(head.weights).to_string())
        .execute(&mut **transaction)
        .await?;
    Ok(())
}

/// Since when each of a task's blobs has been unneeded, by digest.
#[derive(Default)]
pub struct Unneeded(HashMap<String, Instant>);

impl Unneeded {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Deletes the blobs that have been unneeded for the grace period, in which a download or a
    /// backup that has heard of them can still read them.
    pub async fn prune(
        &mut self,
        store: &Store,
        task: &StoredTask,
        grace: Duration,
        now: Instant,
    ) -> Result<usize, StoreError> {
        let digests = store.unneeded_blobs(task).await?.into_iter();
        let since = |digest| (self.0.remove_entry(&digest)).unwrap_or((digest, now));
        self.0 = digests.map(since).collect();
        let due = self.0.iter().filter(|&(_, &since)| now - since >= grace);
        store.prune(task, &due.map(|(digest, _)| digest.clone()).collect::<HashSet<_>>()).await
    }
}

impl Store {
    /// The digests of the task's blobs that nothing needs now.
    pub(super) async fn unneeded_blobs(
        &self,
        task: &StoredTask,
    ) -> Result<Vec<String>, StoreError> {
        unneeded(&mut self.database.acquire().await?, task).await
    }

    /// Deletes those of the blobs that are still unneeded once the task is locked, which orders it
    /// with every commit and publication. Returns how many.
    pub(super) async fn prune(
        &self,
        task: &StoredTask,
        digests: &HashSet<String>,
    ) -> Result<usize, StoreError> {
        let mut pruned = 0;
        while pruned < digests.len() {
            let mut transaction = self.begin_as_host(task).await?;
            let mut objects = Vec::new();
            let due = unneeded(&mut transaction, task).await?;
            for digest in due.iter().filter(|&each| digests.contains(each)).take(MOST_AT_ONCE) {
                let delete = "DELETE FROM blobs WHERE task = $1 AND digest = $2 RETURNING object";
                let delete = sqlx::query_scalar(delete).bind(task.name()).bind(digest);
                objects.push(delete.fetch_one(&mut *transaction).await?);
                let delete = sqlx::query("DELETE FROM shards WHERE task = $1 AND digest = $2");
                delete.bind(task.name()).bind(digest).execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
            if objects.is_empty() {
                break;
            }
            pruned += objects.len();
            self.discard(objects).await;
        }
        Ok(pruned)
    }

    /// Forgets the cohorts and batches that ended long before `now`, and who scored a version that
    /// nobody can score any more. Returns how many cohorts.
    pub async fn forget_cohorts(&self, now: SystemTime) -> Result<u64, StoreError> {
        let delete = format!(
            "DELETE FROM evaluators WHERE EXISTS (SELECT 1 FROM versions v \
             WHERE v.task = evaluators.task AND v.version = evaluators.version AND NOT ({RETAINED}))"
        );
        self.delete_slowly(sqlx::query(AssertSqlSafe(delete))).await?;
        let delete = "DELETE FROM batches WHERE reports = 0 AND (state = 'failed' AND spec IS NULL \
                      OR state IN ('committed', 'failed') AND expiry < $1)";
        let expired =
            (now - RECEIPT_AGE).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        self.delete_slowly(sqlx::query(delete).bind(expired.as_secs() as i64)).await?;
        let before = humantime::format_rfc3339_millis(now - OUTCOME_AGE).to_string();
        let delete = "DELETE FROM cohorts WHERE state IN ('committed', 'failed') AND sealed < $1";
        self.delete_slowly(sqlx::query(delete).bind(before)).await
    }

    /// Returns how many rows it deleted.
    async fn delete_slowly(&self, delete: Query<'_, Any, AnyArguments>) -> Result<u64, StoreError> {
        let mut transaction = self.database.begin().await?;
        transaction.allow_slow_queries();
        let rows = delete.execute(&mut *transaction).await?.rows_affected();
        // A commit has the blob store stamped, which would make every backup of an idle server old.
        if rows > 0 {
            transaction.commit().await?;
        }
        Ok(rows)
    }
}
