//! Keeps this node's lease, ends those of silent nodes, and takes over what they leave.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use covey_store::{StoreError, in_time};
use tokio::time::{sleep, timeout};

use super::Cluster;
use super::liveness::Liveness;
use crate::lock::lock;

impl Cluster {
    /// Returns once the database is a newer release's, whose data this one could spoil.
    pub async fn keep_lease(&self) -> anyhow::Error {
        let (mut liveness, mut last) = (Liveness::default(), Instant::now());
        loop {
            let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
            let beat = in_time(self.membership.lease, self.beat(&mut liveness, elapsed)).await;
            self.is_beating.store(matches!(beat, Ok(true)), Ordering::Relaxed);
            match beat {
                Ok(true) => {}
                Ok(false) => {
                    return anyhow!(
                        "a newer release of Covey has migrated the database; run that one"
                    );
                }
                Err(error) => {
                    tracing::error!("{error}");
                    liveness.reset();
                }
            }
            sleep(self.membership.lease / 5).await;
        }
    }

    /// Returns whether this release may go on.
    async fn beat(&self, liveness: &mut Liveness, elapsed: Duration) -> Result<bool, StoreError> {
        let (store, me) = (&self.store, lock(&self.me).clone());
        if store.is_outdated().await? {
            return Ok(false);
        }
        if self.lacks_blobs() {
            store.remove_node(&me).await?;
        } else if !store.beat(&me, self.is_leaving()).await? && !self.is_leaving() {
            tracing::warn!("this node was without a lease, and joins anew");
            let me = store.add_node(&self.membership.url, self.membership.lease).await?;
            *lock(&self.me) = me;
            liveness.reset();
        }
        let (nodes, via) = (store.pulse().await?, self.steering.own());
        if nodes.iter().any(|node| node.id == me && node.via != via) {
            store.set_via(&me, via).await?;
        }
        for node in liveness.observe(&nodes, elapsed) {
            if store.expel(node).await? {
                tracing::warn!(node = node.url, "a node has lost its lease");
            }
        }
        Ok(true)
    }

    /// Reads the database at every tick, and mends what each new view shows.
    pub async fn keep_view(&self) -> Infallible {
        let mut views = self.watch();
        loop {
            views.mark_unchanged();
            let step = async {
                if in_time(self.membership.lease, self.take_over()).await? {
                    self.announce().await;
                    // Should the view show the same gap again, this keeps it from spinning.
                    sleep(Duration::from_millis(10)).await;
                } else if timeout(self.tick(), views.changed()).await.is_err() {
                    self.refresh().await?;
                }
                Ok::<_, StoreError>(())
            };
            if let Err(error) = step.await {
                tracing::error!("{error}");
                sleep(self.tick()).await;
                let _ = self.refresh().await;
            }
        }
    }

    /// Fails the cohorts and claims the tasks of nodes that have gone. Returns whether there were any.
    async fn take_over(&self) -> Result<bool, StoreError> {
        let (view, mut found) = (self.view(), false);
        let running = view.open.values().filter(|cohort| cohort.is_running);
        let lost = running.filter(|cohort| view.node(&cohort.node).is_none());
        let names: HashSet<&String> = lost.map(|cohort| &cohort.task).collect();
        for task in names.into_iter().filter_map(|name| view.tasks.get(name)) {
            self.store.fail_lost_cohorts(task).await?;
            found = true;
        }
        for task in view.unhosted.iter() {
            if view.preferred_host(task).is_some_and(|node| node.id == view.me) {
                self.store.claim(task, &view.me).await?;
                found = true;
            }
        }
        Ok(found)
    }

    /// Tells the others that this node takes no new work, and hands them its tasks.
    pub async fn begin_leaving(&self) {
        self.is_leaving.store(true, Ordering::SeqCst);
        let me = lock(&self.me).clone();
        if let Err(error) = self.store.beat(&me, true).await {
            tracing::error!("{error}");
        }
        self.announce().await;
        let view = self.view();
        for task in view.tasks.values().filter(|task| view.hosts(task)) {
            self.rebalance(task).await;
        }
    }

    /// Gives up the lease.
    pub async fn leave(&self) {
        let me = lock(&self.me).clone();
        match self.store.remove_node(&me).await {
            Ok(()) => self.announce().await,
            Err(error) => tracing::error!("{error}"),
        }
    }
}
