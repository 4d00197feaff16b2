//! Unmasks ended cohorts, and turns a round's sums into the next version or a recorded failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use covey_shared::encoding::{Aggregate, Overflow};
use covey_shared::secagg::{Abort, Mask};
use covey_shared::vector::Vector;
use covey_shared::{CohortId, weights};

use super::{Blob, Coordinator, Version, lock};
use crate::fedavg;
use crate::kernels::Kernels;
use crate::record::{Failure, RoundRecord, timestamp};
use crate::rounds::{Basis, Event, Summed};
use crate::store::{Commit, Counted, Head, Store, StoreError};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A cohort's sum, and what it took to unmask.
pub struct Unmasking<'a> {
    pub sum: &'a Vector,
    pub keystream_bytes: usize,
    pub time: Duration,
}

pub type Watcher = Box<dyn Fn(Unmasking<'_>) + Send + Sync>;

/// The sums that the open round has.
#[derive(Default)]
pub(super) struct Tally {
    aggregate: Option<Aggregate>,
    /// The cohorts whose sums are in the store.
    stored: Vec<CohortId>,
    /// The cohort that closes the round, which is stored by the commit itself.
    last: Option<Counted>,
    /// Whether a cohort did not fit its ring, which the sums of the others must not hide.
    overflowed: bool,
}

impl Tally {
    pub async fn load(store: &Store, task: &str, round: u32) -> Result<Self, StoreError> {
        let mut tally =
            Self { stored: store.summed_cohorts(task, round).await?, ..Self::default() };
        for cohort in tally.stored.clone() {
            tally.add(store.sum(task, cohort).await?);
        }
        Ok(tally)
    }

    pub fn seated(&self) -> u32 {
        self.aggregate.as_ref().map_or(0, |aggregate| aggregate.clients + aggregate.dropped)
    }

    fn add(&mut self, part: Aggregate) {
        self.aggregate = Some(match self.aggregate.take() {
            Some(aggregate) => aggregate.merge(part),
            None => part,
        });
    }
}

/// Handles a task's events, one after another. Once a sum is unmasked it retries the store, never
/// the cohort: a second sum of nearly the same clients would show the difference between the two.
pub(super) struct Committer {
    coordinator: Arc<Coordinator>,
    tally: Tally,
}

impl Committer {
    pub fn new(coordinator: Arc<Coordinator>, tally: Tally) -> Self {
        Self { coordinator, tally }
    }

    pub async fn handle(&mut self, event: Event) {
        match event {
            Event::Overdue { cause } => self.record_failure(&cause).await,
            Event::Ended(id, summed) => {
                let result = async { self.add(id, *summed?).await }.await;
                if let Err(cause) = &result {
                    self.record_failure(cause).await;
                }
                self.coordinator.apply(|rounds, _| rounds.settle(id, result));
            }
            Event::Closed => {
                let (result, basis) = self.close().await;
                if let Err(cause) = &result {
                    self.record_failure(cause).await;
                }
                self.coordinator.apply(|rounds, _| rounds.finish(result, basis));
            }
        }
    }

    fn round(&self) -> u32 {
        lock(&self.coordinator.latest).head.version + 1
    }

    /// Keeps heavy work off the threads that answer requests.
    async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Coordinator) -> T + Send + 'static,
    ) -> T {
        let coordinator = self.coordinator.clone();
        let done = tokio::task::spawn_blocking(move || work(&coordinator));
        done.await.expect("unmasking and averaging do not panic")
    }

    async fn add(&mut self, id: CohortId, summed: Summed) -> Result<(), String> {
        let counted = Counted { id, receipts: summed.receipts.clone() };
        let part = self.compute(|coordinator| unmask(coordinator, summed)).await;
        let part = part.map_err(|abort| abort.to_string())?.map_err(|overflow| {
            self.tally.overflowed = true;
            self.coordinator.apply(|rounds, _| rounds.rescale(rounds.basis().scale.without_ring()));
            overflow.to_string()
        })?;
        let Coordinator { store, task, .. } = &*self.coordinator;
        if self.coordinator.rounds().awaits_only(id) {
            self.tally.last = Some(counted);
        } else {
            persist(|| store.put_sum(&task.name, self.round(), &counted, &part)).await;
            self.tally.stored.push(id);
        }
        let mut tally = std::mem::take(&mut self.tally);
        self.tally = self.compute(|_| (tally.add(part), tally).1).await;
        Ok(())
    }

    /// Gives the basis of the next round, whether or not this one made a version.
    async fn close(&mut self) -> (Result<(), String>, Basis) {
        let Tally { aggregate, stored, last, overflowed } = std::mem::take(&mut self.tally);
        let mut aggregate = aggregate.expect("a round closes only with a sum");
        // A sum that had no ring has found the scale since.
        if overflowed && aggregate.bits < 32 {
            aggregate.next = aggregate.next.without_ring();
        }
        let Coordinator { store, task, shape, graph, data, .. } = &*self.coordinator;
        let (name, scale) = (&task.name, aggregate.next);

        let next = self.compute(move |coordinator| next_version(coordinator, &aggregate)).await;
        let result = match next {
            Ok((version, record)) => {
                let Version { head, weights, .. } = version.clone();
                let commit = Commit { head, weights, record, stored: stored.clone(), last };
                persist(|| version.store_quantized(store, name)).await;
                if persist(|| store.commit(name, &commit)).await {
                    let RoundRecord { round, clients, loss, precision, .. } = commit.record;
                    tracing::info!(task = name, round, clients, loss, ?precision, "committed");
                    *lock(&self.coordinator.latest) = version;
                    Ok(())
                } else {
                    let theirs = persist(|| Version::load(store, task, shape)).await;
                    *lock(&self.coordinator.latest) = theirs;
                    Err("another server on the same database committed this round first".into())
                }
            }
            Err(cause) => Err(cause),
        };
        persist(|| store.drop_sums(name, &stored)).await;
        (result, Basis { scale, ..lock(&self.coordinator.latest).basis(graph, data) })
    }

    async fn record_failure(&self, cause: &str) {
        let (Coordinator { store, task, .. }, round) = (&*self.coordinator, self.round());
        tracing::warn!(task = task.name, round, "{cause}");
        let failure = Failure { round, cause: cause.into(), time: timestamp() };
        if let Err(error) = store.record_failure(&task.name, &failure).await {
            tracing::error!("{error}");
        }
    }
}

fn unmask(coordinator: &Coordinator, summed: Summed) -> Result<Result<Aggregate, Overflow>, Abort> {
    let Summed { sizing, encoding, recovery, receipts } = summed;
    let (began, mut keystream_bytes) = (Instant::now(), 0);
    let apply = |vector: &mut Vector, masks: &[Mask]| {
        keystream_bytes = masks.len() * vector.layout().bytes();
        Kernels::best().apply_masks(vector, masks);
    };
    // All of it runs on rayon's threads, whose CPU time `covey bench` reports.
    let sum = rayon::scope(|_| recovery.unmask(apply))?;
    if let Some(watcher) = coordinator.watcher.get() {
        watcher(Unmasking { sum: &sum, keystream_bytes, time: began.elapsed() });
    }
    let statistics = coordinator.shape.statistics();
    Ok(encoding.decode(&sum, sizing.clients(), receipts.len() as u32, &statistics))
}

fn next_version(
    coordinator: &Coordinator,
    aggregate: &Aggregate,
) -> Result<(Version, RoundRecord), String> {
    let Coordinator { task, shape, .. } = coordinator;
    let old = lock(&coordinator.latest).clone();
    let rate = task.server.learning_rate;
    let moved =
        fedavg::step(&weights::from_bytes(&old.weights), aggregate, rate, &shape.statistics())
            .map_err(|error| error.to_string())?;
    let Blob { digest, bytes } = Blob::new(weights::to_bytes(&moved));
    let head = Head { version: old.head.version + 1, weights: digest, scale: aggregate.next };
    let has_classes =
        covey_sdk::fit_options(&task.train, 0).is_ok_and(|fit| fit.loss.has_classes());
    let record = RoundRecord {
        round: head.version,
        cohorts: aggregate.cohorts,
        clients: aggregate.clients,
        dropped: aggregate.dropped,
        examples: aggregate.examples,
        loss: aggregate.loss,
        accuracy: has_classes.then_some(aggregate.accuracy),
        precision: aggregate.precision,
        saturated_clients: aggregate.saturated_clients,
        bits: aggregate.bits,
        upload_bytes: aggregate.upload_bytes,
        time: timestamp(),
    };
    Ok((Version::new(head, bytes, task, shape), record))
}

async fn persist<T, F: Future<Output = Result<T, StoreError>>>(attempt: impl Fn() -> F) -> T {
    let mut pause = Duration::from_millis(50);
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => tracing::error!("{error}; trying again"),
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
