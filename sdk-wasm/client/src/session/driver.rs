//! The loop of a session: wait until eligible, get a plan, do the work, and give it to a sum.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use covey_shared::policy::Offer;
use covey_shared::wire::{Reply, Request};
use futures_util::future::{AbortRegistration, Abortable, Either, select};

use super::admission::Admission;
use super::cohort::{self, Member};
use super::options::{SessionOptions, SessionResult};
use super::state::{Ending, Session, new_ticket};
use super::wait::Wait;
use super::{batch, unsent};
use crate::client::Client;
use crate::context::Context;
use crate::error::Error;
use crate::job::Job;
use crate::lock::lock;
use crate::platform::{Boxed, Platform, fast_rng};
use crate::progress::{Progress, Reporter};
use crate::transport::{Backoff, Endpoint};

/// How often eligibility is checked while the client is held back.
const WHILE_HELD: Duration = Duration::from_millis(250);
/// Uploads that cost privacy and count in no round. Whatever fails the sums could else use up
/// a client's whole budget.
const MOST_PAID_FAILURES: u32 = 2;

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
            has_tried: false,
            checked_in: false,
            ticket: new_ticket(cx),
            noted: None,
            wait: Wait::new(cx.platform, options.max_wait),
            offer: Offer::default(),
            reported: None,
            unsent: None,
            paid_failures: 0,
            rounds: 0,
            version: 0,
        };
        session.boxed(stop).await
    }
}

/// Fetches a page's code for one protocol. A session outlasts a time offline, so this does too. Any
/// other failure shows when the code is called.
async fn load_protocol(platform: &dyn Platform, offer: Offer) {
    let load = async || {
        if offer.helper.is_some() {
            return batch::load().await;
        }
        cohort::load().await?;
        if offer.has_client_noise() { cohort::load_sampler().await } else { Ok(()) }
    };
    while load().await.is_err() && platform.is_offline() {
        platform.sleep(WHILE_HELD).await;
    }
}

impl<'a> Session<'a> {
    /// The box shows that a native session may change threads. It also keeps the code in this crate,
    /// or a page would download twice what the driver shares with the protocols.
    #[inline(never)]
    fn boxed(self, stop: AbortRegistration) -> Boxed<'a, Result<SessionResult, Error>> {
        Box::pin(self.run(stop))
    }

    async fn run(mut self, stop: AbortRegistration) -> Result<SessionResult, Error> {
        let ending = Abortable::new(self.contribute(), stop).await.unwrap_or(Err(Error::Aborted));
        if let Some(name) = self.unsent.take().filter(|_| self.options.eligibility.is_withdrawn()) {
            unsent::remove(self.cx.client, &name).await;
        }
        if let Err(error) = &ending {
            self.leave(error.code() == "diverged").await;
        }
        // The next session has no ticket to give up, unless the aggregator may still know this one.
        if !self.checked_in && self.options.eligibility.is_alone() {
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
        let hidden = self.work.hidden_failure();
        #[cfg(not(target_arch = "wasm32"))]
        let hidden = hidden.map(|own| Error::Hidden { failure: own.into(), version: self.version });
        match hidden.or(unreached) {
            Some(error) => Err(error),
            None => Ok(SessionResult { rounds: self.rounds, reason, version: self.version }),
        }
    }

    async fn contribute(&mut self) -> Result<(), Error> {
        let mut backoff = Backoff::new();
        while self.options.rounds.is_none_or(|wanted| self.rounds < wanted) {
            let ending = match self.attempt().await {
                Err(error) if error.is_miss() => Ending::Missed(error.to_string()),
                Err(Error::Violation(violation)) => {
                    self.refuse(std::slice::from_ref(&violation))?;
                    return Err(violation.into());
                }
                ending => ending?,
            };
            let rounds = self.rounds + 1;
            let (version, progress) = match ending {
                Ending::Committed(version) => (version, Progress::Committed { version, rounds }),
                Ending::Uploaded(version) => (version, Progress::Uploaded { version, rounds }),
                Ending::Held => {
                    // Whatever a server with batches answers, it is not asked again at once.
                    if self.offer.helper.is_some() {
                        self.wait.sleep(WHILE_HELD).await?;
                    }
                    continue;
                }
                Ending::Missed(cause) => {
                    self.miss(cause).await?;
                    backoff.pause(self.cx.platform).await?;
                    continue;
                }
            };
            (self.rounds, self.version) = (rounds, version);
            (self.wait, backoff) =
                (Wait::new(self.cx.platform, self.options.max_wait), Backoff::new());
            self.cx.reporter.report(progress).await;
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

    async fn attempt(&mut self) -> Result<Ending, Error> {
        let Context { client, task, platform, .. } = self.cx;
        let is_round = self.work.may_count_twice();
        if is_round
            && let Some((cohort, ticket)) = client.remember(task, |known| known.unconfirmed.take())
        {
            let member = Member::new(self.cx, cohort, ticket);
            let outcome = member.outcome().await;
            return member.confirm(outcome, is_round).map(Ending::from);
        }
        self.wait_until_eligible().await?;
        let left = unsent::left_for(self).await;
        if !left.is_empty() {
            unsent::resend_in(self, left).await?.await?;
        }
        if is_round && let Some(version) = client.remember(task, |known| known.resent.take()) {
            return Ok(Ending::Uploaded(version));
        }
        self.take_over().await?;
        self.await_last_upload().await?;

        let eligibility = &self.options.eligibility;
        let plan = eligibility.unless_lapsed(platform, self.prepare()).await;
        let plan = match self.after(plan).await? {
            ControlFlow::Continue(plan) => plan,
            ControlFlow::Break(ending) => return Ok(ending),
        };
        let protocol = match self.offer.helper {
            Some(_) => batch::take_part(self, &plan).await,
            None => cohort::take_part(self, &plan).await,
        };
        protocol?.await
    }

    /// Only cohorts hold a place for a client, and one that pins a helper joins none.
    fn may_get_place(&self) -> bool {
        self.offer.helper.is_none() && self.cx.client.policy.helpers.is_empty()
    }

    /// Returns once the client is eligible, and has a token, by which it knows whose device state
    /// is its own.
    async fn wait_until_eligible(&mut self) -> Result<(), Error> {
        let (eligibility, endpoint, reporter) =
            (&self.options.eligibility, self.cx.endpoint, self.cx.reporter);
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
        if self.checked_in || !self.may_get_place() || !self.options.eligibility.is_alone() {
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

    /// Waits for a plan and does the work, starting again whenever the model moves on meanwhile.
    async fn prepare(&mut self) -> Result<Reply, Error> {
        let check_in = self.check_in(None).await;
        let (cx, ticket, budget) = (self.cx, self.ticket, self.budget());
        if self.reported.is_some() {
            // The next plan comes only when that batch has filled, which may take hours.
            budget.check().await?;
        }
        let mut admission = Admission { endpoint: cx.endpoint, ticket, check_in, budget };
        let held = self.reported.map(|_| Progress::Held { cause: "last-round".into() });
        cx.reporter.report(held.unwrap_or(Progress::Queued)).await;
        self.checked_in |= self.may_get_place();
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
            let has_helper = self.offer.helper.is_some();
            self.checked_in = !has_helper;
            if has_helper && self.noted.take().is_some() {
                cx.note_ticket(self.work.name(), None).await;
            }
            self.refuse(&cx.client.policy.violations(self.offer))?;
            self.budget().check().await?;
            // A dedup tag depends on the version.
            let informed = self.check_in(Some(self.version)).await;
            if informed != admission.check_in {
                admission.check_in = informed;
                reply = self.wait.on(admission.request()).await?;
                continue;
            }
            let (offer, work, plan) = (self.offer, self.work.prepare(cx, &reply), &reply);
            let work = async {
                // The code comes beside the model, since a visit may be short.
                let mut loading = pin!(load_protocol(cx.platform, offer));
                match select(loading.as_mut(), work).await {
                    Either::Left(((), work)) => work.await,
                    Either::Right((done, _)) => {
                        done?;
                        loading.await;
                        Ok(())
                    }
                }
            };
            let heartbeat = async {
                match has_helper {
                    true => std::future::pending().await,
                    false => admission.heartbeat(plan, pace).await,
                }
            };
            let newer = match select(pin!(work), pin!(heartbeat)).await {
                Either::Left((done, _)) => done.map(|()| None),
                Either::Right((newer, _)) => newer.map(Some),
            };
            let Some(newer) = newer? else { return Ok(reply) };
            if !matches!(newer, Reply::Closed { .. }) {
                self.miss("the task moved on before this client had finished".into()).await?;
            }
            reply = newer;
        }
    }
}
