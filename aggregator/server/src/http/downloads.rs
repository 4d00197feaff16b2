//! The routes from which clients get a model.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use covey_shared::Code;

use super::app::{App, Target};
use super::error::HttpError;

pub async fn model(
    State(app): State<Arc<App>>,
    target: Target,
) -> Result<impl IntoResponse, HttpError> {
    let (version, schema) = (target.query.version, target.query.schema.as_deref());
    let downloads = &app.node.cluster.downloads;
    let head = downloads.served(app.node.store(), &target.task, version, schema).await?;
    let training = app.node.store().training(&target.task, head.run).await?;
    Ok(([(CACHE_CONTROL, "no-store")], head.model_info().encode(training.as_ref())))
}

/// A blob's name is its hash, so any cache may keep it for good.
pub async fn blob(
    State(app): State<Arc<App>>,
    target: Target,
) -> Result<impl IntoResponse, HttpError> {
    let (store, task) = (app.node.store(), &target.task);
    let missing = || Code::NotFound.because("the task has no such blob");
    let digest = target.parameter("digest").parse().map_err(|_| missing())?;
    let body = match app.node.cluster.downloads.get(store, task, digest).await? {
        Some(bytes) => Body::from(bytes),
        None => {
            let stored = store.open_blob(task.name(), digest).await?;
            Body::from_stream(stored.ok_or_else(missing)?)
        }
    };
    Ok((
        [
            (CONTENT_TYPE, "application/octet-stream"),
            (CACHE_CONTROL, "public, max-age=31536000, immutable"),
        ],
        body,
    ))
}
