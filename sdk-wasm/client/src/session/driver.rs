//! The loop of a session: wait until eligible, be admitted, do the work, and join a cohort.

use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::policy::{Offer, Shortfall};
use covey_shared::secagg::client::{Advertised, Violation};
use covey_shared::secagg::{Roster, Step};
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Code, CohortId, Ticket};
use futures_util::future::{AbortRegistration, Abortable, Either, select};

use super::admission::Admission;
use super::budget::Budget;
use super::cohort::Member;
use super::options::{SessionOptions, SessionResult};
use super::wait::Wait;
use crate::client::Client;
use crate::context::Context;
use crate::error::Error;
use crate::job::{Destination, Job, Work};
use crate::lock::lock;
use crate::platform::{Boxed, Eligibility, fast_rng, secure_rng, within};
use crate::progress::{Progress, Reporter};
use crate::transport::{Backoff, Endpoint};

/// How often eligibility is checked while the client is held back.
const WHILE_HELD: Duration = Duration::from_millis(250);
/// Uploads that cost privacy and count in no round. Whatever fails the cohorts could else use up
/// a client's whole budget.
const MOST_PAID_FAILURES: u32 = 2;

struct Session<'a> {
    cx: Context<'a>,
    options: &'a SessionOptions,
    work: &'a mut dyn Work,
    eligibility: &'a Eligibility,
    /// Whether the client has been eligible to try the server.
    has_tried: bool,
    /// Whether the aggregator may know the ticket.
    checked_in: bool,
    /// Kept until a cohort takes it, so that a client who was too late keeps its turn.
    ticket: Ticket,
    /// The last ticket that this call left a note of.
    noted: Option<Ticket>,
    wait: Wait<'a>,
    /// The last for which the work was done.
    plan: Option<Reply>,
    /// That of the last plan.
    offer: Offer,
    paid_failures: u32,
    rounds: u32,
    version: u32,
}

fn new_ticket(cx: Context<'_>) -> Ticket {
    Ticket::random(&mut secure_rng(cx.platform))
}

impl Client {
    /// Contributes to `task` until the options are met or the task takes no more.
    pub async fn run(
        &self,
        task: &str,
        Job(mut work): Job<'_>,
        options: &SessionOptions,
        stop: AbortRegistration,
        on_progress: impl FnMut(Progress) + Send,
    ) -> Result<SessionResult, Error> {
        let (platform, on_progress) = (&*self.transport.platform, Mutex::new(on_progress));
        // This shows that the generator works, before anything unwraps it.
        fast_rng(platform)?;
        let callback = |progress| lock(&on_progress)(progress);
        let reporter = &Reporter::new(platform, &callback);
        let endpoint =
            Endpoint { reporter: Some(reporter), ..self.endpoint(task, options.max_wait) };
        let is_device = options.is_device;
        let cx = Context { client: self, task, platform, reporter, endpoint, is_device };
        let session = Session {
            cx,
            options,
            work: &mut *work,
            eligibility: &options.eligibility,
            has_tried: false,
            checked_in: false,
            ticket: new_ticket(cx),
            noted: None,
            wait: Wait::new(cx.platform, options.max_wait),
            plan: None,
            offer: Offer::default(),
            paid_failures: 0,
            rounds: 0,
            version: 0,
        };
        // Boxed, which shows here that a native session may change threads.
        let session: Boxed<'_, _> = Box::pin(session.run(stop));
        session.await
    }
}

impl<'a> Session<'a> {
    async fn run(mut self, stop: AbortRegistration) -> Result<SessionResult, Error> {
        let ending = Abortable::new(self.contribute(), stop).await.unwrap_or(Err(Error::Aborted));
        if let Err(error) = &ending {
            self.leave(error.code() == "diverged").await;
        }
        // The next session has no ticket to give up, unless the aggregator may still know this one.
        if !self.checked_in && self.eligibility.is_alone() {
            self.cx.note_ticket(self.work.name(), None).await;
        }
        let reason = match ending {
            Ok(()) => "done".into(),
            // A server that has answered before is retried until `max_wait`.
            Err(Error::Network { .. }) => "max-wait".into(),
            Err(Error::Over(reason)) => reason,
            Err(error @ Error::BudgetSpent) => error.code().into(),
            Err(error) => return Err(error),
        };
        let unreached = self.cx.client.transport.never_reached().filter(|_| self.has_tried);
        match self.work.hidden_failure().or(unreached) {
            Some(error) => Err(error),
            None => Ok(SessionResult { rounds: self.rounds, reason, version: self.version }),
        }
    }

    async fn contribute(&mut self) -> Result<(), Error> {
        let mut backoff = Backoff::new();
        while self.options.rounds.is_none_or(|wanted| self.rounds < wanted) {
            let cause = match self.attempt().await {
                Ok(Outcome::Committed { version, counted: true }) => {
                    (self.rounds, self.version) = (self.rounds + 1, version);
                    (self.wait, backoff) =
                        (Wait::new(self.cx.platform, self.options.max_wait), Backoff::new());
                    self.cx
                        .reporter
                        .report(Progress::Committed { version, rounds: self.rounds })
                        .await;
                    continue;
                }
                Ok(Outcome::Committed { .. }) => {
                    "the round closed before this client's upload".into()
                }
                Ok(Outcome::Aborted { cause }) => cause,
                Err(error) if error.is_miss() => error.to_string(),
                Err(Error::Violation(violation)) => {
                    self.refuse(std::slice::from_ref(&violation))?;
                    return Err(violation.into());
                }
                Err(error) => return Err(error),
            };
            self.miss(cause).await?;
            backoff.pause(self.cx.platform).await?;
        }
        Ok(())
    }

    /// Tells the app that its work went into no round, and ends the session if it may not try again.
    async fn miss(&mut self, cause: String) -> Result<(), Error> {
        self.cx.reporter.report(Progress::Missed { cause }).await;
        if self.paid_failures >= MOST_PAID_FAILURES {
            return Err(Error::Over("cohorts-failed".into()));
        }
        self.wait.count_lost_work()
    }

    /// Fails if any of the violations is one of policy.
    fn refuse(&self, violations: &[Violation]) -> Result<(), Error> {
        let shortfall = Shortfall::new(violations, self.offer, &self.cx.client.policy);
        shortfall.map_or(Ok(()), |shortfall| Err(shortfall.into()))
    }

    fn budget(&self) -> Budget<'a> {
        Budget { client: self.cx.client, task: self.cx.task, guarantee: self.offer.privacy }
    }

    async fn attempt(&mut self) -> Result<Outcome, Error> {
        let task = self.cx.task;
        if self.work.may_count_twice()
            && let Some((cohort, ticket)) =
                self.cx.client.remember(task, |known| known.unconfirmed.take())
        {
            let member = Member::new(self.cx, cohort, ticket);
            let outcome = member.outcome().await;
            return self.confirm(&member, outcome);
        }
        // The app has no say once the cohort is sealed: leaving then would cost the others.
        let (cohort, secrets, roster, encoding) = loop {
            self.wait_until_eligible().await?;
            self.take_over().await?;
            self.await_last_upload().await?;
            let ineligible = self.eligibility.lapse(self.cx.platform);
            let joined = match select(pin!(self.join()), pin!(ineligible)).await {
                Either::Left((joined, _)) => Some(joined),
                Either::Right(_) => None,
            };
            match joined {
                None => self.start_afresh().await,
                // A late copy of an earlier request made this ticket a member, which shared nothing.
                Some(Err(error)) if error.code() == Code::Conflict.as_str() => {
                    self.start_afresh().await;
                    return Ok(Outcome::Aborted { cause: error.to_string() });
                }
                Some(joined) => break joined?,
            }
        };

        let mut member = Member::new(self.cx, cohort, self.ticket);
        let budget = self.budget().in_cohort(encoding, roster.sizing)?;
        budget.check().await?;
        let window = roster.window.as_ref();
        let staleness = match (window, &self.plan) {
            (Some(window), Some(Reply::Plan(plan))) => {
                window.staleness(&plan.model).ok_or_else(|| {
                    Error::Protocol("its cohort does not list the model that it gave".into())
                })?
            }
            _ => 0,
        };
        let (clients, fewest) = (roster.sizing.clients(), roster.sizing.min_survivors());
        let to = Destination { id: cohort, encoding, clients, fewest, staleness, window };
        let input = self.work.encode(self.cx, to)?;
        let notes_upload = self.work.may_count_twice();
        let outcome =
            member.aggregate(secrets, &roster, budget, input, self.eligibility, notes_upload).await;
        let counted = matches!(outcome, Ok(Outcome::Committed { counted: true, .. }));
        self.paid_failures +=
            u32::from(member.has_uploaded && budget.guarantee.is_some() && !counted);
        let outcome = self.confirm(&member, outcome)?;
        if !member.has_uploaded {
            self.leave(false).await;
        } else if notes_upload && self.eligibility.has_turn() {
            self.cx.note_upload(None).await;
        }
        (self.ticket, self.checked_in) = (new_ticket(self.cx), false);
        Ok(outcome)
    }

    /// Returns once the client is eligible, and has a token, by which it knows whose device state
    /// is its own.
    async fn wait_until_eligible(&mut self) -> Result<(), Error> {
        let (eligibility, endpoint, reporter) =
            (self.eligibility, self.cx.endpoint, self.cx.reporter);
        let has_tried = &mut self.has_tried;
        let wait = async {
            let mut reported = String::new();
            loop {
                let cause = match eligibility.hold(true).await {
                    Some(cause) if cause == "save-data" => return Err(Error::Over(cause)),
                    Some(cause) => cause,
                    None => {
                        *has_tried = true;
                        endpoint.authenticate().await?;
                        if eligibility.take_turn().await {
                            return Ok(());
                        }
                        "other-tab".into()
                    }
                };
                if cause != reported {
                    reported.clone_from(&cause);
                    reporter.tell(Progress::Held { cause });
                }
                endpoint.platform().sleep(WHILE_HELD).await;
            }
        };
        self.wait.on(wait).await
    }

    /// Gives up the ticket of a page that was closed, left or frozen while it had one. The
    /// aggregator would keep this client out until that ticket expired.
    async fn take_over(&mut self) -> Result<(), Error> {
        if self.checked_in || !self.eligibility.is_alone() {
            return Ok(());
        }
        let last = self.cx.last_ticket(self.work.name()).await;
        if let Some(ticket) = last.filter(|_| last != self.noted) {
            self.wait
                .on(self.cx.endpoint.post(None, &ticket, &Request::Leave { diverged: false }))
                .await?;
        }
        self.noted = Some(self.ticket);
        self.cx.note_ticket(self.work.name(), self.noted).await;
        Ok(())
    }

    /// A round of several cohorts stays open after one is summed. A client that was stopped,
    /// reloaded or restarted since its upload must not join that round again.
    async fn await_last_upload(&mut self) -> Result<(), Error> {
        if !self.work.may_count_twice() {
            return Ok(());
        }
        let Some((cohort, ticket)) = self.cx.last_upload().await else { return Ok(()) };
        self.cx.reporter.report(Progress::Held { cause: "last-round".into() }).await;
        match self.wait.on(Member::new(self.cx, cohort, ticket).outcome()).await {
            Err(error) if error.is_miss() => {}
            outcome => drop(outcome?),
        }
        self.cx.note_upload(None).await;
        Ok(())
    }

    /// Does the work, and waits until a cohort is sealed with this client in it.
    async fn join(&mut self) -> Result<(CohortId, Advertised, Roster, Option<Encoding>), Error> {
        self.prepare().await?;
        let (secrets, advert) = Advertised::new(&mut secure_rng(self.cx.platform));
        let request = Request::Advertise { version: self.version, advert: Box::new(advert) };
        let Reply::Joined { cohort, joined, needed } =
            self.wait.on(self.cx.endpoint.post(None, &self.ticket, &request)).await?
        else {
            return Err(Error::unexpected_reply("advertise"));
        };
        self.cx.reporter.report(Progress::Waiting { joined, needed }).await;
        let member = Member::new(self.cx, cohort, self.ticket);
        let waiting = |joined, needed| self.cx.reporter.tell(Progress::Waiting { joined, needed });
        match self.wait.on(member.poll(Step::Advertise, waiting)).await? {
            Reply::Roster(roster, encoding) => Ok((cohort, secrets, roster, encoding)),
            _ => Err(Error::unexpected_reply("advertise")),
        }
    }

    /// Gives up this client's ticket, if the aggregator can be told quickly.
    async fn leave(&mut self, diverged: bool) {
        if self.checked_in {
            let once =
                Endpoint { patience: Some(Duration::ZERO), reporter: None, ..self.cx.endpoint };
            let leave = Request::Leave { diverged: diverged && self.offer.privacy.is_none() };
            let request = once.post(None, &self.ticket, &leave);
            let reply = within(self.cx.platform, Some(self.options.leave_timeout), request).await;
            self.checked_in = !matches!(reply, Some(Ok(_)));
        }
    }

    async fn start_afresh(&mut self) {
        self.leave(false).await;
        (self.ticket, self.checked_in) = (new_ticket(self.cx), false);
    }

    /// If the outcome is out of reach, the next session asks for it before it joins another cohort.
    fn confirm(
        &self,
        member: &Member<'_>,
        outcome: Result<Outcome, Error>,
    ) -> Result<Outcome, Error> {
        let Err(Error::Network { .. }) = outcome else { return outcome };
        if self.work.may_count_twice() {
            let unconfirmed = Some((member.cohort, member.ticket));
            self.cx.client.remember(self.cx.task, |known| known.unconfirmed = unconfirmed);
        }
        Err(Error::Over("unconfirmed".into()))
    }

    /// Waits for admission and does the work, starting again whenever the model moves on meanwhile.
    async fn prepare(&mut self) -> Result<(), Error> {
        let schema = self.options.schema.as_deref();
        let check_in = self.work.check_in(self.cx, schema, None).await;
        let (endpoint, ticket, budget) = (self.cx.endpoint, self.ticket, self.budget());
        let mut admission = Admission { endpoint, ticket, check_in, budget };
        self.cx.reporter.report(Progress::Queued).await;
        self.checked_in = true;
        let mut reply = self.wait.on(admission.request()).await?;
        loop {
            if let Reply::Closed { version, .. } = reply
                && self.options.outlasts_pause
            {
                self.version = version;
                reply = self.wait.on(admission.outlast_pause(reply)).await?;
            }
            let pace;
            (self.version, self.offer, pace) = match reply {
                Reply::Plan(ref plan) => {
                    (plan.model.version, self.work.offer(plan), plan.heartbeat)
                }
                Reply::Survey(ref plan) => (plan.window, plan.offer(), plan.heartbeat),
                Reply::Closed { reason, version } => {
                    self.version = version;
                    return Err(Error::Over(reason));
                }
                _ => return Err(Error::unexpected_reply("check-in")),
            };
            self.refuse(&self.cx.client.policy.violations(self.offer))?;
            self.budget().check().await?;
            // A dedup tag depends on the version.
            let informed = self.work.check_in(self.cx, schema, Some(self.version)).await;
            if informed != admission.check_in {
                admission.check_in = informed;
                reply = self.wait.on(admission.request()).await?;
                continue;
            }
            let work = self.work.prepare(self.cx, &reply);
            let newer = match select(work, pin!(admission.heartbeat(&reply, pace))).await {
                Either::Left((done, _)) => done.map(|()| None),
                Either::Right((newer, _)) => newer.map(Some),
            };
            let Some(newer) = newer? else {
                self.plan = Some(reply);
                return Ok(());
            };
            if !matches!(newer, Reply::Closed { .. }) {
                self.miss("the task moved on before this client had finished".into()).await?;
            }
            reply = newer;
        }
    }
}
