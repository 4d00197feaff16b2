//! The loop of a session: wait until eligible, get a place, do the work, and join a cohort.

use std::pin::pin;
use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::policy::{Offer, Shortfall};
use covey_shared::secagg::client::{Advertised, Violation};
use covey_shared::secagg::{Roster, Step};
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Code, CohortId, Ticket};
use futures_util::future::{Either, select};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;

use super::budget::Budget;
use super::cohort::Member;
use super::device::Device;
use super::model_and_data::Source;
use super::place::Place;
use super::wait::Wait;
use super::work::Work;
use super::{Exit, TrainOptions};
use crate::platform::{Eligibility, sleep, within};
use crate::progress::Reporter;
use crate::transport::{Backoff, Endpoint};
use crate::{Client, Error, Progress};

/// How often eligibility is checked while the client is held back, and while it is not.
const WHILE_HELD: Duration = Duration::from_millis(250);
const WHILE_TRAINING: Duration = Duration::from_millis(500);
/// Uploads that cost privacy and count in no round. Whatever fails the cohorts could else use up
/// a client's whole budget.
const MOST_PAID_FAILURES: u32 = 2;

pub(super) struct Session<'a, S: Source> {
    client: &'a Client,
    endpoint: Endpoint<'a>,
    options: &'a TrainOptions,
    pub work: Work<'a, S>,
    eligibility: Option<&'a Eligibility>,
    device: Device<'a>,
    reporter: &'a Reporter<'a>,
    /// Whether the client has been eligible to try the server.
    pub has_tried: bool,
    /// Whether the aggregator may know the ticket.
    checked_in: bool,
    /// Kept until a cohort takes it, so that a client who was too late keeps its turn.
    ticket: Ticket,
    /// The last ticket that this call left a note of.
    noted: Option<Ticket>,
    wait: Wait,
    /// That of the last plan.
    offer: Offer,
    paid_failures: u32,
    pub rounds: u32,
    pub version: u32,
}

fn new_ticket() -> Ticket {
    Ticket::random(&mut UnwrapErr(SysRng))
}

impl<'a, S: Source> Session<'a, S> {
    pub fn new(
        device: Device<'a>,
        endpoint: Endpoint<'a>,
        options: &'a TrainOptions,
        work: Work<'a, S>,
        eligibility: Option<&'a Eligibility>,
        reporter: &'a Reporter<'a>,
    ) -> Self {
        Self {
            client: device.client,
            endpoint,
            options,
            work,
            eligibility,
            device,
            reporter,
            has_tried: false,
            checked_in: false,
            ticket: new_ticket(),
            noted: None,
            wait: Wait::new(options.max_wait),
            offer: Offer::default(),
            paid_failures: 0,
            rounds: 0,
            version: 0,
        }
    }

    pub async fn contribute(&mut self) -> Result<(), Exit> {
        let mut backoff = Backoff::new();
        while self.options.rounds.is_none_or(|wanted| self.rounds < wanted) {
            let cause = match self.attempt().await {
                Ok(Outcome::Committed { version, counted: true }) => {
                    (self.rounds, self.version) = (self.rounds + 1, version);
                    (self.wait, backoff) = (Wait::new(self.options.max_wait), Backoff::new());
                    self.reporter
                        .report(Progress::Committed { version, rounds: self.rounds })
                        .await;
                    continue;
                }
                Ok(Outcome::Committed { .. }) => {
                    "the round closed before this client's upload".into()
                }
                Ok(Outcome::Aborted { cause }) => cause,
                Err(Exit::Failed(error)) if error.is_miss() => error.to_string(),
                Err(Exit::Failed(Error::Violation(violation))) => {
                    self.refuse(std::slice::from_ref(&violation))?;
                    return Err(Error::from(violation).into());
                }
                Err(exit) => return Err(exit),
            };
            self.miss(cause).await?;
            backoff.pause().await?;
        }
        Ok(())
    }

    /// Tells the app that its work went into no round, and ends the session if it may not try again.
    async fn miss(&mut self, cause: String) -> Result<(), Exit> {
        self.reporter.report(Progress::Missed { cause }).await;
        if self.paid_failures >= MOST_PAID_FAILURES {
            return Err(Exit::Over("cohorts-failed".into()));
        }
        self.wait.count_lost_work()
    }

    /// Fails if any of the violations is one of policy.
    fn refuse(&self, violations: &[Violation]) -> Result<(), Error> {
        let shortfall = Shortfall::new(violations, self.offer, &self.client.policy);
        shortfall.map_or(Ok(()), |shortfall| Err(shortfall.into()))
    }

    fn budget(&self) -> Budget<'a> {
        Budget { client: self.client, task: self.endpoint.task, guarantee: self.offer.privacy }
    }

    async fn attempt(&mut self) -> Result<Outcome, Exit> {
        let task = self.endpoint.task;
        if self.work.may_count_twice()
            && let Some((cohort, ticket)) =
                self.client.remember(task, |known| known.unconfirmed.take())
        {
            let member = Member::new(self.endpoint, cohort, ticket);
            return self.confirm(&member, member.outcome().await);
        }
        // The app has no say once the cohort is sealed: leaving then would cost the others.
        let (cohort, secrets, roster, encoding) = loop {
            self.wait_until_eligible().await?;
            self.take_over().await?;
            self.await_last_upload().await?;
            let ineligible = until_ineligible(self.eligibility);
            let joined = match select(pin!(self.join()), pin!(ineligible)).await {
                Either::Left((joined, _)) => Some(joined),
                Either::Right(_) => None,
            };
            match joined {
                None => self.start_afresh().await,
                // A late copy of an earlier request made this ticket a member, which shared nothing.
                Some(Err(Exit::Failed(error))) if error.code() == Code::Conflict.as_str() => {
                    self.start_afresh().await;
                    return Ok(Outcome::Aborted { cause: error.to_string() });
                }
                Some(joined) => break joined?,
            }
        };

        let mut member = Member::new(self.endpoint, cohort, self.ticket);
        let budget = self.budget().in_cohort(encoding, roster.sizing)?;
        budget.check().await?;
        let input = self.work.encode(cohort, encoding, &roster)?;
        // The aggregator knows by their dedup tags who has evaluated or reported.
        let device = self.work.may_count_twice().then_some(self.device);
        let outcome = member
            .aggregate(secrets, &roster, budget, input, self.reporter, (self.eligibility, device))
            .await;
        let counted = matches!(outcome, Ok(Outcome::Committed { counted: true, .. }));
        self.paid_failures +=
            u32::from(member.has_uploaded && budget.guarantee.is_some() && !counted);
        let outcome = self.confirm(&member, outcome)?;
        if !member.has_uploaded {
            self.leave(false).await;
        } else if let Some(device) =
            device.filter(|_| self.eligibility.is_none_or(Eligibility::has_turn))
        {
            device.note_upload(None).await;
        }
        (self.ticket, self.checked_in) = (new_ticket(), false);
        Ok(outcome)
    }

    /// Returns once the client is eligible, and has a token, by which it knows whose device state
    /// is its own.
    async fn wait_until_eligible(&mut self) -> Result<(), Exit> {
        let (eligibility, endpoint, reporter) = (self.eligibility, self.endpoint, self.reporter);
        let has_tried = &mut self.has_tried;
        let wait = async {
            let mut reported = String::new();
            loop {
                let cause = match eligibility {
                    Some(eligibility) => eligibility.hold(true).await,
                    None => None,
                };
                let cause = match cause {
                    Some(cause) if cause == "save-data" => return Err(Exit::Over(cause)),
                    Some(cause) => cause,
                    None => {
                        *has_tried = true;
                        endpoint.authenticate().await?;
                        if takes_turn(eligibility).await {
                            return Ok(());
                        }
                        "other-tab".into()
                    }
                };
                if cause != reported {
                    reported.clone_from(&cause);
                    reporter.tell(Progress::Held { cause });
                }
                sleep(WHILE_HELD).await;
            }
        };
        self.wait.on(wait).await
    }

    /// Gives up the place of a page that was closed, left or frozen while it had one. The
    /// aggregator would keep this client out until that place expired.
    async fn take_over(&mut self) -> Result<(), Exit> {
        if self.checked_in || !self.eligibility.is_some_and(Eligibility::is_alone) {
            return Ok(());
        }
        let last = self.device.last_ticket(self.work.name()).await;
        if let Some(ticket) = last.filter(|_| last != self.noted) {
            self.wait
                .on(self.endpoint.post(None, &ticket, &Request::Leave { diverged: false }))
                .await?;
        }
        self.noted = Some(self.ticket);
        self.device.note_ticket(self.work.name(), self.noted).await;
        Ok(())
    }

    /// A round of several cohorts stays open after one is summed. A client that was stopped,
    /// reloaded or restarted since its upload must not join that round again.
    async fn await_last_upload(&mut self) -> Result<(), Exit> {
        if !self.work.may_count_twice() {
            return Ok(());
        }
        let Some((cohort, ticket)) = self.device.last_upload().await else { return Ok(()) };
        self.reporter.report(Progress::Held { cause: "last-round".into() }).await;
        match self.wait.on(Member::new(self.endpoint, cohort, ticket).outcome()).await {
            Err(Exit::Failed(error)) if error.is_miss() => {}
            outcome => drop(outcome?),
        }
        self.device.note_upload(None).await;
        Ok(())
    }

    /// Does the work, and waits until a cohort is sealed with this client in it.
    async fn join(&mut self) -> Result<(CohortId, Advertised, Roster, Option<Encoding>), Exit> {
        self.prepare().await?;
        let (secrets, advert) = Advertised::new(&mut UnwrapErr(SysRng));
        let request = Request::Advertise { version: self.version, advert: Box::new(advert) };
        let Reply::Joined { cohort, joined, needed } =
            self.wait.on(self.endpoint.post(None, &self.ticket, &request)).await?
        else {
            return Err(Error::unexpected_reply("advertise").into());
        };
        self.reporter.report(Progress::Waiting { joined, needed }).await;
        let member = Member::new(self.endpoint, cohort, self.ticket);
        let waiting = |joined, needed| self.reporter.tell(Progress::Waiting { joined, needed });
        match self.wait.on(member.poll(Step::Advertise, waiting)).await? {
            Reply::Roster(roster, encoding) => Ok((cohort, secrets, roster, encoding)),
            _ => Err(Error::unexpected_reply("advertise").into()),
        }
    }

    /// Frees this client's place, if the aggregator can be told quickly.
    pub async fn leave(&mut self, diverged: bool) {
        if self.checked_in {
            let once = Endpoint { patience: Some(Duration::ZERO), reporter: None, ..self.endpoint };
            let leave = Request::Leave { diverged: diverged && self.offer.privacy.is_none() };
            let request = once.post(None, &self.ticket, &leave);
            let reply = within(Some(self.options.leave_timeout), request).await;
            self.checked_in = !matches!(reply, Some(Ok(_)));
        }
    }

    /// Leaves the next call no ticket to give up, unless the aggregator may still know this one.
    pub async fn end(&self) {
        if !self.checked_in && self.eligibility.is_some_and(Eligibility::is_alone) {
            self.device.note_ticket(self.work.name(), None).await;
        }
    }

    async fn start_afresh(&mut self) {
        self.leave(false).await;
        (self.ticket, self.checked_in) = (new_ticket(), false);
    }

    /// If the outcome is out of reach, the next session asks for it before it joins another cohort.
    fn confirm(
        &self,
        member: &Member<'_>,
        outcome: Result<Outcome, Error>,
    ) -> Result<Outcome, Exit> {
        let Err(Error::Network { .. }) = outcome else { return Ok(outcome?) };
        if self.work.may_count_twice() {
            let unconfirmed = Some((member.cohort, member.ticket));
            self.client.remember(self.endpoint.task, |known| known.unconfirmed = unconfirmed);
        }
        Err(Exit::Over("unconfirmed".into()))
    }

    /// Waits for a place and does the work, starting again whenever the model moves on meanwhile.
    async fn prepare(&mut self) -> Result<(), Exit> {
        let schema = self.options.schema.as_deref();
        let evaluates = matches!(self.work, Work::Evaluate(_));
        let check_in = self.work.check_in(schema, None).await;
        let (endpoint, ticket, budget) = (self.endpoint, self.ticket, self.budget());
        let mut place = Place { endpoint, ticket, check_in, budget };
        self.reporter.report(Progress::Queued).await;
        self.checked_in = true;
        let mut reply = self.wait.on(place.admission()).await?;
        loop {
            if let Reply::Closed { version, .. } = reply
                && self.options.outlasts_pause
            {
                self.version = version;
                reply = self.wait.on(place.outlast_pause(reply)).await?;
            }
            let pace;
            (self.version, self.offer, pace) = match reply {
                Reply::Plan(ref plan) => {
                    (plan.model.version, plan.offer(evaluates), plan.heartbeat)
                }
                Reply::Survey(ref plan) => (plan.window, plan.offer(), plan.heartbeat),
                Reply::Closed { reason, version } => {
                    self.version = version;
                    return Err(Exit::Over(reason));
                }
                _ => return Err(Error::unexpected_reply("check-in").into()),
            };
            self.refuse(&self.client.policy.violations(self.offer))?;
            self.budget().check().await?;
            // A dedup tag depends on the version.
            let informed = self.work.check_in(schema, Some(self.version)).await;
            if informed != place.check_in {
                place.check_in = informed;
                reply = self.wait.on(place.admission()).await?;
                continue;
            }
            let training = self.work.prepare(&reply, self.reporter);
            let newer = match select(pin!(training), pin!(place.heartbeat(&reply, pace))).await {
                Either::Left((trained, _)) => trained.map(|()| None),
                Either::Right((newer, _)) => newer.map(Some),
            };
            let Some(newer) = newer? else { return Ok(()) };
            if !matches!(newer, Reply::Closed { .. }) {
                self.miss("the task moved on before this client had finished".into()).await?;
            }
            reply = newer;
        }
    }
}

async fn takes_turn(eligibility: Option<&Eligibility>) -> bool {
    let Some(eligibility) = eligibility else { return true };
    eligibility.take_turn().await
}

/// Returns once the client is no longer eligible to train.
async fn until_ineligible(eligibility: Option<&Eligibility>) {
    let Some(eligibility) = eligibility else { return std::future::pending().await };
    loop {
        sleep(WHILE_TRAINING).await;
        if eligibility.hold(false).await.is_some() || !eligibility.take_turn().await {
            return;
        }
    }
}
