//! Receives a report for a batch. Any node takes it, and answers once it is stored.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;
use bytes::Bytes;
use covey_rounds::{Declined, TokenSubject};
use covey_shared::batch::{BatchId, Part};
use covey_shared::vector::Layout;
use covey_shared::wire::{REPORT_OVERHEAD, Reply, Request};
use covey_shared::{Code, Refusal};
use covey_store::{NewReport, Stored};
use tokio::sync::Notify;

use super::app::{App, Target};
use super::body::BodyReader;
use super::budget::{Budget, Sender};
use super::error::HttpError;
use super::waiting::answer_upload;
use crate::intake::Intake;
use crate::metrics::METRICS;

/// A report has `--request-timeout` to arrive, and a second more for each so many bytes.
const SLOWEST_RATE: u64 = 4096;

pub async fn receive(
    State(app): State<Arc<App>>,
    Extension((budget, intake)): Extension<(Arc<Budget>, Arc<Intake>)>,
    subject: Option<Extension<TokenSubject>>,
    target: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<Body, HttpError> {
    let malformed = |_| Code::Malformed.because("a batch's id is 32 hex digits");
    let batch: BatchId = target.parameter("batch").parse().map_err(malformed)?;
    let task = target.task;
    let Some(layout) = app.node.store().batch_layout(task.name(), batch).await? else {
        METRICS.count_reports(task.name(), "late", 1);
        return Err(late().into());
    };
    let size = layout.upload_bytes() + REPORT_OVERHEAD;
    let declared: Option<usize> =
        headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    match declared {
        Some(length) if length > size => return Err(wrong_length(Code::TooLarge, layout).into()),
        Some(length) if length < layout.upload_bytes() => {
            return Err(wrong_length(Code::Malformed, layout).into());
        }
        _ => {}
    }

    let whole = Arc::new(Notify::new());
    let arrived = whole.clone();
    let work = async move {
        let silence = app.request_timeout;
        let time_limit = silence + Duration::from_secs(size as u64 / SLOWEST_RATE);
        let sender = Sender { size, silence, time_limit, member: None };
        let mut bytes = Vec::new();
        let reserved =
            sender.read(&budget, BodyReader::new(body, size)?, &mut bytes, &arrived).await?;
        let subject = subject.map(|Extension(subject)| subject);
        let decoded =
            tokio::task::spawn_blocking(move || decode(batch, layout, bytes.into(), subject));
        let (report, version) = decoded.await.expect("decoding a report does not panic")?;
        let verdict = intake.store(task.clone(), batch, report, reserved).await?;
        METRICS.count_reports(task.name(), outcome(verdict), 1);
        verdict.map_or_else(|declined| answer(declined, version), |_| Ok(Reply::Accepted))
    };
    answer_upload(&headers, &whole, work).await
}

/// Also gives the version or window that the report's dedup tag is for.
fn decode(
    batch: BatchId,
    layout: Layout,
    bytes: Bytes,
    subject: Option<TokenSubject>,
) -> Result<(NewReport, u32), Refusal> {
    let (_, request) = Request::decode(&bytes)?;
    let Request::Submit { nonce, sealed, masked, dedup_tag } = request else {
        let route = request.route();
        return Err(Code::Malformed.because(format!("a {route} message is not a report")));
    };
    let part = Part::new(nonce, sealed, layout, masked);
    let part = part.ok_or_else(|| wrong_length(Code::Malformed, layout))?;
    let report = NewReport::new(batch, part, bytes.slice_ref(masked), subject, dedup_tag);
    Ok((report, dedup_tag.map_or(0, |tag| tag.version)))
}

fn outcome(verdict: Result<Stored, Declined>) -> &'static str {
    match verdict {
        Ok(Stored::Now) => "stored",
        Ok(Stored::Before) => "repeated",
        Err(Declined::Late) => "late",
        Err(_) => "refused",
    }
}

fn answer(declined: Declined, version: u32) -> Result<Reply, Refusal> {
    let closed = |reason: &str| Ok(Reply::Closed { reason: reason.into(), version });
    match declined {
        Declined::Late => Err(late()),
        Declined::Barred => closed("barred"),
        Declined::BudgetSpent => closed("budget-spent"),
        Declined::InBatch | Declined::AlreadyReported => closed("already-reported"),
        Declined::AlreadyEvaluated => closed("already-evaluated"),
        // Times on the wire are whole milliseconds.
        Declined::TooSoon(wait) => Ok(Reply::ComeBack(wait + Duration::from_millis(1))),
        Declined::NonceTaken => {
            Err(Code::Conflict.because("the batch has another report with this nonce"))
        }
        Declined::NoDedupTag => Err(Code::Malformed
            .because("this report needs a dedup tag for its batch's version or window")),
    }
}

fn late() -> Refusal {
    Code::Late.because("the batch is full, closed or expired")
}

fn wrong_length(code: Code, layout: Layout) -> Refusal {
    code.because(format!(
        "a report for this batch is a vector of {} bytes, and at most {REPORT_OVERHEAD} more",
        layout.upload_bytes()
    ))
}
