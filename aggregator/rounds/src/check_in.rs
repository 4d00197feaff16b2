//! Decides whether a client may train, evaluate or report. After a query, the check runs again from
//! the top, with one more fact.
#![allow(clippy::result_large_err, reason = "both sides are responses")]

use std::time::Duration;

use covey_shared::evaluation::DedupTag;
use covey_shared::task::Task;
use covey_shared::wire::Reply;
use covey_shared::{Code, Digest, Refusal};

use crate::call::{Call, Now, Response};
use crate::evaluation::is_asked;
use crate::facts::{Facts, Participation, Query, SubjectRecord, Who};
use crate::host::Host;
use crate::names;
use crate::statistics::{need_model, no_model, no_statistics};
use crate::training::Halt;

/// A client that must wait longer asks again after this long, and so hears of a change of settings.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10 * 60);
/// For a call whose answers from the store are out of date, or whose host is no longer the task's.
pub const ASK_AGAIN: Reply = Reply::ComeBack(Duration::ZERO);

/// The error is why the client gets no further just now.
pub type Answer<T = Response> = Result<T, Response>;

pub fn train(host: &mut Host, call: &mut Call<'_>, schema: Option<&str>, now: Duration) -> Answer {
    let subject = call.subject.map(|subject| names::subject(&host.id, subject));
    // Only a ticket that would be let in for the first time is asked about.
    let stamp = host.rounds.as_ref().and_then(|rounds| rounds.stamp(&call.ticket));
    let stamp = stamp.map(|stamp| stamp + host.measurements.handovers);
    let newcomer = subject.zip(stamp).filter(|_| host.cohorts.of(&call.ticket).is_none());
    if let Some((subject, stamp)) = newcomer {
        call.facts.stamp.get_or_insert(stamp);
        may_contribute(host, &call.facts, subject, host.latest)?;
    }
    let rounds = host.rounds.as_mut().ok_or_else(|| no_model(&host.task))?;
    if host.is_retired {
        return Err(ASK_AGAIN.into());
    }
    check_schema(&host.task, schema)?;
    match rounds.halted() {
        Some((Halt::Ended, version)) => return Err(closed("task-ended", version)),
        Some((Halt::Paused, version)) => return Err(closed("paused", version)),
        Some((Halt::Stopping, _)) => return Err(stopping()),
        None => host.cohorts.refuse_spent(&call.ticket)?,
    }
    // Under noise a subject does one thing at a time, or both could take its last participation.
    let is_busy = |subject| rounds.has_subject(subject) || host.measurements.has_subject(subject);
    match newcomer {
        Some((subject, _)) if is_busy(&subject) => Err(busy(&host.task)),
        Some(_) if call.facts.stamp != stamp => Err(ASK_AGAIN.into()),
        _ => Ok(rounds.admit(call, subject, now)),
    }
}

pub fn evaluate(
    host: &mut Host,
    call: &mut Call<'_>,
    schema: Option<&str>,
    wanted: Option<u32>,
    dedup_tag: Option<DedupTag>,
    now: Duration,
) -> Answer {
    let task = &host.task;
    let bins = evaluation_bins(task)?;
    check_schema(task, schema)?;
    with_place(host, call, wanted, now, |host, call, version, is_new| {
        let (facts, dedup_tag) = (&call.facts, dedup_tag.filter(|tag| tag.version == version));
        if let Some(dedup_tag) = dedup_tag.filter(|_| is_new) {
            may_evaluate(host, call, dedup_tag)?;
        }
        if is_new || host.measurements.plan(version).is_none() {
            let model = match facts.need(facts.model, Query::Model { version, bins }) {
                // Its weights were removed while others gathered for it.
                Err(Err(refusal)) if wanted.is_none() && refusal.code == Code::UnknownVersion => {
                    host.measurements.stop_following();
                    return Err(busy(&host.task));
                }
                model => model?,
            };
            host.measurements.open(&mut host.cohorts, version, Some(model));
        }
        dedup_tag.inspect(|_| host.measurements.clear(&call.ticket));
        let plan = host.measurements.plan(version).ok_or_else(|| busy(&host.task))?;
        Ok(Reply::Plan(Box::new(plan)).into())
    })
}

/// Fails for a client that is not to score the version of its dedup tag, or not just now.
fn may_evaluate(host: &mut Host, call: &Call<'_>, dedup_tag: DedupTag) -> Answer<()> {
    let (facts, version) = (&call.facts, dedup_tag.version);
    let subject = call.subject.map(|subject| names::subject(&host.id, subject));
    let is_training = host.rounds.as_ref().is_some_and(|rounds| rounds.halted().is_none());
    if is_training && !is_asked(&host.task, dedup_tag) {
        return Err(closed("not-asked", version));
    }
    if host.guarantee.is_none() {
        subject.map(|subject| unbarred(facts, subject, version)).transpose()?;
        let name = |subject| names::evaluator(&host.id, version, subject);
        return is_free(host, call, dedup_tag, call.subject.map(name), "already-evaluated");
    }
    // The subject draws on its budget for training, so it has the name that it has in rounds.
    is_free(host, call, dedup_tag, subject, "already-evaluated")?;
    let Some(subject) = subject else { return Ok(()) };
    if host.rounds.as_ref().is_some_and(|rounds| rounds.has_subject(&subject))
        || within_budget(host, facts, subject, version)?.is_in_round
    {
        return Err(busy(&host.task));
    }
    Ok(())
}

pub fn report(
    host: &mut Host,
    call: &mut Call<'_>,
    schema: Option<&str>,
    dedup_tag: Option<DedupTag>,
    now: Now,
) -> Answer {
    let job = host.measurements.statistics.clone().ok_or_else(|| no_statistics(&host.task))?;
    check_schema(&host.task, schema)?;
    let (open, _) = job.window(now.wall);
    if host.is_paused {
        return Err(closed("paused", open));
    }
    with_place(host, call, Some(open), now.steady, |host, call, window, is_new| {
        host.measurements.open(&mut host.cohorts, window, None);
        // One that has no dedup tag yet only learns the window.
        if let Some(dedup_tag) = dedup_tag.filter(|tag| is_new && tag.version == window) {
            let facts = &call.facts;
            if facts.need(facts.window_closed, Query::WindowClosed { run: job.run, window })? {
                return Err(closed("window-closed", window));
            }
            // A subject's budget outlasts the window, so it has the name that it has in rounds.
            let subject = call.subject.map(|subject| names::subject(&host.id, subject));
            is_free(host, call, dedup_tag, subject, "already-reported")?;
            subject.map_or(Ok(()), |subject| may_contribute(host, facts, subject, window))?;
            host.measurements.clear(&call.ticket);
        }
        Ok(Reply::Survey(Box::new(job.plan(window))).into())
    })
}

/// Gives a client that evaluates or reports a place, which it keeps only if it gets a plan. `plan` is
/// given the place's version, and whether the client is yet to be cleared.
fn with_place(
    host: &mut Host,
    call: &mut Call<'_>,
    wanted: Option<u32>,
    now: Duration,
    plan: impl FnOnce(&mut Host, &Call<'_>, u32, bool) -> Answer,
) -> Answer {
    let (ticket, facts) = (call.ticket, &mut call.facts);
    if facts.is_stopping {
        return Err(stopping());
    }
    host.cohorts.refuse_spent(&ticket)?;
    let serial = host.measurements.place(&ticket).map(|place| place.serial);
    if facts.stamp.is_some() && facts.stamp != serial {
        return Err(ASK_AGAIN.into());
    }
    if wanted.is_none() && serial.is_none() {
        host.measurements.note_published(facts.need(facts.published, Query::Published)?);
    }
    let place = host.measurements.admit(&ticket, wanted, host.latest, now);
    let place = place.ok_or_else(|| busy(&host.task))?;
    facts.stamp = Some(place.serial);
    let (version, is_new) = (place.version, !place.is_cleared);
    plan(host, call, version, is_new).inspect_err(|other| {
        if !matches!(other, Response::Read(_)) {
            host.measurements.leave(&mut host.cohorts, &ticket);
        }
    })
}

/// Fails for a client whose device or subject has another place, is a member, or has `counted`.
fn is_free(
    host: &mut Host,
    Call { ticket, facts, .. }: &Call<'_>,
    DedupTag { version, digest }: DedupTag,
    subject: Option<Digest>,
    counted: &str,
) -> Answer<()> {
    let who = Who { dedup_tag: names::device(&host.id, version, &digest), subject };
    let who = host.measurements.reserve(ticket, who).ok_or_else(|| busy(&host.task))?;
    match facts.need(facts.participation, Query::Participation { who, version })? {
        Participation::Free => Ok(()),
        Participation::Member => Err(busy(&host.task)),
        Participation::Counted => Err(closed(counted, version)),
    }
}

pub fn unbarred(facts: &Facts, subject: Digest, version: u32) -> Answer<SubjectRecord> {
    let record = facts.need(facts.subject, Query::Subject(subject))?;
    if record.is_barred { Err(closed("barred", version)) } else { Ok(record) }
}

/// Fails for a subject that is barred, or has contributed too often.
pub fn within_budget(
    host: &Host,
    facts: &Facts,
    subject: Digest,
    version: u32,
) -> Answer<SubjectRecord> {
    let record = unbarred(facts, subject, version)?;
    let limit = host.guarantee.map(|guarantee| guarantee.max_participations);
    // A member of the open round may yet turn out not to count.
    if limit.is_some_and(|limit| record.uploads >= limit) && !record.is_in_round {
        return Err(closed("budget-spent", version));
    }
    Ok(record)
}

/// Fails also for one that has contributed too lately.
pub fn may_contribute(host: &Host, facts: &Facts, subject: Digest, version: u32) -> Answer<()> {
    let record = within_budget(host, facts, subject, version)?;
    let interval = host.task.round.min_interval;
    if let Some(age) = record.since_counted.filter(|&age| age < interval) {
        return Err(too_soon(interval - age));
    }
    if record.is_in_round { Err(busy(&host.task)) } else { Ok(()) }
}

/// Fails for a task that has no evaluation.
pub fn evaluation_bins(task: &Task) -> Result<u32, Refusal> {
    need_model(task)?;
    let off =
        || Code::NoEvaluation.because(format!("task {:?} has no [evaluate] table", task.name));
    Ok(task.evaluate.as_ref().ok_or_else(off)?.bins)
}

pub fn check_schema(task: &Task, named: Option<&str>) -> Result<(), Refusal> {
    let Some(wanted) = task.data.schema.as_deref().filter(|&wanted| Some(wanted) != named) else {
        return Ok(());
    };
    let message =
        format!("the task needs data of schema {wanted:?}, which this client did not name");
    Err(Code::SchemaMismatch.because(message))
}

/// For a client that has a place or is a member under another ticket, or for which no place is left.
pub fn busy(task: &Task) -> Response {
    Reply::ComeBack((task.round.step_timeout / 4).min(Duration::from_secs(5))).into()
}

/// For a subject that has so much of `round.min_interval` left.
pub fn too_soon(left: Duration) -> Response {
    // Times on the wire are whole milliseconds.
    Reply::ComeBack(left.min(LONGEST_ABSENCE) + Duration::from_millis(1)).into()
}

pub fn closed(reason: &str, version: u32) -> Response {
    Reply::Closed { reason: reason.into(), version }.into()
}

pub fn stopping() -> Response {
    Code::Unavailable.because("the server is stopping").into()
}
