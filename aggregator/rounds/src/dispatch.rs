//! Answers a client's request at the task's host, up to the moment that its cohort is with a node.

use std::time::Duration;

use covey_shared::secagg::{Advert, Step};
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, Refusal, Ticket};

use crate::batch_check_in;
use crate::batches::{Batches, OfferRequest};
use crate::call::{Call, Now, Response, Topic, misrouted, not_sealed};
use crate::check_in;
use crate::event::Event;
use crate::facts::Query;
use crate::host::Host;
use crate::training::Rounds;

impl Host {
    /// Follow it with [`Self::advance`]. Once a call needs no more handling here, or its client has
    /// hung up, say so with [`Self::hang_up`].
    pub fn handle(&mut self, call: &mut Call<'_>, now: Now) -> Response {
        if self.batches.is_some() || matches!(call.request, Request::Offer { .. }) {
            return self.handle_with_helper(call, now);
        }
        let answer = match (call.cohort, &call.request) {
            (None, &Request::CheckIn { schema, .. }) => {
                check_in::train(self, call, schema, now.steady)
            }
            (None, &Request::Evaluate { schema, version, dedup_tag }) => {
                check_in::evaluate(self, call, schema, version, dedup_tag, now.steady)
            }
            (None, &Request::Report { schema, dedup_tag }) => {
                check_in::report(self, call, schema, dedup_tag, now)
            }
            (None, Request::Advertise { version, advert }) => {
                self.refuse_released(call, *version, advert).map(|()| {
                    Response::Done(self.advertise(&call.ticket, *version, advert, now.steady))
                })
            }
            (None, &Request::Leave { diverged }) => return self.leave(call, diverged, now.steady),
            (None, other) => return misrouted(other).into(),
            (Some(id), &Request::Poll(step)) => return self.poll(call, id, step, now.steady),
            (Some(_), _) => return not_sealed().into(),
        };
        answer.unwrap_or_else(|stop| stop)
    }

    fn handle_with_helper(&mut self, call: &mut Call<'_>, now: Now) -> Response {
        let answer = match (call.cohort, &call.request) {
            (None, &Request::CheckIn { schema, origin, reported }) => {
                batch_check_in::train(self, call, schema, origin, reported, now)
            }
            (None, &Request::Evaluate { schema, version, dedup_tag }) => {
                batch_check_in::evaluate(self, call, schema, version, dedup_tag, now)
            }
            (None, &Request::Report { schema, dedup_tag }) => {
                batch_check_in::report(self, call, schema, dedup_tag, now)
            }
            (None, &Request::Offer { origin, kind, version, plan, reported, dedup_tag }) => {
                let request = OfferRequest { origin, kind, plan, reported };
                batch_check_in::offer(self, call, request, version, dedup_tag, now)
            }
            (None, &Request::Leave { diverged }) => {
                // Under noise a client that has diverged uploads zeros, and says nothing.
                if diverged && self.guarantee.is_none() {
                    self.batches.iter_mut().for_each(Batches::note_diverged);
                    self.cohorts.events.push_back(Event::Diverged);
                }
                return Reply::Accepted.into();
            }
            (None, Request::Advertise { .. }) => return batch_check_in::no_cohorts(self),
            (None, other) => return misrouted(other).into(),
            (Some(id), _) => return call.move_to(id),
        };
        answer.unwrap_or_else(|stop| stop)
    }

    /// A client counts as present in its open cohort while its poll is open.
    pub fn hang_up(&mut self, call: &Call<'_>, is_answered: bool, now: Duration) {
        if let (Some(id), Request::Poll(_)) = (call.cohort, &call.request)
            && let Some(cohort) = self.cohorts.with_host(id)
        {
            cohort.poll_closed(&call.ticket, is_answered, now);
        }
    }

    /// Keeps version 0.1.0 of the SDK out of the cohorts of a model that it computes wrongly. Its
    /// check-in is like any other, so its advert's revision is the first sign of it.
    #[allow(clippy::result_large_err, reason = "the error is a response")]
    fn refuse_released(
        &self,
        Call { ticket, facts, .. }: &Call<'_>,
        version: u32,
        advert: &Advert,
    ) -> Result<(), Response> {
        let graph = match self.measurements.place(ticket) {
            _ if advert.revision > 0 => None,
            Some(_) => self.measurements.plan(version).map(|plan| plan.model.graph),
            None => self.rounds.as_ref().filter(|rounds| rounds.knows(ticket)).map(Rounds::graph),
        };
        let Some(graph) = graph else { return Ok(()) };
        facts.need(facts.released_fault, Query::ReleasedFault { graph })?.map_or(Ok(()), |fault| {
            let message = format!(
                "version 0.1.0 of @covey/sdk {fault}, so task {:?} does not take its results; \
                 upgrade the package to 0.2.0 or later",
                self.task.name
            );
            Err(Code::UnsupportedProtocol.because(message).into())
        })
    }

    fn advertise(
        &mut self,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
        now: Duration,
    ) -> Result<Reply, Refusal> {
        let Self { cohorts, rounds, measurements, .. } = self;
        let rounds = rounds.as_mut().filter(|rounds| rounds.knows(ticket));
        let measures = measurements.place(ticket).is_some();
        let open = match &rounds {
            Some(rounds) if !measures => rounds.open_cohort(),
            _ => measurements.open_cohort(version),
        };
        cohorts.rejoin(open, ticket, version, advert).unwrap_or_else(|| match rounds {
            _ if measures => measurements.join(cohorts, ticket, version, advert, now),
            Some(rounds) => rounds.join(cohorts, ticket, version, advert, now),
            None => {
                Err(Code::UnknownTicket
                    .because("this ticket has not checked in, or its place expired"))
            }
        })
    }

    fn poll(&mut self, call: &mut Call<'_>, id: CohortId, step: Step, now: Duration) -> Response {
        let Some(cohort) = self.cohorts.with_host(id).filter(|_| !self.is_retired) else {
            return call.move_to(id);
        };
        if !call.is_held() {
            cohort.poll_opened(&call.ticket);
        }
        let pending = match cohort.poll(&call.ticket, step) {
            Ok(pending) => pending,
            Err(refusal) => return refusal.into(),
        };
        self.rounds.iter_mut().for_each(|rounds| rounds.heard(&call.ticket, now));
        self.measurements.heard(&call.ticket, now);
        call.hold(Topic::Cohort(id), pending, now)
    }

    /// A member's cohort must be told too, as soon as it is with a node.
    fn leave(&mut self, call: &mut Call<'_>, diverged: bool, now: Duration) -> Response {
        let Self { cohorts, rounds, measurements, .. } = self;
        if let Some(rounds) = rounds {
            let has_diverged = rounds.leave(cohorts, &call.ticket, diverged);
            cohorts.events.extend(has_diverged.then_some(Event::Diverged));
        }
        measurements.leave(cohorts, &call.ticket);
        match cohorts.of(&call.ticket) {
            None => Reply::Accepted.into(),
            Some(id) if cohorts.is_with_host(id) && !self.is_retired => {
                call.hold(Topic::Cohort(id), Reply::Accepted, now)
            }
            Some(id) => call.move_to(id),
        }
    }
}
