//! A task's sealed cohorts: those of the open round, and a few that ended before.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::secagg::server::Cohort;
use covey_shared::secagg::{Recovery, Sizing};
use covey_shared::{CohortId, Digest, Ticket};

use super::Topic;
use super::lobby::Lobby;

/// Ended cohorts stay in memory to answer retries: those that ended last, and this many before
/// them. The outcome of an older one is in the database.
const KEPT_COHORTS: usize = 3;

/// A cohort whose sum is ready to unmask.
pub struct Summed {
    pub sizing: Sizing,
    pub encoding: Encoding,
    pub recovery: Recovery,
    /// Of the clients whose updates are in the sum.
    pub receipts: Vec<Digest>,
}

pub struct Sealed {
    pub lobby: Lobby,
    pub cohort: Cohort,
    pub encoding: Encoding,
    /// The version that it made, or why it made none.
    pub ending: Option<Result<u32, String>>,
}

#[derive(Default)]
pub struct Cohorts {
    all: HashMap<CohortId, Sealed>,
    seats: HashMap<Ticket, CohortId>,
    /// Each cohort is in one of these three, and moves on from one to the next.
    unsettled: Vec<CohortId>,
    summed: Vec<CohortId>,
    ended: VecDeque<CohortId>,
}

impl Cohorts {
    pub fn add(&mut self, lobby: Lobby, cohort: Cohort, encoding: Encoding) {
        self.seats.extend(lobby.tickets().map(|ticket| (*ticket, lobby.id)));
        self.unsettled.push(lobby.id);
        self.all.insert(lobby.id, Sealed { lobby, cohort, encoding, ending: None });
    }

    pub fn get_mut(&mut self, id: CohortId) -> Option<&mut Sealed> {
        self.all.get_mut(&id)
    }

    /// The cohort in which that ticket has a seat.
    pub fn of(&mut self, ticket: &Ticket) -> Option<&mut Sealed> {
        self.all.get_mut(self.seats.get(ticket)?)
    }

    /// Those that are running or being unmasked.
    pub fn unsettled(&self) -> &[CohortId] {
        &self.unsettled
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.unsettled.iter().filter_map(|id| self.all[id].cohort.deadline()).min()
    }

    /// Closes the steps that are due, as far as the first cohort that ends.
    pub fn advance(
        &mut self,
        now: Duration,
        news: &mut HashSet<Topic>,
    ) -> Option<(CohortId, Result<Box<Summed>, String>)> {
        self.unsettled.iter().find_map(|&id| {
            let Sealed { cohort, encoding, .. } = self.all.get_mut(&id)?;
            let step = cohort.step();
            let ending = cohort.advance(now);
            news.extend((cohort.step() != step).then_some(Topic::Cohort(id)));
            let summed = |recovery| {
                let receipts = cohort.survivors().map(Ticket::receipt).collect();
                Box::new(Summed {
                    sizing: cohort.sizing(),
                    encoding: *encoding,
                    recovery,
                    receipts,
                })
            };
            Some((id, ending?.map(summed).map_err(|abort| abort.to_string())))
        })
    }

    pub fn settle(&mut self, id: CohortId, result: Result<(), String>, news: &mut HashSet<Topic>) {
        self.unsettled.retain(|&other| other != id);
        match result {
            Ok(()) => self.summed.push(id),
            Err(cause) => self.end(vec![id], &Err(cause), news),
        }
    }

    /// Ends the cohorts whose sums are in the round.
    pub fn finish(&mut self, ending: &Result<u32, String>, news: &mut HashSet<Topic>) {
        let summed = std::mem::take(&mut self.summed);
        self.end(summed, ending, news);
    }

    fn end(&mut self, ids: Vec<CohortId>, ending: &Result<u32, String>, news: &mut HashSet<Topic>) {
        for old in self.ended.drain(..self.ended.len().saturating_sub(KEPT_COHORTS)) {
            for ticket in self.all.remove(&old).iter().flat_map(|sealed| sealed.lobby.tickets()) {
                self.seats.remove(ticket);
            }
        }
        for id in ids {
            if let Some(sealed) = self.all.get_mut(&id) {
                sealed.ending = Some(ending.clone());
            }
            news.insert(Topic::Cohort(id));
            self.ended.push_back(id);
        }
    }
}
