//! The rounds of one task, as a state machine without I/O. It takes requests and the time, and
//! gives replies, a deadline, and the events that need storage or heavy work.
//!
//! A round seals one cohort after another, and they run side by side. It closes once it has seated
//! its clients or passed its deadline, and each of its cohorts has been summed or has failed.

mod admission;
mod cohorts;
mod lobby;
mod requests;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

pub use cohorts::Summed;
use covey_shared::encoding::Scale;
use covey_shared::secagg::Terms;
use covey_shared::secagg::server::{Cohort, Timeouts};
use covey_shared::task::{Round, Task};
use covey_shared::weights::Shape;
use covey_shared::wire::ModelInfo;
use covey_shared::{CohortId, Ticket};
use rand::rngs::StdRng;
pub use requests::Response;

use self::admission::Admission;
use self::cohorts::Cohorts;
pub use self::lobby::Lobby;

/// Under the idle time-outs of common proxies.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// In a cohort up to this size, waiting clients hear of each arrival at once.
const LIVELY_LOBBY: u32 = 64;

/// How long a request is held before it is answered with "ask again".
pub fn hold_time(round: &Round) -> Duration {
    (round.step_timeout / 2).min(LONGEST_HOLD)
}

/// The version that a round trains, and the scale that its updates are expected to have.
#[derive(Clone, Copy, Debug)]
pub struct Basis {
    pub model: ModelInfo,
    pub scale: Scale,
}

pub enum Event {
    /// The deadline passed with too few clients. The round stays open, and seals when it has them.
    Overdue { cause: String },
    /// A cohort's protocol is over. To be followed by [`Rounds::settle`].
    Ended(CohortId, Result<Box<Summed>, String>),
    /// The round has all the sums that it will get, and at least one. To be followed by
    /// [`Rounds::finish`].
    Closed,
}

/// What a held request waits to hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Places,
    Cohort(CohortId),
    NextRound,
}

enum Phase {
    Gathering(Gathering),
    /// No more cohorts will seal.
    Summing,
    Committing,
    TaskEnded,
}

struct Gathering {
    lobby: Lobby,
    present: u32,
    full_since: Option<Duration>,
    /// The deadline runs while somebody has a place or a seat.
    began: Option<Duration>,
    overdue: bool,
}

pub struct Rounds {
    task: Arc<Task>,
    shape: Arc<Shape>,
    basis: Basis,
    phase: Phase,
    /// The clients of the round's sealed cohorts.
    seated: u32,
    has_sum: bool,
    admission: Admission,
    cohorts: Cohorts,
    news: HashSet<Topic>,
    /// Draws cohorts' ids and orders, so it must be seeded by the system.
    rng: StdRng,
}

impl Rounds {
    /// `summed` counts the clients of this round's cohorts whose sums were stored before a restart.
    pub fn new(task: Arc<Task>, shape: Arc<Shape>, basis: Basis, summed: u32, rng: StdRng) -> Self {
        let mut rounds = Self {
            admission: Admission::new(&task.round),
            task,
            shape,
            basis,
            phase: Phase::Summing,
            seated: 0,
            has_sum: false,
            cohorts: Cohorts::default(),
            news: HashSet::new(),
            rng,
        };
        rounds.open(summed);
        rounds
    }

    pub fn basis(&self) -> Basis {
        self.basis
    }

    /// Applies to the cohorts that seal from now on.
    pub fn rescale(&mut self, scale: Scale) {
        self.basis.scale = scale;
    }

    /// The topics on which a held request may have a new answer since the last call.
    pub fn take_news(&mut self) -> HashSet<Topic> {
        std::mem::take(&mut self.news)
    }

    fn gathering(&self) -> Option<&Gathering> {
        if let Phase::Gathering(gathering) = &self.phase { Some(gathering) } else { None }
    }

    /// When [`Self::advance`] next has work, unless a request comes first.
    pub fn deadline(&self) -> Option<Duration> {
        let round = &self.task.round;
        let gathering = self.gathering().into_iter().flat_map(|gathering| {
            let deadline =
                gathering.began.filter(|_| !gathering.overdue).map(|began| began + round.deadline);
            deadline.into_iter().chain(gathering.full_since.map(|since| since + round.step_timeout))
        });
        gathering.chain(self.cohorts.deadline()).chain(self.admission.next_sweep()).min()
    }

    /// Does what is due. Call it after anything else and at each deadline, until it gives `None`.
    pub fn advance(&mut self, now: Duration) -> Option<Event> {
        if self.admission.sweep(now) {
            self.drop_placeless();
        }
        if matches!(self.phase, Phase::Summing) && self.cohorts.unsettled().is_empty() {
            if self.has_sum {
                self.phase = Phase::Committing;
                return Some(Event::Closed);
            }
            self.open(0);
        }
        if let Some(cause) = self.gather(now) {
            return Some(Event::Overdue { cause });
        }
        if let Some((id, summed)) = self.cohorts.advance(now, &mut self.news) {
            return Some(Event::Ended(id, summed));
        }
        // The deadline may have ended the gathering just now, with no cohort left to wait for.
        let is_over = matches!(self.phase, Phase::Summing) && self.cohorts.unsettled().is_empty();
        if is_over { self.advance(now) } else { None }
    }

    /// Whether the round closes as soon as this cohort is settled.
    pub fn awaits_only(&self, id: CohortId) -> bool {
        matches!(self.phase, Phase::Summing) && self.cohorts.unsettled() == [id]
    }

    /// Says whether an ended cohort's sum is in the round. If not, its clients hear why at once.
    pub fn settle(&mut self, id: CohortId, result: Result<(), String>) {
        self.has_sum |= result.is_ok();
        self.cohorts.settle(id, result, &mut self.news);
    }

    /// Tells the closed round's clients how it went, and opens the next on `basis`.
    pub fn finish(&mut self, result: Result<(), String>, basis: Basis) {
        self.cohorts.finish(&result.map(|()| self.basis.model.version + 1), &mut self.news);
        self.basis = basis;
        self.open(0);
    }

    fn open(&mut self, summed: u32) {
        (self.seated, self.has_sum) = (summed, summed > 0);
        self.news.extend([Topic::Places, Topic::NextRound]);
        if self.task.has_ended(self.basis.model.version) {
            self.phase = Phase::TaskEnded;
        } else {
            self.next_lobby(None, false);
        }
    }

    /// Opens a lobby for the round's next cohort, unless it is full or `overdue`.
    fn next_lobby(&mut self, began: Option<Duration>, overdue: bool) {
        let round = &self.task.round;
        if overdue || self.seated >= round.clients {
            self.admission.requeue();
            self.phase = Phase::Summing;
            return;
        }
        self.admission.set_seated(self.seated);
        self.phase = Phase::Gathering(Gathering {
            lobby: Lobby::new(
                CohortId::random(&mut self.rng),
                self.basis.model.version,
                round.next_cohort(self.seated),
            ),
            present: 0,
            full_since: None,
            began,
            overdue,
        });
    }

    fn drop_placeless(&mut self) {
        if let Phase::Gathering(gathering) = &mut self.phase {
            gathering.lobby.retain(|ticket| self.admission.has_place(ticket));
        }
    }

    /// Admits clients and seals the lobby. Returns why, if the round has just become overdue.
    fn gather(&mut self, now: Duration) -> Option<String> {
        let Phase::Gathering(gathering) = &mut self.phase else { return None };
        let round = &self.task.round;
        let present = gathering.lobby.count_present(now);
        if present != gathering.present && gathering.lobby.needed <= LIVELY_LOBBY {
            self.news.insert(Topic::Cohort(gathering.lobby.id));
        }
        if self.admission.fill(now) {
            self.news.insert(Topic::Places);
        }
        gathering.present = present;
        let is_busy = self.admission.placed() > 0 || self.seated > 0;
        gathering.began = is_busy.then(|| gathering.began.unwrap_or(now));
        gathering.full_since =
            (present >= gathering.lobby.needed).then(|| gathering.full_since.unwrap_or(now));

        let was_overdue = gathering.overdue;
        gathering.overdue = gathering.began.is_some_and(|began| now >= began + round.deadline);
        // Only the round's last cohort waits for a client that is owed a seat.
        let is_last = self.seated + gathering.lobby.needed >= round.clients;
        let waited = |since| {
            !is_last || now >= since + round.step_timeout || !self.admission.owed_one_is_training()
        };
        if gathering.full_since.is_some_and(waited)
            || (gathering.overdue && present >= round.min_clients)
        {
            self.seal(now);
        } else if gathering.overdue && self.seated > 0 {
            self.news.insert(Topic::Cohort(gathering.lobby.id));
            self.next_lobby(None, true);
        } else if gathering.overdue && !was_overdue {
            let needed = round.min_clients;
            return Some(format!(
                "only {present} clients had joined at the deadline, and {needed} are needed"
            ));
        }
        None
    }

    fn seal(&mut self, now: Duration) {
        let Phase::Gathering(gathering) = std::mem::replace(&mut self.phase, Phase::Summing) else {
            unreachable!("only a gathering round seals");
        };
        let Gathering { mut lobby, began, overdue, .. } = gathering;
        let mut clients = lobby.present(now);
        clients.sort_by_key(|(ticket, _)| !self.admission.is_owed(ticket));
        clients.truncate(lobby.needed as usize);
        let seated: HashSet<Ticket> = clients.iter().map(|(ticket, _)| *ticket).collect();
        lobby.retain(|ticket| seated.contains(ticket));
        seated.iter().for_each(|ticket| self.admission.remove(ticket));

        let (task, Basis { model, scale }) = (&self.task, self.basis);
        let size = clients.len() as u32;
        let encoding = scale.encoding(&self.shape, task.compression, lobby.id, size);
        let subject = encoding.subject(&task.name, model.version, model.graph, model.weights);
        let terms = Terms { cohort: lobby.id, subject, layout: encoding.layout() };
        let sizing = task.sizing(size).expect("a valid task has a graph for each size");
        let timeouts = Timeouts {
            silence: task.round.step_timeout,
            step: task.round.deadline.max(task.round.step_timeout),
        };
        let cohort = Cohort::seal(&terms, sizing, clients, timeouts, now, &mut self.rng);
        self.news.insert(Topic::Cohort(lobby.id));
        self.cohorts.add(lobby, cohort, encoding);
        self.seated += size;
        self.next_lobby(began.or(Some(now)), overdue);
    }
}
