//! Uploads once: gets the offer of a batch, checks it, pays for a report and sends it.

use std::ops::ControlFlow;

use covey_shared::batch::{Accepts, Checked, Expected, Kind, Mismatch, SignedTerms};
use covey_shared::evaluation::DedupTag;
use covey_shared::wire::{Reply, Request};
use wasm_split_helpers::wasm_split;

use super::budget::Payment;
use super::state::{Ending, Session, new_ticket};
use super::unsent::{Sending, Sent, Unsent};
use crate::context::Context;
use crate::error::Error;
use crate::job::{Destination, Input, no_draw};
use crate::platform::{Boxed, Entered, secure_rng};
use crate::progress::{Preview, Progress};

/// Gives the work that was done to `plan` to the open batch.
#[wasm_split(batch, fallible, preload(load))]
pub(super) fn take_part<'a, 'b>(
    session: &'a mut Session<'b>,
    plan: &'a Reply,
) -> Entered<'a, Ending> {
    let upload: Boxed<'a, _> = Box::pin(upload(session, plan));
    Ok(upload)
}

/// An offer that is signed, and is for this client's work.
struct Offered {
    signed: Box<SignedTerms>,
    accepts: Accepts,
    checked: Checked,
    dedup_tag: Option<DedupTag>,
}

async fn upload(session: &mut Session<'_>, plan: &Reply) -> Result<Ending, Error> {
    let (cx, eligibility) = (session.cx, &session.options.eligibility);
    let Context { platform, reporter, .. } = cx;
    let offered = eligibility.unless_lapsed(platform, ask(session, plan)).await;
    let Offered { signed, accepts, checked, dedup_tag } = match session.after(offered).await? {
        ControlFlow::Continue(Some(offered)) => offered,
        ControlFlow::Continue(None) => return Ok(Ending::Held),
        ControlFlow::Break(ending) => return Ok(ending),
    };
    let terms = &signed.terms;
    cx.client.policy.check_sum(terms.min_reports)?;
    let budget = session.budget().in_batch(terms)?;
    budget.check().await?;
    // The helper enforces the expiry, and this only spares the budget. It goes by the server's
    // clock, since a device's may be far off.
    if cx.client.transport.server_time().is_some_and(|now| now > terms.expiry) {
        return Ok(Ending::Missed("the server offered a batch that has expired".into()));
    }
    let batch = terms.digest();
    if budget.has_paid_for(batch).await? {
        // The aggregator holds a client that has named the batch, so one offer of it is no miss.
        return Ok(match session.reported.replace(terms.batch) == Some(terms.batch) {
            true => Ending::Missed("this device already has a report in the open batch".into()),
            false => Ending::Held,
        });
    }

    let to = Destination {
        id: terms.batch.into(),
        encoding: accepts.encoding,
        draw: no_draw,
        clients: terms.max_reports,
        fewest: terms.min_reports,
        staleness: checked.staleness,
        window: None,
    };
    let Input { layout, vector, preview, .. } = session.work.encode(cx, to)?;
    let (nonce, sealed, mask) = checked.seal(layout, &mut secure_rng(platform))?;
    let masked = platform.apply_mask(vector.await, mask).await?.into_bytes();
    let preview = preview.map(|update| Preview::new(update, &masked));
    reporter.report(Progress::Uploading { preview }).await;
    eligibility.heard().await;

    let report = Unsent {
        task: cx.task.into(),
        batch: terms.batch,
        payment: Payment::new(batch, nonce, budget.guarantee),
        guarantee: budget.guarantee,
        round: session.work.may_count_twice().then_some(session.version),
        body: Request::Submit { nonce, sealed, masked: &masked, dedup_tag }
            .encode(&session.ticket)
            .into(),
    };
    drop(masked);
    session.ticket = new_ticket(cx);
    let _sending = Sending::begin(cx.client, cx.task).await;
    session.unsent = Some(report.name());
    report.store(cx.client).await;
    let sent = report.send(cx.client, cx.endpoint).await;
    report.settle(cx.client, &sent).await;
    match sent {
        Ok(Sent::Stored) => {
            session.reported = Some(terms.batch);
            Ok(Ending::Uploaded(session.version))
        }
        // The next attempt begins with the same bytes.
        Ok(Sent::Later(after)) => session.wait.sleep(after).await.map(|()| Ending::Held),
        Ok(Sent::Unpaid(None)) => Ok(Ending::Held),
        Ok(Sent::Unpaid(Some(error))) => Err(error),
        Ok(Sent::Refused(error)) => {
            session.paid_failures += u32::from(budget.guarantee.is_some());
            Err(error)
        }
        Err(Error::Network { .. }) => Err(Error::Over("unconfirmed".into())),
        Err(error) => Err(error),
    }
}

/// `None` if the task was paused meanwhile, and the session is to wait for it.
async fn ask(session: &mut Session<'_>, plan: &Reply) -> Result<Option<Offered>, Error> {
    let (cx, version, reported) = (session.cx, session.version, session.reported);
    let (helper, plan) = match plan {
        Reply::Plan(plan) => (plan.helper, plan.digest()),
        Reply::Survey(plan) => (plan.helper, plan.digest()),
        _ => return Err(Error::unexpected_reply("check-in")),
    };
    let helper = helper.expect("only a plan with a helper leads here");
    let (kind, dedup_tag) = match session.check_in(Some(version)).await {
        Request::Evaluate { dedup_tag, .. } => (Kind::Evaluation, dedup_tag),
        Request::Report { dedup_tag, .. } => (Kind::Statistics, dedup_tag),
        _ => (Kind::Training, None),
    };
    let origin = &*cx.client.origin;
    let request = Request::Offer { origin, kind, version, plan, reported, dedup_tag };
    loop {
        match session.wait.on(cx.endpoint.post(None, &session.ticket, &request)).await? {
            Reply::Offer(signed, accepts) => {
                let expected = Expected { helper, origin, task: cx.task, kind, version, plan };
                let checked = expected.check(&signed, &accepts)?;
                return Ok(Some(Offered { signed, accepts, checked, dedup_tag }));
            }
            Reply::ComeBack(after) => session.wait.sleep(after).await?,
            Reply::Closed { reason, .. }
                if reason == "paused" && session.options.outlasts_pause =>
            {
                return Ok(None);
            }
            Reply::Closed { reason, version } => {
                session.version = version;
                return Err(Error::Over(reason));
            }
            _ => return Err(Error::unexpected_reply("offer")),
        }
    }
}

impl From<Mismatch> for Error {
    fn from(mismatch: Mismatch) -> Self {
        Self::Protocol(mismatch.to_string())
    }
}
