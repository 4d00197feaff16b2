//! The rounds of one task, as a state machine without I/O. It takes requests and the time, and
//! gives replies, a deadline, and the events that need storage or heavy work.

mod admission;
mod lobby;
mod requests;
#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::secagg::server::{Cohort, Timeouts};
use covey_shared::secagg::{Recovery, Sizing, Terms};
use covey_shared::task::{Round, Task};
use covey_shared::wire::ModelInfo;
use covey_shared::{CohortId, Digest, Ticket};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
pub use requests::Response;

use self::admission::Admission;
use self::lobby::Lobby;

/// Under the idle time-outs of common proxies.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// Ended cohorts stay in memory to answer retries. The outcome of an older one is in the database.
const KEPT_COHORTS: usize = 4;
/// In a cohort up to this size, waiting clients hear of each arrival at once.
const LIVELY_LOBBY: u32 = 64;

/// How long a request is held before it is answered with "ask again".
pub fn hold_time(round: &Round) -> Duration {
    (round.step_timeout / 2).min(LONGEST_HOLD)
}

/// A committed version, and the encoding for the round that trains on it.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub version: u32,
    pub weights: Digest,
    pub encoding: Encoding,
}

pub fn model_info(task: &Task, graph: Digest, head: Head) -> ModelInfo {
    let data = Digest::of(&task.data.to_json());
    ModelInfo { version: head.version, graph, weights: head.weights, data }
}

/// A cohort whose sum is ready to unmask.
pub struct Summed {
    pub cohort: CohortId,
    pub sizing: Sizing,
    pub recovery: Recovery,
    /// Of the clients whose updates are in the sum.
    pub receipts: Vec<Digest>,
}

pub enum Event {
    /// The deadline passed with too few clients. The round stays open, and seals when it has them.
    Overdue { cause: String },
    /// To be followed by [`Rounds::finish`].
    Ended(Result<Box<Summed>, String>),
}

/// A round that is admitting clients.
struct Gathering {
    lobby: Lobby,
    /// The deadline runs while somebody has a place.
    began: Option<Duration>,
    full_since: Option<Duration>,
    overdue: bool,
    present: u32,
}

struct Sealed {
    lobby: Lobby,
    cohort: Cohort,
    encoding: Encoding,
    /// The version that it made, or why it made none.
    ending: Option<Result<u32, String>>,
}

pub struct Rounds {
    task: Arc<Task>,
    graph: Digest,
    head: Head,
    admission: Admission,
    /// `None` while the newest sealed cohort runs, and once the task has ended.
    gathering: Option<Gathering>,
    sealed: VecDeque<Sealed>,
    revision: u64,
}

impl Rounds {
    pub fn new(task: Arc<Task>, graph: Digest, head: Head) -> Self {
        let admission = Admission::new(&task.round);
        let mut rounds = Self {
            task,
            graph,
            head,
            admission,
            gathering: None,
            sealed: VecDeque::new(),
            revision: 0,
        };
        rounds.open();
        rounds
    }

    pub fn head(&self) -> Head {
        self.head
    }

    fn has_ended(&self) -> bool {
        self.task.has_ended(self.head.version)
    }

    /// Changes whenever a held request may have a new answer.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// When [`Self::advance`] next has work, unless a request comes first.
    pub fn deadline(&self) -> Option<Duration> {
        let round = &self.task.round;
        let gathering = self.gathering.iter().flat_map(|gathering| {
            let deadline =
                gathering.began.filter(|_| !gathering.overdue).map(|began| began + round.deadline);
            deadline.into_iter().chain(gathering.full_since.map(|since| since + round.step_timeout))
        });
        let step = self.sealed.back().and_then(|sealed| sealed.cohort.deadline());
        gathering.chain(step).chain(self.admission.next_sweep()).min()
    }

    /// Does what is due. Call it after requests and at each deadline.
    pub fn advance(&mut self, now: Duration) -> Option<Event> {
        if self.admission.sweep(now) {
            self.drop_placeless();
        }
        if self.gathering.is_some() {
            return self.gather(now);
        }
        let Sealed { lobby, cohort, .. } = self.sealed.back_mut()?;
        let step = cohort.step();
        let ending = cohort.advance(now);
        self.revision += u64::from(cohort.step() != step);
        let summed = |recovery| {
            let receipts = cohort.survivors().map(Ticket::receipt).collect();
            Box::new(Summed { cohort: lobby.id, sizing: cohort.sizing(), recovery, receipts })
        };
        Some(Event::Ended(ending?.map(summed).map_err(|abort| abort.to_string())))
    }

    /// Tells the ended cohort's clients how it went, and opens the next round on `head`.
    pub fn finish(&mut self, result: Result<(), String>, head: Head) {
        if let Some(sealed) = self.sealed.back_mut() {
            sealed.ending = Some(result.map(|()| sealed.lobby.version + 1));
        }
        self.head = head;
        self.open();
    }

    fn open(&mut self) {
        let lobby = Lobby::new(CohortId::random(&mut UnwrapErr(SysRng)), self.head.version);
        let gathering =
            Gathering { lobby, began: None, full_since: None, overdue: false, present: 0 };
        self.gathering = (!self.has_ended()).then_some(gathering);
        self.revision += 1;
    }

    fn drop_placeless(&mut self) {
        if let Some(gathering) = &mut self.gathering {
            gathering.lobby.retain(|ticket| self.admission.has_place(ticket));
        }
    }

    fn gather(&mut self, now: Duration) -> Option<Event> {
        let (round, gathering) = (&self.task.round, self.gathering.as_mut()?);
        let present = gathering.lobby.count_present(now);
        let arrivals = present != gathering.present && round.clients <= LIVELY_LOBBY;
        self.revision += u64::from(self.admission.fill(now) || arrivals);
        gathering.present = present;
        gathering.began = (self.admission.placed() > 0).then(|| gathering.began.unwrap_or(now));
        gathering.full_since =
            (present >= round.clients).then(|| gathering.full_since.unwrap_or(now));

        let was_overdue = gathering.overdue;
        gathering.overdue = gathering.began.is_some_and(|began| now >= began + round.deadline);
        let waited =
            |since| now >= since + round.step_timeout || !self.admission.owed_one_is_training();
        if gathering.full_since.is_some_and(waited)
            || (gathering.overdue && present >= round.min_clients)
        {
            self.seal(now);
            return None;
        }
        let needed = round.min_clients;
        let cause = || {
            format!("only {present} clients had joined at the deadline, and {needed} are needed")
        };
        (gathering.overdue && !was_overdue).then(|| Event::Overdue { cause: cause() })
    }

    fn seal(&mut self, now: Duration) {
        let Some(Gathering { mut lobby, .. }) = self.gathering.take() else { return };
        let mut clients = lobby.present(now);
        clients.sort_by_key(|(ticket, _)| !self.admission.is_owed(ticket));
        clients.truncate(self.task.round.clients as usize);
        let seated: HashSet<Ticket> = clients.iter().map(|(ticket, _)| *ticket).collect();
        lobby.retain(|ticket| seated.contains(ticket));
        seated.iter().for_each(|ticket| self.admission.remove(ticket));
        self.admission.requeue();

        let Head { version, weights, encoding } = self.head;
        let subject = encoding.subject(&self.task.name, version, self.graph, weights);
        let terms = Terms { cohort: lobby.id, subject, layout: encoding.layout() };
        let sizing =
            self.task.sizing(clients.len() as u32).expect("a valid task has a graph for each size");
        let timeouts = Timeouts {
            silence: self.task.round.step_timeout,
            step: self.task.round.deadline.max(self.task.round.step_timeout),
        };
        let cohort = Cohort::seal(&terms, sizing, clients, timeouts, now, &mut UnwrapErr(SysRng));
        if self.sealed.len() == KEPT_COHORTS {
            self.sealed.pop_front();
        }
        self.sealed.push_back(Sealed { lobby, cohort, encoding, ending: None });
        self.revision += 1;
    }
}
