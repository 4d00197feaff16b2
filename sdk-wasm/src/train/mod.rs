//! A client's visit: check in, do its work, join a cohort, and again until it has counted enough.

mod budget;
mod cohort;
mod evaluator;
mod mark;
mod materials;
mod respondent;
mod trainer;
mod update;
mod work;

use std::pin::pin;
use std::time::Duration;

use covey_shared::encoding::Encoding;
use covey_shared::secagg::client::Advertised;
use covey_shared::secagg::{Roster, Step};
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{Code, CohortId, Ticket};
use futures_util::future::{AbortRegistration, Abortable, Either, select};
use rand::rand_core::UnwrapErr;
use rand::rngs::SysRng;
use web_time::Instant;

use self::budget::Budget;
use self::cohort::Seat;
pub use self::evaluator::Evaluation;
use self::evaluator::Evaluator;
use self::mark::Marker;
use self::materials::Materials;
pub use self::materials::{Source, Wanted};
use self::respondent::Respondent;
use self::trainer::Trainer;
use self::work::Work;
use crate::platform::{self, Clerk, Gate, sleep, within};
use crate::progress::Reporter;
use crate::transport::{Backoff, Endpoint};
use crate::{Client, Error, Progress};

const FASTEST_HEARTBEAT: Duration = Duration::from_millis(25);
/// How often the gate is asked while it holds the client back, and while it does not.
const WHILE_HELD: Duration = Duration::from_millis(250);
const WHILE_TRAINING: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct TrainOptions {
    /// Scores a version in place of training. That counts as one round.
    pub evaluate: Option<Evaluation>,
    /// How many committed rounds to contribute to. `None`: until the task ends.
    pub rounds: Option<u32>,
    /// The longest wait, per contribution, for a place, for other clients or for the server.
    pub max_wait: Option<Duration>,
    pub schema: Option<String>,
    /// Fixes the order of the examples, and nothing secret.
    pub shuffle_seed: Option<u64>,
    /// How long a client that stops early may spend on telling the aggregator so.
    pub leave_timeout: Duration,
    /// How many values of the update to report with [`Progress::Uploading`].
    pub preview: Option<usize>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            evaluate: None,
            rounds: Some(1),
            max_wait: None,
            schema: None,
            shuffle_seed: None,
            leave_timeout: Duration::from_millis(250),
            preview: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrainResult {
    pub rounds: u32,
    /// An open set: `done`, `task-ended`, `max-wait`, …
    pub reason: String,
    /// The newest version that the client heard of.
    pub version: u32,
}

/// Why an attempt at a round did not reach an outcome.
enum Exit {
    /// The visit is over, for this reason.
    Over(String),
    Failed(Error),
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What the TypeScript layer lends to a call.
#[derive(Clone, Copy)]
pub(crate) struct Page<'a> {
    pub gate: &'a Gate,
    /// Makes the call report statistics.
    pub clerk: Option<&'a Clerk>,
    /// As in [`Evaluation`].
    pub is_device: bool,
}

pub(crate) async fn run(
    client: &Client,
    task: &str,
    source: impl Source,
    options: &TrainOptions,
    page: Option<Page<'_>>,
    stop: AbortRegistration,
    reporter: &Reporter<'_>,
) -> Result<TrainResult, Error> {
    // This also shows that the system's generator works, before anything unwraps it.
    let rng = platform::fast_rng()?;
    let endpoint = Endpoint {
        transport: &client.transport,
        task,
        patience: options.max_wait,
        reporter: Some(reporter),
    };
    let materials = || Materials::new(client, endpoint, source);
    let work = match (page, options.evaluate) {
        (Some(Page { clerk: Some(clerk), is_device, .. }), _) => {
            let marker = Marker { client, task, is_device };
            Work::Report(Respondent { marker, clerk, rng, answered: None })
        }
        (_, Some(wanted)) => Work::Evaluate(Evaluator::new(materials(), wanted)),
        (_, None) => Work::Train(Trainer::new(materials(), options, rng)),
    };
    let mut visit = Visit {
        client,
        endpoint,
        options,
        work,
        gate: page.map(|page| page.gate),
        reporter,
        checked_in: false,
        ticket: new_ticket(),
        wait_left: options.max_wait,
        budget: Budget { client, task, promise: None },
        rounds: 0,
        version: 0,
    };
    let ending =
        Abortable::new(visit.contribute(), stop).await.unwrap_or(Err(Error::Aborted.into()));
    if ending.is_err() {
        visit.leave().await;
    }
    let reason = match ending {
        Ok(()) => "done".into(),
        Err(Exit::Over(reason)) => reason,
        // A server that has answered before is retried until `max_wait`.
        Err(Exit::Failed(Error::Network { .. })) => "max-wait".into(),
        Err(Exit::Failed(error @ Error::BudgetSpent)) => error.code().into(),
        Err(Exit::Failed(error)) => return Err(error),
    };
    if let Some(error) = client.transport.never_reached().filter(|_| visit.checked_in) {
        return Err(error);
    }
    Ok(TrainResult { rounds: visit.rounds, reason, version: visit.version })
}

fn new_ticket() -> Ticket {
    Ticket::random(&mut UnwrapErr(SysRng))
}

struct Visit<'a, S: Source> {
    client: &'a Client,
    endpoint: Endpoint<'a>,
    options: &'a TrainOptions,
    work: Work<'a, S>,
    gate: Option<&'a Gate>,
    reporter: &'a Reporter<'a>,
    /// Whether the aggregator may know the ticket.
    checked_in: bool,
    /// Kept until a cohort seats it, so that a client who was too late keeps its turn.
    ticket: Ticket,
    wait_left: Option<Duration>,
    /// With the last plan's promise.
    budget: Budget<'a>,
    rounds: u32,
    version: u32,
}

impl<S: Source> Visit<'_, S> {
    async fn contribute(&mut self) -> Result<(), Exit> {
        let mut backoff = Backoff::new();
        while self.options.rounds.is_none_or(|wanted| self.rounds < wanted) {
            let cause = match self.attempt().await {
                Ok(Outcome::Committed { version, counted: true }) => {
                    (self.rounds, self.version) = (self.rounds + 1, version);
                    (self.wait_left, backoff) = (self.options.max_wait, Backoff::new());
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
                Err(exit) => return Err(exit),
            };
            self.reporter.report(Progress::Missed { cause }).await;
            backoff.pause().await?;
        }
        Ok(())
    }

    async fn attempt(&mut self) -> Result<Outcome, Exit> {
        let task = self.endpoint.task;
        if self.work.may_count_twice()
            && let Some((cohort, ticket)) =
                self.client.remember(task, |known| known.unconfirmed.take())
        {
            let seat = Seat { endpoint: self.endpoint, cohort, ticket };
            return self.confirm(&seat, seat.outcome().await);
        }
        // The gate has no say once the cohort is sealed: leaving then would cost the others.
        let (cohort, secrets, roster, encoding) = loop {
            self.pass_gate().await?;
            self.await_last_upload().await?;
            let objection = objection(self.gate);
            let joined = match select(pin!(self.join()), pin!(objection)).await {
                Either::Left((joined, _)) => Some(joined),
                Either::Right(_) => None,
            };
            match joined {
                None => self.start_afresh().await,
                // A late copy of an earlier request took the seat, from which nothing was shared.
                Some(Err(Exit::Failed(error))) if error.code() == Code::Conflict.as_str() => {
                    self.start_afresh().await;
                    return Ok(Outcome::Aborted { cause: error.to_string() });
                }
                Some(joined) => break joined?,
            }
        };

        let seat = Seat { endpoint: self.endpoint, cohort, ticket: self.ticket };
        let budget = self.budget.in_cohort(encoding, roster.sizing)?;
        budget.check().await?;
        let input = self.work.encode(cohort, encoding, &roster)?;
        let outcome =
            seat.aggregate(secrets, &roster, budget, input, self.reporter, self.gate).await;
        let outcome = self.confirm(&seat, outcome)?;
        if let Some(gate) = self.gate {
            gate.note_upload(None).await;
        }
        self.ticket = new_ticket();
        Ok(outcome)
    }

    /// A round of several cohorts stays open after one is summed. A client that was stopped or
    /// reloaded since its upload must not join that round again.
    async fn await_last_upload(&mut self) -> Result<(), Exit> {
        let Some(gate) = self.gate else { return Ok(()) };
        let Some((cohort, ticket)) = gate.last_upload().await else { return Ok(()) };
        self.reporter.report(Progress::Held { cause: "last-round".into() }).await;
        self.checked_in = true;
        let seat = Seat { endpoint: self.endpoint, cohort, ticket };
        match limit_wait(&mut self.wait_left, seat.outcome()).await {
            Err(Exit::Failed(error)) if error.is_miss() => {}
            outcome => drop(outcome?),
        }
        gate.note_upload(None).await;
        Ok(())
    }

    async fn pass_gate(&mut self) -> Result<(), Exit> {
        let (Some(gate), reporter) = (self.gate, self.reporter) else { return Ok(()) };
        let wait = async {
            let mut reported = String::new();
            while let Some(cause) = gate.hold(true).await {
                if cause == "save-data" {
                    return Err(Exit::Over(cause));
                }
                if cause != reported {
                    reported.clone_from(&cause);
                    reporter.tell(Progress::Held { cause });
                }
                sleep(WHILE_HELD).await;
            }
            Ok(())
        };
        limit_wait(&mut self.wait_left, wait).await
    }

    /// Does the work, and waits until a cohort is sealed with this client in it.
    async fn join(&mut self) -> Result<(CohortId, Advertised, Roster, Option<Encoding>), Exit> {
        self.prepare().await?;
        let (secrets, advert) = Advertised::new(&mut UnwrapErr(SysRng));
        let request = Request::Advertise { version: self.version, advert: Box::new(advert) };
        let Reply::Joined { cohort, joined, needed } =
            limit_wait(&mut self.wait_left, self.endpoint.post(None, &self.ticket, &request))
                .await?
        else {
            return Err(Error::unexpected_reply("advertise").into());
        };
        self.reporter.report(Progress::Waiting { joined, needed }).await;
        let seat = Seat { endpoint: self.endpoint, cohort, ticket: self.ticket };
        let waiting = |joined, needed| self.reporter.tell(Progress::Waiting { joined, needed });
        match limit_wait(&mut self.wait_left, seat.poll(Step::Advertise, waiting)).await? {
            Reply::Roster(roster, encoding) => Ok((cohort, secrets, roster, encoding)),
            _ => Err(Error::unexpected_reply("advertise").into()),
        }
    }

    /// Frees this client's place, if the aggregator can be told quickly.
    async fn leave(&mut self) {
        if self.checked_in {
            let once = Endpoint { patience: Some(Duration::ZERO), reporter: None, ..self.endpoint };
            let request = once.post(None, &self.ticket, &Request::Leave);
            within(Some(self.options.leave_timeout), request).await;
        }
    }

    async fn start_afresh(&mut self) {
        self.leave().await;
        (self.ticket, self.checked_in) = (new_ticket(), false);
    }

    /// If the outcome is out of reach, the next visit asks for it before it joins another cohort.
    fn confirm(&self, seat: &Seat<'_>, outcome: Result<Outcome, Error>) -> Result<Outcome, Exit> {
        let Err(Error::Network { .. }) = outcome else { return Ok(outcome?) };
        if self.work.may_count_twice() {
            let unconfirmed = Some((seat.cohort, seat.ticket));
            self.client.remember(self.endpoint.task, |known| known.unconfirmed = unconfirmed);
        }
        Err(Exit::Over("unconfirmed".into()))
    }

    /// Waits for a place and does the work, starting again whenever the model moves on meanwhile.
    async fn prepare(&mut self) -> Result<(), Exit> {
        let (endpoint, ticket) = (self.endpoint, self.ticket);
        let schema = self.options.schema.as_deref();
        let mut check_in = self.work.check_in(schema, None).await;
        self.reporter.report(Progress::Queued).await;
        self.checked_in = true;
        let mut reply =
            limit_wait(&mut self.wait_left, admission(endpoint, &ticket, &check_in)).await?;
        loop {
            let pace;
            (self.version, self.budget.promise, pace) = match reply {
                Reply::Plan(ref plan) => (plan.model.version, plan.privacy, plan.heartbeat),
                Reply::Survey(ref survey) => (survey.window, survey.privacy, survey.heartbeat),
                Reply::Closed { reason, version } => {
                    self.version = version;
                    return Err(Exit::Over(reason));
                }
                _ => return Err(Error::unexpected_reply("check-in").into()),
            };
            self.budget.check().await?;
            // A mark depends on the version.
            let informed = self.work.check_in(schema, Some(self.version)).await;
            if informed != check_in {
                check_in = informed;
                let again = admission(endpoint, &ticket, &check_in);
                reply = limit_wait(&mut self.wait_left, again).await?;
                continue;
            }
            let training = self.work.prepare(&reply, self.reporter);
            let news = match select(
                pin!(training),
                pin!(heartbeat(endpoint, &ticket, &check_in, &reply, pace)),
            )
            .await
            {
                Either::Left((trained, _)) => trained.map(|()| None),
                Either::Right((news, _)) => news.map(Some),
            };
            match news? {
                Some(news) => reply = news,
                None => return Ok(()),
            }
        }
    }
}

/// Returns once the gate no longer lets the client train.
async fn objection(gate: Option<&Gate>) {
    let Some(gate) = gate else { return std::future::pending().await };
    loop {
        sleep(WHILE_TRAINING).await;
        if gate.hold(false).await.is_some() {
            return;
        }
    }
}

/// Checks in until the answer is more than "come back".
async fn admission(
    endpoint: Endpoint<'_>,
    ticket: &Ticket,
    check_in: &Request<'_>,
) -> Result<Reply, Error> {
    loop {
        match endpoint.post(None, ticket, check_in).await? {
            Reply::ComeBack(after) => sleep(after).await,
            reply => return Ok(reply),
        }
    }
}

/// Keeps the client's place. Returns only with a reply that makes `plan` obsolete.
async fn heartbeat(
    endpoint: Endpoint<'_>,
    ticket: &Ticket,
    check_in: &Request<'_>,
    plan: &Reply,
    pace: Duration,
) -> Result<Reply, Error> {
    loop {
        sleep(pace.max(FASTEST_HEARTBEAT)).await;
        match (admission(endpoint, ticket, check_in).await?, plan) {
            (Reply::Plan(current), Reply::Plan(plan)) if current == *plan => {}
            (Reply::Survey(current), Reply::Survey(survey)) if current == *survey => {}
            (news, _) => return Ok(news),
        }
    }
}

/// Waits for as long as is `left`, and deducts the time taken.
async fn limit_wait<T, E>(
    left: &mut Option<Duration>,
    wait: impl Future<Output = Result<T, E>>,
) -> Result<T, Exit>
where
    Exit: From<E>,
{
    let began = Instant::now();
    let reply = within(*left, wait).await;
    *left = left.map(|left| left.saturating_sub(began.elapsed()));
    Ok(reply.ok_or_else(|| Exit::Over("max-wait".into()))??)
}
