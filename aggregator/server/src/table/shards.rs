//! The shards and slots of a task's tables at one version.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use covey_shared::Digest;
use covey_shared::table::Manifest;
use covey_shared::task::RowOptimizer;
use covey_store::{Blob, Head, Store, StoreError, TableChange};
use serde::{Deserialize, Serialize};

/// One table's optimizer state. Clients never hear of these blobs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Slots {
    pub(super) optimizer: Option<RowOptimizer>,
    pub(super) steps: u32,
    /// By a shard's first key: each value's slots in turn, as little-endian `f32`s. Left out, zeros.
    pub(super) shards: BTreeMap<u64, Digest>,
}

pub struct Tables<'a> {
    pub(super) store: &'a Store,
    pub(super) task: &'a str,
    pub manifest: Manifest,
    pub(super) slots: Vec<Slots>,
    /// What the version that was read names, and what has been made since.
    stored: (HashSet<Digest>, HashSet<Digest>),
    pub(super) made: Vec<Blob>,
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
