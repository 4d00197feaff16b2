//! Carries the steps of secure aggregation between the client's state machine and the aggregator.

use std::ops::ControlFlow;

use covey_shared::encoding::Encoding;
use covey_shared::privacy::Noise;
use covey_shared::secagg::client::Advertised;
use covey_shared::secagg::{Roster, Step, Terms};
use covey_shared::wire::{Outcome, Reply, Request};
use covey_shared::{CohortId, Ticket};
use wasm_split_helpers::wasm_split;

use super::budget::Budget;
use super::state::{Ending, Session, new_ticket};
use crate::context::Context;
use crate::error::Error;
use crate::job::{Destination, Draw, Input, no_draw};
use crate::platform::{Boxed, Eligibility, Entered, secure_rng};
use crate::progress::{Preview, Progress};

/// Joins a cohort with the work that was done to `plan`, and stays until the cohort ends.
#[wasm_split(cohort, fallible, preload(load))]
pub(super) fn take_part<'a, 'b>(
    session: &'a mut Session<'b>,
    plan: &'a Reply,
) -> Entered<'a, Ending> {
    let contribute: Boxed<'a, _> = Box::pin(contribute(session, plan));
    Ok(contribute)
}

#[wasm_split(noise, fallible, preload(load_sampler))]
pub(super) fn sampler() -> Result<Draw, Error> {
    Ok(Noise::of_client)
}

async fn contribute(session: &mut Session<'_>, plan: &Reply) -> Result<Ending, Error> {
    let (cx, eligibility) = (session.cx, &session.options.eligibility);
    let draw = if session.offer.has_client_noise() { sampler().await? } else { no_draw };
    let joined = eligibility.unless_lapsed(cx.platform, join(session)).await;
    // The app has no say once the cohort is sealed: leaving then would cost the others.
    let (cohort, secrets, roster, encoding) = match session.after(joined).await? {
        ControlFlow::Continue(sealed) => sealed,
        ControlFlow::Break(ending) => return Ok(ending),
    };

    let mut member = Member::new(cx, cohort, session.ticket);
    let budget = session.budget().in_cohort(encoding, roster.sizing)?;
    budget.check().await?;
    let window = roster.window.as_ref();
    let staleness = match (window, plan) {
        (Some(window), Reply::Plan(plan)) => window.staleness(&plan.model).ok_or_else(|| {
            Error::Protocol("its cohort does not list the model that it gave".into())
        })?,
        _ => 0,
    };
    let (clients, fewest) = (roster.sizing.clients(), roster.sizing.min_survivors());
    let to = Destination { id: cohort, encoding, draw, clients, fewest, staleness, window };
    let input = session.work.encode(cx, to)?;
    let notes_upload = session.work.may_count_twice();
    let outcome =
        member.aggregate(secrets, &roster, budget, input, eligibility, notes_upload).await;
    let counted = matches!(outcome, Ok(Outcome::Committed { counted: true, .. }));
    session.paid_failures +=
        u32::from(member.has_uploaded && budget.guarantee.is_some() && !counted);
    let outcome = member.confirm(outcome, notes_upload)?;
    if !member.has_uploaded {
        session.leave(false).await;
    } else if notes_upload && eligibility.has_turn() {
        cx.note_upload(None).await;
    }
    (session.ticket, session.checked_in) = (new_ticket(cx), false);
    Ok(outcome.into())
}

/// Waits until a cohort is sealed with this client in it.
async fn join(
    Session { cx, ticket, version, wait, .. }: &mut Session<'_>,
) -> Result<(CohortId, Advertised, Roster, Option<Encoding>), Error> {
    let (secrets, advert) = Advertised::new(&mut secure_rng(cx.platform));
    let request = Request::Advertise { version: *version, advert: Box::new(advert) };
    let Reply::Joined { cohort, joined, needed } =
        wait.on(cx.endpoint.post(None, ticket, &request)).await?
    else {
        return Err(Error::unexpected_reply("advertise"));
    };
    cx.reporter.report(Progress::Waiting { joined, needed }).await;
    let member = Member::new(*cx, cohort, *ticket);
    let waiting = |joined, needed| cx.reporter.tell(Progress::Waiting { joined, needed });
    match wait.on(member.poll(Step::Advertise, waiting)).await? {
        Reply::Roster(roster, encoding) => Ok((cohort, secrets, roster, encoding)),
        _ => Err(Error::unexpected_reply("advertise")),
    }
}

/// A client as a member of one cohort.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    cx: Context<'a>,
    cohort: CohortId,
    ticket: Ticket,
    /// Whether the aggregator may have the upload, and any privacy that it costs is spent.
    has_uploaded: bool,
}

impl<'a> Member<'a> {
    pub fn new(cx: Context<'a>, cohort: CohortId, ticket: Ticket) -> Self {
        Self { cx, cohort, ticket, has_uploaded: false }
    }

    /// Runs Share, Upload and Unmask. Returns only once it is certain whether the input counted,
    /// so that the client never counts twice.
    async fn aggregate(
        &mut self,
        mut secrets: Advertised,
        roster: &Roster,
        budget: Budget<'_>,
        Input { binding, layout, vector, preview }: Input,
        eligibility: &Eligibility,
        notes_upload: bool,
    ) -> Result<Outcome, Error> {
        let Context { platform, reporter, .. } = self.cx;
        let terms = Terms { cohort: self.cohort, binding, layout };
        let steps = async {
            reporter.report(Progress::Sharing).await;
            secrets.agree_ahead(roster, |agreements| platform.agree(agreements)).await;
            let policy = &budget.client.policy;
            let (shared, shares) =
                secrets.share(&terms, roster, policy, &mut secure_rng(platform))?;
            let reply = self.exchange(Step::Share, &Request::Share(shares)).await?;
            let Reply::Inbox(inbox) = reply else { return Ok(reply) };

            let (uploaded, masked) =
                platform.apply_masks(shared.mask(&inbox, vector.await)?).await?;
            let preview = preview.map(|update| Preview::new(update, masked.as_bytes()));
            reporter.report(Progress::Uploading { preview }).await;
            eligibility.heard().await;
            // A tab that was frozen may wake to find another in this round in its place.
            if !eligibility.take_turn().await {
                let cause = "another tab took over".into();
                return Ok(Reply::Outcome(Outcome::Aborted { cause }));
            }
            if notes_upload {
                self.cx.note_upload(Some((self.cohort, self.ticket))).await;
            }
            budget.spend().await?;
            self.has_uploaded = true;
            let upload = self.exchange(Step::Upload, &Request::Upload(masked.as_bytes()));
            drop(masked);
            let reply = upload.await?;
            let Reply::Dropouts(dropped) = reply else { return Ok(reply) };

            reporter.report(Progress::Unmasking).await;
            self.exchange(Step::Unmask, &Request::Unmask(uploaded.unmask(&dropped)?)).await
        };
        let steps: Result<Reply, Error> = steps.await;
        match steps {
            Err(error) if error.is_miss() => self.outcome().await,
            other => into_outcome(other?),
        }
    }

    pub async fn outcome(&self) -> Result<Outcome, Error> {
        into_outcome(self.poll(Step::Unmask, |_, _| ()).await?)
    }

    /// If the outcome is out of reach and `is_round`, the next session asks for it before it joins
    /// another cohort.
    pub fn confirm(
        self,
        outcome: Result<Outcome, Error>,
        is_round: bool,
    ) -> Result<Outcome, Error> {
        let Err(Error::Network { .. }) = outcome else { return outcome };
        if is_round {
            let unconfirmed = Some((self.cohort, self.ticket));
            self.cx.client.remember(self.cx.task, |known| known.unconfirmed = unconfirmed);
        }
        Err(Error::Over("unconfirmed".into()))
    }

    fn exchange(
        self,
        step: Step,
        request: &Request<'_>,
    ) -> impl Future<Output = Result<Reply, Error>> + use<'a> {
        let (reply, route) =
            (self.cx.endpoint.post(Some(self.cohort), &self.ticket, request), request.route());
        async move {
            match reply.await? {
                Reply::Accepted => self.poll(step, |_, _| ()).await,
                _ => Err(Error::unexpected_reply(route)),
            }
        }
    }

    /// Long-polls for a step's answer, and tells `on_pending` how many have joined and are needed.
    async fn poll(&self, step: Step, mut on_pending: impl FnMut(u32, u32)) -> Result<Reply, Error> {
        let endpoint = self.cx.endpoint;
        loop {
            match endpoint.post(Some(self.cohort), &self.ticket, &Request::Poll(step)).await? {
                Reply::Pending { joined, needed } => on_pending(joined, needed),
                reply => return Ok(reply),
            }
        }
    }
}

fn into_outcome(reply: Reply) -> Result<Outcome, Error> {
    match reply {
        Reply::Outcome(outcome) => Ok(outcome),
        _ => Err(Error::unexpected_reply("a step of the cohort")),
    }
}
