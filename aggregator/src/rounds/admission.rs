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

use super::Turnout;

/// Past this many in the queue, newcomers are sent away without a turn.
const MAX_QUEUED: usize = 100_000;

const SWEEP_PER_VISITOR: Duration = Duration::from_micros(10);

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

struct Visitor {
    subject: Option<Digest>,
    /// That it was told to train on, while it has its place.
    version: Option<u32>,
    turn: u64,
    state: State,
    credit: Credit,
    expires: Duration,
}

impl Visitor {
    fn is_at_work(&self) -> bool {
        matches!(self.state, State::Training(_) | State::Trained)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Standing {
    Placed,
    /// Its turn is close, so its request is worth holding.
    Near,
    Far,
}

pub struct Admission {
    places: usize,
    /// The places that are on offer now.
    open: usize,
    /// How long a visitor is remembered after a request, which may itself be held for a while.
    memory: Duration,
    longest_training: Duration,
    visitors: HashMap<Ticket, Visitor>,
    /// Each has one visitor at most, so that it cannot take many places.
    subjects: HashSet<Digest>,
    turnout: Turnout,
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
            memory: round.step_timeout + super::hold_time(round),
            longest_training: match round.mode {
                Mode::Sync => round.deadline,
                Mode::Async => round.deadline * (round.max_staleness + 1),
            },
            visitors: HashMap::new(),
            subjects: HashSet::new(),
            turnout: Turnout::default(),
            queued: 0,
            next_turn: 0,
            last_served: 0,
            next_sweep: None,
        }
    }

    pub fn placed(&self) -> usize {
        self.visitors.len() - self.queued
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
        self.visitors.contains_key(ticket)
    }

    pub fn has_subject(&self, subject: &Digest) -> bool {
        self.subjects.contains(subject)
    }

    /// The places that were taken up and lost since the last call.
    pub fn take_turnout(&mut self) -> Turnout {
        std::mem::take(&mut self.turnout)
    }

    pub fn diverged(&self) -> u32 {
        self.turnout.diverged
    }

    /// Counts a visitor that says so, if it is still known. Returns whether it did.
    pub fn count_diverged(&mut self, ticket: &Ticket) -> bool {
        let has_trained =
            self.visitors.get(ticket).is_some_and(|visitor| visitor.version.is_some());
        self.turnout.diverged += u32::from(has_trained);
        has_trained
    }

    pub fn has_place(&self, ticket: &Ticket) -> bool {
        self.visitors.get(ticket).is_some_and(|visitor| visitor.state != State::Queued)
    }

    /// Whether it has heard of its place. Until then, what it has trained may be under other settings.
    pub fn has_plan(&self, ticket: &Ticket) -> bool {
        let state = self.visitors.get(ticket).map(|visitor| visitor.state);
        matches!(state, Some(State::Training(_) | State::Trained))
    }

    /// `open` says whether a round is gathering.
    pub fn check_in(
        &mut self,
        ticket: Ticket,
        subject: Option<Digest>,
        open: bool,
        now: Duration,
    ) -> Standing {
        if !self.knows(&ticket) {
            if self.queued >= MAX_QUEUED {
                return Standing::Far;
            }
            let enters = open && self.queued == 0 && self.free() > 0;
            let state = if enters { State::Offered(now) } else { State::Queued };
            self.visitors.insert(
                ticket,
                Visitor {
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
        let visitor = self.visitors.get_mut(&ticket).expect("it was known, or added above");
        match visitor.state {
            State::Queued if visitor.turn > self.last_served + 2 * self.places as u64 => {
                return Standing::Far;
            }
            State::Queued => return Standing::Near,
            State::Offered(since) => {
                visitor.state = State::Training(since);
                visitor.version = None;
                self.turnout.admitted += 1;
            }
            State::Training(_) | State::Trained => {}
        }
        Standing::Placed
    }

    /// The version for a placed visitor to train on: the one that it began with, for as long as
    /// that is `accepted`.
    pub fn pin(&mut self, ticket: &Ticket, accepted: RangeInclusive<u32>, now: Duration) -> u32 {
        let Some(visitor) = self.visitors.get_mut(ticket) else { return *accepted.end() };
        if visitor.version.take_if(|version| !accepted.contains(version)).is_some() {
            visitor.state = State::Training(now);
            self.turnout.lost += 1;
            self.turnout.admitted += 1;
        }
        *visitor.version.get_or_insert(*accepted.end())
    }

    pub fn heard(&mut self, ticket: &Ticket, now: Duration) {
        if let Some(visitor) = self.visitors.get_mut(ticket) {
            visitor.expires = now + self.memory;
        }
    }

    /// The visitor must have a place.
    pub fn trained(&mut self, ticket: &Ticket) {
        if let Some(visitor) = self.visitors.get_mut(ticket) {
            visitor.state = State::Trained;
        }
    }

    fn remove(&mut self, ticket: &Ticket) -> Option<Visitor> {
        let visitor = self.visitors.remove(ticket)?;
        self.queued -= usize::from(visitor.state == State::Queued);
        visitor.subject.inspect(|subject| _ = self.subjects.remove(subject));
        Some(visitor)
    }

    pub fn leave(&mut self, ticket: &Ticket) {
        let was_at_work = self.remove(ticket).is_some_and(|visitor| visitor.is_at_work());
        self.turnout.lost += u32::from(was_at_work);
    }

    /// Forgets a visitor that has become a member, and gives its subject.
    pub fn make_member(&mut self, ticket: &Ticket) -> Option<Digest> {
        self.remove(ticket)?.subject
    }

    pub fn next_sweep(&self) -> Option<Duration> {
        self.next_sweep
    }

    fn sweep_by(&mut self, time: Duration) {
        self.next_sweep = Some(self.next_sweep.map_or(time, |sweep| sweep.min(time)));
    }

    /// Forgets silent visitors, and sends those that hold a place for too long to the back.
    /// Returns whether anyone may have lost a place.
    pub fn sweep(&mut self, now: Duration) -> bool {
        if self.next_sweep.is_none_or(|sweep| now < sweep) {
            return false;
        }
        let silent = self.visitors.iter().filter(|(_, visitor)| now >= visitor.expires);
        for ticket in silent.map(|(ticket, _)| *ticket).collect::<Vec<_>>() {
            self.leave(&ticket);
        }
        let mut visitors: Vec<_> = self.visitors.values_mut().collect();
        visitors.sort_unstable_by_key(|visitor| visitor.turn);
        let due = visitors.into_iter().map(|visitor| match visitor.state {
            State::Offered(since) | State::Training(since)
                if now < since + self.longest_training =>
            {
                visitor.expires.min(since + self.longest_training)
            }
            State::Offered(_) | State::Training(_) => {
                self.turnout.lost += u32::from(visitor.is_at_work());
                (visitor.state, visitor.credit, visitor.turn) =
                    (State::Queued, Credit::Spent, self.next_turn);
                self.next_turn += 1;
                visitor.expires
            }
            State::Queued | State::Trained => visitor.expires,
        });
        // A sweep visits everyone, so a crowd is swept in batches.
        let soonest = now + SWEEP_PER_VISITOR * (self.queued + self.places) as u32;
        self.next_sweep = due.min().map(|due| due.max(soonest));
        self.queued =
            self.visitors.values().filter(|visitor| visitor.state == State::Queued).count();
        true
    }

    /// Offers the free places to the head of the queue. Returns whether there was any taker.
    pub fn fill(&mut self, now: Duration) -> bool {
        let admitted = self.queued.min(self.free());
        if admitted == 0 {
            return false;
        }
        let mut queue: Vec<_> =
            self.visitors.values_mut().filter(|v| v.state == State::Queued).collect();
        queue.sort_unstable_by_key(|visitor| visitor.turn);
        for visitor in &mut queue[..admitted] {
            visitor.state = State::Offered(now);
            self.last_served = self.last_served.max(visitor.turn);
        }
        self.queued -= admitted;
        self.sweep_by(now + self.longest_training);
        true
    }

    pub fn is_owed(&self, ticket: &Ticket) -> bool {
        self.visitors.get(ticket).is_some_and(|visitor| visitor.credit == Credit::Owed)
    }

    pub fn owed_one_is_training(&self) -> bool {
        self.visitors
            .values()
            .any(|v| v.credit == Credit::Owed && matches!(v.state, State::Training(_)))
    }

    /// Ends the round's places, once its members are removed. The rest keep their turns.
    pub fn requeue(&mut self) {
        for visitor in self.visitors.values_mut().filter(|visitor| visitor.state != State::Queued) {
            visitor.credit = match (visitor.credit, visitor.state) {
                (Credit::Owed, State::Training(_)) | (Credit::Spent, _) => Credit::Spent,
                _ => Credit::Owed,
            };
            visitor.state = State::Queued;
        }
        self.queued = self.visitors.len();
    }
}
