//! What must hold in every schedule, judged from the messages and the sums alone.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use covey_shared::secagg::{Reveal, Roster, Sizing, Step};
use covey_shared::vector::Vector;
use covey_shared::wire::{Outcome, Reply};
use covey_shared::{Code, CohortId, Refusal};

use super::network::Post;
use super::{DEADLINE, STEP_TIMEOUT};

pub const ENDINGS: [&str; 8] = [
    "a sum of the whole cohort",
    "a sum without some clients",
    "a client told that it did not count",
    "a round of several sums",
    "a round that made no model",
    "an abort before any share is revealed",
    "an abort for too few shares",
    "an abort for a corrupt sum",
];

#[derive(Default)]
struct Record {
    /// From the first roster that a client got, and when.
    sealed: Option<(Sizing, Duration)>,
    /// By id in the cohort.
    clients: HashMap<u32, usize>,
    corrupt: BTreeSet<usize>,
    /// The clients whose messages the server accepted, while the cohort ran.
    uploaded: BTreeSet<usize>,
    unmasked: BTreeSet<usize>,
    /// By owner, whether the shares revealed so far are of its mask key.
    revealed: HashMap<u32, bool>,
    has_ended: bool,
    /// The version that holds its sum, or `None` if there will be none.
    summed_in: Option<Option<u32>>,
}

impl Record {
    fn is_corrupt(&self) -> bool {
        !self.corrupt.is_disjoint(&self.uploaded)
    }

    fn needed(&self) -> usize {
        self.sealed.map_or(usize::MAX, |(sizing, _)| sizing.min_survivors() as usize)
    }
}

#[derive(Default)]
pub struct Ledger {
    /// The kinds of ending that this schedule has had.
    pub seen: BTreeSet<&'static str>,
    cohorts: HashMap<CohortId, Record>,
    /// The cohorts that are summed in the open round.
    round: Vec<CohortId>,
    answers: HashMap<(CohortId, Rc<[u8]>), Reply>,
}

impl Ledger {
    fn record(&mut self, id: CohortId) -> &mut Record {
        self.cohorts.entry(id).or_default()
    }

    pub fn note_member(&mut self, id: CohortId, client: usize, roster: &Roster, now: Duration) {
        let record = self.record(id);
        assert_eq!(record.sealed.get_or_insert((roster.sizing, now)).0, roster.sizing);
        assert_eq!(
            record.clients.insert(roster.id, client),
            None,
            "two clients have one member id"
        );
    }

    pub fn corrupted(&mut self, id: CohortId, client: usize) {
        self.record(id).corrupt.insert(client);
    }

    pub fn accepted(&mut self, id: CohortId, client: usize, step: Step) {
        let record = self.record(id);
        if step == Step::Upload {
            let is_closed = record.has_ended || !record.revealed.is_empty();
            assert!(!(record.uploaded.insert(client) && is_closed), "a late upload was taken");
        } else if !record.has_ended {
            record.unmasked.insert(client);
        }
    }

    /// The same bytes get the same reply, for as long as the cohort is in memory.
    pub fn answered(&mut self, post: &Post, reply: &Result<Reply, Refusal>) {
        let Some(id) = post.cohort else { return };
        match (self.answers.get(&(id, post.body.clone())), reply) {
            (_, Err(Refusal { code: Code::UnknownCohort, .. })) => {}
            (Some(first), _) => assert_eq!(Ok(first), reply.as_ref(), "a repeat got another reply"),
            (None, Err(_) | Ok(Reply::Pending { .. })) => {}
            (None, Ok(reply)) => _ = self.answers.insert((id, post.body.clone()), reply.clone()),
        }
    }

    pub fn revealed(&mut self, id: CohortId, reveal: &Reveal, dropped: &[u32]) {
        let record = self.record(id);
        assert!(record.uploaded.len() >= record.needed(), "shares were asked for too small a sum");
        for share in reveal {
            let is_key = dropped.contains(&share.owner);
            let first = *record.revealed.entry(share.owner).or_insert(is_key);
            assert_eq!(first, is_key, "the server got shares of both of a client's secrets");
            let has_uploaded = record.uploaded.contains(&record.clients[&share.owner]);
            assert_eq!(is_key, !has_uploaded, "the dropout list is false");
        }
    }

    /// Only an upload that keeps arriving can hold a step past its time-out.
    pub fn ended(&mut self, id: CohortId, now: Duration) {
        let record = self.record(id);
        assert!(!std::mem::replace(&mut record.has_ended, true), "a cohort ended twice");
        let began = record.sealed.map_or(now, |(_, began)| began);
        assert!(now <= began + 2 * STEP_TIMEOUT + DEADLINE, "a cohort outlived its deadlines");
    }

    pub fn summed(&mut self, id: CohortId, sum: &Vector) {
        let record = self.record(id);
        assert!(!record.is_corrupt(), "a corrupt upload was summed");
        let survivors = record.uploaded.len();
        for (client, lane) in sum.values().enumerate() {
            assert_eq!(
                lane,
                i64::from(record.uploaded.contains(&client)),
                "client {client}'s lane"
            );
        }
        assert_eq!(sum.totals().next(), Some(survivors as i64));
        assert!(survivors >= record.needed());

        let (sizing, _) = record.sealed.unwrap();
        let is_whole = survivors == sizing.clients() as usize;
        self.seen.insert(ENDINGS[usize::from(!is_whole)]);
        self.seen.extend((!sizing.is_complete()).then_some("a sum in a sparse graph"));
        self.round.push(id);
    }

    /// A cohort may abort only for a reason that the protocol gives.
    pub fn aborted(&mut self, id: CohortId) {
        let record = self.record(id);
        record.summed_in = Some(None);
        let ending = if record.uploaded.len() < record.needed() {
            "an abort before any share is revealed"
        } else if record.is_corrupt() {
            "an abort for a corrupt sum"
        } else {
            assert!(record.unmasked.len() < record.needed(), "a sound cohort aborted");
            "an abort for too few shares"
        };
        self.seen.insert(ending);
    }

    /// The open round has made this version, or none.
    pub fn committed(&mut self, version: Option<u32>) {
        assert!(!self.round.is_empty(), "a round closed without a sum");
        self.seen.extend((self.round.len() > 1).then_some("a round of several sums"));
        self.seen.extend(version.is_none().then_some("a round that made no model"));
        let mut counted = BTreeSet::new();
        for id in std::mem::take(&mut self.round) {
            let record = self.record(id);
            record.summed_in = Some(version);
            let once = record.uploaded.iter().all(|&client| counted.insert(client));
            assert!(once, "a client counts twice in one round");
        }
    }

    pub fn told(&mut self, id: CohortId, client: usize, outcome: &Outcome) {
        let record = self.record(id);
        let summed_in = record.summed_in.expect("an outcome came before it was certain");
        let truth = summed_in.map(|version| (version, record.uploaded.contains(&client)));
        let told = match *outcome {
            Outcome::Committed { version, counted } => Some((version, counted)),
            Outcome::Aborted { .. } => None,
        };
        assert_eq!(told, truth, "client {client} was told a false outcome");
        let left_out = matches!(told, Some((_, false)));
        self.seen.extend(left_out.then_some("a client told that it did not count"));
    }

    /// At the end of a schedule.
    pub fn close(&self) {
        assert!(
            self.cohorts.values().all(|record| record.summed_in.is_some()),
            "a cohort never ended"
        );
    }
}
