//! What a session knows from one step to the next, whichever protocol its task has.

use std::ops::ControlFlow;
use std::time::Duration;

use covey_shared::batch::BatchId;
use covey_shared::policy::{Offer, Shortfall};
use covey_shared::secagg::client::Violation;
use covey_shared::wire::{Outcome, Request};
use covey_shared::{Code, Ticket};

use super::budget::Budget;
use super::options::SessionOptions;
use super::wait::Wait;
use crate::context::Context;
use crate::error::Error;
use crate::job::Work;
use crate::platform::{secure_rng, within};
use crate::transport::Endpoint;

pub(super) struct Session<'a> {
    pub cx: Context<'a>,
    pub options: &'a SessionOptions,
    pub work: &'a mut dyn Work,
    /// Whether the client has been eligible to try the server.
    pub has_tried: bool,
    /// Whether the aggregator may hold a place for the ticket.
    pub checked_in: bool,
    /// Kept until a sum takes it, so that a client who was too late keeps its turn.
    pub ticket: Ticket,
    /// The last ticket that this call left a note of.
    pub noted: Option<Ticket>,
    pub wait: Wait<'a>,
    /// That of the last plan.
    pub offer: Offer,
    /// The last batch in which this call has found or put a report of the device.
    pub reported: Option<BatchId>,
    /// The note of the last report that this call has tried to send.
    pub unsent: Option<String>,
    pub paid_failures: u32,
    pub rounds: u32,
    pub version: u32,
}

/// How one attempt to contribute ended.
pub(super) enum Ending {
    /// The update is in that version.
    Committed(u32),
    /// The aggregator has stored a report of work on that version.
    Uploaded(u32),
    /// The work went into no sum, for that cause.
    Missed(String),
    /// It stopped before anything was lost, and starts again.
    Held,
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Committed { version, counted: true } => Self::Committed(version),
            Outcome::Committed { .. } => {
                Self::Missed("the round closed before this client's upload".into())
            }
            Outcome::Aborted { cause } => Self::Missed(cause),
        }
    }
}

pub(super) fn new_ticket(cx: Context<'_>) -> Ticket {
    Ticket::random(&mut secure_rng(cx.platform))
}

impl<'a> Session<'a> {
    /// Fails if any of the violations is one of policy.
    pub fn refuse(&self, violations: &[Violation]) -> Result<(), Error> {
        let shortfall = Shortfall::new(violations, self.offer, &self.cx.client.policy);
        let Some(shortfall) = shortfall else { return Ok(()) };
        Err(Error::Policy(shortfall.explain(&self.cx.platform.consent(&shortfall))))
    }

    pub fn budget(&self) -> Budget<'a> {
        Budget { client: self.cx.client, task: self.cx.task, guarantee: self.offer.privacy }
    }

    /// The request for admission, once a plan has named a version or before.
    pub fn check_in(&self, planned: Option<u32>) -> impl Future<Output = Request<'a>> + use<'a> {
        let (cx, reported) = (self.cx, self.reported);
        let request = self.work.check_in(cx, self.options.schema.as_deref(), planned);
        async move {
            match request.await {
                Request::CheckIn { schema, .. } => {
                    Request::CheckIn { schema, origin: Some(&cx.client.origin), reported }
                }
                request => request,
            }
        }
    }

    /// Gives up this client's ticket, if the aggregator can be told quickly. Where the sum is exact,
    /// that also tells the operator of training that diverged.
    pub async fn leave(&mut self, diverged: bool) {
        let diverged = diverged && self.offer.privacy.is_none();
        if self.checked_in || diverged {
            let once =
                Endpoint { patience: Some(Duration::ZERO), reporter: None, ..self.cx.endpoint };
            let request = once.post(None, &self.ticket, &Request::Leave { diverged });
            let reply = within(self.cx.platform, Some(self.options.leave_timeout), request).await;
            self.checked_in &= !matches!(reply, Some(Ok(_)));
        }
    }

    /// Goes on with what a step gave. `None` is a step that was dropped, because the client was no
    /// longer eligible.
    pub async fn after<T>(
        &mut self,
        step: Option<Result<T, Error>>,
    ) -> Result<ControlFlow<Ending, T>, Error> {
        let ending = match step {
            None => Ending::Held,
            // A late copy of an earlier request made this ticket a member, which shared nothing.
            Some(Err(error)) if error.code() == Code::Conflict.as_str() => {
                Ending::Missed(error.to_string())
            }
            Some(step) => return step.map(ControlFlow::Continue),
        };
        self.leave(false).await;
        (self.ticket, self.checked_in) = (new_ticket(self.cx), false);
        Ok(ControlFlow::Break(ending))
    }
}
