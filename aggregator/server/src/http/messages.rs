//! The routes to which clients post the protocol's messages, which `limits` has read and bounded,
//! and `forward` has found to belong on this node.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderMap, Method};
use bytes::Bytes;
use covey_rounds::{hold_time, unknown_cohort};
use covey_shared::secagg::Step;
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, Refusal, Ticket};

use super::app::{App, Target};
use super::error::HttpError;
use super::forward::{Here, Placed};
use super::waiting::Hold;
use crate::coordinator::{Application, TokenSubject};
use crate::metrics::METRICS;
use crate::node::{Destination, Node};
use crate::runner::Running;

type Answer = Result<Vec<u8>, HttpError>;

/// What a URL's `{route}` may be. Anything else stays out of labels, and is passed to no other node.
pub const ROUTES: [&str; 8] =
    ["check-in", "evaluate", "report", "advertise", "leave", "poll", "share", "unmask"];
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub fn misrouted(request: &Request<'_>) -> Refusal {
    Code::Malformed.because(format!("a {} message does not belong on this route", request.route()))
}

fn decode<'a>(bytes: &'a [u8], route: &str) -> Result<(Ticket, Request<'a>), Refusal> {
    let (ticket, request) = Request::decode(bytes)?;
    if request.route() == route { Ok((ticket, request)) } else { Err(misrouted(&request)) }
}

pub fn cohort_id(target: &Target) -> Result<CohortId, Refusal> {
    target
        .parameter("cohort")
        .parse()
        .map_err(|_| Code::Malformed.because("a cohort's id is 32 hex digits"))
}

/// The sealed cohort to which a Share, Upload or Unmask message goes.
pub fn running(place: &Destination) -> Result<&Arc<Running>, Refusal> {
    match place {
        Destination::Cohort(running) => Ok(running),
        Destination::Host(_) => Err(Code::OutOfOrder.because("the cohort has not sealed yet")),
        Destination::Store | Destination::Elsewhere(_) => Err(unknown_cohort()),
    }
}

pub async fn to_task(
    State(app): State<Arc<App>>,
    Extension(Here(place)): Placed,
    subject: Option<Extension<TokenSubject>>,
    target: Target,
    headers: HeaderMap,
    bytes: Bytes,
) -> Answer {
    let Destination::Host(coordinator) = &*place else {
        unreachable!("a task's messages go to its host")
    };
    let (ticket, request) = decode(&bytes, target.parameter("route"))?;
    let reply = match request {
        Request::CheckIn { schema } => {
            let wait = Hold::new(&target, &headers).left();
            coordinator.check_in(&ticket, schema, subject.as_deref(), wait).await?
        }
        Request::Evaluate { schema, version, dedup_tag } => {
            let subject = subject.as_deref();
            coordinator
                .evaluate(&ticket, Application { schema, version, dedup_tag, subject })
                .await?
        }
        Request::Report { schema, dedup_tag } => {
            let (version, subject) = (None, subject.as_deref());
            coordinator.report(&ticket, Application { schema, version, dedup_tag, subject }).await?
        }
        Request::Advertise { version, advert } if coordinator.workloads().knows(&ticket) => {
            coordinator
                .apply_to_workloads(|all, now| all.advertise(&ticket, version, &advert, now))?
        }
        Request::Advertise { version, advert } => {
            coordinator.apply(|rounds, now| rounds.advertise(&ticket, version, &advert, now))?
        }
        Request::Leave { diverged } => {
            let member_of = coordinator.apply(|rounds, _| {
                if diverged && rounds.count_diverged(&ticket) {
                    METRICS.count_diverged(target.task.name(), 1);
                }
                rounds.leave(&ticket)
            });
            if let Some(cohort) =
                member_of.or(coordinator.apply_to_workloads(|all, _| all.leave(&ticket)))
            {
                // Apart, since a client that leaves does not wait long for the reply.
                let told = async move { leave(&app.node, &target, cohort, ticket).await };
                tokio::spawn(told).await.expect("leaving does not panic")?;
            }
            Reply::Accepted
        }
        other => return Err(misrouted(&other).into()),
    };
    Ok(reply.encode())
}

/// Tells a cohort not to wait for a member. If that fails, it waits until its time-out.
async fn leave(node: &Node, target: &Target, id: CohortId, ticket: Ticket) -> Result<(), Refusal> {
    let mut place = node.locate(&target.task, id).await?;
    if let Some(Destination::Host(coordinator)) = &place {
        // It has sealed just now, and this returns once it is with its node.
        let _ = coordinator
            .poll(id, &ticket, Step::Advertise, hold_time(&target.task.task.round))
            .await;
        place = node.locate(&target.task, id).await?;
    }
    match place {
        Some(Destination::Cohort(running)) => running.apply(|cohort, _| cohort.leave(&ticket)),
        Some(Destination::Elsewhere(peer)) => {
            let path = format!("/v1/tasks/{}/cohorts/{id}/leave", target.task.name());
            let request = node.cluster.peers.request(&peer, Method::POST, &path);
            let _ = request
                .body(Request::Leave { diverged: false }.encode(&ticket))
                .timeout(LEAVE_TIMEOUT)
                .send()
                .await;
        }
        _ => {}
    }
    Ok(())
}

pub async fn to_cohort(
    State(app): State<Arc<App>>,
    Extension(Here(place)): Placed,
    target: Target,
    headers: HeaderMap,
    bytes: Bytes,
) -> Answer {
    let (ticket, request) = decode(&bytes, target.parameter("route"))?;
    match request {
        Request::Poll(step) => {
            let hold = Hold::new(&target, &headers);
            return Ok(poll(&app.node, &target, &place, &ticket, step, hold).await?.encode());
        }
        Request::Share(shares) => {
            running(&place)?.apply(|cohort, _| cohort.share(&ticket, shares))?
        }
        Request::Unmask(reveal) => {
            running(&place)?.apply(|cohort, _| cohort.unmask(&ticket, &reveal))?
        }
        Request::Leave { .. } => running(&place)?.apply(|cohort, _| cohort.leave(&ticket)),
        other => return Err(misrouted(&other).into()),
    }
    Ok(Reply::Accepted.encode())
}

async fn poll(
    node: &Node,
    target: &Target,
    place: &Destination,
    ticket: &Ticket,
    step: Step,
    hold: Hold,
) -> Result<Reply, Refusal> {
    let (task, id) = (&target.task, cohort_id(target)?);
    let moved;
    let place = match place {
        Destination::Host(coordinator) => {
            match coordinator.poll(id, ticket, step, hold.left()).await {
                Err(refusal) if refusal.code == Code::UnknownCohort => {
                    moved = node.look_up(task, id).await?.ok_or(refusal)?;
                    &moved
                }
                reply => return reply,
            }
        }
        place => place,
    };
    match place {
        Destination::Cohort(running) => running.poll(ticket, step, hold.left()).await,
        Destination::Store => node.runner.stored_outcome(task, id, ticket, step, hold.left()).await,
        // The client asks again, and is then sent straight to the cohort's node.
        Destination::Host(_) | Destination::Elsewhere(_) => {
            let clients = node.cluster.view().open.get(&id).map_or(0, |cohort| cohort.clients);
            Ok(Reply::Pending { joined: clients, needed: clients })
        }
    }
}
