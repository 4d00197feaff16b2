//! Answers the check-ins and the offers of a task that has a helper. Nothing is kept of a client: the
//! store applies the same rules to its report, and these only spare it work that would not count.
#![allow(clippy::result_large_err, reason = "both sides are responses")]

use std::time::Duration;

use covey_shared::batch::{BatchId, Kind};
use covey_shared::evaluation::DedupTag;
use covey_shared::wire::Reply;
use covey_shared::{Code, Digest};

use crate::batches::{Batches, Choice, OfferRequest, Work};
use crate::call::{Call, Now, Response, Topic};
use crate::check_in::{
    ASK_AGAIN, Answer, busy, check_schema, closed, evaluation_bins, may_contribute, stopping,
    too_soon, unbarred, within_budget,
};
use crate::evaluation::is_asked;
use crate::facts::{Declined, Facts, Participation, Query, Who};
use crate::host::Host;
use crate::names;
use crate::statistics::{need_model, no_statistics};

/// For a client that could not be held for as long as it has to wait.
const SOON: Reply = Reply::ComeBack(Duration::from_millis(100));

pub fn train(
    host: &mut Host,
    call: &mut Call<'_>,
    schema: Option<&str>,
    origin: Option<&str>,
    reported: Option<BatchId>,
    now: Now,
) -> Answer {
    need_model(&host.task)?;
    check_schema(&host.task, schema)?;
    takes(host, &call.facts, Kind::Training, now)?;
    if let Some(subject) = call.subject {
        may_contribute(host, &call.facts, names::subject(&host.id, subject), host.latest)?;
    }
    let batches = batches(host)?;
    origin.map(|origin| batches.admit(origin, now)).transpose()?;
    Ok(match batches.training_plan(call, origin, reported, now) {
        Some(plan) => batches.assign(plan, now).into(),
        None => call.hold(Topic::Places, SOON, now.steady),
    })
}

pub fn evaluate(
    host: &mut Host,
    Call { facts, subject, .. }: &Call<'_>,
    schema: Option<&str>,
    wanted: Option<u32>,
    dedup_tag: Option<DedupTag>,
    now: Now,
) -> Answer {
    takes(host, facts, Kind::Evaluation, now)?;
    let bins = evaluation_bins(&host.task)?;
    check_schema(&host.task, schema)?;
    let plan = match batches(host)?.plan_in_use(Kind::Evaluation, wanted, now) {
        Some(plan) => plan,
        None => {
            let version = match wanted {
                Some(version) => version,
                None => facts.need(facts.published, Query::Published)?.unwrap_or(host.latest),
            };
            let (model, scoring) = facts.need(facts.model, Query::Model { version, bins })?;
            batches(host)?.planner.plan(Work::Evaluate(model, scoring)).0
        }
    };
    let is_for_plan =
        |tag: &DedupTag| matches!(&plan, Reply::Plan(own) if own.model.version == tag.version);
    if let Some(tag @ DedupTag { version, .. }) = dedup_tag.filter(is_for_plan) {
        let is_training = takes(host, facts, Kind::Training, now).is_ok();
        if is_training && !is_asked(&host.task, tag) {
            return Err(closed("not-asked", version));
        }
        let name = subject.map(|subject| names::subject(&host.id, subject));
        if host.guarantee.is_some() {
            has_not_counted(host, facts, tag, name, "already-evaluated")?;
            name.map(|name| within_budget(host, facts, name, version)).transpose()?;
        } else {
            name.map(|name| unbarred(facts, name, version)).transpose()?;
            let name = subject.map(|subject| names::evaluator(&host.id, version, subject));
            has_not_counted(host, facts, tag, name, "already-evaluated")?;
        }
        return Ok(batches(host)?.assign(plan, now).into());
    }
    Ok(plan.into())
}

pub fn report(
    host: &mut Host,
    Call { facts, subject, .. }: &Call<'_>,
    schema: Option<&str>,
    dedup_tag: Option<DedupTag>,
    now: Now,
) -> Answer {
    let window = takes(host, facts, Kind::Statistics, now)?;
    check_schema(&host.task, schema)?;
    let in_use = batches(host)?.plan_in_use(Kind::Statistics, Some(window), now);
    let plan = in_use.unwrap_or(batches(host)?.planner.plan(Work::Report { window }).0);
    // One that has no dedup tag yet only learns the window.
    let Some(tag) = dedup_tag.filter(|tag| tag.version == window) else { return Ok(plan.into()) };
    let name = subject.map(|subject| names::subject(&host.id, subject));
    has_not_counted(host, facts, tag, name, "already-reported")?;
    name.map(|name| may_contribute(host, facts, name, window)).transpose()?;
    Ok(batches(host)?.assign(plan, now).into())
}

/// For a client that has done its work on `version`, and is ready to upload.
pub fn offer(
    host: &mut Host,
    call: &mut Call<'_>,
    request: OfferRequest<'_>,
    version: u32,
    dedup_tag: Option<DedupTag>,
    now: Now,
) -> Answer {
    let current = takes(host, &call.facts, request.kind, now)?;
    let work = match request.kind {
        Kind::Training => Some(Work::Train),
        Kind::Evaluation => call.facts.model.map(|(model, scoring)| Work::Evaluate(model, scoring)),
        Kind::Statistics => Some(Work::Report { window: current }),
    };
    batches(host)?.admit(request.origin, now)?;
    let batch = match batches(host)?.choose(call, request, work, now) {
        Choice::Batch(batch) => batch,
        Choice::Wait => return Err(call.hold(Topic::Places, SOON, now.steady)),
        Choice::Later => {
            let later = Reply::ComeBack(Duration::from_secs(1));
            return Err(call.hold(Topic::Places, later, now.steady));
        }
        Choice::Late => return Err(late(version)),
        Choice::NeedsWork => {
            let bins = evaluation_bins(&host.task)?;
            return Err(match &call.facts.failure {
                None => Response::Read(Query::Model { version, bins }),
                Some(refusal) if refusal.code == Code::UnknownVersion => late(version),
                Some(refusal) => refusal.clone().into(),
            });
        }
    };
    // A client pays as soon as it has an offer, so it must not get one that the store would refuse.
    if request.kind != Kind::Training || call.subject.is_some() || dedup_tag.is_some() {
        let query = Query::Declined { batch, dedup_tag };
        if let Some(declined) = call.facts.need(call.facts.declined, query)? {
            return Err(decline(host, declined, version));
        }
    }
    Ok(batches(host)?.offer(batch, now).into())
}

/// For the messages of a cohort.
pub fn no_cohorts(host: &Host) -> Response {
    let message = format!(
        "task {:?} has a helper, so its clients upload once and join no cohort; this client cannot \
         do that, so upgrade @covey/sdk",
        host.task.name
    );
    Code::UnsupportedProtocol.because(message).into()
}

fn batches(host: &mut Host) -> Answer<&mut Batches> {
    // The task had a helper when the client checked in.
    let gone = || Code::Late.because("the task has no helper; check in again").into();
    host.batches.as_mut().ok_or_else(gone)
}

/// Fails unless the task takes this kind of work now. Gives the latest version, or the open window.
fn takes(host: &mut Host, facts: &Facts, kind: Kind, now: Now) -> Answer<u32> {
    if host.is_retired {
        return Err(ASK_AGAIN.into());
    }
    let (task, is_paused, latest) = (host.task.clone(), host.is_paused, host.latest);
    let planner = &batches(host)?.planner;
    let (current, run) = match kind {
        Kind::Training => need_model(&task).map(|()| (latest, None))?,
        Kind::Evaluation => evaluation_bins(&task).map(|_| (latest, None))?,
        Kind::Statistics => {
            let job = planner.statistics.as_ref().ok_or_else(|| no_statistics(&task))?;
            (job.window(now.wall).0, Some(job.run))
        }
    };
    if kind == Kind::Training && planner.rounds_left() == 0 {
        return Err(closed("task-ended", current));
    }
    if is_paused && kind != Kind::Evaluation {
        return Err(closed("paused", current));
    }
    if facts.is_stopping {
        return Err(stopping());
    }
    if let Some(run) = run
        && facts.need(facts.window_closed, Query::WindowClosed { run, window: current })?
    {
        return Err(closed("window-closed", current));
    }
    Ok(current)
}

/// Fails for a client whose device or subject has `counted` for the version or window of its tag.
fn has_not_counted(
    host: &Host,
    facts: &Facts,
    DedupTag { version, digest }: DedupTag,
    subject: Option<Digest>,
    counted: &str,
) -> Answer<()> {
    let who = Who { dedup_tag: names::device(&host.id, version, &digest), subject };
    match facts.need(facts.participation, Query::Participation { who, version })? {
        Participation::Free => Ok(()),
        Participation::Member => Err(busy(&host.task)),
        Participation::Counted => Err(closed(counted, version)),
    }
}

fn decline(host: &Host, declined: Declined, version: u32) -> Response {
    match declined {
        Declined::Barred => closed("barred", version),
        Declined::BudgetSpent => closed("budget-spent", version),
        Declined::AlreadyEvaluated => closed("already-evaluated", version),
        Declined::AlreadyReported => closed("already-reported", version),
        Declined::TooSoon(wait) => too_soon(wait),
        Declined::InBatch => busy(&host.task),
        // The batch has filled since the host last counted.
        Declined::Late | Declined::NonceTaken => SOON.into(),
        Declined::NoDedupTag => {
            Code::Malformed.because(format!("the offer has no dedup tag for {version}")).into()
        }
    }
}

fn late(version: u32) -> Response {
    let message =
        format!("no batch takes work by that plan for {version} any more; check in again");
    Code::Late.because(message).into()
}
