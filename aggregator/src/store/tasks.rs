//! Task definitions and their failures.

use anyhow::{Context, ensure};
use bytes::Bytes;
use covey_engine::Graph;
use covey_shared::encoding::Scale;
use covey_shared::task::Task;
use covey_shared::weights::{Shape, Tensor};
use covey_shared::{Digest, weights};

use super::versions::insert_version;
use super::{Head, Store, StoreError, damaged};
use crate::record::Failure;
use crate::task_file::TaskFile;

const KEPT_FAILURES: i64 = 100;

pub struct StoredTask {
    pub task: Task,
    pub graph: Digest,
    pub shape: Shape,
}

pub fn shape_of(graph: &Graph) -> Shape {
    let tensors = graph.parameters().iter();
    Shape(
        tensors
            .map(|each| Tensor { range: each.range.clone(), statistic: each.statistic })
            .collect(),
    )
}

impl Store {
    /// Creates the task. If it exists with the same model, it keeps its versions and takes on the
    /// file's settings.
    pub async fn register(&self, TaskFile { task, graph }: &TaskFile) -> anyhow::Result<()> {
        let name = &task.name;
        let skeleton = Bytes::from(graph.skeleton());
        let weights = Bytes::from(weights::to_bytes(graph.initial_weights()));

        if let Some(stored) =
            self.tasks().await?.into_iter().find(|stored| stored.task.name == *name)
        {
            let first =
                self.version(name, 0).await?.context("the stored task has no first version")?;
            // Weights tell models apart. A later release may write the same graph in other bytes.
            ensure!(
                first.weights == Digest::of(&weights) && self.has_graph(&stored, &skeleton).await?,
                "the data folder has a task named {name:?} that began with another model or `train.freeze`; \
                 to start afresh, change `name` or --data-dir"
            );
            let update = sqlx::query("UPDATE tasks SET definition = $1 WHERE name = $2");
            update.bind(serde_json::to_string(task)?).bind(name).execute(&self.database).await?;
            return Ok(());
        }

        self.create(task, skeleton, &shape_of(graph), weights, Scale::FIRST).await
    }

    pub async fn create(
        &self,
        task: &Task,
        graph: Bytes,
        shape: &Shape,
        weights: Bytes,
        scale: Scale,
    ) -> anyhow::Result<()> {
        let (name, digest) = (&task.name, Digest::of(&graph));
        let head = Head { version: 0, weights: Digest::of(&weights), scale };
        self.put_blob(name, digest, graph).await?;
        self.put_blob(name, head.weights, weights).await?;
        let mut transaction = self.database.begin().await?;
        sqlx::query("INSERT INTO tasks (name, definition, graph, shape) VALUES ($1, $2, $3, $4)")
            .bind(name)
            .bind(serde_json::to_string(task)?)
            .bind(digest.to_string())
            .bind(serde_json::to_string(shape)?)
            .execute(&mut *transaction)
            .await?;
        insert_version(&mut transaction, name, head, None).await?;
        Ok(transaction.commit().await?)
    }

    async fn has_graph(&self, stored: &StoredTask, skeleton: &[u8]) -> anyhow::Result<bool> {
        let bytes = self.blob(&stored.task.name, stored.graph).await?;
        Ok(bytes == skeleton || Graph::from_skeleton(&bytes)?.skeleton() == skeleton)
    }

    pub async fn tasks(&self) -> Result<Vec<StoredTask>, StoreError> {
        let rows: Vec<(String, String, String)> =
            sqlx::query_as("SELECT definition, graph, shape FROM tasks ORDER BY name")
                .fetch_all(&self.database)
                .await?;
        let parse = |(definition, graph, shape): (String, String, String)| {
            Ok(StoredTask {
                task: serde_json::from_str(&definition).map_err(damaged)?,
                graph: graph.parse().map_err(damaged)?,
                shape: serde_json::from_str(&shape).map_err(damaged)?,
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
