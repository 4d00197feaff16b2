//! Task definitions and their failures.

use anyhow::{Context, ensure};
use bytes::Bytes;
use covey_shared::encoding::Encoding;
use covey_shared::task::Task;
use covey_shared::{Digest, weights};

use super::versions::insert_version;
use super::{Store, StoreError, damaged};
use crate::record::Failure;
use crate::rounds::Head;
use crate::task_file::TaskFile;

const KEPT_FAILURES: i64 = 100;

pub struct StoredTask {
    pub task: Task,
    pub graph: Digest,
}

impl Store {
    /// Creates the task. If it exists with the same model, it keeps its versions and takes on the
    /// file's settings.
    pub async fn register(&self, TaskFile { task, graph }: &TaskFile) -> anyhow::Result<()> {
        let name = &task.name;
        let skeleton = Bytes::from(graph.skeleton());
        let weights = Bytes::from(weights::to_bytes(graph.initial_weights()));
        let encoding = Encoding::first(graph.parameter_count() as u32);
        let (digest, head) =
            (Digest::of(&skeleton), Head { version: 0, weights: Digest::of(&weights), encoding });
        let definition = serde_json::to_string(task)?;

        if let Some(stored) =
            self.tasks().await?.into_iter().find(|stored| stored.task.name == *name)
        {
            let first =
                self.version(name, 0).await?.context("the stored task has no first version")?;
            // Weights tell models apart. A later release may write the same graph in other bytes.
            ensure!(
                first.weights == head.weights && self.has_graph(&stored, &skeleton).await?,
                "the data folder has a task named {name:?} that began with another model or `train.freeze`; \
                 to start afresh, change `name` or --data-dir"
            );
            let update = sqlx::query("UPDATE tasks SET definition = $1 WHERE name = $2");
            update.bind(definition).bind(name).execute(&self.database).await?;
            return Ok(());
        }

        self.put_blob(name, digest, skeleton).await?;
        self.put_blob(name, head.weights, weights).await?;
        let mut transaction = self.database.begin().await?;
        let insert = sqlx::query("INSERT INTO tasks (name, definition, graph) VALUES ($1, $2, $3)");
        insert
            .bind(name)
            .bind(definition)
            .bind(digest.to_string())
            .execute(&mut *transaction)
            .await?;
        insert_version(&mut transaction, name, head, None).await?;
        Ok(transaction.commit().await?)
    }

    async fn has_graph(&self, stored: &StoredTask, skeleton: &[u8]) -> anyhow::Result<bool> {
        let bytes = self.blob(&stored.task.name, stored.graph).await?;
        Ok(covey_engine::Graph::from_skeleton(&bytes)?.skeleton() == skeleton)
    }

    pub async fn tasks(&self) -> Result<Vec<StoredTask>, StoreError> {
        let rows: Vec<(String, String)> =
            sqlx::query_as("SELECT definition, graph FROM tasks ORDER BY name")
                .fetch_all(&self.database)
                .await?;
        let parse = |(definition, graph): (String, String)| {
            Ok(StoredTask {
                task: serde_json::from_str(&definition).map_err(damaged)?,
                graph: graph.parse().map_err(damaged)?,
            })
        };
        rows.into_iter().map(parse).collect()
    }

    pub async fn record_failure(&self, task: &str, failure: &Failure) -> Result<(), StoreError> {
        sqlx::query("INSERT INTO failures (task, time, round, cause) VALUES ($1, $2, $3, $4)")
            .bind(task)
            .bind(&failure.time)
            .bind(i64::from(failure.round))
            .bind(&failure.cause)
            .execute(&self.database)
            .await?;
        let prune = "DELETE FROM failures WHERE task = $1 AND time <= \
                     (SELECT time FROM failures WHERE task = $1 ORDER BY time DESC LIMIT 1 OFFSET $2)";
        sqlx::query(prune).bind(task).bind(KEPT_FAILURES).execute(&self.database).await?;
        Ok(())
    }

    pub async fn failures(&self, task: &str) -> Result<Vec<Failure>, StoreError> {
        let select =
            sqlx::query_as("SELECT round, cause, time FROM failures WHERE task = $1 ORDER BY time");
        let rows: Vec<(i64, String, String)> = select.bind(task).fetch_all(&self.database).await?;
        Ok(rows
            .into_iter()
            .map(|(round, cause, time)| Failure { round: round as u32, cause, time })
            .collect())
    }
}
