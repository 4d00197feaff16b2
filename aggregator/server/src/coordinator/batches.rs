//! Does what a task's host asks for its batches, with the store and the helper.
//!
//! Each step can be taken again from the state that the store has, so the driver may be dropped at
//! any point. A step asks the helper once, and the host decides when to try again.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use covey_helper::HelperError;
use covey_rounds::record::{CohortStats, seconds};
use covey_rounds::{
    BatchCounts, BatchSpec, BatchStage, BatchStep, Draft, HelperFault, StepEvent, StepOutcome,
    Unmasked,
};
use covey_shared::batch::{BatchId, HelperKey, Part};
use covey_shared::task::HelperSettings;
use covey_shared::vector::{Sign, Vector};
use covey_store::{BatchRow, BatchState, Fixing, NewSum, StoredTask};

use super::commit::{Committer, compute};
use crate::clock::now;
use crate::cluster::Cluster;
use crate::lock::lock;
use crate::metrics::METRICS;
use crate::retry::{Attempts, BACKGROUND_LIMIT, Superseded, persist};
use crate::runner::Unmasker;

const VERIFIED_AT_ONCE: u32 = 4096;

/// The store's side of a task's batches.
pub struct BatchDriver {
    cluster: Arc<Cluster>,
    stored: Arc<StoredTask>,
    unmasker: Arc<Unmasker>,
    /// The failed batches that the helper has been told of, or could not be.
    discarded: Mutex<HashSet<BatchId>>,
    /// The list that the helper was last sent, so that its reports are not read again at each attempt.
    waiting: Mutex<Option<(BatchId, List)>>,
}

/// A batch's final list, with the sum of its masked vectors.
struct List {
    masked: Vector,
    parts: Vec<Part>,
    rejected: u32,
}

/// Why a step has gone no further.
enum Stop {
    Helper(HelperError),
    Superseded,
}

impl From<HelperError> for Stop {
    fn from(error: HelperError) -> Self {
        Self::Helper(error)
    }
}

impl From<Superseded> for Stop {
    fn from(_: Superseded) -> Self {
        Self::Superseded
    }
}

impl BatchDriver {
    pub fn new(cluster: Arc<Cluster>, stored: Arc<StoredTask>, unmasker: Arc<Unmasker>) -> Self {
        let (discarded, waiting) = Default::default();
        Self { cluster, stored, unmasker, discarded, waiting }
    }

    fn fault(&self, error: HelperError) -> HelperFault {
        tracing::warn!(task = self.stored.name(), "{error}");
        match error {
            HelperError::Away(_) => HelperFault::Away(error.to_string()),
            HelperError::Refused(_) => HelperFault::Refused(error.to_string()),
        }
    }

    /// An embedded helper's is in the database, so this waits for that.
    pub async fn key(&self, settings: &HelperSettings) -> HelperKey {
        let mut attempts = Attempts::new();
        loop {
            let found = match settings.key {
                Some(key) => return key,
                None => self.cluster.helpers.of(settings).await,
            };
            match found {
                Ok(helper) => return helper.key(),
                Err(error) => attempts.wait(error).await,
            }
        }
    }

    /// The unfinished batches, oldest first. The helper is told of those that have failed.
    pub async fn list(&self) -> Result<Vec<(BatchSpec, BatchStage, BatchCounts)>, Superseded> {
        let rows = persist!(self.cluster.store.batches(&self.stored).await)?;
        let (mut batches, mut failed) = (Vec::new(), HashSet::new());
        for BatchRow { spec, state, reports, unverified, rejected, first_report } in rows {
            let stage = match state {
                BatchState::Open => BatchStage::Open,
                BatchState::Closed | BatchState::Fixed => BatchStage::Closed,
                BatchState::Summed => BatchStage::Summed,
                BatchState::Failed => {
                    failed.insert(spec.id());
                    if !lock(&self.discarded).contains(&spec.id()) {
                        tokio::spawn(discard_failed(self.cluster.clone(), spec));
                    }
                    continue;
                }
            };
            let age = first_report.and_then(|time| time.elapsed().ok()).unwrap_or_default();
            batches.push((spec, stage, BatchCounts { reports, unverified, rejected, age }));
        }
        *lock(&self.discarded) = failed;
        Ok(batches)
    }

    /// For a task whose `[helper]` has been removed.
    pub async fn fail_all(&self) -> Result<(), Superseded> {
        let batches = self.list().await?;
        for (spec, _, BatchCounts { reports, .. }) in &batches {
            let cause =
                format!("a batch was lost with its {reports} reports: `[helper]` was removed");
            persist!(self.cluster.store.fail_batch(&self.stored, spec.id(), &cause).await)?;
        }
        if batches.is_empty() { Ok(()) } else { self.list().await.map(drop) }
    }

    pub async fn check(&self, draft: &Draft) -> Result<(), HelperFault> {
        let checked =
            async { self.cluster.helpers.of(&draft.helper).await?.check(&draft.terms).await };
        checked.await.map_err(|error| self.fault(error))
    }

    /// A batch that the helper has signed and the store has not got expires unused.
    pub async fn open(&self, draft: Draft) -> Result<Result<BatchSpec, HelperFault>, Superseded> {
        let Cluster { helpers, store, .. } = &*self.cluster;
        let spec = match async { helpers.of(&draft.helper).await?.open(&draft.terms).await }.await {
            Ok(signed) => draft.with_signature(signed),
            Err(error) => return Ok(Err(self.fault(error))),
        };
        persist!(store.add_batch(&self.stored, &spec).await)?;
        Ok(Ok(spec))
    }

    /// `committer` is `None` for a task of statistics.
    pub async fn step(
        &self,
        StepEvent { spec, step }: StepEvent,
        committer: Option<&mut Committer>,
    ) -> Result<StepOutcome, Superseded> {
        let (store, stored, id) = (&self.cluster.store, &self.stored, spec.id());
        let outcome = match step {
            BatchStep::Verify => self.verify(&spec, true).await.map(|()| StepOutcome::Open),
            BatchStep::Release => Box::pin(self.release(&spec)).await,
            BatchStep::Commit(base, counts) => {
                let committer = committer.ok_or(Superseded)?;
                // Otherwise the blob store has lost the sum, and that is recorded.
                let (_, has_sum) = committer.collect(id.into()).await?;
                let next = if has_sum {
                    Some(Box::pin(committer.close(*base, counts)).await?)
                } else {
                    None
                };
                return Ok(
                    next.map_or(StepOutcome::Gone, |next| StepOutcome::Committed(next.into()))
                );
            }
            BatchStep::Fail(cause) => {
                lock(&self.waiting).take_if(|(waiting, _)| *waiting == id);
                persist!(store.fail_batch(stored, id, &cause).await)?;
                Ok(StepOutcome::Gone)
            }
            BatchStep::Drop => {
                let is_gone = persist!(store.drop_batch(stored, id).await)?;
                Ok(if is_gone { StepOutcome::Gone } else { StepOutcome::Open })
            }
        };
        match outcome {
            Ok(outcome) => {
                if let (StepOutcome::Lost(_, stats), Some(committer)) = (&outcome, committer)
                    && spec.trains()
                {
                    committer.note_failed(stats);
                }
                Ok(outcome)
            }
            Err(Stop::Helper(error)) => Ok(StepOutcome::Fault(self.fault(error))),
            Err(Stop::Superseded) => Err(Superseded),
        }
    }

    /// Has the helper look at the reports that it has not seen. With none, it may be asked `anyway`,
    /// which shows whether it still has the batch.
    async fn verify(&self, spec: &BatchSpec, mut anyway: bool) -> Result<(), Stop> {
        let (store, id) = (&self.cluster.store, spec.id());
        let helper = self.cluster.helpers.of(&spec.helper).await?;
        loop {
            let new = persist!(store.unverified(id, VERIFIED_AT_ONCE).await)?;
            if std::mem::take(&mut anyway) || !new.parts.is_empty() {
                let opens = helper.verify(&spec.signed.terms, &new.parts).await?;
                persist!(store.note_verified(&self.stored, id, &new, &opens).await)?;
                let rejected = opens.iter().filter(|opens| !**opens).count();
                METRICS.count_reports(self.stored.name(), "rejected", rejected as u32);
            }
            if new.parts.len() < VERIFIED_AT_ONCE as usize {
                return Ok(());
            }
        }
    }

    /// Closes the batch and fixes its list. The error is what became of a batch that has none.
    async fn fix(&self, spec: &BatchSpec) -> Result<Result<List, StepOutcome>, Stop> {
        let (store, stored, id) = (&self.cluster.store, &self.stored, spec.id());
        if let Some((_, list)) = lock(&self.waiting).take_if(|(waiting, _)| *waiting == id) {
            return Ok(Ok(list));
        }
        persist!(store.close_batch(stored, id).await)?;
        loop {
            self.verify(spec, false).await?;
            return Ok(match persist!(store.fix_batch(stored, id).await, BACKGROUND_LIMIT)? {
                Fixing::Fixed { masked, parts, rejected } => Ok(List { masked, parts, rejected }),
                Fixing::Unverified => continue,
                Fixing::TooFew => Err(StepOutcome::Open),
                Fixing::Lost(cause) => Err(StepOutcome::Lost(cause, CohortStats::default())),
            });
        }
    }

    /// The aggregator's noise is drawn as the sum is read. Only a draw that has been stored is ever
    /// seen, and the store takes one.
    async fn release(&self, spec: &Arc<BatchSpec>) -> Result<StepOutcome, Stop> {
        let (began, id) = (Instant::now(), spec.id());
        let list = match self.fix(spec).await? {
            Ok(list) => list,
            Err(outcome) => return Ok(outcome),
        };
        let helper = self.cluster.helpers.of(&spec.helper).await?;
        let masks = match helper.release(&spec.signed.terms, &list.parts).await {
            Ok(masks) => masks,
            Err(error) => {
                *lock(&self.waiting) = Some((id, list));
                return Err(error.into());
            }
        };
        let (stored, own, unmasker) = (self.stored.clone(), spec.clone(), self.unmasker.clone());
        let read = compute(move || {
            let (sum, released) = (unmask(list.masked, masks)?, began.elapsed());
            let unmasked =
                Unmasked { sum: &sum, encoding: own.accepts.encoding, keystream_bytes: 0 };
            unmasker.watcher.get().inspect(|watch| watch(unmasked, released));
            let (reading, counts) = (Instant::now(), (list.parts.len() as u32, list.rejected));
            let (mut stats, sum) = own.read(&stored.task, &stored.shape, &sum, counts);
            (stats.seconds.unmask, stats.seconds.recover) =
                (seconds(released), seconds(reading.elapsed()));
            Some((stats, sum.map(|sum| NewSum::new(sum, stats))))
        });
        let garbled = || HelperError::Away("its answer does not remove the reports' masks".into());
        let (stats, sum) = read.await.ok_or_else(garbled)?;
        METRICS.count_cohort(self.stored.name(), &stats, sum.is_ok());
        let mut sum = match sum {
            Ok(sum) => sum,
            Err(cause) => {
                self.cluster.rescales.fetch_add(stats.rescales.into(), Ordering::SeqCst);
                return Ok(StepOutcome::Lost(cause, stats));
            }
        };
        persist!(self.cluster.store.end_batch(&self.stored, id, &mut sum).await)?;
        tokio::spawn(discard(self.cluster.clone(), BatchSpec::clone(spec)));
        Ok(if spec.trains() { StepOutcome::Summed } else { StepOutcome::Added })
    }
}

/// `None` unless the helper's answer restores the zeros that close every report.
fn unmask(mut sum: Vector, answer: Vector) -> Option<Vector> {
    let (layout, answer) = (sum.layout(), answer.into_bytes());
    let lanes = layout.unpack(&answer);
    for mut segment in sum.segments(layout.bytes()) {
        segment.combine(&lanes[segment.offset..], Sign::Plus);
    }
    sum.ends_with_zeros().then_some(sum)
}

/// Lets the helper forget a batch, which frees its quota. Returns whether there is no use in asking
/// again. The helper forgets it anyway, a while after its expiry.
pub async fn discard(cluster: Arc<Cluster>, spec: BatchSpec) -> bool {
    let told = async { cluster.helpers.of(&spec.helper).await?.discard(&spec.signed.terms).await };
    !matches!(told.await, Err(HelperError::Away(_))) || spec.time_left(now().wall).is_zero()
}

/// If the helper is away, the task's next host tries again.
async fn discard_failed(cluster: Arc<Cluster>, spec: BatchSpec) {
    let id = spec.id();
    if discard(cluster.clone(), spec).await
        && let Err(error) = cluster.store.batch_discarded(id).await
    {
        tracing::debug!("{error}");
    }
}
