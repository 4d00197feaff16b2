//! What must hold in every schedule, judged from the messages, the sums and what apps are told.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use covey_rounds::{CohortSpec, Sum, Workload};
use covey_shared::encoding::Encoding;
use covey_shared::secagg::Sizing;
use covey_shared::task::{Mode, Period, Task};
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{CohortId, Refusal, Ticket};

pub const STEP_TIMEOUT: Duration = Duration::from_secs(10);
pub const DEADLINE: Duration = Duration::from_secs(40);

pub const ENDINGS: [&str; 16] = [
    "a sum of the whole cohort",
    "a sum without some clients",
    "a sum of updates",
    "a sum of evaluations",
    "a sum of reports",
    "a client told that it did not count",
    "a device turned away for having evaluated",
    "a device turned away for having reported",
    "a device that reported in two windows",
    "a second tab",
    "a reload",
    "a round of several sums",
    "a round that made no model",
    "an abort before any share is revealed",
    "an abort for too few shares",
    "an abort for a corrupt sum",
];

/// Their total shows who is in a sum, even if its other lanes are compressed.
pub fn examples_of(device: usize) -> u64 {
    1 << (device % 20)
}

/// One try of a request.
#[derive(Clone)]
pub struct Post {
    pub session: usize,
    pub cohort: Option<CohortId>,
    pub route: String,
    pub body: Arc<[u8]>,
    pub token: Option<String>,
}

impl Post {
    pub fn ticket(&self) -> Ticket {
        Request::split_ticket(&self.body).unwrap().0
    }
}

struct Session {
    device: usize,
    /// The versions in which its uploads counted, and those that its app was told.
    counted: Vec<u32>,
    heard: Vec<u32>,
    /// Whether it stayed to hear of them all. `None` while it runs.
    has_stayed: Option<bool>,
}

struct Record {
    workload: Workload,
    sizing: Sizing,
    started: Duration,
    /// By id in the cohort.
    members: HashMap<u32, Ticket>,
    corrupt: HashSet<Ticket>,
    /// Those whose messages the server accepted while the cohort ran, with their sessions.
    uploaded: HashMap<Ticket, usize>,
    unmasked: HashSet<Ticket>,
    /// The list of dropouts that each was given.
    dropouts: HashMap<Ticket, Vec<u32>>,
    /// By owner, whether the shares revealed so far are of its mask key.
    revealed: HashMap<u32, bool>,
    has_ended: bool,
    /// The version or window that holds its sum, or `None` if there will be none.
    summed_in: Option<Option<u32>>,
}

impl Record {
    fn is_corrupt(&self) -> bool {
        self.corrupt.iter().any(|ticket| self.uploaded.contains_key(ticket))
    }

    fn needed(&self) -> usize {
        self.sizing.min_survivors() as usize
    }
}

#[derive(Default)]
pub struct Ledger {
    /// The kinds of fault and ending that this schedule has had.
    pub seen: BTreeSet<&'static str>,
    /// A hash of every request that was answered, its reply and its time.
    pub trace: u64,
    sessions: Vec<Session>,
    cohorts: HashMap<CohortId, Record>,
    /// By cohort and ticket, the version on which a member said that it had worked.
    versions: HashMap<(CohortId, Ticket), u32>,
    /// The cohorts that are summed in the open round.
    round: Vec<CohortId>,
    /// The kind of work, the version or window, and the device.
    counted: HashSet<(&'static str, u32, usize)>,
    answers: HashMap<Arc<[u8]>, (CohortId, Reply)>,
}

impl Ledger {
    pub fn note(&mut self, has_happened: bool, what: &'static str) {
        self.seen.extend(has_happened.then_some(what));
    }

    fn record(&mut self, id: CohortId) -> &mut Record {
        self.cohorts.get_mut(&id).expect("the cohort has sealed")
    }

    /// Numbers a device's new session.
    pub fn begin(&mut self, device: usize) -> usize {
        self.sessions.push(Session {
            device,
            counted: Vec::new(),
            heard: Vec::new(),
            has_stayed: None,
        });
        self.sessions.len() - 1
    }

    pub fn app_heard(&mut self, session: usize, version: u32) {
        let Session { counted, heard, .. } = &mut self.sessions[session];
        heard.push(version);
        assert!(counted.starts_with(heard), "an app was told of a contribution that did not count");
    }

    pub fn end(&mut self, session: usize, has_stayed: bool) {
        self.sessions[session].has_stayed = Some(has_stayed);
    }

    pub fn sealed(&mut self, task: &Task, spec: &CohortSpec, now: Duration) {
        if let Some(Period(period)) = task.statistics.as_ref().and_then(|own| own.window) {
            let window = period * spec.workload.version()..=period * (spec.workload.version() + 1);
            assert!(window.contains(&now), "a cohort sealed outside its window");
        }
        let (members, corrupt, uploaded, unmasked, dropouts, revealed) = Default::default();
        let record = Record {
            workload: spec.workload,
            sizing: task.sizing(spec.members.len() as u32).expect("the cohort has a safe size"),
            started: now,
            members,
            corrupt,
            uploaded,
            unmasked,
            dropouts,
            revealed,
            has_ended: false,
            summed_in: None,
        };
        assert!(self.cohorts.insert(spec.id, record).is_none(), "a cohort sealed twice");
    }

    pub fn started(&mut self, id: CohortId, now: Duration) {
        self.record(id).started = now;
    }

    pub fn corrupted(&mut self, post: &Post) {
        self.record(post.cohort.unwrap()).corrupt.insert(post.ticket());
    }

    /// Hears of each request that leaves a client, whether or not it arrives.
    pub fn sent(&mut self, post: &Post) {
        let Ok((ticket, Request::Unmask(reveal))) = Request::decode(&post.body) else { return };
        let record = self.record(post.cohort.unwrap());
        assert!(record.uploaded.len() >= record.needed(), "shares were asked for too small a sum");
        for share in &reveal {
            let is_key = record.dropouts[&ticket].contains(&share.owner);
            let first = *record.revealed.entry(share.owner).or_insert(is_key);
            assert_eq!(first, is_key, "the server got shares of both of a client's secrets");
            let has_uploaded = record.uploaded.contains_key(&record.members[&share.owner]);
            assert_eq!(is_key, !has_uploaded, "the dropout list is false");
        }
    }

    /// The same bytes get the same reply, for as long as their sealed cohort is in memory.
    pub fn answered(&mut self, post: &Post, reply: &Result<Reply, Refusal>) {
        let Some(id) = post.cohort else { return };
        match (self.answers.get(&post.body).filter(|(cohort, _)| *cohort == id), reply) {
            (Some((_, first)), _) => {
                assert_eq!(Ok(first), reply.as_ref(), "a repeat got another reply")
            }
            (None, Err(_) | Ok(Reply::Pending { .. })) => {}
            (None, Ok(reply)) => _ = self.answers.insert(post.body.clone(), (id, reply.clone())),
        }
    }

    /// Hears of each reply that leaves the server, whether or not it arrives.
    pub fn replied(&mut self, post: &Post, reply: &Result<Reply, Refusal>, now: Duration) {
        let (mut hasher, (ticket, request)) =
            (DefaultHasher::new(), Request::decode(&post.body).unwrap());
        (self.trace, now, &post.body, reply.as_ref().ok().map(Reply::encode)).hash(&mut hasher);
        self.trace = hasher.finish();
        match (post.cohort, request, reply) {
            (None, Request::Advertise { version, .. }, Ok(Reply::Joined { cohort, .. })) => {
                self.versions.insert((*cohort, ticket), version);
            }
            (None, _, Ok(Reply::Closed { reason, version })) if reason.starts_with("already-") => {
                let (kind, ending) = match post.route.as_str() {
                    "evaluate" => ("evaluate", "a device turned away for having evaluated"),
                    _ => ("report", "a device turned away for having reported"),
                };
                let key = (kind, *version, self.sessions[post.session].device);
                assert!(
                    self.counted.contains(&key),
                    "a device that has not counted was turned away"
                );
                self.seen.insert(ending);
            }
            (Some(id), _, Ok(Reply::Roster(roster, _))) => {
                let record = self.record(id);
                assert_eq!(roster.sizing, record.sizing);
                let first = *record.members.entry(roster.id).or_insert(ticket);
                assert!(first == ticket, "two clients have one member id");
            }
            (Some(id), Request::Upload(_), Ok(_)) => {
                let record = self.record(id);
                let is_closed = record.has_ended || !record.revealed.is_empty();
                let is_new = record.uploaded.insert(ticket, post.session).is_none();
                assert!(!(is_new && is_closed), "a late upload was taken");
            }
            (Some(id), _, Ok(Reply::Dropouts(ids))) => {
                _ = self.record(id).dropouts.insert(ticket, ids.clone())
            }
            (Some(id), Request::Unmask(_), Ok(_)) => {
                let record = self.record(id);
                record.unmasked.extend((!record.has_ended).then_some(ticket));
            }
            (Some(id), _, Ok(Reply::Outcome(outcome))) => self.told(id, &ticket, outcome),
            _ => {}
        }
    }

    fn told(&mut self, id: CohortId, ticket: &Ticket, outcome: &Outcome) {
        let record = self.record(id);
        let summed_in = record.summed_in.expect("an outcome came before it was certain");
        let truth = summed_in.map(|version| (version, record.uploaded.contains_key(ticket)));
        let told = match *outcome {
            Outcome::Committed { version, counted } => Some((version, counted)),
            Outcome::Aborted { .. } => None,
        };
        assert_eq!(told, truth, "a client was told a false outcome");
        self.note(matches!(told, Some((_, false))), "a client told that it did not count");
    }

    /// Only an upload that keeps arriving can hold a step past its time-out.
    pub fn ended(&mut self, id: CohortId, now: Duration) {
        let record = self.record(id);
        assert!(!std::mem::replace(&mut record.has_ended, true), "a cohort ended twice");
        assert!(
            now <= record.started + 2 * STEP_TIMEOUT + DEADLINE,
            "a cohort outlived its deadlines"
        );
    }

    pub fn summed(&mut self, task: &Task, id: CohortId, sum: &Sum, encoding: Option<Encoding>) {
        let (record, newest) = (&self.cohorts[&id], self.cohorts[&id].workload.version());
        assert!(!record.is_corrupt(), "a corrupt upload was summed");
        let survivors = record.uploaded.len();
        assert!(survivors >= record.needed(), "too small a sum was unmasked");

        let Read { lanes, clients, examples, tolerance } = read(task, sum, encoding);
        let (mut expected, mut all_examples, mut is_stale) = (vec![0.0; lanes.len()], 0, false);
        for (ticket, &session) in &record.uploaded {
            let (device, version) = (self.sessions[session].device, self.versions[&(id, *ticket)]);
            let limit = if task.round.mode == Mode::Async { 1 } else { 0 };
            assert!(newest - version <= limit, "a sum has work on a version that is too old");
            expected[device] += match sum {
                // FedBuff's discount.
                Sum::Train(_) => {
                    1.0 / f64::from(version + 1) / f64::from(1 + newest - version).sqrt()
                }
                Sum::Evaluate(..) => f64::from(newest + 1),
                Sum::Report(..) => 1.0,
            };
            all_examples += examples_of(device);
            is_stale |= version < newest;
        }
        for (device, (lane, expected)) in lanes.into_iter().zip(expected).enumerate() {
            assert!(
                (lane - expected).abs() <= tolerance,
                "device {device}'s lane is {lane}, not {expected}"
            );
        }
        assert_eq!(clients, survivors as u64, "the sum's clients");
        assert_eq!(examples.unwrap_or(all_examples), all_examples, "the sum's examples");

        let sizing = record.sizing;
        self.note(true, ENDINGS[usize::from(survivors != sizing.clients() as usize)]);
        self.note(!sizing.is_complete(), "a sum in a sparse graph");
        self.note(is_stale, "a stale update");
        match sum {
            Sum::Train(_) => self.round.push(id),
            Sum::Evaluate(..) => self.count(id, Some(newest), "a sum of evaluations"),
            Sum::Report(..) => self.count(id, Some(newest), "a sum of reports"),
        }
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
        self.note(self.round.len() > 1, "a round of several sums");
        self.note(version.is_none(), "a round that made no model");
        let (round, mut devices) = (std::mem::take(&mut self.round), HashSet::new());
        let mut sessions = round.iter().flat_map(|id| self.cohorts[id].uploaded.values());
        let is_once = sessions.all(|&session| devices.insert(self.sessions[session].device));
        assert!(is_once, "a device counts twice in one round");
        round.into_iter().for_each(|id| self.count(id, version, "a sum of updates"));
    }

    fn count(&mut self, id: CohortId, version: Option<u32>, ending: &'static str) {
        self.record(id).summed_in = Some(version);
        let Some(version) = version else { return };
        self.seen.insert(ending);
        let Record { workload, uploaded, .. } = &self.cohorts[&id];
        for &session in uploaded.values() {
            let (Session { device, counted, .. }, kind) =
                (&mut self.sessions[session], workload.kind());
            let is_again =
                self.counted.iter().any(|&(other, _, own)| (other, own) == ("report", *device));
            self.seen.extend(is_again.then_some("a device that reported in two windows"));
            let is_once = self.counted.insert((kind, version, *device));
            assert!(is_once, "a device counts twice, to {kind} in {version}");
            counted.push(version);
        }
    }

    /// At the end of a schedule. One that `is_calm` had no faults, and enough devices for a sum.
    pub fn close(&self, is_calm: bool) {
        let is_over = |record: &Record| record.summed_in.is_some();
        assert!(self.cohorts.values().all(is_over), "a cohort never ended");
        for Session { counted, heard, has_stayed, .. } in &self.sessions {
            let has_stayed = has_stayed.expect("a client waits for nothing");
            assert!(!has_stayed || counted == heard, "an app was not told that it counted");
        }
        let has_sum = ENDINGS[..2].iter().any(|ending| self.seen.contains(ending));
        assert!(has_sum || !is_calm, "a schedule without faults made no sum");
    }
}

/// What the aggregator makes of a sum.
struct Read {
    /// By device.
    lanes: Vec<f64>,
    /// By how much rounding may have changed one of them.
    tolerance: f64,
    clients: u64,
    examples: Option<u64>,
}

fn read(task: &Task, sum: &Sum, encoding: Option<Encoding>) -> Read {
    match sum {
        Sum::Train(sum) => {
            // Each client rounds each rotated lane of a narrow ring. This is six deviations of that.
            let step = encoding.unwrap().range() / f64::from((1u32 << (sum.bits.min(31) - 1)) - 1);
            let tolerance =
                if sum.bits < 32 { 3.0 * step * f64::from(sum.clients).sqrt() } else { 1e-6 };
            Read {
                lanes: sum.sum.clone(),
                tolerance,
                clients: sum.clients.into(),
                examples: Some(sum.examples),
            }
        }
        Sum::Evaluate(spec, totals) => {
            let metrics = totals.metrics(spec.version);
            let lanes = metrics.confusion.unwrap().iter().map(|row| row.iter().sum()).collect();
            Read {
                lanes,
                tolerance: 0.0,
                clients: metrics.clients.into(),
                examples: Some(metrics.examples),
            }
        }
        Sum::Report(spec, totals) => {
            let results =
                totals.results(task.statistics.as_ref().unwrap(), spec.run, spec.window, "");
            let counts = results.fields["device"].histogram.as_ref().unwrap();
            let lanes = counts.iter().map(|&count| count as f64).collect();
            Read { lanes, tolerance: 0.0, clients: results.clients, examples: None }
        }
    }
}
