//! A sealed cohort on the node that runs it, from its spec to its outcome.

use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::secagg::server::{Answer, Cohort, Timeouts};
use covey_shared::secagg::{Abort, Fraction, Kernels, Roster, Step, Terms};
use covey_shared::staleness::VersionWindow;
use covey_shared::task::Task;
use covey_shared::weights::Shape;
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Code, Refusal, Ticket};
use rand::CryptoRng;

use crate::call::{Call, left_out, misrouted};
use crate::record::{CohortStats, seconds};
use crate::spec::{CohortSpec, Member, Workload};
use crate::unmask::Ended;

pub struct Sealed {
    cohort: Cohort,
    workload: Workload,
    /// What the roster must tell the members, beyond their plan.
    encoding: Option<Encoding>,
    pub upload_bytes: usize,
    window: Option<VersionWindow>,
    /// Until it ends.
    members: Vec<Member>,
    stats: CohortStats,
    step_began: Duration,
    /// The version that it made, or why it made none.
    outcome: Option<Result<u32, String>>,
}

impl Sealed {
    /// `None` if the task has no graph or noise for a cohort of this size.
    pub fn open(
        CohortSpec { id, workload, window, members }: CohortSpec,
        task: &Task,
        shape: &Shape,
        now: Duration,
        rng: &mut impl CryptoRng,
    ) -> Option<Self> {
        let size = members.len() as u32;
        let (encoding, layout, binding, secure) = match workload {
            Workload::Train(base) => {
                let model = base.model;
                let revision = members.iter().map(|member| member.advert.revision).min()?;
                let encoding = task.encoding(shape, base.scale, id, size, revision).ok()?;
                let weights = window.as_ref().map_or(model.content(), VersionWindow::digest);
                let binding = encoding.binding(&task.name, model.version, model.graph, weights);
                (Some(encoding), encoding.layout(), binding, task.secure)
            }
            Workload::Evaluate(spec) => {
                (spec.encoding(), spec.layout(), spec.terms_binding(&task.name), spec.secure)
            }
            Workload::Report(spec) => (spec.encoding(), spec.layout(), spec.binding, spec.secure),
        };
        let sizing = secure.sizing(size)?;
        let terms = Terms { cohort: id, binding, layout };
        let timeouts = Timeouts {
            silence: task.round.step_timeout,
            step: task.round.deadline.max(task.round.step_timeout),
        };
        let clients = members.iter().map(|member| (member.receipt, member.advert)).collect();
        Some(Self {
            cohort: Cohort::seal(&terms, sizing, clients, timeouts, now, rng)
                .with_collusion(Fraction::new(secure.max_collusion)?),
            workload,
            encoding,
            upload_bytes: layout.upload_bytes(),
            window,
            members,
            stats: CohortStats { seated: size, ..CohortStats::default() },
            step_began: now,
            outcome: None,
        })
    }

    /// `None` for a call that is to be handled again, once the step or the outcome changes or its
    /// time is up. Follow any but a poll with [`Self::advance`].
    pub fn handle(&mut self, call: &mut Call<'_>, now: Duration) -> Result<Option<Reply>, Refusal> {
        let (cohort, ticket) = (&mut self.cohort, &call.ticket);
        match (&call.request, &call.upload) {
            (&Request::Poll(step), _) => {
                let pending =
                    Reply::Pending { joined: self.stats.seated, needed: self.stats.seated };
                return Ok(self.poll(ticket, step)?.or_else(|| call.release(pending, now)));
            }
            (Request::Share(shares), _) => cohort.share(ticket, shares.clone())?,
            (_, Some(upload)) => cohort.upload(ticket, upload, Kernels::best().add)?,
            (Request::Unmask(reveal), _) => cohort.unmask(ticket, reveal)?,
            (Request::Leave { .. }, _) => cohort.leave(ticket),
            (other, _) => return Err(misrouted(other)),
        }
        Ok(Some(Reply::Accepted))
    }

    /// Notes that a member's upload is arriving or is held back, unless it would be refused.
    pub fn expect_upload(&mut self, ticket: &Ticket, now: Duration) -> Result<(), Refusal> {
        self.cohort.expect_upload(ticket).map(|_| self.cohort.heard(ticket, now))
    }

    pub fn step(&self) -> Step {
        self.cohort.step()
    }

    /// When [`Self::advance`] next has work, unless a request comes first. `None` once it has ended.
    pub fn deadline(&self) -> Option<Duration> {
        self.cohort.deadline()
    }

    /// Closes the steps that are due. Returns how the cohort ended, exactly once.
    pub fn advance(&mut self, now: Duration) -> Option<Ended> {
        let step = self.cohort.step();
        let ending = self.cohort.advance(now);
        if ending.is_some() || self.cohort.step() != step {
            let times = &mut self.stats.seconds;
            *match step {
                Step::Advertise | Step::Share => &mut times.share,
                Step::Upload => &mut times.upload,
                Step::Unmask => &mut times.unmask,
            } = seconds(now - std::mem::replace(&mut self.step_began, now));
        }
        let Self { ref cohort, workload, encoding, .. } = *self;
        let abort = ending.as_ref()?.as_ref().err().cloned();
        let recovery = ending?.map_err(|abort| match workload {
            Workload::Train(_) | Workload::Report(_) => abort.to_string(),
            Workload::Evaluate(spec) => format!("evaluating version {}: {abort}", spec.version),
        });

        let (mut stats, last) = (self.stats, cohort.step());
        let [shared, uploaded, revealed] =
            [Step::Share, Step::Upload, Step::Unmask].map(|step| cohort.senders(step));
        let dropped = &mut stats.dropped_by_step;
        dropped.share = stats.seated - shared;
        dropped.upload = if last >= Step::Upload { shared - uploaded } else { 0 };
        dropped.unmask =
            if last == Step::Unmask && recovery.is_err() { uploaded - revealed } else { 0 };
        stats.uploaded = uploaded;
        stats.received_bytes = u64::from(uploaded) * self.upload_bytes as u64;
        let (uploaders, mut dropouts): (Vec<_>, Vec<_>) =
            self.members.drain(..).partition(|member| cohort.has_survived(member.receipt));
        let mut false_dealers = Vec::new();
        match abort {
            Some(Abort::FalseShares { dealers }) => false_dealers = dealers,
            // Else one member could spend the others' budgets for free, by leaving after its shares.
            Some(_) if uploaded > 0 => {
                dropouts.retain(|member| !cohort.has_sent(member.receipt, Step::Share));
            }
            _ => {}
        }
        Some(Ended { workload, encoding, stats, uploaders, dropouts, false_dealers, recovery })
    }

    /// Gives the members their outcome. A cohort that is still running stops.
    pub fn conclude(&mut self, outcome: Result<u32, String>) {
        self.cohort.abandon();
        self.outcome = Some(outcome);
    }

    pub fn is_concluded(&self) -> bool {
        self.outcome.is_some()
    }

    fn poll(&self, ticket: &Ticket, step: Step) -> Result<Option<Reply>, Refusal> {
        let answer = match self.cohort.answer(ticket, step) {
            Err(refusal) if refusal.code == Code::UnknownTicket => return Err(left_out()),
            answer => answer?,
        };
        Ok(Some(match (answer, &self.outcome) {
            (Answer::Roster(roster), _) => {
                Reply::Roster(Roster { window: self.window.clone(), ..roster }, self.encoding)
            }
            (Answer::Inbox(inbox), _) => Reply::Inbox(inbox),
            (Answer::Dropouts(ids), _) => Reply::Dropouts(ids),
            (Answer::Pending, Some(Ok(version))) => {
                let counted = self.cohort.has_survived(ticket.receipt());
                Reply::Outcome(Outcome::Committed { version: *version, counted })
            }
            (Answer::Pending, Some(Err(cause))) => {
                Reply::Outcome(Outcome::Aborted { cause: cause.clone() })
            }
            (Answer::Pending, None) => return Ok(None),
        }))
    }
}
