//! Decides which batch to open and which to take a step further, and hears how that went.

use std::time::Duration;

use covey_shared::batch::{BatchId, Kind, LOCAL_ORIGIN};

use super::batch::{Batch, BatchStage};
use super::event::{BatchStep, OpeningEvent, StepEvent, StepOutcome};
use super::planner::Work;
use super::retry::{HelperFault, Retry};
use super::spec::BatchSpec;
use super::table::{Batches, margin, time_to_close};
use crate::call::Now;
use crate::record::{HelperState, RoundCounts};
use crate::spec::{RoundBase, Workload};

/// A helper keeps a released sum for this long after its batch has expired.
const ANSWER_KEPT: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// A helper that is back within this time, as after a restart, leaves no failure in the records.
const BRIEF_ABSENCE: Duration = Duration::from_secs(30);
/// A helper that comes and goes must not push the task's other failures out of its records.
const BETWEEN_RECORDS: Duration = Duration::from_secs(10 * 60);

impl Batches {
    /// What the driver is to open next, if it is free to.
    pub(crate) fn next_opening(&mut self, now: Now) -> Option<OpeningEvent> {
        if self.is_opening {
            return None;
        }
        self.update(now);
        self.forget_met_wants(now);
        let mut due = self.origins.known.iter().filter(|(_, own)| now.steady >= own.retry.at);
        let wanted = due.find_map(|(name, origin)| {
            Some((name, *origin.wanted.iter().find(|work| self.has_space(work.kind()))?))
        });
        let event = if let Some((origin, work)) = wanted {
            let id = BatchId::random(&mut self.rng);
            OpeningEvent::Open(Box::new(self.planner.draft(id, origin, work, now.wall)))
        } else {
            self.check.as_ref().filter(|check| now.steady >= check.at)?;
            let work =
                if self.planner.base.is_some() { Work::Train } else { Work::Report { window: 0 } };
            let id = BatchId::random(&mut self.rng);
            OpeningEvent::Check(Box::new(self.planner.draft(id, LOCAL_ORIGIN, work, now.wall)))
        };
        self.is_opening = true;
        Some(event)
    }

    /// An origin needs one unused batch for each kind of work that goes on.
    fn forget_met_wants(&mut self, now: Now) {
        let Self { all, origins, planner, is_paused, .. } = self;
        let open_window = planner.statistics.as_ref().map(|job| job.window(now.wall).0);
        for (name, origin) in &mut origins.known {
            origin.wanted.retain(|work| {
                let (goes_on, version) = match *work {
                    Work::Train => (!*is_paused && planner.rounds_left() > 0, planner.latest()),
                    Work::Evaluate(model, _) => (true, model.version),
                    Work::Report { window } => (!*is_paused && open_window == Some(window), window),
                };
                let is_spare = |batch: &Batch| {
                    batch.is_of(name, work.kind())
                        && batch.spec.accepts.newest == version
                        && batch.is_short()
                        && !batch.is_used()
                        && planner.is_current(&batch.spec, now.wall)
                };
                goes_on && !all.iter().any(is_spare)
            });
            if origin.wanted.is_empty() {
                origin.retry = Retry::default();
            }
        }
    }

    pub fn checked(&mut self, result: Result<(), HelperFault>, now: Now) {
        self.is_opening = false;
        match result {
            Ok(()) => self.check = None,
            Err(fault) => self.check.get_or_insert_default().fail(fault, now.steady),
        }
    }

    /// Says how the opening of a batch for `origin` went.
    pub fn opened(&mut self, origin: &str, result: Result<BatchSpec, HelperFault>, now: Now) {
        (self.is_opening, self.has_news) = (false, true);
        let known = self.origins.known.get_mut(origin);
        match result {
            Ok(spec) => {
                known.into_iter().for_each(|origin| origin.retry = Retry::default());
                // Evaluation has sizes of its own, so it shows nothing about those of training.
                self.check.take_if(|_| spec.accepts.kind != Kind::Evaluation);
                self.all.push(Batch::new(spec, now.steady));
            }
            Err(fault) => {
                let Some(origin) = known else { return };
                origin.retry.fail(fault, now.steady);
                // Work that the helper refuses must not keep other work from it.
                let first = origin.wanted.len().min(1);
                origin.wanted.rotate_left(first);
            }
        }
    }

    /// The step that the driver is to take next, if it is free to.
    pub(crate) fn next_step(&mut self, now: Now) -> Option<StepEvent> {
        if self.is_stepping {
            return None;
        }
        self.update(now);
        let due = self.all.iter().enumerate().filter(|(_, batch)| now.steady >= batch.retry.at);
        let steps = due.filter_map(|(index, batch)| Some((index, self.step_of(batch, now)?)));
        // A sum is committed before the next is released, which the task's end may forbid.
        let (index, step) = steps.min_by_key(|(_, step)| !matches!(step, BatchStep::Commit(..)))?;
        let batch = &mut self.all[index];
        if batch.stage == BatchStage::Open && !matches!(step, BatchStep::Verify) {
            batch.stage = BatchStage::Closed;
        }
        self.is_stepping = true;
        Some(StepEvent { spec: batch.spec.clone(), step })
    }

    fn step_of(&self, batch: &Batch, now: Now) -> Option<BatchStep> {
        let (spec, reports) = (&*batch.spec, batch.counts.reports);
        let fail = |cause: &str| {
            let noun = if reports == 1 { "report" } else { "reports" };
            Some(BatchStep::Fail(format!("a batch of {reports} {noun} was lost: {cause}")))
        };
        if let Some(cause) = &batch.failure {
            return fail(cause);
        }
        if batch.stage == BatchStage::Summed {
            return self.commit_of(batch, now);
        }
        if spec.accepts.kind == Kind::Training && self.planner.rounds_left() == 0 {
            return fail("the task has ended");
        }
        let patience = if batch.stage == BatchStage::Open { Duration::ZERO } else { ANSWER_KEPT };
        if let Some(fault) = batch.retry.fault.as_ref()
            && spec.time_over(now.wall) > patience
        {
            return fail(&format!("it has expired without its helper: {}", fault.text()));
        }
        if batch.stage == BatchStage::Closed {
            return Some(BatchStep::Release);
        }
        let is_last_chance = spec.time_left(now.wall) <= margin(spec) / 2;
        if !batch.is_quiet(now.steady) && !is_last_chance {
            return batch.needs_verifying(now.steady).then_some(BatchStep::Verify);
        }
        let needed = spec.signed.terms.min_reports;
        match batch.goal.end {
            _ if reports == 0 && (batch.is_due() || self.is_needless(batch, now)) => {
                Some(BatchStep::Drop)
            }
            Some(cause) if reports < needed => fail(&format!("{cause}, and it needed {needed}")),
            _ if batch.is_due() => Some(BatchStep::Release),
            _ => batch.needs_verifying(now.steady).then_some(BatchStep::Verify),
        }
    }

    fn commit_of(&self, batch: &Batch, now: Now) -> Option<BatchStep> {
        let (latest, Workload::Train(own)) = (self.planner.base?, batch.spec.workload) else {
            return None;
        };
        // An exact sum is judged by the bounds that its clients were given. Under noise the scale
        // carries a count from each round to the next.
        let scale = if batch.spec.guarantee.is_none() { own.scale } else { latest.scale };
        let counts = RoundCounts {
            diverged: self.divergence.count,
            gathering: batch.age(now.steady),
            staleness: latest.model.version.saturating_sub(own.model.version).into(),
            ..RoundCounts::default()
        };
        Some(BatchStep::Commit(Box::new(RoundBase { scale, ..latest }), counts))
    }

    /// Whether an unused batch can go. An outdated one stays until another has opened, as it may be
    /// all that there is while the helper is away.
    fn is_needless(&self, batch: &Batch, now: Now) -> bool {
        let (origin, kind) = (&batch.spec.signed.terms.origin, batch.spec.accepts.kind);
        let is_current = |batch: &Batch| self.planner.is_current(&batch.spec, now.wall);
        let is_idle = now.steady >= batch.fill.1 + self.planner.task.round.step_timeout;
        is_idle && !self.has_space(kind)
            || !is_current(batch) && self.of(origin, kind).any(is_current)
    }

    /// Says how a batch's step went.
    pub fn stepped(&mut self, id: BatchId, outcome: StepOutcome, now: Now) {
        (self.is_stepping, self.has_news) = (false, true);
        let Some(index) = self.all.iter().position(|batch| batch.spec.id() == id) else { return };
        let batch = &mut self.all[index];
        let spec = batch.spec.clone();
        if let StepOutcome::Fault(fault @ HelperFault::Away(_)) = outcome {
            return batch.retry.fail(fault, now.steady);
        }
        (batch.retry, batch.is_in_doubt) = (Retry::default(), false);
        match outcome {
            StepOutcome::Open => batch.stage = BatchStage::Open,
            StepOutcome::Summed => batch.stage = BatchStage::Summed,
            StepOutcome::Fault(refusal) => {
                batch.failure = Some(refusal.text().into());
                // A helper that has lost one batch may have lost them all.
                self.all.iter_mut().for_each(|other| other.is_in_doubt = true);
            }
            StepOutcome::Lost(cause, stats) => {
                batch.failure = Some(cause);
                if let Some(base) = self.planner.base {
                    self.planner.advance_to(base.after(&stats));
                }
            }
            StepOutcome::Committed(base) => {
                self.all.remove(index);
                self.planner.advance_to(*base);
                self.divergence = Default::default();
                self.want(&spec.signed.terms.origin, Work::Train);
            }
            StepOutcome::Added => {
                self.all.remove(index);
                self.has_result = true;
            }
            StepOutcome::Gone => _ = self.all.remove(index),
        }
    }

    /// What the task's failures should say of its helper or its clients, if they do not yet.
    pub(crate) fn next_warning(&mut self, now: Duration) -> Option<String> {
        let fault = self.retries().find_map(|retry| {
            let fault = retry.fault.as_ref()?;
            let has_lasted =
                matches!(fault, HelperFault::Refused(_)) || now >= retry.since + BRIEF_ABSENCE;
            let is_old = |(state, time)| state != fault.state() || now >= time + BETWEEN_RECORDS;
            Some((has_lasted && self.recorded.is_none_or(is_old)).then_some(fault))
        });
        let Some(fault) = fault.flatten().cloned() else {
            return self.divergence.next_warning(self.planner.task.round.min_clients);
        };
        self.recorded = Some((fault.state(), now));
        let effect = match fault.state() {
            HelperState::Refusing => "no batch can be opened",
            _ => "reports wait",
        };
        Some(format!("{effect}: {}", fault.text()))
    }

    /// Whether a held call may have a new answer, since this was last asked.
    pub(crate) fn take_news(&mut self, now: Now) -> bool {
        self.update(now);
        let seen = self.all.iter().map(|batch| (batch.fill.0, batch.has_just_filled(now.steady)));
        let seen = Vec::from_iter(seen);
        let has_changed = seen != self.seen;
        self.seen = seen;
        std::mem::take(&mut self.has_news) || has_changed
    }

    /// When there may next be work, unless something else comes first.
    pub(crate) fn deadline(&self, now: Now) -> Option<Duration> {
        let round = &self.planner.task.round;
        let of_batches = self.all.iter().flat_map(|batch| {
            let last_chance =
                batch.spec.time_left(now.wall).saturating_sub(margin(&batch.spec) / 2);
            let expiry =
                [time_to_close(&batch.spec, now), last_chance].map(|left| now.steady + left);
            batch.timers(round.deadline).chain(expiry).chain([batch.fill.1 + round.step_timeout])
        });
        let retries = self.retries().map(|retry| retry.at);
        let windows = self.planner.statistics.as_ref().filter(|_| !self.all.is_empty());
        let window_end =
            windows.and_then(|job| job.window(now.wall).1).map(|left| now.steady + left);
        of_batches.chain(retries).chain(window_end).filter(|&time| time > now.steady).min()
    }

    pub(crate) fn pause(&mut self) {
        self.is_paused = true;
    }
}
