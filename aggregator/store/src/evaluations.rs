//! The totals of each version's evaluation, and who is in them or in a window's.

use covey_rounds::{EvaluationSpec, Member, Participation, Who};
use covey_shared::evaluation::{Metrics, Totals};
use covey_shared::{CohortId, Digest};
use futures_util::TryStreamExt;
use sqlx::AssertSqlSafe;

use super::columns::{from_json, timestamp, to_json};
use super::pool::Transaction;
use super::subjects::list;
use super::{Page, Store, StoreError};

/// Notes a cohort's members. A row that is there already is of a cohort that did not count it.
pub(super) async fn add_members(
    transaction: &mut Transaction,
    task: &str,
    cohort: CohortId,
    version: u32,
    members: &[Member],
) -> Result<(), StoreError> {
    let names = Vec::from_iter(members.iter().flat_map(Member::names));
    add_names(transaction, task, cohort, version, &names, false).await
}

pub(super) async fn add_names(
    transaction: &mut Transaction,
    task: &str,
    cohort: CohortId,
    version: u32,
    names: &[Digest],
    have_counted: bool,
) -> Result<(), StoreError> {
    let counted = u8::from(have_counted);
    let insert = format!(
        "INSERT INTO evaluators (task, name, version, cohort, counted) VALUES {} \
         ON CONFLICT (task, name, version) DO UPDATE SET cohort = $3, \
         counted = CASE WHEN evaluators.counted = 1 THEN 1 ELSE {counted} END",
        list(names, |name| format!("($1, '{name}', $2, $3, {counted})"))
    );
    let insert = sqlx::query(AssertSqlSafe(insert)).persistent(false).bind(task);
    insert.bind(i64::from(version)).bind(cohort.to_string()).execute(&mut **transaction).await?;
    Ok(())
}

/// Notes that these members of a cohort may join no other for its version or window.
pub(super) async fn count(
    transaction: &mut Transaction,
    task: &str,
    cohort: CohortId,
    members: &[Member],
) -> Result<(), StoreError> {
    let names = Vec::from_iter(members.iter().flat_map(Member::names));
    if names.is_empty() {
        return Ok(());
    }
    let names = list(&names, |name| format!("'{name}'"));
    let update = format!(
        "UPDATE evaluators SET counted = 1 WHERE task = $1 AND cohort = $2 AND name IN ({names})"
    );
    sqlx::query(AssertSqlSafe(update))
        .persistent(false)
        .bind(task)
        .bind(cohort.to_string())
        .execute(&mut **transaction)
        .await?;
    Ok(())
}

/// Adds a cohort's totals to those of its version.
pub(super) async fn add(
    transaction: &mut Transaction,
    task: &str,
    evaluation: &EvaluationSpec,
    totals: &Totals,
) -> Result<(), StoreError> {
    let binding = evaluation.binding.to_string();
    let select =
        sqlx::query_scalar("SELECT totals FROM evaluations WHERE task = $1 AND subject = $2");
    let before: Option<String> =
        select.bind(task).bind(&binding).fetch_optional(&mut **transaction).await?;
    let totals = match before {
        Some(before) => &from_json::<Totals>(&before)?.merge(totals),
        None => totals,
    };
    let insert = "INSERT INTO evaluations (task, subject, version, began, totals, metrics) \
                  VALUES ($1, $2, $3, $4, $5, $6) \
                  ON CONFLICT (task, subject) DO UPDATE SET totals = $5, metrics = $6";
    sqlx::query(insert)
        .bind(task)
        .bind(binding)
        .bind(i64::from(evaluation.version))
        .bind(timestamp())
        .bind(to_json(totals))
        .bind(to_json(&totals.metrics(evaluation.version)))
        .execute(&mut **transaction)
        .await?;
    Ok(())
}

impl Store {
    pub async fn participation(
        &self,
        task: &str,
        who: Who,
        version: u32,
    ) -> Result<Participation, StoreError> {
        let select = "SELECT e.counted FROM evaluators e \
                      WHERE e.task = $1 AND e.name IN ($2, $3) AND (e.counted = 1 AND e.version = $4 \
                      OR EXISTS (SELECT 1 FROM cohorts c WHERE c.id = e.cohort AND c.state = 'running'))";
        let [dedup_tag, subject] =
            [who.dedup_tag, who.subject.unwrap_or(who.dedup_tag)].map(|name| name.to_string());
        let select = sqlx::query_scalar(select).bind(task).bind(dedup_tag).bind(subject);
        let counted: Vec<i64> = select.bind(i64::from(version)).fetch_all(&self.database).await?;
        Ok(match counted.into_iter().max() {
            None => Participation::Free,
            Some(0) => Participation::Member,
            Some(_) => Participation::Counted,
        })
    }

    /// The results of a page of versions of any run, lowest first.
    pub async fn evaluations(&self, task: &str, page: Page) -> Result<Vec<Metrics>, StoreError> {
        let order = page.order();
        let select = format!(
            "SELECT version, metrics FROM evaluations WHERE task = $1 AND version IN \
             (SELECT DISTINCT version FROM evaluations WHERE task = $1 AND version > $2 \
             ORDER BY version {order} LIMIT $3) ORDER BY version {order}, began {order}"
        );
        let mut rows = sqlx::query_as::<_, (i64, String)>(AssertSqlSafe(select))
            .bind(task)
            .bind(page.after.unwrap_or(-1))
            .bind(i64::from(page.limit))
            .fetch(&self.database);
        let (mut results, mut bytes, mut last) = (Vec::new(), 0, None);
        while let Some((version, metrics)) = rows.try_next().await?
            && (last.replace(version) == Some(version) || bytes < Page::BYTES)
        {
            bytes += metrics.len();
            results.push(from_json(&metrics)?);
        }
        if page.after.is_none() {
            results.reverse();
        }
        Ok(results)
    }
}
