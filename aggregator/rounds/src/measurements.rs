//! Gathers the clients that evaluate a version, or report statistics in a window. Each version opens
//! and seals one cohort after another, whatever the rounds are doing. For statistics, a window takes
//! the place of the version.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use covey_shared::evaluation::Scoring;
use covey_shared::policy::CohortSizes;
use covey_shared::privacy::DpGuarantee;
use covey_shared::secagg::Advert;
use covey_shared::task::Task;
use covey_shared::wire::{Plan, Reply};
use covey_shared::{Code, CohortId, Digest, ModelInfo, Refusal, Ticket};

use crate::call::hold_time;
use crate::cohorts::Cohorts;
use crate::evaluation::EvaluationJob;
use crate::facts::Who;
use crate::record::ClientCounts;
use crate::spec::{CohortSpec, Member, Workload};
use crate::statistics::StatisticsJob;

/// Past either, a client is told to come back.
const MOST_PLACES: usize = 100_000;
const MOST_VERSIONS: usize = 64;

pub struct Place {
    pub version: u32,
    /// Tells this place from any other that its ticket has had.
    pub serial: u64,
    /// The store has said that it has not counted, and is a member of no running cohort.
    pub is_cleared: bool,
    /// It named no version.
    follows: bool,
    who: Option<Who>,
    heard: Duration,
}

struct Gathering {
    cohort: CohortId,
    /// `None` for a window.
    model: Option<(ModelInfo, Scoring)>,
    /// Since when somebody has waited in the open cohort.
    began: Option<Duration>,
}

/// The version of the clients that name none. It stays while they gather, so that they meet.
struct Followed {
    version: u32,
    since: Duration,
    by: HashSet<Ticket>,
}

pub struct Measurements {
    task: Arc<Task>,
    evaluation: Option<EvaluationJob>,
    /// In a task that has no model.
    pub statistics: Option<Arc<StatisticsJob>>,
    places: HashMap<Ticket, Place>,
    serial: u64,
    /// Of the clients that have places, or are members of cohorts that the store does not know yet.
    names: HashSet<Digest>,
    /// How often the store has taken over subjects that spend their budgets here.
    pub handovers: u64,
    open: BTreeMap<u32, Gathering>,
    followed: Option<Followed>,
    published: Option<u32>,
    pub ended: Vec<CohortId>,
    next_sweep: Duration,
}

impl Measurements {
    pub fn new(task: Arc<Task>, guarantee: Option<DpGuarantee>) -> Self {
        let (statistics, places, serial, names, open) = Default::default();
        let (followed, published, ended, next_sweep) = Default::default();
        Self {
            evaluation: EvaluationJob::of(task.clone(), guarantee),
            task,
            statistics,
            places,
            serial,
            names,
            handovers: 0,
            open,
            followed,
            published,
            ended,
            next_sweep,
        }
    }

    pub fn place(&self, ticket: &Ticket) -> Option<&Place> {
        self.places.get(ticket)
    }

    pub fn heard(&mut self, ticket: &Ticket, now: Duration) {
        self.places.entry(*ticket).and_modify(|place| place.heard = now);
    }

    /// Gives the client a place, or keeps the one that it has. `None` if there are too many.
    pub fn admit(
        &mut self,
        ticket: &Ticket,
        wanted: Option<u32>,
        latest: u32,
        now: Duration,
    ) -> Option<&Place> {
        self.heard(ticket, now);
        if self.places.contains_key(ticket) || self.places.len() >= MOST_PLACES {
            return self.place(ticket);
        }
        let version = wanted.unwrap_or_else(|| {
            let deadline = self.task.round.deadline;
            self.followed.take_if(|old| old.by.is_empty() || now >= old.since + deadline);
            let version = self.published.unwrap_or(latest);
            let fresh = Followed { version, since: now, by: HashSet::new() };
            let followed = self.followed.get_or_insert(fresh);
            followed.by.insert(*ticket);
            followed.version
        });
        self.serial += 1;
        let (serial, follows) = (self.serial, wanted.is_none());
        let place = Place { version, serial, follows, who: None, is_cleared: false, heard: now };
        Some(self.places.entry(*ticket).or_insert(place))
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

    /// For evaluation. `None` until the version's cohort is open.
    pub fn plan(&self, version: u32) -> Option<Plan> {
        let (model, scoring) = self.open.get(&version)?.model?;
        Some(self.evaluation.as_ref()?.plan(model, scoring))
    }

    /// Opens the version's cohort, unless too many are open.
    pub fn open(
        &mut self,
        cohorts: &mut Cohorts,
        version: u32,
        model: Option<(ModelInfo, Scoring)>,
    ) {
        if self.open.len() < MOST_VERSIONS && !self.open.contains_key(&version) {
            let cohort = cohorts.open(self.task.evaluation_sizes().most);
            self.open.insert(version, Gathering { cohort, model, began: None });
        }
    }

    pub fn open_cohort(&self, version: u32) -> Option<CohortId> {
        self.open.get(&version).map(|open| open.cohort)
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

    /// Whether the subject has a place, or is a member of a cohort that the store does not know yet.
    pub fn has_subject(&self, subject: &Digest) -> bool {
        self.names.contains(subject)
    }

    pub fn clear(&mut self, ticket: &Ticket) {
        self.places.entry(*ticket).and_modify(|place| place.is_cleared = place.who.is_some());
    }

    /// Frees the names of members for whom the store answers from now on.
    pub fn release(&mut self, CohortSpec { workload, members, .. }: &CohortSpec) {
        let is_noised = matches!(workload, Workload::Evaluate(spec) if spec.is_noised());
        self.handovers += u64::from(is_noised);
        members.iter().flat_map(Member::names).for_each(|name| _ = self.names.remove(&name));
    }

    pub fn join(
        &mut self,
        cohorts: &mut Cohorts,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
        now: Duration,
    ) -> Result<Reply, Refusal> {
        let place = self.place(ticket).filter(|place| place.version == version && place.is_cleared);
        let id = place.and(self.open_cohort(version));
        let id =
            id.ok_or_else(|| Code::Late.because("this client has lost its place, or has none"))?;
        self.heard(ticket, now);
        let (joined, is_full) = cohorts.get(id).join(*ticket, version, *advert, now)?;
        if is_full {
            self.seal(cohorts, version, now);
        }
        Ok(joined)
    }

    pub fn leave(&mut self, cohorts: &mut Cohorts, ticket: &Ticket) {
        let Some(place) = self.take_place(ticket) else { return };
        place.who.into_iter().flat_map(Who::names).for_each(|name| _ = self.names.remove(&name));
        self.open_cohort(place.version).inspect(|&id| cohorts.remove(id, ticket));
    }

    fn take_place(&mut self, ticket: &Ticket) -> Option<Place> {
        if let Some(followed) = &mut self.followed {
            followed.by.remove(ticket);
        }
        self.places.remove(ticket)
    }

    pub fn client_counts(&self, cohorts: &Cohorts) -> ClientCounts {
        let joined = self.open.values().map(|open| cohorts.present(open.cohort)).sum();
        ClientCounts { queued: 0, admitted: self.places.len(), joined, diverged: 0, batch: None }
    }

    /// When [`Self::advance`] next has work, unless a request comes first.
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let began = self.open.values().filter_map(|open| open.began);
        let ends = began.map(|began| began + self.task.round.deadline).filter(|&end| end > now);
        ends.chain((!self.open.is_empty() || !self.places.is_empty()).then_some(self.next_sweep))
            .min()
    }

    /// Does what is due. `latest` may be the open window.
    pub fn advance(&mut self, cohorts: &mut Cohorts, latest: u32, now: Duration) {
        cohorts.forget_old(&mut self.ended);
        if now >= self.next_sweep {
            self.sweep(cohorts, now);
        }
        for version in Vec::from_iter(self.open.keys().copied()) {
            self.gather(cohorts, version, self.published.unwrap_or(latest), now);
        }
    }

    fn sweep(&mut self, cohorts: &mut Cohorts, now: Duration) {
        let round = &self.task.round;
        self.next_sweep = now + round.step_timeout / 4;
        let silence = round.step_timeout + hold_time(round);
        self.dismiss(cohorts, |_, place| now > place.heard + silence);
        let wanted: HashSet<u32> = self.places.values().map(|place| place.version).collect();
        let unwanted = self.open.extract_if(.., |version, _| !wanted.contains(version));
        unwanted.for_each(|(_, open)| cohorts.discard(open.cohort));
    }

    fn dismiss(&mut self, cohorts: &mut Cohorts, goes: impl Fn(&Ticket, &Place) -> bool) {
        let gone = self.places.iter().filter(|(ticket, place)| goes(ticket, place));
        for ticket in Vec::from_iter(gone.map(|(ticket, _)| *ticket)) {
            self.leave(cohorts, &ticket);
        }
    }

    fn gather(&mut self, cohorts: &mut Cohorts, version: u32, current: u32, now: Duration) {
        let CohortSizes { least, most, .. } = self.task.evaluation_sizes();
        let Some(open) = self.open.get_mut(&version) else { return };
        let (present, cohort) = (cohorts.count_present(open.cohort, now), cohorts.get(open.cohort));
        open.began = (cohort.len() > 0).then(|| open.began.unwrap_or(now));
        let is_overdue = open.began.is_some_and(|began| now >= began + self.task.round.deadline);
        if self.statistics.is_some() && version != current {
            self.close(cohorts, version, present >= least, now);
        } else if present >= if is_overdue { least } else { most } {
            self.seal(cohorts, version, now);
        } else if is_overdue && version != current {
            let waiting: HashSet<Ticket> = cohort.tickets().copied().collect();
            self.dismiss(cohorts, |ticket, place| place.follows && waiting.contains(ticket));
        }
    }

    /// Ends a window. Those who get into no cohort check in again, for the next.
    fn close(&mut self, cohorts: &mut Cohorts, window: u32, has_enough: bool, now: Duration) {
        if has_enough {
            self.seal(cohorts, window, now);
        }
        self.dismiss(cohorts, |_, place| place.version == window);
        self.open.remove(&window).inspect(|old| cohorts.discard(old.cohort));
    }

    /// Seals the version's cohort, and opens its next.
    fn seal(&mut self, cohorts: &mut Cohorts, version: u32, now: Duration) {
        let Gathering { cohort: id, model, .. } =
            self.open.remove(&version).expect("only an open cohort seals");
        self.open(cohorts, version, model);
        let member = |(ticket, _, advert): (Ticket, _, _)| {
            let who = self.take_place(&ticket).and_then(|place| place.who);
            let (dedup_tag, subject) =
                (who.map(|who| who.dedup_tag), who.and_then(|who| who.subject));
            Member { receipt: ticket.receipt(), advert, subject, dedup_tag }
        };
        let members =
            Vec::from_iter(cohorts.get(id).choose(now, |_| false).into_iter().map(member));
        let workload = match (model, &self.statistics) {
            (Some((model, scoring)), _) => {
                let job = self.evaluation.as_ref().expect("only evaluations have a model");
                Workload::Evaluate(job.spec(model, scoring, id, members.len() as u32))
            }
            (None, job) => {
                let job = job.as_ref().expect("only statistics have no model");
                Workload::Report(job.spec(version, id, members.len() as u32))
            }
        };
        cohorts.seal(CohortSpec { id, workload, window: None, members });
    }
}
