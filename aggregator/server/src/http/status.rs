//! What any client may know of a task.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use covey_store::{Page, Summary};
use serde_json::json;

use super::app::{App, Target};
use super::error::HttpError;

pub async fn show(
    State(app): State<Arc<App>>,
    Target { task: stored, .. }: Target,
) -> Result<impl IntoResponse, HttpError> {
    let (store, task) = (app.node.store(), &stored.task);
    let (Summary { state, round, version, published, .. }, ..) = store.outline(&task.name).await?;
    let mut status =
        json!({ "state": state, "round": round, "version": version, "published": published });
    if task.helper.is_some()
        && let Some(batch) = app.node.client_counts(&stored).await.batch
    {
        status["batch"] = json!({ "reports": batch.reports, "needed": batch.needed });
        status["helper"] = json!(batch.helper);
    }
    if task.evaluate.as_ref().is_some_and(|evaluate| evaluate.public) {
        status["evaluations"] =
            json!(store.evaluations(&task.name, Page::latest_results(None)).await?);
    }
    if let Some(statistics) = task.statistics.as_ref().filter(|statistics| statistics.public) {
        status["statistics"] = json!(store.public_windows(&task.name, statistics).await?);
    }
    Ok(([(CACHE_CONTROL, "no-store")], Json(status)))
}
