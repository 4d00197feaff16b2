//! The routes to which clients post the protocol's messages, which `limits` has read and bounded.

use bytes::Bytes;
use covey_shared::wire::{Reply, Request};
use covey_shared::{Code, CohortId, Refusal, Ticket};

use super::Target;
use super::error::HttpError;

type Answer = Result<Vec<u8>, HttpError>;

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

pub async fn to_task(target: Target, bytes: Bytes) -> Answer {
    let coordinator = &target.coordinator;
    let (ticket, request) = decode(&bytes, target.parameter("route"))?;
    let reply = match request {
        Request::CheckIn { schema } => {
            coordinator.check_in(&ticket, schema, target.query.brief).await?
        }
        Request::Advertise { version, advert } => {
            coordinator.apply(|rounds, now| rounds.advertise(&ticket, version, &advert, now))?
        }
        Request::Leave => {
            coordinator.apply(|rounds, _| rounds.leave(&ticket));
            Reply::Accepted
        }
        other => return Err(misrouted(&other).into()),
    };
    Ok(reply.encode())
}

pub async fn to_cohort(target: Target, bytes: Bytes) -> Answer {
    let coordinator = &target.coordinator;
    let (id, (ticket, request)) = (cohort_id(&target)?, decode(&bytes, target.parameter("route"))?);
    match request {
        Request::Poll(step) => {
            return Ok(coordinator.poll(id, &ticket, step, target.query.brief).await?.encode());
        }
        Request::Share(shares) => {
            coordinator.apply(|rounds, _| rounds.cohort(id)?.share(&ticket, shares))?
        }
        Request::Unmask(reveal) => {
            coordinator.apply(|rounds, _| rounds.cohort(id)?.unmask(&ticket, &reveal))?
        }
        other => return Err(misrouted(&other).into()),
    }
    Ok(Reply::Accepted.encode())
}
