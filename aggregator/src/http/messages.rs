//! The routes to which clients post the protocol's messages.

use std::pin::pin;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use covey_shared::encoding::Encoding;
use covey_shared::secagg::server::Upload;
use covey_shared::wire::{MAX_MESSAGE_BYTES, Reply, Request, UPLOAD_OVERHEAD};
use covey_shared::{Code, CohortId, Refusal, Ticket};
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use super::body::BodyReader;
use super::error::HttpError;
use super::{App, Target};
use crate::kernels::Kernels;

type Answer = Result<Vec<u8>, HttpError>;

async fn read_message(body: Body) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::new();
    BodyReader::new(body, MAX_MESSAGE_BYTES)?.fill(&mut bytes, usize::MAX).await?;
    Ok(bytes)
}

fn misrouted(request: &Request<'_>) -> Refusal {
    Code::Malformed.because(format!("a {} message does not belong on this route", request.route()))
}

fn decode<'a>(bytes: &'a [u8], route: &str) -> Result<(Ticket, Request<'a>), Refusal> {
    let (ticket, request) = Request::decode(bytes)?;
    if request.route() == route { Ok((ticket, request)) } else { Err(misrouted(&request)) }
}

fn cohort_id(target: &Target) -> Result<CohortId, Refusal> {
    target
        .parameter("cohort")
        .parse()
        .map_err(|_| Code::Malformed.because("a cohort's id is 32 hex digits"))
}

pub async fn to_task(target: Target, body: Body) -> Answer {
    let (bytes, coordinator) = (read_message(body).await?, &target.coordinator);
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

pub async fn to_cohort(target: Target, body: Body) -> Answer {
    let (bytes, coordinator) = (read_message(body).await?, &target.coordinator);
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

/// An upload is read whole before it is added, so one that is cut off adds nothing.
pub async fn upload(State(app): State<Arc<App>>, target: Target, body: Body) -> Answer {
    let (id, coordinator) = (cohort_id(&target)?, target.coordinator.clone());
    let parameters = coordinator.rounds().head().encoding.layout().values;
    let widest = Encoding::first(parameters as u32).layout().bytes();
    let reader = BodyReader::new(body, widest + UPLOAD_OVERHEAD)?;
    let (bytes, _reserved) = receive_upload(&app, &target, id, reader).await?;
    let add = tokio::task::spawn_blocking(move || match Request::decode(&bytes)? {
        (ticket, Request::Upload(masked)) => {
            let upload = Upload::new(masked);
            coordinator
                .apply(|rounds, _| rounds.cohort(id)?.upload(&ticket, &upload, Kernels::best().add))
        }
        (_, other) => Err(misrouted(&other)),
    });
    add.await.expect("adding an upload does not panic")?;
    Ok(Reply::Accepted.encode())
}

/// Spends memory only on a member whose upload is due, and tells the cohort that it is not silent
/// while it is held back or its bytes are arriving.
async fn receive_upload<'a>(
    app: &'a App,
    target: &Target,
    id: CohortId,
    mut reader: BodyReader,
) -> Result<(Vec<u8>, SemaphorePermit<'a>), Refusal> {
    let mut bytes = Vec::new();
    reader.fill(&mut bytes, Ticket::LEN).await?;
    let (ticket, _) = Request::split_ticket(&bytes)?;
    let heard = || target.coordinator.hear_upload(id, &ticket);

    let size = heard()? + UPLOAD_OVERHEAD;
    let mut reservation = pin!(app.uploads.reserve(size));
    let reserved = loop {
        match timeout(target.coordinator.task.round.step_timeout / 4, &mut reservation).await {
            Ok(reserved) => break reserved,
            Err(_) => heard()?,
        };
    };
    reader.lower_limit(size)?;
    bytes.reserve_exact(size - bytes.len());
    while let Some(chunk) = reader.next().await? {
        bytes.extend_from_slice(&chunk);
        heard()?;
    }
    Ok((bytes, reserved))
}
