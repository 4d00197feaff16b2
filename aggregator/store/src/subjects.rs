//! What each token's subject has contributed. A cohort's subjects are written together, so the
//! number of writes follows cohorts and not clients.

use std::time::Duration;

use covey_rounds::SubjectRecord;
use covey_shared::{CohortId, Digest};
use sqlx::AssertSqlSafe;

use super::columns::timestamp;
use super::error::damaged;
use super::pool::Transaction;
use super::{Store, StoreError};

/// Digests are hex, so they are safe in a statement, which then has no limit on their number.
pub(super) fn list<T>(values: &[T], item: impl Fn(&T) -> String) -> String {
    values.iter().map(item).collect::<Vec<_>>().join(", ")
}

/// A member counts as having uploaded until [`remove_members`], so a lost cohort can only overstate
/// them.
pub(super) async fn add_members(
    transaction: &mut Transaction,
    task: &str,
    cohort: CohortId,
    subjects: &[Digest],
) -> Result<(), StoreError> {
    if !subjects.is_empty() {
        let insert = format!(
            "INSERT INTO subjects (task, subject, seated_in, uploads) VALUES {} \
             ON CONFLICT (task, subject) DO UPDATE SET seated_in = $2, uploads = subjects.uploads + 1",
            list(subjects, |subject| format!("($1, '{subject}', $2, 1)"))
        );
        let insert = sqlx::query(AssertSqlSafe(insert)).persistent(false);
        insert.bind(task).bind(cohort.to_string()).execute(&mut **transaction).await?;
    }
    Ok(())
}

/// Notes that these subjects did not upload after all.
pub(super) async fn remove_members(
    transaction: &mut Transaction,
    task: &str,
    subjects: &[Digest],
) -> Result<(), StoreError> {
    update(transaction, task, subjects, "uploads = uploads - 1").await
}

/// Keeps these subjects out of the task for good.
pub(super) async fn bar(
    transaction: &mut Transaction,
    task: &str,
    subjects: &[Digest],
) -> Result<(), StoreError> {
    update(transaction, task, subjects, "barred = 1").await
}

/// Notes that these subjects' updates are in the sum of their cohort.
pub(super) async fn count(
    transaction: &mut Transaction,
    task: &str,
    subjects: &[Digest],
) -> Result<(), StoreError> {
    let changes = format!("counted_in = seated_in, counted_at = '{}'", timestamp());
    update(transaction, task, subjects, &changes).await
}

async fn update(
    transaction: &mut Transaction,
    task: &str,
    subjects: &[Digest],
    changes: &str,
) -> Result<(), StoreError> {
    if !subjects.is_empty() {
        let subjects = list(subjects, |subject| format!("'{subject}'"));
        let update =
            format!("UPDATE subjects SET {changes} WHERE task = $1 AND subject IN ({subjects})");
        let update = sqlx::query(AssertSqlSafe(update)).persistent(false);
        update.bind(task).execute(&mut **transaction).await?;
    }
    Ok(())
}

impl Store {
    pub async fn subject(&self, task: &str, subject: Digest) -> Result<SubjectRecord, StoreError> {
        let select = "SELECT s.counted_at, s.uploads, s.barred, (SELECT COUNT(*) FROM cohorts c \
                      WHERE (c.id = s.seated_in AND c.state = 'running') \
                      OR (c.id = s.counted_in AND c.state = 'summed')) \
                      FROM subjects s WHERE s.task = $1 AND s.subject = $2";
        let select = sqlx::query_as(select).bind(task).bind(subject.to_string());
        let row: Option<(Option<String>, i64, i64, i64)> =
            select.fetch_optional(&self.database).await?;
        let Some((time, uploads, barred, open)) = row else { return Ok(SubjectRecord::default()) };
        let since_counted = match time {
            Some(time) => Some(self.age_of_count(task, subject, &time).await?),
            None => None,
        };
        Ok(SubjectRecord {
            is_in_round: open > 0,
            since_counted,
            uploads: uploads as u32,
            is_barred: barred != 0,
        })
    }

    /// A time to come is from a clock that was ahead. It is moved to now, so that it ages from here.
    async fn age_of_count(
        &self,
        task: &str,
        subject: Digest,
        time: &str,
    ) -> Result<Duration, StoreError> {
        if let Ok(age) = humantime::parse_rfc3339(time).map_err(damaged)?.elapsed() {
            return Ok(age);
        }
        let update = "UPDATE subjects SET counted_at = $3 WHERE task = $1 AND subject = $2";
        let update = sqlx::query(update).bind(task).bind(subject.to_string()).bind(timestamp());
        update.execute(&self.database).await?;
        Ok(Duration::ZERO)
    }
}
