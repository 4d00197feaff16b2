//! Blobs whose objects are missing or altered: how they are found, recorded and mended.
//!
//! Whatever reads a blob records what it finds in the blob's row, so every node can report it, and
//! a later read that succeeds clears it.

use std::collections::HashMap;

use covey_shared::Digest;
use covey_shared::table::Manifest;
use futures_util::TryStreamExt;
use sqlx::Row;

use super::error::damaged;
use super::objects::{NamedObject, insert_blobs};
use super::pool::Connection;
use super::{Blob, Head, NewBlob, Store, StoreError, StoredTask};

/// The most that a task's status lists.
const MOST_SHOWN: i64 = 20;

/// The columns of `versions` that name blobs, and what each blob is to an operator.
const PARTS: [(&str, &str); 7] = [
    ("weights", "the weights"),
    ("graph", "the graph"),
    ("data", "the [data]"),
    ("optimizer", "the optimizer state"),
    ("quantized", "the quantized weights"),
    ("tables", "the tables' manifest"),
    ("slots", "the tables' optimizer state"),
];

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Missing,
    Altered,
    Unreadable,
}

impl Fault {
    pub fn of(self, object: &str) -> String {
        match self {
            Self::Missing => format!("object {object} is missing"),
            Self::Altered => format!("object {object} does not match its hash"),
            Self::Unreadable => format!("object {object} cannot be read"),
        }
    }
}

/// What each of a task's blobs is, such as "the weights of version 3". It reads the versions once,
/// since a whole disk's blobs may be lost.
async fn describe(
    connection: &mut Connection,
    task: &str,
    blobs: &[(NamedObject, Fault)],
) -> Result<HashMap<String, String>, StoreError> {
    connection.allow_slow_queries();
    let mut uses: HashMap<String, Option<(&str, i64, i64)>> =
        blobs.iter().map(|(named, _)| (named.digest.to_string(), None)).collect();
    let mut note = |digest: Option<String>, part, first, last| {
        if let Some(used) = digest.and_then(|digest| uses.get_mut(&digest)) {
            used.get_or_insert((part, first, last)).2 = last;
        }
    };
    let select = "SELECT version, weights, graph, data, optimizer, quantized, tables, slots \
                  FROM versions WHERE task = $1 ORDER BY version";
    let (mut versions, mut latest) = (sqlx::query(select).bind(task).fetch(&mut *connection), 0);
    while let Some(row) = versions.try_next().await? {
        latest = row.try_get("version")?;
        for (column, part) in PARTS {
            note(row.try_get(column)?, part, latest, latest);
        }
    }
    drop(versions);
    let select = "SELECT digest, since, until FROM shards WHERE task = $1 ORDER BY since";
    let shards = sqlx::query_as::<_, (String, i64, Option<i64>)>(select).bind(task);
    for (digest, since, until) in shards.fetch_all(connection).await? {
        note(Some(digest), "a table's shard", since, until.map_or(latest, |until| until - 1));
    }
    let text = |used| match used {
        Some((part, first, last)) if first == last => format!("{part} of version {first}"),
        Some((part, first, last)) => format!("{part} of versions {first} to {last}"),
        None => "a test set".into(),
    };
    Ok(uses.into_iter().map(|(digest, used)| (digest, text(used))).collect())
}

/// Gives the text that it has recorded for each blob, with its task. A row that has gone, or has
/// got another object, since it was read is left out.
pub(super) async fn record(
    connection: &mut Connection,
    mut blobs: Vec<(NamedObject, Fault)>,
) -> Result<Vec<String>, StoreError> {
    blobs.sort_by(|(a, _), (b, _)| (&a.task, &a.object).cmp(&(&b.task, &b.object)));
    let mut losses = Vec::new();
    for of_task in blobs.chunk_by(|(a, _), (b, _)| a.task == b.task) {
        let task = &of_task[0].0.task;
        let parts = describe(connection, task, of_task).await?;
        for (NamedObject { object, digest, .. }, fault) in of_task {
            let damage = format!("{}: {}", parts[&digest.to_string()], fault.of(object));
            let update =
                "UPDATE blobs SET damage = $4 WHERE task = $1 AND digest = $2 AND object = $3";
            let update = sqlx::query(update).bind(task).bind(digest.to_string()).bind(object);
            if update.bind(&damage).execute(&mut *connection).await?.rows_affected() == 1 {
                losses.push(loss(task, &damage));
            }
        }
    }
    Ok(losses)
}

pub(super) fn loss(task: &str, damage: &str) -> String {
    format!("task {task:?} has lost {damage}")
}

pub(super) async fn clear(
    connection: &mut Connection,
    named: &NamedObject,
) -> Result<(), StoreError> {
    let update = sqlx::query("UPDATE blobs SET damage = NULL WHERE task = $1 AND digest = $2");
    update.bind(&named.task).bind(named.digest.to_string()).execute(connection).await?;
    Ok(())
}

impl Store {
    /// Records what reads have found, and gives the losses that are new.
    pub(super) async fn note_faults(
        &self,
        faults: Vec<(NamedObject, Fault)>,
    ) -> Result<Vec<String>, StoreError> {
        if faults.is_empty() {
            return Ok(Vec::new());
        }
        // On a disk that is unmounted everything is missing, and nothing is lost.
        self.check_owner().await?;
        let mut transaction = self.database.begin().await?;
        // A write comes first, since SQLite refuses one to a reader whose view is out of date.
        let lock = sqlx::query("UPDATE blobs SET damage = damage WHERE task = $1 AND digest = $2");
        let (NamedObject { task, digest, .. }, _) = &faults[0];
        lock.bind(task).bind(digest.to_string()).execute(&mut *transaction).await?;
        let losses = record(&mut transaction, faults).await?;
        transaction.commit().await?;
        losses.iter().for_each(|loss| tracing::error!("{loss}"));
        Ok(losses)
    }

    pub(super) async fn note_whole(&self, named: &NamedObject) -> Result<(), StoreError> {
        if named.damage.is_some() {
            let mut transaction = self.database.begin().await?;
            clear(&mut transaction, named).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    /// Reads each of the blobs, and records whether it is whole.
    pub(super) async fn examine(&self, suspects: Vec<NamedObject>) -> Result<(), StoreError> {
        let mut faults = Vec::new();
        for named in suspects {
            match self.fetch(&named.object, named.digest).await? {
                Ok(_) => self.note_whole(&named).await?,
                Err(fault) if named.damage.is_none() => faults.push((named, fault)),
                Err(_) => {}
            }
        }
        self.note_faults(faults).await.map(drop)
    }

    /// What the task is known to have lost.
    pub async fn damage(&self, task: &str) -> Result<Vec<String>, StoreError> {
        let select = "SELECT damage FROM blobs WHERE task = $1 AND damage IS NOT NULL \
                      ORDER BY damage LIMIT $2";
        Ok(sqlx::query_scalar(select).bind(task).bind(MOST_SHOWN).fetch_all(&self.database).await?)
    }

    /// Reads the blobs of the latest version and of those that pages get, but for their tables'
    /// shards, and the blobs that were damaged.
    pub async fn verify(&self, task: &str) -> Result<(), StoreError> {
        let mut heads = vec![self.head(task).await?];
        for served in self.runs(task).await?.served() {
            heads.extend(self.version(task, served.version).await?);
        }
        let select = "SELECT digest FROM blobs WHERE task = $1 AND damage IS NOT NULL \
                      ORDER BY damage LIMIT $2";
        let select = sqlx::query_scalar::<_, String>(select).bind(task).bind(MOST_SHOWN);
        let mut digests = select.fetch_all(&self.database).await?;
        for head in heads {
            let Head { graph, data, weights, quantized, optimizer, tables, slots, .. } = head;
            let optional = [quantized, optimizer, tables, slots].into_iter().flatten();
            digests.extend(
                [graph, data, weights].into_iter().chain(optional).map(|each| each.to_string()),
            );
        }
        digests.sort();
        digests.dedup();
        let mut suspects = Vec::new();
        for digest in digests {
            suspects.extend(self.named(task, digest.parse().map_err(damaged)?).await?);
        }
        self.examine(suspects).await
    }

    /// Fails unless every blob that a client would download for the version is whole.
    pub async fn require_whole(&self, task: &str, head: &Head) -> Result<(), StoreError> {
        let mut digests: Vec<Digest> = vec![head.graph, head.data, head.weights];
        if let Some(manifest) = head.tables {
            let manifest = Manifest::from_bytes(&self.blob(task, manifest).await?.bytes);
            let tables = manifest.ok_or_else(|| damaged("a manifest is cut short"))?.0;
            digests.extend(tables.iter().flat_map(|table| &table.shards).map(|shard| shard.digest));
        }
        for digest in digests {
            self.blob(task, digest).await?;
        }
        Ok(())
    }

    /// Writes anew those of the blobs that the task has, and whose objects are not whole.
    pub async fn mend(&self, task: &StoredTask, blobs: &[Blob]) -> Result<(), StoreError> {
        for blob in blobs {
            let Some(named) = self.named(task.name(), blob.digest).await? else { continue };
            if let Ok(Ok(_)) = self.fetch(&named.object, blob.digest).await {
                self.note_whole(&named).await?;
                continue;
            }
            let mut new = [NewBlob::from(blob.clone())];
            self.write(&task.id, &mut new).await?;
            let mut transaction = self.begin_on(task).await?;
            insert_blobs(&mut transaction, task.name(), &new).await?;
            transaction.commit().await?;
            tracing::info!(task = task.name(), object = named.object, "replaced a damaged object");
        }
        Ok(())
    }
}
