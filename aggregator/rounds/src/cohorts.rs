//! The host's table of a task's cohorts, whatever their work. A cohort is open, then sealed, then
//! placed with a node. Its members are remembered for a while after it ends, to answer retries.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use covey_shared::secagg::Advert;
use covey_shared::wire::Reply;
use covey_shared::{Code, CohortId, Refusal, Ticket};
use rand::rngs::StdRng;

use crate::call::Topic;
use crate::event::Event;
use crate::open_cohort::OpenCohort;
use crate::spec::CohortSpec;

/// In a cohort up to this size, waiting clients hear of arrivals before their polls run out.
const MAX_LIVE_COUNT: u32 = 64;
const KEPT_COHORTS: usize = 4;

pub struct Cohorts {
    all: HashMap<CohortId, OpenCohort>,
    /// Those that are open, or sealed and not in the store yet.
    with_host: HashSet<CohortId>,
    /// Those that some node is running, as far as this one has heard.
    pub running: Vec<CohortId>,
    /// Of the sealed cohorts.
    members: HashMap<Ticket, CohortId>,
    pub events: VecDeque<Event>,
    /// The topics on which a held call may have a new answer.
    pub wake_ups: HashSet<Topic>,
    /// Draws cohorts' ids, so it must be seeded by the system.
    rng: StdRng,
}

impl Cohorts {
    pub fn new(rng: StdRng) -> Self {
        let (all, with_host, running, members, events, wake_ups) = Default::default();
        Self { all, with_host, running, members, events, wake_ups, rng }
    }

    /// Opens a cohort that seals with so many members.
    pub fn open(&mut self, needed: u32) -> CohortId {
        let id = CohortId::random(&mut self.rng);
        self.all.insert(id, OpenCohort::new(id, needed));
        self.with_host.insert(id);
        id
    }

    /// For whoever opened the cohort, and has not sealed or discarded it.
    pub fn get(&mut self, id: CohortId) -> &mut OpenCohort {
        self.all.get_mut(&id).expect("an open cohort is in the table")
    }

    /// How many clients an open cohort had when they were last counted.
    pub fn present(&self, id: CohortId) -> u32 {
        self.all[&id].present
    }

    pub fn is_with_host(&self, id: CohortId) -> bool {
        self.with_host.contains(&id)
    }

    pub fn with_host(&mut self, id: CohortId) -> Option<&mut OpenCohort> {
        self.is_with_host(id).then(|| self.get(id))
    }

    /// Counts an open cohort's clients anew.
    pub fn count_present(&mut self, id: CohortId, now: Duration) -> u32 {
        let cohort = self.get(id);
        let present = cohort.count_present(now);
        let is_news = std::mem::replace(&mut cohort.present, present) != present
            && cohort.needed <= MAX_LIVE_COUNT;
        self.wake_ups.extend(is_news.then_some(Topic::Cohort(id)));
        present
    }

    /// Sends clients away from an open cohort. `keep` is given each one's ticket and version.
    pub fn retain(&mut self, id: CohortId, keep: impl Fn(&Ticket, u32) -> bool) {
        let has_shrunk = self.get(id).retain(keep);
        self.wake_ups.extend(has_shrunk.then_some(Topic::Cohort(id)));
    }

    /// Takes one client out of an open cohort. The others of a large one are not woken for it.
    pub fn remove(&mut self, id: CohortId, ticket: &Ticket) {
        let cohort = self.get(id);
        let is_news = cohort.remove(ticket) && cohort.needed <= MAX_LIVE_COUNT;
        self.wake_ups.extend(is_news.then_some(Topic::Cohort(id)));
    }

    pub fn discard(&mut self, id: CohortId) {
        self.all.remove(&id);
        self.release(id);
    }

    /// The spec's members must be those that [`OpenCohort::choose`] gave.
    pub fn seal(&mut self, spec: CohortSpec) {
        self.members.extend(self.all[&spec.id].tickets().map(|ticket| (*ticket, spec.id)));
        self.events.push_back(Event::Sealed(Box::new(spec)));
    }

    /// Notes that a sealed cohort is in the store, so that its members can go on to its node.
    pub fn place(&mut self, id: CohortId) {
        self.running.push(id);
        self.release(id);
    }

    fn release(&mut self, id: CohortId) {
        self.with_host.remove(&id);
        self.wake_ups.insert(Topic::Cohort(id));
    }

    /// Forgets all but the last few of these ended cohorts.
    pub fn forget_old(&mut self, ended: &mut Vec<CohortId>) {
        for old in ended.drain(..ended.len().saturating_sub(KEPT_COHORTS)) {
            for ticket in self.all.remove(&old).iter().flat_map(OpenCohort::tickets) {
                self.members.remove(ticket);
            }
        }
    }

    /// The sealed cohort of which that ticket is a member.
    pub fn of(&self, ticket: &Ticket) -> Option<CohortId> {
        self.members.get(ticket).copied()
    }

    pub fn refuse_spent(&self, ticket: &Ticket) -> Result<(), Refusal> {
        let spent = "this ticket has had its cohort; each one needs a new ticket";
        self.of(ticket).map_or(Ok(()), |_| Err(Code::Conflict.because(spent)))
    }

    /// The answer for a client that has joined before: a sealed cohort, or the `open` one.
    pub fn rejoin(
        &self,
        open: Option<CohortId>,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
    ) -> Option<Result<Reply, Refusal>> {
        self.all.get(&self.of(ticket).or(open)?)?.rejoin(ticket, version, advert)
    }
}
