//! The tasks as the database had them. Views share one copy until a task changes, so that a round
//! costs the same however many other tasks there are.

use std::collections::{HashMap, HashSet};
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use covey_store::{Store, StoreError, StoredTask};

use crate::lock::lock;

/// After this long they are read again anyway, for a row that an operator has mended.
const LONGEST_USE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Tasks(Arc<Reading>);

#[derive(Default)]
struct Reading {
    by_name: HashMap<String, Arc<StoredTask>>,
    /// The ids and epochs of tasks that cannot be read. They are left out, so that the others run.
    damaged: HashSet<(String, i64)>,
    revision: Option<String>,
    read_at: Option<Instant>,
}

impl Deref for Tasks {
    type Target = HashMap<String, Arc<StoredTask>>;

    fn deref(&self) -> &Self::Target {
        &self.0.by_name
    }
}

impl Tasks {
    pub(super) fn is_copy_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) async fn next(&self, store: &Store) -> Result<Self, StoreError> {
        let revision = store.tasks_revision().await?;
        let is_recent = self.0.read_at.is_some_and(|time| time.elapsed() < LONGEST_USE);
        if is_recent && revision == self.0.revision {
            return Ok(self.clone());
        }
        let mut next = Reading { revision, read_at: Some(Instant::now()), ..Reading::default() };
        for (name, id, epoch) in store.epochs().await? {
            let task = match self.get(&name) {
                Some(known) if known.id == id && known.epoch == epoch => Some(known.clone()),
                _ => match store.task(&name).await {
                    Err(error @ StoreError::Damaged(_)) => {
                        let key = (id, epoch);
                        if !self.0.damaged.contains(&key) {
                            tracing::error!(task = name, "the task cannot run: {error}");
                        }
                        next.damaged.insert(key);
                        None
                    }
                    task => task?.map(Arc::new),
                },
            };
            next.by_name.extend(task.map(|task| (name, task)));
        }
        Ok(Self(Arc::new(next)))
    }
}

/// Tells a job in the background which tasks to look at, so that it can leave idle ones alone.
#[derive(Clone, Default)]
pub struct Changes {
    seen: Tasks,
    /// Shared with the clone that the cluster keeps.
    committed: Arc<Mutex<HashSet<String>>>,
}

impl Changes {
    pub(super) fn note_version(&self, task: &StoredTask) {
        lock(&self.committed).insert(task.name().into());
    }

    /// The names of the tasks that since the last call have come, gone, changed their epoch or
    /// had a version committed by this node.
    pub fn take(&mut self, tasks: &Tasks) -> HashSet<String> {
        let mut names = std::mem::take(&mut *lock(&self.committed));
        let seen = std::mem::replace(&mut self.seen, tasks.clone());
        if !seen.is_copy_of(tasks) {
            let differs = |name: &&String| {
                seen.get(*name).map(Arc::as_ptr) != tasks.get(*name).map(Arc::as_ptr)
            };
            names.extend(seen.keys().chain(tasks.keys()).filter(differs).cloned());
        }
        names
    }
}
