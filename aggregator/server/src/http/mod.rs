//! The HTTP interface. It only carries bytes to and from the node.

mod admin;
mod app;
mod body;
mod budget;
mod capacity;
mod clients;
mod connections;
mod dashboard;
mod downloads;
mod error;
mod forward;
mod helper;
mod limits;
mod messages;
mod monitoring;
mod nodes;
mod origins;
mod proxies;
mod rate;
mod reports;
mod spool;
mod status;
mod uploads;
mod waiting;

use std::sync::Arc;

use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use axum::{Extension, Router};

pub use self::admin::description as admin_description;
pub use self::app::{Access, Clients};
use self::app::{App, REPORTS_ROUTE, no_route};
use self::budget::Budget;
pub use self::capacity::{Capacity, Limits, parse_timeout};
pub use self::connections::Acceptor;
use self::error::HttpError;
pub use self::helper::{HelperApp, helper_monitor, helper_router};
pub use self::monitoring::monitor;
pub use self::proxies::parse_network;
use self::rate::RateLimit;
use self::uploads::Uploads;
use crate::intake::Intake;
use crate::node::Node;

pub fn router(node: Arc<Node>, access: Access, limits: Limits, capacity: Arc<Capacity>) -> Router {
    let budget = Arc::new(Budget::new(limits.max_upload_memory << 20));
    let uploads = Extension(Arc::new(Uploads::new(budget.clone())));
    let intake = Extension((budget, Arc::new(Intake::new(node.clone()))));
    let (rate, request_timeout) = (RateLimit::new(), limits.request_timeout);
    let app = Arc::new(App { node, access, capacity, rate, request_timeout });
    let limit = from_fn_with_state(app.clone(), limits::enforce);
    let no_route = async || HttpError::from(no_route());
    let clients = Router::new()
        .route("/v1/tasks/{task}/{route}", post(messages::receive))
        .route("/v1/tasks/{task}/cohorts/{cohort}/upload", post(uploads::receive).layer(uploads))
        .route("/v1/tasks/{task}/cohorts/{cohort}/{route}", post(messages::receive))
        .route_layer(from_fn_with_state(app.clone(), forward::route))
        .route(REPORTS_ROUTE, post(reports::receive).layer(intake))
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
