//! Collects a round's sums from the store, and turns them into the next version or a failure.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use covey_rounds::optimizer::StepError;
use covey_rounds::record::{CohortStats, RoundRecord, TableRecord, seconds};
use covey_rounds::{RoundBase, RoundCounts, optimizer};
use covey_shared::encoding::{Aggregate, Bounded, Outliers};
use covey_shared::{CohortId, weights};
use covey_store::{
    Blob, CohortState, Commit, Head, StoreError, StoredSum, StoredTask, TableChange, timestamp,
};

use super::version::Version;
use crate::cluster::Cluster;
use crate::metrics::METRICS;
use crate::retry::{Superseded, persist};
use crate::table;

/// A sum that the blob store denies having for this long is given up, as after a restore.
const SUM_PATIENCE: Duration = Duration::from_secs(30);

/// What the open round has so far.
#[derive(Default)]
struct Tally {
    aggregate: Option<Aggregate>,
    summed: Vec<CohortId>,
    failed: u32,
    stats: CohortStats,
}

/// Once a sum is unmasked it retries the store, never the cohort: a second sum of nearly the same
/// clients would show the difference between the two.
pub(super) struct Committer {
    cluster: Arc<Cluster>,
    stored: Arc<StoredTask>,
    latest: Version,
    tally: Tally,
}

/// Keeps heavy work off the threads that answer requests.
pub(super) async fn compute<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("averaging does not panic")
}

impl Committer {
    pub fn new(cluster: Arc<Cluster>, stored: Arc<StoredTask>, latest: Version) -> Self {
        Self { cluster, stored, latest, tally: Tally::default() }
    }

    /// Adds an ended cohort to the round. Also says whether it had a sum.
    pub async fn collect(&mut self, id: CohortId) -> Result<(CohortStats, bool), Superseded> {
        let mut views = self.cluster.watch();
        let (stats, part) = loop {
            match persist!(self.cluster.store.cohort_state(self.stored.name(), id).await)? {
                // The view that lacked it was older than the cohort.
                Some(CohortState::Running) => _ = views.changed().await,
                Some(CohortState::Summed(stats, sum)) => {
                    break (stats, self.fetch(id, &sum).await?);
                }
                Some(CohortState::Failed { stats, .. }) => break (stats.unwrap_or_default(), None),
                Some(CohortState::Committed { .. }) | None => return Err(Superseded),
            }
        };
        self.tally.stats.add(&stats);
        let Some(part) = part else {
            self.tally.failed += 1;
            return Ok((stats, false));
        };
        let parts = self.tally.aggregate.take().into_iter().chain([part]);
        self.tally.aggregate = compute(|| parts.reduce(Aggregate::merge)).await;
        self.tally.summed.push(id);
        Ok((stats, true))
    }

    /// Counts a batch whose sum could not be read among the round's failures.
    pub fn note_failed(&mut self, stats: &CohortStats) {
        self.tally.stats.add(stats);
        self.tally.failed += 1;
    }

    /// `None` if the sum is lost, which fails its cohort.
    async fn fetch(&self, id: CohortId, sum: &StoredSum) -> Result<Option<Aggregate>, Superseded> {
        let Self { cluster, stored, latest, .. } = self;
        let mut missing_since = None;
        let part = persist!(match cluster.store.sum(sum).await {
            Err(
                error @ (StoreError::Damaged(_)
                | StoreError::Blobs(object_store::Error::NotFound { .. })),
            ) => {
                // A store that has lost the model too is more likely away than empty.
                let is_there =
                    cluster.store.open_blob(stored.name(), latest.head.weights).await.is_ok();
                missing_since = is_there.then(|| missing_since.unwrap_or_else(Instant::now));
                let is_lost = missing_since.is_some_and(|since| since.elapsed() > SUM_PATIENCE);
                if is_lost { Ok(None) } else { Err(error) }
            }
            result => result.map(Some),
        })?;
        if part.is_none() {
            let cause = "the blob store has lost the cohort's sum";
            persist!(cluster.store.abandon(stored, &[id], cause).await)?;
        }
        Ok(part)
    }

    /// Gives the base of the next round, whether or not this one made a version.
    pub async fn close(
        &mut self,
        base: RoundBase,
        counts: RoundCounts,
    ) -> Result<RoundBase, Superseded> {
        let Tally { aggregate, summed, failed, mut stats } = std::mem::take(&mut self.tally);
        let mut aggregate = aggregate.expect("a round closes only with a sum");
        // The other sums must not hide an overflow. One that had no ring has found the scale since.
        if stats.overflowed && aggregate.bits < 32 {
            aggregate.next = aggregate.next.without_ring();
        }
        if let Some(capacity) = stats.next_room {
            aggregate.next = aggregate.next.with_capacity_for(capacity);
        }
        stats.seconds.gather = seconds(counts.gathering);
        stats.dropped_by_step.train = counts.lost;
        let Self { cluster, stored, latest, .. } = self;
        let diverged = aggregate.count_diverged(base.scale).unwrap_or(counts.diverged);
        let mut spent = None;
        if let Some(privacy) = &stored.task.privacy {
            aggregate.close_noised(privacy, stored.task.round.clients);
            spent = persist!(cluster.store.spent(stored).await)?;
        }
        let (began, task, old) = (Instant::now(), stored.clone(), latest.clone());
        let (aggregate, bounded) = compute(move || bound(&task, &old, base, aggregate)).await;
        let (scale, cohorts) = (aggregate.next, summed.clone());
        let Bounded { outliers, scaled_by } = match bounded {
            Ok(bounded) => bounded,
            Err(cause) => {
                cluster.rescales.fetch_add(1, Ordering::SeqCst);
                persist!(cluster.store.abandon(stored, &summed, &cause.to_string()).await)?;
                return Ok(RoundBase { scale, ..latest.base(stored) });
            }
        };
        let stepped =
            persist!(table::step(&cluster.store, stored, &latest.head, &aggregate).await)?;
        let (task, old, rescales) = (stored.clone(), latest.clone(), cluster.rescales.clone());
        let next = compute(move || {
            let (change, tables): (Option<TableChange>, Vec<TableRecord>) = stepped?;
            let mut version = next_version(&task, &old, &aggregate).map_err(|error| {
                rescales.fetch_add((error == StepError::Saturated).into(), Ordering::SeqCst);
                error.to_string()
            })?;
            version.head = change.as_ref().map_or(version.head, |change| change.onto(version.head));
            stats.seconds.commit = seconds(began.elapsed());
            let has_totals = aggregate.clipping.is_none();
            let has_classes = covey_model::fit_options(&task.task.train, 0)
                .is_ok_and(|fit| fit.loss.has_classes());
            let record = RoundRecord {
                round: version.head.round,
                version: version.head.version,
                cohorts: aggregate.cohorts,
                failed_cohorts: failed,
                staleness: counts.staleness,
                // After a change of host, this one has not seen them all come.
                admitted: counts.admitted.max(stats.seated),
                clients: aggregate.clients,
                dropped: aggregate.dropped,
                examples: has_totals.then_some(aggregate.examples),
                loss: aggregate.loss,
                accuracy: aggregate.accuracy.filter(|_| has_classes),
                epsilon: spent.and_then(|spent| spent.epsilon),
                clip_norm: aggregate.clipping.map(|clipping| clipping.norm),
                precision: aggregate.precision,
                saturated_clients: aggregate.saturated_clients,
                outliers,
                scaled_by,
                diverged,
                bits: aggregate.bits,
                upload_bytes: aggregate.upload_bytes,
                download_bytes: version.download().bytes.len(),
                tables,
                stats,
                time: timestamp(),
            };
            Ok::<_, String>((version, record, change))
        });
        match next.await {
            Ok((version, record, tables)) => {
                let is_new_data = latest.head.data != stored.data.digest;
                let blobs = std::iter::once(&version.weights).chain(&version.quantized);
                let blobs =
                    blobs.chain(&version.optimizer).chain(is_new_data.then_some(&stored.data));
                let blobs = blobs.cloned().map(Into::into).collect();
                let mut commit = Commit { head: version.head, blobs, tables, record, cohorts };
                persist!(cluster.store.commit(stored, &mut commit).await)?;
                METRICS.count_round(stored.name(), &commit.record);
                let RoundRecord { round, clients, loss, precision, .. } = commit.record;
                let task = stored.name();
                tracing::info!(task, round, clients, loss, ?precision, "committed");
                version.offer(cluster, stored);
                *latest = version;
            }
            Err(cause) => persist!(cluster.store.abandon(stored, &summed, &cause).await)?,
        }
        Ok(RoundBase { scale, ..latest.base(stored) })
    }
}

/// Under noise, each update was clipped already.
fn bound(
    stored: &StoredTask,
    latest: &Version,
    base: RoundBase,
    mut sum: Aggregate,
) -> (Aggregate, Result<Bounded, Outliers>) {
    if !stored.task.has_bounds() {
        return (sum, Ok(Bounded::default()));
    }
    let (weights, statistics) =
        (weights::from_bytes(&latest.weights.bytes), stored.shape.statistics());
    let bounded =
        sum.close_exact(stored.task.closing(base.round + 1, base.scale, &weights, &statistics));
    (sum, bounded)
}

fn next_version(
    stored: &StoredTask,
    old: &Version,
    aggregate: &Aggregate,
) -> Result<Version, StepError> {
    let (former, statistics) = (weights::from_bytes(&old.weights.bytes), stored.shape.statistics());
    let state = old.optimizer.as_ref().map(|blob| &blob.bytes[..]);
    let server = stored.task.server_in(old.head.round + 1);
    let step = optimizer::step(&server, &former, state, aggregate, &statistics)?;
    let head = Head {
        version: old.head.version + 1,
        round: old.head.round + 1,
        data: stored.data.digest,
        scale: aggregate.next,
        ..old.head
    };
    Ok(Version::new(
        head,
        Blob::new(weights::to_bytes(&step.weights)),
        step.state.map(Blob::new),
        stored,
    ))
}
