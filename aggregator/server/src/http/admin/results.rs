//! The routes that give what clients have summed outside the rounds: evaluations and statistics.

use axum::Json;
use covey_rounds::statistics::no_statistics;
use serde::Deserialize;
use utoipa::IntoParams;

use super::extract::{Name, Named, Paging, Params};
use crate::admin::refusal;
use crate::admin::replies::{EvaluationList, WindowList};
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
    named: Named,
    Params(Windows { run, after, limit }): Params<Windows>,
) -> JsonReply<WindowList> {
    let (store, setup) = (named.store(), named.setup().await?);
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
    named: Named,
    Params(Versions { after, limit }): Params<Versions>,
) -> JsonReply<EvaluationList> {
    let (setup, page) = (named.with_model().await?, Paging { run: None, after, limit });
    let evaluations = named.store().evaluations(setup.name(), page.into()).await?;
    Ok(Json(EvaluationList { evaluations }))
}
