//! The HTTP interface. It only carries bytes to and from the coordinators.

mod admin;
mod body;
mod connections;
mod downloads;
mod error;
mod limits;
mod messages;
mod origins;
mod rate;
mod spool;
mod uploads;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::HeaderValue;
use axum::http::request::Parts;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use covey_shared::{Code, Digest};
use serde::Deserialize;

pub use self::connections::{Capacity, serve};
use self::error::HttpError;
pub use self::limits::Limits;
use self::rate::RateLimit;
use self::uploads::Uploads;
use crate::coordinator::Coordinator;
use crate::store::Head;

/// Who may call the server.
pub struct Access {
    /// Only the hash is kept, which also makes comparing tokens leak nothing through timing.
    pub admin_token: Digest,
    pub origins: Vec<HeaderValue>,
}

struct App {
    tasks: HashMap<String, Arc<Coordinator>>,
    access: Access,
    uploads: Uploads,
    rate: RateLimit,
    request_timeout: Duration,
}

/// How many clients the tasks' rounds take together.
pub fn round_clients(tasks: &HashMap<String, Arc<Coordinator>>) -> u32 {
    tasks.values().map(|coordinator| coordinator.task.round.clients).sum()
}

pub fn router(tasks: HashMap<String, Arc<Coordinator>>, access: Access, limits: Limits) -> Router {
    let rate = RateLimit::new(limits.request_rate(round_clients(&tasks)));
    let (uploads, request_timeout) =
        (Uploads::new(limits.max_upload_memory << 20), limits.request_timeout);
    let app = Arc::new(App { tasks, access, uploads, rate, request_timeout });
    let limit = from_fn_with_state(app.clone(), limits::enforce);
    let no_route =
        async || HttpError::from(Code::NotFound.because("the aggregator has no such route"));
    let clients = Router::new()
        .route("/v1/tasks/{task}/model", get(downloads::model))
        .route("/v1/tasks/{task}/blobs/{digest}", get(downloads::blob))
        .route("/v1/tasks/{task}/{route}", post(messages::to_task))
        .route("/v1/tasks/{task}/cohorts/{cohort}/upload", post(uploads::receive))
        .route("/v1/tasks/{task}/cohorts/{cohort}/{route}", post(messages::to_cohort))
        .method_not_allowed_fallback(no_route)
        .fallback(no_route)
        .layer(from_fn_with_state(app.clone(), origins::guard))
        .layer(limit.clone())
        .layer(origins::cors(&app.access.origins));
    let admin = Router::new()
        .route("/v1/admin/tasks/{task}", get(admin::show))
        .route("/v1/admin/tasks/{task}/model/{format}", get(admin::pull))
        .method_not_allowed_fallback(no_route)
        .route_layer(from_fn_with_state(app.clone(), admin::authorize))
        .route_layer(limit);
    clients.merge(admin).with_state(app)
}

#[derive(Deserialize)]
struct QueryString {
    version: Option<u32>,
    /// Asks for a poll to be answered at once, by a client that cannot spare a connection.
    #[serde(default)]
    brief: bool,
}

/// The task that a URL names, with its other parameters.
struct Target {
    coordinator: Arc<Coordinator>,
    parameters: HashMap<String, String>,
    query: QueryString,
}

impl Target {
    fn parameter(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }

    /// The version that the query names, or the latest.
    async fn head(&self) -> Result<Head, HttpError> {
        let Coordinator { store, task, .. } = &*self.coordinator;
        let Some(version) = self.query.version else { return Ok(store.head(&task.name).await?) };
        let unknown = || {
            Code::UnknownVersion.because(format!("task {:?} has no version {version}", task.name))
        };
        Ok(store.version(&task.name, version).await?.ok_or_else(unknown)?)
    }
}

impl FromRequestParts<Arc<App>> for Target {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, HttpError> {
        let Path(parameters) = Path::<HashMap<String, String>>::from_request_parts(parts, app)
            .await
            .map_err(|rejection| Code::Malformed.because(rejection.body_text()))?;
        let Query(query) = Query::try_from_uri(&parts.uri)
            .map_err(|rejection| Code::Malformed.because(rejection.body_text()))?;
        let name = parameters.get("task").map_or("", String::as_str);
        let unknown =
            || Code::UnknownTask.because(format!("the aggregator has no task named {name:?}"));
        Ok(Self {
            coordinator: app.tasks.get(name).ok_or_else(unknown)?.clone(),
            parameters,
            query,
        })
    }
}
