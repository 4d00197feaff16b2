//! The operator's routes, all behind the admin token. Each handler carries its own OpenAPI
//! description, from which it is also routed.

mod extract;
mod form;
mod models;
mod reports;
mod results;
mod tables;
mod tasks;
mod unused_input;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use axum::{Json, Router};
use covey_shared::{Code, Digest};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{OpenApi, ToSchema, openapi};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(super) use self::unused_input::refuse_unused_input;
use super::app::App;
use super::body::discard;
use super::clients::bearer;
use super::error::HttpError;
use crate::admin::replies::Refused;

#[derive(OpenApi)]
#[openapi(
    info(title = "Covey's admin API", description = "Runs tasks, and reads and writes their models."),
    components(schemas(Refused)),
    security(("admin_token" = []))
)]
struct Header;

fn described() -> OpenApiRouter<Arc<App>> {
    OpenApiRouter::with_openapi(Header::openapi())
        .routes(routes!(reports::list, tasks::create))
        .routes(routes!(reports::show, tasks::update, tasks::delete))
        .routes(routes!(tasks::pause))
        .routes(routes!(tasks::resume))
        .routes(routes!(tasks::restart))
        .routes(routes!(reports::records))
        .routes(routes!(reports::verify))
        .routes(routes!(results::evaluations))
        .routes(routes!(results::statistics))
        .routes(routes!(models::versions, models::push))
        .routes(routes!(models::pull))
        .routes(routes!(models::metrics))
        .routes(routes!(models::publish))
        .routes(routes!(models::unpublish))
        .routes(routes!(tables::list))
        .routes(routes!(tables::import))
        .routes(routes!(tables::export))
        .routes(routes!(tables::look_up))
        .routes(routes!(reports::nodes))
        .routes(routes!(describe))
}

/// The extractors read bodies, each within its own limit.
pub(super) fn routes() -> Router<Arc<App>> {
    Router::from(described()).route_layer(DefaultBodyLimit::disable())
}

pub fn description() -> openapi::OpenApi {
    let mut description = described().into_openapi();
    // The crate's own, which is empty.
    description.info.license = None;
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("admin_token", token);
    let json = Content::new(Some(Ref::from_schema_name(Refused::name())));
    let refused = ResponseBuilder::new().description("Refused").content("application/json", json);
    let refused = refused.build();
    for path in description.paths.paths.values_mut() {
        let operations = [&mut path.get, &mut path.post, &mut path.patch, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            operation.tags = None;
            operation.responses.responses.insert("default".into(), refused.clone().into());
        }
    }
    description
}

/// This description
#[utoipa::path(
    get, path = "/v1/admin/openapi.json",
    operation_id = "describe_api",
    responses((status = 200, description = "OpenAPI 3.1", body = Object))
)]
async fn describe() -> Json<openapi::OpenApi> {
    Json(description())
}

pub(super) fn has_token(app: &App, request: &Request) -> bool {
    bearer(request.headers()).map(Digest::of) == Some(app.access.admin_token)
}

pub(super) async fn authorize(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    if !has_token(&app, &request) {
        discard(request.into_body().into_data_stream());
        return Err(Code::Unauthorized.because("the admin token is missing or wrong").into());
    }
    Ok(next.run(request).await)
}
