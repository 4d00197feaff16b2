//! Each task's row: its definition, its epoch, and the node that hosts it.

use std::sync::Arc;

use covey_shared::privacy::DpGuarantee;
use covey_shared::task::{Calibration, Task};
use covey_shared::weights::Shape;

use super::columns::{from_json, random_name};
use super::error::damaged;
use super::pool::Transaction;
use super::{Blob, NodeId, Store, StoreError};

/// The setting that is drawn anew whenever a task comes, goes or changes its epoch.
const REVISION: &str = "tasks-revision";

/// A task as it was at one epoch.
pub struct StoredTask {
    pub id: String,
    pub epoch: i64,
    pub task: Arc<Task>,
    pub shape: Arc<Shape>,
    pub guarantee: Option<DpGuarantee>,
    /// Its `[data]`, as clients download it.
    pub data: Blob,
    pub paused: bool,
    pub host: Option<NodeId>,
}

impl StoredTask {
    pub fn name(&self) -> &str {
        &self.task.name
    }
}

/// Has every node read the tasks again. It belongs in each transaction that adds or deletes a task,
/// or changes an epoch, after the task's row is locked.
pub(super) async fn note_change(transaction: &mut Transaction) -> Result<(), StoreError> {
    let upsert = "INSERT INTO settings (name, value) VALUES ($1, $2) \
                  ON CONFLICT (name) DO UPDATE SET value = $2";
    sqlx::query(upsert).bind(REVISION).bind(random_name()).execute(&mut **transaction).await?;
    Ok(())
}

/// Lets waiting settings take effect, if the task is between rounds.
pub(super) async fn adopt_settings(
    transaction: &mut Transaction,
    task: &str,
) -> Result<(), StoreError> {
    let update = "UPDATE tasks SET definition = next_definition, next_definition = NULL, \
                  epoch = epoch + 1 WHERE name = $1 AND next_definition IS NOT NULL AND NOT EXISTS \
                  (SELECT 1 FROM cohorts WHERE task = $1 AND kind = 'train' \
                  AND state IN ('running', 'summed'))";
    if sqlx::query(update).bind(task).execute(&mut **transaction).await?.rows_affected() == 1 {
        note_change(transaction).await?;
    }
    Ok(())
}

impl Store {
    /// Begins a transaction that has the task's row locked.
    pub(super) async fn begin_on(&self, task: &StoredTask) -> Result<Transaction, StoreError> {
        let mut transaction = self.database.begin().await?;
        let lock = sqlx::query("UPDATE tasks SET epoch = epoch WHERE id = $1").bind(&task.id);
        let exists = lock.execute(&mut *transaction).await?.rows_affected() == 1;
        exists.then_some(transaction).ok_or(StoreError::Superseded)
    }

    /// What [`Self::epochs`] gives changes only with this, which costs the same for any number of tasks.
    pub async fn tasks_revision(&self) -> Result<Option<String>, StoreError> {
        self.setting(REVISION).await
    }

    /// Each task's name, id and epoch. What [`Self::task`] gives changes only with these.
    pub async fn epochs(&self) -> Result<Vec<(String, String, i64)>, StoreError> {
        Ok(sqlx::query_as("SELECT name, id, epoch FROM tasks").fetch_all(&self.database).await?)
    }

    pub async fn task(&self, name: &str) -> Result<Option<StoredTask>, StoreError> {
        let select = "SELECT id, epoch, definition, shape, paused, host FROM tasks WHERE name = $1";
        let row: Option<(String, i64, String, String, i64, Option<String>)> =
            sqlx::query_as(select).bind(name).fetch_optional(&self.database).await?;
        let Some((id, epoch, definition, shape, paused, host)) = row else { return Ok(None) };
        let task: Task = from_json(&definition)?;
        let shape = from_json(&shape)?;
        let calibration = Calibration::of(&task, &shape).map_err(damaged)?;
        Ok(Some(StoredTask {
            id,
            epoch,
            data: Blob::new(task.data.to_json()),
            task: Arc::new(task),
            shape: Arc::new(shape),
            guarantee: calibration.map(Calibration::guarantee),
            paused: paused != 0,
            host: host.map(NodeId),
        }))
    }

    /// Gives the task to `node`, unless it has changed or its host still has a lease.
    pub async fn claim(&self, task: &StoredTask, node: &NodeId) -> Result<(), StoreError> {
        let update = "UPDATE tasks SET host = $3, epoch = epoch + 1 WHERE id = $1 AND epoch = $2 \
                      AND (host IS NULL OR host NOT IN (SELECT id FROM nodes))";
        self.set_host(update, task, node).await
    }

    /// Lets its host give a task to another node.
    pub async fn hand_over(&self, task: &StoredTask, node: &NodeId) -> Result<(), StoreError> {
        let update = "UPDATE tasks SET host = $3, epoch = epoch + 1 WHERE id = $1 AND epoch = $2";
        self.set_host(update, task, node).await
    }

    async fn set_host(
        &self,
        update: &'static str,
        task: &StoredTask,
        node: &NodeId,
    ) -> Result<(), StoreError> {
        let mut transaction = self.database.begin().await?;
        let update = sqlx::query(update).bind(&task.id).bind(task.epoch).bind(node.as_str());
        if update.execute(&mut *transaction).await?.rows_affected() == 1 {
            note_change(&mut transaction).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Begins a transaction of the task's host, if the task is as it read it and its lease holds.
    pub(super) async fn begin_as_host(&self, task: &StoredTask) -> Result<Transaction, StoreError> {
        let mut transaction = self.database.begin().await?;
        let lock = "UPDATE tasks SET epoch = epoch WHERE id = $1 AND epoch = $2 \
                    AND host IN (SELECT id FROM nodes)";
        let locked = sqlx::query(lock).bind(&task.id).bind(task.epoch);
        let holds = locked.execute(&mut *transaction).await?.rows_affected() == 1;
        holds.then_some(transaction).ok_or(StoreError::Superseded)
    }
}
