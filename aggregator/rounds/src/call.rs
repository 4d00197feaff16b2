//! A client's request on its way through the dispatch, and what the dispatch may say to it.

use std::time::{Duration, SystemTime};

use covey_shared::batch::BatchId;
use covey_shared::secagg::server::Upload;
use covey_shared::task::Round;
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, Refusal, Ticket};

use crate::facts::{Facts, Query};

/// Under the idle time-outs of common proxies.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// A reply that has only changed waits this long, or each arrival would cost a poll of all the others.
const LEAST_HOLD: Duration = Duration::from_secs(1);

/// How long a request is held before it is answered with "ask again".
pub fn hold_time(round: &Round) -> Duration {
    (round.step_timeout / 2).min(LONGEST_HOLD)
}

#[derive(Clone, Copy)]
pub struct Now {
    /// Since any fixed moment. Every deadline is on this clock.
    pub steady: Duration,
    /// Only the windows of statistics follow this one, which can be set.
    pub wall: SystemTime,
}

/// Whom a verified token names.
#[derive(Clone)]
pub struct TokenSubject(pub String);

/// What a held call waits to hear of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    Places,
    Cohort(CohortId),
}

/// What is to become of a call. After any but `Done`, the same call is handled again.
pub enum Response {
    Done(Result<Reply, Refusal>),
    /// After a wake-up on this topic, or at [`Call::until`].
    Hold(Topic),
    /// Once the store's answer is in [`Call::facts`].
    Read(Query),
    /// By the node that runs [`Call::cohort`].
    Moved,
}

impl From<Reply> for Response {
    fn from(reply: Reply) -> Self {
        Self::Done(Ok(reply))
    }
}

impl From<Refusal> for Response {
    fn from(refusal: Refusal) -> Self {
        Self::Done(Err(refusal))
    }
}

impl From<Result<Query, Refusal>> for Response {
    fn from(query: Result<Query, Refusal>) -> Self {
        query.map_or_else(Self::from, Self::Read)
    }
}

pub struct Call<'a> {
    pub ticket: Ticket,
    pub request: Request<'a>,
    /// The one that the route names, or that the call has moved to.
    pub cohort: Option<CohortId>,
    pub subject: Option<&'a TokenSubject>,
    pub facts: Facts,
    /// An upload is hashed as it is decoded, which needs no lock.
    pub(crate) upload: Option<Upload<'a>>,
    limit: Duration,
    /// Since when it has been held in this place, and the reply that it would have got then.
    held: Option<(Duration, Reply)>,
    has_changed: bool,
    /// The batch for whose commit it has been held.
    awaited: Option<BatchId>,
}

impl<'a> Call<'a> {
    /// Reads what was posted to this route, of the task or of one of its cohorts. The call may be
    /// held until the time `limit`, even if that is in two places in turn.
    pub fn decode(
        bytes: &'a [u8],
        route: &str,
        cohort: Option<CohortId>,
        limit: Duration,
    ) -> Result<Self, Refusal> {
        let (ticket, request) = Request::decode(bytes)?;
        let is_for_cohort = match request {
            Request::Poll(_) | Request::Share(_) | Request::Upload(_) | Request::Unmask(_) => true,
            Request::Leave { .. } => cohort.is_some(),
            _ => false,
        };
        if request.route() != route || is_for_cohort != cohort.is_some() {
            return Err(misrouted(&request));
        }
        let upload =
            if let Request::Upload(bytes) = request { Some(Upload::new(bytes)) } else { None };
        let (subject, facts, held, has_changed, awaited) = Default::default();
        Ok(Self {
            ticket,
            request,
            cohort,
            subject,
            facts,
            upload,
            limit,
            held,
            has_changed,
            awaited,
        })
    }

    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// When it must be answered, if nothing changes first.
    pub fn until(&self) -> Duration {
        let soon = self.held.as_ref().filter(|_| self.has_changed);
        soon.map_or(self.limit, |(since, _)| self.limit.min(*since + LEAST_HOLD))
    }

    /// `pending` is the reply if nothing better comes in time. Gives it once that time is up.
    pub(crate) fn release(&mut self, pending: Reply, now: Duration) -> Option<Reply> {
        self.has_changed |= self.held.get_or_insert_with(|| (now, pending.clone())).1 != pending;
        (now >= self.until()).then_some(pending)
    }

    pub(crate) fn hold(&mut self, topic: Topic, pending: Reply, now: Duration) -> Response {
        self.release(pending, now).map_or(Response::Hold(topic), Response::from)
    }

    /// Whether it can be held for this batch's commit. It waits for one only, however many follow.
    pub(crate) fn may_wait_for(&mut self, batch: BatchId, now: Duration) -> bool {
        now < self.until() && *self.awaited.get_or_insert(batch) == batch
    }

    pub(crate) fn move_to(&mut self, cohort: CohortId) -> Response {
        (self.cohort, self.held, self.has_changed) = (Some(cohort), None, false);
        Response::Moved
    }
}

pub(crate) fn misrouted(request: &Request<'_>) -> Refusal {
    Code::Malformed.because(format!("a {} message does not belong on this route", request.route()))
}

pub fn unknown_cohort() -> Refusal {
    Code::UnknownCohort
        .because("the cohort did not fill, ended a while ago, or was lost with its node")
}

pub fn not_sealed() -> Refusal {
    Code::OutOfOrder.because("the cohort has not sealed yet")
}

pub(crate) fn left_out() -> Refusal {
    Code::Late.because("the cohort goes on without this client")
}
