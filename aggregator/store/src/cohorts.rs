//! Sealed cohorts. A row goes from `running` to `summed` to `committed`, or to `failed`, and each
//! move is a compare-and-swap, so a sum counts once at most. The sum of a batch that trains has a
//! row here too, which begins as `summed`.

use std::collections::BTreeSet;

use covey_rounds::record::CohortStats;
use covey_rounds::{CohortSpec, Ending, Member, Sum, Workload};
use covey_shared::encoding::Aggregate;
use covey_shared::{CohortId, Digest};

use super::batches::end_summed;
use super::columns::{from_json, timestamp, to_json};
use super::error::damaged;
use super::failures::insert_failure;
use super::objects::{SUMS_FOLDER, sum_column, take_values};
use super::pool::Transaction;
use super::tasks::adopt_settings;
use super::versions::require_version;
use super::{
    Blob, NewBlob, NodeId, Store, StoreError, StoredSum, StoredTask, evaluations, ledger, subjects,
    windows,
};

/// A cohort that is running, or whose sum waits for its round.
#[derive(Clone, Debug)]
pub struct Placement {
    pub task: String,
    pub node: NodeId,
    pub clients: u32,
    /// Otherwise it is summed.
    pub is_running: bool,
    /// Otherwise it is in no round.
    pub trains: bool,
}

pub enum CohortState {
    Running,
    Summed(CohortStats, Box<StoredSum>),
    Committed {
        version: u32,
    },
    /// It has stats if its own node ended it.
    Failed {
        cause: String,
        stats: Option<CohortStats>,
    },
}

/// How a cohort ended, with the values of an update's sum taken out as a blob.
pub struct NewEnding {
    pub ending: Ending,
    values: Vec<NewBlob>,
}

impl From<Ending> for NewEnding {
    fn from(mut ending: Ending) -> Self {
        let values = ending.sum.as_mut().map(take_values).unwrap_or_default();
        Self { ending, values }
    }
}

fn subjects_of(members: &[Member]) -> Vec<Digest> {
    members.iter().filter_map(|member| member.subject).collect()
}

/// Half of a receipt is as hard to guess as a key, and the list is half as long.
fn listed(receipt: Digest) -> String {
    hex::encode(&receipt.0[..16]) + ","
}

fn receipts(members: &[Member]) -> String {
    members.iter().map(|member| listed(member.receipt)).collect()
}

/// Marks a running cohort that is in no round as committed, to a version or a window.
async fn commit_alone(
    transaction: &mut Transaction,
    task: &str,
    id: CohortId,
    version: u32,
    uploaders: &[Member],
) -> Result<(), StoreError> {
    let update = "UPDATE cohorts SET state = 'committed', version = $2, counted = $3 WHERE id = $1";
    let update = sqlx::query(update).bind(id.to_string()).bind(i64::from(version));
    update.bind(receipts(uploaders)).execute(&mut **transaction).await?;
    evaluations::count(transaction, task, id, uploaders).await
}

/// Marks summed cohorts as committed, and gives the objects that held their sums.
pub(super) async fn commit_cohorts(
    transaction: &mut Transaction,
    cohorts: &[CohortId],
    version: u32,
) -> Result<Vec<String>, StoreError> {
    let mut objects = Vec::new();
    for &id in cohorts {
        objects.push(sum_object(transaction, id).await?.ok_or(StoreError::Superseded)?);
        let update =
            "UPDATE cohorts SET state = 'committed', sum = NULL, version = $2 WHERE id = $1";
        let update = sqlx::query(update).bind(id.to_string()).bind(i64::from(version));
        update.execute(&mut **transaction).await?;
        end_summed(transaction, id, "committed").await?;
    }
    Ok(objects)
}

/// Fails those of the cohorts that are open, records why, and gives the objects that held sums.
pub(super) async fn fail_cohorts(
    transaction: &mut Transaction,
    task: &str,
    cohorts: &[CohortId],
    cause: &str,
    stats: Option<&CohortStats>,
) -> Result<Vec<String>, StoreError> {
    let (mut objects, mut kinds) = (Vec::new(), BTreeSet::<String>::new());
    for &id in cohorts {
        objects.extend(sum_object(transaction, id).await?);
        let update = "UPDATE cohorts SET state = 'failed', charter = NULL, sum = NULL, \
                      counted = NULL, cause = $2 WHERE id = $1 AND state IN ('running', 'summed') \
                      RETURNING kind";
        let update = sqlx::query_scalar::<_, String>(update).bind(id.to_string()).bind(cause);
        kinds.extend(update.fetch_all(&mut **transaction).await?);
        end_summed(transaction, id, "failed").await?;
    }
    for kind in kinds {
        tracing::warn!(task, "{cause}");
        insert_failure(transaction, task, &kind, cause, stats).await?;
        adopt_settings(transaction, task).await?;
    }
    Ok(objects)
}

pub(super) async fn cohort_ids(
    transaction: &mut Transaction,
    select: &'static str,
    task: &str,
) -> Result<Vec<CohortId>, StoreError> {
    let ids = sqlx::query_scalar::<_, String>(select).bind(task).fetch_all(&mut **transaction);
    ids.await?.iter().map(|id| id.parse().map_err(damaged)).collect()
}

async fn sum_object(
    transaction: &mut Transaction,
    id: CohortId,
) -> Result<Option<String>, StoreError> {
    let select = sqlx::query_scalar("SELECT sum FROM cohorts WHERE id = $1 AND state = 'summed'");
    let sum: Option<String> =
        select.bind(id.to_string()).fetch_optional(&mut **transaction).await?;
    sum.map(|sum| Ok(from_json::<StoredSum>(&sum)?.object)).transpose()
}

impl Store {
    /// Writes a sealed cohort with its members, for `node` to run. It is safe to repeat.
    pub async fn add_cohort(
        &self,
        task: &StoredTask,
        spec: &CohortSpec,
        node: &NodeId,
    ) -> Result<(), StoreError> {
        let CohortSpec { id, workload, members, .. } = spec;
        let json = to_json(spec);
        let mut transaction = self.begin_as_host(task).await?;
        if !matches!(workload, Workload::Report(_)) {
            require_version(&mut transaction, task.name(), workload.version()).await?;
        }
        let insert = "INSERT INTO cohorts (id, task, state, node, clients, sealed, charter, kind) \
                      VALUES ($1, $2, 'running', $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING";
        let insert = sqlx::query(insert)
            .bind(id.to_string())
            .bind(task.name())
            .bind(node.as_str())
            .bind(members.len() as i64)
            .bind(timestamp())
            .bind(json)
            .bind(workload.kind());
        if insert.execute(&mut *transaction).await?.rows_affected() == 1 {
            let (transaction, name) = (&mut transaction, task.name());
            // Without a guarantee, an evaluation's exact totals end any bound too.
            ledger::enter(transaction, name, task.guarantee).await?;
            if workload.spends_budget() {
                subjects::add_members(transaction, name, *id, &subjects_of(members)).await?;
            }
            if !matches!(workload, Workload::Train(_)) {
                evaluations::add_members(transaction, name, *id, workload.version(), members)
                    .await?;
            }
            if let Workload::Report(spec) = workload {
                windows::open(transaction, name, spec).await?;
            }
        }
        // Large cohorts seal far apart, and each would have a stamp of its own.
        Ok(transaction.commit_unstamped().await?)
    }

    /// The spec of a cohort that `node` may run.
    pub async fn cohort_spec(&self, id: CohortId, node: &NodeId) -> Result<CohortSpec, StoreError> {
        let select = "SELECT charter FROM cohorts WHERE id = $1 AND state = 'running' \
                      AND node = $2 AND node IN (SELECT id FROM nodes)";
        let select = sqlx::query_scalar(select).bind(id.to_string()).bind(node.as_str());
        let spec: Option<String> = select.fetch_optional(&self.database).await?;
        from_json(&spec.ok_or(StoreError::Superseded)?)
    }

    /// `Superseded` unless the cohort runs, and `node` still has its lease.
    pub async fn check_lease(&self, id: CohortId, node: &NodeId) -> Result<(), StoreError> {
        let select = "SELECT id FROM cohorts WHERE id = $1 AND state = 'running' \
                      AND node = $2 AND node IN (SELECT id FROM nodes)";
        let select = sqlx::query(select).bind(id.to_string()).bind(node.as_str());
        select.fetch_optional(&self.database).await?.map(drop).ok_or(StoreError::Superseded)
    }

    /// Stores how a cohort ended, if `node` still has its lease. It is safe to repeat.
    pub async fn end_cohort(
        &self,
        task: &StoredTask,
        id: CohortId,
        node: &NodeId,
        NewEnding { ending, values }: &mut NewEnding,
    ) -> Result<(), StoreError> {
        let Ending { stats, uploaders, dropouts, sum } = ending;
        self.write(&format!("{}/{SUMS_FOLDER}", task.id), values).await?;
        let mut transaction = self.begin_on(task).await?;
        let fence = "UPDATE cohorts SET charter = NULL, report = $3 WHERE id = $1 \
                     AND state = 'running' AND node = $2 AND node IN (SELECT id FROM nodes)";
        let fence = sqlx::query(fence).bind(id.to_string()).bind(node.as_str());
        if fence.bind(to_json(stats)).execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(StoreError::Superseded);
        }
        subjects::remove_members(&mut transaction, task.name(), &subjects_of(dropouts)).await?;
        match sum {
            Ok(Sum::Train(totals)) => {
                sqlx::query(
                    "UPDATE cohorts SET state = 'summed', sum = $2, counted = $3 WHERE id = $1",
                )
                .bind(id.to_string())
                .bind(sum_column(&values[0], totals))
                .bind(receipts(uploaders))
                .execute(&mut *transaction)
                .await?;
                subjects::count(&mut transaction, task.name(), &subjects_of(uploaders)).await?;
            }
            Ok(Sum::Evaluate(evaluation, totals)) => {
                commit_alone(&mut transaction, task.name(), id, evaluation.version, uploaders)
                    .await?;
                evaluations::add(&mut transaction, task.name(), evaluation, totals).await?;
            }
            Ok(Sum::Report(spec, totals)) => {
                commit_alone(&mut transaction, task.name(), id, spec.window, uploaders).await?;
                windows::add(&mut transaction, task, spec, totals).await?;
            }
            Err((cause, false_dealers)) => {
                subjects::bar(&mut transaction, task.name(), &subjects_of(false_dealers)).await?;
                // An evaluator, or a reporter without a token, is known only in this version or window.
                evaluations::count(&mut transaction, task.name(), id, false_dealers).await?;
                fail_cohorts(&mut transaction, task.name(), &[id], cause, Some(stats)).await?;
            }
        }
        Ok(transaction.commit().await?)
    }

    /// Lets the host give up cohorts whose sums make no model.
    pub async fn abandon(
        &self,
        task: &StoredTask,
        cohorts: &[CohortId],
        cause: &str,
    ) -> Result<(), StoreError> {
        let mut transaction = self.begin_as_host(task).await?;
        let sums = fail_cohorts(&mut transaction, task.name(), cohorts, cause, None).await?;
        transaction.commit().await?;
        self.discard(sums).await;
        self.clear_reports(task).await;
        Ok(())
    }

    /// Fails the task's running cohorts whose nodes have no lease.
    pub async fn fail_lost_cohorts(&self, task: &StoredTask) -> Result<(), StoreError> {
        let mut transaction = self.begin_on(task).await?;
        let select = "SELECT id FROM cohorts WHERE task = $1 AND state IN ('running', 'summed') \
                      AND state = 'running' AND node NOT IN (SELECT id FROM nodes)";
        let ids = cohort_ids(&mut transaction, select, task.name()).await?;
        let cause = "the node that ran the cohort was lost";
        fail_cohorts(&mut transaction, task.name(), &ids, cause, None).await?;
        Ok(transaction.commit().await?)
    }

    /// Every task's cohorts that are running or summed.
    pub async fn open_cohorts(&self) -> Result<Vec<(CohortId, Placement)>, StoreError> {
        let select = "SELECT id, task, node, clients, state, kind FROM cohorts \
                      WHERE state IN ('running', 'summed')";
        let rows: Vec<(String, String, String, i64, String, String)> =
            sqlx::query_as(select).fetch_all(&self.database).await?;
        rows.into_iter()
            .map(|(id, task, node, clients, state, kind)| {
                let (clients, is_running) = (clients as u32, state == "running");
                let placement = Placement {
                    task,
                    node: NodeId(node),
                    clients,
                    is_running,
                    trains: kind == "train",
                };
                Ok((id.parse().map_err(damaged)?, placement))
            })
            .collect()
    }

    /// `None` if the task has no such cohort.
    pub async fn cohort_state(
        &self,
        task: &str,
        id: CohortId,
    ) -> Result<Option<CohortState>, StoreError> {
        type Row = (Option<String>, Option<String>, Option<i64>, Option<String>);
        let select = "SELECT report, sum, version, cause FROM cohorts WHERE id = $1 AND task = $2";
        let select = sqlx::query_as(select).bind(id.to_string()).bind(task);
        let row: Option<Row> = select.fetch_optional(&self.database).await?;
        let Some((stats, sum, version, cause)) = row else { return Ok(None) };
        let stats = stats.as_deref().map(from_json).transpose()?;
        Ok(Some(match (cause, version, sum) {
            (Some(cause), ..) => CohortState::Failed { cause, stats },
            (_, Some(version), _) => CohortState::Committed { version: version as u32 },
            (.., Some(sum)) => CohortState::Summed(stats.unwrap_or_default(), from_json(&sum)?),
            _ => CohortState::Running,
        }))
    }

    /// Whether the update of the client with this receipt is in the cohort's sum.
    pub async fn has_counted(&self, id: CohortId, receipt: Digest) -> Result<bool, StoreError> {
        let select = sqlx::query("SELECT id FROM cohorts WHERE id = $1 AND counted LIKE $2");
        let select = select.bind(id.to_string()).bind(format!("%{}%", listed(receipt)));
        Ok(select.fetch_optional(&self.database).await?.is_some())
    }

    pub async fn sum(&self, stored: &StoredSum) -> Result<Aggregate, StoreError> {
        let Blob { bytes, .. } = self.read(&stored.object, stored.digest).await?;
        Ok(stored.totals.clone().with_values(&bytes))
    }
}
