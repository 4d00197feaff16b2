//! Versions of a model, and the blobs that each names.

use std::collections::BTreeSet;

use covey_rounds::record::RoundRecord;
use covey_shared::data::Data;
use covey_shared::encoding::Scale;
use covey_shared::{Code, Digest, ModelInfo, Refusal};
use sqlx::Row;
use sqlx::any::AnyRow;

use super::columns::{from_json, timestamp, to_json};
use super::error::damaged;
use super::objects::insert_blobs;
use super::pool::Transaction;
use super::{Blob, Store, StoreError, StoredTask};

/// A committed version, and what is expected of the updates to it.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub version: u32,
    pub run: u32,
    /// The rounds that its run had committed, with the one that made it.
    pub round: u32,
    pub graph: Digest,
    pub data: Digest,
    pub weights: Digest,
    /// What clients train on, if the task has `compression.download_bits`.
    pub quantized: Option<Digest>,
    /// The server optimizer's state.
    pub optimizer: Option<Digest>,
    /// The manifest of its embedding tables, and the index of their slots.
    pub tables: Option<Digest>,
    pub slots: Option<Digest>,
    pub scale: Scale,
}

impl Head {
    /// Where to find it in full precision.
    pub fn model_info(&self) -> ModelInfo {
        let Self { version, graph, weights, data, tables, .. } = *self;
        ModelInfo { version, graph, weights, data, quantized: false, tables }
    }

    pub(super) fn from_row(row: &AnyRow) -> Result<Self, StoreError> {
        let number = |name| row.try_get::<i64, _>(name).map(|number| number as u32);
        let optional = |name| -> Result<Option<Digest>, StoreError> {
            let text: Option<String> = row.try_get(name)?;
            text.map(|text| text.parse().map_err(damaged)).transpose()
        };
        let digest = |name| optional(name)?.ok_or_else(|| damaged(format!("no {name}")));
        Ok(Self {
            version: number("version")?,
            run: number("run")?,
            round: number("round")?,
            graph: digest("graph")?,
            data: digest("data")?,
            weights: digest("weights")?,
            quantized: optional("quantized")?,
            optimizer: optional("optimizer")?,
            tables: optional("tables")?,
            slots: optional("slots")?,
            scale: from_json(&row.try_get::<String, _>("scale")?)?,
        })
    }
}

/// What made a version.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Start,
    Round(&'a RoundRecord),
    Push,
    Import,
}

/// Returns whether the version was still free.
pub(super) async fn insert_version(
    transaction: &mut Transaction,
    task: &str,
    head: &Head,
    origin: Origin<'_>,
) -> Result<bool, StoreError> {
    let (origin, record) = match origin {
        Origin::Start => ("start", None),
        Origin::Round(record) => ("round", Some(record)),
        Origin::Push => ("push", None),
        Origin::Import => ("import", None),
    };
    let insert = "INSERT INTO versions (task, version, run, round, time, graph, data, weights, \
                  quantized, optimizer, scale, record, tables, slots, origin) \
                  VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15) \
                  ON CONFLICT DO NOTHING";
    let result = sqlx::query(insert)
        .bind(task)
        .bind(i64::from(head.version))
        .bind(i64::from(head.run))
        .bind(i64::from(head.round))
        .bind(timestamp())
        .bind(head.graph.to_string())
        .bind(head.data.to_string())
        .bind(head.weights.to_string())
        .bind(head.quantized.map(|digest| digest.to_string()))
        .bind(head.optimizer.map(|digest| digest.to_string()))
        .bind(to_json(&head.scale))
        .bind(record.map(to_json))
        .bind(head.tables.map(|digest| digest.to_string()))
        .bind(head.slots.map(|digest| digest.to_string()))
        .bind(origin)
        .execute(&mut **transaction)
        .await?;
    Ok(result.rows_affected() == 1)
}

/// A failover can take the database back to before a version that the task's host has in memory.
/// The host then starts again from what the database has.
pub(super) async fn require_version(
    transaction: &mut Transaction,
    task: &str,
    version: u32,
) -> Result<(), StoreError> {
    let select = sqlx::query("SELECT run FROM versions WHERE task = $1 AND version = $2");
    let select = select.bind(task).bind(i64::from(version));
    select.fetch_optional(&mut **transaction).await?.map(drop).ok_or(StoreError::Superseded)
}

impl Store {
    /// For a version that was pushed, or made under other settings.
    pub async fn set_quantized(
        &self,
        task: &StoredTask,
        version: u32,
        quantized: Blob,
    ) -> Result<(), StoreError> {
        let (digest, mut blobs) = (quantized.digest, [quantized.into()]);
        self.write(&task.id, &mut blobs).await?;
        let mut transaction = self.begin_as_host(task).await?;
        insert_blobs(&mut transaction, task.name(), &blobs).await?;
        sqlx::query("UPDATE versions SET quantized = $3 WHERE task = $1 AND version = $2")
            .bind(task.name())
            .bind(i64::from(version))
            .bind(digest.to_string())
            .execute(&mut *transaction)
            .await?;
        Ok(transaction.commit().await?)
    }

    pub async fn head(&self, task: &str) -> Result<Head, StoreError> {
        // Only deleting a task takes its last version.
        self.newest_up_to(task, u32::MAX).await?.ok_or(StoreError::Superseded)
    }

    /// The `[data]` of each version that has had exactly these weights.
    pub async fn data_of_weights(
        &self,
        task: &str,
        weights: Digest,
    ) -> Result<Vec<Data>, StoreError> {
        let select = "SELECT data FROM versions WHERE task = $1 AND weights = $2";
        let select = sqlx::query_scalar(select).bind(task).bind(weights.to_string());
        let mut all = Vec::new();
        for digest in BTreeSet::<String>::from_iter(select.fetch_all(&self.database).await?) {
            let blob = self.blob(task, digest.parse().map_err(damaged)?).await?;
            all.push(Data::from_json(&blob.bytes).map_err(damaged)?);
        }
        Ok(all)
    }

    /// Refuses a version whose weights are gone.
    pub async fn retained(&self, task: &str, head: Head) -> Result<Head, Refusal> {
        let version = head.version;
        let gone = || {
            Code::UnknownVersion.because(format!(
                "version {version} of task {task:?} was removed by `server.keep_versions`"
            ))
        };
        self.is_retained(task, version).await?.then_some(head).ok_or_else(gone)
    }

    pub async fn version(&self, task: &str, version: u32) -> Result<Option<Head>, StoreError> {
        Ok(self.newest_up_to(task, version).await?.filter(|head| head.version == version))
    }

    pub async fn newest_up_to(&self, task: &str, version: u32) -> Result<Option<Head>, StoreError> {
        let select = "SELECT * FROM versions WHERE task = $1 AND version <= $2 \
                      ORDER BY version DESC LIMIT 1";
        let select = sqlx::query(select).bind(task).bind(i64::from(version));
        select.fetch_optional(&self.database).await?.as_ref().map(Head::from_row).transpose()
    }
}
