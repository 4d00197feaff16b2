//! The operator's routes, all behind the admin token.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use covey_shared::{Code, Digest};

use super::error::HttpError;
use super::{App, Target};
use crate::coordinator::Coordinator;
use crate::export::Format;
use crate::record::TaskStatus;
use crate::store::StoreError;

pub fn has_token(app: &App, request: &Request) -> bool {
    let header = request.headers().get(AUTHORIZATION);
    let token = header.and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    token.map(Digest::of) == Some(app.access.admin_token)
}

pub async fn authorize(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    if !has_token(&app, &request) {
        return Err(Code::Unauthorized.because("the admin token is missing or wrong").into());
    }
    Ok(next.run(request).await)
}

pub async fn show(target: Target) -> Result<Json<TaskStatus>, HttpError> {
    Ok(Json(target.coordinator.status().await?))
}

pub async fn pull(target: Target) -> Result<Vec<u8>, HttpError> {
    let format = Format::from_ending(target.parameter("format"))
        .ok_or_else(|| Code::NotFound.because("a model's format is onnx or safetensors"))?;
    let Coordinator { store, task, graph, .. } = &*target.coordinator;
    let head = target.head().await?;
    let (skeleton, weights) =
        (store.blob(&task.name, graph.digest).await?, store.blob(&task.name, head.weights).await?);
    let task = task.clone();
    let file = tokio::task::spawn_blocking(move || {
        format.write(&skeleton, &weights, &task.data, head.version)
    });
    Ok(file
        .await
        .expect("exporting does not panic")
        .map_err(|error| StoreError::Damaged(error.to_string()))?)
}
