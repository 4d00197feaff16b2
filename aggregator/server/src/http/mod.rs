//! The HTTP interface. It only carries bytes to and from the node.

mod admin;
mod body;
mod capacity;
mod clients;
mod connections;
mod dashboard;
mod downloads;
mod error;
mod forward;
mod limits;
mod messages;
mod monitoring;
mod nodes;
mod origins;
mod proxies;
mod rate;
mod spool;
mod status;
mod uploads;
mod waiting;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{FromRequestParts, Path, Query, Request};
use axum::http::HeaderValue;
use axum::http::request::Parts;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use covey_shared::{Code, Digest, Refusal};
use covey_store::StoredTask;
use ipnet::IpNet;
use serde::Deserialize;

pub use self::admin::description as admin_description;
pub use self::capacity::Capacity;
pub use self::clients::Clients;
pub use self::connections::Door;
use self::error::HttpError;
pub use self::limits::Limits;
pub use self::monitoring::monitor;
pub use self::proxies::parse_network;
use self::rate::RateLimit;
use self::uploads::Uploads;
use crate::node::{Node, unknown_task};

/// Who may call the server.
pub struct Access {
    /// Only the hash is kept, which also makes comparing tokens leak nothing through timing.
    pub admin_token: Digest,
    pub clients: Clients,
    pub origins: Vec<HeaderValue>,
    /// Those whose word on a client's address is taken.
    pub proxies: Vec<IpNet>,
}

impl Access {
    /// For a server that one command runs for its own clients.
    pub fn private() -> Self {
        // Nobody knows a token with this hash, so the admin routes are shut.
        let admin_token = Digest([0; 32]);
        Self { admin_token, clients: Clients::Anyone, origins: Vec::new(), proxies: Vec::new() }
    }
}

struct App {
    node: Arc<Node>,
    access: Access,
    uploads: Uploads,
    capacity: Arc<Capacity>,
    rate: RateLimit,
    request_timeout: Duration,
}

impl App {
    fn is_from_peer(&self, request: &Request) -> bool {
        self.node.cluster.peers.sent(request.headers())
    }
}

fn no_route() -> Refusal {
    Code::NotFound.because("the aggregator has no such route")
}

pub fn router(node: Arc<Node>, access: Access, limits: Limits, capacity: Arc<Capacity>) -> Router {
    let (uploads, request_timeout) =
        (Uploads::new(limits.max_upload_memory << 20), limits.request_timeout);
    let rate = RateLimit::new();
    let app = Arc::new(App { node, access, uploads, capacity, rate, request_timeout });
    let limit = from_fn_with_state(app.clone(), limits::enforce);
    let no_route = async || HttpError::from(no_route());
    let clients = Router::new()
        .route("/v1/tasks/{task}/{route}", post(messages::to_task))
        .route("/v1/tasks/{task}/cohorts/{cohort}/upload", post(uploads::receive))
        .route("/v1/tasks/{task}/cohorts/{cohort}/{route}", post(messages::to_cohort))
        .route_layer(from_fn_with_state(app.clone(), forward::route))
        .route("/v1/tasks/{task}/model", get(downloads::model))
        .route("/v1/tasks/{task}/status", get(status::show))
        .route("/v1/tasks/{task}/blobs/{digest}", get(downloads::blob))
        .route_layer(from_fn_with_state(app.clone(), clients::authenticate))
        .method_not_allowed_fallback(no_route)
        .fallback(no_route)
        .layer(from_fn_with_state(app.clone(), origins::guard))
        .layer(limit.clone())
        .layer(from_fn(waiting::answer_in_time))
        .layer(origins::cors(&app.access.origins));
    let admin = admin::routes()
        .route_layer(from_fn_with_state(app.clone(), admin::refuse_unused_input))
        .method_not_allowed_fallback(no_route)
        .route_layer(from_fn_with_state(app.clone(), admin::authorize))
        .route_layer(limit.clone());
    let metrics = monitoring::scrape(app.node.clone())
        .route_layer(from_fn_with_state(app.clone(), admin::authorize))
        .route_layer(limit.clone());
    let nodes = nodes::routes(app.clone()).route_layer(limit);
    (clients.merge(admin).merge(nodes).merge(dashboard::router()).merge(metrics))
        .merge(monitoring::probes(app.node.clone()))
        .layer(from_fn_with_state(app.clone(), limits::require_tls))
        .layer(from_fn(monitoring::observe))
        .with_state(app)
}

#[derive(Deserialize)]
struct QueryString {
    version: Option<u32>,
    /// The `data.schema` of the page that asks for a model.
    schema: Option<String>,
    /// Asks for a poll to be answered at once, by a client that cannot spare a connection.
    #[serde(default)]
    brief: bool,
    /// What the proxy chose this node by.
    via: Option<u16>,
}

/// The task that a URL names, with its other parameters.
struct Target {
    task: Arc<StoredTask>,
    parameters: HashMap<String, String>,
    query: QueryString,
}

impl Target {
    fn parameter(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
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
        let task = app.node.task(name).ok_or_else(|| unknown_task(name))?;
        Ok(Self { task, parameters, query })
    }
}
