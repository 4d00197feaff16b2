//! The routes under /v1/nodes: what nodes say to each other, besides forwarding clients' messages.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use covey_rounds::record::ClientCounts;
use covey_shared::Code;

use super::app::App;
use super::error::HttpError;

pub fn routes(app: Arc<App>) -> Router<Arc<App>> {
    Router::new()
        .route("/v1/nodes/{node}/wake", post(wake))
        .route("/v1/nodes/{node}/ready", get(ready))
        .route("/v1/nodes/{node}/try-blobs", post(try_blobs))
        .route("/v1/nodes/{node}/crowds/{id}", get(client_counts))
        .route_layer(from_fn_with_state(app, guard))
}

/// Lets in another node that means this one.
async fn guard(
    State(app): State<Arc<App>>,
    Path(parameters): Path<Vec<String>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    if !app.is_from_peer(&request) {
        return Err(Code::Unauthorized.because("only the cluster's nodes may call this").into());
    }
    if parameters[0] != app.node.cluster.view().me.as_str() {
        return Err(Code::NotFound.because("another node has this address now").into());
    }
    Ok(next.run(request).await)
}

async fn wake(State(app): State<Arc<App>>) -> Result<(), HttpError> {
    // Apart, so that it goes on if the sender stops waiting.
    let refresh = tokio::spawn(async move { app.node.cluster.refresh().await });
    Ok(refresh.await.expect("reading the view does not panic")?)
}

async fn ready(State(app): State<Arc<App>>) -> Result<(), HttpError> {
    let stopping = || Code::Unavailable.because("the node is stopping").into();
    (!app.node.cluster.is_leaving()).then_some(()).ok_or_else(stopping)
}

/// It writes, since a full store can still be read.
async fn try_blobs(State(app): State<Arc<App>>) -> Result<(), HttpError> {
    Ok(app.node.store().try_blob_write().await?)
}

async fn client_counts(
    State(app): State<Arc<App>>,
    Path((_, task)): Path<(String, String)>,
) -> Json<ClientCounts> {
    Json(app.node.own_client_counts(&task).unwrap_or_default())
}
