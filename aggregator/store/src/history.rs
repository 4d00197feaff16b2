//! A task's past as the operator reads it, a page at a time, and what is added to a version after
//! it is made: its score and a trainer's notes.

use covey_shared::Refusal;
use covey_shared::task::Task;
use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row};

use super::columns::{from_json, to_json};
use super::pool::{Connection, Transaction};
use super::{
    Head, Notes, Round, Store, StoreError, StoredTask, Summary, TaskState, TestScore, Version,
};

/// Whether the version `v` can still be pulled.
pub(super) const RETAINED: &str = "EXISTS (SELECT 1 FROM blobs b WHERE b.task = v.task AND b.digest = v.weights) \
    AND (v.tables IS NULL OR EXISTS (SELECT 1 FROM blobs b WHERE b.task = v.task AND b.digest = v.tables))";

/// Some of a task's versions.
#[derive(Clone, Copy)]
pub struct Page {
    /// `None`: of every run.
    pub run: Option<u32>,
    /// The page is the first versions after this one, or with `None`, the latest.
    pub after: Option<i64>,
    pub limit: u32,
}

impl Page {
    /// A page of results ends with the window or the version that takes it past this.
    pub(super) const BYTES: usize = 1 << 20;

    /// The results that a task's status has.
    pub fn latest_results(run: Option<u32>) -> Self {
        Self { run, after: None, limit: 20 }
    }

    pub(super) fn order(self) -> &'static str {
        if self.after.is_some() { "ASC" } else { "DESC" }
    }
}

fn number(row: &AnyRow, column: &str) -> Result<u32, StoreError> {
    Ok(row.try_get::<i64, _>(column)? as u32)
}

fn json<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<Option<T>, StoreError> {
    row.try_get::<Option<String>, _>(column)?.as_deref().map(from_json).transpose()
}

pub(super) async fn is_retained(
    connection: &mut Connection,
    task: &str,
    version: u32,
) -> Result<bool, StoreError> {
    let select =
        format!("SELECT run FROM versions v WHERE task = $1 AND version = $2 AND {RETAINED}");
    let select = sqlx::query(AssertSqlSafe(select)).bind(task).bind(i64::from(version));
    Ok(select.fetch_optional(connection).await?.is_some())
}

pub(super) async fn set_notes(
    transaction: &mut Transaction,
    task: &str,
    version: u32,
    notes: &Notes,
) -> Result<(), StoreError> {
    let update = sqlx::query("UPDATE versions SET notes = $3 WHERE task = $1 AND version = $2");
    let update = update.bind(task).bind(i64::from(version)).bind(to_json(notes));
    update.execute(&mut **transaction).await?;
    Ok(())
}

impl Store {
    /// Where a task stands, without what takes longer to find: `last` and `reports`. With its
    /// settings, and any that wait for the open round.
    pub async fn outline(&self, name: &str) -> Result<(Summary, Task, Option<Task>), StoreError> {
        // One statement, so that a restart cannot come between the settings and the round.
        let select = "SELECT definition, next_definition, paused, run, round, version, score, \
                      (SELECT time FROM versions WHERE task = $1 ORDER BY version LIMIT 1) AS created \
                      FROM tasks JOIN versions ON task = name WHERE name = $1 \
                      ORDER BY version DESC LIMIT 1";
        let row = sqlx::query(select).bind(name).fetch_optional(&self.database).await?;
        let row = row.ok_or(StoreError::Superseded)?;
        let task: Task = from_json(&row.try_get::<String, _>("definition")?)?;
        let (round, runs) = (number(&row, "round")?, self.runs(name).await?);
        let state = match number(&row, "paused")? {
            _ if task.has_ended(round) => TaskState::Ended,
            0 => TaskState::Running,
            _ => TaskState::Paused,
        };
        let summary = Summary {
            name: name.into(),
            created: row.try_get("created")?,
            state,
            run: number(&row, "run")?,
            round,
            rounds: task.rounds,
            version: number(&row, "version")?,
            score: json(&row, "score")?.unwrap_or_default(),
            published: runs.published(),
            served: if task.statistics.is_none() { runs.served() } else { Vec::new() },
            last: None,
            reports: None,
        };
        Ok((summary, task, json(&row, "next_definition")?))
    }

    /// The whole of [`Self::outline`].
    pub async fn summary(&self, name: &str) -> Result<(Summary, Task, Option<Task>), StoreError> {
        let (mut summary, task, next) = self.outline(name).await?;
        let latest = Page { run: Some(summary.run), after: None, limit: 1 };
        summary.last = self.rounds(name, latest).await?.pop();
        if task.statistics.is_some() {
            summary.reports = Some(self.reports(name, summary.run).await?);
        }
        Ok((summary, task, next))
    }

    pub async fn rounds(&self, task: &str, page: Page) -> Result<Vec<Round>, StoreError> {
        let select = "SELECT run, record, score FROM versions WHERE record IS NOT NULL AND";
        let read = |row: &AnyRow| {
            Ok(Round {
                run: number(row, "run")?,
                record: from_json(&row.try_get::<String, _>("record")?)?,
                score: json(row, "score")?.unwrap_or_default(),
            })
        };
        self.page(select, task, page).await?.iter().map(read).collect()
    }

    pub async fn versions(&self, task: &str, page: Page) -> Result<Vec<Version>, StoreError> {
        let select = format!(
            "SELECT version, run, round, origin, time, score, notes, \
             CAST(CASE WHEN {RETAINED} THEN 1 ELSE 0 END AS BIGINT) AS retained, \
             (SELECT COUNT(*) FROM runs WHERE task = v.task AND run = v.run AND published = v.version) AS published \
             FROM versions v WHERE"
        );
        let read = |row: &AnyRow| {
            Ok(Version {
                version: number(row, "version")?,
                run: number(row, "run")?,
                round: number(row, "round")?,
                origin: row.try_get("origin")?,
                time: row.try_get("time")?,
                retained: number(row, "retained")? == 1,
                published: number(row, "published")? == 1,
                score: json(row, "score")?.unwrap_or_default(),
                notes: json(row, "notes")?.unwrap_or_default(),
            })
        };
        self.page(&select, task, page).await?.iter().map(read).collect()
    }

    /// Completes a `select` of versions that ends where a condition can follow. Oldest first.
    async fn page(&self, select: &str, task: &str, page: Page) -> Result<Vec<AnyRow>, StoreError> {
        let order = page.order();
        // A run is a range of versions. Asked for by its number, SQLite would scan the other runs.
        let (mut after, mut before) = (page.after.unwrap_or(-1), i64::MAX);
        if let Some(run) = page.run {
            let starts = "SELECT first_version FROM runs WHERE task = $1 AND run >= $2 AND \
                          run <= $2 + 1 AND $2 > 0 ORDER BY run";
            let starts = sqlx::query_scalar::<_, i64>(starts).bind(task).bind(i64::from(run));
            let starts = starts.fetch_all(&self.database).await?;
            let Some(first) = starts.first() else { return Ok(Vec::new()) };
            (after, before) = (after.max(first - 1), starts.get(1).copied().unwrap_or(before));
        }
        // The last condition leaves out a run that has begun since.
        let select = format!(
            "{select} task = $1 AND version > $2 AND version < $3 AND run + 0 <= $4 \
             ORDER BY version {order} LIMIT $5"
        );
        let mut rows = sqlx::query(AssertSqlSafe(select))
            .bind(task)
            .bind(after)
            .bind(before)
            .bind(page.run.map_or(i64::MAX, i64::from))
            .bind(i64::from(page.limit))
            .fetch_all(&self.database)
            .await?;
        if page.after.is_none() {
            rows.reverse();
        }
        Ok(rows)
    }

    /// The version that a round made, or with round 0, that the run began with.
    pub async fn made_by(
        &self,
        task: &str,
        run: u32,
        round: u32,
    ) -> Result<Option<Head>, StoreError> {
        let select = "SELECT * FROM versions WHERE task = $1 AND run = $2 AND round = $3 \
                      ORDER BY version LIMIT 1";
        let select = sqlx::query(select).bind(task).bind(i64::from(run)).bind(i64::from(round));
        select.fetch_optional(&self.database).await?.as_ref().map(Head::from_row).transpose()
    }

    pub async fn is_retained(&self, task: &str, version: u32) -> Result<bool, StoreError> {
        is_retained(&mut self.database.acquire().await?, task, version).await
    }

    /// Adds to what the version has, if the whole stays within the limits.
    pub async fn annotate(
        &self,
        task: &StoredTask,
        version: u32,
        more: Notes,
    ) -> Result<Result<(), Refusal>, StoreError> {
        let mut transaction = self.begin_on(task).await?;
        let select = sqlx::query("SELECT notes FROM versions WHERE task = $1 AND version = $2");
        let select = select.bind(task.name()).bind(i64::from(version));
        let mut notes: Notes =
            json(&select.fetch_one(&mut *transaction).await?, "notes")?.unwrap_or_default();
        notes.metrics.extend(more.metrics);
        notes.note = more.note.or(notes.note);
        if let Err(refusal) = notes.check() {
            return Ok(Err(refusal));
        }
        set_notes(&mut transaction, task.name(), version, &notes).await?;
        Ok(Ok(transaction.commit().await?))
    }

    /// The oldest version of the current run that has no score.
    pub async fn next_unscored(&self, task: &str) -> Result<Option<u32>, StoreError> {
        let select = "SELECT version FROM versions WHERE task = $1 AND score IS NULL AND run = \
                      (SELECT MAX(run) FROM runs WHERE task = $1) ORDER BY version LIMIT 1";
        let version: Option<i64> =
            sqlx::query_scalar(select).bind(task).fetch_optional(&self.database).await?;
        Ok(version.map(|version| version as u32))
    }

    /// The first score stays. Two hosts in turn would give the same one, so this needs no fence.
    pub async fn set_score(
        &self,
        task: &StoredTask,
        version: u32,
        score: &TestScore,
    ) -> Result<(), StoreError> {
        let update = "UPDATE versions SET score = $3 WHERE version = $2 AND score IS NULL \
                      AND task = (SELECT name FROM tasks WHERE id = $1)";
        let update = sqlx::query(update).bind(&task.id).bind(i64::from(version));
        update.bind(to_json(score)).execute(&self.database).await?;
        Ok(())
    }
}
