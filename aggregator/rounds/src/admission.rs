//! Who may train in the open round: a queue in order of arrival, and more places than the round
//! needs members.
//!
//! Fast clients would win every round, so one that had a place and missed the cohort is owed a
//! turn: it is admitted first, and the next cohort waits a little for it.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use covey_shared::task::{Mode, Round};
use covey_shared::{Digest, Ticket};

use crate::call::hold_time;
use crate::record::RoundCounts;

/// Past this many in the queue, newcomers are sent away without a turn.
const MAX_QUEUED: usize = 100_000;

const SWEEP_PER_CANDIDATE: Duration = Duration::from_micros(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Queued,
    /// It has a place since then, but has not heard so yet.
    Offered(Duration),
    Training(Duration),
    Trained,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Credit {
    None,
    Owed,
    /// A cohort waited for it in vain, and no other will.
    Spent,
}

struct Candidate {
    subject: Option<Digest>,
    /// That it was told to train on, while it has its place.
    version: Option<u32>,
    turn: u64,
    state: State,
    credit: Credit,
    expires: Duration,
}

impl Candidate {
    fn is_at_work(&self) -> bool {
        matches!(self.state, State::Training(_) | State::Trained)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum AdmissionState {
    Placed,
    /// Its turn is close, so its request is worth holding.
    Near,
    Far,
}

pub struct Admission {
    places: usize,
    /// The places that are on offer now.
    open: usize,
    /// How long a candidate is remembered after a request, which may itself be held for a while.
    memory: Duration,
    longest_training: Duration,
    candidates: HashMap<Ticket, Candidate>,
    /// Each has one candidate at most, so that it cannot take many places.
    subjects: HashSet<Digest>,
    counts: RoundCounts,
    queued: usize,
    next_turn: u64,
    last_served: u64,
    /// Nothing expires before this.
    next_sweep: Option<Duration>,
}

impl Admission {
    pub fn new(round: &Round) -> Self {
        Self {
            places: round.places() as usize,
            open: 0,
            memory: round.step_timeout + hold_time(round),
            longest_training: match round.mode {
                Mode::Sync => round.deadline,
                Mode::Async => round.deadline * (round.max_staleness + 1),
            },
            candidates: HashMap::new(),
            subjects: HashSet::new(),
            counts: RoundCounts::default(),
            queued: 0,
            next_turn: 0,
            last_served: 0,
            next_sweep: None,
        }
    }

    pub fn placed(&self) -> usize {
        self.candidates.len() - self.queued
    }

    pub fn set_places(&mut self, places: u32) {
        self.open = places as usize;
    }

    fn free(&self) -> usize {
        self.open.saturating_sub(self.placed())
    }

    pub fn queued(&self) -> usize {
        self.queued
    }

    pub fn knows(&self, ticket: &Ticket) -> bool {
        self.candidates.contains_key(ticket)
    }

    pub fn has_subject(&self, subject: &Digest) -> bool {
        self.subjects.contains(subject)
    }

    /// The places that were taken up and lost since the last call.
    pub fn take_counts(&mut self) -> RoundCounts {
        std::mem::take(&mut self.counts)
    }

    pub fn diverged(&self) -> u32 {
        self.counts.diverged
    }

    /// Counts a candidate that says so, if it is still known. Returns whether it did.
    pub fn count_diverged(&mut self, ticket: &Ticket) -> bool {
        let has_trained =
            self.candidates.get(ticket).is_some_and(|candidate| candidate.version.is_some());
        self.counts.diverged += u32::from(has_trained);
        has_trained
    }

    pub fn has_place(&self, ticket: &Ticket) -> bool {
        self.candidates.get(ticket).is_some_and(|candidate| candidate.state != State::Queued)
    }

    /// Whether it has heard of its place. Until then, what it has trained may be under other settings.
    pub fn has_plan(&self, ticket: &Ticket) -> bool {
        let state = self.candidates.get(ticket).map(|candidate| candidate.state);
        matches!(state, Some(State::Training(_) | State::Trained))
    }

    /// `open` says whether a round is gathering.
    pub fn check_in(
        &mut self,
        ticket: Ticket,
        subject: Option<Digest>,
        open: bool,
        now: Duration,
    ) -> AdmissionState {
        if !self.knows(&ticket) {
            if self.queued >= MAX_QUEUED {
                return AdmissionState::Far;
            }
            let enters = open && self.queued == 0 && self.free() > 0;
            let state = if enters { State::Offered(now) } else { State::Queued };
            self.candidates.insert(
                ticket,
                Candidate {
                    subject,
                    version: None,
                    turn: self.next_turn,
                    state,
                    credit: Credit::None,
                    expires: now,
                },
            );
            self.subjects.extend(subject);
            if self.queued == 0 {
                self.last_served = self.next_turn;
            }
            self.next_turn += 1;
            self.queued += usize::from(!enters);
            self.sweep_by(now + self.memory.min(self.longest_training));
        }
        self.heard(&ticket, now);
        let candidate = self.candidates.get_mut(&ticket).expect("it was known, or added above");
        match candidate.state {
            State::Queued if candidate.turn > self.last_served + 2 * self.places as u64 => {
                return AdmissionState::Far;
            }
            State::Queued => return AdmissionState::Near,
            State::Offered(since) => {
                candidate.state = State::Training(since);
                candidate.version = None;
                self.counts.admitted += 1;
            }
            State::Training(_) | State::Trained => {}
        }
        AdmissionState::Placed
    }

    /// The version for a placed candidate to train on: the one that it began with, for as long as
    /// that is `accepted`.
    pub fn pin(&mut self, ticket: &Ticket, accepted: RangeInclusive<u32>, now: Duration) -> u32 {
        let Some(candidate) = self.candidates.get_mut(ticket) else { return *accepted.end() };
        if candidate.version.take_if(|version| !accepted.contains(version)).is_some() {
            candidate.state = State::Training(now);
            self.counts.lost += 1;
            self.counts.admitted += 1;
        }
        *candidate.version.get_or_insert(*accepted.end())
    }

    pub fn heard(&mut self, ticket: &Ticket, now: Duration) {
        if let Some(candidate) = self.candidates.get_mut(ticket) {
            candidate.expires = now + self.memory;
        }
    }

    /// The candidate must have a place.
    pub fn trained(&mut self, ticket: &Ticket) {
        if let Some(candidate) = self.candidates.get_mut(ticket) {
            candidate.state = State::Trained;
        }
    }

    fn remove(&mut self, ticket: &Ticket) -> Option<Candidate> {
        let candidate = self.candidates.remove(ticket)?;
        self.queued -= usize::from(candidate.state == State::Queued);
        candidate.subject.inspect(|subject| _ = self.subjects.remove(subject));
        Some(candidate)
    }

    pub fn leave(&mut self, ticket: &Ticket) {
        let was_at_work = self.remove(ticket).is_some_and(|candidate| candidate.is_at_work());
        self.counts.lost += u32::from(was_at_work);
    }

    /// Forgets a candidate that has become a member, and gives its subject.
    pub fn make_member(&mut self, ticket: &Ticket) -> Option<Digest> {
        self.remove(ticket)?.subject
    }

    pub fn next_sweep(&self) -> Option<Duration> {
        self.next_sweep
    }

    fn sweep_by(&mut self, time: Duration) {
        self.next_sweep = Some(self.next_sweep.map_or(time, |sweep| sweep.min(time)));
    }

    /// Forgets silent candidates, and sends those that hold a place for too long to the back.
    /// Returns whether anyone may have lost a place.
    pub fn sweep(&mut self, now: Duration) -> bool {
        if self.next_sweep.is_none_or(|sweep| now < sweep) {
            return false;
        }
        let silent = self.candidates.iter().filter(|(_, candidate)| now >= candidate.expires);
        for ticket in silent.map(|(ticket, _)| *ticket).collect::<Vec<_>>() {
            self.leave(&ticket);
        }
        let mut candidates: Vec<_> = self.candidates.values_mut().collect();
        candidates.sort_unstable_by_key(|candidate| candidate.turn);
        let due = candidates.into_iter().map(|candidate| match candidate.state {
            State::Offered(since) | State::Training(since)
                if now < since + self.longest_training =>
            {
                candidate.expires.min(since + self.longest_training)
            }
            State::Offered(_) | State::Training(_) => {
                self.counts.lost += u32::from(candidate.is_at_work());
                (candidate.state, candidate.credit, candidate.turn) =
                    (State::Queued, Credit::Spent, self.next_turn);
                self.next_turn += 1;
                candidate.expires
            }
            State::Queued | State::Trained => candidate.expires,
        });
        // A sweep visits everyone, so a long queue is swept in batches.
        let soonest = now + SWEEP_PER_CANDIDATE * (self.queued + self.places) as u32;
        self.next_sweep = due.min().map(|due| due.max(soonest));
        self.queued =
            self.candidates.values().filter(|candidate| candidate.state == State::Queued).count();
        true
    }

    /// Offers the free places to the head of the queue. Returns whether there was any taker.
    pub fn fill(&mut self, now: Duration) -> bool {
        let admitted = self.queued.min(self.free());
        if admitted == 0 {
            return false;
        }
        let mut queue: Vec<_> =
            self.candidates.values_mut().filter(|v| v.state == State::Queued).collect();
        queue.sort_unstable_by_key(|candidate| candidate.turn);
        for candidate in &mut queue[..admitted] {
            candidate.state = State::Offered(now);
            self.last_served = self.last_served.max(candidate.turn);
        }
        self.queued -= admitted;
        self.sweep_by(now + self.longest_training);
        true
    }

    pub fn is_owed(&self, ticket: &Ticket) -> bool {
        self.candidates.get(ticket).is_some_and(|candidate| candidate.credit == Credit::Owed)
    }

    pub fn owed_one_is_training(&self) -> bool {
        self.candidates
            .values()
            .any(|v| v.credit == Credit::Owed && matches!(v.state, State::Training(_)))
    }

    /// Ends the round's places, once its members are removed. The rest keep their turns.
    pub fn requeue(&mut self) {
        for candidate in
            self.candidates.values_mut().filter(|candidate| candidate.state != State::Queued)
        {
            candidate.credit = match (candidate.credit, candidate.state) {
                (Credit::Owed, State::Training(_)) | (Credit::Spent, _) => Credit::Spent,
                _ => Credit::Owed,
            };
            candidate.state = State::Queued;
        }
        self.queued = self.candidates.len();
    }
}
