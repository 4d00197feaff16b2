//! What the host remembers of the cohorts that it has sealed: who their members are, and which of
//! them the round still waits for.

use std::collections::{HashMap, HashSet, VecDeque};

use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};

use super::CohortSpec;
use super::open_cohort::OpenCohort;

/// Settled cohorts are remembered to answer retries: those of the open round, and this many more.
const KEPT_COHORTS: usize = 4;

#[derive(Default)]
struct Unsettled {
    is_placed: bool,
    subjects: HashSet<Digest>,
}

#[derive(Default)]
pub struct SealedCohorts {
    cohorts: HashMap<CohortId, OpenCohort>,
    members: HashMap<Ticket, CohortId>,
    unsettled: HashMap<CohortId, Unsettled>,
    settled: VecDeque<CohortId>,
    settlements: u64,
}

impl SealedCohorts {
    pub fn resume(open: impl Iterator<Item = CohortId>) -> Self {
        let placed = |id| (id, Unsettled { is_placed: true, ..Unsettled::default() });
        Self { unsettled: open.map(placed).collect(), ..Self::default() }
    }

    pub fn add(&mut self, cohort: OpenCohort, spec: &CohortSpec) {
        self.members.extend(cohort.tickets().map(|ticket| (*ticket, cohort.id)));
        let subjects = spec.members.iter().filter_map(|member| member.subject).collect();
        self.unsettled.insert(cohort.id, Unsettled { is_placed: false, subjects });
        self.cohorts.insert(cohort.id, cohort);
    }

    /// The cohort of which that ticket is a member.
    pub fn of(&self, ticket: &Ticket) -> Option<&OpenCohort> {
        self.cohorts.get(self.members.get(ticket)?)
    }

    pub fn refuse_spent(&self, ticket: &Ticket) -> Result<(), Refusal> {
        let spent = "this ticket has had its cohort; each one needs a new ticket";
        self.of(ticket).map_or(Ok(()), |_| Err(Code::Conflict.because(spent)))
    }

    /// A cohort that has sealed, but is not in the store yet.
    pub fn unplaced(&self, id: CohortId) -> Option<&OpenCohort> {
        self.unsettled.get(&id).filter(|cohort| !cohort.is_placed).and(self.cohorts.get(&id))
    }

    pub fn place(&mut self, id: CohortId) {
        if let Some(cohort) = self.unsettled.get_mut(&id) {
            cohort.is_placed = true;
        }
    }

    pub fn running(&self) -> Vec<CohortId> {
        self.unsettled.iter().filter(|(_, cohort)| cohort.is_placed).map(|(&id, _)| id).collect()
    }

    pub fn are_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Once a cohort is settled, only the store knows what became of its subjects.
    pub fn has_subject(&self, subject: &Digest) -> bool {
        self.unsettled.values().any(|cohort| cohort.subjects.contains(subject))
    }

    pub fn settlements(&self) -> u64 {
        self.settlements
    }

    pub fn settle(&mut self, id: CohortId) {
        self.unsettled.remove(&id);
        self.settled.push_back(id);
        self.settlements += 1;
    }

    pub fn forget_old(&mut self) {
        for old in self.settled.drain(..self.settled.len().saturating_sub(KEPT_COHORTS)) {
            for ticket in self.cohorts.remove(&old).iter().flat_map(OpenCohort::tickets) {
                self.members.remove(ticket);
            }
        }
    }
}
