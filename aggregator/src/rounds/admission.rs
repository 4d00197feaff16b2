//! Who may train in the open round: a queue in order of arrival, and more places than seats.
//!
//! Fast clients would win every round, so one that had a place and missed the cohort is owed a
//! seat: it is admitted first, and the next cohort waits a little for it.

use std::collections::HashMap;
use std::time::Duration;

use covey_shared::Ticket;
use covey_shared::task::Round;

const OVER_SELECTION_PERCENT: usize = 130;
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
    turn: u64,
    state: State,
    credit: Credit,
    expires: Duration,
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
    /// The places that went to the round's sealed cohorts.
    seated: usize,
    /// How long a visitor is remembered after a request, which may itself be held for a while.
    memory: Duration,
    longest_training: Duration,
    visitors: HashMap<Ticket, Visitor>,
    queued: usize,
    next_turn: u64,
    last_served: u64,
    /// Nothing expires before this.
    next_sweep: Option<Duration>,
}

impl Admission {
    pub fn new(round: &Round) -> Self {
        Self {
            places: (round.clients as usize * OVER_SELECTION_PERCENT).div_ceil(100),
            seated: 0,
            memory: round.step_timeout + super::hold_time(round),
            longest_training: round.deadline,
            visitors: HashMap::new(),
            queued: 0,
            next_turn: 0,
            last_served: 0,
            next_sweep: None,
        }
    }

    pub fn placed(&self) -> usize {
        self.visitors.len() - self.queued
    }

    pub fn set_seated(&mut self, seated: u32) {
        self.seated = seated as usize;
    }

    fn free(&self) -> usize {
        self.places.saturating_sub(self.seated + self.placed())
    }

    pub fn queued(&self) -> usize {
        self.queued
    }

    pub fn knows(&self, ticket: &Ticket) -> bool {
        self.visitors.contains_key(ticket)
    }

    pub fn has_place(&self, ticket: &Ticket) -> bool {
        self.visitors.get(ticket).is_some_and(|visitor| visitor.state != State::Queued)
    }

    /// `open` says whether a round is gathering.
    pub fn check_in(&mut self, ticket: Ticket, open: bool, now: Duration) -> Standing {
        if !self.knows(&ticket) {
            if self.queued >= MAX_QUEUED {
                return Standing::Far;
            }
            let enters = open && self.queued == 0 && self.free() > 0;
            let state = if enters { State::Offered(now) } else { State::Queued };
            self.visitors.insert(
                ticket,
                Visitor { turn: self.next_turn, state, credit: Credit::None, expires: now },
            );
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
            State::Offered(since) => visitor.state = State::Training(since),
            State::Training(_) | State::Trained => {}
        }
        Standing::Placed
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

    pub fn remove(&mut self, ticket: &Ticket) {
        if self.visitors.remove(ticket).is_some_and(|visitor| visitor.state == State::Queued) {
            self.queued -= 1;
        }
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
        self.visitors.retain(|_, visitor| now < visitor.expires);
        let mut visitors: Vec<_> = self.visitors.values_mut().collect();
        visitors.sort_unstable_by_key(|visitor| visitor.turn);
        let due = visitors.into_iter().map(|visitor| match visitor.state {
            State::Offered(since) | State::Training(since)
                if now < since + self.longest_training =>
            {
                visitor.expires.min(since + self.longest_training)
            }
            State::Offered(_) | State::Training(_) => {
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

    /// Ends the round's places, once its seated clients are removed. The rest keep their turns.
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
