//! The routes for probes and for Prometheus, and the count of every route's requests.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::get;
use covey_shared::Code;

use super::error::HttpError;
use super::forward::ROUTES;
use crate::metrics::{self, METRICS};
use crate::node::Node;

/// All that --metrics-listen serves.
pub fn monitor(node: Arc<Node>) -> Router {
    probes(node.clone()).merge(scrape(node))
}

pub fn probes<S>(node: Arc<Node>) -> Router<S> {
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready)).with_state(node)
}

/// It names tasks, so it is not for the public.
pub fn scrape<S: Clone + Send + Sync + 'static>(node: Arc<Node>) -> Router<S> {
    let scrape = move || async move {
        let text = METRICS.encode(&node.cluster, |id| node.own_client_counts(id));
        ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], text)
    };
    Router::new().route("/metrics", get(scrape))
}

async fn ready(State(node): State<Arc<Node>>) -> Result<&'static str, HttpError> {
    let cause = match &node.cluster {
        cluster if cluster.is_leaving() => "is stopping",
        cluster if cluster.lacks_blobs() => "cannot use the blob store, and another node can",
        _ => "cannot write to its database",
    };
    let unready = || Code::Unavailable.because(format!("the node {cause}")).into();
    node.cluster.is_ready().then_some("ready\n").ok_or_else(unready)
}

pub async fn observe(request: Request, next: Next) -> Response {
    let pattern = request.extensions().get().map_or("other", MatchedPath::as_str);
    let last = request.uri().path().rsplit('/').next().filter(|last| ROUTES.contains(last));
    let route = pattern.replace("{route}", last.unwrap_or("other"));
    let mut exchange = Exchange { route, began: Instant::now(), status: None };
    let response = next.run(request).await;
    exchange.status = Some(response.status());
    response
}

/// Counts a request when it is dropped, which is also how one ends if its client hangs up.
struct Exchange {
    route: String,
    began: Instant,
    status: Option<StatusCode>,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let status = self.status.as_ref().map_or("closed", StatusCode::as_str);
        let (route, time) = (self.route.as_str(), self.began.elapsed());
        METRICS.count_request(route, status, time);
        tracing::debug!(route, status, seconds = time.as_secs_f64(), "request");
    }
}
