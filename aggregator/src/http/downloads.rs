//! The routes from which clients get a model.

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use covey_shared::Code;
use covey_shared::wire::Reply;

use super::Target;
use super::error::HttpError;

pub async fn model(target: Target) -> Result<impl IntoResponse, HttpError> {
    let info = target.coordinator.model_info(target.head().await?);
    Ok(([(CACHE_CONTROL, "no-store")], Reply::Model(info).encode()))
}

/// A blob's name is its hash, so any cache may keep it for good.
pub async fn blob(target: Target) -> Result<impl IntoResponse, HttpError> {
    let coordinator = &target.coordinator;
    let missing = || Code::NotFound.because("the task has no such blob");
    let digest = target.parameter("digest").parse().map_err(|_| missing())?;
    let body = match coordinator.cached_blob(digest) {
        Some(bytes) => Body::from(bytes),
        None => {
            let stored = coordinator.store.open_blob(&coordinator.task.name, digest).await?;
            Body::from_stream(stored.ok_or_else(missing)?.into_stream())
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
