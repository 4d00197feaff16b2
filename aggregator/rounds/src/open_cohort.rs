//! The open cohort: clients that have trained and advertised their keys, and wait for it to seal.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use covey_shared::secagg::{Advert, Step};
use covey_shared::wire::Reply;
use covey_shared::{Code, CohortId, Refusal, Ticket};

use crate::call::{left_out, not_sealed};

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
    id: CohortId,
    /// The size at which it seals.
    pub needed: u32,
    /// As last counted.
    pub present: u32,
    arrivals: u64,
    entries: HashMap<Ticket, Entry>,
    /// Neighbours abort on a repeated key, so a client that copied one could end the cohort.
    keys: HashSet<[u8; 65]>,
}

impl OpenCohort {
    pub fn new(id: CohortId, needed: u32) -> Self {
        Self { id, needed, present: 0, arrivals: 0, entries: HashMap::new(), keys: HashSet::new() }
    }

    pub(crate) fn len(&self) -> u32 {
        self.entries.len() as u32
    }

    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.entries.keys()
    }

    /// The answer for a client that has joined before. `None` for a newcomer.
    pub fn rejoin(
        &self,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
    ) -> Option<Result<Reply, Refusal>> {
        let entry = self.entries.get(ticket)?;
        let same = entry.advert == *advert && entry.version == version;
        let conflict =
            || Code::Conflict.because("this ticket already sent another advertise message");
        Some(same.then(|| self.joined(entry.position)).ok_or_else(conflict))
    }

    /// Also says whether the cohort is now full.
    pub fn join(
        &mut self,
        ticket: Ticket,
        version: u32,
        advert: Advert,
        now: Duration,
    ) -> Result<(Reply, bool), Refusal> {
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
        Ok((self.joined(position), position >= self.needed))
    }

    fn joined(&self, position: u32) -> Reply {
        Reply::Joined { cohort: self.id, joined: position, needed: self.needed }
    }

    /// The reply to a poll, for as long as the cohort is with the host.
    pub fn poll(&self, ticket: &Ticket, step: Step) -> Result<Reply, Refusal> {
        if step != Step::Advertise {
            return Err(not_sealed());
        }
        let pending = Reply::Pending { joined: self.present, needed: self.needed };
        self.entries.contains_key(ticket).then_some(pending).ok_or_else(left_out)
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

    /// Chooses the members among the clients that are still polling, and gives them with their
    /// versions. Those that are owed a turn come first, then those on the oldest version, since they
    /// cannot wait for as many rounds, and then those that arrived first.
    pub fn choose(
        &mut self,
        now: Duration,
        is_owed: impl Fn(&Ticket) -> bool,
    ) -> Vec<(Ticket, u32, Advert)> {
        let mut chosen =
            Vec::from_iter(self.entries.drain().filter(|(_, own)| own.is_present(now)));
        chosen.sort_by_key(|(ticket, entry)| (!is_owed(ticket), entry.version, entry.arrival));
        chosen.truncate(self.needed as usize);
        let members = chosen.iter().map(|(ticket, entry)| (*ticket, entry.version, entry.advert));
        let members = Vec::from_iter(members);
        (self.present, self.keys) = (chosen.len() as u32, HashSet::new());
        self.entries.extend(chosen);
        members
    }

    /// Returns whether the client was here.
    pub fn remove(&mut self, ticket: &Ticket) -> bool {
        let Some(entry) = self.entries.remove(ticket) else { return false };
        entry.advert.keys.to_bytes().iter().for_each(|key| _ = self.keys.remove(key));
        true
    }

    /// `keep` is given each client's ticket and version. Returns whether any client went.
    pub fn retain(&mut self, keep: impl Fn(&Ticket, u32) -> bool) -> bool {
        let gone = self.entries.iter().filter(|(ticket, entry)| !keep(ticket, entry.version));
        let gone = Vec::from_iter(gone.map(|(ticket, _)| *ticket));
        gone.iter().for_each(|ticket| _ = self.remove(ticket));
        !gone.is_empty()
    }
}
