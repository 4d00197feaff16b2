//! Gathers the clients that score a version or report in a window, as a state machine without I/O.
//! Each version has a sitting, whose lobby seals one cohort after another whatever the rounds are
//! doing. For statistics, a window takes the place of the version.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use covey_shared::evaluation::Scoring;
use covey_shared::policy::CohortSizes;
use covey_shared::secagg::{Advert, Step};
use covey_shared::task::Task;
use covey_shared::wire::{ModelInfo, Plan, Reply};
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};
use rand::rngs::StdRng;

use super::lobby::Lobby;
use super::seats::Seats;
use super::{
    Charter, Exam, LIVELY_LOBBY, Member, Purpose, Response, Topic, hold_time, unknown_cohort,
};
use crate::record::Crowd;
use crate::statistics::StatisticsJob;

/// Past either, a client is told to come back.
const MOST_PLACES: usize = 100_000;
const MOST_VERSIONS: usize = 64;

/// The names under which a client counts once for a version.
#[derive(Clone, Copy)]
pub struct Who {
    pub mark: Digest,
    pub subject: Option<Digest>,
}

impl Who {
    pub fn names(self) -> impl Iterator<Item = Digest> {
        [self.mark].into_iter().chain(self.subject)
    }
}

struct Place {
    version: u32,
    /// It named no version.
    follows: bool,
    who: Option<Who>,
    /// The store has said that it has not counted, and sits in no running cohort.
    is_cleared: bool,
    heard: Duration,
}

/// What the clients of a lobby are to sum.
pub enum Matter {
    Scores(ModelInfo, Scoring),
    Report(Arc<StatisticsJob>),
}

struct Sitting {
    matter: Matter,
    lobby: Lobby,
    present: u32,
    /// Since when somebody has waited in the lobby.
    began: Option<Duration>,
}

/// The version of the clients that name none. It stays while they gather, so that they meet.
struct Followed {
    version: u32,
    since: Duration,
    by: HashSet<Ticket>,
}

pub struct Sittings {
    task: Arc<Task>,
    places: HashMap<Ticket, Place>,
    /// Of the clients that have places, or seats of which the store does not know yet.
    names: HashSet<Digest>,
    open: HashMap<u32, Sitting>,
    followed: Option<Followed>,
    published: Option<u32>,
    seats: Seats,
    sealed: VecDeque<Charter>,
    next_sweep: Duration,
    news: HashSet<Topic>,
    /// Draws cohorts' ids, so it must be seeded by the system.
    rng: StdRng,
}

impl Sittings {
    pub fn new(task: Arc<Task>, rng: StdRng) -> Self {
        let (places, names, open, followed, seats, sealed, next_sweep, news) = Default::default();
        Self {
            task,
            published: None,
            places,
            names,
            open,
            followed,
            seats,
            sealed,
            next_sweep,
            news,
            rng,
        }
    }

    pub fn knows(&self, ticket: &Ticket) -> bool {
        self.places.contains_key(ticket) || self.seats.of(ticket).is_some()
    }

    /// Gives the client a place, or keeps the one that it has, and says for which version.
    /// `None` if there is no room.
    pub fn admit(
        &mut self,
        ticket: &Ticket,
        wanted: Option<u32>,
        latest: u32,
        now: Duration,
    ) -> Result<Option<u32>, Refusal> {
        self.seats.refuse_spent(ticket)?;
        if let Some(place) = self.places.get_mut(ticket) {
            place.heard = now;
            return Ok(Some(place.version));
        }
        if self.places.len() >= MOST_PLACES {
            return Ok(None);
        }
        let version = wanted.unwrap_or_else(|| {
            let deadline = self.task.round.deadline;
            self.followed.take_if(|old| old.by.is_empty() || now >= old.since + deadline);
            let fresh = Followed {
                version: self.published.unwrap_or(latest),
                since: now,
                by: HashSet::new(),
            };
            let followed = self.followed.get_or_insert(fresh);
            followed.by.insert(*ticket);
            followed.version
        });
        let follows = wanted.is_none();
        self.places
            .insert(*ticket, Place { version, follows, who: None, is_cleared: false, heard: now });
        Ok(Some(version))
    }

    /// The next client that names no version gets the current one.
    pub fn stop_following(&mut self) {
        self.followed = None;
    }

    pub fn note_published(&mut self, published: Option<u32>) {
        if std::mem::replace(&mut self.published, published) != published {
            self.stop_following();
        }
    }

    /// `None` until the version's lobby is open.
    pub fn plan(&self, version: u32) -> Option<Plan> {
        let Matter::Scores(model, scoring) = self.open.get(&version)?.matter else {
            return None;
        };
        Some(Plan {
            model,
            training: self.task.train.clone(),
            max_weight: None,
            heartbeat: self.task.round.step_timeout / 3,
            privacy: None,
            scoring: Some(scoring),
            sizes: Some(self.task.evaluation_sizes()),
        })
    }

    /// Opens the version's lobby, if there is room for it.
    pub fn open(&mut self, version: u32, matter: Matter) {
        if self.open.len() < MOST_VERSIONS && !self.open.contains_key(&version) {
            let lobby = self.new_lobby();
            self.open.insert(version, Sitting { matter, lobby, present: 0, began: None });
        }
    }

    fn new_lobby(&mut self) -> Lobby {
        Lobby::new(CohortId::random(&mut self.rng), self.task.evaluation_sizes().most)
    }

    /// Reserves the client's names, and gives those that it holds. `None` if another has one.
    /// The store must be asked after this, so that each seat shows either here or there.
    pub fn reserve(&mut self, ticket: &Ticket, who: Who) -> Option<Who> {
        let place = self.places.get_mut(ticket)?;
        if place.who.is_none() && !who.names().any(|name| self.names.contains(&name)) {
            self.names.extend(who.names());
            place.who = Some(who);
        }
        place.who
    }

    pub fn is_cleared(&self, ticket: &Ticket) -> bool {
        self.places.get(ticket).is_some_and(|place| place.is_cleared)
    }

    pub fn clear(&mut self, ticket: &Ticket) {
        if let Some(place) = self.places.get_mut(ticket) {
            place.is_cleared = place.who.is_some();
        }
    }

    pub fn advertise(
        &mut self,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
        now: Duration,
    ) -> Result<Reply, Refusal> {
        let place = self.places.get_mut(ticket).filter(|place| place.version == version);
        let sitting = self.open.get_mut(&version);
        for lobby in
            self.seats.of(ticket).into_iter().chain(sitting.as_ref().map(|open| &open.lobby))
        {
            if let Some(position) = lobby.rejoin(ticket, version, advert) {
                return Ok(lobby.joined(position?));
            }
        }
        let Some((place, sitting)) = place.filter(|place| place.is_cleared).zip(sitting) else {
            return Err(Code::Late.because("this client has lost its place, or has none"));
        };
        place.heard = now;
        let position = sitting.lobby.join(*ticket, version, *advert, now)?;
        let joined = sitting.lobby.joined(position);
        if position >= sitting.lobby.needed {
            self.seal(version, now);
        }
        Ok(joined)
    }

    /// Whether that cohort is still with the host: open, or sealed and on its way to a node.
    pub fn has_lobby(&self, id: CohortId) -> bool {
        self.open.values().any(|open| open.lobby.id == id) || self.seats.unplaced(id).is_some()
    }

    pub fn open_lobby(&mut self, id: CohortId) -> Option<&mut Lobby> {
        self.open.values_mut().map(|open| &mut open.lobby).find(|lobby| lobby.id == id)
    }

    /// `UnknownCohort` once the cohort is with a node.
    pub fn poll(
        &mut self,
        id: CohortId,
        ticket: &Ticket,
        step: Step,
        now: Duration,
    ) -> Result<Response, Refusal> {
        let open = self.open.values().find(|open| open.lobby.id == id);
        let lobby = open.map(|open| &open.lobby).or(self.seats.unplaced(id));
        let lobby = lobby.ok_or_else(unknown_cohort)?;
        let response = lobby.poll(ticket, step, open.map(|open| open.present))?;
        self.places.entry(*ticket).and_modify(|place| place.heard = now);
        Ok(response)
    }

    /// Gives the cohort in which the client has a seat, which must be told too.
    pub fn leave(&mut self, ticket: &Ticket) -> Option<CohortId> {
        if let Some(place) = self.take_place(ticket) {
            for name in place.who.into_iter().flat_map(Who::names) {
                self.names.remove(&name);
            }
            if let Some(Sitting { lobby, .. }) = self.open.get_mut(&place.version)
                && lobby.contains(ticket)
            {
                lobby.retain(|other, _| other != ticket);
                self.news.extend((lobby.needed <= LIVELY_LOBBY).then_some(Topic::Lobby(lobby.id)));
            }
        }
        self.seats.of(ticket).map(|lobby| lobby.id)
    }

    fn take_place(&mut self, ticket: &Ticket) -> Option<Place> {
        if let Some(followed) = &mut self.followed {
            followed.by.remove(ticket);
        }
        self.places.remove(ticket)
    }

    /// Notes that the store has the cohort, and so answers for its members.
    pub fn placed(&mut self, charter: &Charter) {
        self.seats.place(charter.id);
        self.news.insert(Topic::Lobby(charter.id));
        for name in charter.members.iter().flat_map(Member::names) {
            self.names.remove(&name);
        }
    }

    /// Lets go of the cohorts that no longer run.
    pub fn settle(&mut self, is_running: impl Fn(CohortId) -> bool) {
        for id in self.seats.running().into_iter().filter(|&id| !is_running(id)) {
            self.seats.settle(id);
        }
        self.seats.forget_old();
    }

    pub fn crowd(&self) -> Crowd {
        let joined = self.open.values().map(|open| open.present).sum();
        Crowd { queued: 0, admitted: self.places.len(), joined, diverged: 0 }
    }

    pub fn take_news(&mut self) -> HashSet<Topic> {
        std::mem::take(&mut self.news)
    }

    /// When [`Self::advance`] next has work, unless a request comes first.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let began = self.open.values().filter_map(|open| open.began);
        let ends = began.map(|began| began + self.task.round.deadline).filter(|&end| end > now);
        ends.chain((!self.open.is_empty() || !self.places.is_empty()).then_some(self.next_sweep))
            .min()
    }

    /// Does what is due, and gives the cohorts that have sealed. `latest` may be the open window.
    pub fn advance(&mut self, latest: u32, now: Duration) -> VecDeque<Charter> {
        if now >= self.next_sweep {
            self.sweep(now);
        }
        for version in Vec::from_iter(self.open.keys().copied()) {
            self.gather(version, self.published.unwrap_or(latest), now);
        }
        std::mem::take(&mut self.sealed)
    }

    fn sweep(&mut self, now: Duration) {
        let round = &self.task.round;
        self.next_sweep = now + round.step_timeout / 4;
        let silence = round.step_timeout + hold_time(round);
        self.dismiss(|_, place| now > place.heard + silence);
        let wanted: HashSet<u32> = self.places.values().map(|place| place.version).collect();
        self.open.retain(|version, _| wanted.contains(version));
    }

    fn dismiss(&mut self, goes: impl Fn(&Ticket, &Place) -> bool) {
        let gone = self.places.iter().filter(|(ticket, place)| goes(ticket, place));
        for ticket in Vec::from_iter(gone.map(|(ticket, _)| *ticket)) {
            self.leave(&ticket);
        }
    }

    fn gather(&mut self, version: u32, current: u32, now: Duration) {
        let CohortSizes { least, most, .. } = self.task.evaluation_sizes();
        let Some(sitting) = self.open.get_mut(&version) else { return };
        let present = sitting.lobby.count_present(now);
        if std::mem::replace(&mut sitting.present, present) != present && most <= LIVELY_LOBBY {
            self.news.insert(Topic::Lobby(sitting.lobby.id));
        }
        sitting.began = (sitting.lobby.len() > 0).then(|| sitting.began.unwrap_or(now));
        let is_overdue = sitting.began.is_some_and(|began| now >= began + self.task.round.deadline);
        if matches!(sitting.matter, Matter::Report(_)) && version != current {
            self.close(version, present >= least, now);
        } else if present >= if is_overdue { least } else { most } {
            self.seal(version, now);
        } else if is_overdue && version != current {
            let waiting: HashSet<Ticket> = sitting.lobby.tickets().copied().collect();
            self.dismiss(|ticket, place| place.follows && waiting.contains(ticket));
        }
    }

    /// Ends a window. Those who get no seat check in again, for the next.
    fn close(&mut self, window: u32, has_enough: bool, now: Duration) {
        if has_enough {
            self.seal(window, now);
        }
        self.dismiss(|_, place| place.version == window);
        self.news.extend(self.open.remove(&window).map(|old| Topic::Lobby(old.lobby.id)));
    }

    fn seal(&mut self, version: u32, now: Duration) {
        let next = self.new_lobby();
        let sitting = self.open.get_mut(&version).expect("only an open lobby seals");
        let mut lobby = std::mem::replace(&mut sitting.lobby, next);
        (sitting.present, sitting.began) = (0, None);
        let mut clients = lobby.present(now);
        clients.truncate(lobby.needed as usize);
        let purpose = match &sitting.matter {
            &Matter::Scores(model, scoring) => Purpose::Evaluate(Exam {
                version,
                scoring,
                subject: scoring.subject(&self.task.name, &model, &self.task.train),
                secure: self.task.secure,
            }),
            Matter::Report(job) => {
                Purpose::Report(job.spec(version, lobby.id, clients.len() as u32))
            }
        };
        let member = |(ticket, _, advert): (Ticket, _, _)| {
            let who = self.take_place(&ticket).and_then(|place| place.who);
            let (mark, subject) = (who.map(|who| who.mark), who.and_then(|who| who.subject));
            Member { receipt: ticket.receipt(), advert, subject, mark }
        };
        let members = clients.into_iter().map(member).collect();
        lobby.retain(|ticket, _| !self.places.contains_key(ticket));
        let charter = Charter { id: lobby.id, purpose, window: None, members };
        self.seats.add(lobby, &charter);
        self.sealed.push_back(charter);
    }
}
