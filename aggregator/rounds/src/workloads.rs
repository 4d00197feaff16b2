//! Gathers the clients that score a version or report in a window, as a state machine without I/O.
//! Each version has a workload, which opens and seals one cohort after another whatever the rounds
//! are doing. For statistics, a window takes the place of the version.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use covey_shared::evaluation::Scoring;
use covey_shared::policy::CohortSizes;
use covey_shared::secagg::{Advert, Step};
use covey_shared::task::Task;
use covey_shared::wire::{Plan, Reply};
use covey_shared::{Code, CohortId, Digest, ModelInfo, Refusal, Ticket};
use rand::rngs::StdRng;

use super::open_cohort::OpenCohort;
use super::sealed_cohorts::SealedCohorts;
use super::{
    CohortSpec, EvaluationSpec, MAX_LIVE_COUNT, Member, Purpose, Response, Topic, hold_time,
    unknown_cohort,
};
use crate::record::ClientCounts;
use crate::statistics::StatisticsJob;

/// Past either, a client is told to come back.
const MOST_PLACES: usize = 100_000;
const MOST_VERSIONS: usize = 64;

/// The names under which a client counts once for a version.
#[derive(Clone, Copy)]
pub struct Who {
    pub dedup_tag: Digest,
    pub subject: Option<Digest>,
}

impl Who {
    pub fn names(self) -> impl Iterator<Item = Digest> {
        [self.dedup_tag].into_iter().chain(self.subject)
    }
}

struct Place {
    version: u32,
    /// It named no version.
    follows: bool,
    who: Option<Who>,
    /// The store has said that it has not counted, and is a member of no running cohort.
    is_cleared: bool,
    heard: Duration,
}

/// What the members of a cohort are to sum.
pub enum Workload {
    Scores(ModelInfo, Scoring),
    Report(Arc<StatisticsJob>),
}

struct OpenWorkload {
    workload: Workload,
    cohort: OpenCohort,
    present: u32,
    /// Since when somebody has waited in the open cohort.
    began: Option<Duration>,
}

/// The version of the clients that name none. It stays while they gather, so that they meet.
struct Followed {
    version: u32,
    since: Duration,
    by: HashSet<Ticket>,
}

pub struct Workloads {
    task: Arc<Task>,
    places: HashMap<Ticket, Place>,
    /// Of the clients that have places, or are members of cohorts that the store does not know yet.
    names: HashSet<Digest>,
    open: HashMap<u32, OpenWorkload>,
    followed: Option<Followed>,
    published: Option<u32>,
    sealed_cohorts: SealedCohorts,
    sealed: VecDeque<CohortSpec>,
    next_sweep: Duration,
    wake_ups: HashSet<Topic>,
    /// Draws cohorts' ids, so it must be seeded by the system.
    rng: StdRng,
}

impl Workloads {
    pub fn new(task: Arc<Task>, rng: StdRng) -> Self {
        let (places, names, open, followed, sealed_cohorts, sealed, next_sweep, wake_ups) =
            Default::default();
        Self {
            task,
            published: None,
            places,
            names,
            open,
            followed,
            sealed_cohorts,
            sealed,
            next_sweep,
            wake_ups,
            rng,
        }
    }

    pub fn knows(&self, ticket: &Ticket) -> bool {
        self.places.contains_key(ticket) || self.sealed_cohorts.of(ticket).is_some()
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
        self.sealed_cohorts.refuse_spent(ticket)?;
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

    /// `None` until the version's cohort is open.
    pub fn plan(&self, version: u32) -> Option<Plan> {
        let Workload::Scores(model, scoring) = self.open.get(&version)?.workload else {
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

    /// Opens the version's cohort, if there is room for it.
    pub fn open(&mut self, version: u32, workload: Workload) {
        if self.open.len() < MOST_VERSIONS && !self.open.contains_key(&version) {
            let cohort = self.new_cohort();
            self.open.insert(version, OpenWorkload { workload, cohort, present: 0, began: None });
        }
    }

    fn new_cohort(&mut self) -> OpenCohort {
        OpenCohort::new(CohortId::random(&mut self.rng), self.task.evaluation_sizes().most)
    }

    /// Reserves the client's names, and gives those that it holds. `None` if another has one.
    /// The store must be asked after this, so that each member shows either here or there.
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
        let open = self.open.get_mut(&version);
        for cohort in
            self.sealed_cohorts.of(ticket).into_iter().chain(open.as_ref().map(|open| &open.cohort))
        {
            if let Some(position) = cohort.rejoin(ticket, version, advert) {
                return Ok(cohort.joined(position?));
            }
        }
        let Some((place, open)) = place.filter(|place| place.is_cleared).zip(open) else {
            return Err(Code::Late.because("this client has lost its place, or has none"));
        };
        place.heard = now;
        let position = open.cohort.join(*ticket, version, *advert, now)?;
        let joined = open.cohort.joined(position);
        if position >= open.cohort.needed {
            self.seal(version, now);
        }
        Ok(joined)
    }

    /// Whether that cohort is still with the host: open, or sealed and on its way to a node.
    pub fn has_open_cohort(&self, id: CohortId) -> bool {
        self.open.values().any(|open| open.cohort.id == id)
            || self.sealed_cohorts.unplaced(id).is_some()
    }

    pub fn open_cohort(&mut self, id: CohortId) -> Option<&mut OpenCohort> {
        self.open.values_mut().map(|open| &mut open.cohort).find(|cohort| cohort.id == id)
    }

    /// `UnknownCohort` once the cohort is with a node.
    pub fn poll(
        &mut self,
        id: CohortId,
        ticket: &Ticket,
        step: Step,
        now: Duration,
    ) -> Result<Response, Refusal> {
        let open = self.open.values().find(|open| open.cohort.id == id);
        let cohort = open.map(|open| &open.cohort).or(self.sealed_cohorts.unplaced(id));
        let cohort = cohort.ok_or_else(unknown_cohort)?;
        let response = cohort.poll(ticket, step, open.map(|open| open.present))?;
        self.places.entry(*ticket).and_modify(|place| place.heard = now);
        Ok(response)
    }

    /// Gives the cohort of which the client is a member, which must be told too.
    pub fn leave(&mut self, ticket: &Ticket) -> Option<CohortId> {
        if let Some(place) = self.take_place(ticket) {
            for name in place.who.into_iter().flat_map(Who::names) {
                self.names.remove(&name);
            }
            if let Some(OpenWorkload { cohort, .. }) = self.open.get_mut(&place.version)
                && cohort.contains(ticket)
            {
                cohort.retain(|other, _| other != ticket);
                self.wake_ups.extend(
                    (cohort.needed <= MAX_LIVE_COUNT).then_some(Topic::OpenCohort(cohort.id)),
                );
            }
        }
        self.sealed_cohorts.of(ticket).map(|cohort| cohort.id)
    }

    fn take_place(&mut self, ticket: &Ticket) -> Option<Place> {
        if let Some(followed) = &mut self.followed {
            followed.by.remove(ticket);
        }
        self.places.remove(ticket)
    }

    /// Notes that the store has the cohort, and so answers for its members.
    pub fn placed(&mut self, spec: &CohortSpec) {
        self.sealed_cohorts.place(spec.id);
        self.wake_ups.insert(Topic::OpenCohort(spec.id));
        for name in spec.members.iter().flat_map(Member::names) {
            self.names.remove(&name);
        }
    }

    /// Lets go of the cohorts that no longer run.
    pub fn settle(&mut self, is_running: impl Fn(CohortId) -> bool) {
        for id in self.sealed_cohorts.running().into_iter().filter(|&id| !is_running(id)) {
            self.sealed_cohorts.settle(id);
        }
        self.sealed_cohorts.forget_old();
    }

    pub fn client_counts(&self) -> ClientCounts {
        let joined = self.open.values().map(|open| open.present).sum();
        ClientCounts { queued: 0, admitted: self.places.len(), joined, diverged: 0 }
    }

    pub fn take_wake_ups(&mut self) -> HashSet<Topic> {
        std::mem::take(&mut self.wake_ups)
    }

    /// When [`Self::advance`] next has work, unless a request comes first.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let began = self.open.values().filter_map(|open| open.began);
        let ends = began.map(|began| began + self.task.round.deadline).filter(|&end| end > now);
        ends.chain((!self.open.is_empty() || !self.places.is_empty()).then_some(self.next_sweep))
            .min()
    }

    /// Does what is due, and gives the cohorts that have sealed. `latest` may be the open window.
    pub fn advance(&mut self, latest: u32, now: Duration) -> VecDeque<CohortSpec> {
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
        let Some(open) = self.open.get_mut(&version) else { return };
        let present = open.cohort.count_present(now);
        if std::mem::replace(&mut open.present, present) != present && most <= MAX_LIVE_COUNT {
            self.wake_ups.insert(Topic::OpenCohort(open.cohort.id));
        }
        open.began = (open.cohort.len() > 0).then(|| open.began.unwrap_or(now));
        let is_overdue = open.began.is_some_and(|began| now >= began + self.task.round.deadline);
        if matches!(open.workload, Workload::Report(_)) && version != current {
            self.close(version, present >= least, now);
        } else if present >= if is_overdue { least } else { most } {
            self.seal(version, now);
        } else if is_overdue && version != current {
            let waiting: HashSet<Ticket> = open.cohort.tickets().copied().collect();
            self.dismiss(|ticket, place| place.follows && waiting.contains(ticket));
        }
    }

    /// Ends a window. Those who get into no cohort check in again, for the next.
    fn close(&mut self, window: u32, has_enough: bool, now: Duration) {
        if has_enough {
            self.seal(window, now);
        }
        self.dismiss(|_, place| place.version == window);
        self.wake_ups.extend(self.open.remove(&window).map(|old| Topic::OpenCohort(old.cohort.id)));
    }

    fn seal(&mut self, version: u32, now: Duration) {
        let next = self.new_cohort();
        let open = self.open.get_mut(&version).expect("only an open cohort seals");
        let mut cohort = std::mem::replace(&mut open.cohort, next);
        (open.present, open.began) = (0, None);
        let mut clients = cohort.present(now);
        clients.truncate(cohort.needed as usize);
        let purpose = match &open.workload {
            &Workload::Scores(model, scoring) => Purpose::Evaluate(EvaluationSpec {
                version,
                scoring,
                binding: scoring.binding(&self.task.name, &model, &self.task.train),
                secure: self.task.secure,
            }),
            Workload::Report(job) => {
                Purpose::Report(job.spec(version, cohort.id, clients.len() as u32))
            }
        };
        let member = |(ticket, _, advert): (Ticket, _, _)| {
            let who = self.take_place(&ticket).and_then(|place| place.who);
            let (dedup_tag, subject) =
                (who.map(|who| who.dedup_tag), who.and_then(|who| who.subject));
            Member { receipt: ticket.receipt(), advert, subject, dedup_tag }
        };
        let members = clients.into_iter().map(member).collect();
        cohort.retain(|ticket, _| !self.places.contains_key(ticket));
        let spec = CohortSpec { id: cohort.id, purpose, window: None, members };
        self.sealed_cohorts.add(cohort, &spec);
        self.sealed.push_back(spec);
    }
}
