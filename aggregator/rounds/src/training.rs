//! The rounds of a task that has a model. A round seals one cohort after another. It closes once it
//! has all its members or passed its deadline, and each of its cohorts has been summed or has failed.
//!
//! Asynchronous rounds follow one another in the same way. But places and the open cohort outlast a
//! round, and a cohort takes updates to recent versions too.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use covey_shared::privacy::DpGuarantee;
use covey_shared::secagg::Advert;
use covey_shared::staleness::VersionWindow;
use covey_shared::task::{Mode, Task};
use covey_shared::wire::Reply;
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};

use crate::admission::{Admission, AdmissionState};
use crate::call::{Call, Response, Topic};
use crate::cohorts::Cohorts;
use crate::divergence::Divergence;
use crate::event::{Event, RoundEvent};
use crate::record::{ClientCounts, CohortStats, RoundCounts};
use crate::spec::{CohortSpec, Member, RoundBase, Workload};

/// Why no more cohorts will seal.
#[derive(Clone, Copy)]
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
    cohort: CohortId,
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
    divergence: Divergence,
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
    /// The sealed cohorts that the round waits for, with their members' subjects. Once a cohort is
    /// settled, only the store knows what became of those.
    unsettled: HashMap<CohortId, HashSet<Digest>>,
    settled: Vec<CohortId>,
    settlements: u64,
}

impl Rounds {
    pub fn new(
        cohorts: &mut Cohorts,
        task: Arc<Task>,
        guarantee: Option<DpGuarantee>,
        base: RoundBase,
        open: &[(CohortId, u32)],
    ) -> Self {
        open.iter().for_each(|&(id, _)| cohorts.place(id));
        let mut rounds = Self {
            admission: Admission::new(&task.round),
            task,
            guarantee,
            base,
            earlier: VecDeque::new(),
            phase: Phase::Summing,
            halt: None,
            gathering: None,
            progress: Progress::default(),
            unsettled: open.iter().map(|&(id, _)| (id, HashSet::new())).collect(),
            settled: Vec::new(),
            settlements: 0,
        };
        rounds.open(cohorts, open.iter().map(|(_, clients)| clients).sum());
        rounds
    }

    pub fn knows(&self, ticket: &Ticket) -> bool {
        self.admission.knows(ticket)
    }

    pub fn heard(&mut self, ticket: &Ticket, now: Duration) {
        self.admission.heard(ticket, now);
    }

    /// For a ticket that would get a new place: a number that changes whenever the store's word on
    /// its subject may have.
    pub fn stamp(&self, ticket: &Ticket) -> Option<u64> {
        (!self.knows(ticket) && self.halt.is_none()).then_some(self.settlements)
    }

    /// Whether the subject has a place, or is a member of a cohort that the round waits for.
    pub fn has_subject(&self, subject: &Digest) -> bool {
        self.admission.has_subject(subject)
            || self.unsettled.values().any(|subjects| subjects.contains(subject))
    }

    pub fn admit(
        &mut self,
        call: &mut Call<'_>,
        subject: Option<Digest>,
        now: Duration,
    ) -> Response {
        let (ticket, guarantee) = (&call.ticket, self.guarantee);
        let queued =
            |after| guarantee.map_or(Reply::ComeBack(after), |own| Reply::Queued(after, own));
        match self.admission.check_in(*ticket, subject, self.gathering.is_some(), now) {
            AdmissionState::Placed => {
                let version = self.admission.pin(ticket, self.accepted(), now);
                let base = self.bases().find(|base| base.model.version == version);
                let base = base.expect("it is accepted");
                Reply::Plan(Box::new(base.plan(&self.task, guarantee))).into()
            }
            AdmissionState::Near => call.hold(Topic::Places, queued(Duration::ZERO), now),
            AdmissionState::Far => {
                // Tickets are random, so this spreads clients out and still gives a retry the same reply.
                let jitter = 0.5 + f32::from(ticket.receipt().0[0]) / 512.0;
                Response::from(queued(self.task.round.step_timeout.mul_f32(jitter)))
            }
        }
    }

    pub fn graph(&self) -> Digest {
        self.base.model.graph
    }

    pub fn open_cohort(&self) -> Option<CohortId> {
        self.gathering.as_ref().map(|gathering| gathering.cohort)
    }

    pub fn join(
        &mut self,
        cohorts: &mut Cohorts,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
        now: Duration,
    ) -> Result<Reply, Refusal> {
        let is_welcome = self.accepted().contains(&version) && self.admission.has_plan(ticket);
        let late =
            || Code::Late.because(format!("no round on version {version} is open to this client"));
        let cohort = cohorts.get(self.open_cohort().filter(|_| is_welcome).ok_or_else(late)?);
        let (joined, is_full) = cohort.join(*ticket, version, *advert, now)?;
        self.admission.trained(ticket);
        self.heard(ticket, now);
        // The next client may come before `advance`, and must find the next cohort.
        let is_last = self.progress.member_count + cohort.needed >= self.task.round.clients;
        if self.phase == Phase::Filling && is_full && !is_last {
            self.seal(cohorts, now);
        }
        Ok(joined)
    }

    /// Returns whether the client counts as one that has `diverged`.
    pub fn leave(&mut self, cohorts: &mut Cohorts, ticket: &Ticket, diverged: bool) -> bool {
        let counts = diverged && self.admission.count_diverged(ticket);
        self.admission.leave(ticket);
        self.prune_cohort(cohorts);
        counts
    }

    pub fn client_counts(&self, cohorts: &Cohorts) -> ClientCounts {
        let present = self.open_cohort().map_or(0, |id| cohorts.present(id));
        ClientCounts {
            queued: self.admission.queued(),
            admitted: self.admission.placed(),
            joined: self.progress.member_count + present,
            diverged: self.admission.diverged(),
            batch: None,
        }
    }

    /// Seals no more cohorts. The round closes with those that it has.
    pub fn halt(&mut self, cohorts: &mut Cohorts, halt: Halt) {
        self.halt.get_or_insert(halt);
        self.discard_open_cohort(cohorts);
        cohorts.wake_ups.insert(Topic::Places);
        if self.phase == Phase::Filling {
            self.phase = Phase::Summing;
        }
    }

    /// Why it has halted, and at which version.
    pub fn halted(&self) -> Option<(Halt, u32)> {
        self.halt.map(|halt| (halt, self.base.model.version))
    }

    /// Whether nothing is left to commit.
    pub fn is_at_rest(&self) -> bool {
        !self.progress.has_sum && self.unsettled.is_empty()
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

    /// Does what is due, and gives the next event. It must be called until there is none.
    pub fn advance(&mut self, cohorts: &mut Cohorts, now: Duration) -> Option<Event> {
        if self.admission.sweep(now) {
            self.prune_cohort(cohorts);
        }
        if self.is_over() && !self.progress.has_sum && self.halt.is_none() {
            self.open(cohorts, 0);
        }
        if let Some(cause) = self.gather(cohorts, now).or_else(|| self.divergence()) {
            return Some(Event::Round(RoundEvent::Stalled { cause }));
        }
        if let Some(event) = cohorts.events.pop_front() {
            return Some(event);
        }
        if self.is_over() && self.progress.has_sum {
            self.phase = Phase::Committing;
            let Progress { began, last_seal, member_count, staleness, .. } = self.progress;
            let gathering = began.map(|began| last_seal.saturating_sub(began)).unwrap_or_default();
            let staleness = f64::from(staleness) / f64::from(member_count);
            let counts = RoundCounts { gathering, staleness, ..self.admission.take_counts() };
            return Some(Event::Round(RoundEvent::Closed(Box::new(self.base), counts)));
        }
        // The deadline may have ended the filling of cohorts just now, with no cohort left to wait
        // for.
        if self.is_over() && self.halt.is_none() { self.advance(cohorts, now) } else { None }
    }

    fn divergence(&mut self) -> Option<String> {
        self.progress.divergence.count = self.admission.diverged();
        self.progress.divergence.next_warning(self.task.round.min_clients)
    }

    fn is_over(&self) -> bool {
        self.phase == Phase::Summing && self.unsettled.is_empty()
    }

    pub fn awaits(&self, id: CohortId) -> bool {
        self.unsettled.contains_key(&id)
    }

    /// A sum that could not be read changes the scale of the cohorts that seal from now on.
    pub fn settle(&mut self, id: CohortId, stats: &CohortStats, is_summed: bool) {
        self.base = self.base.after(stats);
        self.progress.has_sum |= is_summed;
        self.unsettled.remove(&id);
        self.settled.push(id);
        self.settlements += 1;
    }

    /// Opens the round after the closed one, on `base`.
    pub fn finish(&mut self, cohorts: &mut Cohorts, base: RoundBase) {
        let last = std::mem::replace(&mut self.base, base);
        if self.is_async() && last.model.version != base.model.version {
            self.earlier.push_front(last);
            self.earlier.truncate(self.task.round.max_staleness as usize);
            self.prune_cohort(cohorts);
        }
        self.open(cohorts, 0);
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

    fn open(&mut self, cohorts: &mut Cohorts, member_count: u32) {
        self.progress = Progress { member_count, ..Progress::default() };
        cohorts.forget_old(&mut self.settled);
        cohorts.wake_ups.insert(Topic::Places);
        self.phase = Phase::Summing;
        if self.task.has_ended(self.base.round) {
            self.halt = Some(Halt::Ended);
            self.discard_open_cohort(cohorts);
        }
        if self.halt.is_none() {
            self.open_next_cohort(cohorts);
        }
    }

    /// Opens the round's next cohort. If the round is full or overdue, an asynchronous
    /// task opens one for the next round.
    fn open_next_cohort(&mut self, cohorts: &mut Cohorts) {
        let (round, Progress { member_count, overdue, .. }) = (&self.task.round, &self.progress);
        let is_full = *overdue || *member_count >= round.clients;
        self.phase = if is_full { Phase::Summing } else { Phase::Filling };
        if is_full && !self.is_async() {
            return self.admission.requeue();
        }
        let member_count = if is_full { 0 } else { *member_count };
        self.gathering.get_or_insert_with(|| Gathering {
            cohort: cohorts.open(round.next_cohort(member_count)),
            full_since: None,
        });
    }

    fn discard_open_cohort(&mut self, cohorts: &mut Cohorts) {
        self.gathering.take().inspect(|gathering| cohorts.discard(gathering.cohort));
    }

    /// Sends away those that have lost their places, or whose versions have become too old.
    fn prune_cohort(&self, cohorts: &mut Cohorts) {
        let accepted = self.accepted();
        let keep = |ticket: &_, own| self.admission.has_place(ticket) && accepted.contains(&own);
        self.open_cohort().inspect(|&id| cohorts.retain(id, keep));
    }

    /// Admits clients and seals the open cohort. Returns why, if the round has just become overdue.
    fn gather(&mut self, cohorts: &mut Cohorts, now: Duration) -> Option<String> {
        let (gathering, progress) = (self.gathering.as_mut()?, &mut self.progress);
        let present = cohorts.count_present(gathering.cohort, now);
        let (round, cohort) = (&self.task.round, cohorts.get(gathering.cohort));
        let needed = cohort.needed;
        self.admission.set_places(match round.mode {
            Mode::Sync => round.places().saturating_sub(progress.member_count),
            // Those that have finished free places, but only as many as the next round will take.
            Mode::Async => round.places() + cohort.len().min(round.clients),
        });
        cohorts.wake_ups.extend(self.admission.fill(now).then_some(Topic::Places));
        if self.phase != Phase::Filling {
            return None;
        }
        let is_busy = self.admission.placed() > 0 || progress.member_count > 0;
        progress.began = is_busy.then(|| progress.began.unwrap_or(now));
        gathering.full_since = (present >= needed).then(|| gathering.full_since.unwrap_or(now));

        let was_overdue = progress.overdue;
        progress.overdue = progress.began.is_some_and(|began| now >= began + round.deadline);
        // Only the round's last cohort waits for a client that is owed its turn.
        let is_last = progress.member_count + needed >= round.clients;
        let waited = |since| {
            !is_last || now >= since + round.step_timeout || !self.admission.owed_one_is_training()
        };
        if gathering.full_since.is_some_and(waited)
            || (progress.overdue && present >= round.min_clients)
        {
            self.seal(cohorts, now);
        } else if progress.overdue && progress.member_count > 0 {
            self.discard_open_cohort(cohorts);
            self.open_next_cohort(cohorts);
        } else if progress.overdue && !was_overdue {
            let needed = round.min_clients;
            return Some(format!(
                "only {present} clients had joined at the deadline, and {needed} are needed"
            ));
        }
        None
    }

    fn seal(&mut self, cohorts: &mut Cohorts, now: Duration) {
        let id = self.gathering.take().expect("only an open cohort seals").cohort;
        let clients = cohorts.get(id).choose(now, |ticket| self.admission.is_owed(ticket));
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
        self.unsettled.insert(id, members.iter().filter_map(|member| member.subject).collect());
        cohorts.seal(CohortSpec { id, window, workload: Workload::Train(self.base), members });
        self.open_next_cohort(cohorts);
    }
}
