//! The totals of each window of a task's statistics. Who is in them is kept as for evaluations.

use std::time::SystemTime;

use covey_rounds::statistics::{Results, StatisticsSpec, Totals};
use covey_shared::task::Statistics;
use futures_util::TryStreamExt;

use super::columns::{from_json, timestamp, to_json};
use super::error::damaged;
use super::failures::insert_failure;
use super::pool::Transaction;
use super::{Page, Store, StoreError, StoredTask};

/// Forgets who reported before the last two earlier windows that have totals. Their numbers say
/// nothing of their age: the clock may be wrong just now, and go back to one of them.
pub(super) async fn open(
    transaction: &mut Transaction,
    task: &str,
    &StatisticsSpec { run, window, .. }: &StatisticsSpec,
) -> Result<(), StoreError> {
    let delete = "DELETE FROM evaluators WHERE task = $1 AND version < (SELECT number FROM windows \
                  WHERE task = $1 AND run = $2 AND number < $3 ORDER BY number DESC LIMIT 1 OFFSET 1)";
    let delete = sqlx::query(delete).bind(task).bind(i64::from(run)).bind(i64::from(window));
    delete.execute(&mut **transaction).await?;
    Ok(())
}

/// Lets everyone count again, in a new run.
pub(super) async fn reopen(transaction: &mut Transaction, task: &str) -> Result<(), StoreError> {
    let delete = sqlx::query("DELETE FROM evaluators WHERE task = $1").bind(task);
    delete.execute(&mut **transaction).await?;
    Ok(())
}

/// Adds a cohort's totals to those of its window.
pub(super) async fn add(
    transaction: &mut Transaction,
    stored: &StoredTask,
    &StatisticsSpec { run, window, .. }: &StatisticsSpec,
    totals: &Totals,
) -> Result<(), StoreError> {
    let (task, statistics) = (stored.name(), stored.task.statistics.as_ref());
    let statistics = statistics.ok_or_else(|| damaged("a report is for a task with a model"))?;
    if totals.unread > 0 {
        let cause = "a cohort had too many strings to read, and only its numbers count; raise \
                     `statistics.max_strings`";
        tracing::warn!(task, "{cause}");
        insert_failure(transaction, task, "report", cause, None).await?;
    }
    let select = "SELECT totals FROM windows WHERE task = $1 AND run = $2 AND number = $3";
    let select = sqlx::query_scalar(select).bind(task).bind(i64::from(run)).bind(i64::from(window));
    let before: Option<String> = select.fetch_optional(&mut **transaction).await?;
    let totals = match before {
        Some(before) => &from_json::<Totals>(&before)?.merge(totals),
        None => totals,
    };
    let results =
        |settings: &Statistics| to_json(&totals.results(settings, run, window, &timestamp()));
    // The operator's most frequent strings may all be too rare for clients.
    let public = || results(&statistics.for_clients());
    let insert = "INSERT INTO windows (task, run, number, clients, totals, results, public_results) \
                  VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (task, run, number) \
                  DO UPDATE SET clients = $4, totals = $5, results = $6, public_results = $7";
    sqlx::query(insert)
        .bind(task)
        .bind(i64::from(run))
        .bind(i64::from(window))
        .bind(totals.clients as i64)
        .bind(to_json(totals))
        .bind(results(statistics))
        .bind((statistics.strings().capacity > 0).then(public))
        .execute(&mut **transaction)
        .await?;
    Ok(())
}

impl Store {
    /// Whether the window has totals, and it is forgotten who is in them.
    pub async fn is_window_closed(
        &self,
        task: &str,
        run: u32,
        window: u32,
    ) -> Result<bool, StoreError> {
        let select = "SELECT number FROM windows WHERE task = $1 AND run = $2 AND number = $3 \
                      AND NOT EXISTS (SELECT 1 FROM evaluators WHERE task = $1 AND version = $3)";
        let select = sqlx::query(select).bind(task).bind(i64::from(run)).bind(i64::from(window));
        Ok(select.fetch_optional(&self.database).await?.is_some())
    }

    /// The results of a page of windows, oldest first. Without a run, they are of the current one.
    pub async fn windows(&self, task: &str, page: Page) -> Result<Vec<Results>, StoreError> {
        self.windows_as("results", task, page).await
    }

    /// The latest results, as far as any client may read them under these settings.
    pub async fn public_windows(
        &self,
        task: &str,
        statistics: &Statistics,
    ) -> Result<Vec<Results>, StoreError> {
        let (page, shown) = (Page::latest_results(None), statistics.for_clients());
        let mut windows = self.windows_as("COALESCE(public_results, results)", task, page).await?;
        windows.iter_mut().for_each(|results| results.withhold_rare_strings(&shown));
        Ok(windows)
    }

    /// The latest page leaves out windows that are yet to come. They are from a clock that was
    /// ahead, and would pass for the newest until then.
    async fn windows_as(
        &self,
        column: &'static str,
        task: &str,
        page: Page,
    ) -> Result<Vec<Results>, StoreError> {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let is_to_come =
            |results: &&Results| results.start.as_ref().is_some_and(|start| *start > now);
        let mut before = i64::MAX;
        loop {
            let windows = self.windows_before(column, task, page, before).await?;
            match windows.iter().find(is_to_come).filter(|_| page.after.is_none()) {
                Some(first) => before = first.window.into(),
                None => return Ok(windows),
            }
        }
    }

    async fn windows_before(
        &self,
        column: &'static str,
        task: &str,
        page: Page,
        before: i64,
    ) -> Result<Vec<Results>, StoreError> {
        let order = page.order();
        let select = format!(
            "SELECT {column} FROM windows WHERE task = $1 AND run = $2 AND number > $3 \
             AND number < $5 ORDER BY number {order} LIMIT $4"
        );
        let run = match page.run {
            Some(run) => run,
            None => self.head(task).await?.run,
        };
        let mut rows = sqlx::query_scalar::<_, String>(sqlx::AssertSqlSafe(select))
            .bind(task)
            .bind(i64::from(run))
            .bind(page.after.unwrap_or(-1))
            .bind(i64::from(page.limit))
            .bind(before)
            .fetch(&self.database);
        let (mut windows, mut bytes) = (Vec::new(), 0);
        while bytes < Page::BYTES
            && let Some(results) = rows.try_next().await?
        {
            bytes += results.len();
            windows.push(from_json(&results)?);
        }
        if page.after.is_none() {
            windows.reverse();
        }
        Ok(windows)
    }

    /// How many reports a run's windows hold.
    pub(super) async fn reports(&self, task: &str, run: u32) -> Result<u64, StoreError> {
        let select = "SELECT CAST(COALESCE(SUM(clients), 0) AS BIGINT) FROM windows \
                      WHERE task = $1 AND run = $2";
        let select = sqlx::query_scalar::<_, i64>(select).bind(task).bind(i64::from(run));
        Ok(select.fetch_one(&self.database).await? as u64)
    }
}
