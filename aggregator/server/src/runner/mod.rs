//! Runs the cohorts that were given to this node.

mod running;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use covey_rounds::unknown_cohort;
use covey_shared::secagg::Step;
use covey_shared::wire::{Outcome, Reply};
use covey_shared::{CohortId, Refusal, Ticket};
use covey_store::{CohortState, StoreError, StoredTask};

pub use self::running::{Running, Unmasker};
use crate::clock::wait_until;
use crate::cluster::{COHORT_RETENTION, Cluster, View};
use crate::lock::lock;

/// A concluded cohort stays in memory for at most this many more versions.
const KEPT_VERSIONS: u32 = 3;

pub struct Runner {
    cluster: Arc<Cluster>,
    cohorts: Mutex<HashMap<CohortId, Arc<Running>>>,
    /// Held while a cohort's spec is read, so that no cohort starts twice.
    starting: tokio::sync::Mutex<()>,
    pub unmasker: Arc<Unmasker>,
}

impl Runner {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        let (cohorts, starting, unmasker) = Default::default();
        Self { cluster, cohorts, starting, unmasker }
    }

    pub fn get(&self, task: &StoredTask, id: CohortId) -> Option<Arc<Running>> {
        lock(&self.cohorts).get(&id).filter(|running| running.stored.id == task.id).cloned()
    }

    /// Whether every cohort here has its outcome, or has its sum safe in the store.
    pub fn is_idle(&self, view: &View) -> bool {
        let is_summed = |id| view.open.get(id).is_some_and(|cohort| !cohort.is_running);
        let cohorts = lock(&self.cohorts);
        cohorts.iter().all(|(id, running)| is_summed(id) || running.sealed().is_concluded())
    }

    /// Starts a cohort that the view gives to this node, unless it runs already.
    pub async fn start(
        self: &Arc<Self>,
        task: &StoredTask,
        id: CohortId,
    ) -> Result<Arc<Running>, StoreError> {
        if let Some(running) = self.get(task, id) {
            return Ok(running);
        }
        let _starting = self.starting.lock().await;
        if let Some(running) = self.get(task, id) {
            return Ok(running);
        }
        let running = Arc::new(Running::load(&self.cluster, task.name(), id).await?);
        let mut cohorts = lock(&self.cohorts);
        cohorts.retain(|_, old| {
            old.stored.id != task.id
                || old.version + KEPT_VERSIONS >= running.version
                || !old.sealed().is_concluded()
        });
        cohorts.insert(id, running.clone());
        let (runner, driven) = (self.clone(), running.clone());
        tokio::spawn(async move {
            driven.drive(&runner.cluster, &runner.unmasker).await;
            drop(driven);
            tokio::time::sleep(COHORT_RETENTION).await;
            lock(&runner.cohorts).remove(&id);
        });
        Ok(running)
    }

    /// For a poll of a sealed cohort that this node cannot answer for yet.
    pub fn pending(&self, id: CohortId) -> Reply {
        let clients = self.cluster.view().open.get(&id).map_or(0, |cohort| cohort.clients);
        Reply::Pending { joined: clients, needed: clients }
    }

    /// Answers a poll for a cohort that no node has in memory.
    pub async fn stored_outcome(
        &self,
        task: &StoredTask,
        id: CohortId,
        ticket: &Ticket,
        step: Step,
        until: Duration,
    ) -> Result<Reply, Refusal> {
        if step != Step::Unmask {
            return Err(unknown_cohort());
        }
        let (store, mut views) = (&self.cluster.store, self.cluster.watch());
        Ok(Reply::Outcome(match store.cohort_state(task.name(), id).await? {
            None => Outcome::Aborted { cause: unknown_cohort().message },
            Some(CohortState::Failed { cause, .. }) => Outcome::Aborted { cause },
            Some(CohortState::Committed { version }) => Outcome::Committed {
                version,
                counted: store.has_counted(id, ticket.receipt()).await?,
            },
            Some(CohortState::Running | CohortState::Summed(..)) => {
                let pending = self.pending(id);
                wait_until(Some(until), views.wait_for(|view| !view.open.contains_key(&id))).await;
                return Ok(pending);
            }
        }))
    }
}
