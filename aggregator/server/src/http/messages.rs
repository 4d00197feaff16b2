//! Decodes the protocol's messages, which `limits` has read and bounded, and `forward` has found to
//! belong on this node.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use bytes::Bytes;
use covey_rounds::{Call, TokenSubject, hold_time};

use super::app::{App, Target};
use super::error::HttpError;
use super::forward::Here;
use super::waiting::preferred_wait;
use crate::clock::now;

pub async fn receive(
    State(app): State<Arc<App>>,
    Extension(Here(destination)): Extension<Here>,
    subject: Option<Extension<TokenSubject>>,
    target: Target,
    headers: HeaderMap,
    bytes: Bytes,
) -> Result<Vec<u8>, HttpError> {
    // A client that leaves does not wait long for the reply, so that work goes on without it.
    let is_leaving = target.parameter("route") == "leave";
    let mut wait = hold_time(&target.task.task.round);
    if !is_leaving {
        let preferred = target.query.brief.then(Default::default).or(preferred_wait(&headers));
        wait = preferred.map_or(wait, |preferred| preferred.min(wait));
    }
    let work = async move {
        let (route, limit) = (target.parameter("route"), now().steady + wait);
        let mut call = Call::decode(&bytes, route, target.cohort()?, limit)?;
        call.subject = subject.as_deref();
        Ok(app.node.deliver(&target.task, &destination, call).await?.encode())
    };
    if is_leaving { tokio::spawn(work).await.expect("leaving does not panic") } else { work.await }
}
