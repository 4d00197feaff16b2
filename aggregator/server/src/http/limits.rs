//! The checks of rate, size and time that every request passes before its route sees it.

use std::sync::Arc;
use std::time::Instant;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::CONNECTION;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use covey_rounds::unknown_cohort;
use covey_shared::wire::MAX_MESSAGE_BYTES;
use covey_shared::{Code, Refusal};
use tokio::time::timeout;

use super::admin;
use super::app::{App, Target, is_report};
use super::body::{BodyReader, discard, discard_if_unread};
use super::capacity::Caller;
use super::connections::Connection;
use super::error::HttpError;
use super::proxies::client_address;
use crate::routing::Destination;

/// No message is near this size but a member's shares and its upload.
const MAX_PUBLIC_BYTES: usize = 8 * 1024;

/// A certificate seldom names a node's private address, so the other nodes may do without TLS.
pub async fn require_tls(
    State(app): State<Arc<App>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    if connection.lacks_tls() && !app.is_from_peer(&request) {
        return hang_up(Code::Malformed.because("this port speaks HTTPS"));
    }
    next.run(request).await
}

pub async fn enforce(
    State(app): State<Arc<App>>,
    Extension(connection): Extension<Arc<Connection>>,
    target: Result<Target, HttpError>,
    request: Request,
    next: Next,
) -> Response {
    let is_from_peer = app.is_from_peer(&request);
    let address = client_address(connection.address, request.headers(), &app.access.proxies);
    let per_second = app.capacity.request_rate();
    // The node that forwards a request has counted it.
    let allows =
        |caller| is_from_peer || app.rate.allows(address, caller, per_second, Instant::now());
    let cohort = match target {
        Ok(target) => look_up_cohort(&app, &target, || allows(Caller::Public)).await,
        Err(_) => None,
    };
    let caller = match cohort {
        Some(Ok(())) => Caller::Member,
        _ if admin::has_token(&app, &request) => Caller::Operator,
        _ => Caller::Public,
    };
    if !connection.take_permit(caller) {
        discard(request.into_body().into_data_stream());
        return hang_up(Code::Unavailable.because("the aggregator has too many open connections"));
    }
    if !allows(caller) {
        discard(request.into_body().into_data_stream());
        let message = format!("an address may send {per_second} requests a second");
        return HttpError::from(Code::RateLimited.because(message)).into_response();
    }
    // A report is paced by the memory budget, once its origin, token and length have passed.
    if is_report(&request) {
        return next.run(request.map(discard_if_unread)).await;
    }
    // An upload is paced by the memory budget, and timed by its cohort.
    // The admin routes read a body only once they have checked the token, within their own limits.
    let path = request.uri().path();
    if (caller == Caller::Member && path.ends_with("/upload")) || path.starts_with("/v1/admin/") {
        return next.run(request).await;
    }
    let (parts, body) = request.into_parts();
    let limit = if caller == Caller::Member { MAX_MESSAGE_BYTES } else { MAX_PUBLIC_BYTES };
    match timeout(app.request_timeout, read(body, limit)).await {
        Ok(Ok(body)) => next.run(Request::from_parts(parts, body)).await,
        // A client whose cohort was lost must hear that, and not that its shares are too large.
        Ok(Err(refusal)) => {
            HttpError::from(cohort.and_then(Result::err).unwrap_or(refusal)).into_response()
        }
        Err(_) => hang_up(Code::Timeout.because("the request took too long to arrive")),
    }
}

/// Whether some node is running the cohort that the URL names, if it names one. Anyone can name
/// one, so the database is asked only if the public rate allows it.
async fn look_up_cohort(
    app: &App,
    target: &Target,
    may_ask: impl Fn() -> bool,
) -> Option<Result<(), Refusal>> {
    let (task, id) = (&target.task, target.parameter("cohort").parse().ok()?);
    let place = match app.node.locate(task, id).await {
        // A poll is small, and may be for the open cohort, of which the database knows nothing.
        Ok(None) if target.parameter("route") != "poll" && may_ask() => {
            app.node.look_up(task, id).await
        }
        place => place,
    };
    Some(place.and_then(|place| {
        place
            .filter(|place| !matches!(place, Destination::Store))
            .map(drop)
            .ok_or_else(unknown_cohort)
    }))
}

async fn read(body: Body, limit: usize) -> Result<Body, Refusal> {
    let mut bytes = Vec::new();
    BodyReader::new(body, limit)?.fill(&mut bytes, usize::MAX).await?;
    Ok(bytes.into())
}

pub fn hang_up(refusal: Refusal) -> Response {
    ([(CONNECTION, "close")], HttpError::from(refusal)).into_response()
}
