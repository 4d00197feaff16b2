//! Answers clients' requests from the state of the rounds, up to the moment that they are members.

use std::time::Duration;

use covey_shared::secagg::{Advert, Step};
use covey_shared::task::Task;
use covey_shared::wire::{Plan, Reply};
use covey_shared::{Code, CohortId, Digest, Refusal, Ticket};

use super::admission::AdmissionState;
use super::open_cohort::OpenCohort;
use super::{Halt, Phase, Rounds};
use crate::record::ClientCounts;

#[derive(Debug, PartialEq)]
pub enum Response {
    Now(Reply),
    /// Worth asking again after a wake-up. This is the reply if nothing better comes.
    Hold(Reply),
}

impl Response {
    /// For a member of a cohort that has all its clients.
    pub fn full(clients: u32) -> Self {
        Self::Hold(Reply::Pending { joined: clients, needed: clients })
    }
}

/// A token's subject, which the store was asked about.
#[derive(Clone, Copy)]
pub struct Pass {
    pub subject: Digest,
    /// [`Rounds::stamp`] from before the store said that the subject may contribute.
    pub cleared: Option<u64>,
}

pub fn unknown_cohort() -> Refusal {
    Code::UnknownCohort
        .because("the cohort did not fill, ended a while ago, or was lost with its node")
}

pub(super) fn left_out() -> Refusal {
    Code::Late.because("the cohort goes on without this client")
}

pub fn check_schema(task: &Task, named: Option<&str>) -> Result<(), Refusal> {
    let Some(wanted) = task.data.schema.as_deref().filter(|&wanted| Some(wanted) != named) else {
        return Ok(());
    };
    let message =
        format!("the task needs data of schema {wanted:?}, which this client did not name");
    Err(Code::SchemaMismatch.because(message))
}

impl Rounds {
    /// For a ticket that would be let in for the first time: what shows, when it comes back in a
    /// [`Pass`], that the store's word on its subject still holds.
    pub fn stamp(&self, ticket: &Ticket) -> Option<u64> {
        let is_known = self.admission.knows(ticket) || self.sealed_cohorts.of(ticket).is_some();
        (!is_known && self.halt.is_none()).then(|| self.sealed_cohorts.settlements())
    }

    /// For a client whose subject has a place, is a member or has an update in the open round.
    pub fn subject_is_busy(&self) -> Reply {
        Reply::ComeBack((self.task.round.step_timeout / 4).min(Duration::from_secs(5)))
    }

    pub fn check_in(
        &mut self,
        ticket: &Ticket,
        schema: Option<&str>,
        pass: Option<Pass>,
        now: Duration,
    ) -> Result<Response, Refusal> {
        check_schema(&self.task, schema)?;
        if let Some(halt) = self.halt {
            let reason = match halt {
                Halt::Ended => "task-ended".into(),
                Halt::Paused => "paused".into(),
                Halt::Stopping => return Err(Code::Unavailable.because("the server is stopping")),
            };
            return Ok(Response::Now(Reply::Closed { reason, version: self.base.model.version }));
        }
        self.sealed_cohorts.refuse_spent(ticket)?;
        if let Some((Pass { subject, cleared }, stamp)) = pass.zip(self.stamp(ticket)) {
            if self.admission.has_subject(&subject) || self.sealed_cohorts.has_subject(&subject) {
                return Ok(Response::Now(self.subject_is_busy()));
            }
            if cleared != Some(stamp) {
                return Ok(Response::Now(Reply::ComeBack(Duration::ZERO)));
            }
        }
        let (subject, open) = (pass.map(|pass| pass.subject), self.gathering.is_some());
        Ok(match self.admission.check_in(*ticket, subject, open, now) {
            AdmissionState::Placed => {
                let version = self.admission.pin(ticket, self.accepted(), now);
                let base = self
                    .bases()
                    .find(|base| base.model.version == version)
                    .expect("it is accepted");
                Response::Now(Reply::Plan(Box::new(Plan {
                    model: base.model,
                    training: self.task.training_in(base.round + 1),
                    max_weight: self.task.round.max_weight,
                    heartbeat: self.task.round.step_timeout / 3,
                    scoring: None,
                    privacy: self.guarantee,
                    sizes: Some(self.task.round_sizes()),
                })))
            }
            AdmissionState::Near => Response::Hold(self.queued(Duration::ZERO)),
            AdmissionState::Far => {
                // Tickets are random, so this spreads clients out and still gives a retry the same reply.
                let jitter = 0.5 + f32::from(ticket.receipt().0[0]) / 512.0;
                Response::Now(self.queued(self.task.round.step_timeout.mul_f32(jitter)))
            }
        })
    }

    fn queued(&self, after: Duration) -> Reply {
        self.guarantee.map_or(Reply::ComeBack(after), |guarantee| Reply::Queued(after, guarantee))
    }

    pub fn advertise(
        &mut self,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
        now: Duration,
    ) -> Result<Reply, Refusal> {
        let accepted = self.accepted();
        let open = self.gathering.as_mut().map(|gathering| &mut gathering.cohort);
        for cohort in self.sealed_cohorts.of(ticket).into_iter().chain(open.as_deref()) {
            if let Some(position) = cohort.rejoin(ticket, version, advert) {
                return Ok(cohort.joined(position?));
            }
        }
        if !self.admission.knows(ticket) {
            return Err(
                Code::UnknownTicket.because("this ticket has not checked in, or its place expired")
            );
        }
        let is_welcome = accepted.contains(&version) && self.admission.has_plan(ticket);
        let Some(cohort) = open.filter(|_| is_welcome) else {
            return Err(
                Code::Late.because(format!("no round on version {version} is open to this client"))
            );
        };
        let position = cohort.join(*ticket, version, *advert, now)?;
        self.admission.trained(ticket);
        self.admission.heard(ticket, now);
        let joined = cohort.joined(position);
        // The next client may come before `advance`, and must find the next cohort.
        if self.phase == Phase::Filling
            && position >= cohort.needed
            && self.progress.member_count + cohort.needed < self.task.round.clients
        {
            self.seal(now);
        }
        Ok(joined)
    }

    /// Whether that cohort is still with the host: open, or sealed and on its way to a node.
    pub fn has_open_cohort(&self, id: CohortId) -> bool {
        self.gathering.as_ref().is_some_and(|gathering| gathering.cohort.id == id)
            || self.sealed_cohorts.unplaced(id).is_some()
    }

    /// `UnknownCohort` once the cohort is with a node.
    pub fn poll(
        &mut self,
        id: CohortId,
        ticket: &Ticket,
        step: Step,
        now: Duration,
    ) -> Result<Response, Refusal> {
        let open = self.gathering.as_ref().filter(|gathering| gathering.cohort.id == id);
        let cohort = open.map(|gathering| &gathering.cohort).or(self.sealed_cohorts.unplaced(id));
        let cohort = cohort.ok_or_else(unknown_cohort)?;
        let response = cohort.poll(ticket, step, open.map(|gathering| gathering.present))?;
        self.admission.heard(ticket, now);
        Ok(response)
    }

    /// Hears that a client is about to leave because it diverged. Returns whether that counts.
    pub fn count_diverged(&mut self, ticket: &Ticket) -> bool {
        self.admission.count_diverged(ticket)
    }

    /// Gives the cohort of which the client is a member, which must be told too.
    pub fn leave(&mut self, ticket: &Ticket) -> Option<CohortId> {
        self.admission.leave(ticket);
        self.prune_cohort();
        self.sealed_cohorts.of(ticket).map(|cohort| cohort.id)
    }

    /// That cohort, if it has not sealed.
    pub fn open_cohort(&mut self, id: CohortId) -> Option<&mut OpenCohort> {
        Some(&mut self.gathering.as_mut()?.cohort).filter(|cohort| cohort.id == id)
    }

    pub fn client_counts(&self) -> ClientCounts {
        let present = self.gathering.as_ref().map_or(0, |gathering| gathering.present);
        ClientCounts {
            queued: self.admission.queued(),
            admitted: self.admission.placed(),
            joined: self.progress.member_count + present,
            diverged: self.admission.diverged(),
        }
    }
}
