//! The rounds of one task, as state machines without I/O. They take requests and the time, and
//! give replies, a deadline, and the events that need storage or heavy work.
//!
//! [`Rounds`] runs on the task's host, and seals one cohort after another. Each then runs as a
//! [`Sealed`] on some node. A round closes once it has all its members or passed its deadline,
//! and each of its cohorts has been summed or has failed.
//!
//! Asynchronous rounds follow one another in the same way. But places and the open cohort outlast a
//! round, and a cohort takes updates to recent versions too.

mod admission;
mod kernels;
mod open_cohort;
pub mod optimizer;
pub mod record;
mod requests;
pub mod row_optimizer;
mod sealed;
mod sealed_cohorts;
#[cfg(test)]
mod simulation;
mod spec;
pub mod statistics;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::{HashSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use covey_shared::encoding::Scale;
use covey_shared::privacy::DpGuarantee;
use covey_shared::staleness::VersionWindow;
use covey_shared::task::{Mode, Round, Task};
use covey_shared::{CohortId, ModelInfo, Ticket};
use rand::rngs::StdRng;
use serde::{Deserialize, Serialize};

use self::admission::Admission;
pub use self::kernels::Kernels;
pub use self::open_cohort::OpenCohort;
pub use self::requests::{Pass, Response, check_schema, unknown_cohort};
pub use self::sealed::{Content, Ended, Sealed, Summed};
use self::sealed_cohorts::SealedCohorts;
pub use self::spec::{CohortSpec, EvaluationSpec, Member, Purpose};
pub use self::workloads::{Who, Workload, Workloads};

/// Under the idle time-outs of common proxies.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// In a cohort up to this size, waiting clients hear of arrivals before their polls run out.
const MAX_LIVE_COUNT: u32 = 64;

/// How long a request is held before it is answered with "ask again".
pub fn hold_time(round: &Round) -> Duration {
    (round.step_timeout / 2).min(LONGEST_HOLD)
}

/// The version that a round trains, and the scale that its updates are expected to have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RoundBase {
    pub model: ModelInfo,
    /// The rounds committed before this one.
    pub round: u32,
    pub scale: Scale,
}

pub enum Event {
    /// The deadline passed with too few clients, or many have diverged. The round stays open, and
    /// seals when it has its clients.
    Stalled { cause: String },
    /// To be followed by [`Rounds::placed`] and then [`Rounds::settle`].
    Sealed(Box<CohortSpec>),
    /// The round has all the sums that it will get, and at least one. To be followed by
    /// [`Rounds::finish`].
    Closed(RoundCounts),
}

/// What only the host knows of a round.
#[derive(Clone, Copy, Default)]
pub struct RoundCounts {
    pub admitted: u32,
    /// Those that lost their places without becoming members.
    pub lost: u32,
    /// Those of them whose training reached NaN or infinity.
    pub diverged: u32,
    pub gathering: Duration,
    /// By how many versions the members were behind, on average.
    pub staleness: f64,
}

/// What a held request waits to hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Places,
    OpenCohort(CohortId),
}

/// Why no more cohorts will seal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Halt {
    Ended,
    Paused,
    /// The node is shutting down.
    Stopping,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Filling,
    /// The round's cohorts have all sealed.
    Summing,
    Committing,
}

struct Gathering {
    cohort: OpenCohort,
    present: u32,
    full_since: Option<Duration>,
}

/// The open round so far.
#[derive(Default)]
struct Progress {
    /// The clients of its sealed cohorts.
    member_count: u32,
    /// By how many versions they are behind, in all.
    staleness: u32,
    has_sum: bool,
    /// The deadline runs while somebody has a place or is a member.
    began: Option<Duration>,
    overdue: bool,
    /// How many had diverged when that was last recorded.
    diverged: u32,
    last_seal: Duration,
}

pub struct Rounds {
    task: Arc<Task>,
    guarantee: Option<DpGuarantee>,
    base: RoundBase,
    /// The earlier versions that a cohort accepts, from the newest back.
    earlier: VecDeque<RoundBase>,
    phase: Phase,
    halt: Option<Halt>,
    gathering: Option<Gathering>,
    progress: Progress,
    admission: Admission,
    sealed_cohorts: SealedCohorts,
    sealed: VecDeque<CohortSpec>,
    wake_ups: HashSet<Topic>,
    /// Draws cohorts' ids, so it must be seeded by the system.
    rng: StdRng,
}

impl Rounds {
    /// `open` has the cohorts that an earlier host sealed for this round, with their sizes.
    pub fn new(task: Arc<Task>, base: RoundBase, open: &[(CohortId, u32)], rng: StdRng) -> Self {
        let mut rounds = Self {
            admission: Admission::new(&task.round),
            task,
            guarantee: None,
            base,
            earlier: VecDeque::new(),
            phase: Phase::Summing,
            halt: None,
            gathering: None,
            progress: Progress::default(),
            sealed_cohorts: SealedCohorts::resume(open.iter().map(|&(id, _)| id)),
            sealed: VecDeque::new(),
            wake_ups: HashSet::new(),
            rng,
        };
        rounds.open(open.iter().map(|(_, clients)| clients).sum());
        rounds
    }

    /// States the privacy of a task with `[privacy]` in its plans.
    pub fn with_guarantee(self, guarantee: Option<DpGuarantee>) -> Self {
        Self { guarantee, ..self }
    }

    pub fn base(&self) -> RoundBase {
        self.base
    }

    /// Applies to the cohorts that seal from now on.
    pub fn rescale(&mut self, scale: Scale) {
        self.base.scale = scale;
    }

    /// Seals no more cohorts. The round closes with those that it has.
    pub fn halt(&mut self, halt: Halt) {
        self.halt.get_or_insert(halt);
        self.discard_open_cohort();
        self.wake_ups.insert(Topic::Places);
        if self.phase == Phase::Filling {
            self.phase = Phase::Summing;
        }
    }

    /// Whether it has halted, and has nothing left to commit.
    pub fn is_at_rest(&self) -> bool {
        self.halt.is_some() && !self.progress.has_sum && self.sealed_cohorts.are_settled()
    }

    /// The topics on which a held request may have a new answer since the last call.
    pub fn take_wake_ups(&mut self) -> HashSet<Topic> {
        std::mem::take(&mut self.wake_ups)
    }

    /// When [`Self::advance`] next has work, unless a request comes first.
    pub fn deadline(&self) -> Option<Duration> {
        let (round, progress) = (&self.task.round, &self.progress);
        let filling = self.gathering.as_ref().filter(|_| self.phase == Phase::Filling);
        let filling = filling.into_iter().flat_map(|gathering| {
            let deadline =
                progress.began.filter(|_| !progress.overdue).map(|began| began + round.deadline);
            deadline.into_iter().chain(gathering.full_since.map(|since| since + round.step_timeout))
        });
        filling.chain(self.admission.next_sweep()).min()
    }

    /// Does what is due. Call it after anything else and at each deadline, until it gives `None`.
    pub fn advance(&mut self, now: Duration) -> Option<Event> {
        if self.admission.sweep(now) {
            self.prune_cohort();
        }
        if self.is_over() && !self.progress.has_sum && self.halt.is_none() {
            self.open(0);
        }
        if let Some(cause) = self.gather(now).or_else(|| self.divergence()) {
            return Some(Event::Stalled { cause });
        }
        if let Some(spec) = self.sealed.pop_front() {
            return Some(Event::Sealed(Box::new(spec)));
        }
        if self.is_over() && self.progress.has_sum {
            self.phase = Phase::Committing;
            let Progress { began, last_seal, member_count, staleness, .. } = self.progress;
            let gathering = began.map(|began| last_seal.saturating_sub(began)).unwrap_or_default();
            let staleness = f64::from(staleness) / f64::from(member_count);
            return Some(Event::Closed(RoundCounts {
                gathering,
                staleness,
                ..self.admission.take_counts()
            }));
        }
        // The deadline may have ended the filling of cohorts just now, with no cohort left to wait
        // for.
        if self.is_over() && self.halt.is_none() { self.advance(now) } else { None }
    }

    /// A round in which every client diverges never has a record, so it leaves a failure: once
    /// as many have diverged as could have sealed it, and again each time that their number doubles.
    fn divergence(&mut self) -> Option<String> {
        let diverged = self.admission.diverged();
        (diverged >= self.task.round.min_clients.max(2 * self.progress.diverged)).then(|| {
            self.progress.diverged = diverged;
            format!(
                "the training of {diverged} clients has reached NaN or infinity; scale the inputs \
                 or lower `train.learning_rate`"
            )
        })
    }

    fn is_over(&self) -> bool {
        self.phase == Phase::Summing && self.sealed_cohorts.are_settled()
    }

    /// Says that a sealed cohort is in the store, so that its clients can go on to its node.
    pub fn placed(&mut self, id: CohortId) {
        self.sealed_cohorts.place(id);
        self.wake_ups.insert(Topic::OpenCohort(id));
    }

    /// The cohorts that some node is running, as far as this one has heard.
    pub fn running(&self) -> Vec<CohortId> {
        self.sealed_cohorts.running()
    }

    /// Says whether an ended cohort's sum is in the round.
    pub fn settle(&mut self, id: CohortId, is_summed: bool) {
        self.progress.has_sum |= is_summed;
        self.sealed_cohorts.settle(id);
    }

    /// Opens the round after the closed one, on `base`.
    pub fn finish(&mut self, base: RoundBase) {
        let last = std::mem::replace(&mut self.base, base);
        if self.is_async() && last.model.version != base.model.version {
            self.earlier.push_front(last);
            self.earlier.truncate(self.task.round.max_staleness as usize);
            self.prune_cohort();
        }
        self.open(0);
    }

    fn is_async(&self) -> bool {
        self.task.round.mode == Mode::Async
    }

    /// The versions whose updates a cohort takes.
    fn accepted(&self) -> RangeInclusive<u32> {
        self.earlier.back().unwrap_or(&self.base).model.version..=self.base.model.version
    }

    fn bases(&self) -> impl Iterator<Item = &RoundBase> {
        std::iter::once(&self.base).chain(&self.earlier)
    }

    fn open(&mut self, member_count: u32) {
        self.progress = Progress { member_count, ..Progress::default() };
        self.sealed_cohorts.forget_old();
        self.wake_ups.insert(Topic::Places);
        self.phase = Phase::Summing;
        if self.task.has_ended(self.base.round) {
            self.halt = Some(Halt::Ended);
            self.discard_open_cohort();
        }
        if self.halt.is_none() {
            self.open_next_cohort();
        }
    }

    /// Opens the round's next cohort. If the round is full or overdue, an asynchronous
    /// task opens one for the next round.
    fn open_next_cohort(&mut self) {
        let (round, Progress { member_count, overdue, .. }) = (&self.task.round, &self.progress);
        let is_full = *overdue || *member_count >= round.clients;
        self.phase = if is_full { Phase::Summing } else { Phase::Filling };
        if is_full && !self.is_async() {
            return self.admission.requeue();
        }
        let member_count = if is_full { 0 } else { *member_count };
        self.gathering.get_or_insert_with(|| Gathering {
            cohort: OpenCohort::new(
                CohortId::random(&mut self.rng),
                round.next_cohort(member_count),
            ),
            present: 0,
            full_since: None,
        });
    }

    fn discard_open_cohort(&mut self) {
        self.wake_ups
            .extend(self.gathering.take().map(|gathering| Topic::OpenCohort(gathering.cohort.id)));
    }

    /// Sends away those that have lost their places, or whose versions have become too old.
    fn prune_cohort(&mut self) {
        let accepted = self.accepted();
        if let Some(Gathering { cohort, .. }) = &mut self.gathering {
            let before = cohort.len();
            cohort.retain(|ticket, version| {
                self.admission.has_place(ticket) && accepted.contains(&version)
            });
            self.wake_ups.extend((cohort.len() < before).then_some(Topic::OpenCohort(cohort.id)));
        }
    }

    /// Admits clients and seals the open cohort. Returns why, if the round has just become overdue.
    fn gather(&mut self, now: Duration) -> Option<String> {
        let (gathering, progress) = (self.gathering.as_mut()?, &mut self.progress);
        let round = &self.task.round;
        let present = gathering.cohort.count_present(now);
        if present != gathering.present && gathering.cohort.needed <= MAX_LIVE_COUNT {
            self.wake_ups.insert(Topic::OpenCohort(gathering.cohort.id));
        }
        self.admission.set_places(match round.mode {
            Mode::Sync => round.places().saturating_sub(progress.member_count),
            // Those that have finished make room, but only for as many as the next round will take.
            Mode::Async => round.places() + gathering.cohort.len().min(round.clients),
        });
        if self.admission.fill(now) {
            self.wake_ups.insert(Topic::Places);
        }
        gathering.present = present;
        if self.phase != Phase::Filling {
            return None;
        }
        let is_busy = self.admission.placed() > 0 || progress.member_count > 0;
        progress.began = is_busy.then(|| progress.began.unwrap_or(now));
        gathering.full_since =
            (present >= gathering.cohort.needed).then(|| gathering.full_since.unwrap_or(now));

        let was_overdue = progress.overdue;
        progress.overdue = progress.began.is_some_and(|began| now >= began + round.deadline);
        // Only the round's last cohort waits for a client that is owed its turn.
        let is_last = progress.member_count + gathering.cohort.needed >= round.clients;
        let waited = |since| {
            !is_last || now >= since + round.step_timeout || !self.admission.owed_one_is_training()
        };
        if gathering.full_since.is_some_and(waited)
            || (progress.overdue && present >= round.min_clients)
        {
            self.seal(now);
        } else if progress.overdue && progress.member_count > 0 {
            self.discard_open_cohort();
            self.open_next_cohort();
        } else if progress.overdue && !was_overdue {
            let needed = round.min_clients;
            return Some(format!(
                "only {present} clients had joined at the deadline, and {needed} are needed"
            ));
        }
        None
    }

    fn seal(&mut self, now: Duration) {
        let mut cohort = self.gathering.take().expect("only an open cohort seals").cohort;
        let mut clients = cohort.present(now);
        clients.sort_by_key(|(ticket, ..)| !self.admission.is_owed(ticket));
        clients.truncate(cohort.needed as usize);
        let chosen: HashSet<Ticket> = clients.iter().map(|(ticket, ..)| *ticket).collect();
        cohort.retain(|ticket, _| chosen.contains(ticket));
        let behind = clients.iter().map(|(_, version, _)| self.base.model.version - version);
        self.progress.staleness += behind.sum::<u32>();
        let member = |(ticket, _, advert): (Ticket, _, _)| Member {
            receipt: ticket.receipt(),
            advert,
            subject: self.admission.make_member(&ticket),
            dedup_tag: None,
        };
        let members: Vec<Member> = clients.into_iter().map(member).collect();

        self.progress.member_count += members.len() as u32;
        self.progress.began.get_or_insert(now);
        self.progress.last_seal = now;
        let window = self.is_async().then(|| VersionWindow {
            newest: self.base.model.version,
            weights: self.bases().map(|base| base.model.content()).collect(),
        });
        let spec =
            CohortSpec { id: cohort.id, window, purpose: Purpose::Train(self.base), members };
        self.sealed_cohorts.add(cohort, &spec);
        self.sealed.push_back(spec);
        self.open_next_cohort();
    }
}
