//! Frees storage in the background. A task's host prunes its blobs, and the oldest node sweeps.
//! Every node stamps the blob store, by which an older copy of the database learns that it is
//! one and must delete nothing.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use covey_store::{COMPARE_PERIOD, Store, StoreError, Unneeded, in_time};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Cluster;
use crate::retry::BACKGROUND_LIMIT;

/// A sweep lists the whole blob store.
const SWEEP_PERIOD: Duration = Duration::from_secs(60 * 60);
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_PERIOD: Duration = Duration::from_secs(60);
/// Besides the tasks that have changed, so many are pruned in turn in each period. That finds what a
/// publication or a score has left unneeded.
const IDLE_TASKS_AT_ONCE: usize = 20;
/// Changes that come closer together than this share a stamp.
const STAMP_PERIOD: Duration = Duration::from_millis(500);
/// A server starts and stops without a stamp if the storage takes longer.
const STAMP_LIMIT: Duration = Duration::from_secs(10);

pub struct Collector {
    store: Store,
    work: AbortOnDropHandle<Infallible>,
}

impl Collector {
    pub(crate) async fn start(cluster: Arc<Cluster>, grace: Duration) -> Self {
        // From here on, a server that runs on another copy of the database can tell.
        let store = cluster.store.clone();
        let is_stamped = stamp(&store).await;
        let period = (grace / 4).clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        let work = async move {
            tokio::select! {
                never = prune(&cluster, grace, period) => never,
                never = sweep(&cluster, period) => never,
                never = keep_stamping(&cluster.store, is_stamped) => never,
            }
        };
        Self { store, work: AbortOnDropHandle::new(tokio::spawn(work)) }
    }

    /// Stamps the last changes.
    pub async fn stop(self) {
        drop(self.work);
        stamp(&self.store).await;
    }
}

/// Returns whether it could.
async fn stamp(store: &Store) -> bool {
    let stamped = in_time(STAMP_LIMIT, store.stamp()).await;
    stamped.inspect_err(|error| tracing::warn!("cannot stamp the blob store: {error}")).is_ok()
}

async fn keep_stamping(store: &Store, mut is_stamped: bool) -> Infallible {
    loop {
        if timeout(COMPARE_PERIOD, store.changed()).await.is_ok() || !is_stamped {
            is_stamped = stamp(store).await;
        } else if let Err(error) = in_time(STAMP_LIMIT, store.compare()).await {
            tracing::warn!("cannot compare the database and the blob store: {error}");
        }
        sleep(STAMP_PERIOD).await;
    }
}

async fn prune(cluster: &Cluster, grace: Duration, period: Duration) -> Infallible {
    // By name, the tasks that have blobs in their grace period or that could not be pruned.
    let mut waiting: HashMap<String, Unneeded> = HashMap::new();
    let (mut changes, mut idle) = (cluster.changes(), Vec::new());
    loop {
        sleep(period).await;
        let view = cluster.view();
        if idle.is_empty() {
            idle.extend(view.tasks.keys().cloned());
        }
        let some_idle = idle.drain(idle.len().saturating_sub(IDLE_TASKS_AT_ONCE)..);
        for name in some_idle.chain(changes.take(&view.tasks)) {
            waiting.entry(name).or_default();
        }
        for (name, mut unneeded) in std::mem::take(&mut waiting) {
            let Some(task) = view.tasks.get(&name).filter(|task| view.hosts(task)) else {
                continue;
            };
            let pruning = async {
                // A crash may have come between the end of a batch and this.
                cluster.store.clear_reports(task).await;
                unneeded.prune(&cluster.store, task, grace, Instant::now()).await
            };
            match in_time(BACKGROUND_LIMIT, pruning).await {
                Ok(0) if unneeded.is_empty() => continue,
                Ok(0) | Err(StoreError::Superseded) => {}
                Ok(blobs) => tracing::debug!(task = name, blobs, "pruned"),
                Err(error) => tracing::warn!(task = name, "cannot prune: {error}"),
            }
            waiting.insert(name, unneeded);
        }
    }
}

/// The time by which a sweep judges age. A clock that is ahead would make it delete what is new, so
/// a leap forward is believed only once it has lasted from one sweep to the next.
struct SteadyClock {
    last: SystemTime,
    read_at: Instant,
}

impl SteadyClock {
    fn read(&mut self, time: SystemTime, now: Instant) -> SystemTime {
        let Self { last, read_at } = std::mem::replace(self, Self { last: time, read_at: now });
        time.min(last + (now - read_at))
    }
}

async fn sweep(cluster: &Cluster, delay: Duration) -> Infallible {
    let mut clock = SteadyClock { last: SystemTime::now(), read_at: Instant::now() };
    sleep(delay).await;
    loop {
        let (view, store) = (cluster.view(), &cluster.store);
        if view.nodes.first().is_some_and(|oldest| oldest.id == view.me) {
            let sweeping = async {
                // Objects are dated by the blob store's clock, which a fresh stamp shows.
                stamp(store).await;
                let stamped = store.last_stamped().await?.into_iter();
                let now = clock.read(stamped.fold(SystemTime::now(), Ord::min), Instant::now());
                tokio::try_join!(store.sweep(now), store.forget_cohorts(now))
            };
            match in_time(SWEEP_PERIOD, sweeping).await {
                Ok((0, 0)) => {}
                Ok((orphans, cohorts)) => tracing::info!(orphans, cohorts, "swept"),
                Err(error) => tracing::warn!("cannot sweep: {error}"),
            }
        }
        sleep(SWEEP_PERIOD).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_believes_a_leap_forward_only_once_it_has_lasted() {
        let (start, began) = (SystemTime::UNIX_EPOCH, Instant::now());
        let mut clock = SteadyClock { last: start, read_at: began };
        // The true hour, the one that the clock shows, and the one to go by.
        for (hour, shown, believed) in [(1, 721, 1), (2, 2, 2), (3, 723, 3), (4, 724, 724)] {
            let [hour, shown, believed] = [hour, shown, believed].map(Duration::from_hours);
            assert_eq!(clock.read(start + shown, began + hour), start + believed);
        }
    }
}
