//! Chooses the plan that a client is to work on, and then the batch that it is offered.
//!
//! A batch's terms fix the plans that it accepts. So the oldest batch that is in use and is short
//! decides the plan, and is filled before any other. Only when none is does the work move on.

use covey_shared::batch::{BatchId, Kind};
use covey_shared::wire::Reply;
use covey_shared::{Digest, Refusal};

use super::batch::{Batch, Fill};
use super::planner::Work;
use super::table::{Batches, MOST_BATCHES};
use crate::call::{Call, Now};
use crate::spec::Workload;

/// Clients may name the versions that they evaluate, and must leave batches for training.
const MOST_EVALUATIONS: usize = MOST_BATCHES / 4;

/// What a client asks for once it has done its work.
#[derive(Clone, Copy)]
pub struct OfferRequest<'a> {
    pub origin: &'a str,
    pub kind: Kind,
    /// The digest of its plan.
    pub plan: Digest,
    /// A batch in which its device has a report already.
    pub reported: Option<BatchId>,
}

pub enum Choice {
    Batch(BatchId),
    /// One is about to open or to commit.
    Wait,
    /// No batch takes the plan, and none can be opened for it without the work that it names.
    NeedsWork,
    /// None has the capacity, and none can be opened just now.
    Later,
    /// The client should check in again, for another plan.
    Late,
}

impl Batches {
    pub(crate) fn admit(&mut self, origin: &str, now: Now) -> Result<(), Refusal> {
        self.update(now);
        let in_use = |name: &str| {
            self.all.iter().any(|batch| batch.spec.signed.terms.origin == name && batch.is_used())
        };
        self.origins.admit(origin, in_use, now.steady)
    }

    /// `None` for a client that is to wait for a commit.
    pub(crate) fn training_plan(
        &mut self,
        call: &mut Call<'_>,
        origin: Option<&str>,
        reported: Option<BatchId>,
        now: Now,
    ) -> Option<Reply> {
        self.update(now);
        let origin = origin.or(self.origins.main()).unwrap_or_default().to_owned();
        // Its batch opens while the client trains.
        self.want(&origin, Work::Train);
        if self.is_awaited(&origin, reported) {
            return None;
        }
        let short = || self.of(&origin, Kind::Training).filter(|batch| batch.is_short());
        let mut leading = short().find(|batch| batch.is_used());
        if leading.is_none() && self.waits_for_commit(call, &origin, now) {
            return None;
        }
        if !self.can_open(&origin, Kind::Training) {
            leading = leading.or_else(|| short().last());
        }
        Some(leading.map_or_else(|| self.planner.plan(Work::Train).0, |own| own.spec.plan.clone()))
    }

    /// The plan of a batch of evaluation or statistics that is being filled, if any is. Without a
    /// `version`, it is one that any client of the latest version can score.
    pub(crate) fn plan_in_use(
        &mut self,
        kind: Kind,
        version: Option<u32>,
        now: Now,
    ) -> Option<Reply> {
        self.update(now);
        let latest = self.planner.base.map(|base| (base.model.graph, base.model.data));
        let suits = |batch: &&Batch| match (&batch.spec.plan, version) {
            (Reply::Plan(plan), None) => Some((plan.model.graph, plan.model.data)) == latest,
            _ => Some(batch.spec.accepts.newest) == version,
        };
        let all = self.of(self.origins.main()?, kind).filter(suits);
        let in_use = |batch: &&Batch| batch.is_used() && batch.fill.0 != Fill::Full;
        all.filter(in_use).map(|batch| batch.spec.plan.clone()).next()
    }

    /// `work` is what a new batch for the plan would sum, if that is known.
    pub(crate) fn choose(
        &mut self,
        call: &mut Call<'_>,
        request: OfferRequest<'_>,
        work: Option<Work>,
        now: Now,
    ) -> Choice {
        let OfferRequest { origin, kind, plan, reported } = request;
        if self.is_awaited(origin, reported) {
            return Choice::Wait;
        }
        let lasts = self.planner.task.round.step_timeout;
        let find = |suits: &dyn Fn(&Batch) -> bool| {
            let accepting =
                self.of(origin, kind).filter(|own| own.spec.accepts.plans.contains(&plan));
            let mut others = accepting.filter(|batch| Some(batch.spec.id()) != reported);
            others.find(|batch| suits(batch)).map(|batch| Choice::Batch(batch.spec.id()))
        };
        if let Some(filling) = find(&|batch| batch.is_used() && batch.is_short()) {
            return filling;
        }
        // After a commit an exact batch would not take this plan, so there the client gains nothing.
        let has_window = kind == Kind::Training && self.planner.task.max_staleness() > 0;
        if has_window && self.waits_for_commit(call, origin, now) {
            return Choice::Wait;
        }
        let has_capacity = |batch: &Batch| batch.can_take_more(now.steady, lasts);
        // Its offers are slow to lead to reports, and some may never.
        let is_slow =
            |batch: &Batch| batch.fill.0 == Fill::Offered && !batch.has_just_filled(now.steady);
        if let Some(slow) = find(&|batch| is_slow(batch) && has_capacity(batch)) {
            return slow;
        }
        if kind == Kind::Training && self.pending_rounds(origin) >= self.planner.rounds_left() {
            // A report to one more batch would cost its client a participation, and never count.
            return self.without_batch(origin, kind);
        }
        let is_current = |batch: &Batch| self.planner.is_current(&batch.spec, now.wall);
        if let Some(spare) = find(&|batch| batch.is_short() && is_current(batch)) {
            return spare;
        }
        let is_asked_for = match work {
            Some(Work::Train) => self.planner.accepts_update(plan),
            Some(work) => self.planner.plan(work).1 == plan,
            None => return Choice::NeedsWork,
        };
        let can_open = self.can_open(origin, kind);
        let choice = match find(&has_capacity) {
            _ if is_asked_for && can_open => Choice::Wait,
            Some(any) => any,
            None if is_asked_for => self.without_batch(origin, kind),
            None => Choice::Late,
        };
        work.filter(|_| is_asked_for).inspect(|&work| self.want(origin, work));
        choice
    }

    /// Promises a report to a batch that [`Self::choose`] has just given.
    pub(crate) fn offer(&mut self, id: BatchId, now: Now) -> Reply {
        let batch = self.all.iter_mut().find(|batch| batch.spec.id() == id);
        let batch = batch.expect("the batch has just been chosen");
        batch.note_offer(now.steady + self.planner.task.round.step_timeout);
        let spec = batch.spec.clone();
        match spec.workload {
            Workload::Train(_) => self.want(&spec.signed.terms.origin, Work::Train),
            Workload::Report(own) => {
                self.want(&spec.signed.terms.origin, Work::Report { window: own.window });
            }
            // The next one is most likely for a later version.
            Workload::Evaluate(_) => {}
        }
        spec.offer()
    }

    /// Gives the plan to a client that is now to work on it.
    pub(crate) fn assign(&mut self, plan: Reply, now: Now) -> Reply {
        let own = self.all.iter_mut().filter(|batch| batch.spec.plan == plan);
        own.for_each(|batch| batch.note_plan(now.steady));
        plan
    }

    pub(crate) fn note_diverged(&mut self) {
        self.divergence.count += 1;
    }

    /// For a client that no batch takes. If one still needs reports, the client can work on its plan.
    fn without_batch(&self, origin: &str, kind: Kind) -> Choice {
        let can_open = self.can_open(origin, kind);
        let leads = |batch: &Batch| batch.is_short() && (batch.is_used() || !can_open);
        let has_other_plan = kind == Kind::Training && self.of(origin, kind).any(leads);
        if has_other_plan { Choice::Late } else { Choice::Later }
    }

    /// Whether a device must wait for the batch that has its report. It need not if an older one
    /// lacks reports, since a few devices could otherwise all wait for each other.
    fn is_awaited(&self, origin: &str, reported: Option<BatchId>) -> bool {
        let is_own = |batch: &Batch| Some(batch.spec.id()) == reported;
        let mut all = self.of(origin, Kind::Training);
        all.find(|batch| is_own(batch) || batch.is_used() && batch.is_short()).is_some_and(is_own)
    }

    fn waits_for_commit(&self, call: &mut Call<'_>, origin: &str, now: Now) -> bool {
        let has_just_filled = |batch: &&Batch| batch.is_used() && batch.has_just_filled(now.steady);
        let filled = self.of(origin, Kind::Training).filter(has_just_filled).last();
        filled.is_some_and(|batch| call.may_wait_for(batch.spec.id(), now.steady))
    }

    /// The batches that will each make a round. Another origin's may never fill.
    fn pending_rounds(&self, origin: &str) -> u32 {
        let counts = |batch: &&Batch| {
            let is_near = batch.is_of(origin, Kind::Training) || batch.fill.0 == Fill::Full;
            batch.spec.accepts.kind == Kind::Training && batch.is_used() && is_near
        };
        self.all.iter().filter(counts).count() as u32
    }

    pub(super) fn want(&mut self, origin: &str, work: Work) {
        self.origins.known.get_mut(origin).into_iter().for_each(|origin| origin.want(work));
    }

    fn can_open(&self, origin: &str, kind: Kind) -> bool {
        let origin = self.origins.known.get(origin);
        origin.is_some_and(|origin| origin.retry.fault.is_none()) && self.has_space(kind)
    }

    pub(super) fn has_space(&self, kind: Kind) -> bool {
        let evaluations = self.all.iter().filter(|own| own.spec.accepts.kind == Kind::Evaluation);
        self.all.len() < MOST_BATCHES
            && (kind != Kind::Evaluation || evaluations.count() < MOST_EVALUATIONS)
    }
}
