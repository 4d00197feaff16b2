//! One cohort on this node: gives it the clock, holds its members' polls, and stores how it ended.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use covey_rounds::{Call, Ended, Sealed, Unmasked};
use covey_shared::wire::{Reply, Request};
use covey_shared::{CohortId, Refusal, Ticket};
use covey_store::{CohortState, NewEnding, NodeId, StoreError, StoredTask, in_time};
use rand::SeedableRng;
use rand::rand_core::UnwrapErr;
use rand::rngs::{StdRng, SysRng};
use tokio::sync::{Notify, watch};

use crate::clock::{now, wait_until};
use crate::cluster::Cluster;
use crate::lock::lock;
use crate::metrics::METRICS;
use crate::retry::{Superseded, persist};

type Watcher = Box<dyn Fn(Unmasked<'_>, Duration) + Send + Sync>;

#[derive(Default)]
pub struct Unmasker {
    /// One sum is unmasked at a time, since each takes all cores and much memory.
    turn: tokio::sync::Mutex<()>,
    /// Sees each cohort's sum and how long it took to unmask, for `covey bench`.
    pub watcher: OnceLock<Watcher>,
}

pub struct Running {
    id: CohortId,
    /// Whose lease it runs under.
    node: NodeId,
    pub stored: Arc<StoredTask>,
    pub(super) version: u32,
    sealed: Mutex<Sealed>,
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
        let (version, rng) = (spec.workload.version(), &mut UnwrapErr(SysRng));
        let rng = &mut StdRng::from_rng(rng);
        let sealed = Sealed::open(spec, &stored.task, &stored.shape, now().steady, rng)
            .ok_or_else(|| StoreError::Damaged(format!("cohort {id} does not fit its task")))?;
        Ok(Self {
            id,
            node,
            stored,
            version,
            sealed: Mutex::new(sealed),
            wake_up: Notify::new(),
            changes: watch::Sender::new(()),
        })
    }

    pub(super) fn sealed(&self) -> MutexGuard<'_, Sealed> {
        lock(&self.sealed)
    }

    pub fn upload_bytes(&self) -> usize {
        self.sealed().upload_bytes
    }

    pub fn expect_upload(&self, ticket: &Ticket) -> Result<(), Refusal> {
        self.sealed().expect_upload(ticket, now().steady)
    }

    /// This is heavy work.
    pub fn upload(&self, bytes: &[u8]) -> Result<(), Refusal> {
        self.ask(&mut Call::decode(bytes, "upload", Some(self.id), Duration::ZERO)?).map(drop)
    }

    pub async fn handle(&self, mut call: Call<'_>) -> Result<Reply, Refusal> {
        loop {
            // Before the question, so that no change goes unnoticed.
            let mut changes = self.changes.subscribe();
            match self.ask(&mut call)? {
                Some(reply) => return Ok(reply),
                None => wait_until(Some(call.until()), changes.changed()).await,
            }
        }
    }

    fn ask(&self, call: &mut Call<'_>) -> Result<Option<Reply>, Refusal> {
        let reply = self.sealed().handle(call, now().steady);
        if !matches!(call.request, Request::Poll(_)) {
            self.wake_up.notify_one();
        }
        reply
    }

    /// Returns once the members can hear the outcome. Only the database decides that.
    pub(super) async fn drive(&self, cluster: &Arc<Cluster>, unmasker: &Arc<Unmasker>) {
        let work = async {
            if self.end(cluster, unmasker, self.keep_time().await).await.is_ok() {
                let cluster = cluster.clone();
                tokio::spawn(async move { cluster.announce().await });
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = self.outcome(cluster) => outcome,
            never = work => never,
        };
        self.sealed().conclude(outcome);
        self.changes.send_replace(());
    }

    async fn keep_time(&self) -> Ended {
        loop {
            let deadline = {
                let mut sealed = self.sealed();
                let step = sealed.step();
                let ended = sealed.advance(now().steady);
                self.changes.send_if_modified(|()| sealed.step() != step);
                if let Some(ended) = ended {
                    return ended;
                }
                sealed.deadline()
            };
            wait_until(deadline, self.wake_up.notified()).await;
        }
    }

    /// It retries the store, never the cohort: a second sum of nearly the same clients would show
    /// the difference between the two.
    async fn end(
        &self,
        Cluster { store, rescales, .. }: &Cluster,
        unmasker: &Arc<Unmasker>,
        ended: Ended,
    ) -> Result<(), Superseded> {
        let Self { id, node, stored, .. } = self;
        let mut new = {
            let _turn = unmasker.turn.lock().await;
            // For the same reason, a node that has lost the cohort must not learn its sum.
            persist!(store.check_lease(*id, node).await)?;
            let (unmasker, stored) = (unmasker.clone(), stored.clone());
            let work = tokio::task::spawn_blocking(move || {
                let began = Instant::now();
                NewEnding::from(ended.unmask(&stored.task, &stored.shape, |unmasked| {
                    let time = began.elapsed();
                    unmasker.watcher.get().inspect(|watcher| watcher(unmasked, time));
                    time
                }))
            });
            work.await.expect("unmasking does not panic")
        };
        METRICS.count_cohort(stored.name(), &new.ending.stats, new.ending.sum.is_ok());
        rescales.fetch_add(new.ending.stats.rescales.into(), Ordering::SeqCst);
        persist!(store.end_cohort(stored, *id, node, &mut new).await)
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
