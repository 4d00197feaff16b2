//! The routes that list, pull, push and publish a task's versions.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use covey_model::state_dict::{Format, NoGraph};
use covey_shared::Code;
use covey_shared::data::Data;
use covey_store::{Notes, Page, Setup, Store, StoreError, Summary, Version};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::extract::{Choice, JsonBody, Name, Named, Paging, Params};
use super::form::PushForm;
use crate::admin::replies::{VERSION_HEADER, VersionList};
use crate::admin::{self, compute, refusal};
use crate::http::error::{HttpError, JsonReply};

/// List versions
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}/versions", params(Name, Paging),
    operation_id = "list_versions",
    responses((status = 200, description = "One page", body = VersionList))
)]
pub async fn versions(named: Named, Params(paging): Params<Paging>) -> JsonReply<VersionList> {
    let setup = named.with_model().await?;
    Ok(Json(VersionList { versions: named.store().versions(setup.name(), paging.into()).await? }))
}

async fn listed(store: &Store, setup: &Setup, version: u32) -> JsonReply<Version> {
    let page = Page { run: None, after: Some(i64::from(version) - 1), limit: 1 };
    let found = store.versions(setup.name(), page).await?.pop();
    Ok(Json(found.ok_or_else(|| refusal(StoreError::Superseded))?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Ending {
    /// `onnx` or `safetensors`
    format: String,
}

/// Pull a version
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}/model/{format}", params(Name, Ending, Choice),
    operation_id = "pull_model",
    responses((
        status = 200, description = "The file", content_type = "application/octet-stream",
        headers(("covey-version" = u32, description = "Which version it is"))
    ))
)]
pub async fn pull(
    named: Named,
    Path(ending): Path<Ending>,
    Params(choice): Params<Choice>,
) -> Result<impl IntoResponse, HttpError> {
    let format = Format::from_ending(&ending.format)
        .ok_or_else(|| Code::NotFound.because("a model's format is onnx or safetensors"))?;
    let (store, (setup, head)) = (named.store(), named.with_version(&choice).await?);
    let blob = async |digest| store.blob(setup.name(), digest).await.map(|blob| blob.bytes);
    let (graph_blob, weights, data) =
        tokio::try_join!(blob(head.graph), blob(head.weights), blob(head.data))?;
    let training = store.training(&setup.stored, head.run).await?;
    let file = compute(move || {
        let data = Data::from_json(&data)?;
        match format.write(&graph_blob, &weights, &data, training.as_ref(), head.version) {
            Ok(file) => Ok(Ok(file)),
            Err(fault) => fault.downcast::<NoGraph>().map(Err),
        }
    });
    let file = file.await.map_err(|fault| StoreError::Damaged(fault.message))?;
    let file = file.map_err(|fault| Code::Conflict.because(fault.to_string()))?;
    Ok(([(VERSION_HEADER, head.version.to_string())], file))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Precondition {
    /// Refuses the push, with `conflict`, unless this is still the latest version
    if_version: Option<u32>,
}

/// Push weights
///
/// They become the next version. Open cohorts fail, and the server optimizer starts afresh.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/versions", params(Name, Precondition),
    operation_id = "push_model",
    request_body(content = PushForm, content_type = "multipart/form-data"),
    responses((status = 201, description = "The new version", body = Version))
)]
pub async fn push(
    named: Named,
    Params(Precondition { if_version }): Params<Precondition>,
    PushForm(model, notes): PushForm,
) -> Result<(StatusCode, Json<Version>), HttpError> {
    let (store, setup) = (named.store(), named.with_model().await?);
    let version = admin::push(store, &setup, model, notes, if_version).await?;
    tracing::info!(task = setup.name(), version, "pushed");
    named.app.node.announce().await;
    Ok((StatusCode::CREATED, listed(store, &setup, version).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewNotes {
    #[serde(default)]
    metrics: BTreeMap<String, f64>,
    note: Option<String>,
}

/// Add a trainer's metrics or note to a version
///
/// A metric replaces one of the same name.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/metrics", params(Name, Choice), request_body = NewNotes,
    operation_id = "add_metrics",
    responses((status = 200, description = "The version", body = Version))
)]
pub async fn metrics(
    named: Named,
    Params(choice): Params<Choice>,
    JsonBody(NewNotes { metrics, note }): JsonBody<NewNotes>,
) -> JsonReply<Version> {
    let (store, setup) = (named.store(), named.with_model().await?);
    let version = choice.find(store, &setup).await?.version;
    store.annotate(&setup.stored, version, Notes { metrics, note }).await.map_err(refusal)??;
    listed(store, &setup, version).await
}

/// Publish a version
///
/// The pages of its run's `data.schema` get this one when they ask for the task's model,
/// while training goes on.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/publish", params(Name, Choice),
    operation_id = "publish_version",
    responses((status = 200, description = "Published", body = Summary))
)]
pub async fn publish(named: Named, Params(choice): Params<Choice>) -> JsonReply<Summary> {
    let (store, (setup, head)) = (named.store(), named.with_version(&choice).await?);
    store.require_whole(setup.name(), &head).await?;
    store.publish(&setup.stored, &head).await.map_err(refusal)?;
    tracing::info!(task = setup.name(), version = head.version, "published");
    summary(store, &setup).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Audience {
    /// For the pages of this `data.schema`. Left out: the newest that has a published version
    schema: Option<String>,
}

/// Let apps have the latest version again
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/unpublish", params(Name, Audience),
    operation_id = "unpublish_version",
    responses((status = 200, description = "Unpublished", body = Summary))
)]
pub async fn unpublish(
    named: Named,
    Params(Audience { schema }): Params<Audience>,
) -> JsonReply<Summary> {
    let (store, setup) = (named.store(), named.with_model().await?);
    if !store.unpublish(&setup.stored, schema.as_deref()).await.map_err(refusal)? {
        let (task, schema) = (setup.name(), schema.unwrap_or_default());
        let message = format!("task {task:?} has never had the schema {schema:?}");
        return Err(Code::SchemaMismatch.because(message).into());
    }
    tracing::info!(task = setup.name(), schema, "unpublished");
    summary(store, &setup).await
}

async fn summary(store: &Store, setup: &Setup) -> JsonReply<Summary> {
    Ok(Json(store.summary(setup.name()).await.map_err(refusal)?.0))
}
