//! The routes that make, change and delete tasks.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use covey_store::Summary;

use super::extract::{Name, Named, Params};
use super::form::TaskForm;
use crate::admin::replies::Changed;
use crate::admin::{self, refusal};
use crate::http::app::App;
use crate::http::error::{HttpError, JsonReply};
use crate::settings::Weakening;

/// Has every node act on a change, and says how the task stands.
async fn announce(
    app: &App,
    task: &str,
    action: &str,
    warnings: Vec<String>,
) -> Result<Changed, HttpError> {
    tracing::info!(task, "{action}");
    app.node.announce().await;
    let (summary, _, next) = app.node.store().summary(task).await.map_err(refusal)?;
    Ok(Changed { summary, pending: next.is_some(), warnings })
}

/// Create a task
///
/// It needs the part `task`, and `model` unless it has `[statistics]`. It makes the checks of `covey check`.
#[utoipa::path(
    post, path = "/v1/admin/tasks",
    operation_id = "create_task",
    request_body(content = TaskForm, content_type = "multipart/form-data"),
    responses((status = 201, description = "Created", body = Changed))
)]
pub async fn create(
    State(app): State<Arc<App>>,
    TaskForm(submission): TaskForm,
) -> Result<(StatusCode, Json<Changed>), HttpError> {
    let created = admin::create(app.node.store(), submission).await?;
    let changed = announce(&app, &created.task.name, "created", created.warnings).await?;
    Ok((StatusCode::CREATED, Json(changed)))
}

/// Change a task's settings
///
/// They take effect between rounds. JSON is a merge patch of the task file's keys, in which null
/// brings back a default. Another model needs a restart, and so does a `[data]` of another meaning.
#[utoipa::path(
    patch, path = "/v1/admin/tasks/{task}", params(Name, Weakening),
    operation_id = "update_task",
    request_body(content((Object = "application/json"), (TaskForm = "multipart/form-data"))),
    responses((status = 200, description = "Changed", body = Changed))
)]
pub async fn update(
    named: Named,
    Params(weakening): Params<Weakening>,
    TaskForm(submission): TaskForm,
) -> JsonReply<Changed> {
    let setup = named.setup().await?;
    let warnings = admin::update(named.store(), &setup, submission, weakening).await?;
    Ok(Json(announce(&named.app, setup.name(), "updated", warnings).await?))
}

/// Begin a new run
///
/// It starts from the model that is sent, or else from the one that the last run began with. Open
/// cohorts fail. Earlier records and versions stay, and pages keep the version that they get until
/// the new run has one that is trained or published for their schema.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/restart", params(Name, Weakening),
    operation_id = "restart_task",
    request_body(content((Option<Object> = "application/json"), (Option<TaskForm> = "multipart/form-data"))),
    responses((status = 200, description = "Restarted", body = Changed))
)]
pub async fn restart(
    named: Named,
    Params(weakening): Params<Weakening>,
    TaskForm(submission): TaskForm,
) -> JsonReply<Changed> {
    let setup = named.setup().await?;
    let warnings = admin::restart(named.store(), &setup, submission, weakening).await?;
    Ok(Json(announce(&named.app, setup.name(), "restarted", warnings).await?))
}

/// Pause a task
///
/// It admits no clients. Cohorts that have sealed still finish, and their round commits.
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/pause", params(Name),
    operation_id = "pause_task",
    responses((status = 200, description = "Paused", body = Summary))
)]
pub async fn pause(named: Named) -> JsonReply<Summary> {
    set_paused(&named, true).await
}

/// Resume a task
#[utoipa::path(
    post, path = "/v1/admin/tasks/{task}/resume", params(Name),
    operation_id = "resume_task",
    responses((status = 200, description = "Resumed", body = Summary))
)]
pub async fn resume(named: Named) -> JsonReply<Summary> {
    set_paused(&named, false).await
}

async fn set_paused(named: &Named, paused: bool) -> JsonReply<Summary> {
    let setup = named.setup().await?;
    named.store().set_paused(&setup.stored, paused).await?;
    let action = if paused { "paused" } else { "resumed" };
    Ok(Json(announce(&named.app, setup.name(), action, Vec::new()).await?.summary))
}

/// Delete a task, with all its versions and records
#[utoipa::path(
    delete, path = "/v1/admin/tasks/{task}", params(Name),
    operation_id = "delete_task",
    responses((status = 204, description = "Deleted"))
)]
pub async fn delete(named: Named) -> Result<StatusCode, HttpError> {
    let setup = named.setup().await?;
    // A task whose batches cannot be read must still go. Its helper forgets them as they expire.
    let batches = named.store().batches(&setup.stored).await.unwrap_or_default();
    named.store().delete(&setup.stored).await.map_err(refusal)?;
    for batch in batches {
        tokio::spawn(crate::coordinator::discard(named.app.node.cluster.clone(), batch.spec));
    }
    tracing::info!(task = setup.name(), "deleted");
    named.app.node.announce().await;
    Ok(StatusCode::NO_CONTENT)
}
