//! All that a task's host knows of it, and what happens as time passes and the driver's work gets
//! done. `dispatch` applies clients' requests to it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use covey_shared::CohortId;
use covey_shared::privacy::DpGuarantee;
use covey_shared::task::Task;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::batches::{BatchStart, Batches};
use crate::call::{Now, Topic};
use crate::cohorts::Cohorts;
use crate::event::{Event, RoundEvent};
use crate::measurements::Measurements;
use crate::record::{ClientCounts, CohortStats};
use crate::spec::{CohortSpec, RoundBase};
use crate::statistics::StatisticsJob;
use crate::training::{Halt, Rounds};

/// Where a host takes its task up.
#[allow(clippy::large_enum_variant, reason = "a task has one")]
pub enum Start {
    /// `open` has the cohorts that an earlier host sealed for this round, with their sizes.
    Model {
        base: RoundBase,
        open: Vec<(CohortId, u32)>,
    },
    Statistics {
        run: u32,
    },
    /// Either of them, with a helper.
    Batches(BatchStart),
}

pub struct Host {
    /// The task's, which no other task of its name has had.
    pub(crate) id: String,
    pub(crate) task: Arc<Task>,
    pub(crate) guarantee: Option<DpGuarantee>,
    pub(crate) cohorts: Cohorts,
    /// `None` for a task of statistics, and for one that has a helper.
    pub(crate) rounds: Option<Rounds>,
    /// Only in a task that has a helper, which has no cohorts. The driver tells them how its work went.
    pub batches: Option<Batches>,
    pub(crate) measurements: Measurements,
    /// The latest version. It is ahead of the rounds' from a commit until the next round opens.
    pub(crate) latest: u32,
    pub(crate) is_paused: bool,
    pub(crate) is_retired: bool,
}

impl Host {
    /// `rng` draws the ids of cohorts and batches, so it must be seeded by the system.
    pub fn new(
        id: String,
        task: Arc<Task>,
        guarantee: Option<DpGuarantee>,
        start: Start,
        mut rng: StdRng,
    ) -> Self {
        let (mut batches, batch_rng) = (None, StdRng::from_rng(&mut rng));
        let (mut cohorts, mut measurements) =
            (Cohorts::new(rng), Measurements::new(task.clone(), guarantee));
        let (rounds, latest) = match start {
            Start::Model { base, open } => {
                let rounds = Rounds::new(&mut cohorts, task.clone(), guarantee, base, &open);
                (Some(rounds), base.model.version)
            }
            Start::Statistics { run } => {
                measurements.statistics = StatisticsJob::of(task.clone(), run).map(Arc::new);
                (None, 0)
            }
            Start::Batches(start) => {
                let own = batches.insert(Batches::new(task.clone(), guarantee, start, batch_rng));
                (None, own.planner.latest())
            }
        };
        let (is_paused, is_retired) = (false, false);
        Self {
            id,
            task,
            guarantee,
            cohorts,
            rounds,
            batches,
            measurements,
            latest,
            is_paused,
            is_retired,
        }
    }

    /// Does what is due. Call it after anything else, and at each [`Self::deadline`].
    pub fn advance(&mut self, now: Now) -> Vec<Event> {
        let Self { cohorts, rounds, measurements, batches, .. } = self;
        if let Some(batches) = batches {
            let events = [
                batches.next_warning(now.steady).map(Event::Warning),
                batches.next_step(now).map(Event::Step),
                batches.next_opening(now).map(Event::Opening),
            ];
            cohorts.wake_ups.extend(batches.take_news(now).then_some(Topic::Places));
            return events.into_iter().flatten().chain(cohorts.events.drain(..)).collect();
        }
        let window = measurements.statistics.as_ref().map(|job| job.window(now.wall).0);
        measurements.advance(cohorts, window.unwrap_or(self.latest), now.steady);
        let next = || match rounds {
            Some(rounds) => rounds.advance(cohorts, now.steady),
            None => cohorts.events.pop_front(),
        };
        std::iter::from_fn(next).collect()
    }

    /// When [`Self::advance`] next has work, unless something else comes first.
    pub fn deadline(&self, now: Now) -> Option<Duration> {
        if let Some(batches) = &self.batches {
            return batches.deadline(now);
        }
        let left = self.measurements.statistics.as_ref().and_then(|job| job.window(now.wall).1);
        let rounds = self.rounds.as_ref().and_then(Rounds::deadline);
        let deadlines = [rounds, self.measurements.deadline(now.steady)];
        deadlines.into_iter().flatten().chain(left.map(|left| now.steady + left)).min()
    }

    /// The topics on which a held call may have a new answer, since this was last asked.
    pub fn take_wake_ups(&mut self) -> HashSet<Topic> {
        std::mem::take(&mut self.cohorts.wake_ups)
    }

    /// Whether that cohort is still here: open, or sealed and on its way to a node.
    pub fn has_cohort(&self, id: CohortId) -> bool {
        self.cohorts.is_with_host(id)
    }

    /// Notes that the store has the cohort, and so answers for its members.
    pub fn placed(&mut self, spec: &CohortSpec) {
        self.cohorts.place(spec.id);
        self.measurements.release(spec);
    }

    /// Notes which of the placed cohorts still run. Returns whether any does.
    pub fn note_running(&mut self, is_running: impl Fn(CohortId) -> bool) -> bool {
        let Cohorts { running, events, .. } = &mut self.cohorts;
        for id in running.extract_if(.., |id| !is_running(*id)) {
            if self.rounds.as_ref().is_some_and(|rounds| rounds.awaits(id)) {
                events.push_back(Event::Round(RoundEvent::Ended(id)));
            } else {
                self.measurements.ended.push(id);
            }
        }
        !running.is_empty()
    }

    /// Says how one of the round's cohorts ended, and whether its sum is in the round.
    pub fn settle(&mut self, id: CohortId, stats: &CohortStats, is_summed: bool) {
        self.rounds.iter_mut().for_each(|rounds| rounds.settle(id, stats, is_summed));
    }

    /// Says that the store has this version, which clients may hear of before [`Self::finish`].
    pub fn committed(&mut self, version: u32) {
        self.latest = version;
    }

    /// Opens the round after the closed one, on `base`.
    pub fn finish(&mut self, base: RoundBase) {
        self.rounds.iter_mut().for_each(|rounds| rounds.finish(&mut self.cohorts, base));
    }

    /// Lets no client in to train or report. The round closes with the cohorts that it has.
    pub fn pause(&mut self) {
        self.is_paused = true;
        self.batches.iter_mut().for_each(Batches::pause);
        self.halt(Halt::Paused);
    }

    /// For a node that is shutting down. Returns whether nothing is left to commit. A batch is never
    /// waited for, since the next host takes it up at any step.
    pub fn stop(&mut self) -> bool {
        self.halt(Halt::Stopping);
        self.rounds.as_ref().is_none_or(Rounds::is_at_rest)
    }

    fn halt(&mut self, halt: Halt) {
        self.cohorts.wake_ups.insert(Topic::Places);
        self.rounds.iter_mut().for_each(|rounds| rounds.halt(&mut self.cohorts, halt));
    }

    /// From now on, calls that would be held are sent away, to find the task's next host.
    pub fn retire(&mut self) {
        self.is_retired = true;
    }

    pub fn client_counts(&self) -> ClientCounts {
        match (&self.rounds, &self.batches) {
            (Some(rounds), _) => rounds.client_counts(&self.cohorts),
            (_, Some(batches)) => batches.client_counts(),
            _ => self.measurements.client_counts(&self.cohorts),
        }
    }
}
