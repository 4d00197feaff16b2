//! Keeps the blobs of each task's latest version in memory, since every admitted client asks for
//! them at once, and those of the versions that apps predict with.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use covey_shared::data::Data;
use covey_shared::{Digest, Refusal};
use covey_store::{Blob, Chosen, Head, Store, StoreError, StoredTask, in_time};

use super::View;
use crate::lock::lock;
use crate::retry::BACKGROUND_LIMIT;
use crate::settings::change_of_meaning;

type Cell = Arc<tokio::sync::Mutex<Option<Bytes>>>;

/// By the task's id.
#[derive(Default)]
pub struct Downloads(Mutex<HashMap<String, Kept>>);

#[derive(Default)]
struct Kept {
    latest: Option<Head>,
    /// By schema.
    served: HashMap<Option<String>, Head>,
    cells: HashMap<Digest, Cell>,
}

impl Kept {
    fn follow_heads(&mut self) {
        let digests = self.latest.iter().chain(self.served.values()).flat_map(|head| {
            [head.graph, head.data, head.weights]
                .into_iter()
                .chain(head.quantized)
                .chain(head.tables)
        });
        let cell = |digest| (digest, self.cells.get(&digest).cloned().unwrap_or_default());
        self.cells = digests.map(cell).collect();
    }
}

impl Downloads {
    /// Keeps the blobs of `head` from now on, beginning with those that are `known`.
    pub fn keep<'a>(&self, task: &StoredTask, head: &Head, known: impl Iterator<Item = &'a Blob>) {
        let mut tasks = lock(&self.0);
        let kept = tasks.entry(task.id.clone()).or_default();
        if kept.latest.is_none_or(|latest| head.version >= latest.version) {
            kept.latest = Some(*head);
            kept.follow_heads();
            for blob in known {
                kept.cells.insert(blob.digest, Arc::new(Some(blob.bytes.clone()).into()));
            }
        }
    }

    /// The version that [`Store::served`] chooses. One of the current run comes with the task's
    /// present `[data]` if that means the same, so that a new `delimiter` needs no round to arrive.
    pub async fn served(
        &self,
        store: &Store,
        task: &StoredTask,
        version: Option<u32>,
        schema: Option<&str>,
    ) -> Result<Head, Refusal> {
        let Chosen { head, schema, is_of_current_run } =
            store.served(task, version, schema).await?;
        if version.is_none() {
            self.keep_served(task, schema, &head);
        }
        if !is_of_current_run || head.data == task.data.digest {
            return Ok(head);
        }
        let own = match self.get(store, task, head.data).await? {
            Some(bytes) => bytes,
            None => store.blob(task.name(), head.data).await?.bytes,
        };
        let is_same = |own| change_of_meaning(&own, &task.task.data).is_none();
        let follows = Data::from_json(&own).is_ok_and(is_same);
        Ok(if follows { Head { data: task.data.digest, ..head } } else { head })
    }

    fn keep_served(&self, task: &StoredTask, schema: Option<String>, head: &Head) {
        let mut tasks = lock(&self.0);
        let kept = tasks.entry(task.id.clone()).or_default();
        kept.served.insert(schema, *head);
        kept.follow_heads();
    }

    /// `None` for a blob of any other version. Each is read from the store once.
    pub async fn get(
        &self,
        store: &Store,
        task: &StoredTask,
        digest: Digest,
    ) -> Result<Option<Bytes>, StoreError> {
        if digest == task.data.digest {
            return Ok(Some(task.data.bytes.clone()));
        }
        let find = || lock(&self.0).get(&task.id)?.cells.get(&digest).cloned();
        if find().is_none() {
            self.keep(task, &store.head(task.name()).await?, std::iter::empty());
        }
        let Some(cell) = find() else { return Ok(None) };
        let mut kept = cell.lock_owned().await;
        if kept.is_some() {
            return Ok(kept.clone());
        }
        // Apart, since a large blob may take longer than any one request may wait.
        let (store, name) = (store.clone(), task.name().to_owned());
        let read = tokio::spawn(async move {
            *kept = Some(in_time(BACKGROUND_LIMIT, store.blob(&name, digest)).await?.bytes);
            Ok(kept.clone())
        });
        read.await.expect("reading a blob does not panic")
    }

    pub(super) fn forget_deleted(&self, view: &View) {
        let ids: HashSet<&String> = view.tasks.values().map(|task| &task.id).collect();
        lock(&self.0).retain(|id, _| ids.contains(id));
    }
}
