//! Which of a task's blobs and cohorts are still of use, and the removal of the others. A version's
//! row always stays; it is retained while its weights and any manifest have rows in `blobs`.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use covey_shared::task::{Mode, Task};
use sqlx::{AnyConnection, AssertSqlSafe};

use super::history::RETAINED;
use super::{Store, StoreError, StoredTask};

/// How long a client that lost its last reply can still learn whether it counted.
const OUTCOME_AGE: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Bounds the time for which a task's row is locked.
const MOST_AT_ONCE: usize = 1000;

/// `$2` latest versions keep their weights, and `$3` are still trained on. A shard outlasts
/// every manifest that names it, so a version that is retained has all of its rows.
const UNNEEDED: &str = "
    WITH own AS (SELECT version, run, graph, data, weights, quantized, optimizer, tables, slots,
                        score IS NULL AS unscored FROM versions WHERE task = $1),
         head AS (SELECT version, run FROM own ORDER BY version DESC LIMIT 1),
         task AS (SELECT published, test FROM tasks WHERE name = $1),
         kept AS (SELECT weights, tables FROM own, head, task
             WHERE own.version > head.version - $2 OR own.version = task.published
             OR own.version = (SELECT MIN(version) FROM own WHERE run = (SELECT run FROM head))
             OR (own.run = head.run AND task.test IS NOT NULL AND own.unscored))
    SELECT digest FROM blobs WHERE task = $1
    EXCEPT SELECT test FROM task
    EXCEPT SELECT graph FROM own
    EXCEPT SELECT data FROM own
    EXCEPT SELECT optimizer FROM own, head WHERE own.version = head.version
    EXCEPT SELECT quantized FROM own, head WHERE own.version > head.version - $3
    EXCEPT SELECT slots FROM own, head WHERE own.version = head.version
    EXCEPT SELECT weights FROM kept
    EXCEPT SELECT tables FROM kept
    EXCEPT SELECT digest FROM shards s WHERE s.task = $1 AND (until IS NULL OR EXISTS (
        SELECT 1 FROM versions v JOIN blobs b ON b.task = v.task AND b.digest = v.tables
        WHERE v.task = $1 AND v.version >= s.since AND v.version < s.until))";

async fn unneeded(
    connection: &mut AnyConnection,
    stored: &StoredTask,
) -> Result<Vec<String>, StoreError> {
    let Task { server, round, .. } = &*stored.task;
    let trained_on = if round.mode == Mode::Async { round.max_staleness + 1 } else { 1 };
    let kept = server.keep_versions.unwrap_or(u32::MAX).max(trained_on);
    let select = sqlx::query_scalar(UNNEEDED).bind(stored.name());
    Ok(select.bind(i64::from(kept)).bind(i64::from(trained_on)).fetch_all(connection).await?)
}

impl Store {
    /// The digests of the task's blobs that nothing needs now.
    pub async fn unneeded_blobs(&self, task: &StoredTask) -> Result<Vec<String>, StoreError> {
        unneeded(&mut *self.database.acquire().await?, task).await
    }

    /// Deletes those of the blobs that are still unneeded once the task is locked, which orders it
    /// with every commit and publication. Returns how many.
    pub async fn prune(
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

    /// Forgets the cohorts that ended long before `now`, and who scored a version that nobody can
    /// score any more. Returns how many cohorts.
    pub async fn forget_cohorts(&self, now: SystemTime) -> Result<u64, StoreError> {
        let delete = format!(
            "DELETE FROM evaluators WHERE (task, version) IN \
             (SELECT task, version FROM versions v WHERE NOT ({RETAINED}))"
        );
        sqlx::query(AssertSqlSafe(delete)).execute(&self.database).await?;
        let before = humantime::format_rfc3339_millis(now - OUTCOME_AGE).to_string();
        let delete = "DELETE FROM cohorts WHERE state IN ('committed', 'failed') AND sealed < $1";
        Ok(sqlx::query(delete).bind(before).execute(&self.database).await?.rows_affected())
    }
}
