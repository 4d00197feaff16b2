//! Answers clients' requests from the state of the rounds.

use std::time::Duration;

use covey_shared::secagg::server::{Answer, Cohort};
use covey_shared::secagg::{Advert, Step};
use covey_shared::wire::{Outcome, Plan, Reply};
use covey_shared::{Code, CohortId, Refusal, Ticket};

use super::admission::Standing;
use super::lobby::Lobby;
use super::{Phase, Rounds};

#[derive(Debug, PartialEq)]
pub enum Response {
    Now(Reply),
    /// Worth asking again when the revision changes. This is the reply if nothing better comes.
    Hold(Reply),
}

fn unknown_cohort() -> Refusal {
    Code::UnknownCohort
        .because("the cohort did not fill, ended a while ago, or was lost in a restart")
}

impl Rounds {
    pub fn check_in(
        &mut self,
        ticket: &Ticket,
        schema: Option<&str>,
        now: Duration,
    ) -> Result<Response, Refusal> {
        if let Some(wanted) =
            self.task.data.schema.as_deref().filter(|&wanted| Some(wanted) != schema)
        {
            let message =
                format!("the task needs data of schema {wanted:?}, which this client did not name");
            return Err(Code::SchemaMismatch.because(message));
        }
        if matches!(self.phase, Phase::TaskEnded) {
            return Ok(Response::Now(Reply::Closed {
                reason: "task-ended".into(),
                version: self.basis.model.version,
            }));
        }
        if self.cohorts.of(ticket).is_some() {
            return Err(Code::Conflict
                .because("this ticket has had its cohort; each one needs a new ticket"));
        }
        Ok(match self.admission.check_in(*ticket, self.gathering().is_some(), now) {
            Standing::Placed => Response::Now(Reply::Plan(Box::new(Plan {
                model: self.basis.model,
                training: self.task.train.clone(),
                max_weight: self.task.round.max_weight,
                heartbeat: self.task.round.step_timeout / 3,
            }))),
            Standing::Near => Response::Hold(Reply::ComeBack(Duration::ZERO)),
            Standing::Far => {
                // Tickets are random, so this spreads clients out and still gives a retry the same reply.
                let jitter = 0.5 + f32::from(ticket.receipt().0[0]) / 512.0;
                Response::Now(Reply::ComeBack(self.task.round.step_timeout.mul_f32(jitter)))
            }
        })
    }

    pub fn advertise(
        &mut self,
        ticket: &Ticket,
        version: u32,
        advert: &Advert,
        now: Duration,
    ) -> Result<Reply, Refusal> {
        let reply = |lobby: &Lobby, joined| Reply::Joined {
            cohort: lobby.id,
            joined,
            needed: lobby.needed,
        };
        let open = if let Phase::Gathering(gathering) = &mut self.phase {
            Some(&mut gathering.lobby)
        } else {
            None
        };
        let sealed = self.cohorts.of(ticket).map(|sealed| &sealed.lobby);
        for lobby in sealed.into_iter().chain(open.as_deref()) {
            if let Some(position) = lobby.rejoin(ticket, version, advert) {
                return Ok(reply(lobby, position?));
            }
        }
        if !self.admission.knows(ticket) {
            return Err(
                Code::UnknownTicket.because("this ticket has not checked in, or its place expired")
            );
        }
        let Some(lobby) =
            open.filter(|lobby| lobby.version == version && self.admission.has_place(ticket))
        else {
            return Err(
                Code::Late.because(format!("no round on version {version} is open to this client"))
            );
        };
        let position = lobby.join(*ticket, *advert, now)?;
        self.admission.trained(ticket);
        self.admission.heard(ticket, now);
        let joined = reply(lobby, position);
        // The next client may come before `advance`, and must find the next lobby.
        if position >= lobby.needed && self.seated + lobby.needed < self.task.round.clients {
            self.seal(now);
        }
        Ok(joined)
    }

    /// The sealed cohort to which a Share, Upload or Unmask message goes.
    pub fn cohort(&mut self, id: CohortId) -> Result<&mut Cohort, Refusal> {
        if self.open_lobby(id).is_some() {
            return Err(Code::OutOfOrder.because("the cohort has not sealed yet"));
        }
        self.cohorts.get_mut(id).map(|sealed| &mut sealed.cohort).ok_or_else(unknown_cohort)
    }

    pub fn poll(
        &mut self,
        id: CohortId,
        ticket: &Ticket,
        step: Step,
        now: Duration,
    ) -> Result<Response, Refusal> {
        let left_out = || Code::Late.because("the cohort goes on without this client");
        if let Phase::Gathering(gathering) = &self.phase
            && gathering.lobby.id == id
        {
            if step != Step::Advertise {
                return Err(Code::OutOfOrder.because("the cohort has not sealed yet"));
            }
            if !gathering.lobby.contains(ticket) {
                return Err(left_out());
            }
            self.admission.heard(ticket, now);
            return Ok(Response::Hold(Reply::Pending {
                joined: gathering.present,
                needed: gathering.lobby.needed,
            }));
        }

        let sealed = self.cohorts.get_mut(id).ok_or_else(unknown_cohort)?;
        if !sealed.lobby.contains(ticket) {
            return Err(left_out());
        }
        Ok(Response::Now(match (sealed.cohort.answer(ticket, step)?, &sealed.ending) {
            (Answer::Roster(roster), _) => Reply::Roster(roster, sealed.encoding),
            (Answer::Inbox(inbox), _) => Reply::Inbox(inbox),
            (Answer::Dropouts(ids), _) => Reply::Dropouts(ids),
            (Answer::Pending, Some(Ok(version))) => {
                let counted = sealed.cohort.has_survived(ticket);
                Reply::Outcome(Outcome::Committed { version: *version, counted })
            }
            (Answer::Pending, Some(Err(cause))) => {
                Reply::Outcome(Outcome::Aborted { cause: cause.clone() })
            }
            (Answer::Pending, None) => {
                let clients = sealed.cohort.sizing().clients();
                return Ok(Response::Hold(Reply::Pending { joined: clients, needed: clients }));
            }
        }))
    }

    pub fn leave(&mut self, ticket: &Ticket) {
        self.admission.remove(ticket);
        self.drop_placeless();
        if let Some(sealed) = self.cohorts.of(ticket) {
            sealed.cohort.leave(ticket);
        }
    }

    /// The lobby of that cohort, if it has not sealed.
    pub fn open_lobby(&mut self, id: CohortId) -> Option<&mut Lobby> {
        let Phase::Gathering(gathering) = &mut self.phase else { return None };
        Some(&mut gathering.lobby).filter(|lobby| lobby.id == id)
    }

    /// How many clients are in the queue, have a place, and have joined the round.
    pub fn crowd(&self) -> (usize, usize, u32) {
        let joined = self.seated + self.gathering().map_or(0, |gathering| gathering.present);
        (self.admission.queued(), self.admission.placed(), joined)
    }
}
