//! A task's embedding tables on the server: their shards and slots at one version, and the change
//! that makes the next. Only the shards that a change reaches are read or written.

pub mod file;
mod rewrite;
#[cfg(test)]
mod tests;
mod text;

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use covey_rounds::record::TableRecord;
use covey_shared::Digest;
use covey_shared::encoding::Aggregate;
use covey_shared::table::Manifest;
use covey_shared::task::RowOptimizer;
use covey_store::{Blob, Head, Store, StoreError, StoredTask, TableChange};
use serde::{Deserialize, Serialize};

pub use self::rewrite::Edit;

/// Moves the rows of the latest version by a round's mean update. The inner error fails the round.
pub async fn step(
    store: &Store,
    stored: &StoredTask,
    head: &Head,
    aggregate: &Aggregate,
) -> Result<Result<(Option<TableChange>, Vec<TableRecord>), String>, StoreError> {
    // The dense step fails a round that has no weight, and says why.
    if head.tables.is_none() || aggregate.weight <= 0.0 {
        return Ok(Ok((None, Vec::new())));
    }
    // FedNova: each client has divided its update by its steps, and this has their mean.
    let factor = aggregate.steps.map_or(1.0, |steps| steps / aggregate.weight) / aggregate.weight;
    let (mut tables, mut records) = (Tables::open(store, stored.name(), head).await?, Vec::new());
    for (index, ((name, settings), sums)) in
        stored.task.tables.iter().zip(&aggregate.tables).enumerate()
    {
        match tables.edit(index, (name, settings), Edit::Step(&sums.rows, factor)).await? {
            Ok(record) => records.push(record),
            Err(cause) => return Ok(Err(cause)),
        }
    }
    Ok(Ok((Some(tables.finish()), records)))
}

/// One table's optimizer state. Clients never hear of these blobs.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Slots {
    optimizer: Option<RowOptimizer>,
    steps: u32,
    /// By a shard's first key: each value's slots in turn, as little-endian `f32`s. Left out, zeros.
    shards: BTreeMap<u64, Digest>,
}

pub struct Tables<'a> {
    store: &'a Store,
    task: &'a str,
    pub manifest: Manifest,
    slots: Vec<Slots>,
    /// What the version that was read names, and what has been made since.
    stored: (HashSet<Digest>, HashSet<Digest>),
    made: Vec<Blob>,
}

impl<'a> Tables<'a> {
    /// For reading any retained version.
    pub async fn rows_of(store: &'a Store, task: &'a str, head: &Head) -> Result<Self, StoreError> {
        let manifest = match head.tables {
            Some(digest) => Manifest::from_bytes(&store.blob(task, digest).await?.bytes),
            None => Some(Manifest::default()),
        };
        let manifest =
            manifest.ok_or_else(|| StoreError::Damaged("a manifest is cut short".into()))?;
        let slots = vec![Slots::default(); manifest.0.len()];
        Ok(Self { store, task, manifest, slots, stored: Default::default(), made: Vec::new() })
    }

    /// For changing the latest version, which alone keeps its slots.
    pub async fn open(store: &'a Store, task: &'a str, head: &Head) -> Result<Self, StoreError> {
        let mut tables = Self::rows_of(store, task, head).await?;
        if let Some(digest) = head.slots {
            let slots = serde_json::from_slice(&store.blob(task, digest).await?.bytes);
            tables.slots = slots.map_err(|error| StoreError::Damaged(error.to_string()))?;
        }
        Ok(Self { stored: tables.named(), ..tables })
    }

    /// The blobs of rows, and those of slots.
    fn named(&self) -> (HashSet<Digest>, HashSet<Digest>) {
        let rows = self.manifest.0.iter().flat_map(|table| &table.shards).map(|shard| shard.digest);
        (
            rows.collect(),
            self.slots.iter().flat_map(|slots| slots.shards.values().copied()).collect(),
        )
    }

    pub async fn blob(&self, digest: Digest) -> Result<Bytes, StoreError> {
        Ok(self.store.blob(self.task, digest).await?.bytes)
    }

    /// Drops a table's rows and slots.
    pub fn clear(&mut self, table: usize) {
        self.manifest.0[table].shards.clear();
        self.slots[table] = Slots::default();
    }

    /// What the store needs to make the edits so far a version.
    pub fn finish(self) -> TableChange {
        let ((old_rows, old_slots), (rows, slots)) = (&self.stored, self.named());
        let mut seen: HashSet<Digest> = old_rows | old_slots;
        let (new, unchanged): (Vec<_>, _) =
            self.made.into_iter().partition(|blob| seen.insert(blob.digest));
        let now = &rows | &slots;
        let manifest = Blob::new(self.manifest.to_bytes());
        let index = Blob::new(serde_json::to_vec(&self.slots).expect("slots are plain data"));
        TableChange {
            manifest: manifest.digest,
            slots: index.digest,
            indexes: [manifest.into(), index.into()],
            old_rows: (old_rows - &now).into_iter().collect(),
            old_slots: (&(old_slots - old_rows) - &now).into_iter().collect(),
            shards: new.into_iter().map(Into::into).collect(),
            unchanged,
        }
    }
}
