//! The open cohort: clients that have trained and advertised their keys, and wait for it to seal.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use covey_shared::secagg::{Advert, Step};
use covey_shared::wire::Reply;
use covey_shared::{Code, CohortId, Refusal, Ticket};

use super::Response;
use super::requests::left_out;

/// How long a client counts as present between one poll and the next.
const BETWEEN_POLLS: Duration = Duration::from_secs(2);

struct Entry {
    /// That it trained on.
    version: u32,
    advert: Advert,
    /// How many were present when it joined, itself included.
    position: u32,
    arrival: u64,
    open_polls: u32,
    present_until: Duration,
}

impl Entry {
    fn is_present(&self, now: Duration) -> bool {
        self.open_polls > 0 || now < self.present_until
    }
}

pub struct OpenCohort {
    pub id: CohortId,
    /// The size at which it seals.
    pub needed: u32,
    arrivals: u64,
    entries: HashMap<Ticket, Entry>,
    /// Neighbours abort on a repeated key, so a client that copied one could end the cohort.
    keys: HashSet<[u8; 65]>,
}

impl OpenCohort {
    pub fn new(id: CohortId, needed: u32) -> Self {
        Self { id, needed, arrivals: 0, entries: HashMap::new(), keys: HashSet::new() }
    }

    pub fn contains(&self, ticket: &Ticket) -> bool {
        self.entries.contains_key(ticket)
    }

    pub(crate) fn len(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.entries.keys()
    }

    /// The position of a client that has joined before. `None` for a newcomer.
    pub fn rejoin(
        &self,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
    ) -> Option<Result<u32, Refusal>> {
        let entry = self.entries.get(ticket)?;
        let same = entry.advert == *advert && entry.version == version;
        let conflict =
            || Code::Conflict.because("this ticket already sent another advertise message");
        Some(same.then_some(entry.position).ok_or_else(conflict))
    }

    pub fn join(
        &mut self,
        ticket: Ticket,
        version: u32,
        advert: Advert,
        now: Duration,
    ) -> Result<u32, Refusal> {
        let [channel, mask] = advert.keys.to_bytes();
        if channel == mask || self.keys.contains(&channel) || self.keys.contains(&mask) {
            return Err(Code::Conflict.because("a public key is already in use in this cohort"));
        }
        self.keys.extend([channel, mask]);
        let position = self.count_present(now) + 1;
        let entry = Entry {
            version,
            advert,
            position,
            arrival: self.arrivals,
            open_polls: 0,
            present_until: now + BETWEEN_POLLS,
        };
        self.entries.insert(ticket, entry);
        self.arrivals += 1;
        Ok(position)
    }

    pub fn joined(&self, position: u32) -> Reply {
        Reply::Joined { cohort: self.id, joined: position, needed: self.needed }
    }

    /// Answers a poll, when so many are `present`, or else once it has sealed.
    pub fn poll(
        &self,
        ticket: &Ticket,
        step: Step,
        present: Option<u32>,
    ) -> Result<Response, Refusal> {
        if step != Step::Advertise {
            return Err(Code::OutOfOrder.because("the cohort has not sealed yet"));
        }
        if !self.contains(ticket) {
            return Err(left_out());
        }
        let joined = present.unwrap_or(self.len());
        Ok(Response::Hold(Reply::Pending { joined, needed: self.needed }))
    }

    pub fn poll_opened(&mut self, ticket: &Ticket) {
        if let Some(entry) = self.entries.get_mut(ticket) {
            entry.open_polls += 1;
        }
    }

    /// A client that hung up before its answer has most likely closed its tab.
    pub fn poll_closed(&mut self, ticket: &Ticket, answered: bool, now: Duration) {
        if let Some(entry) = self.entries.get_mut(ticket) {
            entry.open_polls = entry.open_polls.saturating_sub(1);
            entry.present_until = if answered { now + BETWEEN_POLLS } else { now };
        }
    }

    pub fn count_present(&self, now: Duration) -> u32 {
        self.entries.values().filter(|entry| entry.is_present(now)).count() as u32
    }

    /// The clients that are still polling, with their versions. Those on the oldest come first, since
    /// they cannot wait for as many rounds, and then those that arrived first.
    pub fn present(&self, now: Duration) -> Vec<(Ticket, u32, Advert)> {
        let mut present: Vec<_> =
            self.entries.iter().filter(|(_, entry)| entry.is_present(now)).collect();
        present.sort_by_key(|(_, entry)| (entry.version, entry.arrival));
        present.into_iter().map(|(ticket, entry)| (*ticket, entry.version, entry.advert)).collect()
    }

    /// `keep` is given each client's ticket and version.
    pub fn retain(&mut self, keep: impl Fn(&Ticket, u32) -> bool) {
        for (_, entry) in self.entries.extract_if(|ticket, entry| !keep(ticket, entry.version)) {
            for key in entry.advert.keys.to_bytes() {
                self.keys.remove(&key);
            }
        }
    }
}
