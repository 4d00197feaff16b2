//! Frees storage in the background. A task's host prunes its blobs, and the oldest node sweeps.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::retry::{BACKGROUND_LIMIT, in_time};
use crate::store::{Store, StoreError, StoredTask};

/// A sweep lists the whole blob store.
const SWEEP_PERIOD: Duration = Duration::from_secs(60 * 60);
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

/// Since when each of a task's blobs has been unneeded, by digest.
#[derive(Default)]
pub struct Unneeded(HashMap<String, Instant>);

impl Unneeded {
    /// Deletes the blobs that have been unneeded for the grace period, in which a download or a
    /// backup that has heard of them can still read them.
    pub async fn prune(
        &mut self,
        store: &Store,
        task: &StoredTask,
        grace: Duration,
        now: Instant,
    ) -> Result<usize, StoreError> {
        let digests = store.unneeded_blobs(task).await?.into_iter();
        let since = |digest| (self.0.remove_entry(&digest)).unwrap_or((digest, now));
        self.0 = digests.map(since).collect();
        let due = self.0.iter().filter(|&(_, &since)| now - since >= grace);
        store.prune(task, &due.map(|(digest, _)| digest.clone()).collect::<HashSet<_>>()).await
    }
}

pub async fn run(cluster: Arc<Cluster>, grace: Duration) -> Infallible {
    let period = (grace / 4).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
    tokio::select! {
        never = prune(&cluster, grace, period) => never,
        never = sweep(&cluster, period) => never,
    }
}

async fn prune(cluster: &Cluster, grace: Duration, period: Duration) -> Infallible {
    let mut tasks: HashMap<String, Unneeded> = HashMap::new();
    loop {
        sleep(period).await;
        let view = cluster.view();
        let mut before = std::mem::take(&mut tasks);
        for task in view.tasks.values().filter(|task| view.hosts(task)) {
            let mut unneeded = before.remove(&task.id).unwrap_or_default();
            let pruning = unneeded.prune(&cluster.store, task, grace, Instant::now());
            match in_time(BACKGROUND_LIMIT, pruning).await {
                Ok(0) | Err(StoreError::Superseded) => {}
                Ok(blobs) => tracing::debug!(task = task.name(), blobs, "pruned"),
                Err(error) => tracing::warn!(task = task.name(), "cannot prune: {error}"),
            }
            tasks.insert(task.id.clone(), unneeded);
        }
    }
}

async fn sweep(cluster: &Cluster, delay: Duration) -> Infallible {
    sleep(delay).await;
    loop {
        let (view, store, now) = (cluster.view(), &cluster.store, SystemTime::now());
        if view.nodes.first().is_some_and(|oldest| oldest.id == view.me) {
            let sweeping = async { tokio::try_join!(store.sweep(now), store.forget_cohorts(now)) };
            match in_time(SWEEP_PERIOD, sweeping).await {
                Ok((0, 0)) => {}
                Ok((orphans, cohorts)) => tracing::info!(orphans, cohorts, "swept"),
                Err(error) => tracing::warn!("cannot sweep: {error}"),
            }
        }
        sleep(SWEEP_PERIOD).await;
    }
}
