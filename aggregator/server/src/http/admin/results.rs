//! The routes that give what clients have summed outside the rounds: evaluations and statistics.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use covey_rounds::statistics::no_statistics;
use serde::Deserialize;
use utoipa::IntoParams;

use super::extract::{Name, Paging, Params};
use crate::admin::refusal;
use crate::admin::replies::{EvaluationList, WindowList};
use crate::http::app::App;
use crate::http::error::JsonReply;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Windows {
    /// Left out: the current run
    run: Option<u32>,
    /// Gives the first after this window, where -1 is before all. Left out: the latest
    after: Option<i64>,
    /// At most 1,000, which is the default. A page also ends once it has a megabyte
    limit: Option<u32>,
}

/// List the results of a task's statistics
///
/// A window has results from its first cohort on, and they change with each further one.
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}/statistics", params(Name, Windows),
    operation_id = "list_statistics",
    responses((status = 200, description = "One page", body = WindowList))
)]
pub async fn statistics(
    State(app): State<Arc<App>>,
    name: Name,
    Params(Windows { run, after, limit }): Params<Windows>,
) -> JsonReply<WindowList> {
    let store = app.node.store();
    let setup = name.setup(store).await?;
    if setup.settings.statistics.is_none() {
        return Err(no_statistics(&setup.settings).into());
    }
    let windows = store.windows(setup.name(), Paging { run, after, limit }.into()).await;
    Ok(Json(WindowList { windows: windows.map_err(refusal)? }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Versions {
    /// Gives the first after this version, where -1 is before all. Left out: the highest
    after: Option<i64>,
    /// At most 1,000 versions, which is the default. A page also ends once it has a megabyte
    limit: Option<u32>,
}

/// List the results of federated evaluation
#[utoipa::path(
    get, path = "/v1/admin/tasks/{task}/evaluations", params(Name, Versions),
    operation_id = "list_evaluations",
    responses((status = 200, description = "One page", body = EvaluationList))
)]
pub async fn evaluations(
    State(app): State<Arc<App>>,
    name: Name,
    Params(Versions { after, limit }): Params<Versions>,
) -> JsonReply<EvaluationList> {
    let store = app.node.store();
    let (setup, page) = (name.with_model(store).await?, Paging { run: None, after, limit });
    Ok(Json(EvaluationList { evaluations: store.evaluations(setup.name(), page.into()).await? }))
}
