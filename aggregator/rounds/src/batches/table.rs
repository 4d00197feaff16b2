//! The host's table of a task's unfinished batches, and what the task wants of each.

use std::sync::Arc;
use std::time::Duration;

use covey_shared::batch::{BatchId, HelperKey, Kind};
use covey_shared::privacy::DpGuarantee;
use covey_shared::task::{HelperSettings, Task};
use covey_shared::weights::Shape;
use rand::rngs::StdRng;

use super::batch::{Batch, BatchCounts, BatchStage, Fill, Goal};
use super::origins::Origins;
use super::planner::{Planner, Work};
use super::retry::{HelperFault, Retry};
use super::spec::BatchSpec;
use crate::call::Now;
use crate::divergence::Divergence;
use crate::record::{BatchProgress, ClientCounts, EvaluationProgress, HelperState};
use crate::spec::RoundBase;

/// With the most reports that a batch takes, this bounds what a task keeps in the store.
pub(super) const MOST_BATCHES: usize = 32;
/// A batch closes when a tenth of its life is left, or this much, so that it can still be released.
const LONGEST_MARGIN: Duration = Duration::from_secs(6 * 60 * 60);

/// Where a host takes up a task that has a helper.
pub struct BatchStart {
    pub shape: Arc<Shape>,
    pub key: HelperKey,
    pub run: u32,
    /// `None` for a task of statistics.
    pub base: Option<RoundBase>,
    /// The unfinished ones, oldest first.
    pub batches: Vec<(BatchSpec, BatchStage, BatchCounts)>,
    pub now: Now,
}

pub struct Batches {
    pub(crate) planner: Planner,
    /// Oldest first, which is the order in which they are filled.
    pub(super) all: Vec<Batch>,
    pub(super) origins: Origins,
    pub(super) is_paused: bool,
    /// Whether the driver is opening a batch, and whether it is taking one through a step.
    pub(super) is_opening: bool,
    pub(super) is_stepping: bool,
    /// Of the question whether the helper takes the task's terms. `None` once it is known to.
    pub(super) check: Option<Retry>,
    /// Whether this host has added a batch to a window's totals.
    pub(super) has_result: bool,
    pub(super) divergence: Divergence,
    /// When a fault of the helper was last recorded.
    pub(super) recorded: Option<(HelperState, Duration)>,
    /// Whether a held call may have a new answer.
    pub(super) has_news: bool,
    /// How full each batch was, and whether it had just filled, when held calls were last woken.
    pub(super) seen: Vec<(Fill, bool)>,
    /// Draws batches' ids, so it must be seeded by the system.
    pub(super) rng: StdRng,
}

impl Batches {
    pub(crate) fn new(
        task: Arc<Task>,
        guarantee: Option<DpGuarantee>,
        BatchStart { shape, key, run, base, batches, now }: BatchStart,
        rng: StdRng,
    ) -> Self {
        let lasts = task.round.step_timeout;
        let mut planner = Planner::new(task, shape, guarantee, key, run);
        if let Some(base) = base {
            let specs = batches.iter().map(|(spec, ..)| spec);
            let specs = specs
                .filter(|spec| planner.has_key(spec) && planner.incompatibility(spec).is_none());
            let training = specs.map(|spec| &spec.accepts).filter(|own| own.kind == Kind::Training);
            let newest = training.max_by_key(|accepts| accepts.newest);
            planner.train_on(base, newest.map(|accepts| (accepts.newest, &accepts.plans[..])));
        }
        let mut this = Self {
            origins: Origins::new(planner.helper.origin.as_deref()),
            planner,
            all: Vec::new(),
            is_paused: false,
            is_opening: false,
            is_stepping: false,
            check: Some(Retry::default()),
            has_result: false,
            divergence: Divergence::default(),
            recorded: None,
            has_news: false,
            seen: Vec::new(),
            rng,
        };
        for (mut spec, stage, counts) in batches {
            if this.planner.has_key(&spec) {
                // The same helper may have moved.
                spec.helper =
                    HelperSettings { expiry: spec.helper.expiry, ..this.planner.helper.clone() };
            }
            let id = spec.id();
            this.origins.resume(&spec.signed.terms.origin);
            this.all.push(Batch::resumed(spec, stage, lasts, now.steady));
            this.note_counts(id, counts, now);
        }
        if base.is_some() {
            this.origins.known.values_mut().for_each(|origin| origin.want(Work::Train));
        }
        this
    }

    /// Notes what the store has of a batch. Readings must come in the order in which they were made.
    pub fn note_counts(&mut self, id: BatchId, counts: BatchCounts, now: Now) {
        let Some(batch) = self.all.iter_mut().find(|batch| batch.spec.id() == id) else { return };
        let arrived = batch.note_counts(counts, now.steady);
        if let Some(origin) = self.origins.known.get_mut(&batch.spec.signed.terms.origin) {
            origin.reports += u64::from(arrived);
        }
    }

    pub(super) fn of<'a>(&'a self, origin: &str, kind: Kind) -> impl Iterator<Item = &'a Batch> {
        self.all.iter().filter(move |batch| batch.is_of(origin, kind))
    }

    /// Brings every batch up to the time, and to its counts.
    pub(super) fn update(&mut self, now: Now) {
        for index in 0..self.all.len() {
            let goal = self.goal(&self.all[index], now);
            self.all[index].update(goal, self.planner.task.round.deadline, now.steady);
        }
    }

    fn goal(&self, batch: &Batch, now: Now) -> Goal {
        let (spec, planner) = (&*batch.spec, &self.planner);
        let (terms, kind) = (&spec.signed.terms, spec.accepts.kind);
        let window = planner.statistics.as_ref().map(|job| job.window(now.wall));
        let is_unanswered = batch.is_unanswered(planner.task.round.deadline, now.steady);
        let ends = [
            (
                is_unanswered && !planner.has_settings(spec),
                "clients no longer take part under its settings",
            ),
            // The server at the helper's address may not be the one that signed it.
            (!planner.has_key(spec) && batch.retry.fault.is_some(), "the helper's key was changed"),
            (kind == Kind::Training && planner.rounds_left() == 0, "the task has ended"),
            (window.is_some_and(|(open, _)| open != spec.accepts.newest), "its window has ended"),
            (time_to_close(spec, now).is_zero(), "it has reached `helper.expiry`"),
            (!self.origins.known.contains_key(&terms.origin), "its origin is no longer the task's"),
        ];
        let end = ends.into_iter().find(|(holds, _)| *holds).map(|(_, cause)| cause);
        let stays =
            window.and_then(|(_, left)| left).is_some_and(|left| self.stays(batch, left, now));
        let full = planner.sizes(kind).full.clamp(terms.min_reports, terms.max_reports);
        Goal {
            reports: if stays { terms.max_reports } else { full },
            has_deadline: !stays && (!self.is_paused || kind == Kind::Evaluation),
            end: planner.incompatibility(spec).or(end),
        }
    }

    /// Whether a batch is to stay open for what is `left` of its window. Each batch adds its own noise,
    /// and one that is short when the window ends is lost. So a batch closes early only if the next
    /// will fill in time at the same pace, and under noise only to give a first result.
    fn stays(&self, batch: &Batch, left: Duration, now: Now) -> bool {
        batch.spec.guarantee.is_some() && self.has_result
            || left <= self.planner.task.round.deadline.max(2 * batch.age(now.steady))
    }

    /// Those of all the work that the helper may be asked for.
    pub(super) fn retries(&self) -> impl Iterator<Item = &Retry> {
        let origins = self.origins.known.values().map(|origin| &origin.retry);
        let batches = self.all.iter().map(|batch| &batch.retry);
        self.check.iter().chain(origins).chain(batches)
    }

    /// The oldest batch of this kind that holds reports, among those of the origin that most use.
    pub(super) fn leading(&self, kind: Kind) -> Option<&Batch> {
        self.of(self.origins.main()?, kind).find(|batch| batch.counts.reports > 0)
    }

    pub(crate) fn client_counts(&self) -> ClientCounts {
        let kind = if self.planner.base.is_some() { Kind::Training } else { Kind::Statistics };
        let progress = |batch: &Batch| {
            let terms = &batch.spec.signed.terms;
            let full = self.planner.sizes(batch.spec.accepts.kind).full;
            (batch.counts.reports, full.clamp(terms.min_reports, terms.max_reports))
        };
        let (reports, needed) =
            self.leading(kind).map_or((0, self.planner.sizes(kind).full), progress);
        let evaluating = self.leading(Kind::Evaluation).map(|batch| {
            let (reports, needed) = progress(batch);
            EvaluationProgress { version: batch.spec.accepts.newest, reports, needed }
        });
        let fault = self.retries().find_map(|retry| retry.fault.as_ref());
        let batch = BatchProgress {
            reports,
            needed,
            waiting: self.all.iter().map(|batch| batch.counts.reports).sum(),
            evaluating,
            helper: fault.map_or(HelperState::Ready, HelperFault::state),
            problem: fault.map(|fault| fault.text().into()),
        };
        let diverged = self.divergence.count;
        ClientCounts { queued: 0, admitted: 0, joined: reports, diverged, batch: Some(batch) }
    }
}

/// How long the batch may still be offered.
pub(super) fn time_to_close(spec: &BatchSpec, now: Now) -> Duration {
    spec.time_left(now.wall).saturating_sub(margin(spec))
}

pub(super) fn margin(spec: &BatchSpec) -> Duration {
    (spec.helper.expiry / 10).min(LONGEST_MARGIN)
}
