//! One cohort on this node: gives it the clock, holds its members' polls, and stores how it ended.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use covey_rounds::{Ended, Sealed};
use covey_shared::secagg::Step;
use covey_shared::secagg::server::Cohort;
use covey_shared::wire::Reply;
use covey_shared::{CohortId, Refusal, Ticket};
use covey_store::{CohortState, NodeId, StoreError, StoredTask, in_time};
use rand::SeedableRng;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use super::Runner;
use super::unmask::unmask;
use crate::cluster::Cluster;
use crate::hold::{hold, lock};
use crate::metrics::METRICS;
use crate::retry::{Superseded, persist};

pub struct Running {
    id: CohortId,
    /// Whose lease it runs under.
    node: NodeId,
    pub stored: Arc<StoredTask>,
    pub(super) version: u32,
    sealed: Mutex<Sealed>,
    epoch: Instant,
    /// Wakes [`Self::drive`] after a message.
    wake_up: Notify,
    changes: watch::Sender<()>,
}

impl Running {
    pub(super) async fn load(
        cluster: &Cluster,
        task: &str,
        id: CohortId,
    ) -> Result<Self, StoreError> {
        let node = cluster.view().me.clone();
        // A task's settings stay as they are while it has a cohort that trains, so these are the
        // settings that it was sealed under if its spec is still there afterwards.
        let stored = Arc::new(cluster.store.task(task).await?.ok_or(StoreError::Superseded)?);
        let spec = cluster.store.cohort_spec(id, &node).await?;
        let (version, rng) = (spec.purpose.version(), &mut UnwrapErr(SysRng));
        let rng = &mut StdRng::from_rng(rng);
        let sealed = Sealed::open(spec, &stored.task, &stored.shape, Duration::ZERO, rng)
            .ok_or_else(|| StoreError::Damaged(format!("cohort {id} does not fit its task")))?;
        Ok(Self {
            id,
            node,
            stored,
            version,
            sealed: Mutex::new(sealed),
            epoch: Instant::now(),
            wake_up: Notify::new(),
            changes: watch::Sender::new(()),
        })
    }

    pub(super) fn sealed(&self) -> MutexGuard<'_, Sealed> {
        lock(&self.sealed)
    }

    pub fn upload_bytes(&self) -> usize {
        self.sealed().upload_bytes()
    }

    /// Applies a message to the cohort, with the time.
    pub fn apply<T>(&self, message: impl FnOnce(&mut Cohort, Duration) -> T) -> T {
        let result = message(&mut self.sealed().cohort, self.epoch.elapsed());
        self.wake_up.notify_one();
        result
    }

    pub async fn poll(
        &self,
        ticket: &Ticket,
        step: Step,
        wait: Duration,
    ) -> Result<Reply, Refusal> {
        hold(wait, || self.changes.subscribe(), || self.sealed().poll(ticket, step)).await
    }

    /// Returns once the members can hear the outcome. Only the database decides that.
    pub(super) async fn drive(&self, runner: &Arc<Runner>) {
        let work = async {
            if self.end(runner, self.keep_time().await).await.is_ok() {
                let cluster = runner.cluster.clone();
                tokio::spawn(async move { cluster.announce().await });
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.outcome(&runner.cluster) => outcome,
            never = work => never,
        };
        self.sealed().conclude(outcome);
        self.changes.send_replace(());
    }

    async fn keep_time(&self) -> Ended {
        loop {
            let deadline = {
                let mut sealed = self.sealed();
                let step = sealed.cohort.step();
                let ended = sealed.advance(self.epoch.elapsed());
                self.changes.send_if_modified(|()| sealed.cohort.step() != step);
                if let Some(ended) = ended {
                    return ended;
                }
                sealed.cohort.deadline().expect("a cohort has a deadline until it ends")
            };
            let _ = timeout_at(self.epoch + deadline, self.wake_up.notified()).await;
        }
    }

    /// It retries the store, never the cohort: a second sum of nearly the same clients would show
    /// the difference between the two.
    async fn end(&self, runner: &Arc<Runner>, ended: Ended) -> Result<(), Superseded> {
        let Self { id, node, stored, .. } = self;
        let store = &runner.cluster.store;
        let mut ending = {
            let _turn = runner.unmasking.acquire().await;
            // For the same reason, a node that has lost the cohort must not learn its sum.
            persist!(store.check_lease(*id, node).await)?;
            let (runner, stored) = (runner.clone(), stored.clone());
            let work = move || unmask(ended, &stored, runner.watcher.get());
            tokio::task::spawn_blocking(work).await.expect("unmasking does not panic")
        };
        METRICS.count_cohort(stored.name(), &ending.stats, ending.sum.is_ok());
        persist!(store.end_cohort(stored, *id, node, &mut ending).await)
    }

    /// The version that holds the cohort's sum, or why none will.
    async fn outcome(&self, cluster: &Cluster) -> Result<u32, String> {
        let mut views = cluster.watch();
        loop {
            if !cluster.view().open.contains_key(&self.id) {
                match in_time(
                    cluster.lease(),
                    cluster.store.cohort_state(self.stored.name(), self.id),
                )
                .await
                {
                    Ok(Some(CohortState::Committed { version })) => return Ok(version),
                    Ok(Some(CohortState::Failed { cause, .. })) => return Err(cause),
                    Ok(None) => return Err("the task was deleted".into()),
                    Ok(Some(CohortState::Running | CohortState::Summed(..))) => {}
                    Err(error) => tracing::error!("{error}"),
                }
            }
            views.changed().await.expect("the cluster outlives its cohorts");
        }
    }
}
